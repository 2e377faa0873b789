"""Traces one call for a tool that looks inside the step, and so can do nothing without a trace."""

from __future__ import annotations

import jax

from stablenum._step.flatten import FlatCall, Inputs
from stablenum._step.step import Step, Untraceable
from stablenum._step.traced import TracedStep


def trace_call(tool: str, step: Step, given: Inputs) -> tuple[TracedStep, FlatCall]:
    """Returns the trace, and the call with the value of each `jax.Ref`. `tool` is the name in the errors."""
    inside = TypeError(
        f"`{tool}` reads its results on the host, so it cannot run inside jax.jit, grad, vmap or scan. "
        f"Put it outermost, as in sn.{tool}(jax.jit(step), *args)."
    )
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(given)):
        raise inside
    call = step.flatten(step.bind(*given))
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in call.arrays):
        raise TypeError(f"`{tool}` measures values, and a ShapeDtypeStruct has none. Pass real arrays.")
    try:
        if not call.layout.is_hashable():
            raise Untraceable("an argument that is no array and not hashable")
        traced = step.trace(call.layout, call.arrays)
    except Untraceable as obstacle:
        raise TypeError(
            f"`{tool}` needs a trace of the step. Give it the part that jax.jit can trace, before that is "
            f"compiled. That is because {obstacle}"
        ) from obstacle.__cause__
    if any(isinstance(x, jax.core.Tracer) for x in traced.body.consts):
        raise inside
    return traced, traced.with_ref_values(call)
