"""The search of one audit: what is tried in which order, and which failures count."""

from __future__ import annotations

import collections
import hashlib
import itertools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from stablenum._audit import batches, descent, distance, growth, verdicts
from stablenum._audit.changes import Change, Family, Values
from stablenum._audit.leaves import Leaves
from stablenum._audit.options import Options
from stablenum._audit.result import Audit, Finding
from stablenum._audit.survey import Hazard, Survey
from stablenum._audit.trials import Failed, Trials
from stablenum._audit.verdicts import Line, Proof, line_of
from stablenum._replay.clock import Clock, OutOfTime
from stablenum._replay.search import undisturbed
from stablenum._report import render
from stablenum._step.traced import Check
from stablenum._text import summary

Mark = tuple[int, bytes]  # A position, and the digest of its new values.
_MOST_GROUPS = 16
_SIDE_EFFECTS = "The step has side effects or calls back into Python, and each run repeats that"


class Search:
    """One audit, from the example's run to the result."""

    def __init__(self, trials: Trials, options: Options) -> None:
        self._trials, self._options = trials, options
        self._random = np.random.default_rng(options.seed)
        self._clock = Clock("faults that training can reach")
        self._found: dict[Line, Proof] = {}
        self._outside: dict[Line, Proof] = {}  # The failures that do not count, as the data left its domain.
        self._done: set[frozenset[Mark]] = set()
        self._failed: set[Change] = set()
        self._explained: list[tuple[Change, frozenset[Check]]] = []
        self._tried: collections.Counter[str] = collections.Counter()
        self._notes: list[str] = []

    def run(self) -> Audit:
        trials, step = self._trials, self._trials.plan.step
        with undisturbed():
            self._leaves = Leaves(step, trials.example, self._options)
            if step.has_side_effects:
                print(f"stablenum: auditing. {_SIDE_EFFECTS}.", file=sys.stderr, flush=True)
            try:
                is_complete = self._clock.run(self._search)
            except OutOfTime:
                is_complete = False
                self._notes.append(
                    f"The budget of {self._options.budget:g} s ended the search while it was "
                    f"{self._clock.stage}. Raise `budget`, or pass a smaller batch or model."
                )
            return self._result(is_complete)

    def _search(self) -> bool:
        trials, leaves = self._trials, self._leaves
        self._clock.stage = "running the example"
        if (failed := trials.run_example()) and not (report := trials.explain(failed, has_budget=False)).ok:
            self._keep(Proof(failed, report, "none: the example itself fails"))
            self._notes.append(
                "Nothing was searched, as the example fails. Mend that, or pass a healthy one."
            )
            return False
        if not leaves.at:
            self._notes.append(
                "Nothing was searched, as no input is data or a parameter. Name some with `data`."
            )
            return False
        self._survey = survey = Survey(trials.plan.step.body, trials.example, leaves)
        families = [
            *batches.families(leaves, survey, self._random),
            *growth.families(leaves, survey, self._options.drift, self._random),
        ]
        for family in sorted(families, key=lambda family: (bool(family.changes[0].factor), family.is_harsh)):
            self._clock.stage = f"trying {family.kind}"
            self._try(family)
        self._approach_hazards()
        trials.seconds_left()  # The last replay may have been cut short.
        return True

    # Changes from the catalogue.

    def _run(self, change: Change, kind: str) -> tuple[Change, Failed] | None:
        """Returns None unless the step fails. The change that it returns has only the leaves that differ."""
        if not (values := change.values()) or (marks := _marks(values)) in self._done:
            return None
        if not self._leaves.keep_their_order(values):
            return None
        self._done.add(marks)
        before = self._trials.runs
        failed = self._trials.run(values)
        self._tried += collections.Counter({kind: self._trials.runs - before})
        if failed is None:
            return None
        self._failed.add(change)
        return change.only(values), failed

    def _is_known(self, change: Change, failed: Failed) -> bool:
        """A change that holds an explained one and spoils the same outputs would only cost another replay."""
        return any(bad == failed.failure.bad.keys() and change.holds(known) for known, bad in self._explained)

    def _try(self, family: Family) -> None:
        """Tries a family's last change. If the step fails, the least change that fails is explained."""
        *milder, last = family.changes
        if any(change in self._failed for change in milder) or not (worst := self._run(last, family.kind)):
            return
        failures = itertools.chain(
            filter(None, (self._run(change, family.kind) for change in milder)), [worst]
        )
        for failure in failures:
            if self._is_known(*failure):
                continue
            change, failed = self._with_fewest_leaves(*failure, family.kind)
            if (report := self._trials.explain(failed)).ok:
                continue
            proof = Proof(failed, report, str(change), verdicts.effort(family, change, change.values()))
            self._explained.append((change, frozenset(failed.failure.bad)))
            if report.origin is None and (self._found or family.is_harsh):
                # It may be a known line again, or a failure that does not count.
                why = " ".join(report.notes)
                self._notes.append(f"The step fails if {change}, but no origin was found. {why}".strip())
                return
            if verdicts.leaves_its_domain(report.origin, change, self._survey):
                self._outside.setdefault(proof.line, proof)
                return
            if family.kind == growth.DEAD and verdicts.is_of_weights_alone(report.origin, self._survey):
                return
            is_large_gradient = verdicts.is_large_gradient(report.origin, self._survey)
            if not (is_large_gradient and family.is_harsh):
                self._keep(proof)
            # More growth may break the line that made the gradient so large.
            if not (is_large_gradient and change.factor):
                return

    def _with_fewest_leaves(self, change: Change, failed: Failed, kind: str) -> tuple[Change, Failed]:
        for spared in change.leaves if change.is_divisible else ():
            rest = change.only(leaf.position for leaf in change.leaves if leaf is not spared)
            change, failed = self._run(rest, kind) or (change, failed)
        return change, failed

    # The way to each singular point that the catalogue has not reached.

    def _approach_hazards(self) -> None:
        by_line: dict[Any, list[Hazard]] = collections.defaultdict(list)
        looped = set()
        for hazard in self._survey.hazards:
            if (line := line_of(hazard)) in self._found:
                continue
            if descent.movable(hazard, self._leaves, self._survey):
                by_line[line, hazard.node.name, hazard.edge].append(hazard)
            elif not distance.is_measurable(hazard):
                looped.add(line)
        self._note_lines("are inside a `while` loop", sorted(looped, key=str))
        self._note_lines(f"come after {_MOST_GROUPS} others", [key[0] for key in by_line][_MOST_GROUPS:])
        if not (groups := list(by_line.values())[:_MOST_GROUPS]):
            return
        self._clock.stage = "compiling the distance to singular points"
        try:
            way = descent.Descent(self._trials, self._leaves, self._survey, groups)
        except (NotImplementedError, ValueError) as error:
            # These are JAX's errors for an operation with no derivative.
            self._note_lines(f"cannot be differentiated ({summary(error)})", [key[0] for key in by_line])
            return
        self._clock.stage = "approaching singular points"
        for number, (hazard, *_) in enumerate(groups):
            if line_of(hazard) not in self._found:
                self._tried["singular points"] += 1
                self._approach(way, number, hazard)

    def _approach(self, way: descent.Descent, number: int, hazard: Hazard) -> None:
        """Only a failure at the hazard itself counts. Any other may be of the search's own making."""
        dismissed: list[Any] = []
        for moved, values in way.candidates(number, self._random):
            if moved in dismissed or not self._leaves.keep_their_order(values):
                continue
            if (failed := self._trials.run(values)) is None:
                continue
            report = self._trials.explain(failed)
            origin = report.origin
            if (
                origin
                and verdicts.is_at(origin, hazard)
                and hazard.overflows == verdicts.is_overflow(origin)
                and (origin.phase == "backward" or not descent.collapses(moved, values, self._options.drift))
            ):
                self._keep(Proof(failed, report, descent.words(moved, values, hazard)))
                return
            dismissed.append(moved)

    def _note_lines(self, reason: str, lines: Sequence[Line]) -> None:
        if lines:
            places = render.some_paths([render.place(*line) for line in dict.fromkeys(lines)])
            self._notes.append(f"No input was steered towards the operations at {places}, as they {reason}.")

    # The result.

    def _keep(self, proof: Proof) -> None:
        self._found[proof.line] = min(
            self._found.get(proof.line, proof), proof, key=lambda known: known.effort
        )

    def _result(self, is_complete: bool) -> Audit:
        trials, options, notes = self._trials, self._options, [*self._leaves.notes, *self._notes]
        proofs = list(self._found.values())
        findings: list[Finding] = []
        accepted: list[Finding] = []
        used = set()
        for proof in verdicts.without_echoes(proofs, self._survey) if len(proofs) > 1 else proofs:
            origin = proof.report.origin
            patterns = options.accepting(origin) if origin else []
            finding = Finding(origin, trials.inputs(proof.failed.arrays), proof.trigger, proof.report)
            (accepted if patterns else findings).append(finding)
            used.update(patterns)
        notes += [
            f"If {proof.trigger}, there is a {proof.report.origin}. That is no finding, as the data is "
            "taken to stay in the domain of its own functions. Give it `bounds` if it does not."
            for line, proof in self._outside.items()
            if line not in self._found
        ]
        if is_complete and (unused := [pattern for pattern in options.accept if pattern not in used]):
            notes.append(
                f"No finding matches {', '.join(unused)} in `accept`. The line may be mended, or have moved."
            )
        if trials.invalid:
            notes.append(f"`valid` rejected {trials.invalid} of the inputs.")
        if trials.refused:
            notes.append(
                f"The step raised an error of its own on {trials.refused} of the inputs, which is no finding."
            )
        if trials.plan.step.has_side_effects:
            notes.append(f"{_SIDE_EFFECTS}. It ran {trials.runs} times, and a pure callback more often.")
        return Audit(
            findings=tuple(findings),
            accepted=tuple(accepted),
            complete=is_complete,
            runs=trials.runs,
            tried=dict(self._tried),
            data=tuple(leaf.path for leaf in self._leaves.data),
            parameters=tuple(leaf.path for leaf in self._leaves.parameters),
            notes=tuple(notes),
        )


def _marks(values: Values) -> frozenset[Mark]:
    return frozenset(
        (i, hashlib.sha1(x.tobytes(), usedforsecurity=False).digest()) for i, x in values.items()
    )
