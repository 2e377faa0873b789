"""The two ways to replay a step, behind one question: what reached each check, and where was it produced?"""

from __future__ import annotations

import abc
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from stablenum._finite import read_severities
from stablenum._jaxpr import source
from stablenum._jaxpr.nodes import Node
from stablenum._jaxpr.sites import Site
from stablenum._replay import tags
from stablenum._replay.compiled import programs
from stablenum._replay.compiled.programs import Followed, Query
from stablenum._replay.describe import Fault
from stablenum._replay.host import functions, upstream
from stablenum._replay.host.control import HostReplay
from stablenum._replay.host.kernels import Kernels
from stablenum._replay.host.operations import MOST_ORIGINS, Unsuited
from stablenum._replay.host.records import FaultsAtCheck, Memory, Occurrence, RunOptions
from stablenum._replay.operands import Reader
from stablenum._replay.replay import FAILED, RAISED, Options, Replay, ReplayInputs
from stablenum._replay.tags import Reached
from stablenum._step.traced import Check
from stablenum._text import summary

_MOST_MASKED = 16  # The arrays of each are kept until all have been read.
_TOO_LONG = "A loop ran too long for the replay to order the faults in its late iterations."
_SKIPPED = (
    "The replay skipped iterations of a loop in which the same elements stayed bad. If one was fixed there "
    "and went bad again, the origin is a later one."
)


class Findings(abc.ABC):
    """What one way of replaying a call has found.

    Attributes:
      faulty: the checks that a fault reached.
      infinite: those that hold any bad element, which may be a mere copy of an infinity.
      patterns: for each bad output, which of its elements are. None if the replay did not get so far.
      notes: the reasons to doubt the origins.
    """

    faulty: set[Check]
    infinite: set[Check]
    patterns: dict[Check, int | None]
    notes: list[str]

    @abc.abstractmethod
    def faults(self) -> list[Fault]:
        """Reads the faults that reached a check, earliest first and one for each site."""


def inexact_note(node: Node, problem: str) -> str:
    why = f"whose rule failed with {problem}" if problem else "whose elements the replay cannot follow"
    return (
        f"The fault passed through `{node.name}`, {why}. Another fault that "
        "entered it could be the responsible one."
    )


