"""Repairs a derivative that is not finite, by running one compiled program at many nearby arguments.

1. Two probes look for a singular operand that moves. If there is none, the zero slopes are exact.
2. Otherwise the steps grow from tiny to huge, and each element takes the first clear trend that it shows. So
   its limit is read as close to the point as rounding allows.
3. Elements that have no common limit are tried again in the other modes of `_ATTEMPTS`.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stablenum._finite import widen
from stablenum._mesh import on_any_shard, sum_over_shards
from stablenum._stabilize import limits, nearby
from stablenum._stabilize.analysis import Traced
from stablenum._stabilize.packing import Packing
from stablenum._stabilize.pairs import Mode, RunSettings, here, near
from stablenum._stabilize.precision import promoted
from stablenum._stabilize.program import Program
from stablenum._stabilize.rerun import Counts, PairedRerun, Rerun, no_counts
from stablenum._stabilize.rules import Arrays


class Status(enum.IntFlag):
    """What is known of an element of the derivative."""

    SETTLED = 1
    UNKNOWN = 2
    JUMPS = 4  # It has a limit, but the function's value jumps, perhaps for another element's sake.
    DIFFERS = 8  # Its limit depends on the direction.
    DIVERGES = 16
    DOUBTFUL = 32  # It differs, perhaps only because an operand was reflected.


_NO_DERIVATIVE = Status.DIFFERS | Status.DIVERGES
# The elements that each attempt takes, and its mode: reflects, keeps_guards, flattens.
_ATTEMPTS = np.array(
    [
        (Status.UNKNOWN, True, False, False),
        (Status.UNKNOWN | Status.DOUBTFUL, False, False, False),
        (Status.JUMPS, True, False, False),
        (Status.JUMPS, True, True, False),
        (_NO_DERIVATIVE | Status.DOUBTFUL, True, False, True),
        (_NO_DERIVATIVE | Status.DOUBTFUL, True, True, True),
    ],
    np.int8,
)
# The first probe moves `1 - cos(x)` by more than rounding, and leaves a deep network finite. The second goes
# the opposite way, and moves `1 - x / 1e9`.
_PROBES = np.float32([2.0**-6, 2.0**16])
_TOLERANCE = 5e-3  # The largest error of a limit, relative to itself or to a fifth of its array's largest.


def repair(program: Program, args: Sequence[jax.Array], plain: Arrays) -> Arrays:
    """Returns the program's `plain` results, with those elements repaired that are not finite."""
    args = [lax.stop_gradient(jnp.asarray(x)) for x in args]
    traced, args = Traced(program, args), [promoted(x) for x in args]
    wide = [widen(lax.stop_gradient(x)) for x in plain]
    if traced.can_be_singular:
        repaired = _Search(program, traced, args, wide).run()
    else:
        results, sound, _ = Rerun(traced).outcome(args)
        repaired = [jnp.where(ok, widen(x), jnp.nan) for ok, x in zip(sound, results, strict=True)]

    def merged(new: jax.Array, old: jax.Array, wide: jax.Array) -> jax.Array:
        sharding = jax.typeof(old).sharding
        is_unreduced = sharding.spec.unreduced or sharding.spec.reduced
        kept = wide.astype(old.dtype) if is_unreduced else old
        out = jnp.where(jnp.isfinite(new) & ~jnp.isfinite(wide), new.astype(old.dtype), kept)
        return jax.sharding.reshard(out, sharding) if is_unreduced else out

    return list(map(merged, repaired, plain, wide))


class _Elements(NamedTuple):
    """The state of a sweep for one pack of results.

    Attributes:
      terms: the derivative at the latest steps, along each direction.
      flat: the derivative at the point, with zero slopes.
      status, limit, error: the best that is known so far.
      is_open: whether a larger step may still tell more.
      is_complete: whether that was found with all singular operands moving, and not only those that the
        first probe moves.
      differed: whether the step before showed no common limit.
    """

    terms: jax.Array
    flat: jax.Array
    status: jax.Array
    limit: jax.Array
    error: jax.Array
    is_open: jax.Array
    is_complete: jax.Array
    differed: jax.Array


