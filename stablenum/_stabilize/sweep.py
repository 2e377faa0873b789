"""Runs a derivative at growing steps from the point, until each element has shown a clear trend.

Tiny steps come first, so a limit is read as close to the point as rounding allows, whatever the scale of the
function. Two probes before them count the singular operands that move. A step that moves fewer has been
swallowed by rounding, and is no evidence.
"""

from __future__ import annotations

import enum
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from stablenum._mesh import on_any_shard
from stablenum._stabilize import limits
from stablenum._stabilize.limits import TERMS
from stablenum._stabilize.nearby import DIRECTIONS, STEPS, scrambled
from stablenum._stabilize.paired import Counts
from stablenum._stabilize.pairs import Mode, RunSettings
from stablenum._stabilize.rules import Arrays
from stablenum._stabilize.runs import Runs

# The first probe moves `1 - cos(x)` by more than rounding, and leaves a deep network finite. The second goes
# the opposite way, and moves `1 - x / 1e9`.
_PROBES = np.float32([2.0**-6, 2.0**16])
# The largest error of a limit. Rounding leaves 2e-3 in the Hessian of a Matern kernel in float32.
_TOLERANCE = 1e-2
# An element that is 0 but for rounding has no digits, so it may also err by this much of its array's largest.
_FLOOR = 2e-3


class Status(enum.IntFlag):
    """What is known of an element of the derivative."""

    SETTLED = 1
    UNKNOWN = 2
    JUMPS = 4  # It has a limit, but the function's value jumps, perhaps for another element's sake.
    DIFFERS = 8  # Its limit depends on the direction.
    DIVERGES = 16
    DOUBTFUL = 32  # It differs, perhaps only because an operand was reflected into its domain.


def has(status: jax.Array, flags: ArrayLike) -> jax.Array:
    return status & jnp.int8(flags) != 0


class Found(NamedTuple):
    """The best that a sweep knows of each element of one pack.

    Attributes:
      is_open: whether a larger step may still tell more.
      is_complete: whether it comes from steps that moved all that the second probe moves.
      differed: whether the latest steps showed no common limit. It takes two such findings in a row.
    """

    status: jax.Array
    limit: jax.Array
    error: jax.Array
    is_open: jax.Array
    is_complete: jax.Array
    differed: jax.Array


class _Window(NamedTuple):
    """The latest runs. The first two axes of each array are the step, largest last, and the direction."""

    terms: Arrays
    counts: Counts
    distances: jax.Array


class _State(NamedTuple):
    """`level` is the place of the next step in `STEPS`, or -1 for the probes, whose counts are `probed`."""

    level: jax.Array
    probed: jax.Array
    resolved: jax.Array
    window: _Window
    found: list[Found]


def probe(number: ArrayLike, mode: Mode) -> RunSettings:
    return RunSettings(jnp.asarray(_PROBES)[number], jnp.asarray(number), False, jnp.uint32(0), jnp.float32(np.inf), mode)


def sweep(runs: Runs, mode: Mode, flat: Arrays, taken: Arrays, before: Arrays) -> list[Found]:
    """Looks for the limits of the elements that are `taken`, whose statuses are `before`."""
    needed = runs.needed(taken)

    def run(level: jax.Array, direction: jax.Array, window: _Window) -> _Window:
        step, probing = jnp.asarray(STEPS)[level], probe(direction % 2, mode)
        # Rounding moves a value by 1e-6, and a network may amplify a step a hundredfold.
        reach = jnp.clip(30 * jnp.sqrt(step), 1e-4, 0.05)
        step, reach = jnp.where(level < 0, probing.step, step), jnp.where(level < 0, probing.reach, reach)
        _, *latest = runs.run(RunSettings(step, direction, direction >= 2, scrambled((DIRECTIONS * level + direction).astype(jnp.uint32)), reach, mode), needed)

        def written(all_runs: jax.Array, x: jax.Array) -> jax.Array:
            start = [jnp.int32(TERMS - 1), direction, *[jnp.int32(0)] * x.ndim]
            return lax.dynamic_update_slice(all_runs, x[None, None], start)

        return jax.tree.map(written, window, _Window(*latest))

    def step(state: _State) -> _State:
        window = jax.tree.map(lambda x: jnp.concatenate([x[1:], x[-1:]]), state.window)
        count = jnp.where(state.level < 0, len(_PROBES), DIRECTIONS).astype(jnp.int32)
        window = lax.fori_loop(jnp.int32(0), count, functools.partial(run, state.level), window)
        state = state._replace(window=window)
        probed = jnp.where(state.level < 0, _moved(window.counts)[-1], state.probed)
        resolved = state.resolved + ((state.level >= TERMS - 1) & (_moved(window.counts)[0, 0] >= probed[0]))
        return _State(state.level + 1, probed, resolved, window, _read(runs, mode, flat, before, state))

    def going(state: _State) -> jax.Array:
        is_open = functools.reduce(jnp.logical_or, [found.is_open.any() for found in state.found])
        return (state.level < len(STEPS)) & on_any_shard(is_open)

    def blank(x: ArrayLike) -> jax.Array:
        return lax.broadcast(x, (TERMS, DIRECTIONS))

    def unknown(x: jax.Array, is_open: jax.Array) -> Found:
        no = jnp.zeros_like(is_open)
        return Found(jnp.full_like(no, Status.UNKNOWN, jnp.int8), x, jnp.full_like(x.real, np.inf), is_open, no, no.astype(jnp.int8))

    window = _Window(list(map(blank, flat)), Counts(*[blank(np.int32(0))] * 4), blank(np.float32(0)))
    start = _State(jnp.int32(-1), jnp.zeros(2, jnp.int32), jnp.int32(0), window, list(map(unknown, flat, taken)))
    found = lax.while_loop(going, step, start).found
    is_doubtful = [(x.status == Status.UNKNOWN) & (x.differed > 0) for x in found]
    return [x._replace(status=jnp.where(flags, np.int8(Status.DOUBTFUL), x.status)) for x, flags in zip(found, is_doubtful, strict=True)]