class HostFindings(Findings):
    def __init__(
        self,
        replay: Replay,
        kernels: Kernels,
        options: Options,
        inputs: ReplayInputs,
        memory: Memory,
        run_options: RunOptions,
    ) -> None:
        avals = [var.aval for node in replay.step.nodes for var in node.eqn.outvars]
        if not all(isinstance(aval, jax.core.ShapedArray) for aval in avals):
            raise Unsuited("the step makes a token or another value that is no array")
        read = {id(atom) for node in replay.body.nodes for atom in node.eqn.invars}
        pairs = zip(
            (*replay.body.invars, *replay.body.constvars), (*inputs.arrays, *replay.body.consts), strict=True
        )
        kernels = kernels.beside([x for var, x in pairs if id(var) in read])
        self._replay, self._kernels, self._coarse = replay, kernels, options.coarse
        self._start = functools.partial(HostReplay, replay, kernels, options, inputs, memory)
        self._run_options = run_options
        self._first = self._run()
        at_checks = self._first.at_checks
        self.faulty = {check for check, at_check in at_checks.items() if at_check.faults}
        self.infinite = {check for check, at_check in at_checks.items() if at_check.worst}
        self.patterns = {check: a.pattern for check, a in at_checks.items() if a.pattern is not None}
        self.notes = [_SKIPPED] if self._first.skipped_with_faults and self.faulty else []
        if FAILED in at_checks:  # It ended early, and has nothing to compare with the real run.
            self.faulty, self.patterns, self.notes = (
                set(run_options.failed),
                dict.fromkeys(run_options.patterned),
                [],
            )

    @property
    def is_exact(self) -> bool:
        return not self.notes

    def _run(self, **changes: Any) -> HostReplay:
        run = self._start(dataclasses.replace(self._run_options, **changes))
        run.go()
        return run

    def faults(self) -> list[Fault]:
        reached = _reached(self._first.at_checks.values())
        if not self._coarse and any(occurrence.width < occurrence.site.size for occurrence in reached):
            reached = _reached(
                self._run(numbered=frozenset(occurrence.maker for occurrence in reached)).at_checks.values()
            )
        if not reached:
            return []
        first, *others = self._read(reached, explains_first=not self._coarse)
        occurrence, at_checks = next(iter(reached)), self._first.at_checks.values()
        if occurrence.inexact:
            self.notes.append(inexact_note(*occurrence.inexact))
        became_nan = any(at_check.worst & tags.NAN for at_check in at_checks if at_check.faults)
        turned = occurrence.became_nan_at if became_nan else None
        return [dataclasses.replace(first, became_nan_at=turned), *others]

    def masked(self) -> list[Fault]:
        """Reads the first faults that reach no check, not even behind an earlier one."""
        arrived = {
            occurrence.site for at_check in self._first.at_checks.values() for occurrence in at_check.faults
        }
        candidates: dict[Site, Occurrence] = {}
        for occurrence in self._first.occurrences:
            if occurrence.site not in arrived and not _is_deliberate(occurrence.site):
                candidates.setdefault(occurrence.site, occurrence)
        while arrived and candidates:
            run = self._run(outranking=frozenset(candidates))
            arrived = {
                occurrence.site for at_check in run.at_checks.values() for occurrence in at_check.faults
            } & set(candidates)
            candidates = {site: occurrence for site, occurrence in candidates.items() if site not in arrived}
        faults = self._read(dict.fromkeys(list(candidates.values())[: 2 * _MOST_MASKED], 0))
        return [fault for fault in faults if _is_worth_listing(fault)][:_MOST_MASKED]

    def decisions(self) -> dict[Node, dict[Occurrence, int]]:
        """Returns the NaNs that each decision met, less those whose sites have made a check fail anyway."""
        at_checks = [at_check for check, at_check in self._first.at_checks.items() if check.kind != "skip"]
        reported = {occurrence.site for at_check in at_checks for occurrence in at_check.faults}
        met = {
            node: {
                occurrence: element
                for occurrence, element in _reached([at_check]).items()
                if occurrence.site not in reported
            }
            for node, at_check in self._first.decided_on.items()
        }
        return {node: occurrences for node, occurrences in met.items() if occurrences}

    def read(self, occurrence: Occurrence, element: int) -> Fault:
        return self._read({occurrence: element}, explains_first=not self._coarse)[0]

    def _read(self, elements: dict[Occurrence, int], explains_first: bool = False) -> list[Fault]:
        if not elements:
            return []
        keep, first = {occurrence.maker[0] for occurrence in elements}, next(iter(elements))
        if explains_first:
            keep |= upstream.ancestors(self._first.events, first.maker[0])
        run = self._run(keep=frozenset(keep), stops=True)
        faults = []
        for occurrence, element in elements.items():
            (serial, slot), floor = occurrence.maker, np.int32(element)
            kept, cause = run.kept[serial], run.events[serial].cause
            get = functools.partial(self._kernels.get, region=kept.region, agreed=True)
            if isinstance(cause, Site):
                read = get(functions.read_source, None)(kept.outs[0], floor)
            else:
                reader = Reader.of(self._replay, cause, slot, measures=not self._coarse)
                read = get(functions.read_result, reader)(kept.values, kept.outs, kept.call_operands, floor)
            sharding = None if kept.region else getattr(kept.outs[slot], "sharding", None)
            faults.append(Fault(occurrence.site, jax.device_get(read), occurrence.iteration, sharding))
        if explains_first:
            faults[0] = self._with_operand_source(run, first, faults[0])
        return faults

    def _with_operand_source(self, run: HostReplay, occurrence: Occurrence, fault: Fault) -> Fault:
        read = fault.operands
        try:
            found = upstream.Trail(run).operand_source(
                occurrence.maker, int(read.element), read.numbers()[1:]
            )
        except Exception as error:  # The origin stands without it.
            self.notes.append(f"The search for where the operand came from failed: {summary(error)}")
            return fault
        return dataclasses.replace(fault, source=found)


