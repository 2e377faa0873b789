"""Directions of vectors, and distances between them."""

from __future__ import annotations

import functools
import math

import chex
import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from stablenum._dtypes import promote
from stablenum._ops.arguments import Axes, Axis, align, canonical_axes, check_shape, common_shape, operands
from stablenum._ops.arithmetic import divide
from stablenum._ops.lengths import direction, length
from stablenum._ops.norms import vector_norm, vector_order
from stablenum._ops.scaling import top_exponent, two_to

_BLOCK_ELEMENTS = 1 << 20  # How many differences `safe_cdist` holds at once, if one row of `b` gives no more.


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
    if order == 2:
        return direction(x, axes)[0]
    if order > 0:  # Only these norms can overflow.
        e = top_exponent(x, axes)
        if order < 2:
            # The slope along an element does not vanish with it, so flush none without need.
            e = jnp.where(jnp.isinf(vector_norm(x, order, axes)), e, jnp.minimum(e, 0))
        x = x * two_to(-e)
    return divide(x, vector_norm(x, order, axes))


def safe_cdist(a: ArrayLike, b: ArrayLike) -> jax.Array:
    """Take the Euclidean distance from each row of `a` to each row of `b`.

    Equal rows are at distance exactly 0, with a zero gradient. The usual `|a|**2 - 2 a.b + |b|**2` loses
    the distance between close rows, and can be negative. This function subtracts first, a block of rows at
    a time, so its memory is in proportion to its operands and its result, for the gradient too.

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
    if b_sharding.spec[-2] is not None:
        if a_rows is None:  # The loop cannot run over rows that are split.
            return _cdist(b, a).mT
        # One mesh axis cannot split both the rows and the columns of the result.
        *batch, _, coordinates = b_sharding.spec
        b = jax.sharding.reshard(b, b_sharding.update(spec=jax.P(*batch, None, coordinates)))

    def distances(rows: jax.Array) -> jax.Array:
        return length(a[..., :, None, :] - rows[..., None, :, :], (a.ndim,)).norm.squeeze(-1)

    count, each = b.shape[-2], math.prod(common_shape(a.shape[:-2], b.shape[:-2]) + a.shape[-2:])
    if not isinstance(count * each, int):  # A symbolic size.
        return distances(b)
    block = max(1, _BLOCK_ELEMENTS // max(each, 1))
    if block >= count or each == 0:
        return distances(b)
    # The gradient subtracts again, or it would keep every block's differences.
    whole = count - count % block
    blocks = jnp.moveaxis(b[..., :whole, :].reshape(*b.shape[:-2], -1, block, b.shape[-1]), -3, 0)
    columns = jnp.moveaxis(lax.map(jax.checkpoint(distances, prevent_cse=False), blocks), 0, -2)
    columns = columns.reshape(*columns.shape[:-2], whole)
    return columns if whole == count else jnp.concatenate([columns, distances(b[..., whole:, :])], -1)
