"""The check of a call's results: one small executable on the device, and its reading on the host."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stablenum import _finite
from stablenum._finite import Severity
from stablenum._guard import donation, foreign_errors
from stablenum._guard.calls import Dispatched, Measures, Outcome, StepRaised
from stablenum._jaxpr.nodes import Value
from stablenum._mesh import over_replicas
from stablenum._replay.search import undisturbed
from stablenum._step.traced import Check


@functools.partial(jax.jit, static_argnums=(0, 2))
def check_outputs(
    examined: tuple[int, ...], outputs: list[jax.Array], is_quick: bool = False
) -> tuple[jax.Array, jax.Array | None]:
    """Returns the magnitude of each output, and the severities of those at `examined`."""
    # A mean, because a maximum over devices need not keep a NaN.
    magnitudes = over_replicas(_finite.magnitudes(outputs, is_quick), _mean, outputs)
    if not examined:
        return magnitudes, None
    severities = lax.cond(
        jnp.isinf(magnitudes[np.array(examined)]).any(),
        lambda: _finite.severities([outputs[i] for i in examined]),
        lambda: jnp.zeros(len(examined), jnp.int8),
    )
    return magnitudes, over_replicas(severities, lax.pmax, outputs)


def _mean(x: jax.Array, axes: tuple[str, ...]) -> jax.Array:
    return lax.psum(x / lax.axis_size(axes), axes)


def measure(outputs: list[jax.Array], examined: tuple[int, ...] = (), is_quick: bool = False) -> Measures:
    magnitudes, severities = check_outputs(examined, outputs, is_quick)
    return Measures(magnitudes, examined, severities, is_quick)


def measure_anywhere(outputs: Sequence[Value]) -> Measures:
    """Measures results that need not be on the same devices, nor on any."""
    magnitudes, groups = np.zeros(len(outputs)), collections.defaultdict(list)
    for i, x in enumerate(outputs):
        if isinstance(x, jax.Array):
            groups[getattr(x.sharding, "mesh", x.sharding)].append(i)
        else:
            magnitudes[i] = _finite.host_magnitude(x)
    with undisturbed(), jax.set_mesh(None):
        for group in groups.values():
            magnitudes[group] = measure([outputs[i] for i in group]).magnitudes
        infinite = tuple(np.flatnonzero(np.isinf(magnitudes)).tolist())
        return Measures(magnitudes, infinite, _finite.read_severities([outputs[i] for i in infinite]))


def read(call: Dispatched) -> Outcome:
    """Waits for a call. The way of a healthy one through here is short, as the device is idle meanwhile."""
    plan = call.plan
    try:
        with jax.transfer_guard_device_to_host("allow"):
            magnitudes = np.asarray(call.measures.magnitudes)
        if plan and plan.step.jaxpr.effects:  # A callback may raise although no checked output needs it.
            results = jax.tree.leaves(call.returned.result)
            jax.block_until_ready([x for x in results if not donation.is_gone(x)])
    except Exception as error:
        call.undo()
        raise StepRaised(call, error) from None
    if call.monitored is None and math.isfinite(sum(magnitudes.tolist())):
        return Outcome(magnitudes)
    with undisturbed():
        return _read_closely(call, magnitudes)


def _read_closely(call: Dispatched, magnitudes: np.ndarray) -> Outcome:
    plan, found, decisions = call.plan, _output_severities(call, magnitudes), {}
    alarms, excused = (plan.step.alarms, plan.infinities.excused) if plan else ((), frozenset())
    if call.monitored and plan:
        marks, outputs, flags = jax.device_get(call.monitored[:3])
        followed = [check for check in call.checks if check in call.followed] if call.followed else []
        found.update(zip((*followed, *alarms), map(Severity, (*outputs, *marks)), strict=True))
        decisions = plan.infinities.suspect_decisions(flags)
    bad = {
        check: found[check]
        for check in ((*call.checks, *alarms) if any(found.values()) else ())
        if found.get(check, 0) > (Severity.INFINITE if check in excused else check.limit)
    }
    bad = plan.infinities.without_mere_copies(bad) if plan and bad else bad
    return Outcome(magnitudes, bad, foreign_errors.failed_assertion(call.assertions), decisions)


def _output_severities(call: Dispatched, magnitudes: np.ndarray) -> dict[Check, Severity]:
    found = {call.checks[i]: Severity.NAN for i in np.flatnonzero(np.isnan(magnitudes)).tolist()}
    lenient = {*call.followed, *(call.plan.infinities.excused if call.plan else ())}
    suspects = [
        i
        for i in np.flatnonzero(np.isinf(magnitudes)).tolist()
        if call.checks[i].limit is Severity.FINITE and call.checks[i] not in lenient
    ]
    if suspects:
        examined, severities = call.measures.examined, call.measures.severities
        known = dict(zip(examined, np.asarray(severities).tolist(), strict=True)) if examined else {}
        rest = [i for i in suspects if i not in known]
        known.update(
            zip(rest, _finite.read_severities([call.returned.outputs[i] for i in rest]), strict=True)
        )
        found.update((call.checks[i], Severity(known[i])) for i in suspects)
    return found


def true_magnitudes(call: Dispatched, outcome: Outcome) -> np.ndarray:
    """For a call that has passed, measures again the finite outputs whose squares overflowed or vanished."""
    magnitudes, outputs, plan = outcome.magnitudes, call.returned.outputs, call.plan
    if plan and plan.large_outputs:
        plan.has_tiny_outputs = min(magnitudes[plan.large_outputs].tolist()) < _finite.LEAST_QUICK
        if (
            plan.has_tiny_outputs
            and call.measures.is_quick
            and outputs
            and not any(map(donation.is_gone, outputs))
        ):
            with undisturbed():
                magnitudes = np.asarray(measure(list(outputs), call.measures.examined).magnitudes)
    if math.isfinite(sum(magnitudes.tolist())):
        return magnitudes
    magnitudes = magnitudes.astype(np.float64)
    for i in np.flatnonzero(np.isinf(magnitudes)).tolist() if outputs else ():
        is_finite = call.plan is None or i in call.plan.infinities.examined
        if is_finite and isinstance(outputs[i], jax.Array) and not donation.is_gone(outputs[i]):
            with undisturbed():
                magnitudes[i] = _finite.read_root_mean_square(outputs[i])
    return magnitudes
