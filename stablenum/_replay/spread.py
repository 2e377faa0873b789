"""Measures which bad operand element makes each result element bad, by running the operation itself.

How far a NaN spreads through a solver or a factorization depends on the kernel. So the operation runs again
with only the faults from some tag upwards, and with 1 in place of the others. A result element inherits the
highest tag at which it still comes out as it did. Each run narrows that tag for all elements at once.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stablenum._finite import widen
from stablenum._jaxpr.evaluate import bind_varying
from stablenum._jaxpr.nodes import Equation
from stablenum._mesh import spread_like, vary
from stablenum._replay import tags
from stablenum._replay.tags import NONE, Tag

# Two faults of one element each take three runs. This allows a bisection between two of a million each.
_MOST_RUNS = 48
_ABOVE_ALL = ~NONE  # A run at this tag has no bad operand, so what is bad in it is the operation's own fault.


class _TagBounds(NamedTuple):
    """For each element of a result, the least and the greatest tag that it may inherit."""

    low: Tag
    high: Tag


def measured(
    eqn: Equation,
    values: list[jax.Array],
    given: list[Tag | None],
    outs: list[jax.Array],
    found: list[Tag | None],
    is_bound: bool,
) -> list[Tag | None]:
    """Returns the tags of `outs`.

    Args:
      given: the tags of `values`.
      found: what the results inherit by the operation's structure.
      is_bound: whether `found` is an upper bound. If not, it is certain, and may leave NaNs unexplained.
    """
    known = [tag for tag in given if tag is not None]
    slots = [slot for slot, tag in enumerate(found) if tag is not None]

    def next_from(tag: Tag) -> Tag:
        return ~_largest([jnp.where(own >= tag, ~own, NONE) for own in known])

    def next_below(tag: Tag) -> Tag:
        return _largest([jnp.where(own < tag, own, NONE) for own in known])

    def first_range(out: jax.Array, tag: Tag) -> _TagBounds:
        if is_bound:
            high, is_open = tag, ~jnp.isfinite(widen(out))
        else:
            is_open = (tag == NONE) & jnp.isnan(widen(out))
            high = jnp.where(is_open, _ABOVE_ALL, tag)
        return _TagBounds(jnp.where(is_open, jnp.minimum(next_from(jnp.uint32(1)), high), high), high)

    def highest_open(ranges: list[_TagBounds]) -> Tag:
        return _largest([jnp.where(low < high, high, NONE) for low, high in ranges])

    def narrow(state: tuple[jax.Array, list[_TagBounds]]) -> tuple[jax.Array, list[_TagBounds]]:
        runs, ranges = state
        top = highest_open(ranges)
        bottom = _largest([jnp.where((low < high) & (high == top), low, NONE) for low, high in ranges])
        # The highest tag is the likeliest, so every other run tries that, and the rest bisect.
        least = jnp.where(runs % 2 == 0, top, top - (top - bottom) // 2)
        operands = [x if tag is None else _without(x, (tag > NONE) & (tag < least)) for x, tag in pairs]
        tried, narrowed = bind_varying(eqn, operands), []
        for slot, (low, high) in zip(slots, ranges, strict=True):
            same, is_inside = _same(tried[slot], outs[slot]), (low < least) & (least <= high)
            low = jnp.where(is_inside & same, jnp.minimum(next_from(least), high), low)
            narrowed.append(
                _TagBounds(low, jnp.where(is_inside & ~same, jnp.maximum(next_below(least), low), high))
            )
        return runs + 1, vary(narrowed)

    pairs = list(zip(values, given, strict=True))
    start = vary((jnp.int32(0), [first_range(outs[slot], jnp.asarray(found[slot])) for slot in slots]))
    _, ranges = lax.while_loop(lambda s: (s[0] < _MOST_RUNS) & (highest_open(s[1]) > NONE), narrow, start)
    settled = {
        slot: spread_like(jnp.where(high == _ABOVE_ALL, NONE, high), outs[slot])
        for slot, (_, high) in zip(slots, ranges, strict=True)
    }
    return [settled.get(slot) for slot in range(len(found))]


def _largest(arrays: list[Tag]) -> Tag:
    return tags.merge(vary([jnp.max(x, initial=NONE) for x in arrays]))


def _without(x: jax.Array, where: jax.Array) -> jax.Array:
    """Puts 1 in place of the bad elements at `where`. The finite part of a complex number stays."""
    if jnp.iscomplexobj(x):
        return lax.complex(_without(x.real, where), _without(x.imag, where))
    return jnp.where(where & ~jnp.isfinite(widen(x)), np.ones((), x.dtype), x)


def _same(x: jax.Array, y: jax.Array) -> jax.Array:
    x, y = widen(x), widen(y)
    parts = [(x.real, y.real), (x.imag, y.imag)] if jnp.iscomplexobj(x) else [(x, y)]
    return functools.reduce(jnp.logical_and, [(a == b) | (jnp.isnan(a) & jnp.isnan(b)) for a, b in parts])
