"""The search of one audit: what is tried in which order, and which failures count."""

from __future__ import annotations

import collections
import hashlib
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from stablenum._audit import batches, descent, distance, draws, growth, verdicts
from stablenum._audit.changes import Change, Family, Values
from stablenum._audit.leaves import Leaves
from stablenum._audit.options import AuditOptions, matching
from stablenum._audit.result import Audit, Finding
from stablenum._audit.runs import Failed, Runs
from stablenum._audit.survey import Hazard, Survey
from stablenum._audit.verdicts import Explained, Line, line_of
from stablenum._replay.clock import Clock, OutOfTime
from stablenum._replay.search import undisturbed
from stablenum._report import render
from stablenum._report.report import Report
from stablenum._step.traced import Check
from stablenum._text import say, summary

Digest = frozenset[tuple[int, bytes]]  # Each changed position, with a hash of its new values.
_MOST_EXPLAINED_KEYS = 3  # A common draw fails on hundreds of keys, and each replay would name the same line.
_IN_WHILE = "are inside a `while` loop"
_SIDE_EFFECTS = "The step has side effects or calls back into Python, and each run repeats that"


class AuditSearch:
    """One audit, from the example's run to the result."""

    def __init__(self, runs: Runs, options: AuditOptions) -> None:
        self._runs, self._options = runs, options
        self._random = np.random.default_rng(options.seed)
        self._clock = Clock("faults that training can reach")
        self._found: dict[Line, Explained] = {}
        # The failures that do not count, as the data left its domain.
        self._outside: dict[Line, Explained] = {}
        self._done: set[Digest] = set()
        self._failed: set[Change] = set()
        self._explained: list[tuple[Change, frozenset[Check]]] = []
        self._tried: collections.Counter[str] = collections.Counter()
        self._notes: list[str] = []
        self._is_complete = True
        self._keys: list[int] = []

    def run(self) -> Audit:
        with undisturbed():
            self._leaves = Leaves(self._runs.step, self._runs.example, self._options)
            self._survey = Survey(self._runs.step.body, self._runs.example, self._leaves)
            if self._runs.step.has_side_effects:
                say(f"auditing. {_SIDE_EFFECTS}.")
            try:
                self._clock.run(self._search)
            except OutOfTime:
                self._give_up(
                    f"The budget of {self._options.budget:g} s ended the search while it was "
                    f"{self._clock.stage}. Raise `budget`, or pass a smaller batch or model."
                )
            return self._result()

    def _give_up(self, note: str) -> None:
        self._is_complete = False
        self._notes.append(note)

    def _search(self) -> None:
        runs, leaves, survey = self._runs, self._leaves, self._survey
        self._keys = sorted(survey.keys - matching("fixed", self._options.fixed, runs.step.input_paths))
        self._clock.stage = "running the example"
        if not self._example_passes():
            return self._give_up(
                "Nothing was searched, as the example fails. Fix that, or pass a healthy one."
            )
        if not (leaves.at or self._keys):
            return self._give_up(
                "Nothing was searched, as no input is data or a parameter. Name some with `data`."
            )
        runs.start_budget()
        example_runs = runs.count
        families = [
            *batches.families(leaves, survey, self._random),
            *growth.families(leaves, survey, self._options.drift, self._random),
        ]
        for family in sorted(families, key=lambda family: (bool(family.changes[0].factor), family.is_harsh)):
            self._clock.stage = f"trying {family.kind}"
            self._try(family)
        self._approach_hazards()
        if self._keys:
            self._clock.stage = f"trying {draws.KIND}"
            self._try_keys()
            self._search_keys()
        runs.seconds_left()  # The last replay may have been cut short.
        if runs.count - runs.refused == example_runs:
            self._give_up(
                "No changed input could be run. Loosen `valid`, `bounds`, `fixed` or the step's checks."
            )

    def _example_passes(self) -> bool:
        runs, trigger = self._runs, "none: the example itself fails"
        runs.watch(self._survey.gradient_tests)
        if not (failed := runs.run_example()) or (report := runs.explain(failed)).ok:
            return True
        if not verdicts.is_skipped_by_design(failed, report.origin):
            self._keep(Explained(failed, report, trigger))
        if failed.is_skipped:  # Every run would fail in the same way.
            runs.watch(())
            self._notes.append(
                "The step drops the example's own gradient, so other gradients that it drops were not looked "
                "for. If it scales its loss, pass a lower scale."
            )
        return failed.is_skipped

    # Changes from the catalogue.

    def _run(self, change: Change, kind: str) -> tuple[Change, Failed] | None:
        """Returns None unless the step fails. The change that it returns has only the leaves that differ."""
        if not (values := change.values()) or (digest := _digest(values)) in self._done:
            return None
        if not self._leaves.keep_their_order(values):
            return None
        self._done.add(digest)
        before = self._runs.count
        failed = self._runs.run(values)
        self._tried += collections.Counter({kind: self._runs.count - before})
        if failed is None:
            return None
        self._failed.add(change)
        return change.only(values), failed

    def _is_known(self, change: Change, failed: Failed) -> bool:
        """A change that includes an explained one and breaks the same outputs would only cost a replay."""
        return any(
            bad == failed.failure.bad.keys() and change.includes(known) for known, bad in self._explained
        )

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
            if (report := self._runs.explain(failed)).ok:
                continue
            explained = Explained(
                failed, report, str(change), verdicts.effort(family, change, change.values())
            )
            self._explained.append((change, frozenset(failed.failure.bad)))
            if verdicts.is_skipped_by_design(failed, report.origin):
                continue
            if report.origin is None and (self._found or family.is_harsh):
                return self._note_unexplained(str(change), report)
            if verdicts.leaves_its_domain(report.origin, change, self._survey):
                self._outside.setdefault(explained.line, explained)
                return
            if family.kind == growth.DEAD and verdicts.is_of_weights_alone(report.origin, self._survey):
                return
            is_large_gradient = verdicts.is_large_gradient(report.origin, self._survey)
            if not (is_large_gradient and family.is_harsh):
                self._keep(explained)
            # More growth may break the line that made the gradient so large.
            if not (is_large_gradient and change.factor):
                return

    def _note_unexplained(self, trigger: str, report: Report) -> None:
        """It is no finding, as it may be a known line again, or a failure that does not count."""
        self._give_up(
            f"The step fails if {trigger}, but no origin was found. {' '.join(report.notes)}".strip()
        )

    def _with_fewest_leaves(self, change: Change, failed: Failed, kind: str) -> tuple[Change, Failed]:
        for spared in change.leaves if change.is_divisible else ():
            rest = change.only(leaf.position for leaf in change.leaves if leaf is not spared)
            change, failed = self._run(rest, kind) or (change, failed)
        return change, failed

    # Other keys.

    def _try_keys(self) -> None:
        failures = (
            self._run_key(values)
            for values in draws.other_keys(self._runs, self._survey, self._keys, self._random)
        )
        for failed in itertools.islice(filter(None, failures), _MOST_EXPLAINED_KEYS):
            self._explain_key(failed)

    def _search_keys(self) -> None:
        hazards = [hazard for hazard in self._survey.random_hazards if line_of(hazard) not in self._found]
        # JAX's own samplers keep their draws away from their singular points.
        hazards = [hazard for hazard in hazards if not draws.is_in_sampler(hazard.node)]
        self._note_lines(
            _IN_WHILE, [line_of(hazard) for hazard in hazards if not distance.is_measurable(hazard)]
        )
        if not (hazards := list(filter(distance.is_measurable, hazards))):
            return
        try:
            search = draws.KeySearch(self._runs, self._survey, self._keys, hazards)
        except (NotImplementedError, ValueError, TypeError) as error:  # JAX's, for what `vmap` cannot map.
            return self._note_lines(
                f"cannot be mapped over keys ({summary(error)})", list(map(line_of, hazards))
            )
        for hazard, values in search.candidates(self._random):
            if line_of(hazard) not in self._found and (failed := self._run_key(values)):
                self._explain_key(failed)
            if all(line_of(each) in self._found for each in hazards):
                return

    def _run_key(self, values: Values) -> Failed | None:
        self._tried[draws.KIND] += 1
        return self._runs.run(values)

    def _explain_key(self, failed: Failed) -> None:
        """Any key can occur, so every failure on one counts."""
        report, paths = self._runs.explain(failed), [self._runs.step.input_paths[i] for i in self._keys]
        if not (report.ok or verdicts.is_skipped_by_design(failed, report.origin)):
            self._keep(
                Explained(failed, report, f"a rare draw from another value of {render.some_paths(paths)}")
            )

    # Singular points that the catalogue has not reached.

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
        self._note_lines(_IN_WHILE, sorted(looped, key=str))
        if not (groups := list(by_line.values())):
            return
        self._clock.stage = "compiling the distance to singular points"
        try:
            way = descent.Descent(self._runs, self._leaves, self._survey, groups)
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
            if (failed := self._runs.run(values)) is None:
                continue
            report = self._runs.explain(failed)
            if not report.ok and report.origin is None:
                return self._note_unexplained(descent.words(moved, values, hazard), report)
            origin = report.origin
            if (
                origin
                and verdicts.is_at(origin, hazard)
                and not verdicts.is_skipped_by_design(failed, origin)
                and hazard.overflows == verdicts.is_overflow(origin)
                and (origin.phase == "backward" or not descent.collapses(moved, values, self._options.drift))
            ):
                self._keep(Explained(failed, report, descent.words(moved, values, hazard)))
                return
            dismissed.append(moved)

    def _note_lines(self, reason: str, lines: Sequence[Line]) -> None:
        if lines:
            places = render.some_paths([render.place(*line) for line in dict.fromkeys(lines)])
            self._notes.append(
                f"No input was moved to a singular point of the operations at {places}, as they {reason}."
            )

    # The result.

    def _keep(self, failure: Explained) -> None:
        self._found[failure.line] = min(
            self._found.get(failure.line, failure), failure, key=lambda known: known.effort
        )

    def _result(self) -> Audit:
        runs, options, notes = self._runs, self._options, [*self._leaves.notes, *self._notes]
        failures = list(self._found.values())
        findings: list[Finding] = []
        accepted: list[Finding] = []
        used = set()
        for failure in verdicts.without_consequences(failures, self._survey):
            origin = failure.report.origin
            patterns = options.accepting(origin) if origin else []
            finding = Finding(origin, runs.inputs(failure.failed), failure.trigger, failure.report)
            (accepted if patterns else findings).append(finding)
            used.update(patterns)
        notes += [
            f"If {failure.trigger}, there is a {failure.report.origin}. That is no finding, as the data is "
            "taken to stay in the domain of its own functions. Give it `bounds` if it does not."
            for line, failure in self._outside.items()
            if line not in self._found
        ]
        if self._is_complete and (unused := [pattern for pattern in options.accept if pattern not in used]):
            notes.append(
                f"No finding matches {', '.join(unused)} in `accept`. The line may have been fixed or moved."
            )
        if runs.has_bound_arrays:
            notes.append(
                "The arrays that the partial binds by position were not changed. Pass them to `audit`."
            )
        if self._survey.has_fixed_draws:
            notes.append("The step draws from a key that is no input, so other draws were not tried.")
        if runs.invalid:
            notes.append(f"`valid` rejected {runs.invalid} of the inputs.")
        if runs.refused:
            notes.append(
                f"The step raised an error of its own on {runs.refused} of the inputs, which is no finding."
            )
        if runs.step.has_side_effects:
            notes.append(f"{_SIDE_EFFECTS}. It ran {runs.count} times, and a pure callback more often.")
        keys = {runs.step.input_paths[i] for i in self._keys}
        return Audit(
            findings=tuple(findings),
            accepted=tuple(accepted),
            complete=self._is_complete,
            runs=runs.count,
            tried=dict(self._tried),
            data=tuple(leaf.path for leaf in self._leaves.data),
            parameters=tuple(leaf.path for leaf in self._leaves.parameters),
            fixed=tuple(path for path in self._leaves.fixed if path not in keys),
            notes=tuple(notes),
        )


def _digest(values: Values) -> Digest:
    return frozenset(
        (i, hashlib.sha1(x.tobytes(), usedforsecurity=False).digest()) for i, x in values.items()
    )
