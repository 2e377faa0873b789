"""What each tool costs while nothing is wrong."""

from __future__ import annotations

import functools
import gc
import statistics
import time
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
    "`guard(lag=2)`": (jax.jit, lambda step: sn.guard(jax.jit(step), lag=2), {}),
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


def functions() -> Table:
    """Value and gradient on a million float32 elements, as a ratio to the plain function"""
    x, y = jax.random.uniform(jax.random.key(0), (2, 1000, 1000), minval=0.5, maxval=2)

    def with_gradient(f: Step) -> timing.Loop:
        def run(cotangent: Any, *xs: Any) -> Any:
            out, pull_back = jax.vjp(f, *xs)
            return out, pull_back(cotangent)

        return timing.repeat(jax.jit(run), f(x, y), x, y)

    pairs = {
        "`safe_sqrt`, against `jnp.sqrt`": (lambda x, _: jnp.sqrt(x), lambda x, _: sn.safe_sqrt(x)),
        "`safe_divide`, against `jnp.divide`": (jnp.divide, sn.safe_divide),
        "`safe_norm`, against `optax.safe_norm`": (
            lambda x, _: optax.safe_norm(x, 0.0),
            lambda x, _: sn.safe_norm(x),
        ),
        "the same along rows": (
            lambda x, _: optax.safe_norm(x, 0.0, axis=1),
            lambda x, _: sn.safe_norm(x, axis=1),
        ),
    }
    return [
        ["", "ratio"],
        *([label, f"{timing.ratio(*map(with_gradient, pair)):.2f}"] for label, pair in pairs.items()),
    ]


def _around_executable() -> tuple[float, float]:
    """Returns the seconds that `guard` spends outside its executable, and those of a pytree round trip.

    The executable takes several times as long, so a difference of whole calls would be noise.
    """
    tree = {f"layer_{i}": {"kernel": jnp.ones(4), "bias": jnp.ones(4)} for i in range(500)}
    guarded = sn.guard(jax.jit(lambda tree: jax.tree.map(jnp.sin, tree)))
    executable, inside = guarded._runner.compiled, []

    def timed(*args: Any) -> Any:
        start = time.perf_counter()
        _, flag, *_ = results = executable(*args)
        flag.block_until_ready()
        inside.append(time.perf_counter() - start)
        return results

    def round_trip() -> Any:
        leaves, treedef = jax.tree.flatten(tree)
        return treedef.unflatten(timed(layout, frozenset(), [], *leaves)[2])

    def outside(call: Callable[[], Any]) -> float:
        start = time.perf_counter()
        _kept = call()  # Freeing the results is the caller's cost.
        return time.perf_counter() - start - inside.pop()

    guarded._runner.compiled = timed
    layout, *_ = guarded._runner.planner.flatten((tree,), {})
    ours, floor = zip(
        *((outside(lambda: guarded(tree)), outside(round_trip)) for _ in range(1000)), strict=True
    )
    return statistics.median(ours), statistics.median(floor)


def host() -> Table:
    """The host's share"""
    ours, floor = _around_executable()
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
        ["`guard`'s time outside its executable, on a call with 1,000 leaves", f"{1e3 * ours:.2f} ms"],
        [
            "the same, less the flattening and unflattening that `jax.jit` does too",
            f"{1e3 * (ours - floor):.2f} ms",
        ],
        [
            "growth over 100,000 guarded calls",
            f"{grown / 1024:.0f} KiB, {len(jax.live_arrays()) - arrays:+} arrays",
        ],
    ]
