"""From a dispatched call to its error: what is saved, run again and searched, and in which order."""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax

from stablenum import _finite
from stablenum._finite import Severity
from stablenum._guard import donation, foreign_errors, strict, why
from stablenum._guard.evidence import Dumps
from stablenum._guard.recorder import Recorder
from stablenum._guard.runner import Call, Runner, StepRaised, untraced_note
from stablenum._guard.settings import Settings
from stablenum._replay import host_kernels
from stablenum._replay.clock import Clock
from stablenum._replay.replay import RAISED, ReplayInputs
from stablenum._replay.search import Failure, undisturbed
from stablenum._report.report import NonFiniteError, Report
from stablenum._step.step import summary
from stablenum._step.traced import Check

T = TypeVar("T")
Bad = Mapping[Check, Severity]
_MOST_LOCATED = 3


class Judge:
    """Judges the calls of one runner."""

    def __init__(self, runner: Runner, settings: Settings) -> None:
        self._runner, self._settings, self.dumps = runner, settings, Dumps(runner.step, settings)
        self.recorder = Recorder() if settings.history else None

    def dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        return self._letting_errors_through(self._runner.dispatch, args, kwargs)

    def error_of(self, call: Call) -> Exception | None:
        """Waits for a call, and returns its error."""
        is_plain = call.seen is None and self._runner.is_finite(call)
        if not is_plain:
            with undisturbed():
                bad = self._letting_errors_through(self._runner.failed_checks, call)
                assertion = foreign_errors.failed_assertion(call.assertions)
                if (bad or assertion) and (error := self._investigate(call, bad, assertion)):
                    return error
                if steering := strict.steering_of(call):
                    return self._investigate_steering(call, steering)
        if self.recorder:
            self.recorder.record(call, may_overflow=not is_plain)
        if call.plan:
            why.keep_batch(call, call.plan)
        return None

    def diagnose(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Report:
        call = self.dispatch(args, kwargs)
        call.undo()
        with undisturbed():
            failure = _with_patterns(call, self._letting_errors_through(self._runner.failed_checks, call))
            call.result = None
            report = self._search(call, failure, "the faults of a call", finds_masked=True)
            if report.outputs:
                certain = bool(call.plan and call.plan.is_certain(failure.bad, call.flat.arrays))
                self._add_reasons(report, call, functools.partial(self._fails_alike, report, certain), 0)
            return report

    def _letting_errors_through(self, action: Callable[..., T], *args: Any) -> T:
        """An error that the step raises itself stays as it is, but for a note on the fault behind it."""
        try:
            return action(*args)
        except StepRaised as raised:
            call, error = raised.call, raised.error
        if call.plan and call.has_inputs and foreign_errors.may_be_from_callback(call.plan.step, error):
            if call.plan.is_rewritten:
                rerun = functools.partial(self._runner.call_on_copies, call)
                error = (
                    foreign_errors.as_equinox_raises_it(self._runner.step.fn, call.plan.step, rerun) or error
                )
            with undisturbed():
                foreign_errors.annotate(
                    error, self._search(call, Failure({}, {}, True), "the cause of an error")
                )
        raise error

    # A call that has failed, unless its infinities are meant.

    def _investigate(self, call: Call, bad: Bad, assertion: Exception | None) -> Exception | None:
        start = time.monotonic()
        arrays, paths = (
            call.flat.arrays if call.has_inputs else None,
            (RAISED.path,) if assertion else _paths(bad),
        )
        certain = bool(assertion or call.plan is None or call.plan.is_certain(bad, arrays))
        if certain:
            call.undo()
        # Otherwise the infinity is likely meant, and a healthy run should not write its whole state.
        if certain or any(check in call.followed for check in bad):
            self.dumps.begin(call, paths, self.recorder)
        try:
            if assertion:
                report = self._search(
                    call, Failure({}, {}, True), f"the cause of the error at step {call.number}"
                )
            else:
                report = self._explain(call, bad, certain)
        except Exception as error:
            report = Report(outputs=paths, notes=(f"The search for the origin failed: {summary(error)}",))
        if report.ok and not certain:
            self.dumps.discard(call)
            return None
        call.undo()
        self.dumps.begin(call, report.outputs, self.recorder)
        recurs = _has_failed_assertion if assertion else functools.partial(self._fails_alike, report, certain)
        self._add_reasons(report, call, recurs if call.recurs else None, start)
        return self._error(call, report, assertion)

    def _investigate_steering(self, call: Call, steering: strict.Steering) -> Exception:
        start, subject = time.monotonic(), f"the NaN that steered step {call.number}"
        call.undo()
        self.dumps.begin(call, steering.paths, self.recorder)
        report = strict.report_on(steering, lambda: self._search(call, Failure({}, {}), subject, True))
        self._add_reasons(report, call, _is_steered if steering.certain else None, start)
        return self._error(call, report, None)

    def _add_reasons(
        self, report: Report, call: Call, fails: Callable[[Call], bool] | None, start: float
    ) -> None:
        """`fails` tells whether another call has failed as this one has."""

        def fails_on(arrays: list[Any]) -> bool:
            other = dataclasses.replace(call, flat=call.flat._replace(arrays=arrays))
            return bool(fails and fails(self._runner.run_again(other)))

        budget = self._settings.budget
        left = None if budget is None else start + budget - time.monotonic()
        why.add_reasons(report, call, self.recorder, fails and fails_on, left)

    def _fails_alike(self, report: Report, was_certain: bool, call: Call) -> bool:
        """An infinity that may be meant counts only if the first call had nothing surer either."""
        assert call.plan is not None
        bad = {c: worst for c, worst in self._runner.failed_checks(call).items() if c.path in report.outputs}
        return bool(bad) and (not was_certain or call.plan.is_certain(bad, call.flat.arrays))

    def _error(self, call: Call, report: Report, assertion: Exception | None) -> Exception:
        """A failed assertion keeps its type and its text, and gains what a `NonFiniteError` has."""
        report.step = call.number
        inputs = self._runner.step.inputs(call.flat) if call.has_inputs else None
        error: Any = assertion or NonFiniteError(report, inputs)
        if assertion:
            error.report, error.step, error.inputs = report, call.number, inputs
            foreign_errors.annotate(error, report)
        self.dumps.complete(call, error)
        return error

    def _explain(self, call: Call, bad: Bad, certain: bool) -> Report:
        is_repeatable = certain and _is_safe_to_repeat(call)
        holders = _holders(call, bad) if is_repeatable else ""
        failure = _with_patterns(call, bad)
        if certain and self._settings.on_error is None and not self._settings.lag:
            call.result = None  # Nobody will get it, and what follows may need its memory.
        notes = []
        try:
            if is_repeatable and not self._runner.failed_checks(self._runner.run_again(call)):
                call.recurs = False
                return Report(outputs=_paths(bad), notes=(_not_recurring(holders),))
        except Exception as error:
            notes.append(f"The step could not be run again, to see if the fault recurs: {summary(error)}")
        report = self._search(
            call, failure, f"the origin of the failure at step {call.number}", call.dump is not None
        )
        report.notes += tuple(notes)
        return report

    def _search(self, call: Call, failure: Failure, subject: str, finds_masked: bool = False) -> Report:
        """The report is `ok` if every infinity turns out to be meant."""
        paths = (RAISED.path,) if failure.raised else _paths(failure.bad)
        if call.plan is None:
            assert call.obstacle is not None
            return Report(outputs=paths, notes=(untraced_note(call.obstacle),))
        if call.has_inputs:
            plan = self._runner.plan_in_use(call)
            inputs = ReplayInputs(call.flat.arrays, call.seen.tapes if call.seen else None)
            # A search that one process started later, on its own, would wait for the others for ever.
            finds_masked = finds_masked or jax.process_count() > 1
            timer = Clock(subject, self._settings.budget)
            report, intended = plan.explainer.explain(inputs, failure, finds_masked, timer)
            plan.intend(intended)
            return report
        if self._settings.keep_inputs:
            note = (
                "Another function has donated this call's inputs, so no origin "
                "can be named. Run it with lag=0."
            )
        else:
            note = (
                "The step has donated its inputs, so no origin can be named. Run "
                "it again from a checkpoint with "
                "keep_inputs=True, or give that call's inputs to sn.diagnose."
            )
        if not (failure.raised or call.plan.is_certain(failure.bad, None)):
            note += " Nor can it be told whether the infinity is meant. If it is, pass allow_inf."
        return Report(outputs=paths, notes=(note,))


def _has_failed_assertion(call: Call) -> bool:
    return call.assertions is not None and call.assertions.get() is not None


def _is_steered(call: Call) -> bool:
    return strict.steering_of(call) is not None


def _paths(bad: Bad) -> tuple[str, ...]:
    return tuple(check.path for check in bad)


def _bad_outputs(call: Call, bad: Bad) -> dict[Check, jax.Array]:
    pairs = zip(call.checks, call.outputs, strict=False)
    return {check: x for check, x in pairs if check in bad and not donation.is_gone(x)}


def _with_patterns(call: Call, bad: Bad) -> Failure:
    """Notes which elements are bad, and lets go of the call's outputs."""
    patterns = {}
    if call.plan and call.has_inputs:
        pattern = call.plan.explainer.kernels.get(host_kernels.pattern, None, None, agreed=True)
        patterns = {check: int(pattern(x)) for check, x in _bad_outputs(call, bad).items()}
    call.outputs = ()
    return Failure(bad, patterns)


def _is_safe_to_repeat(call: Call) -> bool:
    return call.plan is not None and call.has_inputs and not call.plan.step.has_side_effects


def _holders(call: Call, bad: Bad) -> str:
    """Names the shards and the devices of this process that hold the first few bad outputs."""
    found = []
    for check, x in list(_bad_outputs(call, bad).items())[:_MOST_LOCATED]:
        shards = x.addressable_shards
        severities = _finite.read_severities([shard.data for shard in shards])
        places = [
            f"{_spelt(shard.index, x.shape)}{shard.device}"
            for shard, severity in zip(shards, severities, strict=True)
            if severity > check.limit
        ]
        found += [f"{check.path} was bad {', '.join(places)}"] if places else []
    return "; ".join(found)


def _spelt(index: tuple[slice, ...], shape: tuple[int, ...]) -> str:
    ends = [part.indices(size)[:2] for part, size in zip(index, shape, strict=True)]
    whole = all(end == (0, size) for end, size in zip(ends, shape, strict=True))
    return "on " if whole else f"in [{','.join(f'{start}:{stop}' for start, stop in ends)}] on "


def _not_recurring(holders: str) -> str:
    return (
        "The fault did not recur when the step ran again on the same inputs, "
        "which points to nondeterminism or "
        f"to the hardware. {holders or 'No shard of this process held it'}."
    )
