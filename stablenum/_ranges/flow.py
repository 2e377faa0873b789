"""Carries a fact about values forward through a program, before it runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from jax.extend import core

from stablenum import _compat
from stablenum._jaxpr.nodes import Body, Node

Fact = TypeVar("Fact")


class Flow(Generic[Fact]):
    """A subclass says what is known of a constant and of a primitive's results. None is no fact.

    Attributes:
      operands: for each primitive, the fact about each of its operands.
      results: for each primitive, the fact about its results.
    """

    def __init__(self) -> None:
        self.operands: dict[Node, list[Fact | None]] = {}
        self.results: dict[Node, Fact | None] = {}

    def constant(self, value: Any, aval: Any) -> Fact | None:
        return None

    def primitive(self, node: Node, given: list[Fact | None]) -> Fact | None:
        raise NotImplementedError

    def run(self, body: Body, given: Sequence[Fact | None]) -> list[Fact | None]:
        known = dict(zip(body.invars, given, strict=True))
        for var, value in zip(body.constvars, body.consts, strict=True):
            known[var] = self.constant(value, var.aval)

        def read(atom: Any) -> Fact | None:
            return self.constant(atom.val, atom.aval) if isinstance(atom, core.Literal) else known[atom]

        for node in body.nodes:
            outs = self._equation(node, list(map(read, node.eqn.invars)))
            known.update(zip(node.eqn.outvars, outs, strict=True))
        return list(map(read, body.outvars))

    def _equation(self, node: Node, given: list[Fact | None]) -> list[Fact | None]:
        if not node.bodies:
            self.operands[node], self.results[node] = given, self.primitive(node, given)
            return [self.results[node]] * len(node.eqn.outvars)
        results = [self.run(body, node.operands_of(body, given)) for body in node.bodies]
        if node.name not in ("scan", "while"):
            return [next(filter(None, facts), None) for facts in zip(*results, strict=True)]
        outs = results[-1]
        start, count = (
            _compat.scan_arity(node.eqn) if node.name == "scan" else (len(given) - len(outs), len(outs))
        )
        again = list(given)
        again[start : start + count] = [
            old or new for old, new in zip(given[start:], outs[:count], strict=False)
        ]
        return outs if again == given else self._equation(node, again)
