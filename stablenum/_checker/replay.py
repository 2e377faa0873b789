"""Runs a failed step again under the tracer, and writes the report."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from stablenum import _finite
from stablenum._checker import origins, shards
from stablenum._checker.program import Program, tracing
from stablenum._checker.report import Origin, Report
from stablenum._jaxpr import source
from stablenum._jaxpr.phases import Phases
from stablenum._mesh import largest, manual_axes
from stablenum._tracer import keys, ledger
from stablenum._tracer.ledger import NEVER, Ledger, Query, Sighting
from stablenum._tracer.trace import Options, Tracer

_MOST_ORIGINS = 8
_MOST_MASKED = 16
# Compiling is most of a replay, and LLVM's optimizer is most of that.
_QUICK_COMPILE = {"xla_backend_optimization_level": 0}


class Evidence(NamedTuple):
    """The result of one run: a row of `Sighting` for each checked output, then for each mark."""

    sightings: Any
    ledger: Ledger

    def seen(self) -> Sighting:
        """Merges the sightings."""
        return Sighting(*self.sightings.max(0))


@jax.tree_util.register_static
class Replay:
    """The tracer over one program. Calling it is a pure JAX function."""

    def __init__(self, program: Program, coarse: bool = False, raised: bool = False) -> None:
        self.program = program
        self.options = Options({name: program.allow_inf[name] for name in program.marks}, coarse, raised)
        self.phases = Phases(program.body)
        self.sites: list[ledger.Site] = []
        self.doubts: list[str] = []

    def __call__(self, query: Query, arrays: Sequence[Any], tapes: Any) -> Evidence:
        program = self.program
        tracer = Tracer(program.body, self.phases, query, self.options, tapes)
        outs = tracer.run(program.body, list(map(tracer.argument, arrays, program.input_paths)))
        rows = [
            ledger.sight(*tracer.seal(outs[i]), query.focus, program.allow_inf[path])
            for i, path in zip(program.outputs, program.paths, strict=False)
        ]
        tracer.settle()
        sightings = jnp.concatenate([*(row[None] for row in rows), tracer.state.marks])
        if axes := manual_axes():
            tracer.merge(axes)
        self.sites, self.doubts = tracer.sites, list(tracer.doubts)
        return Evidence(largest(sightings, axes), tracer.state)

    @property
    def rows(self) -> list[str]:
        return [*self.program.paths[: len(self.program.outputs)], *self.program.marks]

    def describe(self, evidence: Evidence, curable: bool = False) -> Origin | None:
        return origins.describe(self.sites, self.phases, evidence.ledger, curable)

    def caveats(self, evidence: Evidence) -> list[str]:
        notes = list(self.doubts)
        if self.options.coarse:
            notes.append("The tracer followed whole arrays, so it may blame a harmless NaN beside the guilty one.")
        if evidence.ledger.blurred >= 0 and (node := self.sites[evidence.ledger.blurred].node):
            notes.append(
                f"The fault passed through `{node.name}`, whose elements the tracer cannot follow one by one. "
                "Another fault that entered it could be the guilty one."
            )
        if evidence.ledger.clock >= keys.LAST - len(self.sites):
            notes.append("A loop ran too long for the tracer to tell its late iterations apart.")
        return notes


class Verdict(NamedTuple):
    report: Report
    intended: frozenset[str] = frozenset()  # Outputs whose infinities are mere copies.


class Investigator:
    """Explains the failures of one program. It compiles each kind of replay once."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._replays: dict[tuple[bool, bool, bool], tuple[Replay, Callable[..., Evidence]]] = {}
        self._layouts: dict[Any, Any] = {}

    def _runner(self, arrays: Sequence[Any], quick: bool, coarse: bool, raised: bool) -> Any:
        if (kind := (quick, coarse, raised)) not in self._replays:
            replay = Replay(with_module_names(self.program, arrays), coarse, raised)
            options = _QUICK_COMPILE if quick else None
            self._replays[kind] = replay, jax.jit(replay.__call__, compiler_options=options)
        return self._replays[kind]

    def explain(self, arrays: Sequence[Any], tapes: Any, grades: dict[str, int] | None) -> Verdict:
        """Finds the origins of the outputs in `grades`. None means that the step raised and has no outputs.

        This never raises: what goes wrong in here must not hide the user's failure.
        """
        failed, notes = tuple(grades or ()), []
        if any(isinstance(atom.aval, jax.ref.AbstractRef) for atom in self._given()):
            notes.append("The step changes a `jax.Ref` in place, so it cannot be replayed. Pass arrays instead.")
            return Verdict(Report(outputs=failed, notes=tuple(notes)))
        partial = None
        for quick, coarse in [(True, False)] * (jax.default_backend() == "cpu") + [(False, False), (False, True)]:
            if (coarse and partial) or (notes and not coarse):
                continue
            try:
                replay, compiled = self._runner(arrays, quick, coarse, grades is None)
                inquiry = _Inquiry(replay, lambda query, run=compiled: run(query, arrays, tapes))
                verdict, faithful = inquiry.conclude(grades)
            except Exception as error:
                kind = "coarse" if coarse else "element-level"
                notes.append(f"The {kind} replay failed: {type(error).__name__}: {_first_line(error)}")
                continue
            report = dataclasses.replace(verdict.report, notes=(*notes, *verdict.report.notes))
            partial = verdict._replace(report=self._with_shard(report, inquiry, arrays))
            if faithful:
                break
        return partial or Verdict(Report(outputs=failed, notes=tuple(notes)))

    def _given(self) -> list[Any]:
        jaxpr = self.program.body.jaxpr
        return [*jaxpr.invars, *jaxpr.constvars]

    def _with_shard(self, report: Report, inquiry: _Inquiry, arrays: Sequence[Any]) -> Report:
        origin, site = report.origin, inquiry.first_site
        if origin is None or site is None or origin.shard or not origin.index:
            return report
        if site not in self._layouts:
            self._layouts[site] = shards.sharding_at(inquiry.replay.program, site, arrays)
        shard = origins.shard_of(self._layouts[site], origin.shape, origin.index)
        return dataclasses.replace(report, origins=(dataclasses.replace(origin, shard=shard), *report.origins[1:]))