def _moved(counts: Counts) -> jax.Array:
    """Returns how many singular operands each step has moved along the two directions of the probes."""
    return (counts.moved + counts.ties)[:, :2]


def _read(runs: Runs, mode: Mode, flat: Arrays, before: Arrays, state: _State) -> list[Found]:
    """Takes in the latest step."""
    level, (terms, counts, distances) = state.level, state.window
    stands = (level < 0) & ~counts.need_limit[-1, :2].any()
    has_moved, is_complete = _moved(counts)[-1] >= state.probed
    is_partial = (_moved(counts)[0] < jnp.minimum(state.probed, _moved(counts)[-1])).any()
    is_evidence = has_moved & (level >= TERMS - 1)
    # Seen from afar, every function that levels off has a corner.
    step = jnp.asarray(STEPS)[level]
    may_differ = is_evidence & (_moved(counts)[0, 0] >= state.probed[0]) & (step < 1)
    is_afar = (state.resolved > 3) | ((step > 1e-7) & (step * runs.largest_argument > 0.05))
    gap = limits.extrapolate(distances)
    jumps = ((gap.limit > 0.3 * distances[0]) & (gap.limit > 4 * gap.error)).sum() > 2
    is_reflected = mode.reflects & (counts.outside.sum() > 0)

    def compare(terms: jax.Array, before: jax.Array) -> limits.Limit:
        outside = ~mode.reflects & jnp.isnan(terms).all(0)
        return limits.compare(limits.extrapolate(terms, is_partial), outside, mode.flattens & (before != Status.DOUBTFUL))

    def read(old: Found, new: limits.Limit, flat: jax.Array, terms: jax.Array, largest: jax.Array) -> Found:
        is_flat = abs(new.value - flat) <= 2 * new.error
        # Terms that tend to 0 give the scale of their own limit.
        approach = jnp.where(is_flat, jnp.fmax(abs(terms[1, 0] - flat), abs(terms[1, 1] - flat)), 0)
        floor = jnp.maximum(_FLOOR * largest, 0.05 * approach)
        agrees = is_evidence & (new.error <= jnp.maximum(_TOLERANCE * abs(new.value), floor))
        agrees &= jnp.isfinite(new.error) & ~new.diverges
        differs = may_differ & new.differs & ~agrees
        status = jnp.select(
            [agrees & (is_flat | ~jumps), agrees, is_afar | (is_reflected & ~new.diverges), new.diverges],
            [np.int8(x) for x in (Status.SETTLED, Status.JUMPS, Status.DOUBTFUL, Status.DIVERGES)],
            np.int8(Status.DIFFERS),
        )
        is_first = (old.status == Status.UNKNOWN) | (is_complete & ~old.is_complete)
        is_better = agrees & (new.error < old.error) & (abs(new.value - old.limit) <= 4 * old.error)
        is_better &= has(old.status, Status.SETTLED | Status.JUMPS)
        takes = old.is_open & jnp.where(is_first, agrees | (differs & (old.differed == 2)), is_better)
        error, complete = jnp.where(takes, new.error, old.error), old.is_complete | (takes & is_complete)
        is_best = (error <= 100 * jnp.finfo(error.dtype).eps * abs(new.value)) | ~(new.error <= 8 * error)
        stays = old.is_open & stands
        # Once the error has been smaller, a large step only shows how the function goes on far away.
        is_unknown = (old.status == Status.UNKNOWN) & ~takes & is_evidence & is_complete
        is_past = is_unknown & (step > 1) & (new.error >= error)
        error = jnp.where(is_unknown, jnp.fmin(error, new.error), error)
        return Found(
            status=jnp.where(stays, np.int8(Status.SETTLED), jnp.where(takes & is_first, status, old.status)),
            limit=jnp.where(takes, jnp.where(is_flat, flat, new.value), old.limit),
            error=error,
            is_open=old.is_open & ~stays & ~is_past & ~(complete & (is_best | (takes & differs))),
            is_complete=complete,
            differed=jnp.where(differs & old.is_open, np.int8(2), jnp.minimum(old.differed, 1)),
        )

    latest = list(map(compare, terms, before))
    known = [jnp.where(x.error <= _TOLERANCE * abs(x.value), abs(x.value), 0) for x in latest]
    known = [jnp.fmax(size, abs(old.limit)) for size, old in zip(known, state.found, strict=True)]
    largest = runs.packing.largest([jnp.fmax(abs(x), size) for x, size in zip(flat, known, strict=True)])
    return list(map(read, state.found, latest, flat, terms, largest))
