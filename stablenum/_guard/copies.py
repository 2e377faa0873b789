"""Tells, with no run, whether an infinity in a result could be a mere copy of one that is meant."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from jax.extend import core

from stablenum import _compat
from stablenum._finite import Severity, read_severities
from stablenum._jaxpr.nodes import Body, Node
from stablenum._jaxpr.sites import Sites, holds_floats, keeps_severity
from stablenum._step.traced import Check, TracedStep

Place = tuple[Body, Any]  # A variable or a literal, and the body that it stands in.


@dataclasses.dataclass
class Sources:
    """Where an infinity in one checked array can come from.

    Attributes:
      computed: whether an operation can have made it, which is a fault.
      written: whether it can be a constant of the user's.
      arguments: the arguments that it can be a copy of.
      opaque: whether it passes through an operation of which nothing is known.
      nodes: the operations on the way, and those around them.
    """

    computed: bool = False
    written: bool = False
    arguments: set[int] = dataclasses.field(default_factory=set)
    opaque: bool = False
    nodes: set[Node] = dataclasses.field(default_factory=set)


class Copies:
    """The sources of the checks of one step."""

    def __init__(self, step: TracedStep) -> None:
        self._step, self.sites = step, Sites(step.body)
        bodies = [step.body, *(body for node in step.nodes for body in node.bodies)]
        self._homes = {node: body for body in bodies for node in body.nodes}
        self._known: dict[Check, Sources] = {}

    def sources(self, check: Check) -> Sources:
        if check not in self._known:
            self._known[check] = self._search(check)
        return self._known[check]

    def _search(self, check: Check) -> Sources:
        found, seen, step = Sources(), set(), self._step
        marks = [node for node in step.marks if node.eqn.params["name"] == check.path]
        waiting = [(self._homes[node], node.eqn.invars[0]) for node in marks if check.kind == "watch"]
        if check.kind == "output":
            waiting = [(step.body, step.body.outvars[check.position])]
        found.computed = not waiting
        while waiting:
            body, atom = waiting.pop()
            if (body, id(atom)) not in seen and holds_floats(atom.aval):
                seen.add((body, id(atom)))
                waiting += self._before(body, atom, found)
        return found

    def _before(self, body: Body, atom: Any, found: Sources) -> Iterator[Place]:
        """Yields the places that `atom` can be a copy of, and notes in `found` where the way ends."""
        if isinstance(atom, core.Literal) or atom in body.constvars:
            value = atom.val if isinstance(atom, core.Literal) else body.consts[body.constvars.index(atom)]
            found.written |= read_severities([value]) != [Severity.FINITE]
            if body.parent and (self.sites.returned[body] or "constant" in self.sites.constants[body.parent]):
                found.computed = True
        elif node := body.producers.get(atom):
            found.nodes.update(node.lineage())
            yield from self._operands(body, node, node.eqn.outvars.index(atom), found)
        elif body.parent is None:
            found.arguments.add(body.invars.index(atom))
        else:
            node, position = body.parent, body.invars.index(atom)
            yield self._homes[node], node.operands_of(body)[position]
            if node.name in ("scan", "while"):
                fixed = _compat.scan_arity(node.eqn)[0] if node.name == "scan" else None
                slot = position - (len(body.invars) - len(node.eqn.outvars) if fixed is None else fixed)
                if 0 <= slot < (len(node.eqn.outvars) if fixed is None else _compat.scan_arity(node.eqn)[1]):
                    yield node.bodies[-1], node.bodies[-1].outvars[slot]

    def _operands(self, body: Body, node: Node, slot: int, found: Sources) -> Iterator[Place]:
        constants = self.sites.constants[node]
        found.computed |= "constant" in constants
        if node.name == "while":
            yield body, node.eqn.invars[slot - len(node.eqn.outvars)]
            yield node.bodies[1], node.bodies[1].outvars[slot]
        elif node.bodies:
            yield from ((inner, inner.outvars[slot]) for inner in node.bodies)
        elif passes_copies(node, constants):
            found.computed |= bool(self.sites.results[node])
            found.written |= node.name == "gather" and bool(self.sites.results[node])
            yield from ((body, operand) for operand in node.eqn.invars)
        else:
            found.computed = True
            found.opaque |= not node.op.flow or node.op.flow == "variadic"


def passes_copies(node: Node, constants: tuple[str | None, ...]) -> bool:
    """Tells whether an infinite result can be an operand's, as it is in `inf * ones` too."""
    writes = node.name in ("mul", "add", "sub") and "written" in constants
    return node.op.copies or keeps_severity(node) or writes
