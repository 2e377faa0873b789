"""Runs a derivative at growing steps from the point, until each element has shown a clear trend.

Tiny steps come first, so a limit is read as close to the point as rounding allows, whatever the scale of the
function. Two probes before them count the singular operands that move. A step that moves fewer has been
swallowed by rounding, and is no evidence.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from stablenum._mesh import on_any_shard
from stablenum._stabilize import findings, limits
from stablenum._stabilize.findings import ElementFindings, Evidence
from stablenum._stabilize.limits import TERMS
from stablenum._stabilize.nearby import DIRECTIONS, STEPS, scrambled
from stablenum._stabilize.pairs import Counts, Mode, RunSettings
from stablenum._stabilize.rules import Arrays
from stablenum._stabilize.runs import NearbyRuns

# The first probe moves `1 - cos(x)` by more than rounding, and leaves a deep network finite. The second goes
# the opposite way, and moves `1 - cos(x / 1e7)`.
_PROBES = np.float32([2.0**-6, 2.0**16])


class _Window(NamedTuple):
    """The latest runs. The first two axes of each array are the step, largest last, and the direction."""

    terms: Arrays
    counts: Counts
    distances: jax.Array

    @property
    def moved(self) -> jax.Array:
        """How many singular operands each step has moved along the two directions of the probes."""
        return (self.counts.moved + self.counts.ties)[:, :2]

    @property
    def reaches_other_singular_points(self) -> jax.Array:
        """Whether the largest step exceeds any regular operand's distance from a singular point."""
        return self.counts.strays[-1].sum() > 0

    @property
    def has_strayed(self) -> jax.Array:
        """Whether even the smallest step does, and for more operands than are singular."""
        return self.counts.strays[0].max() > self.moved[-1].max()


class _State(NamedTuple):
    """The state between two steps.

    Attributes:
      level: the place of the next step in `STEPS`, or -1 for the probes.
      probed: how many singular operands each probe has moved.
      resolved: how many windows there have been whose smallest step moves as many as the first probe.
    """

    level: jax.Array
    probed: jax.Array
    resolved: jax.Array
    window: _Window
    found: list[ElementFindings]


def probe(number: ArrayLike, mode: Mode) -> RunSettings:
    step, direction, reach = jnp.asarray(_PROBES)[number], jnp.asarray(number), jnp.float32(np.inf)
    return RunSettings(step, direction, False, seed=jnp.uint32(0), reach=reach, mode=mode, is_probe=True)


def _settings(level: jax.Array, direction: jax.Array, mode: Mode) -> RunSettings:
    step, probing = jnp.asarray(STEPS)[level], probe(direction % 2, mode)
    # Rounding moves a value by 1e-6, and a network may amplify a step a hundredfold.
    reach = jnp.clip(30 * jnp.sqrt(step), 1e-4, 0.05)
    return RunSettings(
        step=jnp.where(level < 0, probing.step, step),
        direction=direction,
        is_noisy=direction >= 2,
        seed=scrambled((DIRECTIONS * level + direction).astype(jnp.uint32)),
        reach=jnp.where(level < 0, probing.reach, reach),
        mode=mode._replace(is_relative=(level < 0) | mode.is_relative),
    )


