"""What a failure costs, and how that grows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import stablenum as sn
from benchmarks import timing
from benchmarks.models import INPUTS, Workload
from benchmarks.timing import Table


def _row(label: str, step: Callable[..., Any], good: Any, bad: Any) -> list[str]:
    timing.announce(label)
    jax.clear_caches()
    bare = jax.jit(step)
    first = timing.seconds(lambda: bare(*good))
    errors: list[sn.NonFiniteError] = []
    guarded = sn.guard(bare, on_error=errors.append)
    guarded(*good)
    report, again = (timing.seconds(lambda: guarded(*bad)) for _ in range(2))
    if not errors or errors[0].report.origin is None:
        raise RuntimeError(f"{label}: no origin was found")
    return [label, f"{first:.1f} s", f"{report:.1f} s ({report / first:.1f})", f"{again:.2f} s"]


def _model(label: str, workload: Workload) -> list[str]:
    step, state, (x, labels, weights) = workload.make()
    return _row(label, step, (state, (x, labels, weights)), (state, (x, labels, 0 * weights)))


def _one_example() -> list[str]:
    step, state, (x, *rest) = Workload("transformer", depth=12).make()
    return _row(
        "the same, with a NaN in one example",
        step,
        (state, (x, *rest)),
        (state, (x.at[3, 5].set(jnp.nan), *rest)),
    )


def _scan(length: int) -> list[str]:
    def step(w: jax.Array, xs: jax.Array) -> jax.Array:
        return jax.lax.scan(lambda h, x: (jnp.tanh(h @ w + jnp.log(x)), None), jnp.zeros(64), xs)[0]

    w, xs = jnp.eye(64), jnp.ones(length)
    return _row(f"scan of {length:,} steps", step, (w, xs), (w, xs.at[-2].set(-1)))


def _patch(label: str, workload: Workload) -> list[str]:
    timing.announce(label)
    jax.clear_caches()
    step, state, (x, labels, weights) = workload.make()
    bare = jax.jit(step)
    first = timing.seconds(lambda: bare(state, (x, labels, weights)))
    errors: list[sn.NonFiniteError] = []
    sn.guard(bare, on_error=errors.append)(state, (x, labels, 0 * weights))
    search = timing.seconds(lambda: errors[0].report.patch)
    if not errors[0].report.patch:
        raise RuntimeError(f"{label}: {errors[0].report.trial.words}")
    return [label, f"{first:.1f} s", f"{search:.1f} s ({search / first:.1f})"]


def patches() -> Table:
    """The time that a patch adds to a report, and in brackets as a ratio to the bare step's first call"""
    return [
        ["", "bare first call", "the patch"],
        *(_patch(kind, Workload(kind)) for kind in INPUTS),
        _patch("transformer of 12 layers", Workload("transformer", depth=12)),
    ]


def failures() -> Table:
    """From a failure to its report, and in brackets as a ratio to the bare step's first call"""
    return [
        ["", "bare first call", "first failure", "later failures"],
        *(_model(kind, Workload(kind)) for kind in INPUTS),
        _model("transformer of 12 layers", Workload("transformer", depth=12)),
        _one_example(),
        _scan(100_000),
    ]
