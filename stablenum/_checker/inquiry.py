"""Drives the replay from the host, run by run, and writes the report."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from stablenum import _finite
from stablenum._checker.program import Program
from stablenum._checker.replay import Evidence, Replay, with_module_names
from stablenum._checker.report import Origin, Report
from stablenum._jaxpr import source
from stablenum._jaxpr.pieces import Piecewise
from stablenum._tracer import keys
from stablenum._tracer.survey import Query, Sighting
from stablenum._tracer.walk import Options, Site
from stablenum._tree import inexact_leaves

_MOST_ORIGINS = 8
_MOST_MASKED = 16
_MOST_WHOLE = 1000  # Equations. A longer step is replayed in pieces.
# Compiling is most of a replay's time. Less optimized code may round differently, and is then not trusted.
_QUICK_COMPILE = {"xla_backend_optimization_level": 1, "xla_disable_hlo_passes": "constant_folding"}


class Verdict(NamedTuple):
    report: Report
    intended: frozenset[str] = frozenset()  # Outputs whose infinities are mere copies.


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Lifts, in this thread, the user's settings that would stop our own NaNs and transfers."""
    with jax.debug_nans(False), jax.debug_infs(False), jax.transfer_guard("allow"):
        yield


class _Compiled:
    """A replay and its executables. With a `sharding` they are compiled in pieces."""

    def __init__(self, program: Program, options: Options, quick: bool, sharding: Any) -> None:
        self.replay = Replay(program, options)
        jit: Any = functools.partial(jax.jit, compiler_options=_QUICK_COMPILE if quick else None)
        jit = functools.partial(Piecewise, sharding=sharding, jit=jit) if sharding else jit
        self.survey = jit(self.replay.survey, static_argnums=(3, 4))
        self.examine = jit(self.replay.examine, static_argnums=(0, 4))


