"""The mean and the variance, to full precision at any magnitude and any offset."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from stablenum._ops.pooling import Pool, keep
from stablenum._ops.scaling import exponent, is_zero, two_to
from stablenum._ops.shortcut import plain_or_careful

_MODERATE = 2.0**60


class Moments(NamedTuple):
    """The moments of `x * scale`. The last four fields are constants to a derivative.

    Attributes:
      offsets: `x * scale - anchor`, for excluded elements too.
      residual: The mean of the offsets: what rounding left out of the anchor.
      var: The variance, with divisor `n`.
      anchor: The float nearest to the mean.
      scale: A power of two that keeps every square in range.
      unit: `1 / scale`.
      n: The number of elements.
    """

    offsets: jax.Array
    residual: jax.Array
    var: jax.Array
    anchor: jax.Array
    scale: jax.Array
    unit: jax.Array
    n: jax.Array


def moments(
    x: jax.Array, mask: jax.Array | None, pool: Pool, *, floor: float | jax.Array = 0, centre: bool = True
) -> Moments:
    """Measure `x` over `pool`.

    Args:
      x: A real array in its working dtype.
      mask: The elements that count.
      pool: What to reduce.
      floor: A magnitude that must stay in range once it is scaled and squared.
      centre: Whether to subtract the mean. If not, `var` is the mean square.
    """
    count = pool.size(x, mask)
    floor = lax.stop_gradient(jnp.asarray(floor, x.dtype))
    residual, var, *constants = _measure(x, mask, count, floor, pool, centre)
    anchor, scale, unit = lax.stop_gradient(constants)
    return Moments(x * scale - anchor, residual, var, anchor, scale, unit, count)


def average(x: jax.Array, mask: jax.Array | None, count: jax.Array, pool: Pool) -> jax.Array:
    """Return the mean of the `count` elements that `mask` keeps, or 0 if there is none."""
    return pool.sum(keep(mask, x)) / jnp.maximum(count, 1)


class _Sums(NamedTuple):
    """The fields of `Moments` that take a pass over the data."""

    residual: jax.Array
    var: jax.Array
    anchor: jax.Array
    scale: jax.Array
    unit: jax.Array


@functools.partial(jax.custom_jvp, nondiff_argnums=(4, 5))
def _measure(
    x: jax.Array, mask: jax.Array | None, count: jax.Array, floor: jax.Array, pool: Pool, centre: bool
) -> _Sums:
    mean = functools.partial(average, mask=mask, count=count, pool=pool)
    # Measuring from an element makes constant data exact.
    pivot = pool.element(x, mask) if centre else jnp.zeros_like(count)

    def careful() -> _Sums:
        # A first pass finds the scale and the anchor.
        half = jnp.where(abs(pivot) > 1, 0.5, jnp.ones_like(pivot))  # So that no difference overflows.
        rough = keep(mask, lax.stop_gradient(x) * half - pivot * half)
        spread = pool.sum(abs(rough))
        # Constant data has no square to protect, and `floor` must not be scaled away beside it.
        e = jnp.where(is_zero(spread), 0, exponent(jnp.maximum(spread, floor)))
        scale = two_to(-e)
        anchor = pivot * scale + pool.mean(rough, count) * (scale / half) if centre else jnp.zeros_like(scale)
        offsets = keep(mask, x * scale - anchor)
        residual = mean(offsets) if centre else jnp.zeros_like(scale)
        # No element is nearer to the mean than the anchor, so this difference loses one bit at most.
        var = mean(jnp.square(offsets)) - jnp.square(residual)
        return _Sums(residual, jnp.where(var < 0, 0, var), anchor, scale, two_to(e))

    if pool.axis_name is not None:  # Shards that took different branches would wait for each other.
        return careful()
    anchor = pivot + mean(x - pivot) if centre else pivot
    var = mean(jnp.square(keep(mask, x - anchor)))
    # With the sign moved, XLA fuses this difference with its sum. It would store one that two sums share.
    residual = mean(x + lax.stop_gradient(-anchor)) if centre else jnp.zeros_like(var)
    one, padded = jnp.ones_like(var), var + floor * floor
    # The bounds leave room for the cube of the reciprocal spread, which second derivatives hold.
    in_range = (padded > 1 / _MODERATE) & (padded < _MODERATE)
    # Beside a mean of up to 256 spreads, the residual's square is below the variance's last digit.
    trusted = in_range & ((anchor * anchor <= 2.0**16 * var) | (var == 0))
    return plain_or_careful(trusted, _Sums(residual, var, anchor * one, one, one), careful)


@_measure.defjvp
def _measure_jvp(
    pool: Pool, centre: bool, primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[_Sums, _Sums]:
    x, mask, count, _ = primals
    out = _measure(*primals, pool, centre)
    anchor, scale = lax.stop_gradient((out.anchor, out.scale))
    mean = functools.partial(average, mask=mask, count=count, pool=pool)
    dx, deviations = tangents[0] * scale, keep(mask, (x * scale - anchor) - out.residual)
    zeros = jax.tree.map(jnp.zeros_like, out)
    return out, zeros._replace(residual=mean(dx) if centre else zeros.residual, var=2 * mean(deviations * dx))
