"""Finds the operations that a loss scale multiplies.

Not every backward one is: the factor `0.5 / sqrt(x)` is needed only by the derivative, and is the same at any
scale.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from stablenum import _compat
from stablenum._jaxpr import phases, source
from stablenum._jaxpr.dataflow import Forward
from stablenum._jaxpr.nodes import Aval, Body, Node, Value
from stablenum._jaxpr.sites import holds_floats
from stablenum._primitives import Kind

_COTANGENT, _ONE = "a cotangent", "the number 1, with which `jax.grad` begins"


class _Cotangents(Forward[str | None]):
    def __init__(self) -> None:
        self.scaled: set[Node] = set()

    def join(self, facts: Sequence[str | None]) -> str | None:
        return next(filter(None, facts), None)

    def constant(self, value: Value, aval: Aval) -> str | None:
        return _ONE if holds_floats(aval) and not aval.ndim and np.asarray(value) == 1 else None

    def primitive(self, node: Node, facts: list[str | None]) -> list[str | None]:
        if fact := self._result(node, facts):
            self.scaled.add(node)
        return [fact] * len(node.eqn.outvars)

    def _result(self, node: Node, given: list[str | None]) -> str | None:
        if not phases.is_in_last_transposition(node):
            return None
        if not any(holds_floats(var.aval) for var in node.eqn.outvars):
            return None
        if _COTANGENT in given or not _is_in_backward_rule(node):
            return _COTANGENT
        # A `custom_vjp` rule computes local derivatives too, and may be the first to get a cotangent.
        return _COTANGENT if _ONE in given and (node.name == "mul" or node.op.kind is Kind.MOVE) else None


def _is_in_backward_rule(node: Node) -> bool:
    frames = (frame for level in node.lineage() for frame in source.own_frames(level))
    return any(_compat.is_custom_vjp_frame(frame.function) for frame in frames)


def scaled_by_loss(body: Body) -> set[Node]:
    flow = _Cotangents()
    flow.run(body, [None] * len(body.invars))
    return flow.scaled
