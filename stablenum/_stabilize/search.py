"""Repairs a derivative that is not finite, by running one compiled program with many settings.

1. The flat run gives every singular slope the value zero. Its results stand where there is no limit.
2. Two probes nudge the singular operands. If that changes nothing, all of them were dropped.
   Two more nudge nothing but those operands, to show an overflow that a zero slope would hide.
3. A sweep shrinks the nudge, and `limits.py` reads the limit from it.
4. If an element diverges, a sweep of each singular site alone tells which are kinks. A last one leaves
   those flat, and nudges the others.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad

from stablenum._finite import widen
from stablenum._stabilize import limits
from stablenum._stabilize.packing import Packing
from stablenum._stabilize.program import Outcome, Program
from stablenum._stabilize.rerun import Rerun, Seen, Settings
from stablenum._stabilize.rules import Arrays
from stablenum._stabilize.shards import anywhere, total
from stablenum._stabilize.sites import Traced

# The runs, in order. The reference has the values of the flat run without its rounding to half precision.
_FLAT, _NEAR_PROBE, _FAR_PROBE, _APART, _APART_AND_CLOSE, _REFERENCE, _SWEEP = range(7)
_NUDGES = np.array([0, 2.0**-4, 2.0**12, 2.0**-4, 2.0**-10, 0, *2.0 ** np.arange(30, -61, -2)], np.float32)
_ALL_SITES = -1
_ENDLESS = np.iinfo(np.int32).max


class _Values(NamedTuple):
    """How the function's values answer a sweep: their distance from `reference`, and its least."""

    reference: Arrays
    distance: jax.Array
    least: jax.Array
    stalls: jax.Array


class _State(NamedTuple):
    """The state between two runs. Each list has one entry for each pack of results.

    Attributes:
      run: the next run's place in `_NUDGES`.
      trial: the site that is swept alone, `_ALL_SITES`, or the number of sites for the last sweep.
      suspects: the sites that are singular, and not known to be kinks.
      results: those of the flat run, and the limits of the sweeps that have ended.
      pending: the elements that need a repair and have no limit yet.
      bounded: those that were finite in a run without zero slopes. The others have truly overflowed.
      fits: those that were finite with nothing nudged but the singular operands themselves.
      moved: whether a probe has changed anything.
    """

    run: jax.Array
    trial: jax.Array
    done: jax.Array
    suspects: jax.Array
    most_trips: jax.Array
    moved: jax.Array
    values: _Values
    results: Arrays
    pending: Arrays
    bounded: Arrays
    fits: Arrays
    tracks: list[limits.Track]


def repair(program: Program, args: Sequence[jax.Array], plain: Arrays) -> Arrays:
    """Returns the program's `plain` results, with those elements repaired that are not finite."""
    args = [lax.stop_gradient(x) for x in args]
    traced = Traced(program, args)
    if traced.may_be_singular():
        repaired = _Search(traced, args, lax.stop_gradient(plain)).run()
    else:
        zero, endless = jnp.float32(0), jnp.int32(_ENDLESS)
        settings = Settings(zero[None], zero, jnp.array(False), jnp.array(True), endless, jnp.array(True))
        results, sound, _ = Rerun(traced, settings).outcome(args)
        repaired = [jnp.where(ok, x, jnp.nan) for ok, x in zip(sound, results, strict=True)]
    return [
        jnp.where(jnp.isfinite(new) & ~jnp.isfinite(widen(old)), new.astype(old.dtype), old)
        for new, old in zip(repaired, plain, strict=True)
    ]


def _any(flags: Iterable[jax.Array]) -> jax.Array:
    return anywhere(functools.reduce(jnp.logical_or, [x.any() for x in flags], jnp.array(False)))


def _select(flag: jax.Array, new: Any, old: Any) -> Any:
    return jax.tree.map(functools.partial(jnp.where, flag), new, old)


