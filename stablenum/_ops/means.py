"""Means with masks and weights."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from stablenum._ops.arguments import (
    Axes,
    Axis,
    boolean_mask,
    canonical_axes,
    common_shape,
    drop_axes,
    operands,
)
from stablenum._ops.arithmetic import divide, reciprocal
from stablenum._ops.pooling import Pool, keep
from stablenum._ops.scaling import exponent, halves, top_exponent, two_to
from stablenum._ops.slopes import Factors, SafeOp


def safe_mean(
    x: ArrayLike,
    axis: Axis = None,
    *,
    weights: ArrayLike | None = None,
    where: ArrayLike | None = None,
    keepdims: bool = False,
) -> jax.Array:
    """Take a masked or weighted mean, which is 0 when the total weight is 0.

    `(x * weights).sum() / weights.sum()` is NaN for a batch of padding, and when a zero weight meets an
    infinite loss. Here a zero weight excludes its element, as `where` does, whatever the element holds.

    Args:
      x: A real array.
      axis: The axis or axes to reduce, or `None` for all.
      weights: Weights of any sign, which broadcast against `x`.
      where: A boolean mask of the elements that count, which broadcasts to the others.
      keepdims: Whether the reduced axes stay, with length 1.

    Returns:
      The mean.

    Examples:
      >>> import jax.numpy as jnp, stablenum as sn
      >>> losses = jnp.array([1.0, 3.0, jnp.inf])
      >>> float(sn.safe_mean(losses, weights=jnp.array([1, 1, 0])))
      2.0
      >>> float(sn.safe_mean(losses, weights=jnp.zeros(3)))
      0.0
    """
    arrays, result = operands(x=x) if weights is None else operands(x=x, weights=weights)
    shape = common_shape(*(array.shape for array in arrays))
    axes = canonical_axes(axis, len(shape))
    mean = (_masked_mean if weights is None else _masked_weighted_mean)(
        *arrays, mask=boolean_mask(where, shape), axes=axes
    )
    return result.strong.cast(drop_axes(mean, axes, keepdims))


@functools.partial(jax.jit, static_argnames="axes")
def _masked_mean(x: jax.Array, *, mask: jax.Array | None, axes: Axes) -> jax.Array:
    return _mean(keep(mask, x), Pool(axes).size(x, mask), axes=axes)


@SafeOp
def _mean(x: jax.Array, count: jax.Array, *, axes: Axes) -> jax.Array:
    return Pool(axes).mean(x, count)


@_mean.defslopes
def _mean_slopes(out: jax.Array, x: jax.Array, count: jax.Array, *, axes: Axes) -> list[Factors]:
    return [(reciprocal(count),)]


@functools.partial(jax.jit, static_argnames="axes")
def _masked_weighted_mean(
    x: jax.Array, weights: jax.Array, *, mask: jax.Array | None, axes: Axes
) -> jax.Array:
    weights = keep(mask, weights)
    # A zero weight keeps its true derivatives, unless something that is not finite would reach them.
    finite = jnp.isfinite(x) & jnp.isfinite(weights)
    sound = (finite | (weights == 0)).all(axes, keepdims=True)
    counted = (weights != 0) | (finite & sound)
    counted = counted if mask is None else counted & mask
    return _weighted_mean(keep(counted, x), keep(counted, weights), axes=axes)


@SafeOp
def _weighted_mean(x: jax.Array, weights: jax.Array, *, axes: Axes) -> jax.Array:
    # The products span twice the dtype's range, so their exponents are carried as integers.
    x_exponent, w_exponent = (exponent(jnp.where(v == 0, 1, v)) for v in (x, weights))
    exponents, w_top = x_exponent + w_exponent, top_exponent(weights, axes)
    products = (x * two_to(-x_exponent)) * (weights * two_to(-w_exponent))
    top = exponents.max(axes, keepdims=True, where=products != 0, initial=2 * jnp.finfo(x.dtype).minexp)
    total = (products * two_to(exponents - top)).sum(axes, keepdims=True)
    first, second = halves(top - w_top)
    return divide(total, (weights * two_to(-w_top)).sum(axes, keepdims=True)) * first * second


@_weighted_mean.defslopes
def _weighted_mean_slopes(out: jax.Array, x: jax.Array, weights: jax.Array, *, axes: Axes) -> list[Factors]:
    w_top = top_exponent(weights, axes)
    weights = weights * two_to(-w_top)
    inverse = reciprocal(weights.sum(axes, keepdims=True))
    e = jnp.maximum(exponent(x), exponent(out))
    deviation = jnp.where(inverse == 0, 0, x * two_to(-e) - out * two_to(-e))
    first, second = halves(e - w_top)
    return [(weights * inverse,), (first, deviation * inverse, second)]