def sweep(
    runs: NearbyRuns, mode: Mode, flat: Arrays, taken: Arrays, opposites_cancel: Arrays
) -> list[ElementFindings]:
    """Looks for the limits of the elements that are `taken`. `flat` is the derivative with zero slopes."""
    needed = runs.needed(taken)

    def run(level: jax.Array, direction: jax.Array, window: _Window) -> _Window:
        def written(all_runs: jax.Array, x: jax.Array) -> jax.Array:
            start = [jnp.int32(TERMS - 1), direction, *[jnp.int32(0)] * x.ndim]
            return lax.dynamic_update_slice(all_runs, x[None, None], start)

        latest = runs.run(_settings(level, direction, mode), needed)
        return jax.tree.map(written, window, _Window(latest.terms, latest.counts, latest.distance))

    def step(state: _State) -> _State:
        level, probed, resolved, window, found = state
        window = jax.tree.map(lambda x: jnp.concatenate([x[1:], x[-1:]]), window)
        count = jnp.where(level < 0, len(_PROBES), DIRECTIONS).astype(jnp.int32)
        window = lax.fori_loop(jnp.int32(0), count, functools.partial(run, level), window)
        probed = jnp.where(level < 0, window.moved[-1], probed)
        is_resolved = _is_resolved(level, window, probed)
        state = _State(level, probed, resolved + is_resolved, window, found)
        evidence = _evidence(state, is_resolved, runs, mode)
        found = _read(state, evidence, runs, mode, flat, opposites_cancel)
        stands = (level < 0) & (window.counts.needed[-1, :2].sum() == 0)
        return state._replace(level=level + 1, found=[findings.settle(x, stands) for x in found])

    def going(state: _State) -> jax.Array:
        is_open = functools.reduce(jnp.logical_or, [found.is_open.any() for found in state.found])
        # Large steps are for functions of a large scale. Others settle too, but on their slope at infinity.
        is_lost = _is_large(state.level) & state.window.reaches_other_singular_points
        return (state.level < len(STEPS)) & ~is_lost & on_any_shard(is_open)

    def blank(x: ArrayLike) -> jax.Array:
        return lax.broadcast(x, (TERMS, DIRECTIONS))

    window = _Window(list(map(blank, flat)), jax.tree.map(blank, Counts.none()), blank(np.float32(0)))
    found = list(map(findings.start, flat, taken))
    return lax.while_loop(
        going, step, _State(jnp.int32(-1), jnp.zeros(2, jnp.int32), jnp.int32(0), window, found)
    ).found


def _is_large(level: jax.Array) -> jax.Array:
    return (level >= 0) & (jnp.asarray(STEPS)[level] > 1)


def _is_resolved(level: jax.Array, window: _Window, probed: jax.Array) -> jax.Array:
    """At a scale of 1e-20, the first probe itself moves nothing."""
    return (level >= TERMS - 1) & (window.moved[0, 0] >= jnp.maximum(probed[0], probed[1] > 0))


def _evidence(state: _State, is_resolved: jax.Array, runs: NearbyRuns, mode: Mode) -> Evidence:
    window, step = state.window, jnp.asarray(STEPS)[state.level]
    has_moved, is_complete = window.moved[-1] >= state.probed
    rank = 1 + has_moved.astype(jnp.int8) + (has_moved & is_complete)
    shows_nothing = (state.level < TERMS - 1) | ~(has_moved | window.moved[-1].any())
    gap = limits.extrapolate(window.distances)
    return Evidence(
        rank=jnp.where(shows_nothing, 0, rank).astype(jnp.int8),
        is_resolved=is_resolved,
        # From afar, `tanh(norm(v)) * v / norm(v)` looks like `v / norm(v)`. A true corner shows as soon as
        # rounding allows, and that can be too late as well, as for `v = x**2 - 1e6`.
        is_far=(state.resolved > 5) | ((step > 1e-7) & (step * runs.largest_argument > 0.05)),
        has_strayed=window.has_strayed,
        is_large=_is_large(state.level),
        is_tiny=step < 1e-11,
        is_reflected=(window.counts.outside.sum() > 0) & mode.reflects,
        # Two directions on which it is continuous are enough for a one-sided derivative.
        jumps=((gap.limit > 0.3 * window.distances[0]) & (gap.limit > 4 * gap.error)).sum() > 2,
    )


def _read(
    state: _State, evidence: Evidence, runs: NearbyRuns, mode: Mode, flat: Arrays, opposites_cancel: Arrays
) -> list[ElementFindings]:
    moved = state.window.moved
    rests_on_last = (moved[0] < jnp.minimum(state.probed, moved[-1])).any()
    # A norm that is nearer 0 than the step has opposite slopes too, and loses its true one if they cancel.
    opposites_cancel = [cancel & ~evidence.has_strayed for cancel in opposites_cancel]
    latest = [
        limits.common_limit(
            terms, rests_on_last, jnp.logical_not(mode.reflects) & jnp.isnan(terms).all(0), cancel
        )
        for terms, cancel in zip(state.window.terms, opposites_cancel, strict=True)
    ]
    largest = runs.packing.largest(list(map(findings.size, state.found, latest, flat)))
    return list(
        map(functools.partial(findings.update, evidence=evidence), state.found, latest, flat, largest)
    )
