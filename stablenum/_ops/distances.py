"""Directions of vectors, and angles and distances between them."""

from __future__ import annotations

import functools

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from stablenum._dtypes import promote
from stablenum._ops.arguments import Axes, Axis, align, canonical_axes, check_shape, common_shape, operands
from stablenum._ops.arithmetic import divide
from stablenum._ops.norms import vector_order
from stablenum._ops.scaling import top_exponent, two_to
from stablenum._ops.slopes import Factors, SafeOp
from stablenum._ops.vector_norms import vector_norm


def safe_normalize(x: ArrayLike, *, ord: float | None = 2, axis: Axis = -1) -> jax.Array:
    """Scale vectors to norm 1. The zero vector stays zero, with a zero gradient.

    An epsilon in the divisor shortens small vectors, and makes the gradient at zero `1 / epsilon`.

    Args:
      x: A real array.
      ord: The order of the vector norm.
      axis: The axis along which a vector lies. Several axes form one vector, not a matrix.

    Returns:
      An array of the shape of `x`.

    Examples:
      >>> import jax.numpy as jnp, stablenum as sn
      >>> sn.safe_normalize(jnp.array([[0.0, 0.0], [0.0, 2.0**-100]])).tolist()
      [[0.0, 0.0], [0.0, 1.0]]
    """
    (x,), result = operands(x=x)
    return result.strong.cast(_normalize(x, vector_order(ord), canonical_axes(axis, x.ndim)))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _normalize(x: jax.Array, order: float, axes: Axes) -> jax.Array:
    if order > 0:  # Only these norms can overflow.
        e = top_exponent(x, axes)
        if order < 2:
            # The slope along an element does not vanish with it, so flush none without need.
            e = jnp.where(jnp.isinf(vector_norm(x, order, axes)), e, jnp.minimum(e, 0))
        x = x * two_to(-e)
    return divide(x, vector_norm(x, order, axes))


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
    (a, b), result = operands(a=a, b=b)
    return result.strong.cast(_cosine(a, b, canonical_axes(axis, a.ndim)))


@functools.partial(jax.jit, static_argnums=2)
def _cosine(a: jax.Array, b: jax.Array, axes: Axes) -> jax.Array:
    shape = common_shape(a.shape, b.shape)

    def direction(x: jax.Array) -> jax.Array:
        # Broadcasting along the other axes can wait, which spares normalizing a vector once per pair.
        x = jnp.broadcast_to(x, [shape[i] if i in axes else size for i, size in enumerate(x.shape)])
        return _normalize(x, 2, axes)

    return _trim((direction(a) * direction(b)).sum(axes))


@SafeOp
def _trim(cosine: jax.Array) -> jax.Array:
    return jnp.where(abs(cosine) > 1, jnp.sign(cosine), cosine)


@_trim.defslopes
def _trim_slopes(out: jax.Array, cosine: jax.Array) -> list[Factors]:
    # Only rounding is trimmed, and the curvature at parallel vectors is real.
    return [(jnp.ones_like(cosine),)]


def safe_cdist(a: ArrayLike, b: ArrayLike) -> jax.Array:
    """Take the Euclidean distance from each row of `a` to each row of `b`.

    Equal rows are at distance exactly 0, with a zero gradient. The usual `|a|**2 - 2 a.b + |b|**2` loses
    the distance between close rows, and can be negative. This function subtracts first, so it needs up to
    `n * m * d` elements of memory.

    Args:
      a: Points of shape `(..., n, d)`.
      b: Points of shape `(..., m, d)`. The leading axes broadcast against those of `a`.

    Returns:
      Distances of shape `(..., n, m)`.

    Examples:
      >>> import jax.numpy as jnp, stablenum as sn
      >>> points = jnp.array([[1e6, 0.0], [1e6 + 3, 4.0]])
      >>> sn.safe_cdist(points, points).tolist()
      [[0.0, 5.0], [5.0, 0.0]]
    """
    (a, b), result = promote(a=a, b=b)
    for name, x in (("a", a), ("b", b)):
        message = f"`{name}` must have shape (..., points, coordinates), got {x.shape}"
        chex.assert_shape(x, (..., None, None), custom_message=message, include_default_message=False)
    check_shape("b", b, (*b.shape[:-1], a.shape[-1]), "as many coordinates as `a`")
    batch = common_shape(a.shape[:-2], b.shape[:-2])
    return result.strong.cast(
        _cdist(align("a", a, batch + a.shape[-2:]), align("b", b, batch + b.shape[-2:]))
    )


@jax.jit
def _cdist(a: jax.Array, b: jax.Array) -> jax.Array:
    a_rows, b_sharding = jax.typeof(a).sharding.spec[-2], jax.typeof(b).sharding
    if a_rows is not None and b_sharding.spec[-2] is not None:
        # One mesh axis cannot split both the rows and the columns of the result.
        *batch, _, coordinates = b_sharding.spec
        b = jax.sharding.reshard(b, b_sharding.update(spec=jax.P(*batch, None, coordinates)))
    return vector_norm(a[..., :, None, :] - b[..., None, :, :], 2, (a.ndim,)).squeeze(-1)
