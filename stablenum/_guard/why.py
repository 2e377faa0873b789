"""Adds to a report why the step failed: which examples are at fault, and what had grown."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from stablenum._guard import batches
from stablenum._guard.calls import Dispatched, Outcome
from stablenum._guard.examples import RowSearch, Verdict
from stablenum._guard.plan import Plan
from stablenum._guard.recorder import Recorder
from stablenum._guard.trials import Trials
from stablenum._replay.loop_log import LoopLog
from stablenum._report import growth, hints
from stablenum._report.history import History
from stablenum._report.report import Origin, Report
from stablenum._step.roles import Role
from stablenum._text import summary

Fails = Callable[[Dispatched, Outcome], bool]


def add_reasons(
    report: Report,
    trials: Trials | None,
    fails: Fails | None,
    recorder: Recorder | None,
    loop: LoopLog | None,
) -> None:
    """`fails` tells whether a rerun has failed in the same way. It is None if the fault is too unsure."""
    origin = report.origin
    is_of_size = bool(origin and ("overflow" in origin.cause or "underflow" in origin.cause))
    history = _history(recorder, loop, counts_drift=is_of_size)
    follows_growth = is_of_size and bool(history and history.grew)
    try:
        verdict = _verdict(trials, fails, origin, follows_growth) if trials and fails else None
    except Exception as error:
        verdict = Verdict("unknown", f"not known, as the search for them failed: {summary(error)}")
    if verdict:
        report.examples, report.examples_note = verdict.rows, verdict.words
    is_data = bool(verdict and verdict.blames == "data")
    report.history = history = _history(recorder, loop, False) if is_data and is_of_size else history
    if history and history.grew and origin and trials and not is_data and origin.phase != "input":
        report.origins = (_as_symptom(origin, trials.plan), *report.origins[1:])


def _history(recorder: Recorder | None, loop: LoopLog | None, counts_drift: bool) -> History | None:
    """A fault in a loop gets the history of its iterations, unless it is the earlier calls that grew."""
    of_calls = recorder.history(counts_drift) if recorder else None
    if loop is None or not loop.carry:
        return of_calls
    of_loop = growth.history_of(*loop.history(), counts_drift, "iteration")
    return of_calls if of_calls and of_calls.grew and not of_loop.grew else of_loop


def runs_again(trials: Trials) -> bool:
    """Tells whether the search for the responsible rows will run the step."""
    return bool(trials.plan.roles.batched) and not trials.plan.step.has_side_effects


def _verdict(trials: Trials, fails: Fails, origin: Origin | None, follows_growth: bool) -> Verdict | None:
    """Returns None for a call that has no batch."""
    plan = trials.plan
    if not plan.roles.batched:
        return None
    if plan.step.has_side_effects:
        return Verdict("unknown", "not looked for, as that would repeat the step's side effects or callbacks")
    if batches.is_too_large(plan.roles, trials.flat.arrays):
        return Verdict("unknown", f"not looked for, as the data is over {batches.MOST_BYTES >> 20} MiB")
    return RowSearch(trials, fails).verdict(origin, follows_growth)


def _as_symptom(origin: Origin, plan: Plan) -> Origin:
    replay = plan.explainer.replay
    if origin.phase == "backward" and replay.tests_gradients:  # It may be the loss scale that grew.
        return origin
    learns = replay.has_optimizer or Role.PARAMETER in plan.roles.of
    return dataclasses.replace(
        origin, hint=hints.after_growth(origin.hint, "overflow" in origin.cause, learns)
    )
