"""What an audit costs, with and without a finding."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax

import stablenum as sn
from benchmarks import timing
from benchmarks.models import Workload
from benchmarks.timing import Table

# The workloads divide by the sum of their example weights, which is a fault if those can all be zero. Their
# zero biases make a row of zeros one too, where it goes through many layer norms.
_NO_FAULT = {"fixed": "batch/2", "valid": lambda _, batch: batch[0].reshape(len(batch[0]), -1).any(1).all()}


def _uncompiled(step: Callable[..., Any]) -> Callable[..., Any]:
    jax.clear_caches()
    return jax.jit(step)


def _row(label: str, workload: Workload) -> list[str]:
    timing.announce(label)
    step, state, batch = workload.make()
    jax.block_until_ready(state)
    bare = _uncompiled(step)
    first = timing.seconds(lambda: bare(state, batch))

    def cell(has_fault: bool, **options: Any) -> str:
        fresh, results = _uncompiled(step), []
        seconds = timing.seconds(
            lambda: results.append(sn.audit(fresh, state, batch, budget=None, **options))
        )
        if results[0].ok == has_fault or not results[0].complete:
            raise RuntimeError(f"{label}: {results[0]}")
        return f"{seconds:.1f} s ({seconds / first:.1f}), {results[0].runs} runs"

    return [label, f"{first:.1f} s", cell(False, **_NO_FAULT), cell(True)]


def audits() -> Table:
    """An audit that compiles the step too, and in brackets as a ratio to the bare step's first call"""
    return [
        ["", "bare first call", "no finding", "with findings"],
        *(_row(kind, Workload(kind)) for kind in ("mlp", "convnet")),
        _row("transformer of 12 layers", Workload("transformer", depth=12)),
    ]
