"""Tries the candidates for a fault in turn, and for the fault behind it, until the judge accepts one."""

from __future__ import annotations

import contextvars
import itertools
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Protocol

import numpy as np

from stablenum._jaxpr import phases
from stablenum._jaxpr.nodes import Body, Node, Value
from stablenum._patch.candidates import OF_SIZE, Candidate, Candidates
from stablenum._patch.drafts import Draft
from stablenum._patch.judge import Judge, Needs, Outputs, Truth
from stablenum._patch.truth import before
from stablenum._replay import clock
from stablenum._report.diagnosis import Action, Cause
from stablenum._report.origin import Origin
from stablenum._report.trial import Trial

_MOST_TRIALS = 8  # Each traces and compiles the step.
_MOST_FAULTS = 4  # A normalized vector has two, and so do the two halves of a cross-entropy.
_AT_A_POINT = (Cause.SINGULAR_VALUE, Cause.SINGULAR_DERIVATIVE, Cause.EMPTY, Cause.INFINITE_OPERAND)
Drafts = Mapping[str, Draft]


class Symptom(NamedTuple):
    """The first fault of one run. `is_in_derivative` tells that the step's loss may be finite."""

    body: Body
    node: Node | None
    origin: Origin
    is_in_derivative: bool


def is_elsewhere(origin: Origin) -> bool:
    """Tells a fault that the line only passes on: a bad input, or an operand that is plainly wrong."""
    is_wrong = origin.kind is Cause.OUTSIDE_DOMAIN and origin.fixes[0].action is Action.LOOK_ELSEWHERE
    return is_wrong or origin.kind in (Cause.BAD_INPUT, Cause.CONSTANT, Cause.INDEX)


class Subject(Protocol):
    """The call that failed."""

    arrays: Sequence[Value]

    def judge(self) -> Judge: ...

    def attempt(self, drafts: Drafts) -> Outputs | Symptom | None:
        """Runs the step with these edits. Returns its results if they are finite, and else their fault."""

    def traced_in_float64(self) -> Outputs | None:
        """Traces and runs the unedited step on float64 inputs."""


class PatchSearch:
    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._tried: set[tuple[bytes, ...]] = set()
        self._truths: dict[Needs | None, list[Truth]] = {}
        self._has_run = False

    def run(self, symptom: Symptom) -> Trial:
        for drafts, evidence in self._cures([symptom], {}, may_drop=True):
            return _with_patch(drafts, evidence)
        origin = symptom.origin
        if is_elsewhere(origin):
            where = "of this line is right, as the fault lies before it"
            return Trial(f"No edit {where if origin.file else 'is right, as the fault is in the inputs'}.")
        truths = (truth.outputs.values() for found in self._truths.values() for truth in found)
        if self._truths and not any(all(np.isfinite(x).all() for x in outputs) for outputs in truths):
            lacks = "no finite result in float64" + ", and no limit here" * (origin.kind not in OF_SIZE)
            return Trial(f"No edit could be checked, as the step has {lacks}.")
        return Trial("None of the edits that were tried gave the true result." * self._has_run)

    def _find_truths(self, needs: Needs | None) -> list[Truth]:
        if needs not in self._truths:
            if needs:
                self._truths[needs] = self._subject.judge().truths(self._subject.arrays, needs)
            else:
                self._truths[needs] = [Truth(found) for found in [self._subject.traced_in_float64()] if found]
        return self._truths[needs]

    def _evidence(self, results: Outputs, needs: Needs) -> str | None:
        """JAX 0.12 traces `ndtr` and `gamma` for float32 with formulas that end where its range does. So an
        overflow gets a second chance, with a trace that was made for float64.
        """
        judge, arrays = self._subject.judge(), self._subject.arrays
        truths = (
            truth
            for each in ([needs] if needs.is_singular else [needs, None])
            for truth in self._find_truths(each)
        )
        return next(filter(None, (judge.evidence(truth, arrays, results, needs) for truth in truths)), None)

    def _cures(self, symptoms: list[Symptom], drafts: Drafts, may_drop: bool) -> Iterator[tuple[Drafts, str]]:
        origins = [symptom.origin for symptom in symptoms]
        for draft, replaces_fault, has_limit in _candidates(symptoms[-1], drafts):
            edited = {**drafts, draft.path: draft}
            texts = tuple(each.text for each in edited.values())
            needs = Needs(
                is_singular=any(origin.kind not in OF_SIZE for origin in origins),
                may_drop=may_drop and not has_limit and all(map(_may_be_padding, symptoms)),
                may_move=not any(map(is_elsewhere, origins)),
                is_in_loss=all(map(_is_in_loss, symptoms)),
            )
            if len(self._tried) == _MOST_TRIALS:
                return
            if texts in self._tried or (
                needs in self._truths and needs.is_singular and not self._truths[needs]
            ):
                continue  # Behind an overflow there may be a singular point, which gives a truth.
            self._tried.add(texts)
            clock.set_stage(f"trying edit {len(self._tried)}")
            # Both are mostly compiling, which frees the GIL.
            with ThreadPoolExecutor(1, "stablenum") as pool:
                truths = pool.submit(contextvars.copy_context().run, self._find_truths, needs)
                result = self._subject.attempt(edited)
                truths.result()
            self._has_run |= result is not None
            if isinstance(result, dict):
                if evidence := self._evidence(result, needs):
                    yield edited, evidence
            elif result and len(symptoms) < _MOST_FAULTS:  # noqa: SIM102
                # An edit that has left its fault as it was is no part of a cure.
                if replaces_fault or _identity(result, edited) != _identity(symptoms[-1], drafts):
                    yield from self._cures([*symptoms, result], edited, may_drop and not has_limit)


def _may_be_padding(symptom: Symptom) -> bool:
    """Padding is a part of an array. Scalars alone, as in `step / warmup_steps`, have none."""
    nodes = [symptom.node, *before(symptom.node)] if symptom.node else []
    has_arrays = any(atom.aval.shape for node in nodes for atom in node.eqn.invars)
    return has_arrays and symptom.origin.kind in (*_AT_A_POINT, *OF_SIZE)


def _is_in_loss(symptom: Symptom) -> bool:
    return symptom.node is None or phases.is_differentiated(symptom.node)


def _identity(symptom: Symptom, drafts: Drafts) -> tuple[object, ...]:
    body, node, origin, _ = symptom
    return origin.kind, origin.phase, Candidates(body, node, origin, drafts).fault_as_written()


def _candidates(symptom: Symptom, drafts: Drafts) -> Iterator[Candidate]:
    candidates = Candidates(symptom.body, symptom.node, symptom.origin, drafts)
    edits_line = not is_elsewhere(symptom.origin)
    is_true_overflow = symptom.origin.kind is Cause.OVERFLOW and symptom.origin.phase == "backward"
    stabilizes = symptom.is_in_derivative and _is_in_loss(symptom) and not is_true_overflow
    return itertools.chain(
        candidates.of_user() if edits_line else (),
        candidates.stabilized() if stabilizes else (),
        candidates.of_library() if edits_line else (),
    )


def _with_patch(drafts: Drafts, evidence: str) -> Trial:
    diff = "".join(draft.diff() for draft in drafts.values())
    words = f"This edit was tried: finite, and {evidence}."
    if all(draft.takes_diff for draft in drafts.values()):
        return Trial(words, patch=diff)
    changed = (
        line.rstrip()
        for line in diff.split("\n")
        if line[:1] in ("+", "-") and line[:4] not in ("+++ ", "--- ")
    )
    why = "There is no diff for a notebook, an installed package or a file that has changed."
    return Trial(f"{words} {why}", tuple(changed))
