"""Reductions over the elements that share a statistic."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from stablenum._ops.arguments import Axes

HEADROOM = 2.0**64  # More than any count.


def keep(mask: jax.Array | None, x: jax.Array, other: float | jax.Array = 0) -> jax.Array:
    """Replace what `mask` excludes. Unlike a product, this stops NaNs in both directions."""
    return x if mask is None else jnp.where(mask, x, other)


def regrow(mean: jax.Array) -> jax.Array:
    """Undo a division by `HEADROOM`. Rounding must not take a mean of finite numbers out of range."""
    limit = float(jnp.finfo(mean.dtype).max) / HEADROOM
    return jnp.where(jnp.isfinite(mean), jnp.clip(mean, -limit, limit), mean) * HEADROOM


class Pool(NamedTuple):
    """Axes of an array, and perhaps a mapped axis, to reduce together. Results keep their dimensions."""

    axes: Axes
    axis_name: Hashable | None = None
    axis_index_groups: tuple[tuple[int, ...], ...] | None = None

    def sum(self, x: jax.Array) -> jax.Array:
        return self._across_shards(x.sum(self.axes, keepdims=True))

    def mean(self, x: jax.Array, count: jax.Array) -> jax.Array:
        """Return the sum over `count`, even where the sum itself overflows. No element gives 0."""
        count = jnp.maximum(count, 1)
        total = self.sum(x)
        # Shrinking flushes small elements, so it serves only where the plain sum has overflowed.
        return jnp.where(jnp.isfinite(total), total / count, regrow(self.sum(x * (1 / HEADROOM)) / count))

    def element(self, x: jax.Array, mask: jax.Array | None) -> jax.Array:
        """Return one of the elements that `mask` keeps, as a constant, or 0 if there is none."""
        x = lax.stop_gradient(x)
        spec = jax.typeof(x).sharding.spec
        if mask is None and all(x.shape[a] != 0 and spec[a] is None for a in self.axes):
            # The first will do, and costs no pass over the data.
            x = x[tuple(slice(1) if a in self.axes else slice(None) for a in range(x.ndim))]
        x = keep(mask, x, -jnp.inf).max(self.axes, keepdims=True, initial=-jnp.inf)
        if self.axis_name is not None:
            x = lax.pmax(x, self.axis_name, axis_index_groups=self.axis_index_groups)
        return jnp.where(x == -jnp.inf, 0, x)

    def size(self, x: jax.Array, mask: jax.Array | None) -> jax.Array:
        """Return how many elements `mask` keeps, in the dtype of `x`, without broadcasting the mask."""
        mask = jnp.ones((1,) * x.ndim, bool) if mask is None else mask
        repeats = math.prod(x.shape[a] for a in self.axes if mask.shape[a] == 1)
        kept = mask.sum(self.axes, dtype=jnp.int32, keepdims=True).astype(x.dtype)
        return self._across_shards(kept * jnp.asarray(repeats, x.dtype))

    def _across_shards(self, x: jax.Array) -> jax.Array:
        if self.axis_name is None:
            return x
        return lax.psum(x, self.axis_name, axis_index_groups=self.axis_index_groups)
