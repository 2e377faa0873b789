"""Device memory: what keeping the inputs takes, and what a replay does."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

import stablenum as sn
from benchmarks import timing
from benchmarks.models import INPUTS, Workload
from benchmarks.timing import Table
from stablenum._guard import measure
from stablenum._replay import clock, search
from stablenum._replay.replay import Options


def _live_bytes() -> int:
    return sum({x.unsafe_buffer_pointer(): x.nbytes for x in jax.live_arrays()}.values())


def _peak_at(module: Any, name: str, action: Callable[[], Any]) -> int:
    """Returns the most bytes in live arrays at any call of a function, less those before `action`."""
    gc.collect()
    before, peak, function = _live_bytes(), 0, getattr(module, name)

    def sampled(*args: Any, **kwargs: Any) -> Any:
        nonlocal peak
        peak = max(peak, _live_bytes() - before)
        return function(*args, **kwargs)

    with mock.patch.object(module, name, sampled):
        action()
    return peak


def _column(kind: str) -> list[str]:
    timing.announce(f"memory of the {kind}")
    step, state, (x, *rest) = Workload(kind).make()
    donating = jax.jit(step, donate_argnums=0)
    use = donating.lower(state, (x, *rest)).compile().memory_analysis()
    inputs = use.argument_size_in_bytes
    bare = inputs + use.output_size_in_bytes + use.temp_size_in_bytes - use.alias_size_in_bytes

    def healthy(keep_inputs: bool) -> int:
        own, guarded = jax.tree.map(jnp.copy, state), sn.guard(donating, keep_inputs=keep_inputs)
        return bare + _peak_at(measure, "read", lambda: guarded(own, (x, *rest)))

    def fail(bad: jax.Array) -> None:
        try:
            sn.guard(donating)(state, (bad, *rest))
        except sn.NonFiniteError as error:
            if error.report.origin is None:
                raise

    def replay(coarse: bool) -> int:
        with mock.patch.object(search, "Options", functools.partial(Options, coarse=coarse)):
            return inputs + _peak_at(clock, "tick", functools.partial(fail, x.at[3, 5].set(jnp.nan)))

    peaks = healthy(True), healthy(False), replay(coarse=False), replay(coarse=True)
    return [f"{bare / 2**20:.1f} MiB", *(f"{peak / bare:.2f}" for peak in peaks)]


def memory() -> Table:
    """Peak memory as a ratio to the bare step's, which donates its state"""
    labels = ["the bare step", "`guard`", "`guard(keep_inputs=False)`", "the replay", "the coarse replay"]
    return [["", *INPUTS], *map(list, zip(labels, *map(_column, INPUTS), strict=True))]
