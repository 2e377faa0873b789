"""Adds to a report why the step failed: which examples are at fault, and what had grown."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from stablenum._guard import batches, donation
from stablenum._guard.batches import Batch
from stablenum._guard.examples import RowSearch, Verdict
from stablenum._guard.plan import Plan
from stablenum._guard.recorder import Recorder
from stablenum._guard.runner import Call
from stablenum._report import hints
from stablenum._report.report import Origin, Report
from stablenum._step.roles import Role
from stablenum._step.step import summary

Fails = Callable[[list[Any]], bool]


def keep_batch(call: Call, plan: Plan) -> None:
    """Copies the data of a call that has passed. Only calls 1, 2, 4, 8 and so on of a plan pay for that."""
    plan.passed += 1
    if plan.passed.bit_count() > 1 or plan.step.has_side_effects:
        return
    try:
        roles, arrays = plan.roles, call.flat.arrays
        is_gone = any(donation.is_gone(arrays[i]) for i in roles.positions(Role.DATA))
        if roles.batched and not is_gone and not batches.is_too_large(roles, arrays):
            with jax.transfer_guard("allow"):
                plan.healthy = Batch.copy(call.number, roles, arrays)
    except Exception:  # A healthy run must go on. A failure meets the same error, and its report gives it.
        plan.healthy = None


def add_reasons(
    report: Report, call: Call, recorder: Recorder | None, fails: Fails | None, budget: float | None
) -> None:
    """`fails` runs the step on other flat arrays. It is None if the fault is too unsure for that."""
    origin = report.origin
    is_of_size = bool(origin and ("overflow" in origin.cause or "underflow" in origin.cause))
    history = recorder.history(counts_drift=is_of_size) if recorder else None
    try:
        verdict = _verdict(call, origin, is_of_size and bool(history and history.grew), fails, budget)
    except Exception as error:
        verdict = Verdict("unknown", f"not known, as the search for them failed: {summary(error)}")
    if verdict:
        report.examples, report.examples_note = verdict.rows, verdict.words
    is_data = bool(verdict and verdict.blames == "data")
    report.history = history = recorder.history() if recorder and is_data and is_of_size else history
    if history and history.grew and origin and call.plan and not is_data and origin.phase != "input":
        report.origins = (_as_symptom(origin, call.plan), *report.origins[1:])


def _verdict(
    call: Call, origin: Origin | None, follows_growth: bool, fails: Fails | None, budget: float | None
) -> Verdict | None:
    """Returns None for a call that has no batch, or whose report already says why it cannot run again."""
    plan, arrays = call.plan, call.flat.arrays
    if plan is None or fails is None or not call.has_inputs or not plan.roles.batched:
        return None
    if plan.step.has_side_effects:
        return Verdict("unknown", "not looked for, as that would repeat the step's side effects or callbacks")
    if batches.is_too_large(plan.roles, arrays):
        return Verdict("unknown", f"not looked for, as the data is over {batches.MOST_BYTES >> 20} MiB")
    return RowSearch(plan.step, plan.roles, arrays, plan.healthy, fails, budget).verdict(
        origin, follows_growth
    )


def _as_symptom(origin: Origin, plan: Plan) -> Origin:
    replay = plan.explainer.replay
    if origin.phase == "backward" and replay.tests_gradients:  # It may be the loss scale that grew.
        return origin
    learns = replay.has_optimizer or Role.PARAMETER in plan.roles.of
    return dataclasses.replace(
        origin, hint=hints.after_growth(origin.hint, "overflow" in origin.cause, learns)
    )
