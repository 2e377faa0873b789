"""The products in a derivative, computed so that a zero tangent leaks nothing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from stablenum._finite import widen
from stablenum._jaxpr.nodes import Node
from stablenum._mesh import spread_like
from stablenum._stabilize.rules import Arrays, replaced

Compute = Callable[[Arrays], jax.Array]


def _is_bad(x: jax.Array) -> jax.Array:
    return ~jnp.isfinite(widen(x))


def _is_zero(x: jax.Array) -> jax.Array:
    return widen(x) == 0


def elementwise(
    out: jax.Array, absorbing: Arrays, factors: Arrays, divisors: Arrays, flatten: jax.Array
) -> jax.Array:
    """Mends the product or quotient `out`.

    Args:
      absorbing: the operands whose zeros make it zero, whatever the other is.
      factors: the slopes by which it multiplies.
      divisors: those by which it divides.
      flatten: whether a slope that is not finite counts as zero.
    """
    singular = [*map(_is_bad, factors), *(_is_zero(x) | jnp.isnan(widen(x)) for x in divisors)]
    reasons = [*map(_is_zero, absorbing), *(flatten & flags for flags in singular)]
    return jnp.where(functools.reduce(jnp.logical_or, reasons), jnp.zeros_like(out), out)


def contraction(
    node: Node, compute: Compute, operands: Arrays, slopes: Sequence[int], flatten: jax.Array
) -> jax.Array:
    """Computes a matrix product or a convolution. A slope that meets only zeros adds nothing."""

    def without(i: int, dropped: jax.Array) -> jax.Array:
        return jnp.where(dropped, jnp.zeros_like(operands[i]), operands[i])

    bad = {i: _is_bad(operands[i]) for i in slopes}
    if node.name == "dot_general":
        idle = {i: flatten | _meets_only_zeros(node, operands, i) for i in slopes}
        return compute(replaced(operands, {i: without(i, bad[i] & idle[i]) for i in slopes}))
    out = compute(replaced(operands, {i: without(i, bad[i]) for i in slopes}))
    for i in slopes:  # The same product of flags counts the bad terms that were left out.
        flags = {i: bad[i] & ~flatten, 1 - i: ~_is_zero(operands[1 - i])}
        met = compute(replaced(operands, {n: x.astype(operands[n].dtype) for n, x in flags.items()}))
        out = jnp.where(_is_zero(met), out, jnp.full_like(out, jnp.nan))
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


def solve(node: Node, compute: Compute, operands: Arrays, flatten: jax.Array, h: jax.Array) -> jax.Array:
    """Solves for a tangent. A zero right-hand side gives zero, whatever the matrix."""
    params, right = node.eqn.params, operands[-1]
    if node.name == "triangular_solve" and not params["unit_diagonal"]:
        matrix = operands[0]
        pivots = spread_like(jnp.eye(matrix.shape[-1], dtype=bool), matrix) & (matrix == 0)
        # To divide by a huge pivot is to give its unknown a zero slope.
        huge = jnp.sqrt(jnp.finfo(matrix.dtype).max) ** 1.75
        operands = [jnp.where(pivots, jnp.where(flatten, huge, h).astype(matrix.dtype), matrix), right]
    axis = -2 if params.get("left_side", True) else -1
    out = compute(operands)
    return lax.select(spread_like(_is_zero(right).all(axis, keepdims=True), out), jnp.zeros_like(out), out)