def with_module_names(program: Program, arrays: Sequence[Any]) -> Program:
    """Traces an NNX step again with a named scope for each module, which NNX does not open by itself."""
    if program.layout.fill(arrays).graph is None:
        return program
    try:
        traced = tracing(program.fn, name_modules=True).trace(program.layout, list(arrays))
        named = Program(program.fn, traced, program.layout, program.policy)
    except Exception:  # Scopes are a courtesy. The plain trace still gives the line.
        return program
    return named if named.paths == program.paths else program


def _first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), "")[:300]


class _Inquiry:
    """The runs that one report needs."""

    def __init__(self, replay: Replay, run: Callable[[Query], Evidence]) -> None:
        self.replay, self._run = replay, functools.cache(lambda *query: jax.device_get(run(Query(*map(np.int32, query)))))
        self.overview = self._run(-1, 0, -1)
        self.curable = not self.overview.seen().hard
        self.first_site: ledger.Site | None = None
        self.notes: list[str] = []

    def _examine(self, time: int, after: int = NEVER) -> Evidence:
        """Returns a run whose record is of an element that reached an output, if any did."""
        evidence = self._run(time, 0, after)
        seen = evidence.seen()
        self.curable &= not seen.hard
        if seen.element and (element := keys.decode(seen.element)) != evidence.ledger.record.element:
            return self._run(time, element, after)
        return evidence

    def _origins(self) -> dict[int, Evidence]:
        found: dict[int, Evidence] = {}
        later = self.overview.seen().later
        for _ in range(_MOST_ORIGINS):
            if later:
                evidence = self._examine(keys.decode(later))
                found.setdefault(int(evidence.ledger.record.site), evidence)
                later = evidence.seen().later
        return found

    def _masked(self, known: dict[int, Evidence]) -> list[Origin]:
        masked, (site, time) = [], self.overview.ledger.following
        for _ in range(_MOST_MASKED + len(known)):
            if site == NEVER:
                break
            evidence = self._run(time, 0, site)
            seen, origin = evidence.seen(), self.replay.describe(evidence)
            self.curable &= not seen.hard
            # An infinite input is a mask or a bound, and harmless unless it reaches an output.
            if origin and site not in known and not seen.element:
                masked += [origin] * (origin.phase != "input" or origin.value != origin.value)
            site, time = evidence.ledger.following
        if site != NEVER:
            self.notes.append(f"The search for masked faults stopped after {_MOST_MASKED}.")
        return masked

    def conclude(self, grades: dict[str, int] | None) -> tuple[Verdict, bool]:
        """Returns the verdict, and whether the replay gave the same bad outputs as the real run."""
        rows = dict(zip(self.replay.rows, (Sighting(*row) for row in self.overview.sightings), strict=False))
        real = grades or {}
        intended = frozenset(
            path
            for path, grade in real.items()
            if grade == rows[path].grade == _finite.INFINITE and keys.kind_of(rows[path].key) in (keys.WRITTEN, keys.CARRIED)
        )
        failed = tuple(path for path in real if path not in intended)
        if real and not failed and "skip" not in self.replay.program.marks.values():
            return Verdict(Report(), intended), True
        missed = [path for path in failed if not rows[path].later]
        extra = [p for p in self.replay.program.paths if rows[p].later and p not in real and grades is not None]

        found = self._origins()
        masked = self._masked(found)
        described = [(evidence, self.replay.describe(evidence, self.curable)) for evidence in found.values()]
        reached = [origin for _, origin in described if origin]
        first = next((evidence for evidence, origin in described if origin), self.overview)
        self.first_site = self.replay.sites[first.ledger.record.site] if reached else None
        if grades is None:
            reached = _suspects(reached, masked)
            self.first_site = None
        if missed or extra:
            self.notes.append(_mismatch(missed, extra, bool(reached)))
            # A fault that only the replay has explains nothing.
            if len(missed) == len(failed) and (extra or failed):
                reached, masked = [], [*reached, *masked] if failed else masked
        notes = (*self.notes, *self.replay.caveats(first))
        report = Report(outputs=failed, origins=tuple(reached), masked=tuple(masked), notes=notes)
        return Verdict(report, intended), not missed and not extra


def _suspects(reached: list[Origin], masked: list[Origin]) -> list[Origin]:
    """Picks the fault behind an error that the step raised itself.

    A solver rejects a NaN step and pads its results with infinities of its own, so what reaches the
    outputs says little. A fault in the user's code says most.
    """

    def in_user_code(origin: Origin) -> bool:
        inner = [frame for frame in origin.stack if source.package_of(frame) not in source.FRAMEWORKS]
        return origin.phase == "input" or (bool(inner) and inner[-1].file == origin.file)

    candidates = [*filter(in_user_code, [*reached, *masked]), *(o for o in reached if o.primitive and o.operands and "returned" not in o.cause)]
    return candidates[:1]


def _mismatch(missed: list[str], extra: list[str], explained: bool) -> str:
    what = f"did not reproduce the fault in {missed[0]}" if missed else f"also broke {extra[0]}"
    return (
        f"The replay {what}{', so the origin may be incomplete' if explained else ''}. The step may be "
        "nondeterministic, or the fault may depend on how the compiler fuses and rounds operations."
    )
