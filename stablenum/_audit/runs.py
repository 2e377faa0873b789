"""Runs the user's own step on changed copies of the example."""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers
import time
from collections.abc import Collection
from typing import Any, NamedTuple

import jax

from stablenum._audit import skipped
from stablenum._audit.changes import Values
from stablenum._audit.options import AuditOptions
from stablenum._guard import bad_outputs, donation, foreign_errors, strict
from stablenum._guard.batches import like
from stablenum._guard.calls import StepRaised
from stablenum._guard.plan import Plan
from stablenum._guard.runner import Runner
from stablenum._guard.settings import Settings
from stablenum._guard.trials import Trials
from stablenum._jaxpr.nodes import Node, Value
from stablenum._replay import clock
from stablenum._replay.clock import Clock, OutOfTime
from stablenum._replay.replay import ReplayInputs
from stablenum._replay.search import Failure
from stablenum._report.report import Report
from stablenum._step.flatten import FlatCall, Inputs
from stablenum._step.step import Step, Untraceable
from stablenum._tree import is_array


class Failed(NamedTuple):
    """A run with an output that is not finite, or else with a result that a NaN decided."""

    inputs: ReplayInputs
    failure: Failure
    steering: strict.Steering | None = None

    @property
    def is_skipped(self) -> bool:
        """Whether nothing failed but values that the step itself tests and drops."""
        return {check.path for check in self.failure.bad} == {skipped.PATH}


def is_typed_key(x: Value) -> bool:
    return jax.dtypes.issubdtype(getattr(x, "dtype", float), jax.dtypes.prng_key)


def key_data(key: Value) -> Value:
    return jax.random.key_data(key) if is_typed_key(key) else key


def with_key_data(key: Value, data: Value) -> Value:
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(key)) if is_typed_key(key) else data


