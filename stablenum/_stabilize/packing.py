"""Joins small arrays, so that elementwise work on them is compiled once."""

from __future__ import annotations

import collections
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from stablenum._mesh import spread_like, varying_axes
from stablenum._stabilize.rules import Arrays

# A joined array is not sharded, so every device holds all of it.
_MOST_JOINED = 1 << 22


class Packing:
    """A way to join arrays of the types of `like`."""

    def __init__(self, like: Sequence[jax.Array]) -> None:
        self._like = like
        groups, room = collections.defaultdict(list), _MOST_JOINED
        for i in sorted(range(len(like)), key=lambda i: like[i].size):
            aval = jax.typeof(like[i])
            room -= aval.size
            joins = room >= 0 and not any(aval.sharding.spec)
            groups[(aval.dtype, varying_axes(like[i])) if joins else i].append(i)
        self._groups = list(groups.values())

    def pack(self, arrays: Sequence[jax.Array]) -> Arrays:
        """Joins `arrays`, which may have other dtypes and may need broadcasting."""
        full = [spread_like(x, like) for x, like in zip(arrays, self._like, strict=True)]
        return [
            jnp.concatenate([full[i].ravel() for i in group]) if len(group) > 1 else full[group[0]]
            for group in self._groups
        ]

    def unpack(self, packs: Sequence[jax.Array]) -> Arrays:
        arrays: dict[int, jax.Array] = {}
        for group, pack in zip(self._groups, packs, strict=True):
            ends = np.cumsum([self._like[i].size for i in group[:-1]])
            parts = jnp.split(pack, ends) if len(group) > 1 else [pack]
            arrays |= {i: x.reshape(self._like[i].shape) for i, x in zip(group, parts, strict=True)}
        return [arrays[i] for i in range(len(arrays))]

    def largest(self, packs: Sequence[jax.Array]) -> Arrays:
        """Returns, for each element of `packs`, the largest finite one of the array that it is part of."""
        return self.pack([jnp.where(jnp.isfinite(x), x, 0).max(initial=0) for x in self.unpack(packs)])
