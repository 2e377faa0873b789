"""A tag is 32 bits beside one element of a float array, which say where its value went bad.

    NAN | FAULT | COMPUTED | FOCUS | inverted number (28 bits)

An element inherits the largest tag among its operands. So a NaN outranks an infinity, a fault outranks
an infinity that the user wrote, a lower number outranks a higher one, and 0, which XLA pads with anyway,
means finite. Numbers rise as the step runs, so the earliest fault wins.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from stablenum._finite import widen
from stablenum._mesh import manual_axes, spread_like, vary

Tag = jax.Array

NONE = np.uint32(0)
NAN = np.uint32(1 << 31)
FAULT = np.uint32(1 << 30)  # Clear on an infinity that the user wrote.
COMPUTED = np.uint32(1 << 29)  # Clear on a mere copy of a constant or an argument.
FOCUS = np.uint32(1 << 28)  # Set on the faults that one run is to follow past all others.
NUMBER = np.uint32(FOCUS - 1)
LAST = (1 << 28) - 3  # The highest number, so that no tag has all its bits clear or all set.


def encode(number: Any) -> Any:
    """Encodes a number, or an array of them, that is at most LAST."""
    return (LAST + 1 - number).astype(np.uint32)


def decode(tag: Any) -> Any:
    return LAST + 1 - (tag & NUMBER).astype(np.int32)


def merge(tags: Sequence[ArrayLike]) -> Tag:
    """Returns the tag that an operation inherits from these operands."""
    return functools.reduce(lax.max, tags)  # type: ignore[return-value]


def blank(like: ArrayLike) -> Tag:
    return spread_like(NONE, like)


def by_value(x: ArrayLike) -> Tag:
    """Returns tags that know no history: any NaN is a fault, and any infinity is blameless."""
    x = widen(x)
    return jnp.where(jnp.isnan(x), NAN | FAULT, jnp.where(jnp.isfinite(x), NONE, np.uint32(1)))


def explains(tag: Tag, out: ArrayLike) -> jax.Array:
    """Tells where `tag` accounts for a non-finite `out`. A written infinity does not account for a NaN."""
    return tag > jnp.where(jnp.isnan(widen(out)), FAULT - 1, NONE)


def pass_on(out: ArrayLike, tag: Tag | None, own: ArrayLike, copies: ArrayLike) -> Tag:
    """Returns the tags of `out`, from those of its operands or else the operation's `own`.

    `copies` tells where the operation only passes a value on, so that an intended infinity stays so.
    """
    x = widen(out)
    result = own if tag is None else jnp.where(explains(tag, out), tag, own)
    if copies is not True:
        result |= COMPUTED if copies is False else jnp.where(copies, NONE, COMPUTED)  # type: ignore[operator]
    return jnp.where(
        jnp.isfinite(x), NONE, jnp.where(jnp.isnan(x), lax.bitwise_or(result, NAN | COMPUTED), result)
    )


def elements(like: ArrayLike) -> jax.Array:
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


def reduce_together(
    lanes: Sequence[jax.Array], start: Sequence[ArrayLike], combine: Callable[..., list[jax.Array]]
) -> list[jax.Array]:
    """Reduces several arrays to scalars in one kernel."""
    if not lanes[0].ndim:
        return list(lanes)
    return lax.reduce(vary(list(lanes)), vary(list(start)), combine, tuple(range(lanes[0].ndim)))


def largest_together(lanes: Sequence[Tag]) -> list[jax.Array]:
    return reduce_together(lanes, [NONE] * len(lanes), lambda a, b: list(map(lax.max, a, b)))


def pattern(x: ArrayLike) -> jax.Array:
    """Returns a checksum of the finite elements' places, to compare a replay with the real run."""
    x = widen(x)
    spread = (elements(x).astype(jnp.uint32) + 1) * np.uint32(2654435761)
    return jnp.sum(jnp.where(jnp.isfinite(x), spread ^ (spread >> 15), NONE), dtype=jnp.uint32)


@jax.jit
def pattern_and_first(x: ArrayLike) -> jax.Array:
    """Returns the pattern, and the position of the first element that is not finite."""
    x = widen(x)
    first = jnp.min(jnp.where(jnp.isfinite(x), LAST, elements(x)), initial=LAST)
    return jnp.stack([pattern(x), first.astype(jnp.uint32)])


class Reached(NamedTuple):
    """What reached one checked array. Each field is a maximum, so two merge by taking it again.

    Attributes:
      worst: the largest tag.
      next_fault: the encoded number of the earliest fault after a given one, or 0.
      element: the largest tag in focus, or 0.
    """

    worst: Any
    next_fault: Any
    element: Any


@functools.partial(jax.jit, static_argnums=0)
def reached(allow_inf: bool, tag: Tag, after: ArrayLike) -> jax.Array:
    """Returns the fields of `Reached`. `after` is an encoded number, which may be in focus."""
    alarming = jnp.where(tag & (NAN if allow_inf else COMPUTED) != 0, tag, NONE)
    number = alarming & (NUMBER | FOCUS)
    lanes = Reached(tag, jnp.where(number < after, number, NONE), number)
    found = Reached(*largest_together(lanes))
    return jnp.stack(found._replace(element=jnp.where(found.element >= FOCUS, found.element, NONE)))