class _Search:
    def __init__(self, traced: Traced, args: Sequence[jax.Array], plain: Arrays) -> None:
        self._traced, self._args = traced, args
        self._numbers = np.arange(max(len(traced.sites), 1), dtype=np.int32)
        self._plain = [widen(x) for x in plain]
        self._packing = Packing(self._plain)

    def run(self) -> Arrays:
        """Returns the repaired results, and NaN where there is nothing to repair or no way to."""
        state = lax.while_loop(lambda state: ~state.done, self._step, self._start())
        packs = zip(state.results, state.bounded, state.fits, state.pending, strict=True)
        return self._packing.unpack(
            [jnp.where(ok & (fits | ~flat), x, jnp.nan) for x, ok, fits, flat in packs]
        )

    def _start(self) -> _State:
        plain = self._packing.pack(self._plain)
        avals = [atom.aval for atom in self._traced.body.jaxpr.outvars]
        zeros = [widen(ad.zeros_like_aval(aval)) for aval in self._traced.structure.unflatten(avals).values]
        no = jnp.array(False)
        return _State(
            run=jnp.int32(_FLAT),
            trial=jnp.int32(_ALL_SITES),
            done=no,
            suspects=jnp.ones(len(self._numbers), bool),
            most_trips=jnp.int32(_ENDLESS),
            moved=no,
            values=_start_values(zeros),
            results=plain,
            pending=[~jnp.isfinite(x) for x in plain],
            bounded=[jnp.zeros_like(x, bool) for x in plain],
            fits=[jnp.ones_like(x, bool) for x in plain],
            tracks=[limits.start(x) for x in plain],
        )

    def _run(self, state: _State, h: jax.Array) -> tuple[Outcome, Seen]:
        alone = (state.trial != _ALL_SITES) & (state.trial < len(self._numbers))
        nudged = jnp.where(alone, self._numbers == state.trial, state.suspects | (state.trial == _ALL_SITES))
        apart = (state.run == _APART) | (state.run == _APART_AND_CLOSE)
        settings = Settings(
            steps=jnp.where(nudged, h, 0),
            constant_step=jnp.where((state.run == _NEAR_PROBE) | apart, h, 0),
            flatten=(h == 0) | (state.trial != _ALL_SITES),
            rounded=state.run < _REFERENCE,
            most_trips=state.most_trips,
            shared=~apart,
        )
        rerun = Rerun(self._traced, settings)
        results, sound, values = rerun.outcome(self._args)
        return Outcome(self._packing.pack(results), self._packing.pack(sound), values), rerun.state

    def _step(self, state: _State) -> _State:
        h = jnp.asarray(_NUDGES)[state.run]
        outcome, seen = self._run(state, h)
        return lax.cond(state.run < _SWEEP, self._open, self._sweep, state, outcome, seen, h)

    def _open(self, state: _State, outcome: Outcome, seen: Seen, h: jax.Array) -> _State:
        """Takes in one of the runs that come before the sweeps."""
        run, (terms, sound, values) = state.run, outcome
        is_flat, is_near = run == _FLAT, run == _NEAR_PROBE
        flat = [jnp.where(ok, x, jnp.nan) for ok, x in zip(sound, terms, strict=True)]
        results = _select(is_flat, flat, state.results)
        pending = [ok & jnp.isfinite(x) for ok, x in zip(state.pending, results, strict=True)]
        changed = [ok & (x != y) for ok, x, y in zip(pending, terms, results, strict=True)]
        distance, _ = _distance(values, state.values.reference)
        moved = state.moved | (~is_flat & (_any(changed) | (distance != 0)))
        suspects = jnp.where(is_near, anywhere(seen.singular > 0), state.suspects)
        trips = total(seen.trips)
        fits = [
            jnp.where(run == _APART, jnp.isfinite(x), ok | ((run == _APART_AND_CLOSE) & jnp.isfinite(x)))
            for ok, x in zip(state.fits, terms, strict=True)
        ]
        return state._replace(
            run=jnp.where((run == _APART_AND_CLOSE) & (not self._traced.has_halves()), _SWEEP, run + 1),
            done=~_any(pending) | ~suspects.any() | ((run == _FAR_PROBE) & ~moved),
            suspects=suspects,
            most_trips=jnp.where(is_flat, 4 * trips + 16, state.most_trips),
            moved=moved,
            values=_start_values(_select(h == 0, values, state.values.reference)),
            results=results,
            pending=pending,
            fits=fits,
            bounded=[ok | (is_near & jnp.isfinite(x)) for ok, x in zip(state.bounded, terms, strict=True)],
        )

    def _sweep(self, state: _State, outcome: Outcome, seen: Seen, h: jax.Array) -> _State:
        """Takes in one run of a sweep, and chooses the next sweep if it was the last."""
        values, verdict = _follow_values(state.values, outcome.values)
        is_first, is_last = state.trial == _ALL_SITES, state.trial == len(self._numbers)
        tracks, bounded = [], []
        for track, term, flat, ok in zip(
            state.tracks, outcome.results, state.results, state.bounded, strict=True
        ):
            track = _select(state.run == _SWEEP, limits.start(flat), track)
            tracks.append(limits.advance(track, term, flat, h, verdict))
            bounded.append(ok | (is_first & (h <= 1) & jnp.isfinite(term)))
        pairs = list(zip(state.pending, tracks, strict=True))
        undecided = _any(ok & track.undecided for ok, track in pairs)
        ended = (state.run == len(_NUDGES) - 1) | ((h <= limits.FINE) & ~undecided)
        kink = (values.stalls >= 2) | _any(ok & track.diverges for ok, track in pairs)

        keep = ended & (is_first | is_last)
        results = [
            jnp.where(keep & ok, limits.conclude(track, flat), flat)
            for (ok, track), flat in zip(pairs, state.results, strict=True)
        ]
        suspects = state.suspects & ~(ended & kink & (self._numbers == state.trial))
        later = suspects & (self._numbers > state.trial)
        following = jnp.where(later, self._numbers, len(self._numbers)).min()
        settled = is_last | ~suspects.any() | (is_first & (~kink | (suspects.sum() < 2)))
        if not self._traced.is_gradient:  # Higher orders lose far more digits. A NaN beats a wrong number.
            results = [
                jnp.where(keep & settled & ok & track.drowned, jnp.nan, x)
                for (ok, track), x in zip(pairs, results, strict=True)
            ]
        return state._replace(
            run=jnp.where(ended, _SWEEP, state.run + 1),
            trial=jnp.where(ended, following, state.trial),
            done=ended & settled,
            suspects=suspects,
            values=_select(ended, _start_values(values.reference), values),
            results=results,
            pending=[ok & ~(keep & track.found) for ok, track in pairs],
            bounded=bounded,
            tracks=tracks,
        )


