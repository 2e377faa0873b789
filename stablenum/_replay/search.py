"""Searches for the origins of a call's bad outputs, and writes the report."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from stablenum import _compat
from stablenum._finite import Severity
from stablenum._jaxpr import source
from stablenum._jaxpr.nodes import Node
from stablenum._jaxpr.sites import Site
from stablenum._replay import clock
from stablenum._replay.clock import Clock, OutOfTime
from stablenum._replay.compiled import steering
from stablenum._replay.describe import Fault, at, describe, repair_of
from stablenum._replay.findings import CompiledFindings, Findings, HostFindings
from stablenum._replay.host.control import SHORT_STEP, is_long_run
from stablenum._replay.host.kernels import Kernels
from stablenum._replay.host.loop_log import LoopLog
from stablenum._replay.host.operations import MOST_ORIGINS, Unsuited
from stablenum._replay.host.records import Memory, RunOptions
from stablenum._replay.replay import RAISED, Options, Replay, ReplayInputs
from stablenum._report import render
from stablenum._report.origin import DECIDED, Origin
from stablenum._report.report import Report
from stablenum._step.traced import Check, TracedStep
from stablenum._text import summary

T = TypeVar("T")


class Failure(NamedTuple):
    """What the real run gave.

    Attributes:
      bad: the checks that it failed, with the worst of their elements.
      patterns: for those outputs that could still be read, which of their elements are bad.
      raised: whether the step raised by itself, and so gave nothing.
      firsts: by path, the index of the first bad element of each.
      holders: in words, the shards and devices that held the first few.
      recurs: runs the step again, and tells whether it fails again. None if it must not run twice.
    """

    bad: Mapping[Check, Severity] = {}
    patterns: Mapping[Check, int] = {}
    raised: bool = False
    firsts: Mapping[str, tuple[int, ...]] = {}
    holders: str = ""
    recurs: Callable[[], bool] | None = None

    def report_without_origin(self, notes: Iterable[str]) -> Report:
        outputs = _paths([RAISED] if self.raised else self.bad)
        return Report(outputs=outputs, notes=tuple(notes), first_bad=dict(self.firsts))


class Explanation(NamedTuple):
    report: Report
    intended: frozenset[Check] = frozenset()  # Their infinities are mere copies, and no failure.
    loop: LoopLog | None = None  # That of the outermost loop around the origin.
    node: Node | None = None  # The operation of the first origin.


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Lifts, in this thread, the user's settings that would stop our own NaNs and transfers."""
    with jax.debug_nans(False), jax.debug_infs(False), jax.transfer_guard("allow"):
        yield


def as_at_the_call() -> Callable[..., Any]:
    """Returns a way to call a function later or in another thread, with the settings that hold now."""
    mesh, x64, device = jax.sharding.get_mesh(), jax.config.jax_enable_x64, jax.config.jax_default_device

    def call(fn: Callable[..., T], *args: object) -> T:
        with undisturbed(), jax.set_mesh(mesh), jax.enable_x64(x64), jax.default_device(device):
            return fn(*args)

    return call


class Explainer:
    """Explains the failures of one traced step, and keeps what it compiles for the next."""

    def __init__(self, step: TracedStep) -> None:
        self.step, self.kernels = step, Kernels(step.placement.compiler_options)
        self._compiled: dict[Hashable, Callable[..., Any]] = {}

    @functools.cached_property
    def replay(self) -> Replay:
        return Replay(self.step)

    def jit(self, fn: Callable[..., Any], *static: Hashable) -> Callable[..., Any]:
        if (fn, static) not in self._compiled:
            options = dict(self.step.placement.compiler_options)
            self._compiled[fn, static] = jax.jit(functools.partial(fn, *static), compiler_options=options)
        return self._compiled[fn, static]

    def steering(self, inputs: ReplayInputs, suspects: Iterable[Node]) -> Iterator[tuple[Node, list[str]]]:
        """Yields the suspects at which a NaN decided a result, earliest first, each with those results."""
        replay, paths = self.replay, steering.steered_paths(self.replay)
        nodes, numbers = list(replay.decisions), np.zeros(len(replay.decisions), np.uint32)
        for i in map(replay.decisions.__getitem__, suspects):
            numbers[i] = len(nodes) - i
        while paths and numbers.any():
            found = np.asarray(self.jit(steering.follow, replay)(numbers.copy(), inputs))
            if not (top := int(found.max())):
                return
            numbers[len(nodes) - top] = 0
            yield nodes[len(nodes) - top], [paths[i] for i in np.flatnonzero(found == top)]

    def explain(
        self, inputs: ReplayInputs, failure: Failure, finds_masked: bool, timer: Clock
    ) -> Explanation:
        """This raises no `Exception`: what goes wrong in here must not hide the user's failure."""
        return OriginSearch(self, inputs, failure, finds_masked, timer).run()


