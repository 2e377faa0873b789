"""Repairs a derivative that is not finite. Each element gets its limit, the zero slope or NaN."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stablenum._finite import widen
from stablenum._jaxpr.nodes import SEARCH_SCOPE
from stablenum._mesh import on_any_shard, reduced
from stablenum._stabilize import findings, sweep
from stablenum._stabilize.analysis import Traced
from stablenum._stabilize.findings import ElementStatus, has
from stablenum._stabilize.packing import Packing
from stablenum._stabilize.pairs import Counts, Mode
from stablenum._stabilize.precision import promoted
from stablenum._stabilize.program import Program
from stablenum._stabilize.rerun import Rerun
from stablenum._stabilize.rules import Arrays
from stablenum._stabilize.runs import NearbyRuns

_NO_DERIVATIVE = ElementStatus.DIFFERS | ElementStatus.DIVERGES
# The elements that each attempt takes, and its mode. An attempt that has no elements is skipped.
_ATTEMPTS = (
    # All directions. If they agree, it does no harm that some have left the domain.
    (ElementStatus.UNKNOWN, Mode(reflects=True)),
    # Elements that need steps of different sizes are no longer in each other's way.
    (ElementStatus.CROWDED, Mode(reflects=True)),
    # An argument of 1e6 may only be an offset, and then its steps were too large beside those of the others.
    (
        ElementStatus.CROWDED | ElementStatus.UNKNOWN | ElementStatus.JUMPS,
        Mode(reflects=True, is_relative=False),
    ),
    # Only those that stay inside the domain.
    (ElementStatus.DOUBTFUL, Mode(reflects=False)),
    # Fewer arguments move now, and the value may jump no more. Or it was an epsilon that made it jump.
    (ElementStatus.JUMPS, Mode(reflects=True)),
    (ElementStatus.JUMPS, Mode(reflects=True, keeps_guards=True)),
    # There is no derivative. The operations that have none get zero slopes, and the others their limits.
    (_NO_DERIVATIVE | ElementStatus.DOUBTFUL, Mode(reflects=True, flattens=True)),
    # An epsilon is part of the function after all, as in `log(p + 1e-10)`.
    (_NO_DERIVATIVE | ElementStatus.DOUBTFUL, Mode(reflects=True, flattens=True, keeps_guards=True)),
    (_NO_DERIVATIVE, Mode(reflects=True, flattens=True, flattens_roots=True)),
)
_TAKES = np.int8([takes for takes, _ in _ATTEMPTS])
_MODES = np.array([mode for _, mode in _ATTEMPTS])
_FIRST_TO_FLATTEN = [mode.flattens for _, mode in _ATTEMPTS].index(True)


def repair(program: Program, args: Sequence[jax.Array], plain: Arrays) -> Arrays:
    """Returns the program's `plain` results, with those elements repaired that are not finite."""
    args = [lax.stop_gradient(jnp.asarray(x)) for x in args]
    traced, args = Traced(program, args), [promoted(reduced(x)) for x in args]
    wide = [widen(lax.stop_gradient(x)) for x in plain]
    if traced.can_be_singular:
        runs = NearbyRuns(program, traced, args, Packing(wide))
        repaired, sound = _with_limits(runs, wide, traced)
    else:
        repaired, sound, _ = Rerun(traced).outcome(args)
    # What overflows in spite of the repair is taken from it too, so that a report traces it to the overflow.
    return [
        jnp.where(ok & ~jnp.isfinite(widen(old)), new.astype(old.dtype), old)
        for ok, new, old in zip(sound, repaired, plain, strict=True)
    ]


