"""The tracer's two passes over one program, as pure JAX functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from stablenum._checker import origins
from stablenum._checker.program import Program, tracing
from stablenum._checker.report import Origin
from stablenum._jaxpr.nodes import Body, Node
from stablenum._jaxpr.phases import Phases
from stablenum._mesh import largest, manual_axes
from stablenum._tracer import keys
from stablenum._tracer.examine import Examination, Reading, Record, Target
from stablenum._tracer.survey import Log, Query, Sighting, Survey
from stablenum._tracer.walk import Options, Site


class Evidence(NamedTuple):
    """The result of one survey: a row of `Sighting` for each checked output, then for each mark."""

    sightings: Any
    log: Log

    def seen(self) -> Sighting:
        """Merges the sightings."""
        return Sighting(*self.sightings.max(0))

    def target(self, anytime: bool = False) -> Target:
        """Points at the element in focus that reached an output, or at the first if none did."""
        element = self.seen().element
        return Target(
            self.log.site, (element > 0) * keys.decode(element), self.log.iteration, np.bool_(anytime)
        )


@jax.tree_util.register_static
class Replay:
    """Tracing `survey` and `examine` fills in the tables that `describe` reads."""

    def __init__(self, program: Program, options: Options = Options()) -> None:  # noqa: B008 (it is frozen)
        self.program, self.options = program, options
        self.body = Body(program.plain, expand=True)
        self.phases = Phases(self.body)
        self.sites: list[Site] = []
        self.rows = [*program.paths[: len(program.outputs)], *program.marks]
        self._doubts: list[str] = []
        self._readings: dict[Site, tuple[Reading, list[Node]]] = {}
        self._shardings: dict[Site, Any] = {}

    def survey(
        self, query: Query, arrays: Sequence[Any], tapes: Any, census: bool = False, clean: bool = False
    ) -> Evidence:
        """`clean` promises that the arguments are finite, which saves compiling their keys."""
        program = self.program
        marks = {name: program.allow_inf[name] for name in program.marks}
        survey = Survey(self.body, self.phases, self.options, tapes, query, marks, census, clean)
        outs = survey.start(arrays)
        rows = [
            survey.sight(outs[i], program.allow_inf[path])[None]
            for i, path in zip(program.outputs, self.rows, strict=False)
        ]
        survey.drop([out for i, out in enumerate(outs) if i not in program.outputs])
        survey.settle()
        self.sites, self._doubts = survey.sites, list(survey.doubts)
        return largest(Evidence(jnp.concatenate([*rows, survey.state.marks]), survey.state), manual_axes())

    def examine(
        self,
        sites: frozenset[Site],
        target: Target,
        arrays: Sequence[Any],
        tapes: Any,
        shardings: bool = False,
    ) -> Record:
        """With `shardings`, it also asks the compiler how it shards the sites, which a jaxpr may not say."""
        numbers = {site: number for number, site in enumerate(self.sites) if site in sites}
        on_sharding = self._shardings.__setitem__ if shardings else None
        examination = Examination(self.body, self.phases, self.options, tapes, target, numbers, on_sharding)
        examination.read_sites(arrays)
        if axes := manual_axes():
            examination.merge(axes)
        self._readings |= {
            site: (reading, examination.underflows) for site, reading in examination.readings.items()
        }
        return examination.state

    def describe(
        self, number: int, record: Record, turned: Site | None = None, curable: bool = False
    ) -> Origin:
        site = self.sites[number]
        reading, underflows = self._readings[site]
        argument = self.program.input_paths[site.slot] if site.kind == "argument" else ""
        underflow = underflows[record.underflow - 1] if record.underflow else None
        finding = origins.Finding(
            site, reading, record, argument, underflow, turned, self._shardings.get(site), curable
        )
        return origins.describe(finding, self.phases)

    def caveats(self, evidence: Evidence) -> list[str]:
        notes = list(self._doubts)
        if self.options.coarse:
            notes.append(
                "The tracer followed whole arrays, so it may blame a harmless NaN beside the real one."
            )
        if evidence.log.blurred >= 0 and (node := self.sites[evidence.log.blurred].node):
            notes.append(
                f"The fault passed through `{node.name}`, whose elements the tracer cannot follow. "
                "Another fault that entered it could be the guilty one."
            )
        if self.is_saturated(evidence):
            notes.append("A loop ran too long for the tracer to order the faults in its late iterations.")
        return notes

    def is_saturated(self, evidence: Evidence) -> bool:
        return evidence.log.clock >= keys.LAST - len(self.sites)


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