def _reached(at_checks: Iterable[FaultsAtCheck]) -> dict[Occurrence, int]:
    """Returns the earliest occurrence of each site that reached a check, with the first element that did."""
    pairs = [pair for at_check in at_checks for pair in at_check.faults.items()]
    by_site: dict[Site, tuple[Occurrence, int]] = {}
    for occurrence, element in sorted(pairs, key=lambda pair: (pair[0].number, pair[1])):
        by_site.setdefault(occurrence.site, (occurrence, element))
    return dict(list(by_site.values())[:MOST_ORIGINS])


def _is_deliberate(site: Site) -> bool:
    """Libraries keep NaN literals for cases that do not arise, and our safe functions drop overflows."""
    return site.kind in ("constant", "written") or source.is_in_safe_function(site.node)


def _is_worth_listing(fault: Fault) -> bool:
    """An infinite input is a mask or a bound."""
    numbers = fault.operands.numbers()
    return bool(fault.operands.produced) and (fault.site.kind == "operation" or numbers[0] != numbers[0])


class CompiledFindings(Findings):
    """`jit` compiles a function with some static arguments, as the step itself was compiled."""

    def __init__(
        self, replay: Replay, jit: Callable[..., Any], options: Options, inputs: ReplayInputs
    ) -> None:
        self._replay, self._jit, self._options, self._inputs = replay, jit, options, inputs
        floats = [inputs.arrays[i] for i in replay.sites.arguments]
        self._follow = jit(programs.follow, replay, options, not any(read_severities(floats)))
        self._counts_iterations, self.notes = 1, []
        self._overview = self._run(-1)
        if is_saturated(replay, self._overview):
            self.notes.append(_TOO_LONG)
            if tags.decode(self._overview.reached().next_fault) == tags.LAST:
                self._counts_iterations = 0
                self._overview = self._run(-1)
        checks: Sequence[Check] = [*replay.step.outputs, *replay.marks.values(), RAISED]
        rows = {check: Reached(*row) for check, row in zip(checks, self._overview.log.reached, strict=True)}
        self.faulty = {check for check, row in rows.items() if row.next_fault}
        self.infinite = {check for check, row in rows.items() if row.worst}
        self.patterns = dict(zip(replay.step.outputs, map(int, self._overview.patterns), strict=True))

    def _run(self, focus: int) -> Followed:
        query = Query(np.int32(focus), np.int32(self._counts_iterations))
        return jax.device_get(self._follow(query, self._inputs))

    def faults(self) -> list[Fault]:
        runs: dict[Site, Followed] = {}
        run = self._overview
        for _ in range(MOST_ORIGINS):
            if not (number := run.reached().next_fault):
                break
            if (run := self._run(int(tags.decode(number)))).log.site >= 0:
                runs.setdefault(self._replay.sites.all[run.log.site], run)
        if not runs:
            return []
        self.notes += notes_on(self._replay, next(iter(runs.values())))
        shardings = self._replay.shardings
        on_sharding = shardings.__setitem__ if self._is_sharded() else None
        read = self._jit(programs.read, self._replay, self._options, frozenset(runs), on_sharding)
        faults = []
        for site, run in runs.items():
            found = jax.device_get(
                read(jax.device_get(run.target(not self._counts_iterations)), self._inputs)
            )
            faults.append(Fault(site, found.operands, found.iteration, shardings.get(site)))
        return faults

    def _is_sharded(self) -> bool:
        given = [x.sharding for x in self._inputs.arrays if isinstance(x, jax.Array)]
        given += [s for node in self._replay.step.nodes for s in node.eqn.params.get("in_shardings", ())]
        return any(isinstance(s, jax.NamedSharding) and s.mesh.size > 1 and s.mesh.auto_axes for s in given)


def is_saturated(replay: Replay, run: Followed) -> bool:
    return bool(run.log.clock >= tags.LAST - len(replay.sites.all))


def notes_on(replay: Replay, run: Followed) -> list[str]:
    """Returns the doubts about the fault that a compiled run had in focus."""
    number = int(run.log.inexact_site)
    node = replay.sites.all[number].node if number >= 0 else None
    return [inexact_note(node, run.problems[number])] if node else []
