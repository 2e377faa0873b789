"""Calls the user's own step, checks its results in a second executable, and reads the outcome on the host."""

from __future__ import annotations

import collections
import dataclasses
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import checkify

from stablenum import _finite
from stablenum._dump.folders import Folder
from stablenum._finite import Severity
from stablenum._guard import donation
from stablenum._guard.monitor import Seen
from stablenum._guard.plan import Plan, measure
from stablenum._guard.settings import Settings
from stablenum._replay.search import undisturbed
from stablenum._step import nnx
from stablenum._step.flatten import Inputs, Layout, is_traceable
from stablenum._step.snapshot import hidden_leaves
from stablenum._step.step import FlatCall, Step, Untraceable, inside_transformation
from stablenum._step.traced import Check, list_checks
from stablenum._tree import is_inexact, named_leaves


@dataclasses.dataclass(slots=True, eq=False)
class Call:
    """A call that has been dispatched, with all that a report on it needs.

    Attributes:
      plan: None if the step ran with no trace. Then `obstacle` says why.
      checks: those of the outputs, one for each of `outputs` and of `sums`.
      sums_on_host: `sums`, once the call has been waited for.
      exact: the severities of the outputs at some positions, if they were taken on the device.
      followed: the checks whose severities in `seen` leave out the infinities that are meant.
      recurs: False if it has failed, and has then passed on the same inputs.
    """

    flat: FlatCall
    plan: Plan | None = None
    obstacle: Untraceable | None = None
    result: Any = None
    checks: Sequence[Check] = ()
    outputs: Sequence[Any] = ()
    sums: Any = None
    sums_on_host: Any = None
    exact: tuple[tuple[int, ...], Any] = ((), None)
    seen: Seen | None = None
    followed: tuple[Check, ...] = ()
    assertions: checkify.Error | None = None
    number: int = 0
    recurs: bool = True
    dump: Folder | None = None
    dump_problem: str | None = None

    @property
    def has_inputs(self) -> bool:
        return not any(map(donation.is_gone, self.flat.arrays))

    def undo(self) -> None:
        """Puts the NNX objects back as they were before the call."""
        if self.plan and self.flat.objects and self.has_inputs:
            self.flat.objects.restore(self.flat.arguments().state)


