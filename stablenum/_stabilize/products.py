"""The products in a derivative: a zero tangent leaks nothing, and a singular slope can count as zero."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from stablenum._finite import widen
from stablenum._jaxpr.nodes import Node
from stablenum._mesh import spread_like
from stablenum._primitives import SOLVES, Kind
from stablenum._stabilize.precision import bind_promoted
from stablenum._stabilize.rules import Arrays, replaced
from stablenum._tree import is_inexact


def is_product(node: Node) -> bool:
    multiplies = node.name in ("mul", "div", *SOLVES) or (node.op.kind is Kind.PRODUCT and node.op.sums)
    return multiplies and is_inexact(node.eqn.outvars[0].aval)


def singular(node: Node, position: int, slope: jax.Array) -> jax.Array:
    """Tells which elements of an operand stand for a slope that is not finite."""
    if node.name == "triangular_solve":
        has_pivots = not node.eqn.params["unit_diagonal"]
        return spread_like(jnp.eye(slope.shape[-1], dtype=bool) & has_pivots, slope) & (slope == 0)
    return (
        _is_zero(slope) | jnp.isnan(widen(slope)) if (node.name, position) == ("div", 1) else _is_bad(slope)
    )


def multiply(
    node: Node, operands: Arrays, slopes: Sequence[int], absorbing: Sequence[int], flat: dict[int, jax.Array]
) -> jax.Array:
    """Applies a node of which `is_product` holds.

    Args:
      slopes: the operands that may be slopes.
      absorbing: the operands whose zeros make an elementwise product zero, whatever the other is.
      flat: for some slopes, the elements that count as zero.
    """
    if node.name in SOLVES:
        return _solve(node, operands, flat)
    if node.op.kind is Kind.PRODUCT:
        flattened = replaced(operands, {i: without(operands[i], flags) for i, flags in flat.items()})
        return _contraction(node, flattened, slopes)
    (out,), reasons = (
        bind_promoted(node, operands),
        [*(_is_zero(operands[i]) for i in absorbing), *flat.values()],
    )
    return without(out, functools.reduce(jnp.logical_or, reasons)) if reasons else out


def _is_bad(x: jax.Array) -> jax.Array:
    return ~jnp.isfinite(widen(x))


def _is_zero(x: jax.Array) -> jax.Array:
    return widen(x) == 0


def without(x: jax.Array, dropped: jax.Array) -> jax.Array:
    sharding = jax.typeof(x).sharding
    if sharding.spec.unreduced:  # `where` does not take a sum that the mesh has left unfinished.
        return jax.sharding.reshard(without(widen(x), dropped).astype(x.dtype), sharding)
    return jnp.where(dropped, jnp.zeros_like(x), x)


def _contraction(node: Node, operands: Arrays, slopes: Sequence[int]) -> jax.Array:
    """Computes a matrix product or a convolution. A slope that meets only zeros adds nothing."""

    def compute(changes: dict[int, jax.Array]) -> jax.Array:
        return bind_promoted(node, replaced(operands, changes))[0]

    bad = {i: _is_bad(operands[i]) for i in slopes}
    if node.name == "dot_general":
        return compute(
            {i: without(operands[i], bad[i] & _meets_only_zeros(node, operands, i)) for i in slopes}
        )
    out = compute({i: without(operands[i], bad[i]) for i in slopes})
    for i in slopes:  # The same product of flags counts the bad terms that were left out.
        flags = {i: bad[i], 1 - i: ~_is_zero(operands[1 - i])}
        met = compute({n: x.astype(operands[n].dtype) for n, x in flags.items()})
        out = out + without(met * jnp.nan, _is_zero(met))
    return out


def _meets_only_zeros(node: Node, operands: Arrays, side: int) -> jax.Array:
    """Tells it for each element of one side of a `dot_general`."""
    contracted, batch = node.eqn.params["dimension_numbers"]
    mine, theirs = ([*contracted[i], *batch[i]] for i in (side, 1 - side))
    other = operands[1 - side]
    free = tuple(axis for axis in range(other.ndim) if axis not in theirs)
    zeros = abs(widen(other)).sum(free) == 0
    order = [sorted(theirs).index(theirs[mine.index(axis)]) for axis in sorted(mine)]
    return spread_like(zeros.transpose(order), operands[side], tuple(sorted(mine)))


def _solve(node: Node, operands: Arrays, flat: dict[int, jax.Array]) -> jax.Array:
    """Solves for a tangent. A zero right-hand side gives zero, whatever the matrix."""
    right = operands[-1]
    if node.name == "triangular_solve" and 0 in flat:
        # To divide by a huge pivot is to give its unknown a zero slope.
        huge = jnp.sqrt(jnp.finfo(right.dtype).max) ** 1.75
        operands = [jnp.where(flat[0], huge.astype(right.dtype), operands[0]), right]
    axis = -2 if node.eqn.params.get("left_side", True) else -1
    (out,) = bind_promoted(node, operands)
    return lax.select(spread_like(_is_zero(right).all(axis, keepdims=True), out), jnp.zeros_like(out), out)
