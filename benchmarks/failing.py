"""What a failure costs, and how that grows."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

import stablenum as sn
from benchmarks import timing
from benchmarks.models import INPUTS, Workload
from benchmarks.timing import Table
from stablenum._jaxpr.pieces import Piecewise, Plan
from stablenum._tracer.survey import Query


def _bytes(compiled: Any) -> int:
    use = compiled.memory_analysis()
    return use.argument_size_in_bytes + use.output_size_in_bytes + use.temp_size_in_bytes


def _peak(plan: Plan) -> int:
    """Returns the most bytes that are live while one piece runs, the step's arguments included."""

    def size(variables: Iterable[Any]) -> int:
        return sum(var.aval.size * var.aval.dtype.itemsize for var in variables)

    arguments = {*plan.jaxpr.invars, *plan.jaxpr.constvars}
    live, peak = size(arguments), 0
    for piece in plan.pieces:
        live += size(piece.outputs)
        peak = max(peak, live + piece.executable.result().memory_analysis().temp_size_in_bytes)
        live -= size(set(piece.finished) - arguments)
    return peak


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

    # Of the two passes, the survey needs the more memory.
    (investigator,) = guarded._runner._investigators.values()
    survey = next(iter(investigator._compiled.values())).survey
    if isinstance(survey, Piecewise):
        memory = _peak(*survey.plans.values())
    else:
        memory = _bytes(survey.lower(Query(), jax.tree.leaves(bad), [], False, True).compile())
    return [
        label,
        str(len(investigator.program.nodes)),
        f"{report:.1f} s ({report / first:.1f})",
        f"{again:.2f} s",
        f"{memory / 2**20:.1f} MiB ({memory / _bytes(bare.lower(*good).compile()):.1f})",
    ]


def _model(label: str, workload: Workload) -> list[str]:
    step, state, (x, labels, weights) = workload.make()
    return _row(label, step, (state, (x, labels, weights)), (state, (x, labels, 0 * weights)))


def _scan(length: int) -> list[str]:
    def step(w: jax.Array, xs: jax.Array) -> jax.Array:
        return jax.lax.scan(lambda h, x: (jnp.tanh(h @ w + jnp.log(x)), None), jnp.zeros(64), xs)[0]

    w, xs = jnp.eye(64), jnp.ones(length)
    return _row(f"scan of {length:,} steps", step, (w, xs), (w, xs.at[-2].set(-1)))


def failures() -> Table:
    """From a failure to its report, and in brackets as a ratio to the bare step's first call and memory"""
    return [
        ["", "equations", "first failure", "later failures", "replay's memory"],
        *(_model(kind, Workload(kind)) for kind in INPUTS),
        _model("transformer of 40 layers", Workload("transformer", depth=40)),
        *map(_scan, (100, 10_000)),
    ]
