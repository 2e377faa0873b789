"""Tells, with no run, whether an infinity in a result could be a mere copy of an intended one."""

from __future__ import annotations

import dataclasses

from stablenum._finite import Severity, read_severities
from stablenum._jaxpr import dataflow
from stablenum._jaxpr.dataflow import Place
from stablenum._jaxpr.nodes import Node
from stablenum._jaxpr.sites import Sites, holds_floats, keeps_severity
from stablenum._step.traced import Check, TracedStep


@dataclasses.dataclass
class InfinitySources:
    """Where an infinity in one checked array can come from.

    Attributes:
      computed: whether an operation can have produced it, which is a fault.
      written: whether it can be a constant of the user's.
      arguments: the arguments that it can be a copy of.
      nodes: the operations on the way, and those around them.
    """

    computed: bool = False
    written: bool = False
    arguments: set[int] = dataclasses.field(default_factory=set)
    nodes: set[Node] = dataclasses.field(default_factory=set)


class Copies:
    """The sources of the checks of one step."""

    def __init__(self, step: TracedStep) -> None:
        self._step, self.sites = step, Sites(step.body)
        self._known: dict[Check, InfinitySources] = {}

    def sources(self, check: Check) -> InfinitySources:
        if check not in self._known:
            starts = self._step.places(check)
            found = InfinitySources(computed=not starts)
            for place in dataflow.backward(starts, self._copied_from):
                self._note(place, found)
            self._known[check] = found
        return self._known[check]

    def _copied_from(self, place: Place) -> list[Place]:
        if (node := place.producer) is None or node.bodies:
            return dataflow.passed_from(place)
        may_copy = passes_copies(node, self.sites.constants[node]) or is_opaque(node)
        return [source for source in dataflow.operands(node) if may_copy and holds_floats(source.atom.aval)]

    def _note(self, place: Place, found: InfinitySources) -> None:
        sites, body = self.sites, place.body
        if place.is_constant:
            found.written |= read_severities([place.constant]) != [Severity.FINITE]
            if body.parent and (sites.returned[body] or "constant" in sites.constants[body.parent]):
                found.computed = True
        elif node := place.producer:
            found.nodes.update(node.lineage())
            found.written |= node.name == "gather" and bool(sites.results[node])
            is_copy = node.bodies or (passes_copies(node, sites.constants[node]) and not sites.results[node])
            found.computed |= "constant" in sites.constants[node] or not is_copy
        elif place.argument is not None:
            found.arguments.add(place.argument)


def is_opaque(node: Node) -> bool:
    """Tells a custom kernel or the like, which may copy an infinity or produce one."""
    return not node.bodies and node.op.flow in ("", "variadic") and not node.op.copies


def passes_copies(node: Node, constants: tuple[str | None, ...]) -> bool:
    """Tells whether an infinite result can be an operand's, as it is in `inf * ones` too."""
    writes = node.name in ("mul", "add", "sub") and "written" in constants
    return node.op.copies or keeps_severity(node) or writes
