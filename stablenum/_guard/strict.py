"""Tells whether a NaN or an infinity that met a decision has steered the step.

Most such values are dropped later, so it takes a second program to tell whether one decided a result.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from stablenum._guard import monitor
from stablenum._guard.calls import Dispatched
from stablenum._jaxpr.nodes import Node
from stablenum._replay.search import decision_in_words
from stablenum._report.report import Report
from stablenum._text import summary


class Steering(NamedTuple):
    """What is known before the search for the origin.

    Attributes:
      is_known: False if it could not be told whether the step was steered at all.
      may_be_intended: whether an infinity may have done it, which is no fault if the user wrote it.
    """

    paths: tuple[str, ...]
    note: str
    is_known: bool = True
    may_be_intended: bool = False


def steering_of(call: Dispatched, decisions: Mapping[Node, int]) -> Steering | None:
    """Returns None if none of `decisions` has steered the call."""
    if call.plan is None or not decisions:
        return None
    met_infinity = any(met & ~monitor.MET_NAN for met in decisions.values())
    what = "A NaN or an infinity" if met_infinity else "A NaN"
    if not call.has_inputs:
        return _unknown(what, "its inputs are gone. Run it with keep_inputs=True and lag=0")
    try:
        explainer, inputs = call.plan.explainer, call.replay_inputs
        inputs = inputs._replace(arrays=call.plan.step.placement.put(inputs.arrays))
        first = next(explainer.steering(inputs, explainer.replay.decisions), None)
    except Exception as error:
        return _unknown(what, f"the replay failed: {summary(error)}")
    if first is None:
        return None
    note = f"{what} decided {decision_in_words(explainer.replay, *first)}."
    return Steering(tuple(first[1]), note, may_be_intended=met_infinity)


def _unknown(what: str, obstacle: str) -> Steering:
    note = (
        f"{what} met a comparison or the like. Whether that decided a result is not known, as {obstacle}. "
        "If such values are intended there, pass strict=False."
    )
    return Steering(("a compared value",), note, is_known=False)


def report_on(steering: Steering, found: Report) -> Report:
    """`found` is the report of the search. The result is `ok` if only an intended infinity steered."""
    if found.steered:
        return Report(origins=found.steered, steered=found.steered, masked=found.masked, notes=found.notes)
    if steering.may_be_intended and not found.notes:
        return Report()
    return Report(outputs=steering.paths, notes=(steering.note, *found.notes))
