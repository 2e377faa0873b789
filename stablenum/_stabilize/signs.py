"""Finds operands that cannot be zero, such as a variance plus an epsilon.

Most networks divide by nothing else. They then have no singular site, and compile no search for limits.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend import core

from stablenum._jaxpr.nodes import Body, Node
from stablenum._stabilize.names import KEEP_SIGN
from stablenum._tree import is_inexact


class Sign(enum.IntEnum):
    """What is known of every element that is not NaN. Each says more than the one before."""

    UNKNOWN = 0
    NOT_NEGATIVE = 1
    EXPONENTIAL = 2  # One may underflow. Their sum counts as positive: no limit hides in it.
    POSITIVE = 3


def operand_signs(body: Body) -> dict[Node, list[Sign]]:
    found: dict[Node, list[Sign]] = {}
    _follow(body, [Sign.UNKNOWN] * len(body.jaxpr.invars), found)
    return found


def _follow(body: Body, signs: Sequence[Sign], found: dict[Node, list[Sign]]) -> list[Sign]:
    known = dict(zip(body.jaxpr.invars, signs, strict=True))

    def read(atom: core.Var | core.Literal) -> Sign:
        return _of_literal(atom) if isinstance(atom, core.Literal) else known.get(atom, Sign.UNKNOWN)

    for node in body.nodes:
        found[node] = operands = [read(atom) for atom in node.eqn.invars]
        if node.op.body:
            results = _follow(node.bodies[0], node.operands_of(node.bodies[0], operands), found)
            known.update(zip(node.eqn.outvars, results, strict=True))
            continue
        for inner in node.bodies:
            _follow(inner, [Sign.UNKNOWN] * len(inner.jaxpr.invars), found)
        if len(node.eqn.outvars) == 1 and _is_real(node.eqn.outvars[0].aval):
            known[node.eqn.outvars[0]] = _of_result(node, operands)
    return [read(atom) for atom in body.jaxpr.outvars]


def _is_real(aval: Any) -> bool:
    return is_inexact(aval) and jnp.issubdtype(aval.dtype, jnp.floating)


def _of_literal(atom: Any) -> Sign:
    if np.ndim(atom.val) or not _is_real(atom.aval):
        return Sign.UNKNOWN
    value = float(np.asarray(atom.val))
    if value >= float(jnp.finfo(atom.aval.dtype).tiny):
        return Sign.POSITIVE
    return Sign.NOT_NEGATIVE if value >= 0 else Sign.UNKNOWN


def _of_result(node: Node, operands: list[Sign]) -> Sign:
    name, eqn = node.name, node.eqn
    if name in KEEP_SIGN:
        return operands[0]
    if name == "convert_element_type":
        narrows = eqn.params["new_dtype"].itemsize < eqn.invars[0].aval.dtype.itemsize
        return min(operands[0], Sign.NOT_NEGATIVE) if narrows else operands[0]
    if name == "exp":
        return Sign.EXPONENTIAL
    if name == "reduce_sum":
        return Sign.POSITIVE if operands[0] >= Sign.EXPONENTIAL else operands[0]
    if name == "max" or (name == "add" and min(operands) > Sign.UNKNOWN):
        return max(operands)
    if name in ("abs", "sqrt"):
        return max(operands[0], Sign.NOT_NEGATIVE)
    squares = name == "square" or (name == "mul" and eqn.invars[0] is eqn.invars[1])
    if squares or (name == "integer_pow" and eqn.params["y"] % 2 == 0):
        return Sign.NOT_NEGATIVE
    return min(*operands, Sign.NOT_NEGATIVE) if name in ("mul", "div") else Sign.UNKNOWN
