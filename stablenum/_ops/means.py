"""Means with masks and weights."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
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
from stablenum._ops.scaling import exponent, halves, is_zero, laid_out_like, top_exponent, two_to
from stablenum._ops.shortcut import is_whole, plain_or_careful
from stablenum._ops.slopes import Factors, SafeOp, nan_or_one, times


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
    total = x.sum(axes, keepdims=True)
    return plain_or_careful(
        jnp.isfinite(total), total / jnp.maximum(count, 1), lambda: Pool(axes).mean(x, count)
    )


@_mean.defslopes
def _mean_slopes(out: jax.Array, x: jax.Array, count: jax.Array, *, axes: Axes) -> list[Factors]:
    return [(reciprocal(count),)]


@functools.partial(jax.jit, static_argnames="axes")
def _masked_weighted_mean(
    x: jax.Array, weights: jax.Array, *, mask: jax.Array | None, axes: Axes
) -> jax.Array:
    return _weighted_mean(keep(mask, x), keep(mask, weights), axes).mean


class _Weighted(NamedTuple):
    """A weighted mean, and its total weight as `weight * 2**power`. The power is a whole float."""

    mean: jax.Array
    weight: jax.Array
    power: jax.Array


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _weighted_mean(x: jax.Array, weights: jax.Array, axes: Axes) -> _Weighted:
    total = (x * weights).sum(axes, keepdims=True)
    weight = laid_out_like(_total_weight(x, weights, axes), total)
    power = exponent(weight)
    plain = _Weighted(divide(total, weight), weight * two_to(-power), power.astype(x.dtype))
    return plain_or_careful(
        is_whole(total) & is_whole(weight), plain, lambda: _careful_weighted_mean(x, weights, axes)
    )


def _total_weight(x: jax.Array, weights: jax.Array, axes: Axes) -> jax.Array:
    repeats = math.prod(x.shape[a] for a in axes if weights.shape[a] == 1)
    return weights.sum(axes, keepdims=True) * jnp.asarray(repeats, x.dtype)


def _careful_weighted_mean(x: jax.Array, weights: jax.Array, axes: Axes) -> _Weighted:
    weights = jnp.where(is_zero(weights) & (weights != 0), 0, weights)
    x = keep((weights != 0) | jnp.isfinite(x), laid_out_like(x, weights))
    # The products span twice the dtype's range, so their exponents are carried as integers.
    x_exponent, w_exponent = (exponent(jnp.where(v == 0, 1, v)) for v in (x, weights))
    exponents, power = x_exponent + w_exponent, top_exponent(weights, axes)
    products = (x * two_to(-x_exponent)) * (weights * two_to(-w_exponent))
    top = exponents.max(axes, keepdims=True, where=products != 0, initial=2 * jnp.finfo(x.dtype).minexp)
    total = (products * two_to(exponents - top)).sum(axes, keepdims=True)
    weight = _total_weight(x, weights * two_to(-power), axes)
    first, second = halves(top - power)
    return _Weighted(divide(total, weight) * first * second, weight, power.astype(x.dtype))


@functools.partial(_weighted_mean.defjvp, symbolic_zeros=True)
def _weighted_mean_jvp(
    axes: Axes, primals: tuple[jax.Array, jax.Array], tangents: tuple[Any, Any]
) -> tuple[_Weighted, _Weighted]:
    (x, weights), (dx, dw) = primals, tangents
    out = _weighted_mean(x, weights, axes)
    mean, weight, power = out.mean, out.weight, out.power.astype(f"int{8 * x.dtype.itemsize}")
    x, weights = laid_out_like(x, weights), laid_out_like(weights, x)
    # A zero weight keeps its true derivatives, unless something that is not finite would reach them.
    counted = ~is_zero(weights) | (jnp.isfinite(x) & jnp.isfinite(mean))
    inverse, shrink = reciprocal(weight) * nan_or_one(mean), two_to(-power)
    terms, weight_change = [], jnp.zeros_like(weight)
    if not isinstance(dx, SymbolicZero):
        terms.append(keep(counted, laid_out_like(dx, x)) * ((weights * shrink) * inverse))
    if not isinstance(dw, SymbolicZero):
        dw, x = keep(counted, laid_out_like(dw, x)), keep(counted, x)
        e = jnp.maximum(exponent(x), exponent(mean))
        deviation = jnp.where(inverse == 0, 0, x * two_to(-e) - mean * two_to(-e))
        first, second = halves(e - power)
        terms.append(times(dw, (first, deviation * inverse, second)))
        weight_change = (dw * shrink).sum(axes, keepdims=True)
    change = functools.reduce(jnp.add, terms).sum(axes, keepdims=True)
    return out, _Weighted(change, weight_change, jnp.zeros_like(out.power))