class _Sweep(NamedTuple):
    """Its `level` is the place of the next step in `nearby.STEPS`, or -1 for the probes.

    Attributes:
      counts: those of the latest run along each direction.
      probed: how many singular operands moved in each probe.
      distances: from the function's value to that nearby, at the latest steps along each direction.
    """

    level: jax.Array
    counts: Counts
    probed: jax.Array
    distances: jax.Array
    packs: list[_Elements]


def _any(flags: Iterable[jax.Array]) -> jax.Array:
    return on_any_shard(functools.reduce(jnp.logical_or, [x.any() for x in flags]))


def _has(status: jax.Array, flags: Any) -> jax.Array:
    return status & jnp.int8(flags) != 0


def _where(*pairs: Any) -> jax.Array:
    """Takes the status of the first flag that holds, or else the last argument."""
    flag, status, *rest = pairs
    return jnp.where(flag, jnp.int8(status), _where(*rest) if len(rest) > 1 else jnp.int8(rest[0]))


class _Search:
    def __init__(self, program: Program, traced: Traced, args: Arrays, plain: Arrays) -> None:
        self._program, self._traced, self._args = program, traced, args
        self._packing = Packing(plain)
        self._plain = self._packing.pack(plain)

    def run(self) -> Arrays:
        """Returns the repaired results, and NaN where there is no telling."""
        statuses = [_where(jnp.isfinite(x), Status.SETTLED, Status.UNKNOWN) for x in self._plain]
        start = jnp.int32(0), statuses, self._plain
        _, statuses, results = lax.while_loop(lambda state: state[0] < len(_ATTEMPTS), self._attempt, start)
        known = Status.SETTLED | _NO_DERIVATIVE
        return self._packing.unpack(
            [jnp.where(_has(status, known), x, jnp.nan) for status, x in zip(statuses, results, strict=True)]
        )

    def _attempt(self, state: tuple[jax.Array, Arrays, Arrays]) -> tuple[jax.Array, Arrays, Arrays]:
        number, statuses, results = state
        takes, *flags = jnp.asarray(_ATTEMPTS)[number]
        mode, taken = Mode(*(flag != 0 for flag in flags)), [_has(status, takes) for status in statuses]
        sweep = self._sweep(mode, taken, statuses)
        results = [
            jnp.where(is_taken, jnp.where(pack.status == Status.SETTLED, pack.limit, pack.flat), x)
            for is_taken, pack, x in zip(taken, sweep.packs, results, strict=True)
        ]
        # An attempt that learns nothing leaves what the ones before have found.
        statuses = [
            jnp.where(is_taken & _has(pack.status, _where(mode.flattens, Status.SETTLED, ~Status.UNKNOWN)), pack.status, status)
            for is_taken, pack, status in zip(taken, sweep.packs, statuses, strict=True)
        ]
        left = functools.reduce(
            jnp.bitwise_or, [_any(s == flag for s in statuses) * jnp.int8(flag) for flag in Status]
        )
        table = jnp.asarray(_ATTEMPTS)
        is_needed = _has(table[:, 0], left) & (jnp.arange(len(table)) > number)
        return jnp.where(is_needed.any(), is_needed.argmax(), len(table)).astype(jnp.int32), statuses, results

    def _sweep(self, mode: Mode, taken: Arrays, statuses: Arrays) -> _Sweep:
        def blank(x: jax.Array, is_taken: jax.Array) -> _Elements:
            terms = jnp.broadcast_to(x * jnp.nan, (limits.TERMS, nearby.DIRECTIONS, *x.shape))
            no, error = is_taken & False, jnp.full_like(x.real, jnp.inf)
            return _Elements(terms, x, _where(no, 0, Status.UNKNOWN), x, error, is_taken, no, no)

        moving = self._moving(taken)
        zeros = jnp.zeros(nearby.DIRECTIONS, jnp.int32)
        distances = jnp.zeros((limits.TERMS, nearby.DIRECTIONS), jnp.float32)
        start = _Sweep(jnp.int32(-1), Counts(*[zeros] * 4), zeros[:2], distances, list(map(blank, self._plain, taken)))

        def going(sweep: _Sweep) -> jax.Array:
            return (sweep.level < len(nearby.STEPS)) & _any(pack.is_open for pack in sweep.packs)

        def step(sweep: _Sweep) -> _Sweep:
            runs = jnp.where(sweep.level < 0, len(_PROBES), nearby.DIRECTIONS)
            sweep = lax.fori_loop(0, runs, functools.partial(self._run, mode, moving), sweep)
            read = functools.partial(self._read_step, mode, statuses)
            return lax.cond(sweep.level < 0, self._read_probes, read, sweep)._replace(level=sweep.level + 1)

        return lax.while_loop(going, step, start)

    def _moving(self, taken: Arrays) -> dict[int, Any]:
        """Tells which elements of the arguments move. In a first derivative, only those that it is about."""
        program = self._program
        moving: dict[int, Any] = dict.fromkeys(sorted(program.moving - program.linear), True)
        tangents = [widen(x) != 0 for x in self._args[program.arity - len(program.tangent_of) :]]
        for which, flags in ((program.gradient_of, self._packing.unpack(taken)), (program.tangent_of, tangents)):
            if which:
                moving = {i: x for i, x in zip(which, flags, strict=True) if x.shape == self._args[i].shape} | {
                    i: True for i, x in zip(which, flags, strict=True) if x.shape != self._args[i].shape
                }
        return moving

    def _run(self, mode: Mode, moving: dict[int, Any], direction: jax.Array, sweep: _Sweep) -> _Sweep:
        is_probe = sweep.level < 0
        step = jnp.where(is_probe, jnp.asarray(_PROBES)[direction % 2], jnp.asarray(nearby.STEPS)[sweep.level])
        # Rounding moves a value by 1e-6, and a network may amplify a step a hundredfold.
        reach = jnp.where(is_probe, jnp.inf, jnp.clip(30 * jnp.sqrt(step), 1e-4, 0.05)).astype(jnp.float32)
        rerun = PairedRerun(self._traced, RunSettings(step, direction, direction >= 2, reach, mode))
        args = [rerun.move(x, i, moving[i]) if i in moving else x for i, x in enumerate(self._args)]
        results, sound, values = rerun.outcome(args)
        flat = [jnp.where(here(ok), widen(here(x)), jnp.nan) for ok, x in zip(sound, results, strict=True)]
        terms = self._packing.pack([widen(near(x)) for x in results])
        place = (sweep.level % limits.TERMS, direction)
        return sweep._replace(
            counts=jax.tree.map(lambda x, n: x.at[direction].set(n), sweep.counts, sum_over_shards(rerun.state[0])),
            distances=sweep.distances.at[place].set(_distance(values)),
            packs=[
                pack._replace(terms=lax.dynamic_update_slice(pack.terms, term[None, None], (*place, *[jnp.int32(0)] * term.ndim)), flat=x)
                for pack, term, x in zip(sweep.packs, terms, self._packing.pack(flat), strict=True)
            ],
        )

    def _read_probes(self, sweep: _Sweep) -> _Sweep:
        any_moves = sweep.counts.slopes[:2].sum() > 0

        def read(pack: _Elements) -> _Elements:
            # A derivative that is not finite even with zero slopes has overflowed, and must stay so.
            is_exact = (~any_moves & jnp.isfinite(pack.terms[-1, 0])) | ~jnp.isfinite(pack.flat)
            status = _where(is_exact, Status.SETTLED, Status.UNKNOWN)
            return pack._replace(status=status, limit=pack.flat, is_open=pack.is_open & ~is_exact)

        return sweep._replace(probed=_moved(sweep.counts), packs=list(map(read, sweep.packs)))

    def _read_step(self, mode: Mode, statuses: Arrays, sweep: _Sweep) -> _Sweep:
        def in_order(x: jax.Array) -> jax.Array:
            return jnp.stack([lax.dynamic_index_in_dim(x, (sweep.level + 1 + i) % limits.TERMS, keepdims=False) for i in range(limits.TERMS)])

        # A step that rounding has swallowed leaves an operand singular, and the terms at their zero slopes.
        counts, complete = _moved(sweep.counts) >= sweep.probed
        counts &= sweep.level >= limits.TERMS - 1
        finest, *_, coarsest = in_order(sweep.distances)
        jumps = ((finest > 0) & (abs(coarsest - finest) <= 0.1 * finest)).sum() >= 2
        is_small = jnp.asarray(nearby.STEPS)[sweep.level] < 1
        doubt = mode.reflects & (sweep.counts.outside.sum() > 0)

        found = []
        for pack, status in zip(sweep.packs, statuses, strict=True):
            terms = in_order(pack.terms)
            outside = ~mode.reflects & jnp.isnan(terms).all(0)
            cancel = mode.flattens & (status != Status.DOUBTFUL)
            found.append((limits.compare(limits.extrapolate(terms), outside, cancel), jnp.nanmax(abs(terms[-1]), 0)))
        sizes = self._packing.largest(
            [
                jnp.fmax(abs(pack.flat), jnp.where(new.error <= _TOLERANCE * abs(new.value), abs(new.value), 0))
                for pack, (new, _) in zip(sweep.packs, found, strict=True)
            ]
        )

        def read(pack: _Elements, found: tuple[limits.Limit, jax.Array], size: jax.Array) -> _Elements:
            new, coarsest = found
            is_flat = abs(new.value - pack.flat) <= 2 * new.error
            scale = jnp.maximum(jnp.maximum(abs(new.value), size / 5), jnp.where(is_flat, coarsest / 5, 0))
            agrees = counts & (new.error <= _TOLERANCE * scale) & jnp.isfinite(new.error) & ~new.diverges
            differs = counts & new.differs & ~agrees & is_small
            status = _where(
                agrees & (is_flat | ~jumps), Status.SETTLED,
                agrees, Status.JUMPS,
                new.diverges, Status.DIVERGES,
                doubt, Status.DOUBTFUL,
                Status.DIFFERS,
            )  # fmt: skip
            is_first = (pack.status == Status.UNKNOWN) | (complete & ~pack.is_complete)
            is_better = agrees & (new.error < pack.error) & (abs(new.value - pack.limit) <= 4 * pack.error)
            taken = pack.is_open & jnp.where(is_first, agrees | (differs & pack.differed), is_better & ~_has(pack.status, ~(Status.SETTLED | Status.JUMPS)))
            status, error = jnp.where(taken, status, pack.status), jnp.where(taken, new.error, pack.error)
            is_complete = pack.is_complete | (taken & complete)
            is_best = (error <= 100 * jnp.finfo(error.dtype).eps * abs(new.value)) | ~(new.error <= 8 * error)
            return pack._replace(
                status=status,
                limit=jnp.where(taken, jnp.where(is_flat, pack.flat, new.value), pack.limit),
                error=error,
                is_open=pack.is_open & ~(is_complete & (is_best | (taken & differs))),
                is_complete=is_complete,
                differed=differs,
            )

        return sweep._replace(packs=list(map(read, sweep.packs, found, sizes)))


def _moved(counts: Counts) -> jax.Array:
    """Returns how many singular operands have moved along the two directions of the probes."""
    return (counts.slopes + counts.ties + counts.guards)[:2]


def _distance(values: list[Any]) -> jax.Array:
    """Returns how far the function's finite values have moved, beyond what rounding could do."""
    distance = jnp.float32(0)
    for x in values:
        at_point, gap = widen(here(x)), abs(widen(near(x)) - widen(here(x)))
        distance += jnp.where(gap > 1e-5 * abs(at_point), gap, 0).sum().astype(jnp.float32)
    return sum_over_shards(distance)
