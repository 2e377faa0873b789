"""From a suspect call to its error: what is saved, searched and run again, and in which order."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from stablenum._guard import bad_outputs, donation, examples, foreign_errors, patching, spikes, strict, why
from stablenum._guard.calls import Dispatched, Outcome, StepRaised
from stablenum._guard.evidence import Dumps, Saved
from stablenum._guard.plan import Plan
from stablenum._guard.recorder import Recorder
from stablenum._guard.runner import Runner
from stablenum._guard.settings import Settings
from stablenum._guard.trials import Trials
from stablenum._jaxpr.nodes import Node
from stablenum._mesh import shared_mesh
from stablenum._replay.clock import Clock
from stablenum._replay.host.loop_log import LoopLog
from stablenum._replay.replay import RAISED
from stablenum._replay.search import Failure, undisturbed
from stablenum._report.report import NonFiniteError, Report, SpikeWarning
from stablenum._text import summary


class Tools(NamedTuple):
    """What all the calls of one guard share."""

    runner: Runner
    settings: Settings
    dumps: Dumps
    spike_dumps: Dumps  # Apart, so that spikes cannot use up the dump of the failure that follows them.
    recorder: Recorder | None
    losses: spikes.Losses

    @classmethod
    def of(cls, runner: Runner, settings: Settings) -> Tools:
        dumps, spike_dumps = (Dumps(runner.step, settings) for _ in range(2))
        recorder = Recorder() if settings.history else None
        return cls(runner, settings, dumps, spike_dumps, recorder, spikes.Losses())


class Investigation:
    """The work on one call. After Ctrl-C it is started again, and keeps its dump and what it has read."""

    def __init__(self, tools: Tools, call: Dispatched, outcome: Outcome, number: int | None = None) -> None:
        self._runner, self._settings, self._dumps, self._spike_dumps, self._recorder, _ = tools
        # A loader may refill its buffer as soon as the call has returned.
        self._call = call.with_arrays(donation.with_numpy_copies(call.flat.arrays))
        self.outcome, self._number = outcome, number
        self._saved: Saved | None = None
        self._recurs = True
        self._loop: LoopLog | None = None
        self._fault: tuple[Plan, Node | None] | None = None
        self._start_clock()

    def _start_clock(self) -> None:
        subject = "the origin" + ("" if self._number is None else f" of the failure at step {self._number}")
        self._clock = Clock(subject, self._settings.budget, self._call.mesh)

    def error(self) -> Exception | None:
        """Returns None if the call turns out to have only intended infinities, or harmless NaNs."""
        self._start_clock()
        with undisturbed():
            if (triage := self._settings.triage) and not triage.wants_search(self._call, self.outcome):
                return None
            if self.outcome.assertion:
                return self._error_of_assertion(self.outcome.assertion)
            return (self._error_of_outputs() if self.outcome.bad else None) or self._error_of_decisions()

    def diagnosis(self) -> Report:
        """Returns the report of `diagnose`, which also lists the faults of a healthy call."""
        with undisturbed():
            failure, self._call.returned.result = self._failure, None
            report = self._search(failure, finds_masked=True)
            if report.outputs:
                self._add_reasons(report, functools.partial(self._fails_alike, report))
            return report

    def warning(self, leap: spikes.Leap, column: int) -> SpikeWarning:
        """Explains a call that has passed with a loss that leapt. It changes nothing of the run."""
        assert self._recorder is not None
        with undisturbed():
            known = Report(outputs=(self._call.checks[column].path,), step=self._number)
            saved = self._spike_dumps.begin(self._call, known)
            warning = SpikeWarning(spikes.report_on(leap, column, self._call, self._trials, self._recorder))
            warning.step = warning.report.step = self._number
            self._spike_dumps.complete(saved, warning)
        return warning

    # The three ways to fail.

    def _error_of_assertion(self, error: Any) -> Exception:
        """A failed assertion keeps its type and its text, and gains what a `NonFiniteError` has."""
        self._take_back((RAISED.path,))
        report = self._search(Failure(raised=True))
        self._add_reasons(report, lambda _, outcome: outcome.assertion is not None)
        report.step = self._number
        error.report, error.step, error.inputs = report, self._number, self._inputs()
        foreign_errors.annotate(error, report)
        self._dumps.complete(self._saved, error)
        return error

    def _error_of_outputs(self) -> Exception | None:
        call, paths = self._call, tuple(check.path for check in self.outcome.bad)
        if self._is_certain:
            self._take_back(paths)
        elif any(check in call.followed for check in self.outcome.bad) and not self._settings.triage:
            self._save(paths)  # Other infinities are likely intended, and a healthy run should write nothing.
        try:
            failure = self._failure
            if self._is_certain and self._settings.on_error is None and not self._settings.lag:
                call.returned.result = None  # Nobody will get it.
            can_repeat = self._is_certain and self._trials and not self._trials.plan.step.has_side_effects
            failure = failure._replace(recurs=self._fails_again if can_repeat else None)
            report = self._search(failure, finds_masked=self._saved is not None)
        except Exception as error:
            report = Report(outputs=paths, notes=(f"The search for the origin failed: {summary(error)}",))
        if report.ok and not self._is_certain:
            self._dumps.discard(self._saved, self._number or 0)
            self._saved = None
            return None
        self._take_back(report.outputs)
        return self._error_with_reasons(report, functools.partial(self._fails_alike, report))

    def _error_of_decisions(self) -> Exception | None:
        if (steering := strict.steering_of(self._call, self.outcome.decisions)) is None:
            return None
        if not steering.may_be_intended:
            self._take_back(steering.paths)
        found = self._search(Failure(), finds_masked=True) if steering.is_known else Report()
        if (report := strict.report_on(steering, found)).ok:
            assert self._call.plan is not None
            self._call.plan.infinities.intend_at_decisions(self.outcome.decisions)
            return None
        self._take_back(steering.paths)
        self._recurs = steering.is_known
        return self._error_with_reasons(report, lambda call, o: bool(strict.steering_of(call, o.decisions)))

    # The steps that they share.

    @functools.cached_property
    def _is_certain(self) -> bool:
        return _is_certain(self._call, self.outcome)

    @functools.cached_property
    def _failure(self) -> Failure:
        failure = bad_outputs.read(self._call, self.outcome.bad)
        if self.outcome.bad:
            self._call.returned.outputs = ()
        return failure

    @property
    def _trials(self) -> Trials | None:
        call = self._call
        return (
            Trials(self._runner, call.flat, call.plan, self._clock) if call.plan and call.has_inputs else None
        )

    def _inputs(self) -> Any:
        return self._runner.step.inputs(self._call.flat) if self._call.has_inputs else None

    def _take_back(self, paths: tuple[str, ...]) -> None:
        """The call has surely failed, so its changes are undone and its inputs saved."""
        if self._settings.triage is None:
            self._call.undo()
            self._save(paths)

    def _save(self, paths: tuple[str, ...]) -> None:
        if self._saved is None and self._settings.dump is not None:
            history = self._recorder.history() if self._recorder else None
            self._saved = self._dumps.begin(
                self._call, Report(outputs=paths, step=self._number, history=history)
            )

    def _fails_again(self) -> bool:
        assert self._trials is not None
        self._recurs = bool(self._trials.run(self._call.flat.arrays)[1].bad)
        return self._recurs

    def _fails_alike(self, report: Report, call: Dispatched, outcome: Outcome) -> bool:
        """An infinity that may be intended counts only if the first call had nothing surer either."""
        bad = {check: worst for check, worst in outcome.bad.items() if check.path in report.outputs}
        return bool(bad) and (not self._is_certain or _is_certain(call, outcome._replace(bad=bad)))

    def _search(self, failure: Failure, finds_masked: bool = False) -> Report:
        """The report is `ok` if every infinity turns out to be intended."""
        call = self._call
        if call.obstacle:
            return failure.report_without_origin([call.obstacle.note])
        if not call.has_inputs:
            return failure.report_without_origin([self._why_inputs_are_gone(failure)])
        plan = self._runner.plan_in_use(call)
        # A search that one process started later, on its own, would wait for the others for ever.
        finds_masked = finds_masked or self._clock.mesh is not None
        report, intended, self._loop, node = plan.explainer.explain(
            call.replay_inputs, failure, finds_masked, self._clock
        )
        plan.infinities.intend(intended)
        self._fault = plan, node
        return report

    def _why_inputs_are_gone(self, failure: Failure) -> str:
        if self._settings.keep_inputs:
            note = "Another function has donated this call's inputs, so no line can be named. Pass lag=0."
        else:
            note = (
                "The step has donated its inputs, so no line can be named. Run it again from a checkpoint "
                "with keep_inputs=True, or give that call's inputs to sn.diagnose."
            )
        if failure.raised or self._is_certain:
            return note
        return f"{note} If this infinity is intended, as in a mask, pass allow_inf."

    def _add_reasons(self, report: Report, fails: examples.Fails) -> None:
        plan, if_sure = self._call.plan, fails if self._recurs else None
        why.add_reasons(report, plan, self._trials, if_sure, self._recorder, self._loop)
        if self._fault and report.origins and self._recurs:
            plan, node = self._fault
            report.trial = patching.trial_of(
                report, node, self._runner.step, plan, self._call.flat, self._clock
            )

    def _error_with_reasons(self, report: Report, fails: examples.Fails) -> NonFiniteError | None:
        call, trials = self._call, self._trials
        if triage := self._settings.triage:
            if not triage.is_news(call, self.outcome, report):
                return None
            self._save(report.outputs)
        # Each rerun needs room for its results. If the caller is still to get these, they are made again.
        makes_room = self._settings.on_error and not self._settings.lag and not call.flat.objects
        if makes_room and self._recurs and trials and examples.runs_again(trials):
            call.returned.result, call.returned.outputs = None, ()
            self._add_reasons(report, fails)
            call.returned.result = trials.dispatch(call.flat.arrays).returned.result
        else:
            self._add_reasons(report, fails)
        report.step = self._number
        error = NonFiniteError(report, self._inputs())
        self._dumps.complete(self._saved, error)
        return error


def _is_certain(call: Dispatched, outcome: Outcome) -> bool:
    arrays = call.flat.arrays if call.has_inputs else None
    return call.plan is None or call.plan.infinities.is_certain_failure(outcome.bad, arrays)


def with_likely_cause(tools: Tools, raised: StepRaised) -> Exception:
    """Returns the error that the step raised by itself, as it is but for a note on the fault behind it."""
    call, error, runner = raised.call, raised.error, tools.runner
    if not (call.plan and call.has_inputs and foreign_errors.may_be_from_callback(call.plan.step, error)):
        return error
    if call.plan.is_rewritten:
        rerun = functools.partial(runner.call_on_copies, call)
        error = foreign_errors.as_equinox_raises_it(runner.step.fn, call.plan.step, rerun) or error
    clock = Clock("the cause of an error", tools.settings.budget, shared_mesh(call.flat.arrays))
    explainer = runner.plan_in_use(call).explainer
    foreign_errors.annotate(
        error, explainer.explain(call.replay_inputs, Failure(raised=True), True, clock)[0]
    )
    return error
