"""Reads a limit, element by element, from derivatives that are taken at shrinking nudges.

The terms of such a sequence are powers of the nudge, so its differences form a geometric series. If they
shrink, its sum is the limit. If they grow steadily there is none. Rounding does neither.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp

_SLOWEST = 0.9  # The ratio of differences that still counts as shrinking.
_STEADY_TERMS = 3  # How long differences must grow by one ratio to show that there is no limit.
# Below this nudge, what changes a limit is taken for an epsilon that guards a division.
FINE = 2.0**-28


class Verdict(NamedTuple):
    """Whether the function's values are approaching those without a nudge, or have stopped short of them."""

    approaching: jax.Array
    stopped: jax.Array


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
      calm: whether the latest terms lead to the derivative with zero slopes.
      erratic: whether the terms have jumped to and fro. If they then stand still, rounding has stopped them.
      hinted: whether they have slowed down away from that derivative, and not come back to it.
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
    erratic: jax.Array
    hinted: jax.Array

    @property
    def found(self) -> jax.Array:
        return ~jnp.isnan(self.error)

    @property
    def diverges(self) -> jax.Array:
        return ~self.found & (self.growth >= _STEADY_TERMS)

    @property
    def drowned(self) -> jax.Array:
        """Where there seems to be a limit, but rounding took over before it could be read."""
        return ~self.found & self.hinted & self.erratic

    @property
    def undecided(self) -> jax.Array:
        return ~self.found & ~self.calm & jnp.isfinite(self.last)


def start(flat: jax.Array) -> Track:
    unknown, no = jnp.full_like(flat, jnp.nan), jnp.zeros_like(flat, bool)
    return Track(unknown, unknown, unknown.real, flat, unknown.real, no, no, no.astype(jnp.int8), no, no, no)


def _is_shrinking(ratio: jax.Array) -> jax.Array:
    return (ratio > 0) & (ratio <= _SLOWEST)


def _rest(difference: jax.Array, ratio: jax.Array) -> jax.Array:
    """Returns the sum of the differences that are still to come, if they shrink."""
    share = jnp.where(_is_shrinking(ratio), ratio / (1 - ratio), 0)
    return difference * share.astype(difference.dtype)


def advance(track: Track, term: jax.Array, flat: jax.Array, h: jax.Array, values: Verdict) -> Track:
    """Takes in the `term` at the nudge `h`. `flat` is the derivative with zero slopes."""
    difference = term - track.last
    ratio = (difference / track.difference).real
    size, noise = abs(difference), 4 * jnp.finfo(term.dtype).eps * abs(term)
    rest = _rest(difference, ratio)
    error = abs(difference + rest - _rest(track.difference, track.ratio)) + noise
    converges = _is_shrinking(ratio) & (size > noise) & (error <= 0.8 * size)
    error = jnp.where(converges, error, error + abs(track.difference))
    steady = (ratio > _SLOWEST) & (abs(ratio - track.ratio) <= 0.05 * ratio) & (size > noise)
    growth = jnp.where(track.growth >= _STEADY_TERMS, track.growth, jnp.where(steady, track.growth + 1, 0))
    latest = track._replace(
        last=term, difference=difference, ratio=ratio, growth=jnp.where(converges, 0, growth).astype(jnp.int8)
    )
    dropped = values.stopped | _settles_elsewhere(track, latest, h) | (steady & _runs_off(latest, flat, h))
    found, limit = track.found & ~dropped, jnp.where(dropped, flat, track.limit)

    estimate = term + rest
    gap = abs(estimate - flat)
    # Where the terms converge, `error` is that of the estimate before, and so several times too large.
    tolerance = jnp.where(converges, 0.04, jnp.where(track.erratic, 0, 0.01))
    is_first = ~found & (error < tolerance * gap) & (abs(rest) <= 0.25 * gap)
    adopted = values.approaching & (is_first | (found & track.improving & (error < track.error)))
    calm = gap <= jnp.where(converges, size, 0) + 64 * noise
    slows = values.approaching & (h <= 1) & (abs(ratio) <= _SLOWEST) & (size > noise) & (size <= 0.1 * gap)
    jumps = (ratio < -1) & jnp.isfinite(ratio) & (size > 0.1 * gap)
    return latest._replace(
        limit=jnp.where(adopted, estimate, limit),
        error=jnp.where(adopted, error, jnp.where(found, track.error, jnp.nan)),
        improving=adopted,
        erratic=jumps | (track.erratic & ~(_is_shrinking(ratio) & (ratio > 0.005))),
        firm=(found & track.firm) | (adopted & converges),
        calm=calm,
        hinted=slows | (track.hinted & ~(converges & calm)),
    )


def _settles_elsewhere(before: Track, track: Track, h: jax.Array) -> jax.Array:
    """Tells where the limit was that of a larger scale. Rounding, too, leaves a limit, but at a stroke."""
    distance = abs(track.last - track.limit)
    slows = _is_shrinking(before.ratio) & _is_shrinking(track.ratio)
    away = (distance > 10 * track.error) & (distance > _SLOWEST * abs(before.last - track.limit))
    has_tail = abs(before.difference) >= 3e-3 * distance
    # Terms that merely stood still at a large nudge count for less than terms that converge.
    return slows & away & (((h >= FINE) & has_tail) | ((h >= 2.0**-8) & ~track.firm))


def _runs_off(track: Track, flat: jax.Array, h: jax.Array) -> jax.Array:
    """Tells where steady growth is a kink's. Far from a kink, the rest of the derivative passes for a limit.

    Rounding and a formula's epsilon also make terms grow, but they start from the limit, and late.
    """
    gap = abs(track.limit - flat)
    origin = track.last - track.difference * (track.ratio / (track.ratio - 1)).astype(flat.dtype)
    slack = 0.1 * gap + 0.05 * abs(track.difference)
    started_elsewhere = (h >= 2.0**-10) & (abs(origin - track.limit) > slack)
    has_left = (h >= 16 * FINE) & ~track.firm & (abs(track.last - track.limit) > 0.5 * gap)
    return (track.growth >= 2) & (started_elsewhere | has_left)


def conclude(track: Track, flat: jax.Array) -> jax.Array:
    """Returns the limit. One that cannot be told from `flat` is `flat`, which is exact."""
    return jnp.where(abs(track.limit - flat) > 2 * track.error, track.limit, flat)