class Runner:
    """Runs the calls of one step. `executable` is called in its place if it was compiled ahead of time."""

    def __init__(self, step: Step, settings: Settings, executable: Callable[..., Any] | None = None) -> None:
        self.step, self._settings = step, settings
        self._executable = executable or step.fn
        self._obstacles: dict[Layout, Untraceable] = {}
        self._warned = False
        self.pinned: dict[Layout, Plan] = {}

        # JAX's own cache holds the plans, so that they go by all that a trace does.
        def find_plan(layout: Layout, *arrays: Any) -> Plan:
            return Plan(step.trace(layout, arrays), step.watch(layout))

        self._find_plan: Any = jax.jit(find_plan, static_argnums=0)

    def clear_cache(self) -> None:
        self._find_plan.clear_cache()
        self._obstacles.clear()
        self.step.clear_cache()

    # Dispatch.

    def dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        if jax.config.jax_debug_nans or jax.config.jax_debug_infs:  # They would stop the step before we do.
            with jax.debug_nans(False), jax.debug_infs(False):
                return self.dispatch(args, kwargs)
        inputs = self.step.bind(args, kwargs)
        call = Call(self.step.flatten(inputs))
        try:
            call.plan = self._plan(call.flat)
        except Untraceable as obstacle:
            call.obstacle = obstacle.with_traceback(None)
        if call.plan is None:
            self._run_as_it_is(call, inputs)
            return call
        try:
            self._run(call, call.plan, inputs)
        except Exception as error:
            call.undo()
            raise StepRaised(call, error) from None
        if isinstance(call.sums, jax.core.Tracer):
            raise inside_transformation()
        return call

    def _plan(self, flat: FlatCall) -> Plan:
        if not flat.layout.is_hashable():
            raise Untraceable("an argument that is no array and not hashable")
        if self._obstacles and flat.layout in self._obstacles:
            raise self._obstacles[flat.layout]
        if self.pinned and (plan := self.pinned.get(flat.layout)) and plan.step.takes(flat.arrays):
            return plan
        plan = self._find_plan(flat.layout, *flat.arrays)
        if plan.frozen.changed():
            raise Untraceable("that `self` or an argument is an object that has changed since the last call")
        return plan

    def _run(self, call: Call, plan: Plan, inputs: Inputs | None) -> None:
        step, (layout, arrays, objects) = plan.step, call.flat
        if not plan.has_run and not self._settings.can_always_replay:
            with undisturbed():
                plan.expect_infinities(arrays)
        plan.has_run = True
        donated = step.placement.donated if self._settings.keep_inputs else ()
        given = donation.with_copies(arrays, donated, step.placement.inputs) if donated else arrays
        if plan.is_rewritten:
            outs, (call.seen, call.assertions) = plan.monitored(*given)
            call.result, call.followed = step.results.deliver(outs, objects), plan.followed
        elif self.step.is_compiled:
            call.result = self._call(FlatCall(layout, given, objects), inputs if given is arrays else None)
            outs = step.results.collect(call.result, objects)
        else:
            outs, results = self.step.as_jit(layout, given, False)
            call.result = results.deliver(outs, objects)
        if outs is None:  # The user has cleared the step's cache, and it has been traced anew.
            self.clear_cache()
            call.plan, call.obstacle = None, Untraceable("that its trace has just changed", "Call it again")
            self._check_result(call)
            return
        call.checks, call.outputs = step.outputs, [outs[check.position] for check in step.outputs]
        exact = plan.examined if self._settings.lag else ()
        call.sums, severities = measure(exact, call.outputs)
        call.exact = exact, severities

    def _call(self, flat: FlatCall, inputs: Inputs | None) -> Any:
        """Calls the user's own step on `inputs`, or else on the arrays of `flat`."""
        if inputs is None:
            arguments = flat.arguments()
            if flat.objects:
                flat.objects.write(arguments.state)
            inputs = arguments.inputs(flat.objects)
        return self._executable(*inputs[0], **inputs[1])

    def _run_as_it_is(self, call: Call, inputs: Inputs) -> None:
        """Checks what a step returns that has no trace. A broken step raises its own error here."""
        assert call.obstacle is not None
        (layout, arrays, _), fn = call.flat, self.step.fn
        if isinstance(fn, jax.stages.Compiled):
            donated = [
                i
                for i, x in enumerate(jax.tree.leaves(fn.args_info))
                if x.donated and self._settings.keep_inputs
            ]
            given = donation.with_copies(arrays, donated, jax.tree.leaves(fn.input_formats, is_leaf=_is_none))
            call.result = self._call(FlatCall(layout, given, None), None)
        else:
            call.result = self._executable(*inputs[0], **inputs[1])
        if layout.is_hashable():
            self._obstacles[layout] = call.obstacle
        if not self._warned:
            self._warned = True
            warnings.warn(untraced_note(call.obstacle), stacklevel=5)
        self._check_result(call)

    def _check_result(self, call: Call) -> None:
        leaves = [pair for path, x in named_leaves(call.result, "out") for pair in hidden_leaves(x, path)]
        if any(isinstance(x, jax.core.Tracer) for _, x in leaves):
            raise inside_transformation()
        floats = [isinstance(x, (float, complex)) or (is_traceable(x) and is_inexact(x)) for _, x in leaves]
        call.checks = list_checks(self.step.policy, [path for path, _ in leaves], floats)
        call.outputs = [leaves[check.position][1] for check in call.checks]
        with undisturbed():
            call.sums = _measure_anywhere(call.outputs)
            infinite = tuple(np.flatnonzero(np.isinf(call.sums)).tolist())
            call.exact = infinite, _finite.read_severities([call.outputs[i] for i in infinite])

    # The outcome.

    def is_finite(self, call: Call) -> bool:
        """Waits for a call, and tells if it has plainly passed. It is brief, as the device is then idle."""
        if call.plan is None or call.plan.step.jaxpr.effects:
            return False
        try:
            with jax.transfer_guard_device_to_host("allow"):
                call.sums_on_host = np.asarray(call.sums)
            return math.isfinite(sum(call.sums_on_host.tolist()))
        except (RuntimeError, ValueError):  # The step has raised, which `failed_checks` meets again.
            return False

    def failed_checks(self, call: Call) -> dict[Check, Severity]:
        """Waits for a call. Returns the checks that it failed, unless the replay finds an infinity meant."""
        try:
            call.sums_on_host = sums = np.asarray(call.sums)
            if call.plan and call.plan.step.jaxpr.effects:
                jax.block_until_ready([x for x in jax.tree.leaves(call.result) if not donation.is_gone(x)])
        except Exception as error:
            call.undo()
            raise StepRaised(call, error) from None
        found = {} if np.isfinite(sums).all() else self._output_severities(call, sums)
        if call.seen and call.plan:
            alarms, outputs = jax.device_get(call.seen[:2])
            followed = [check for check in call.checks if check in call.followed] if call.followed else []
            found.update(
                zip((*followed, *call.plan.step.alarms), map(Severity, (*outputs, *alarms)), strict=True)
            )
        if not found:
            return found
        excused = call.plan.excused if call.plan else ()
        bad = {
            check: found[check]
            for check in (*call.checks, *(call.plan.step.alarms if call.plan else ()))
            if found.get(check, 0) > (Severity.INFINITE if check in excused else check.limit)
        }
        return call.plan.excuse_copies(bad) if call.plan and bad else bad

    def _output_severities(self, call: Call, sums: np.ndarray) -> dict[Check, Severity]:
        found = {call.checks[i]: Severity.NAN for i in np.flatnonzero(np.isnan(sums)).tolist()}
        lenient = {*call.followed, *(call.plan.excused if call.plan else ())}
        suspects = [
            i
            for i in np.flatnonzero(np.isinf(sums)).tolist()
            if call.checks[i].limit is Severity.FINITE and call.checks[i] not in lenient
        ]
        if suspects:
            positions, severities = call.exact
            known = dict(zip(positions, np.asarray(severities).tolist(), strict=True)) if positions else {}
            rest = [i for i in suspects if i not in known]
            known.update(zip(rest, _finite.read_severities([call.outputs[i] for i in rest]), strict=True))
            found.update((call.checks[i], Severity(known[i])) for i in suspects)
        return found

    def run_again(self, call: Call) -> Call:
        """Dispatches a call once more, and leaves its inputs and its NNX objects as they are."""
        assert call.plan is not None
        layout, arrays, objects = call.flat
        arguments = call.flat.arguments()
        again = Call(
            FlatCall(layout, arrays, objects and nnx.Objects.merge(arguments.graph, arguments.state)),
            call.plan,
        )
        self._run(again, call.plan, None)
        return again

    def plan_in_use(self, call: Call) -> Plan:
        """Returns the plan of the trace that ran, which is a newer one if its cache has been cleared."""
        plan = call.plan
        assert plan is not None
        if self.pinned or plan.is_rewritten:  # These executables are made from the plan.
            return plan
        if (step := self.step.trace_in_use(call.flat, plan.step)) is plan.step:
            return plan
        self._find_plan.clear_cache()
        return Plan(step, plan.frozen)

    def call_on_copies(self, call: Call) -> Any:
        """Calls the user's own step, even if the plan has a rewritten one."""
        layout, arrays, _ = call.flat
        return self._call(
            FlatCall(layout, donation.with_copies(arrays, range(len(arrays)), None), None), None
        )


class StepRaised(Exception):
    """The step itself has raised `error`, which is the one to show."""

    def __init__(self, call: Call, error: Exception) -> None:
        super().__init__(error)
        self.call, self.error = call, error


def _is_none(x: object) -> bool:
    return x is None


def _measure_anywhere(outputs: Sequence[Any]) -> np.ndarray:
    """Measures results that need not be on the same devices, nor on any."""
    sums, groups = np.zeros(len(outputs)), collections.defaultdict(list)
    for i, x in enumerate(outputs):
        if isinstance(x, jax.Array):
            sharding = x.sharding
            groups[getattr(sharding, "mesh", sharding)].append(i)
        else:
            with np.errstate(all="ignore"):
                sums[i] = np.sum(np.abs(np.asarray(x).astype(np.complex128)) ** 2)
                sums[i] = np.nan if np.isnan(x).any() else sums[i]
    for group in groups.values():
        sums[group] = measure((), [outputs[i] for i in group])[0]
    return sums


def untraced_note(obstacle: Untraceable) -> str:
    return (
        "The step cannot be traced, so only what it returns is checked and no origin can be named. "
        f"{obstacle.advice}. The obstacle is {obstacle}"
    )