class OriginSearch:
    """The search for one report. Without `finds_masked`, masked and steering faults are found on demand."""

    def __init__(
        self, explainer: Explainer, inputs: ReplayInputs, failure: Failure, finds_masked: bool, timer: Clock
    ) -> None:
        self.explainer, self.inputs, self.failure, self.timer = explainer, inputs, failure, timer
        self.finds_masked, self.options = finds_masked or failure.raised, Options(raised=failure.raised)
        self.notes: list[str] = []
        self._memory = Memory()
        self._for_masked: HostFindings | None = None
        self._known: Explanation | None = None
        self._as_at_the_call = as_at_the_call()

    def run(self) -> Explanation:
        try:
            return self._timed(self._search)
        except OutOfTime:
            known = self._known or self._without_origin()
            known.report.notes += (self._out_of_time(),)
            return known

    def _timed(self, search: Callable[[], T]) -> T:
        return self.timer.run(functools.partial(self._as_at_the_call, search))

    def _out_of_time(self) -> str:
        return (
            f"The search ended with its budget of {self.timer.budget:g} s, while {self.timer.stage}. "
            "Give the inputs to sn.diagnose, which has none."
        )

    def _search(self) -> Explanation:
        try:
            self.inputs = self.inputs._replace(arrays=self.explainer.step.placement.put(self.inputs.arrays))
            findings = self._replay()
            return self._conclude(findings) if findings else self._without_origin()
        except Exception as error:
            self.notes.append(f"The replay failed: {summary(error)}")
            return self._without_origin()

    def _without_origin(self) -> Explanation:
        return Explanation(self.failure.report_without_origin([*self._loop_notes(), *self.notes]))

    # Three attempts. Each of the later ones is made only if it may do better.

    def _replay(self) -> Findings | None:
        from_host, error = self._attempt("replay", self._from_host)
        if from_host and self._agrees(from_host):
            return from_host
        if from_host and not from_host.faulty and not self._recurs():
            return None
        if not (error and _compat.is_out_of_memory(error)):
            whole, error = self._attempt("compiled replay", self._compiled)
            if whole and (not from_host or self._agrees(whole) or self._has_same_checks(whole)):
                return whole
        if from_host:
            return from_host
        self.options = Options(self.failure.raised, mutes_callbacks=self.failure.raised, coarse=True)
        return self._attempt("coarse replay", self._from_host)[0]

    def _recurs(self) -> bool:
        """A replay has passed. If the step passes too when it runs again, no other replay can do better."""
        try:
            if self.failure.recurs is None or self.failure.recurs():
                return True
        except Exception as error:
            self.notes.append(
                f"The step could not be run again, to see if the fault recurs: {summary(error)}"
            )
            return True
        holders = self.failure.holders or "No shard of this process held it"
        self.notes.append(
            "The fault did not recur when the step ran again on the same inputs, which points to "
            f"nondeterminism or to the hardware. {holders}."
        )
        return False

    def _attempt(self, name: str, replay: Callable[[], Findings]) -> tuple[Findings | None, str | None]:
        clock.set_stage(f"running the {name}")
        try:
            return replay(), None
        except Unsuited as reason:
            if self.options.coarse:
                self.notes.append(f"The {name} could not be made, as {reason}.")
            return None, None
        except Exception as error:  # Only its text is kept, since its traceback holds the arrays.
            self.notes.append(f"The {name} failed: {summary(error)}")
            return None, summary(error)

    def _from_host(self, finds_masked: bool | None = None) -> HostFindings:
        explainer = self.explainer
        # Looking for masked faults changes a loop's rounding, which a long run minds.
        if finds_masked is None:
            is_long = bool(self.failure.bad) and is_long_run(explainer.replay.body)
            finds_masked = self.finds_masked and not is_long
        run_options = RunOptions(
            finds_masked, failed=frozenset(self.failure.bad), patterned=frozenset(self.failure.patterns)
        )
        memory = Memory() if self._memory.logs else self._memory
        findings = HostFindings(
            explainer.replay, explainer.kernels, self.options, self.inputs, memory, run_options
        )
        if finds_masked:
            self._for_masked = findings
        return findings

    def _compiled(self) -> CompiledFindings:
        return CompiledFindings(self.explainer.replay, self.explainer.jit, self.options, self.inputs)

    # Whether a replay is the real run.

    def _intended(self, findings: Findings) -> frozenset[Check]:
        copies = findings.infinite - findings.faulty
        return frozenset(
            c for c, worst in self.failure.bad.items() if worst is Severity.INFINITE and c in copies
        )

    def _differences(self, findings: Findings) -> tuple[list[Check], list[Check]]:
        """Returns the checks that only the real run failed, and those that only the replay did."""
        if self.failure.raised:
            return [], []
        intended, step = self._intended(findings), self.explainer.step
        missed = [c for c in self.failure.bad if c not in findings.faulty and c not in intended]
        extra = [
            c for c in (*step.outputs, *step.alarms) if c in findings.faulty and c not in self.failure.bad
        ]
        return missed, extra

    def _has_same_checks(self, findings: Findings) -> bool:
        return not any(self._differences(findings))

    def _agrees(self, findings: Findings) -> bool:
        """Tells whether the very same elements went bad, and nothing was assumed that need not be."""
        if (
            isinstance(findings, HostFindings)
            and not findings.is_exact
            and self.explainer.replay.body.size <= SHORT_STEP
        ):
            return self.failure.raised
        same = all(
            findings.patterns.get(check, -1) in (real, None) for check, real in self.failure.patterns.items()
        )
        return same and self._has_same_checks(findings)

    # The report.

    def _conclude(self, findings: Findings) -> Explanation:
        replay, intended = self.explainer.replay, self._intended(findings)
        failed = [check for check in self.failure.bad if check not in intended]
        if not failed and not self.finds_masked:
            return Explanation(Report(), intended)
        clock.set_stage("reading the operands")
        missed, extra = self._differences(findings)
        # A fault that only the replay has explains nothing.
        faults = [] if (missed or extra) and len(missed) == len(failed) else findings.faults()
        # `stabilize` would have repaired these slopes, had the value been finite.
        faults.sort(
            key=lambda f: repair_of(f.site.node) == "around" and replay.phases.is_backward(f.site.node)
        )
        origins = tuple(describe(replay, fault) for fault in faults)
        log = self._log_around(faults[0]) if faults else None
        if log and (lanes := [lane for lane in log.lanes if set(lane) <= set(origins[0].index or ())]):
            lane = f"{', '.join(map(str, lanes[0]))} of the vmap"
            origins = (
                dataclasses.replace(origins[0], details={"Lane": lane, **origins[0].details}),
                *origins[1:],
            )
        self.notes += self._loop_notes() if failed and not origins else []
        self._memory.skips.clear()
        if missed or extra:
            self.notes.append(_mismatch(missed, extra, bool(origins)))
        taped = self.inputs.tapes is not None
        self.notes += [*findings.notes, *replay.notes(self.options, taped, bool(origins))]

        def report(origins: tuple[Origin, ...], masked: Any = (), steered: Any = ()) -> Explanation:
            outputs, notes = (
                _paths([RAISED] if self.failure.raised else failed),
                tuple(dict.fromkeys(self.notes)),
            )
            found = Report(outputs=outputs, origins=origins, notes=notes, masked=masked, steered=steered)
            found.first_bad = {} if origins else dict(self.failure.firsts)
            return Explanation(found, intended, log, faults[0].site.node if faults else None)

        if not self.finds_masked:
            self.failure = self.failure._replace(recurs=None)  # It holds the call, and the report holds this.
            return report(
                origins, *(functools.partial(self._later, find) for find in (self._masked, self._steered))
            )
        self._known = report(_suspects(origins, ()) if self.failure.raised else origins)
        masked = self._masked(self.notes.append)
        if self.failure.raised:
            return report(_suspects(origins, masked))
        self._known = report(origins, masked)
        return report(origins, masked, self._steered(self.notes.append))

    def _log_around(self, fault: Fault) -> LoopLog | None:
        """Returns the log of the outermost loop around a fault, if it has any iterations before the fault."""
        loops = fault.site.node.loops() if fault.site.node else []
        log = self._memory.logs.get(loops[0]) if loops else None
        return log if log and log.is_stopped and log.loop.position(log.done) == fault.iteration[0] else None

    def _loop_notes(self) -> list[str]:
        """Says how far the search came in each loop, for a report that has no origin."""
        notes = []
        for node, log in list(self._memory.logs.items()):
            loop = f"The loop{at(self.explainer.replay, node)}"
            if log.is_stopped:
                notes.append(f"{loop} first goes bad in iteration {log.loop.position(log.done)}.")
            elif 0 < log.done < (log.loop.length or 0):
                notes.append(f"{loop} is finite for at least its first {log.done} iterations.")
        return notes

    def _masked(self, complain: Callable[[str], Any]) -> tuple[Origin, ...]:
        clock.set_stage("looking for masked faults")
        try:
            findings = self._for_masked or self._from_host(finds_masked=True)
            return tuple(describe(self.explainer.replay, fault) for fault in findings.masked())
        except Unsuited as reason:
            complain(f"Masked faults were not looked for, as {reason}.")
        except Exception as error:
            complain(f"The search for masked faults failed: {summary(error)}")
        return ()

    def _steered(self, complain: Callable[[str], Any]) -> tuple[Origin, ...]:
        clock.set_stage("looking for NaNs that steered the step")
        replay = self.explainer.replay
        origins: dict[Site, Origin] = {}
        try:
            if not replay.decisions:
                return ()
            findings = self._for_masked or self._from_host(finds_masked=True)
            met = findings.decisions()
            for node, paths in self.explainer.steering(self.inputs, met):
                for occurrence, element in met[node].items():
                    if occurrence.site not in origins:
                        origin = describe(replay, findings.read(occurrence, element))
                        details = {**origin.details, DECIDED: decision_in_words(replay, node, paths)}
                        origins[occurrence.site] = dataclasses.replace(origin, details=details)
                if len(origins) >= MOST_ORIGINS:
                    break
        except Unsuited as reason:
            complain(f"NaNs that steered the step were not looked for, as {reason}.")
        except Exception as error:
            complain(f"The search for NaNs that steered the step failed: {summary(error)}")
        return tuple(origins[site] for site in sorted(origins, key=lambda site: site.number))

    def _later(self, find: Callable[[Callable[[str], Any]], tuple[Origin, ...]]) -> tuple[Origin, ...]:
        complaints: list[str] = []
        self.timer = self.timer.restarted()
        try:
            return self._timed(functools.partial(find, complaints.append))
        except OutOfTime:
            complaints.append(self._out_of_time())
            return ()
        finally:
            for complaint in complaints:
                warnings.warn(complaint, stacklevel=3)


