"""Reductions over the elements that share a statistic."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from stablenum._ops.arguments import Axes


def keep(mask: jax.Array | None, x: jax.Array, other: float | jax.Array = 0) -> jax.Array:
    """Replace what `mask` excludes. Unlike a product, this stops NaNs in both directions."""
    return x if mask is None else jnp.where(mask, x, other)


class Pool(NamedTuple):
    """Axes of an array, and perhaps a mapped axis, to reduce together. Results keep their dimensions."""

    axes: Axes
    axis_name: Hashable | None = None
    axis_index_groups: tuple[tuple[int, ...], ...] | None = None

    def sum(self, x: jax.Array) -> jax.Array:
        return self._across_shards(x.sum(self.axes, keepdims=True))

    def max(self, x: jax.Array) -> jax.Array:
        """Return the maximum as a constant, and -inf if there is no element."""
        top = lax.stop_gradient(x).max(self.axes, keepdims=True, initial=-jnp.inf)
        if self.axis_name is None:
            return top
        return lax.pmax(top, self.axis_name, axis_index_groups=self.axis_index_groups)

    def count(self, x: jax.Array, mask: jax.Array | None) -> jax.Array:
        """Return how many elements `mask` keeps, in the dtype of `x`, without broadcasting the mask."""
        mask = jnp.ones((1,) * x.ndim, bool) if mask is None else mask
        repeats = math.prod(x.shape[a] for a in self.axes if mask.shape[a] == 1)
        kept = mask.sum(self.axes, dtype=jnp.int32, keepdims=True).astype(x.dtype)
        return self._across_shards(kept * jnp.asarray(repeats, x.dtype))

    def _across_shards(self, x: jax.Array) -> jax.Array:
        if self.axis_name is None:
            return x
        return lax.psum(x, self.axis_name, axis_index_groups=self.axis_index_groups)
