"""Repairs a derivative that is not finite. Each element gets its limit, the zero slope or NaN."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stablenum._finite import widen
from stablenum._mesh import on_any_shard
from stablenum._stabilize import findings, sweep
from stablenum._stabilize.analysis import Traced
from stablenum._stabilize.findings import Status, has
from stablenum._stabilize.packing import Packing
from stablenum._stabilize.pairs import Mode
from stablenum._stabilize.precision import promoted
from stablenum._stabilize.program import Program
from stablenum._stabilize.rerun import Rerun
from stablenum._stabilize.rules import Arrays
from stablenum._stabilize.runs import Runs

_NO_DERIVATIVE = Status.DIFFERS | Status.DIVERGES
# The elements that each attempt takes, and its mode. An attempt that has no elements is skipped.
_ATTEMPTS = (
    # All directions. If they agree, it does no harm that some have left the domain.
    (Status.UNKNOWN, Mode(reflects=True)),
    # Elements that need steps of different sizes are no longer in each other's way.
    (Status.CROWDED, Mode(reflects=True)),
    # An argument of 1e6 may only be an offset, and then its steps were too large beside those of the others.
    (Status.CROWDED | Status.UNKNOWN | Status.JUMPS, Mode(reflects=True, is_relative=False)),
    # Only those that stay inside the domain.
    (Status.DOUBTFUL, Mode(reflects=False)),
    # Fewer arguments move now, and the value may jump no more. Or it was an epsilon that made it jump.
    (Status.JUMPS, Mode(reflects=True)),
    (Status.JUMPS, Mode(reflects=True, keeps_guards=True)),
    # There is no derivative. The operations that have none get zero slopes, and the others their limits.
    (_NO_DERIVATIVE | Status.DOUBTFUL, Mode(reflects=True, flattens=True)),
    # An epsilon is part of the function after all, as in `log(p + 1e-10)`.
    (_NO_DERIVATIVE | Status.DOUBTFUL, Mode(reflects=True, flattens=True, keeps_guards=True)),
    (_NO_DERIVATIVE, Mode(reflects=True, flattens=True, flattens_roots=True)),
)
_TAKES = np.int8([takes for takes, _ in _ATTEMPTS])
_MODES = np.array([mode for _, mode in _ATTEMPTS])


def repair(program: Program, args: Sequence[jax.Array], plain: Arrays) -> Arrays:
    """Returns the program's `plain` results, with those elements repaired that are not finite."""
    args = [lax.stop_gradient(jnp.asarray(x)) for x in args]
    traced, args = Traced(program, args), [promoted(x) for x in args]
    wide = [widen(lax.stop_gradient(x)) for x in plain]
    if traced.can_be_singular:
        repaired = _with_limits(Runs(program, traced, args, Packing(wide)), wide, not traced.tests_tangents)
    else:
        results, sound, _ = Rerun(traced).outcome(args)
        repaired = [jnp.where(ok, widen(x), jnp.nan) for ok, x in zip(sound, results, strict=True)]
    return list(map(_merged, repaired, plain, wide))


def _merged(new: jax.Array, old: jax.Array, wide: jax.Array) -> jax.Array:
    is_repaired, sharding = jnp.isfinite(new) & ~jnp.isfinite(wide), jax.typeof(old).sharding
    if sharding.spec.unreduced or sharding.spec.reduced:
        return jax.sharding.reshard(jnp.where(is_repaired, new, wide).astype(old.dtype), sharding)
    return jnp.where(is_repaired, new.astype(old.dtype), old)


def _with_limits(runs: Runs, plain: Arrays, follows_masks: bool) -> Arrays:
    """The common case, a singular point that does not move, needs only the forward part of the probes."""
    probes = [sweep.probe(number, _ATTEMPTS[0][1]) for number in (0, 1)]
    first, second = (runs.run(probe._replace(follows_masks=follows_masks)) for probe in probes)

    def search() -> Arrays:
        # A derivative that is not finite even with zero slopes has overflowed, and must stay so.
        statuses = [
            jnp.where(~jnp.isfinite(x) & jnp.isfinite(flat), np.int8(Status.UNKNOWN), np.int8(Status.SETTLED))
            for x, flat in zip(runs.packing.pack(plain), first.flat, strict=True)
        ]
        attempt = functools.partial(_attempt, runs, first.flat)
        start = _next_attempt(-1, statuses), statuses, first.flat
        _, statuses, results = lax.while_loop(lambda state: state[0] < len(_ATTEMPTS), attempt, start)
        pairs = zip(statuses, results, strict=True)
        return [jnp.where(has(status, Status.SETTLED | _NO_DERIVATIVE), x, jnp.nan) for status, x in pairs]

    moves = first.counts.needed + second.counts.needed > 0
    return runs.packing.unpack(lax.cond(moves, search, lambda: first.flat))


def _attempt(
    runs: Runs, flat: Arrays, state: tuple[jax.Array, Arrays, Arrays]
) -> tuple[jax.Array, Arrays, Arrays]:
    number, statuses, results = state
    mode = Mode(*jnp.asarray(_MODES)[number])
    taken = [has(status, jnp.asarray(_TAKES)[number]) for status in statuses]
    cancel = [(status != Status.DOUBTFUL) & mode.flattens for status in statuses]
    found = sweep.sweep(runs, mode, flat, taken, cancel)
    # Only an attempt that leaves the function as it is can show that there is no derivative.
    counted = jnp.where(mode.flattens, np.int8(Status.SETTLED), np.int8(~Status.UNKNOWN))
    latest = list(map(findings.conclude, found))
    statuses = [jnp.where(has(new, counted), new, old) for new, old in zip(latest, statuses, strict=True)]
    results = [
        jnp.where(new == Status.SETTLED, x.limit, old)
        for new, x, old in zip(latest, found, results, strict=True)
    ]
    return _next_attempt(number, statuses), statuses, results


def _next_attempt(number: jax.Array | int, statuses: Arrays) -> jax.Array:
    present = [(status[..., None] & _TAKES).max(tuple(range(status.ndim)), initial=0) for status in statuses]
    is_needed = on_any_shard(functools.reduce(jnp.maximum, present) > 0) & (
        np.arange(len(_ATTEMPTS)) > number
    )
    return jnp.where(is_needed.any(), is_needed.argmax(), len(_ATTEMPTS)).astype(jnp.int32)
