"""Adds to a report why the step failed: which examples are at fault, and what had grown."""

from __future__ import annotations

from stablenum._guard import examples
from stablenum._guard.examples import Fails
from stablenum._guard.plan import Plan
from stablenum._guard.recorder import Recorder
from stablenum._guard.trials import Trials
from stablenum._replay.host.loop_log import LoopLog
from stablenum._report import hints
from stablenum._report.diagnosis import Action, Cause
from stablenum._report.history import History
from stablenum._report.origin import Origin, with_fixes
from stablenum._report.report import Report
from stablenum._step.roles import Role


def add_reasons(
    report: Report,
    plan: Plan | None,
    trials: Trials | None,
    fails: Fails | None,
    recorder: Recorder | None,
    loop: LoopLog | None,
) -> None:
    """`fails` tells whether a rerun has failed in the same way. It is None if the fault is too unsure."""

    def history_with(counts_drift: bool) -> History | None:
        """A fault in a loop gets the history of its iterations, unless it is the earlier calls that grew."""
        of_calls = recorder.history(counts_drift) if recorder else None
        if plan is None or loop is None or not loop.carry:
            return of_calls
        of_loop = loop.history(plan.outputs, counts_drift)
        return of_calls if of_calls and of_calls.grew and not of_loop.grew else of_loop

    origin = report.origin
    is_of_size = bool(origin and origin.kind in (Cause.OVERFLOW, Cause.UNDERFLOW))
    history = history_with(counts_drift=is_of_size)
    follows_growth = is_of_size and bool(history and history.grew)
    is_late = bool(loop and loop.done and loop.trains_on_the_same_data)
    blame = examples.find(trials, fails, origin, follows_growth) if trials and fails and not is_late else None
    if blame:
        report.examples, report.examples_note = blame.rows, blame.words
    is_data = bool(blame and blame.on == "data")
    report.history = history = history_with(counts_drift=False) if is_data and is_of_size else history
    bad = set(report.outputs)
    report.names = {path: name for path, name in plan.outputs.names.items() if path in bad} if plan else {}
    if origin and plan and any(loss.path in bad for loss in plan.losses):  # It repairs only derivatives.
        origin = with_fixes(origin, tuple(fix for fix in origin.fixes if fix.action is not Action.STABILIZE))
        report.origins = (origin, *report.origins[1:])
    if history and history.grew and origin and plan and not is_data and origin.phase != "input":
        report.origins = (_as_symptom(origin, plan), *report.origins[1:])


def _as_symptom(origin: Origin, plan: Plan) -> Origin:
    replay = plan.explainer.replay
    if origin.phase == "backward" and replay.tests_gradients:  # It may be the loss scale that grew.
        return origin
    learns = replay.has_optimizer or Role.PARAMETER in plan.roles.of or bool(plan.losses)
    return with_fixes(origin, hints.after_growth(origin.fixes, origin.kind is Cause.OVERFLOW, learns))
