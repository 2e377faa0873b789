"""Runs the user's own step on changed copies of the example."""

from __future__ import annotations

import time
from typing import Any, NamedTuple

import jax

from stablenum._audit.changes import Values
from stablenum._audit.options import Options
from stablenum._guard import bad_outputs, donation, foreign_errors, trials
from stablenum._guard.calls import StepRaised
from stablenum._guard.plan import Plan
from stablenum._guard.runner import Runner
from stablenum._guard.settings import Settings
from stablenum._replay import clock
from stablenum._replay.clock import Clock, OutOfTime
from stablenum._replay.replay import ReplayInputs
from stablenum._replay.search import Failure
from stablenum._report.report import Report
from stablenum._step.flatten import FlatCall, Inputs
from stablenum._step.step import Step, Untraceable


class Failed(NamedTuple):
    """A run with an output that is not finite."""

    arrays: list[Any]
    failure: Failure
    tapes: Any


class Trials:
    """The runs of one audit. None donates an array of the user's or changes an NNX object.

    Attributes:
      runs: how many there have been.
      refused: how many of them the step ended with an error of its own.
      invalid: how many inputs `valid` rejected.
    """

    def __init__(self, step: Step, args: tuple[Any, ...], options: Options) -> None:
        self._deadline = time.monotonic() + options.budget
        self._step, self._valid, self._flat = step, options.valid, step.flatten(step.bind(args, {}))
        self.plan = _plan(step, self._flat)
        self._flat = self.plan.step.with_ref_values(self._flat)
        self.example = self._flat.arrays
        self._reruns = trials.Trials(
            Runner(step, Settings(step.policy)), self._flat, self.plan, Clock("faults")
        )
        self.runs = self.refused = self.invalid = 0
        if not self._is_valid(self.example):
            raise ValueError(
                "`valid` rejects the example itself. It must return True for inputs that can occur."
            )

    def seconds_left(self) -> float | None:
        """Returns None if there is no limit. Raises `OutOfTime` if there are none."""
        if (left := self._deadline - time.monotonic()) <= 0:
            raise OutOfTime
        return left if left < 1e9 else None

    def arrays(self, values: Values) -> list[Any]:
        """Returns the example with `values` in it, placed and typed so that nothing is compiled again."""
        return self._reruns.arrays(values)

    def inputs(self, arrays: list[Any]) -> Inputs:
        """Returns `(args, kwargs)`. The step may donate them, so they share no buffer that it donates."""
        donated = self.plan.step.placement.donated
        own = donation.with_copies(arrays, donated, self.plan.step.placement.inputs) if donated else arrays
        return self._step.inputs(self._flat._replace(arrays=own))

    def _is_valid(self, arrays: list[Any]) -> bool:
        return self._valid is None or bool(
            self._valid(*self._step.inputs(self._flat._replace(arrays=arrays))[0])
        )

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
            if not (
                raised.call.assertions or foreign_errors.may_be_from_callback(self.plan.step, raised.error)
            ):
                raise raised.error from None
            self.refused += 1
            return None

    def _run(self, arrays: list[Any]) -> Failed | None:
        self.runs += 1
        clock.tick(from_host=True)
        call, outcome = self._reruns.run(arrays)
        if not outcome.bad:
            if outcome.assertion:
                raise StepRaised(call, outcome.assertion)
            return None
        return Failed(arrays, bad_outputs.read(call, outcome.bad), call.replay_inputs.tapes)

    def explain(self, failed: Failed, has_budget: bool = True) -> Report:
        """The report is `ok` if every infinity turns out to be meant."""
        left = max(self._deadline - time.monotonic(), 0)
        timer = Clock("the origin of a finding", left if has_budget and left < 1e9 else None)
        report, intended, _ = self.plan.explainer.explain(
            ReplayInputs(failed.arrays, failed.tapes), failed.failure, False, timer
        )
        self.plan.infinities.intend(intended)
        return report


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