class Investigator:
    """Explains the failures of one program. It compiles each kind of replay once."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._named: Program | None = None
        self._compiled: dict[tuple[Options, bool], _Compiled] = {}

    def explain(
        self, arrays: Sequence[Any], tapes: Any, grades: dict[str, int] | None, census: bool
    ) -> Verdict:
        """Finds the origins of the outputs in `grades`. None means that the step raised and has no outputs.

        This never raises: what goes wrong in here must not hide the user's failure.
        """
        failed, notes = tuple(grades or ()), []
        jaxpr = self.program.body.jaxpr
        if any(isinstance(var.aval, jax.ref.AbstractRef) for var in (*jaxpr.invars, *jaxpr.constvars)):
            notes.append(
                "The step changes a `jax.Ref` in place, so it cannot be replayed. Pass arrays instead."
            )
            return Verdict(Report(outputs=failed, notes=tuple(notes)))
        best = None
        attempts = [(True, False)] * (jax.default_backend() == "cpu") + [(False, False), (False, True)]
        for quick, coarse in attempts:
            if (coarse and best) or (notes and not coarse):
                continue
            try:
                compiled = self._compile(arrays, Options(coarse, grades is None, fuses=not quick), quick)
                best, faithful = _Inquiry(compiled, arrays, tapes, census, notes).conclude(grades)
            except Exception as error:
                notes.append(_failure("coarse replay" if coarse else "element-level replay", error))
            else:
                if faithful:
                    break
        return best or Verdict(Report(outputs=failed, notes=tuple(notes)))

    def _compile(self, arrays: Sequence[Any], options: Options, quick: bool) -> _Compiled:
        if (options, quick) not in self._compiled:
            self._named = self._named or with_module_names(self.program, arrays)
            sharding = _single_device(self.program, arrays) if len(self.program.nodes) > _MOST_WHOLE else None
            self._compiled[options, quick] = _Compiled(self._named, options, quick, sharding)
        return self._compiled[options, quick]


def _single_device(program: Program, arrays: Sequence[Any]) -> Any:
    """Returns a sharding for all pieces of the program, or None if it must stay whole.

    Shardings are inferred across a whole program, and a `jax.Ref` cannot leave the one that made it.
    """
    made = [var.aval for node in program.nodes for var in node.eqn.outvars]
    if program.holds("shard_map") or not all(
        isinstance(aval, jax.core.ShapedArray) and aval.sharding.mesh.empty for aval in made
    ):
        return None
    bodies = [program.body, *(body for node in program.nodes for body in node.bodies)]
    given = [arrays, [body.consts for body in bodies], [[*n.eqn.params.values()] for n in program.nodes]]
    found = [x.sharding if isinstance(x, jax.Array) else x for x in jax.tree.leaves(given)]
    shardings = {x for x in found if isinstance(x, jax.sharding.Sharding)}
    only = shardings.pop() if len(shardings) == 1 else None
    return None if isinstance(only, jax.NamedSharding) else only


def summary(error: BaseException | None) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')[:300]}"


def _failure(what: str, error: Exception) -> str:
    return f"The {what} failed: {summary(error)}"


class _Inquiry:
    """The runs that one report needs. With `census`, the first executable finds masked faults too."""

    def __init__(
        self, compiled: _Compiled, arrays: Sequence[Any], tapes: Any, census: bool, notes: list[str]
    ) -> None:
        self.compiled, self.replay, self.census = compiled, compiled.replay, census
        self.arrays, self.tapes, self.notes = arrays, tapes, list(notes)
        self.pace = 1
        self.clean = not any(
            _finite.read_grades(
                inexact_leaves(list(arrays)) + [x for x in arrays if isinstance(x, (float, complex))]
            )
        )
        self.overview = self._survey(-1)
        if self.replay.is_saturated(self.overview) and keys.decode(self.overview.seen().later) == keys.LAST:
            self.notes += self.replay.caveats(self.overview)[-1:]
            self.pace = 0
            self.overview = self._survey(-1)

    def _survey(self, focus: Any, *, census: bool = False, **changes: Any) -> Evidence:
        query = Query(np.int32(focus), np.int32(0 if census else self.pace), **changes)
        return jax.device_get(
            self.compiled.survey(query, self.arrays, self.tapes, census or self.census, self.clean)
        )

    def _reached(self) -> dict[int, Evidence]:
        """Returns a run in focus for each origin, by its time."""
        found: dict[int, Evidence] = {}
        later = self.overview.seen().later
        while later and len(found) < _MOST_ORIGINS:
            time = int(keys.decode(later))
            found[time] = self._survey(time)
            later = found[time].seen().later
        return found

    def _turned(self, time: int, known: Sequence[int]) -> Site | None:
        """Finds where the infinity born at `time` became NaN: it is blamed once the infinity is pardoned."""
        later = self._survey(time, blame=keys.NONE).seen().later
        if not later or (turn := int(keys.decode(later))) in known:
            return None
        number = self._survey(turn).log.site if self.overview.log.clock else turn
        return self.replay.sites[number] if number >= 0 else None

    def _describe(self, runs: list[Evidence], anytime: bool, **first: Any) -> list[Origin]:
        replay = self.replay
        runs = list({int(run.log.site): run for run in reversed(runs) if run.log.site >= 0}.values())
        runs.reverse()
        sites = frozenset(replay.sites[run.log.site] for run in runs)
        examine = functools.partial(self.compiled.examine, sites)
        records = [
            jax.device_get(examine(run.target(anytime), self.arrays, self.tapes, self._is_sharded()))
            for run in runs
        ]
        return [
            replay.describe(run.log.site, record, **(first if run is runs[0] else {}))
            for run, record in zip(runs, records, strict=True)
        ]

    def _is_sharded(self) -> bool:
        given = [x.sharding for x in self.arrays if isinstance(x, jax.Array)]
        given += [s for node in self.replay.program.nodes for s in node.eqn.params.get("in_shardings", ())]
        return any(isinstance(s, jax.NamedSharding) and s.mesh.size > 1 and s.mesh.auto_axes for s in given)

    def masked(self) -> tuple[Origin, ...]:
        runs: list[Evidence] = []
        dropped = self._survey(-1, census=True).log.dropped
        for _ in range(_MOST_MASKED + _MOST_ORIGINS):
            if dropped and len(runs) < _MOST_MASKED:
                run = self._survey(keys.decode(dropped), census=True, blame=keys.FAULT | keys.NAN)
                site, dropped = self.replay.sites[run.log.site], run.log.dropped
                if not run.seen().element and not _is_deliberate(site):
                    runs.append(run)
        found = self._describe(runs, anytime=True)
        # An infinite input is a mask or a bound.
        return tuple(o for o in found if o.count and (o.phase != "input" or o.value != o.value))

    @undisturbed()
    def _masked_or_none(self) -> tuple[Origin, ...]:
        try:
            return self.masked()
        except Exception as error:
            warnings.warn(_failure("search for masked faults", error), stacklevel=4)
            return ()

    def conclude(self, grades: dict[str, int] | None) -> tuple[Verdict, bool]:
        """Returns the verdict, and whether the replay gave the same bad outputs as the real run."""
        program, real = self.replay.program, grades or {}
        rows = dict(zip(self.replay.rows, (Sighting(*row) for row in self.overview.sightings), strict=False))
        intended = frozenset(
            p for p, grade in real.items() if grade == _finite.INFINITE and rows[p].key and not rows[p].later
        )
        failed = tuple(path for path in real if path not in intended)
        if not failed and not self.census:
            return Verdict(Report(), intended), True
        missed = [path for path in failed if not rows[path].later]
        extra = [
            path for path in program.paths if rows[path].later and path not in real and grades is not None
        ]

        # A fault that only the replay has explains nothing.
        runs = {} if (missed or extra) and len(missed) == len(failed) else self._reached()
        first = next(iter(runs.values()), self.overview)
        became_nan = runs and first.seen().key >= keys.NAN
        turned = self._turned(next(iter(runs)), list(runs)) if became_nan else None
        curable = (
            runs
            and not self.overview.seen().hard
            and not self._survey(-1, ranking=keys.BY_REPAIR).seen().hard
        )
        reached = self._describe(list(runs.values()), not self.pace, turned=turned, curable=curable)
        if missed or extra:
            self.notes.append(_mismatch(missed, extra, bool(reached)))
        notes = tuple(dict.fromkeys([*self.notes, *self.replay.caveats(first)]))
        if grades is None:
            return Verdict(Report(origins=_suspects(reached, self.masked()), notes=notes)), True
        masked = self.masked() if self.census else self._masked_or_none
        return Verdict(
            Report(outputs=failed, origins=tuple(reached), notes=notes, masked=masked), intended
        ), not missed and not extra


def _is_deliberate(site: Site) -> bool:
    """Libraries keep NaN literals for cases that do not arise, and our safe functions drop overflows."""
    return site.kind == "constant" or any(
        source.package_of(f) == "stablenum" and "_optax" not in f.file for f in source.stack(site.node)
    )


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


def _mismatch(missed: list[str], extra: list[str], explained: bool) -> str:
    what = f"did not reproduce the fault in {missed[0]}" if missed else f"also broke {extra[0]}"
    return (
        f"The replay {what}{', so the origin may be incomplete' if explained else ''}. The step may be "
        "nondeterministic, or the fault may depend on how the compiler fuses and rounds operations."
    )
