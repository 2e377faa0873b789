"""What `ranges` costs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import stablenum as sn
from benchmarks import timing
from benchmarks.models import Workload
from benchmarks.timing import Table


def _row(label: str, step: Callable[..., Any], *args: Any) -> list[str]:
    timing.announce(label)
    jax.clear_caches()
    first = timing.seconds(lambda: jax.jit(step)(*args))
    jax.clear_caches()  # So that `ranges` pays for the trace too.
    found: list[sn.Ranges] = []
    took = timing.seconds(lambda: found.append(sn.ranges(jax.jit(step), *args)))
    return [label, f"{len(found[0].rows):,}", f"{first:.1f} s", f"{took:.1f} s ({took / first:.1f})"]


def _transformer() -> Table:
    step, state, batch = Workload("transformer", depth=6).make()

    def twice(state: Any, batch: Any) -> Any:
        return jax.lax.scan(lambda state, _: step(state, batch), state, length=2)

    table = [
        _row("transformer of 6 layers", step, state, batch),
        _row("the same, twice in a scan", twice, state, batch),
    ]
    if 1 < jax.device_count() <= len(batch[0]):
        mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
        state = jax.device_put(state, jax.NamedSharding(mesh, jax.P()))
        batch = jax.device_put(batch, jax.NamedSharding(mesh, jax.P("data")))
        table.append(_row(f"the same, on {jax.device_count()} devices", step, state, batch))
    return table


def measurements() -> Table:
    """One call of `ranges`, and in brackets as a ratio to the bare step's first call"""
    return [
        ["", "operations", "bare first call", "`ranges`"],
        _row("mlp", *Workload("mlp").make()),
        *_transformer(),
    ]
