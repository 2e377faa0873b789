"""Reads a limit, element by element, from derivatives that are taken at shrinking nudges.

The terms of such a sequence are powers of the nudge, so its differences form a geometric series. If they
shrink, its sum is the limit. If they grow steadily there is none. Rounding does neither.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp

_TOLERANCE = 0.01  # Of the distance between a limit and what it replaces.
_SLOWEST = 0.9  # The ratio of differences that still counts as shrinking.
_STEADY_TERMS = 3


class Track(NamedTuple):
    """The state of each element's sequence.

    Attributes:
      last: the latest term.
      difference: between it and the one before.
      ratio: between that difference and the one before.
      limit: the best limit so far, or else the derivative with zero slopes.
      error: that of `limit`, and NaN if none was found.
      improving: whether the latest term improved the limit.
      firm: whether the terms were seen to approach the limit, and did not merely start at it.
      growth: for how many terms the differences have grown steadily.
      calm: whether the latest terms lead to `limit`.
    """

    last: jax.Array
    difference: jax.Array
    ratio: jax.Array
    limit: jax.Array
    error: jax.Array
    improving: jax.Array
    firm: jax.Array
    growth: jax.Array
    calm: jax.Array

    @property
    def found(self) -> jax.Array:
        return ~jnp.isnan(self.error)

    @property
    def diverges(self) -> jax.Array:
        return ~self.found & (self.growth >= _STEADY_TERMS)

    @property
    def undecided(self) -> jax.Array:
        return ~self.found & ~self.calm & jnp.isfinite(self.last)


def start(flat: jax.Array) -> Track:
    unknown, no = jnp.full_like(flat, jnp.nan), jnp.zeros_like(flat, bool)
    return Track(unknown, unknown, unknown.real, flat, unknown.real, no, no, no.astype(jnp.int8), no)


def _rest(difference: jax.Array, ratio: jax.Array) -> jax.Array:
    """Returns the sum of the differences that are still to come."""
    return difference * jnp.where(abs(ratio) <= _SLOWEST, ratio / (1 - ratio), 0).astype(difference.dtype)


def advance(
    track: Track,
    term: jax.Array,
    flat: jax.Array,
    *,
    trusted: jax.Array,
    refuted: jax.Array,
    coarse: jax.Array,
) -> Track:
    """Takes in the next term.

    Args:
      flat: the derivative with zero slopes.
      trusted: whether the function's values are approaching those without a nudge.
      refuted: whether they have stopped short, so that the earlier terms belong to another function.
      coarse: whether the nudge is still larger than the epsilons with which formulas guard a division.
        Only there can a limit give way to one at a smaller scale.
    """
    difference = term - track.last
    ratio = (difference / track.difference).real
    size, noise = abs(difference), 4 * jnp.finfo(term.dtype).eps * abs(term)
    shrinks = (abs(ratio) <= _SLOWEST) & (size > noise)
    rest = _rest(difference, ratio)
    estimate = term + rest
    error = abs(difference + rest - _rest(track.difference, track.ratio)) + noise
    error = jnp.where(shrinks, error, error + abs(track.difference))
    converges = shrinks & (error <= 0.8 * size)
    steady = (ratio > _SLOWEST) & (abs(ratio - track.ratio) <= 0.05 * ratio) & (size > noise)
    growth = jnp.where(track.growth >= _STEADY_TERMS, track.growth, jnp.where(steady, track.growth + 1, 0))
    growth = jnp.where(converges, 0, growth)

    # Far from a kink its share is small, and the rest of the derivative passes for a limit.
    left = steady & (growth >= _STEADY_TERMS) & (abs(term - track.limit) > 0.5 * abs(track.limit - flat))
    dropped = refuted | (coarse & left & ~track.firm)
    found, limit = track.found & ~dropped, jnp.where(dropped, flat, track.limit)

    gap = abs(estimate - limit)
    distinct = (error <= _TOLERANCE * gap) & (abs(rest) <= 0.1 * gap)
    # Rounding ends a term at a stroke. A feature at a smaller scale has a tail of its own size.
    takes_over = coarse & converges & (size >= 1e-4 * gap)
    improves = found & track.improving & (error < track.error)
    adopted = trusted & (improves | (distinct & (~found | takes_over)))
    limit = jnp.where(adopted, estimate, limit)
    return Track(
        last=term,
        difference=difference,
        ratio=ratio,
        limit=limit,
        error=jnp.where(adopted, error, jnp.where(found, track.error, jnp.nan)),
        improving=adopted,
        firm=(found & track.firm) | (adopted & converges),
        growth=growth.astype(jnp.int8),
        calm=abs(estimate - limit) <= jnp.where(converges, size, 0) + 64 * noise,
    )


def conclude(track: Track, flat: jax.Array) -> jax.Array:
    """Returns the limit. One that cannot be told from `flat` is `flat`, which is exact."""
    return jnp.where(abs(track.limit - flat) > 2 * track.error, track.limit, flat)