def _start_values(reference: Arrays) -> _Values:
    return _Values(reference, jnp.float32(jnp.inf), jnp.float32(jnp.inf), jnp.int32(0))


def _distance(values: Arrays, reference: Arrays) -> tuple[jax.Array, jax.Array]:
    """Returns the distance from the finite values of `reference`, and how much of it may be rounding."""
    distance = noise = jnp.float32(0)
    for x, y in zip(values, reference, strict=True):
        distance += jnp.where(jnp.isfinite(y), abs(x - y), 0).sum().astype(jnp.float32)
        rounding = jnp.where(jnp.isfinite(y) & (x != y), 16 * jnp.finfo(y.dtype).eps * abs(y), 0)
        noise += rounding.sum().astype(jnp.float32)
    return total(distance), total(noise)


def _follow_values(before: _Values, values: Arrays) -> tuple[_Values, limits.Verdict]:
    distance, noise = _distance(values, before.reference)
    approaching = (distance <= noise) | (distance < 0.8 * before.distance)
    # Values that have been closer do not stop short: rounding has driven them off.
    stalled = ~approaching & (distance <= 2 * before.least)
    stalls = jnp.where(stalled, before.stalls + 1, jnp.where(approaching, 0, before.stalls))
    after = _Values(before.reference, distance, jnp.fmin(before.least, distance), stalls)
    return after, limits.Verdict(approaching, stalled & (stalls >= 2))
