"""The mean and the variance, to full precision at any magnitude and any offset."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from stablenum._ops.pooling import Pool, keep
from stablenum._ops.scaling import exponent, is_zero, two_to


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

    def average(v: jax.Array) -> jax.Array:
        return pool.sum(keep(mask, v)) / jnp.maximum(count, 1)

    # A first pass finds the scale and the anchor. Measuring from an element makes constant data exact.
    pivot = pool.element(x, mask) if centre else jnp.zeros_like(count)
    half = jnp.where(abs(pivot) > 1, 0.5, jnp.ones_like(pivot))  # So that no difference overflows.
    rough = keep(mask, lax.stop_gradient(x) * half - pivot * half)
    spread = pool.sum(abs(rough))
    # Constant data has no square to protect, and `floor` must not be scaled away beside it.
    e = jnp.where(is_zero(spread), 0, exponent(jnp.maximum(spread, floor)))
    scale = two_to(-e)
    if centre:
        anchor = pivot * scale + pool.mean(rough, count) * (scale / half)
        offsets = x * scale - anchor
        residual = average(offsets)
    else:
        offsets = x * scale
        anchor = residual = jnp.zeros_like(scale)
    # No element is nearer to the mean than the anchor, so this difference loses one bit at most.
    var = average(jnp.square(keep(mask, offsets))) - jnp.square(residual)
    return Moments(offsets, residual, jnp.where(var < 0, 0, var), anchor, scale, two_to(e), count)