def _with_limits(runs: NearbyRuns, plain: Arrays, traced: Traced) -> tuple[Arrays, Arrays]:
    """Returns the repaired results, and where the value is finite.

    The common cases, a singular point that does not move and a plain norm at 0, need only the probes.
    """
    probes = [sweep.probe(number, _ATTEMPTS[0][1]) for number in (0, 1)]
    first, second = (runs.run(probe._replace(follows_masks=not traced.tests_tangents)) for probe in probes)
    counts: Counts = jax.tree.map(jnp.add, first.counts, second.counts)

    def search() -> tuple[Arrays, Arrays]:
        # A derivative that is not finite even with zero slopes has overflowed, and must stay so.
        rows = zip(runs.packing.pack(plain), runs.packing.pack(first.sound), first.flat, strict=True)
        statuses = [
            jnp.where(
                ~jnp.isfinite(x) & is_sound & jnp.isfinite(flat),
                np.int8(ElementStatus.UNKNOWN),
                np.int8(ElementStatus.SETTLED),
            )
            for x, is_sound, flat in rows
        ]
        # In a fit that is nearly exact, the corners of the other rows hide every trend. But a root that stays
        # in its domain and meets a cotangent other than 0 is a corner itself. A cube root may be none.
        may_be_corners = traced.is_gradient and all(node.name != "cbrt" for node in traced.facts)
        are_corners = may_be_corners & (counts.not_corners + counts.outside == 0)
        # The attempts that flatten would only find their zero slopes again, which takes a third of the time.
        # They are needed if a guard such as `where(r > 0, r, 1)` may hide a limit.
        count = jnp.where(are_corners & (counts.ties == 0), _FIRST_TO_FLATTEN, len(_ATTEMPTS))
        attempt = functools.partial(_attempt, runs, first.flat)
        start = _next_attempt(-1, statuses), statuses, first.flat
        _, statuses, results = lax.while_loop(lambda state: state[0] < count, attempt, start)
        known = ElementStatus.SETTLED | _NO_DERIVATIVE
        return results, [has(x, known) | (are_corners & (x != ElementStatus.JUMPS)) for x in statuses]

    def keep() -> tuple[Arrays, Arrays]:
        return first.flat, [jnp.ones_like(x, bool) for x in first.flat]

    # A tie, as in `where(norm > 0, ...)`, can make a function of a norm other than smooth.
    needs_limits = (counts.needed > 0) & (counts.complications + counts.ties > 0)
    if isinstance(needs_limits, jax.core.Tracer) or needs_limits:
        with jax.named_scope(SEARCH_SCOPE):
            results, known = lax.cond(needs_limits, search, keep)
    else:  # Outside `jit`, a `cond` would compile the search at every call.
        results, known = keep()
    nan = jnp.where(jnp.isfinite(counts.doubt), np.nan, counts.doubt * 0)
    results = [
        jnp.where(jnp.isfinite(flat), jnp.where(is_known, x, nan.astype(x.dtype)), flat)
        for is_known, x, flat in zip(known, results, first.flat, strict=True)
    ]
    return runs.packing.unpack(results), first.sound


def _attempt(
    runs: NearbyRuns, flat: Arrays, state: tuple[jax.Array, Arrays, Arrays]
) -> tuple[jax.Array, Arrays, Arrays]:
    number, statuses, results = state
    mode = Mode(*jnp.asarray(_MODES)[number])
    taken = [has(status, jnp.asarray(_TAKES)[number]) for status in statuses]
    cancel = [(status != ElementStatus.DOUBTFUL) & mode.flattens for status in statuses]
    found = sweep.sweep(runs, mode, flat, taken, cancel)
    # Only an attempt that leaves the function as it is can show that there is no derivative.
    counted = jnp.where(mode.flattens, np.int8(ElementStatus.SETTLED), np.int8(~ElementStatus.UNKNOWN))
    latest = list(map(findings.conclude, found))
    statuses = [jnp.where(has(new, counted), new, old) for new, old in zip(latest, statuses, strict=True)]
    results = [
        jnp.where(new == ElementStatus.SETTLED, x.limit, old)
        for new, x, old in zip(latest, found, results, strict=True)
    ]
    return _next_attempt(number, statuses), statuses, results


def _next_attempt(number: jax.Array | int, statuses: Arrays) -> jax.Array:
    present = [(status[..., None] & _TAKES).max(tuple(range(status.ndim)), initial=0) for status in statuses]
    is_needed = on_any_shard(functools.reduce(jnp.maximum, present) > 0) & (
        np.arange(len(_ATTEMPTS)) > number
    )
    return jnp.where(is_needed.any(), is_needed.argmax(), len(_ATTEMPTS)).astype(jnp.int32)
