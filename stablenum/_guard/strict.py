"""Judges a call of a strict step in which a NaN has met a decision.

Most such NaNs are dropped later, so it takes a second program to tell whether one steered the step.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from stablenum._guard.runner import Call
from stablenum._replay.replay import ReplayInputs
from stablenum._replay.search import decision_in_words
from stablenum._report.report import Report
from stablenum._step.step import summary


class Steering(NamedTuple):
    """What is known before the search for the origin. It is not `certain` if it could not be told at all."""

    paths: tuple[str, ...]
    note: str
    certain: bool = True


def steering_of(call: Call) -> Steering | None:
    """Returns None if no NaN has steered the call."""
    plan, seen = call.plan, call.seen
    if plan is None or seen is None or seen.met_nan is None or not seen.met_nan:
        return None
    if plan.step.changes_a_ref:
        return _unknown("it changes a `jax.Ref` in place. Pass arrays instead")
    if not call.has_inputs:
        return _unknown("its inputs are gone. Run it with keep_inputs=True and lag=0")
    try:
        replay = plan.explainer.replay
        inputs = ReplayInputs(plan.step.placement.put(call.flat.arrays), seen.tapes)
        first = next(plan.explainer.steering(inputs, replay.decisions), None)
    except Exception as error:
        return _unknown(f"the replay failed: {summary(error)}")
    return first and Steering(tuple(first[1]), f"A NaN decided {decision_in_words(replay, *first)}.")


def _unknown(obstacle: str) -> Steering:
    note = f"A NaN met a comparison or the like. Whether that steered the step is not known, as {obstacle}."
    return Steering(("a compared value",), note, certain=False)


def report_on(steering: Steering, search: Callable[[], Report]) -> Report:
    found = search() if steering.certain else Report()
    if not found.steered:
        return Report(outputs=steering.paths, notes=(steering.note, *found.notes))
    return Report(origins=found.steered, steered=found.steered, masked=found.masked, notes=found.notes)
