"""The shadow of a float array: one 32-bit key per element, which says where its value went bad.

    NAN | FAULT | COMPUTED | FOCUS | inverted number (27 bits) | HARD

An element inherits the largest key among its operands. So a NaN outranks an infinity, a fault outranks
an infinity that the user wrote, an earlier fault outranks a later one, and 0, which XLA pads with
anyway, means finite.

The number is the time of the operation that made the value. One operation per run is in focus, and
there it is the position of the element instead.

Compiling the replay costs about as much per shadow operation as per real one, so each counts here.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stablenum._finite import widen
from stablenum._mesh import manual_axes, spread_like, vary

Key = jax.Array

NONE = np.uint32(0)
NAN = np.uint32(1 << 31)
FAULT = np.uint32(1 << 30)  # Clear on an infinity that the user wrote.
COMPUTED = np.uint32(1 << 29)  # Clear on a mere copy of a constant or an argument.
FOCUS = np.uint32(1 << 28)
HARD = np.uint32(1)  # Clear where `stabilize` would remove the value.
LAST = (1 << 27) - 2  # So that no key is 0.
NUMBER = np.uint32(FOCUS - 2)


def encode(number: Any) -> Any:
    """Encodes a number that is at most LAST."""
    return ((LAST + 1 - number) * 2).astype(np.uint32)


def decode(key: Any) -> Any:
    return LAST + 1 - ((key & NUMBER) >> 1).astype(np.int32)


def merge(keys: Sequence[Any]) -> Key:
    """Returns the key that an operation inherits from these operands."""
    return functools.reduce(lax.max, keys)


def blank(like: Any) -> Key:
    return jnp.zeros_like(like, dtype=jnp.uint32)


def by_value(x: Any) -> Key:
    """Returns keys that know no history: any NaN is a fault, and any infinity is blameless."""
    x = widen(x)
    return jnp.where(jnp.isnan(x), NAN | FAULT, jnp.where(jnp.isfinite(x), NONE, HARD))


def inherits(out: Any, key: Key) -> jax.Array:
    """Tells where `key` explains a non-finite `out`. A written infinity does not explain a NaN."""
    return key > jnp.where(jnp.isnan(widen(out)), FAULT - 1, NONE)


class Ranking(NamedTuple):
    """The bits that a NaN gains, and those that a value keeps once `stabilize` would remove it."""

    nan: Any = NAN | COMPUTED
    soft: Any = ~HARD


# Ranks by HARD alone, so that no fault that `stabilize` would leave can hide behind one that it removes.
BY_REPAIR = Ranking(COMPUTED, FAULT | COMPUTED | np.uint32(2))


def pass_on(out: Any, key: Key | None, own: Any, copies: Any, ranking: Ranking) -> Key:
    """Returns the keys of `out`, from those of its operands or else the operation's `own`.

    `copies` tells where the operation only passes a value on, so that an intended infinity stays so.
    """
    x = widen(out)
    key = own if key is None else jnp.where(inherits(out, key), key, own)
    if copies is not True:
        key |= COMPUTED if copies is False else jnp.where(copies, NONE, COMPUTED)
    return jnp.where(jnp.isfinite(x), NONE, jnp.where(jnp.isnan(x), key | ranking.nan, key))


def soften(key: Any, where: Any, ranking: Ranking) -> Key:
    return jnp.where(where, key & ranking.soft, key)


def elements(like: Any) -> jax.Array:
    """Numbers the elements row by row and shard by shard, up to LAST. A reshape would undo a sharding."""
    shape, terms, stride = jnp.shape(like), [], 1
    axes = manual_axes()
    sizes = [*shape[::-1], math.prod(lax.axis_size(axis) for axis in axes)]
    saturates = math.prod(sizes) > LAST
    for depth, size in enumerate(sizes):
        if size > 1:
            axis, step = len(shape) - 1 - depth, min(stride, LAST)
            index = lax.broadcasted_iota(jnp.int32, shape, axis) if axis >= 0 else lax.axis_index(axes)
            terms.append((jnp.minimum(index, LAST // step + 1) if saturates else index) * step)
        stride *= size
    total = functools.reduce(jnp.add, terms) if terms else jnp.int32(0)
    return spread_like(jnp.minimum(total, LAST) if saturates else total, like)


def reduce_together(lanes: Sequence[Any], start: Sequence[Any], combine: Any) -> list[jax.Array]:
    """Reduces several arrays to scalars in one kernel."""
    if not lanes[0].ndim:
        return list(lanes)
    return lax.reduce(vary(list(lanes)), vary(list(start)), combine, tuple(range(lanes[0].ndim)))
