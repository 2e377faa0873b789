"""Dispatches a call: the user's own step, and then the check of its results."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import jax

from stablenum._guard import donation
from stablenum._guard.calls import Dispatched, Measures, Returned, StepRaised
from stablenum._guard.measure import measure, measure_anywhere
from stablenum._guard.plan import Plan
from stablenum._guard.settings import Settings
from stablenum._replay.search import undisturbed
from stablenum._step.flatten import FlatCall, Inputs, Layout, is_traceable
from stablenum._step.snapshot import hidden_leaves
from stablenum._step.step import Step, Untraceable, inside_transformation
from stablenum._step.traced import list_checks
from stablenum._tree import is_inexact, named_leaves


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

    def dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Dispatched:
        if jax.config.jax_debug_nans or jax.config.jax_debug_infs:  # They would stop the step before we do.
            with jax.debug_nans(False), jax.debug_infs(False):
                return self.dispatch(args, kwargs)
        inputs = self.step.bind(args, kwargs)
        flat = self.step.flatten(inputs)
        plan = self.plan_for(flat)
        if isinstance(plan, Untraceable):
            return self._run_untraced(flat, inputs, plan)
        flat = plan.step.with_ref_values(flat)
        if not self._settings.can_always_replay:
            with undisturbed():
                plan.infinities.expect(flat.arrays)
        call = self.run(flat, plan, inputs)
        if isinstance(call.measures.magnitudes, jax.core.Tracer):
            raise inside_transformation()
        return call

    def plan_for(self, flat: FlatCall) -> Plan | Untraceable:
        if not flat.layout.is_hashable():
            return Untraceable("an argument is no array, and cannot be hashed")
        if self._obstacles and flat.layout in self._obstacles:
            return self._obstacles[flat.layout]
        if self.pinned and (plan := self.pinned.get(flat.layout)) and plan.step.takes(flat.arrays):
            return plan
        try:
            plan = self._find_plan(flat.layout, *flat.arrays)
        except Untraceable as obstacle:  # A new error, since the traceback of this one holds the arrays.
            return Untraceable(str(obstacle), obstacle.advice)
        if plan.frozen.changed():
            return Untraceable("`self` or an argument is an object that has changed since the last call")
        return plan

    def run(self, flat: FlatCall, plan: Plan, inputs: Inputs | None = None) -> Dispatched:
        """Runs a traced step. `inputs` are the caller's own arguments, if `flat` was made of them."""
        try:
            return self._run(flat, plan, inputs)
        except Exception as error:
            call = Dispatched(flat, plan, Returned(None, ()), (), Measures(None))
            call.undo()
            raise StepRaised(call, error) from None

    def _run(self, flat: FlatCall, plan: Plan, inputs: Inputs | None) -> Dispatched:
        step, arrays, followed = plan.step, flat.arrays, plan.infinities.followed
        donated = step.placement.donated if self._settings.keep_inputs else ()
        given = donation.with_copies(arrays, donated, step.placement.inputs) if donated else arrays
        monitored = assertions = None
        if followed or step.needs_monitor:
            outs, (monitored, assertions) = plan.monitored(followed)(*given)
            result = step.deliver(outs, flat)
        elif self.step.is_compiled:
            result = self._call(flat, inputs) if given is arrays else self._call(flat._replace(arrays=given))
            outs = step.results.collect(result, flat.objects)
        else:
            outs, results = self.step.as_jit(flat.layout, given, False)
            result = results.deliver(outs, flat.objects)
        if outs is None:  # The user has cleared the step's cache, and it has been traced anew.
            self.clear_cache()
            return self._check_result(
                flat, result, Untraceable("its trace has just changed", "Call it again")
            )
        outputs = [outs[check.position] for check in step.outputs]
        examined = plan.infinities.examined if self._settings.lag else ()
        measures = measure(outputs, examined, is_quick=not plan.has_tiny_outputs)
        returned = Returned(result, outputs)
        return Dispatched(flat, plan, returned, step.outputs, measures, monitored, followed, assertions)

    def _call(self, flat: FlatCall, inputs: Inputs | None = None) -> Any:
        """Calls the user's own step on `inputs`, or else on the arrays of `flat`."""
        if inputs is None:
            arguments = flat.arguments()
            if flat.objects:
                flat.objects.write(arguments.state)
            inputs = arguments.inputs(flat.objects)
        return self._executable(*inputs[0], **inputs[1])

    def _run_untraced(self, flat: FlatCall, inputs: Inputs, obstacle: Untraceable) -> Dispatched:
        """Checks what a step returns that has no trace. A broken step raises its own error here."""
        if isinstance(fn := self.step.fn, jax.stages.Compiled) and self._settings.keep_inputs:
            donated = [i for i, x in enumerate(jax.tree.leaves(fn.args_info)) if x.donated]
            places = jax.tree.leaves(fn.input_formats, is_leaf=lambda x: x is None)
            result = self._call(
                FlatCall(flat.layout, donation.with_copies(flat.arrays, donated, places), None)
            )
        else:
            result = self._executable(*inputs[0], **inputs[1])
        if flat.layout.is_hashable():
            self._obstacles[flat.layout] = obstacle
        if not self._warned:
            self._warned = True
            warnings.warn(obstacle.note, stacklevel=5)
        return self._check_result(flat, result, obstacle)

    def _check_result(self, flat: FlatCall, result: Any, obstacle: Untraceable) -> Dispatched:
        leaves = [pair for path, x in named_leaves(result, "out") for pair in hidden_leaves(x, path)]
        if any(isinstance(x, jax.core.Tracer) for _, x in leaves):
            raise inside_transformation()
        floats = [isinstance(x, (float, complex)) or (is_traceable(x) and is_inexact(x)) for _, x in leaves]
        checks = list_checks(self.step.policy, [path for path, _ in leaves], floats)
        outputs = [leaves[check.position][1] for check in checks]
        outputs = [x[...] if isinstance(x, jax.Ref) else x for x in outputs]
        measures = measure_anywhere(outputs)
        return Dispatched(flat, None, Returned(result, outputs), checks, measures, obstacle=obstacle)

    def plan_in_use(self, call: Dispatched) -> Plan:
        """Returns the plan of the trace that ran, which is a newer one if its cache has been cleared."""
        plan = call.plan
        assert plan is not None
        if self.pinned or plan.is_rewritten:  # These executables are made from the plan.
            return plan
        if (step := self.step.trace_in_use(call.flat, plan.step)) is plan.step:
            return plan
        self._find_plan.clear_cache()
        return Plan(step, plan.frozen)

    def call_on_copies(self, call: Dispatched) -> Any:
        """Calls the user's own step, even if the plan has a rewritten one."""
        copies = donation.with_copies(call.flat.arrays, range(len(call.flat.arrays)), None)
        args, kwargs = self.step.bind(*self.step.inputs(call.flat._replace(arrays=copies)))
        return self._executable(*args, **kwargs)
