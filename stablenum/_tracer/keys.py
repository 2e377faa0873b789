"""The shadow of a float array: one 32-bit key per element, which says where its value went bad.

    kind (3 bits) | in focus (1) | inverted number (27) | beyond repair (1)

An element inherits the largest key among its operands. So a NaN outranks an infinity, an earlier
fault outranks a later one, and 0, which XLA pads with anyway, means that nothing is wrong.

The number is the time of the operation that made the value. One operation per run is in focus,
and there it is the position of the element instead.
"""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stablenum._finite import widen

Key = jax.Array

UNDERFLOW = 1  # A zero that should not be one. Its number is a site.
WRITTEN = 2  # A copy of an infinity that the user wrote.
CARRIED = 3  # A copy of an argument's infinity.
USED = 4  # An infinity that arithmetic made of a written one.
INFINITE = 5
NAN = 6

LAST = (1 << 27) - 1
FOCUS = np.uint32(1 << 28)
HARD = np.uint32(1)  # Set unless `stabilize` would remove the value.
_BELOW_KIND = np.uint32((1 << 29) - 1)
NONE = np.uint32(0)


def floor(kind: int) -> np.uint32:
    """Returns the smallest key of a kind."""
    return np.uint32(kind << 29)


def encode(number: Any) -> Key:
    return (LAST - jnp.minimum(number, LAST)).astype(jnp.uint32) << 1


def decode(key: Any) -> Any:
    return LAST - ((key >> 1) & LAST).astype(np.int32)


def kind_of(key: Key) -> Key:
    return key >> 29


def is_fault(key: Key) -> jax.Array:
    """Tells whether a NaN made from this value has the same origin. Written infinities are blameless."""
    return (key >= floor(INFINITE)) | (kind_of(key) == CARRIED)


def soften(key: Key, where: Any) -> Key:
    return jnp.where(where, key & ~HARD, key)


def merge(keys: list[Key]) -> Key:
    """Returns the key that an operation inherits from these operands."""
    return functools.reduce(jnp.maximum, keys)


def blank(like: Any) -> Key:
    return jnp.zeros_like(like, dtype=jnp.uint32)


def inherit(out: Any, key: Key, copies: Any) -> tuple[Key, jax.Array]:
    """Returns the keys of `out` given the `key` of its operands, and where a fault in focus became NaN.

    A key of 0 beside a non-finite value means that the operation itself is to blame. `copies` tells
    where it only passes a value on, so that an intended infinity stays intended.
    """
    out, rest, fault = widen(out), key & _BELOW_KIND, is_fault(key)
    computed = jnp.where(fault, rest | floor(INFINITE), jnp.where(key >= floor(WRITTEN), rest | floor(USED), NONE))
    infinite = jnp.where(copies & (key >= floor(WRITTEN)) & (key < floor(NAN)), key, computed)
    finite = jnp.where((out == 0) & (key < floor(WRITTEN)), key, NONE)
    nan = jnp.isnan(out)
    turned = nan & fault & (key < floor(NAN)) & (key & FOCUS != 0)
    return jnp.where(nan, jnp.where(fault, rest | floor(NAN), NONE), jnp.where(jnp.isfinite(out), finite, infinite)), turned


def positions(like: Any) -> jax.Array:
    """Returns each element's row-major position, without a reshape that would undo a sharding."""
    shape = jnp.shape(like)
    total, stride = jnp.zeros_like(like, dtype=jnp.int32), 1
    for axis in reversed(range(len(shape))):
        if shape[axis] > 1:
            step = min(stride, LAST)
            index = lax.broadcasted_iota(jnp.int32, shape, axis)
            if shape[axis] * step > LAST:  # Saturate, and never wrap around.
                total = jnp.minimum(total + jnp.minimum(index, LAST // step + 1) * step, LAST)
            else:
                total += index * step
        stride *= shape[axis]
    return total
