"""Joins arrays into a few packs, so that elementwise work on them is compiled once."""

from __future__ import annotations

import collections
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from stablenum._mesh import spread_like, varying_axes
from stablenum._stabilize.rules import Arrays

# Small arrays are put end to end, up to this many elements. That pack is not sharded, so every device holds
# all of it. Other arrays are stacked with those of the same type, and keep their sharding.
_MOST_JOINED = 1 << 22


class Packing:
    """A way to join arrays of the types of `like`."""

    def __init__(self, like: Sequence[jax.Array]) -> None:
        self._like = like
        groups, room = collections.defaultdict(list), _MOST_JOINED
        for i in sorted(range(len(like)), key=lambda i: like[i].size):
            aval = jax.typeof(like[i])
            room -= aval.size
            spec = aval.sharding.spec
            is_stacked = bool(room < 0 or any(spec.partitions) or spec.reduced)
            groups[is_stacked, aval if is_stacked else (aval.dtype, varying_axes(like[i]))].append(i)
        self._groups = [(is_stacked, group) for (is_stacked, _), group in groups.items()]

    def pack(self, arrays: Sequence[jax.Array]) -> Arrays:
        """Joins `arrays`, which may have other dtypes and may need broadcasting."""
        full = [spread_like(x, like) for x, like in zip(arrays, self._like, strict=True)]
        return [
            jnp.stack([full[i] for i in group])
            if is_stacked
            else jnp.concatenate([full[i].ravel() for i in group])
            for is_stacked, group in self._groups
        ]

    def unpack(self, packs: Sequence[jax.Array]) -> Arrays:
        arrays: dict[int, jax.Array] = {}
        for (is_stacked, group), pack in zip(self._groups, packs, strict=True):
            parts = jnp.unstack(pack) if is_stacked else jnp.split(pack, self._ends(group)[:-1])
            arrays |= {i: x.reshape(self._like[i].shape) for i, x in zip(group, parts, strict=True)}
        return [arrays[i] for i in range(len(arrays))]

    def largest(self, packs: Sequence[jax.Array]) -> Arrays:
        """Returns, for each element of `packs`, the largest finite one of the array that it is part of."""

        def largest(is_stacked: bool, group: list[int], pack: jax.Array) -> jax.Array:
            if is_stacked or len(group) == 1:
                return pack.max(tuple(range(is_stacked, pack.ndim)), initial=0, keepdims=True)
            starts = jnp.zeros(pack.size, jnp.int32).at[self._ends(group)[:-1]].add(1, mode="drop")
            owners = starts.cumsum()
            return jax.ops.segment_max(pack, owners, len(group), indices_are_sorted=True)[owners]

        pairs = zip(self._groups, packs, strict=True)
        return [largest(*group, jnp.where(jnp.isfinite(pack), pack, 0)) for group, pack in pairs]

    def _ends(self, group: list[int]) -> np.ndarray:
        return np.cumsum([self._like[i].size for i in group])