def decision_in_words(replay: Replay, node: Node, paths: Sequence[str]) -> str:
    ends_loop = any(
        level.parent and level.parent.name == "while" and level in level.parent.bodies[0].nodes
        for level in node.lineage()
    )
    what = {"convert_element_type": "a cast to an integer"}.get(node.name, f"`{node.name}`")
    return (
        f"{'the test of a loop' if ends_loop else what}{at(replay, node)}, and so {render.some_paths(paths)}"
    )


def _paths(checks: Iterable[Check]) -> tuple[str, ...]:
    return tuple(check.path for check in checks)


def _suspects(reached: Sequence[Origin], masked: Sequence[Origin]) -> tuple[Origin, ...]:
    """Picks the fault behind an error that the step raised itself.

    A solver rejects a NaN step and pads its results with infinities of its own, so what reaches the
    outputs says little. A fault in the user's code says most.
    """

    def in_user_code(origin: Origin) -> bool:
        inner = [frame for frame in origin.stack if source.package_of(frame) not in source.FRAMEWORKS]
        return origin.phase == "input" or (bool(inner) and inner[-1].file == origin.file)

    computed = [origin for origin in reached if origin.operands and origin.primitive != "select_n"]
    return (*filter(in_user_code, [*reached, *masked]), *computed)[:1]


def _mismatch(missed: list[Check], extra: list[Check], explained: bool) -> str:
    what = f"did not reproduce the fault in {missed[0].path}" if missed else f"also broke {extra[0].path}"
    return (
        f"The replay {what}{', so the origin may be incomplete' if explained else ''}. The step may be "
        "nondeterministic, or the fault may depend on how the compiler fuses and rounds operations."
    )
