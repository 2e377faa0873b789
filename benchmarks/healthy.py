"""What each tool costs while nothing is wrong."""

from __future__ import annotations

import functools
import gc
import statistics
import tracemalloc
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import optax
from jax.experimental import checkify

import stablenum as sn
from benchmarks import timing
from benchmarks.models import INPUTS, Workload
from benchmarks.timing import Table

Step = Callable[..., Any]
donating = functools.partial(jax.jit, donate_argnums=0)


def _raising(pure: Step) -> Step:
    """Jits a function that returns a status first, and raises from that status."""
    compiled = jax.jit(pure)

    def step(*args: Any) -> Any:
        status, out = compiled(*args)
        status.throw()
        return out

    return step


def _chexify(step: Step) -> Step:
    def finite_step(*args: Any) -> Any:
        chex.assert_tree_all_finite(out := step(*args))
        return out

    return chex.chexify(jax.jit(finite_step), async_check=False)


def _debug_nans(step: Step) -> Step:
    return jax.debug_nans(True)(jax.debug_infs(True)(jax.jit(step)))


# label: how the bare step is compiled, how the other is, and what changes in its workload
TOOLS: dict[str, tuple[Any, Any, dict[str, Any]]] = {
    "`guard`": (jax.jit, lambda step: sn.guard(jax.jit(step)), {}),
    "`guard`, donating step": (donating, lambda step: sn.guard(donating(step)), {}),
    "the same with `keep_inputs=False`": (
        donating,
        lambda step: sn.guard(donating(step), keep_inputs=False),
        {},
    ),
    "`guard(lag=2)`": (jax.jit, lambda step: sn.guard(jax.jit(step), lag=2), {}),
    "`guard(history=False)`": (jax.jit, lambda step: sn.guard(jax.jit(step), history=False), {}),
    "`guard(strict=True)`": (jax.jit, lambda step: sn.guard(jax.jit(step), strict=True), {}),
    "`jit(checked(step))`, thrown each step": (jax.jit, lambda step: _raising(sn.checked(step)), {}),
    "`skip_nonfinite`": (donating, donating, {"optimizer": sn.skip_nonfinite}),
    "`stabilize`": (donating, donating, {"loss": sn.stabilize}),
    "`sn.linen` norm layers": (donating, donating, {"norms": sn.linen}),
    "`jax_debug_nans` and `jax_debug_infs`": (jax.jit, _debug_nans, {}),
    "`chex.chexify`": (jax.jit, _chexify, {}),
    "`checkify`": (jax.jit, lambda step: _raising(checkify.checkify(step, checkify.float_checks)), {}),
    "`optax.apply_if_finite`": (donating, donating, {"optimizer": lambda tx: optax.apply_if_finite(tx, 5)}),
}


def _compare(label: str, kind: str) -> str:
    compile_bare, compile_other, changes = TOOLS[label]
    if kind == "mlp" and "norms" in changes:
        return "has none"
    timing.announce(f"{label} on the {kind}")
    loops = []
    for compile_step, workload in (
        (compile_bare, Workload(kind)),
        (compile_other, Workload(kind, **changes)),
    ):
        step, *arguments = workload.make()
        loops.append(timing.train(compile_step(step), *arguments))
    first = [timing.per_call(loop, 1) for loop in loops]
    return f"{timing.ratio(*loops):.2f} ({first[1] / first[0]:.1f})"


def steps() -> Table:
    """Time per step as a ratio to the bare step, and in brackets that of the first call"""
    times = []
    for kind in INPUTS:  # This also warms the caches that would burden the first contender alone.
        step, *arguments = Workload(kind).make()
        loop = timing.train(jax.jit(step), *arguments)
        first = timing.per_call(loop, 1)
        times.append(f"{1e3 * timing.per_call(loop, 30):.1f} ms ({first:.1f} s)")
    rows = [[label, *(_compare(label, kind) for kind in INPUTS)] for label in TOOLS]
    return [["", *INPUTS], ["the bare step", *times], *rows]


def _host_seconds() -> tuple[float, float]:
    """Returns the seconds per call of a step that does little but has 1,000 leaves, bare and guarded."""
    tree = {f"layer_{i}": {"kernel": jnp.ones(4), "bias": jnp.ones(4)} for i in range(500)}
    bare = jax.jit(lambda tree: jax.tree.map(jnp.sin, tree))
    bares, guardeds = zip(
        *timing.turns(timing.repeat(bare, tree), timing.repeat(sn.guard(bare), tree)), strict=True
    )
    return statistics.median(bares), statistics.median(guardeds)


def host() -> Table:
    """The host's share"""
    bare, guarded = _host_seconds()
    loop = timing.repeat(sn.guard(jax.jit(jnp.sin), lag=2), jnp.ones(4))
    loop(100)
    tracemalloc.start()
    arrays = len(jax.live_arrays())
    loop(100_000)
    gc.collect()
    grown, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return [
        ["", "measured"],
        ["a call with 1,000 tiny leaves, bare and guarded", f"{1e3 * bare:.1f} ms, {1e3 * guarded:.1f} ms"],
        [
            "growth over 100,000 guarded calls",
            f"{grown / 1024:.0f} KiB, {len(jax.live_arrays()) - arrays:+} arrays",
        ],
    ]
