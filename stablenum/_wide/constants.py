"""Recovers a number that JAX rounded as it traced the step: in bfloat16, `0.999 * x` is `1.0 * x`."""

from __future__ import annotations

import dis
import functools
import types

import jax.numpy as jnp
import numpy as np
from jax.extend import core

from stablenum._jaxpr import source
from stablenum._jaxpr.nodes import Node
from stablenum._wide.operations import SINGLE, width


def as_written(node: Node) -> dict[int, float]:
    """Returns, by position, the operands of half-precision arithmetic that the source has more exactly."""
    if node.name not in ("add", "sub", "mul", "div") or width(node) >= SINGLE:
        return {}
    found = {}
    for position, atom in enumerate(node.eqn.invars):
        is_number = isinstance(atom, core.Literal) and not np.ndim(atom.val)
        if is_number and (frames := source.frames_outside_jax(node)):
            with np.errstate(over="ignore"):
                fitting = {x for x in _numbers(*frames[0]) if np.array(x, atom.aval.dtype) == atom.val}
            if len(fitting) == 1 and (number := fitting.pop()) != float(atom.val):
                found[position] = number
    return found if jnp.issubdtype(node.eqn.outvars[0].aval.dtype, jnp.floating) else {}


@functools.lru_cache(maxsize=1024)
def _numbers(code: types.CodeType, address: int) -> list[float]:
    """Returns the numbers in the expression whose operator is at `address`."""

    def span(instruction: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
        first, last, start, end = (x or 0 for x in instruction.positions or (0, 0, 0, 0))
        return (first, start), (last, end)

    before = [each for each in dis.get_instructions(code) if each.offset <= address]
    if before[-1].opname != "BINARY_OP":
        return []
    start, end = span(before[-1])
    inside = (each for each in before if start <= span(each)[0] and span(each)[1] <= end)
    loads = (each.argval for each in inside if each.opname in ("LOAD_CONST", "LOAD_SMALL_INT"))
    return [float(x) for x in loads if isinstance(x, int | float)]
