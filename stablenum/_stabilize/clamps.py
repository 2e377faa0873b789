"""Finds the clamps that keep an operand inside its domain, as in `arccos(clip(cosine, -1, 1))`.

At a tie JAX gives a maximum half the slope. But an operand that only touches the edge is never clamped, and
has all of its slope there.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from stablenum._jaxpr.nodes import Body, Node, variables
from stablenum._stabilize import nudges
from stablenum._stabilize.names import KEEP_SIGN

_SIDES = {"max": (1,), "min": (-1,), "clamp": (1, -1)}  # Of its bound, the sides that each lets through.


def guarded_points(body: Body) -> dict[Node, set[float]]:
    """Returns each clamp whose result is an operand that may be singular, with the points where it is."""
    found: dict[Node, set[float]] = {}
    _follow(body, [()] * len(body.invars), found)
    return found


def _follow(
    body: Body, given: Sequence[tuple[Node, ...]], found: dict[Node, set[float]]
) -> list[tuple[Node, ...]]:
    """Returns, for each result, the clamps that it has just come through."""
    clamps: dict[Any, tuple[Node, ...]] = dict(zip(body.invars, given, strict=True))

    def read(atom: Any) -> tuple[Node, ...]:
        return clamps.get(atom, ()) if variables([atom]) else ()

    for node in body.nodes:
        operands, results = list(map(read, node.eqn.invars)), []
        for edge in nudges.edges(node):
            for clamp in operands[edge.operand]:
                if edge.side in _SIDES[clamp.name]:
                    found.setdefault(clamp, set()).add(edge.point)
        if node.op.body:
            results = _follow(node.bodies[0], node.operands_of(node.bodies[0], operands), found)
        elif node.name in _SIDES:
            results = [tuple(dict.fromkeys(sum(operands, (node,))))]
        elif node.name in (*KEEP_SIGN, "convert_element_type"):
            results = operands[:1]
        else:
            for inner in node.bodies:
                _follow(inner, [()] * len(inner.invars), found)
        clamps.update(zip(node.eqn.outvars, results, strict=False))
    return list(map(read, body.outvars))


def with_whole_slope(node: Node, operands: Sequence[jax.Array], out: jax.Array, point: float) -> jax.Array:
    """Returns `out`. Where the clamp ties at `point`, it has the whole slope of the operand that moves."""
    tied = operands[1:2] if node.name == "clamp" else operands
    ties = functools.reduce(operator.and_, [x == point for x in (out, *tied)])
    return jnp.where(ties, point + sum(jnp.asarray(x) - point for x in tied), out)
