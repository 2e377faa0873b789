"""Chooses the arguments near a point. They are the same in every call, so results can be repeated."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from stablenum._mesh import manual_axes, vary, varying_axes

# Two random directions, each followed by its opposite.
DIRECTIONS = 4
# Each step is 3 times the one before, from 3e-15, whose square is well inside float32, to 2e9. With a
# power of 2 every run would round alike, and rounding errors would pass for a trend.
RATIO = 3.0
STEPS = (RATIO ** np.arange(-30.5, 20)).astype(np.float32)


def displacement(
    x: jax.Array, step: ArrayLike, direction: ArrayLike, seed: int, positive: ArrayLike = False, is_relative: ArrayLike = True
) -> jax.Array:
    """Returns what to add to `x`: about `step` for each element.

    Args:
      direction: a number below `DIRECTIONS`. The elements of 0 have random signs. Those of 2 are positive.
      seed: a number that is different for each argument.
      positive: whether the elements of direction 0 are positive too. More domains lie that way.
      is_relative: whether that is multiplied by the element's size, if it is over 1.
    """
    direction = jnp.asarray(direction, jnp.uint32)

    def part(seed: int) -> jax.Array:
        bits = scrambled(_positions(x) + scrambled(2 * np.uint32(seed) + direction // 2))
        is_negative = ((bits & 1 == 1) & (direction < 2) & jnp.logical_not(positive)) ^ (direction % 2 == 1)
        size = 0.5 + (bits >> 8).astype(jnp.float32) / np.float32(2**24)
        return (jnp.where(is_negative, -size, size) * step).astype(x.dtype)

    unit = part(2 * seed) + 1j * part(2 * seed + 1) if jnp.iscomplexobj(x) else part(2 * seed)
    return jnp.where(jnp.isfinite(x), unit * jnp.maximum(abs(x) * is_relative, 1).astype(x.dtype), 0)


def scrambled(bits: jax.Array) -> jax.Array:
    """Hashes uint32s. It compiles several times faster than `jax.random`, and needs no key for each shard."""
    for _ in range(2):
        bits = (bits ^ (bits >> 15)) * np.uint32(0x9E3779B1) + np.uint32(1)
    return bits ^ (bits >> 15)


def _positions(x: jax.Array) -> jax.Array:
    """Numbers the elements of `x`, differently on each shard that has other elements."""
    sharding = jax.typeof(x).sharding
    layout = sharding.update(spec=jax.P(*sharding.spec.partitions)) if any(sharding.spec.partitions) else None
    positions = jnp.uint32(0)
    # Without `check_vma`, JAX does not say along which axes an array differs.
    for axis in sorted(varying_axes(x) if varying_axes(vary(x)) else manual_axes(), key=str):
        positions = scrambled(positions + lax.axis_index(axis).astype(jnp.uint32))
    for axis, length in enumerate(x.shape):
        index = lax.broadcasted_iota(jnp.uint32, x.shape, axis, out_sharding=layout)
        positions = positions * np.uint32(length) + index
    return positions
