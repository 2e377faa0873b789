"""Gives the search for a patch the failing call, and a way to run an edited step as a guard would."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from stablenum._guard import bad_outputs, donation, measure
from stablenum._guard.calls import Dispatched
from stablenum._guard.plan import Plan
from stablenum._guard.runner import Runner
from stablenum._guard.settings import Settings
from stablenum._jaxpr import source
from stablenum._jaxpr.nodes import Node, Value
from stablenum._patch import copying
from stablenum._patch.judge import Judge, Outputs
from stablenum._patch.search import Drafts, PatchSearch, Symptom
from stablenum._replay.clock import Clock, OutOfTime
from stablenum._replay.host.control import is_long_run
from stablenum._replay.search import as_at_the_call
from stablenum._report.diagnosis import Action
from stablenum._report.hints import STABILIZE_COULD_NOT_TELL
from stablenum._report.origin import Origin
from stablenum._report.report import Report
from stablenum._report.trial import Trial
from stablenum._step.flatten import FlatCall
from stablenum._step.snapshot import Snapshot
from stablenum._step.step import Step, Untraceable
from stablenum._text import summary
from stablenum._wide.operations import wide_dtype

# The float64 runs are on the host, and hold about ten copies of the inputs and results. This takes 5 GB.
_MOST_ELEMENTS = 1 << 26


def trial_of(
    report: Report, node: Node | None, step: Step, plan: Plan, flat: FlatCall, clock: Clock
) -> Trial | Callable[[], Trial]:
    """Returns why no edit will be tried, or else the search, which runs when the report is first read."""
    origin, traced = report.origins[0], plan.step
    if any(fix.action is Action.CHANGE_TRAINING for fix in origin.fixes):
        return Trial("No edit of this line is right, as it only shows the divergence.")
    elements = sum(var.aval.size for var in traced.body.invars)
    obstacles = {
        "the step has side effects": traced.has_side_effects or bool(traced.refs.positions),
        "the step runs on several processes": clock.mesh is not None,
        "sn.stabilize has already searched for this derivative": STABILIZE_COULD_NOT_TELL in origin.fixes,
        "the step is a long loop": is_long_run(traced.body),
        f"the step's inputs have over {_MOST_ELEMENTS:,} elements": elements > _MOST_ELEMENTS,
    }
    if why := next((why for why, holds in obstacles.items() if holds), None):
        return Trial(f"No edit was tried, as {why}.")
    if not set(report.outputs) & {check.path for check in traced.checks if check.kind != "watch"}:
        return Trial()  # Nothing that fails could be compared with a truth.
    symptom = _symptom(plan, origin, node, report.outputs)
    return _Patcher(step, plan, flat._replace(objects=None), symptom, clock.seconds_left())


def _symptom(plan: Plan, origin: Origin, node: Node | None, bad: tuple[str, ...]) -> Symptom:
    is_in_derivative = plan.step.differentiates and not any(loss.path in bad for loss in plan.losses)
    return Symptom(
        plan.explainer.replay.body, None if origin.phase == "input" else node, origin, is_in_derivative
    )


class _Patcher:
    """The `Subject` of a search. `seconds` is what the search for the origin has left of the budget."""

    def __init__(self, step: Step, plan: Plan, flat: FlatCall, symptom: Symptom, seconds: float) -> None:
        self._step, self._plan, self._flat, self._symptom = step, plan, flat, symptom
        self.arrays: Sequence[Value] = flat.arrays
        self._budget, self._settings = None if seconds == math.inf else seconds, as_at_the_call()

    def __call__(self) -> Trial:
        if any(map(donation.is_gone, self.arrays)):
            return Trial("No edit was tried, as the inputs have been donated since.")
        self._clock = Clock("a patch", self._budget)
        try:
            return self._clock.run(functools.partial(self._settings, PatchSearch(self).run, self._symptom))
        except OutOfTime:
            return Trial("The budget ended before a patch was found. Give the inputs to sn.diagnose.")
        except Exception as error:
            return Trial(f"The search for a patch failed: {summary(error)}")

    def judge(self) -> Judge:
        plan, node = self._plan, self._symptom.node
        if node not in plan.judges:
            plan.judges[node] = self._settings(
                Judge, plan.explainer.replay, plan.roles, node, bool(plan.losses)
            )
        return plan.judges[node]

    def _run(self, drafts: Drafts, flat: FlatCall) -> Dispatched | None:
        """Runs a copy of the step as a guard would, which donates nothing and checks the same outputs."""
        original = self._plan.step
        call = self._step.fn, self._step.bind(*self._step.inputs(flat))
        # Tracing runs the step's Python code again, which may count its calls or append to a list.
        snapshot = Snapshot(call, closures=True)
        try:
            fn, inputs = copying.with_edits(call, drafts, original.files)
            runner = Runner(Step(fn, original.policy), Settings(original.policy))
            plan = runner.plan_for(flat := runner.step.flatten(inputs))
        finally:
            snapshot.restore()
        if isinstance(plan, Untraceable) or plan.step.checks != original.checks or plan.step.has_side_effects:
            return None
        return runner.run(flat, plan) if not drafts or _runs_all_edits(plan, self._plan, drafts) else None

    def attempt(self, drafts: Drafts) -> Outputs | Symptom | None:
        if (call := self._run(drafts, self._flat)) is None or (plan := call.plan) is None:
            return None
        if (outcome := measure.read(call)).bad:
            plan.explainer.kernels = self._plan.explainer.kernels
            failure = bad_outputs.read(call, outcome.bad)
            report, _, _, node = plan.explainer.explain(call.replay_inputs, failure, False, self._clock)
            if not report.ok:
                return _symptom(plan, report.origin, node, report.outputs) if report.origin else None
        return None if outcome.assertion else _outputs(call)

    def traced_in_float64(self) -> Outputs | None:
        # A step may insist on its dtypes, and a device may have no float64.
        with contextlib.suppress(Exception), jax.enable_x64(True):
            arrays = [jnp.asarray(x, wide_dtype(jax.typeof(x).dtype)) for x in self.arrays]
            if call := self._run({}, self._flat._replace(arrays=arrays)):
                outputs = _outputs(call)
                return outputs if all(x.dtype == wide_dtype(x.dtype) for x in outputs.values()) else None
        return None


def _outputs(call: Dispatched) -> Outputs:
    return {
        check.position: np.asarray(x) for check, x in zip(call.checks, call.returned.outputs, strict=True)
    }


def _runs_all_edits(edited: Plan, original: Plan, drafts: Drafts) -> bool:
    """Tells whether the copy has reached no function in its unedited form, and keeps its state's dtypes."""
    codes = {
        code for node in edited.step.nodes for code, _ in source.codes(node) if code.co_filename in drafts
    }
    old, new = (
        [plan.step.body.outvars[i].aval.dtype for i in original.roles.updates] for plan in (original, edited)
    )
    return old == new and not any(drafts[code.co_filename].is_outdated(code) for code in codes)
