"""Angles between vectors, and their cosines."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from stablenum._mesh import vary_alike
from stablenum._ops.arguments import Axes, Axis, canonical_axes, common_shape, operands
from stablenum._ops.lengths import Length, direction, length
from stablenum._ops.scaling import is_zero, laid_out_like, top_exponent, two_to
from stablenum._ops.shortcut import either, is_whole, plain_or_careful
from stablenum._ops.slopes import nan_or_one
from stablenum._ops.trigonometry import safe_arccos, safe_arctan2

_STEEP = 0.85  # Beyond this cosine, its rounding costs the angle several ulps.


def safe_cosine_similarity(a: ArrayLike, b: ArrayLike, *, axis: Axis = -1) -> jax.Array:
    """Take the cosine of the angle between vectors, which is 0 with a zero gradient if either is zero.

    Args:
      a: A real array.
      b: A real array that broadcasts against `a`.
      axis: The axis or axes along which a vector lies.

    Returns:
      The cosines, which rounding never takes outside [-1, 1].

    Examples:
      >>> import jax.numpy as jnp, stablenum as sn
      >>> sn.safe_cosine_similarity(jnp.array([[0.0, 0.0], [-4.0, 0.0]]), jnp.array([2.0, 0.0])).tolist()
      [0.0, -1.0]
    """
    return _between(_cosine, a, b, axis)


def safe_angle(a: ArrayLike, b: ArrayLike, *, axis: Axis = -1) -> jax.Array:
    """Take the angle between vectors, which is 0 with a zero gradient if either is zero.

    The arccosine of their cosine cannot tell an angle below 3e-4 from 0 in float32, and has an infinite slope
    there. This keeps its digits near 0 and pi, and has a zero gradient for vectors that are exactly in line.

    Args:
      a: A real array.
      b: A real array that broadcasts against `a`.
      axis: The axis or axes along which a vector lies.

    Returns:
      Angles in [0, pi].

    Examples:
      >>> import jax.numpy as jnp, stablenum as sn
      >>> f"{sn.safe_angle(jnp.array([2.0, 0.0]), jnp.array([1.0, 1e-10])):.3g}"
      '1e-10'
    """
    return _between(_angle, a, b, axis)


def _between(fn: Callable[..., jax.Array], a: ArrayLike, b: ArrayLike, axis: Axis) -> jax.Array:
    (a, b), result = operands(a=a, b=b)
    axes, shape = canonical_axes(axis, a.ndim), common_shape(a.shape, b.shape)

    def whole_vectors(x: jax.Array) -> jax.Array:
        # Broadcasting along the other axes can wait, which spares measuring a vector once per pair.
        return jnp.broadcast_to(x, [shape[i] if i in axes else size for i, size in enumerate(x.shape)])

    return result.strong.cast(fn(whole_vectors(a), whole_vectors(b), axes).squeeze(axes))


@functools.partial(jax.jit, static_argnums=2)
def _cosine(a: jax.Array, b: jax.Array, axes: Axes) -> jax.Array:
    return _with_slopes(a, b, _measure(a, b, axes), axes)


class _Pair(NamedTuple):
    """The cosines between two sets of vectors, and their lengths."""

    cosine: jax.Array
    a_size: Length
    b_size: Length


def _measure(a: jax.Array, b: jax.Array, axes: Axes) -> _Pair:
    a_size, b_size = length(a, axes), length(b, axes)
    product, norms = (a * b).sum(axes, keepdims=True), a_size.norm * b_size.norm
    # A product of exactly 0 is common, and is right unless it underflowed beside small norms.
    trusted = is_whole(norms) & (is_whole(product) | ((abs(product) < 1) & (norms >= 1)))

    def careful() -> jax.Array:
        # XLA would multiply two constant vectors before it shrinks them.
        u, v = lax.optimization_barrier(a), lax.optimization_barrier(b)
        return (a_size.shrink(u) * b_size.shrink(v)).sum(axes, keepdims=True)

    cosine = plain_or_careful(trusted, product / jnp.where(trusted, norms, 1), careful)
    return _Pair(jnp.where(abs(cosine) > 1, jnp.sign(cosine), cosine), a_size, b_size)


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def _with_slopes(a: jax.Array, b: jax.Array, pair: _Pair, axes: Axes) -> jax.Array:
    """Return the cosines that were measured of `a` and `b`, with a derivative that takes one pass."""
    return pair.cosine


@functools.partial(_with_slopes.defjvp, symbolic_zeros=True)
def _cosine_jvp(
    axes: Axes, primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[jax.Array, jax.Array]:
    a, b, (_, a_size, b_size) = primals
    cosine = _with_slopes(*primals, axes)
    u, v = a_size.shrink(a), b_size.shrink(b)
    terms = [
        size.shrink(change) * (other - cosine * own)
        for change, size, own, other in ((tangents[0], a_size, u, v), (tangents[1], b_size, v, u))
        if not isinstance(change, SymbolicZero)
    ]
    return cosine, functools.reduce(jnp.add, terms).sum(axes, keepdims=True)


@functools.partial(jax.jit, static_argnums=2)
def _angle(a: jax.Array, b: jax.Array, axes: Axes) -> jax.Array:
    # A shared operand's gradient is summed over the shards, which must not happen in a branch that some skip.
    a, b = vary_alike(a, b)
    pair = _measure(a, b, axes)
    # A cosine of 0 may stand for a zero vector.
    trusted = (abs(pair.cosine) < _STEEP) & (pair.cosine != 0)
    # Without checkpoints, each branch would write zeros for all that the other keeps for its gradient.
    plain = jax.checkpoint(lambda: safe_arccos(_with_slopes(a, b, pair, axes)), prevent_cse=False)
    return either(trusted, plain, jax.checkpoint(lambda: _careful_angle(a, b, axes), prevent_cse=False))


def _careful_angle(a: jax.Array, b: jax.Array, axes: Axes) -> jax.Array:
    a, b = (x * two_to(-top_exponent(x, axes)) for x in (a, b))
    # Take from `b` the multiple of `a` that clears the place of a's largest element. What is left has the
    # same part across `a`, and too little along it to cancel.
    a_fixed, b_fixed = lax.stop_gradient((laid_out_like(a, b), laid_out_like(b, a)))
    p = abs(a_fixed).max(axes, keepdims=True, initial=0)
    q = jnp.where(abs(a_fixed) == p, b_fixed * jnp.sign(a_fixed), -4).max(axes, keepdims=True, initial=-4)
    rest = _cross_difference(p, b, q, a)
    unit, _ = direction(a, axes)
    across = length(rest - unit * (unit * rest).sum(axes, keepdims=True), axes).norm
    along = (unit * b).sum(axes, keepdims=True) * p
    nothing = is_zero(p) | is_zero(abs(b_fixed).max(axes, keepdims=True, initial=0))
    return safe_arctan2(jnp.where(nothing, 0, across), jnp.where(nothing, 0, along)) * nan_or_one(along)


def _cross_difference(p: jax.Array, b: jax.Array, q: jax.Array, a: jax.Array) -> jax.Array:
    """Return `p * b - q * a` to full precision, for a constant `p` and `q`.

    Products of half-length parts are exact, so it does not matter whether XLA fuses them with a sum.
    """
    info = jnp.finfo(a.dtype)

    def split(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        high = lax.reduce_precision(x, info.nexp, (info.nmant - 1) // 2)
        return high, x - high

    (p1, p2), (b1, b2), (q1, q2), (a1, a2) = map(split, lax.stop_gradient((p, b, q, a)))
    left, right = p1 * b2 + p2 * b1, q1 * a2 + q2 * a1
    middle = left - right
    seen = middle - left
    lost = (left - (middle - seen)) - (right + seen)
    exact = ((p1 * b1 - q1 * a1) + middle) + (lost + (p2 * b2 - q2 * a2))
    # These terms are zero, and carry the derivative.
    return exact + (p * (b - lax.stop_gradient(b)) - q * (a - lax.stop_gradient(a)))
