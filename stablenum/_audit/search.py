"""The search of one audit: what is tried in which order, and which failures count."""

from __future__ import annotations

import collections
import hashlib
import itertools
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from stablenum._audit import batches, descent, distance, growth
from stablenum._audit.changes import Change, Family, parts
from stablenum._audit.leaves import Leaves
from stablenum._audit.options import Options
from stablenum._audit.result import Audit, Finding
from stablenum._audit.survey import Hazard, Survey
from stablenum._audit.trials import Failed, Trials
from stablenum._jaxpr import source
from stablenum._replay.clock import Clock, OutOfTime
from stablenum._replay.search import undisturbed
from stablenum._report import render
from stablenum._report.report import Origin, Report
from stablenum._step.step import summary

Line = tuple[str | None, int | None]
_MOST_GROUPS = 16
_SIDE_EFFECTS = "The step has side effects or calls back into Python, and each run repeats that"


class Search:
    """One audit, from the example's run to the result."""

    def __init__(self, trials: Trials, options: Options) -> None:
        self._trials, self._options = trials, options
        self._random = np.random.default_rng(options.seed)
        self._clock = Clock("faults that training can reach")
        self._found: dict[Line, Finding] = {}
        self._grown: set[Line] = set()  # The lines that were found by growth alone.
        self._explained: set[str] = set()
        self._failed_alone: set[tuple[int, bytes]] = set()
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
                    f"The budget of {self._options.budget:g} s ended the search while it was {self._clock.stage}. "
                    "Raise `budget`, or pass a smaller batch or model."
                )
            return self._result(is_complete)

    def _search(self) -> bool:
        trials, leaves = self._trials, self._leaves
        self._clock.stage = "running the example"
        if (failed := trials.run_example()) and not (report := trials.explain(failed)).ok:
            self._keep(failed, report, "none: the example itself fails")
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
            *batches.families(leaves, self._random, survey.may_be_singular),
            *growth.families(leaves, survey, self._options.drift, self._random),
        ]
        # A line's first failure is its finding, so what is likeliest to happen comes first.
        for family in sorted(families, key=lambda family: (family.kind == "growth", family.is_harsh)):
            self._clock.stage = f"trying {family.kind}"
            self._try(family)
        self._approach_hazards()
        trials.seconds_left()  # The last replay may have been cut short.
        return True

    # Changes from the catalogue.

    def _run(self, change: Change, kind: str) -> tuple[Change, Failed] | None:
        if not (values := change.values()):
            return None
        # A change that holds one which has failed alone would only cost another replay.
        marks = {(i, _digest(x)) for i, x in values.items()}
        if marks & self._failed_alone:
            return None
        self._tried[kind] += 1
        if (failed := self._trials.run(values)) is None:
            return None
        return change.only(values), failed

    def _try(self, family: Family) -> None:
        """Tries a family's last change. If the step fails, the least change that fails is the finding."""
        *milder, last = family.changes
        if family.kind == "growth" and any(str(change) in self._explained for change in family.changes):
            return
        if (worst := self._run(last, family.kind)) is None:
            return
        failures = itertools.chain(
            filter(None, (self._run(change, family.kind) for change in milder)), [worst]
        )
        fallback = None
        for change, failed in failures:
            change, failed = self._fewest_leaves(change, failed, family.kind)
            report = self._trials.explain(failed)
            self._explained.add(str(change))
            if len(values := change.values()) == 1:
                self._failed_alone.update((i, _digest(x)) for i, x in values.items())
            if report.ok or self._is_out_of_domain(family, change, report.origin):
                return
            if not self._is_large_gradient(report.origin):
                self._keep(failed, report, str(change), family.kind == "growth")
                return
            # More of the same may break the line that made the gradient so large.
            fallback = fallback or (None if family.is_harsh else (failed, report, str(change)))
        if fallback:
            self._keep(*fallback, family.kind == "growth")

    def _fewest_leaves(self, change: Change, failed: Failed, kind: str) -> tuple[Change, Failed]:
        for position in parts(change):
            rest = change.only(leaf.position for leaf in change.leaves if leaf.position != position)
            change, failed = self._run(rest, kind) or (change, failed)
        return change, failed

    def _is_large_gradient(self, origin: Origin | None) -> bool:
        return origin is not None and "overflow" in origin.cause and self._survey.follows_gradient(origin)

    def _is_out_of_domain(self, family: Family, change: Change, origin: Origin | None) -> bool:
        """Data that grows out of the domain of a function of data alone, as of `log1p`, has left its own."""
        if family.kind != "growth" or origin is None or not change.leaves[0].is_data:
            return False
        return any(
            not (hazard.overflows or hazard.inputs & self._survey.parameters)
            and hazard.node.name == origin.primitive
            and _line(hazard) == (origin.file, origin.line)
            for hazard in self._survey.hazards
        )

    # The way to each singular point that the catalogue has not reached.

    def _approach_hazards(self) -> None:
        by_line: dict[Any, list[Hazard]] = collections.defaultdict(list)
        looped = set()
        for hazard in self._survey.hazards:
            if (line := _line(hazard)) in self._found:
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
        except (
            NotImplementedError,
            ValueError,
        ) as error:  # These are JAX's for an operation with no derivative.
            self._note_lines(f"cannot be differentiated ({summary(error)})", [key[0] for key in by_line])
            return
        self._clock.stage = "approaching singular points"
        for number, (hazard, *_) in enumerate(groups):
            if _line(hazard) not in self._found:
                self._tried["singular points"] += 1
                self._approach(way, number, hazard)

    def _approach(self, way: descent.Descent, number: int, hazard: Hazard) -> None:
        """Only a failure at the hazard itself counts. Any other may be of the search's own making."""
        dismissed: list[Any] = []
        for moved, values in way.candidates(number, self._random):
            if moved in dismissed or (failed := self._trials.run(values)) is None:
                continue
            report = self._trials.explain(failed)
            origin = report.origin
            if (
                origin
                and (origin.file, origin.line) == _line(hazard)
                and hazard.overflows == ("overflow" in origin.cause)
                and (origin.phase == "backward" or not descent.collapses(moved, values, self._options.drift))
            ):
                self._keep(failed, report, descent.words(moved, values, hazard))
                return
            dismissed.append(moved)

    def _note_lines(self, reason: str, lines: Sequence[Line]) -> None:
        if lines:
            places = render.some_paths([render.place(*line) for line in dict.fromkeys(lines)])
            self._notes.append(f"No input was steered towards the operations at {places}, as they {reason}.")

    # The result.

    def _keep(self, failed: Failed, report: Report, trigger: str, has_grown: bool = False) -> None:
        line = (report.origin.file, report.origin.line) if report.origin else (None, None)
        if line not in self._found:
            self._found[line] = Finding(report.origin, self._trials.inputs(failed.arrays), trigger, report)
            self._grown |= {line} if has_grown else set()

    def _findings(self) -> Iterable[Finding]:
        """Growth that breaks a line of the model breaks the update too, which is no second fault."""
        echoes = {line for line in self._grown if self._is_large_gradient(self._found[line].origin)}
        echoes = echoes if self._grown - echoes else set()
        return (finding for line, finding in self._found.items() if line not in echoes)

    def _result(self, is_complete: bool) -> Audit:
        trials, options, notes = self._trials, self._options, [*self._leaves.notes, *self._notes]
        findings, accepted, used = [], [], set()
        for finding in self._findings():
            patterns = options.accepting(finding.origin) if finding.origin else []
            (accepted if patterns else findings).append(finding)
            used.update(patterns)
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


def _digest(x: np.ndarray) -> bytes:
    return hashlib.sha1(x.tobytes(), usedforsecurity=False).digest()


def _line(hazard: Hazard) -> Line:
    frames = source.stack(hazard.node)
    depth = source.user_depth(frames)
    return (None, None) if depth is None else (frames[depth].file, frames[depth].line)
