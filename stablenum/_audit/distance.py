"""One program that gives, for any group of hazards, the distance to its singular point and the way there."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stablenum._audit.survey import Hazard, is_transposed
from stablenum._jaxpr import effects
from stablenum._jaxpr.evaluate import Evaluator, bind
from stablenum._jaxpr.nodes import Body, Node, variables
from stablenum._mesh import vary
from stablenum._primitives import Kind
from stablenum._step.traced import TracedStep
from stablenum._tree import is_inexact

FAR = float(np.finfo(np.float32).max)


class Nearness(NamedTuple):
    """How near a group of hazards is to failing.

    Attributes:
      distance: the least among the elements that are short of the singular point, or `FAR`.
      hits: how many are at it or past it. The healthy example may have some, which a mask drops.
    """

    distance: Any
    hits: Any


def program(step: TracedStep, groups: Sequence[Sequence[Hazard]], moved: Sequence[int]) -> Any:
    """Returns a jitted `(group, arrays) -> (reading, gradients)`, with respect to the inputs at `moved`."""

    def distance(values: list[jax.Array], group: jax.Array, arrays: list[Any]) -> tuple[jax.Array, Nearness]:
        given = dict(zip(moved, values, strict=True))
        distances = _Distances(step.body, groups, group)
        distances.run(step.body, [given.get(i, x) for i, x in enumerate(arrays)])
        return distances.state.distance, distances.state

    def distance_and_gradients(group: jax.Array, arrays: list[Any]) -> tuple[Nearness, list[jax.Array]]:
        gradients, reading = jax.grad(distance, has_aux=True)([arrays[i] for i in moved], group, arrays)
        return reading, gradients

    return jax.jit(distance_and_gradients, compiler_options=dict(step.placement.compiler_options))


def hits(step: TracedStep, hazards: Sequence[Hazard], arrays: Sequence[Any]) -> jax.Array:
    """Returns, for each hazard, how many of its elements are at the singular point or past it."""

    def of_one(number: jax.Array) -> jax.Array:
        distances = _Distances(step.body, [[hazard] for hazard in hazards], number)
        distances.run(step.body, arrays)
        return distances.state.hits

    return jax.vmap(of_one)(jnp.arange(len(hazards)))


def _has_no_gradient(node: Node) -> bool:
    """Reverse mode cannot go through a `while`, nor through foreign code."""
    return node.name == "while" or (node.op.kind is Kind.OPAQUE and not node.bodies)


def is_measurable(hazard: Hazard) -> bool:
    return not any(map(_has_no_gradient, hazard.node.lineage()))


class _Distances(Evaluator):
    """Runs what the hazards depend on, with no side effect, and with zeros for the step's own gradients."""

    def __init__(self, body: Body, groups: Sequence[Sequence[Hazard]], group: jax.Array) -> None:
        super().__init__(Nearness(jnp.float32(FAR), jnp.float32(0)))
        self.group = group
        self.hazards: dict[Node, list[tuple[int, Hazard]]] = {}
        for number, hazards in enumerate(groups):
            for hazard in hazards:
                self.hazards.setdefault(hazard.node, []).append((number, hazard))
        self.holders = {level for node in self.hazards for level in node.lineage()}
        special = (
            n for n in body.walk() if _has_no_gradient(n) or n.op.kind is Kind.EFFECT or is_transposed(n)
        )
        self.entered = self.holders | {level for node in special for level in node.lineage()}
        self.skipped: set[Node] = set()
        self._skip_unneeded(body, set())

    def _skip_unneeded(self, body: Body, wanted: set[Any]) -> set[Any]:
        """Tracing the optimizer only to drop it would take longer than all the rest."""
        for node in reversed(body.nodes):
            results = [var in wanted for var in node.eqn.outvars]
            if not any(results) and node not in self.holders:
                self.skipped.add(node)
            elif is_transposed(node):
                continue
            elif node.is_call and node in self.entered:
                (inner,) = node.bodies
                outs = [atom for atom, is_wanted in zip(inner.outvars, results, strict=True) if is_wanted]
                read = self._skip_unneeded(inner, set(variables(outs)))
                pairs = zip(node.operands_of(inner), inner.invars, strict=True)
                wanted.update(variables([atom for atom, var in pairs if var in read]))
            else:
                wanted.update(variables(node.eqn.invars))
        return wanted

    def enters(self, node: Node) -> bool:
        return node in self.entered

    def equation(self, node: Node, boxes: list[Any]) -> list[Any]:
        if node in self.skipped:
            return [None] * len(node.eqn.outvars)
        if is_transposed(node) or node.op.kind is Kind.EFFECT:
            return effects.stand_in(node, None, [])
        if not _has_no_gradient(node):
            return super().equation(node, boxes)
        reading, self.state = self.state, ()
        outs = super().equation(node, [lax.stop_gradient(x) if is_inexact(x) else x for x in boxes])
        self.state = reading
        return outs

    def primitive(self, node: Node, boxes: list[Any]) -> list[Any]:
        for number, hazard in self.hazards.get(node, ()):
            gaps, is_chosen = _gaps(hazard, boxes), self.group == number
            nearest = jnp.min(jnp.where(is_chosen & (gaps > 0), gaps, FAR), initial=FAR)
            hits = jnp.sum(is_chosen & (gaps <= 0), dtype=jnp.float32)
            self.state = Nearness(jnp.minimum(self.state.distance, nearest), self.state.hits + hits)
        return bind(node.eqn, boxes)

    def merge(self, axes: tuple[Any, ...]) -> None:
        if axes and self.state:
            distance, hits = vary(self.state)
            is_nearest = distance == lax.pmin(lax.stop_gradient(distance), axes)
            share = is_nearest / lax.psum(is_nearest.astype(jnp.float32), axes)
            self.state = Nearness(lax.psum(share * distance, axes), lax.psum(hits, axes))


def _gaps(hazard: Hazard, operands: list[Any]) -> jax.Array:
    edge, domain = hazard.edge, hazard.node.op.domain
    if edge is None:
        return sum(jnp.square(jnp.asarray(x, jnp.float32)) for x in operands)  # type: ignore[return-value]
    gaps = (edge.side * (jnp.asarray(operands[edge.operand]) - edge.point)).astype(jnp.float32)
    has_two_sides = domain is not None and np.isinf(domain.low) and np.isinf(domain.high)
    return abs(gaps) if has_two_sides else gaps