class Runs:
    """The runs of one audit. None donates an array of the user's or changes an NNX object or a Ref.

    Attributes:
      step: the trace of the user's step.
      example: its flat arguments.
      count: how many runs there have been.
      refused: how many of them the step ended with an error of its own.
      invalid: how many inputs `valid` rejected.
    """

    def __init__(self, given: Step, args: tuple[Any, ...], options: AuditOptions) -> None:
        self._step, kwargs = _with_keywords_as_inputs(given)
        self._options, self._deadline = options, math.inf
        flat = self._step.flatten(self._step.bind(args, kwargs))
        self._own_plan = _plan(self._step, flat)
        self.step = self._own_plan.step
        self._flat = self.step.with_ref_values(flat)
        self.example = self._flat.arrays
        self.watch(())
        self.count = self.refused = self.invalid = 0
        if not self._is_valid(self.example):
            raise ValueError(
                "`valid` rejects the example itself. It must return True for inputs that can occur."
            )

    def watch(self, tests: Collection[Node]) -> None:
        """Has a run fail from now on if an operand of one of `tests` is not finite."""
        plan, flat = self._own_plan, self._flat
        if tests:
            plan = Plan(skipped.with_watches(self.step, tests, self.example), plan.frozen)
            flat = flat._replace(objects=None)
        self._trials = Trials(Runner(self._step, Settings(self._step.policy)), flat, plan, Clock("faults"))

    @property
    def has_bound_arrays(self) -> bool:
        """Whether a partial holds arrays that are no inputs of the trace."""
        fn = self._step.fn
        bound = (fn.args, fn.keywords) if isinstance(fn, functools.partial) else ()
        return any(is_array(x) and x.ndim for x in jax.tree.leaves(bound))

    def start_budget(self) -> None:
        self._deadline = time.monotonic() + self._options.budget

    def seconds_left(self) -> float | None:
        """Returns None if there is no limit. Raises `OutOfTime` if there are none."""
        if (left := self._deadline - time.monotonic()) <= 0:
            raise OutOfTime
        return left if left < 1e9 else None

    def arrays(self, values: Values) -> list[Value]:
        """Returns the example with `values` in it, placed and typed so that nothing is compiled again."""
        keys = {i: self.example[i] for i in values if is_typed_key(self.example[i])}
        arrays = self._trials.arrays({i: x for i, x in values.items() if i not in keys})
        for i, key in keys.items():
            arrays[i] = with_key_data(key, like(key_data(key), values[i], None))
        return arrays

    def inputs(self, failed: Failed) -> Inputs:
        """Returns `(args, kwargs)`. The step may donate them, so they share no buffer that it donates."""
        arrays, placement = list(failed.inputs.arrays), self.step.placement
        own = (
            donation.with_copies(arrays, placement.donated, placement.inputs) if placement.donated else arrays
        )
        return self._step.inputs(self._flat._replace(arrays=own))

    def _is_valid(self, arrays: list[Value]) -> bool:
        valid = self._options.valid
        return valid is None or bool(valid(*self._step.inputs(self._flat._replace(arrays=arrays))[0]))

    def run_example(self) -> Failed | None:
        """An error that the step raises on the example is the user's to see."""
        try:
            return self._run(self.example)
        except StepRaised as raised:
            error = raised.error
        raise error

    def run(self, values: Values) -> Failed | None:
        """Returns None unless the step fails. Inputs that its own checks refuse are no finding."""
        self.seconds_left()
        if not self._is_valid(arrays := self.arrays(values)):
            self.invalid += 1
            return None
        try:
            return self._run(arrays)
        except StepRaised as raised:
            if not (raised.call.assertions or foreign_errors.may_be_from_callback(self.step, raised.error)):
                raise raised.error from None
            self.refused += 1
            return None

    def _run(self, arrays: list[Value]) -> Failed | None:
        self.count += 1
        clock.tick(from_host=True)
        call, outcome = self._trials.run(arrays)
        if outcome.bad:
            return Failed(call.replay_inputs, bad_outputs.read(call, outcome.bad))
        if outcome.assertion:
            raise StepRaised(call, outcome.assertion)
        steering = strict.steering_of(call, outcome.decisions)
        return steering and Failed(call.replay_inputs, Failure(), steering)

    def explain(self, failed: Failed) -> Report:
        """The report is `ok` if every infinity turns out to be intended."""
        left, plan = max(self._deadline - time.monotonic(), 0), self._trials.plan
        timer = Clock("the origin of a finding", left if left < 1e9 else None)
        found = plan.explainer.explain(failed.inputs, failed.failure, failed.steering is not None, timer)
        plan.infinities.intend(found.intended)
        return strict.report_on(failed.steering, found.report) if failed.steering else found.report


def _with_keywords_as_inputs(step: Step) -> tuple[Step, dict[str, Any]]:
    """Takes the arrays that a partial binds by keyword out of it, or a trace would make constants of them."""

    def is_input(tree: object) -> bool:
        leaves = jax.tree.leaves(tree)
        return any(map(is_array, leaves)) and all(
            is_array(x) or isinstance(x, numbers.Number) for x in leaves
        )

    fn, inputs = step.given, {}
    if isinstance(fn, functools.partial) and step.fn is fn:
        inputs = {name: x for name, x in fn.keywords.items() if is_input(x)}
        rest = {name: x for name, x in fn.keywords.items() if name not in inputs}
        fn = functools.partial(fn.func, *fn.args, **rest)
    # As under `guard`, a NaN that only decides an integer, such as a sampled token, is a failure too.
    return Step(fn, dataclasses.replace(step.policy, strict=None)), inputs


def _plan(step: Step, flat: FlatCall) -> Plan:
    if any(isinstance(x, jax.Array) and not x.is_fully_addressable for x in flat.arrays):
        raise ValueError("`audit` changes the example on one host. Run it in one process, on a smaller mesh.")
    try:
        if not flat.layout.is_hashable():
            raise Untraceable("an argument is no array, and cannot be hashed")
        plan = Plan(step.trace(flat.layout, flat.arrays), step.watch(flat.layout))
    except Untraceable as obstacle:
        raise TypeError(
            f"`audit` cannot trace the step. That is because {obstacle}. Check that the step runs on these "
            "arguments, and pass the function that `jax.jit` takes or returns."
        ) from obstacle.__cause__
    return plan
