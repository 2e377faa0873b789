"""Evaluates a derivative again at the point, so that nothing leaks from a value that was discarded."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from stablenum import _compat
from stablenum._jaxpr.effects import quiet_branch
from stablenum._jaxpr.evaluate import Evaluator
from stablenum._jaxpr.nodes import REPAIR_SCOPE, Node
from stablenum._stabilize import effects, products, scopes
from stablenum._stabilize.analysis import May, Traced
from stablenum._stabilize.pairs import Box
from stablenum._stabilize.precision import bind_promoted, is_half, promoted, rounded
from stablenum._stabilize.program import Evaluation
from stablenum._stabilize.rules import Arrays, floats


class Rerun(Evaluator):
    """Runs a derivative at the point alone, with its leaks stopped."""

    def __init__(self, traced: Traced, state: Any = ()) -> None:
        super().__init__(state)
        self._traced = traced

    def outcome(self, args: Sequence[Box]) -> Evaluation:
        return self._traced.structure.unflatten(self.run(self._traced.body, args))

    def lift(self, value: Any) -> jax.Array:
        return promoted(value)

    def equation(self, node: Node, boxes: list[Box]) -> list[Box]:
        # The outermost `stabilize` repairs for all, so those inside it keep their plain results.
        if node.name == "cond" and (REPAIR_SCOPE, False) in _compat.name_stack(node.eqn):
            return self.run(node.bodies[0], boxes[1:])
        if node.name in ("stablenum_leave", "stablenum_singular") or effects.only_reports(node):
            return boxes[: len(node.eqn.outvars)]
        if quiet := quiet_branch(node):
            return self.run(quiet, boxes[1:])
        return super().equation(node, boxes)

    def primitive(self, node: Node, boxes: list[Any]) -> list[Box]:
        if node.name == "and" and scopes.is_in(node, scopes.NO_DERIVATIVE):
            return [jnp.zeros_like(bind_promoted(node, boxes)[0])]
        return [*self._rounded(node, self._apply(node, boxes, {}))]

    def _tangents(self, node: Node) -> list[bool]:
        return [May.BE_TANGENT in fact for fact in self._traced.facts[node]]

    def _apply(self, node: Node, operands: Arrays, flat: dict[int, jax.Array]) -> Arrays:
        tangents, slopes = self._tangents(node), self._traced.slopes(node)
        if slopes or (any(tangents) and products.is_product(node)):
            # Loss scaling must see a cotangent that has overflowed, even beside a zero slope.
            factors = [0] if node.name == "div" else [0, 1]
            absorbing = [i for i in factors if tangents[i] or not self._traced.is_gradient]
            constant = [i for i in slopes if i not in flat and self._traced.may_be_singular(node, i)]
            flat = flat | {i: products.singular(node, i, operands[i]) for i in constant}
            return [products.multiply(node, operands, slopes, absorbing, flat)]
        if node.name in ("add", "sub", "select_n") and any(tangents) and _is_in_forward_rule(node):
            # A rule is linear, so a term with no tangent is a slope times a zero that JAX has filled in.
            pairs = zip(operands, tangents, strict=True)
            operands = [
                x if keeps or not floats([x]) else jnp.where(jnp.isnan(x), 0, x) for x, keeps in pairs
            ]
        return bind_promoted(node, operands)

    def _rounded(self, node: Node, outs: Arrays) -> Arrays:
        """Rounds half precision as the plain run does, whose zeros and overflows are the ones that count."""
        # A tangent is rounded for its overflow alone, and bfloat16 has the range of float32.
        skipped = jnp.bfloat16 if any(self._tangents(node)) else None
        avals = [var.aval for var in node.eqn.outvars]
        return [
            rounded(x, a) if is_half(a) and a.dtype != skipped else x
            for x, a in zip(outs, avals, strict=True)
        ]


def _is_in_forward_rule(node: Node) -> bool:
    names = [name for level in node.lineage() for name, _ in _compat.name_stack(level.eqn)]
    return scopes.OWN_RULE in names and "transpose" not in names
