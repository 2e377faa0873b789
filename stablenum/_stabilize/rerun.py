"""Evaluates a derivative again, with its leaks stopped and its singular operands nudged."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from stablenum._jaxpr.evaluate import Evaluator
from stablenum._jaxpr.nodes import Body, Node
from stablenum._mesh import largest
from stablenum._stabilize import effects, nudges, products
from stablenum._stabilize.names import COMPARISONS, CONTROL_FLOW, PRODUCTS, SOLVES
from stablenum._stabilize.precision import bind_promoted, is_half, promoted
from stablenum._stabilize.prepare import INNER_SLOPE
from stablenum._stabilize.roles import Role, in_scope
from stablenum._stabilize.rules import Arrays
from stablenum._tree import is_inexact


class Settings(NamedTuple):
    """How one run goes. They are arrays, so that all runs share one compiled program.

    Attributes:
      steps: for each site, how far to nudge it. Zero leaves it on its singular point.
      constant_step: the same for an operand that the derivative does not move.
      flatten: whether a slope that is not finite counts as zero.
      rounded: whether half-precision results are rounded, as in the plain run.
      most_trips: where a `while_loop` is cut off, since a nudge may keep it from ending.
    """

    steps: jax.Array
    constant_step: jax.Array
    flatten: jax.Array
    rounded: jax.Array
    most_trips: jax.Array


class Seen(NamedTuple):
    """What a run met: the sites that were singular, and the most trips of a `while_loop`."""

    singular: jax.Array
    trips: jax.Array


def number_sites(roles: dict[Node, list[Role]]) -> dict[Node, int]:
    """Numbers the operations that can be singular in an operand that the derivative moves."""

    def is_site(node: Node) -> bool:
        if nudges.spectrum(node) is not None:
            return roles[node][0] == Role.MOVING
        return any(roles[node][edge.operand] == Role.MOVING for edge in nudges.edges(node))

    return {node: number for number, node in enumerate(filter(is_site, roles))}


class Rerun(Evaluator):
    """One run. Its state is a `Seen`.

    Args:
      keeps_overflow: whether a cotangent that is not finite stays so beside a zero slope.
    """

    def __init__(
        self, roles: dict[Node, list[Role]], sites: dict[Node, int], settings: Settings, keeps_overflow: bool
    ) -> None:
        super().__init__(Seen(jnp.zeros(len(settings.steps), jnp.int32), jnp.int32(0)))
        self._roles, self._sites, self._settings = roles, sites, settings
        self._keeps_overflow = keeps_overflow
        # By its id, each array that was nudged, which this keeps alive, and what its later readers get.
        self._nudged: dict[int, tuple[jax.Array, jax.Array]] = {}
        self._unrecorded: dict[int, jax.Array] = {}

    def lift(self, value: Any, reader: Node | None, role: str) -> jax.Array:
        return promoted(value)

    def run(self, body: Body, boxes: Sequence[jax.Array]) -> Arrays:
        if body.parent and body.parent.name not in CONTROL_FLOW:
            return super().run(body, boxes)
        outer, self._nudged = self._nudged, dict(self._nudged)
        outs = [self._current(x) for x in super().run(body, boxes)]
        self._nudged = outer
        self.settle()
        if body.parent and body.parent.name == "while":
            trips = self.iteration[-1]
            if body is body.parent.bodies[0]:
                return [outs[0] & (trips < self._settings.most_trips)]
            self.state = self.state._replace(trips=jnp.maximum(self.state.trips, trips + 1))
        return outs

    def seal(self, box: jax.Array) -> jax.Array:
        return self._current(box)

    def settle(self) -> None:
        if self._unrecorded:
            flags = [self._unrecorded.get(site, False) for site in range(len(self._settings.steps))]
            self.state = self.state._replace(
                singular=jnp.maximum(self.state.singular, jnp.stack(flags).astype(jnp.int32))
            )
            self._unrecorded = {}

    def merge(self, axes: tuple[Any, ...]) -> None:
        self.state = largest(self.state, axes)

    def equation(self, node: Node, boxes: Arrays) -> Arrays:
        if quiet := effects.quiet_branch(node):
            return self.run(quiet, boxes[1:])
        return super().equation(node, boxes)

    def primitive(self, node: Node, boxes: Arrays) -> Arrays:
        if effects.only_reports(node):
            return boxes[: len(node.eqn.outvars)]
        if node.name == "io_callback":
            return effects.call_unordered(node, boxes)
        # A test of the operand itself keeps its answer, so what `where` dropped stays dropped.
        operands = boxes if node.name in COMPARISONS else self._off_edges(node, boxes)
        outs = self._compute(node, operands)
        if node in self._sites and (position := nudges.spectrum(node)) is not None:
            outs[position], singular = nudges.spread(outs[position], node.name, self._step(node))
            self._record(node, singular)
        return [self._round(x, var.aval) for x, var in zip(outs, node.eqn.outvars, strict=True)]

    def _current(self, x: jax.Array) -> jax.Array:
        return self._nudged[id(x)][1] if id(x) in self._nudged else x

    def _step(self, node: Node) -> jax.Array:
        return self._settings.steps[self._sites[node]]

    def _record(self, node: Node, singular: jax.Array) -> None:
        site = self._sites[node]
        self._unrecorded[site] = singular.any() | self._unrecorded.get(site, False)

    def _off_edges(self, node: Node, boxes: Arrays) -> Arrays:
        operands = [self._current(x) for x in boxes]
        for edge in nudges.edges(node):
            i, role = edge.operand, self._roles[node][edge.operand]
            atom = node.eqn.invars[i]
            if role == Role.MOVING:
                operands[i], singular = nudges.off_edge(operands[i], edge, self._step(node))
                self._nudged[id(boxes[i])] = boxes[i], operands[i]
                self._record(node, singular)
            elif role == Role.CONSTANT and not (
                isinstance(atom, core.Literal) and jnp.ndim(atom.val) == 0 and atom.val != edge.point
            ):
                operands[i], _ = nudges.off_edge(jnp.asarray(operands[i]), edge, self._settings.constant_step)
        return operands

    def _compute(self, node: Node, operands: Arrays) -> Arrays:
        def compute(xs: Arrays) -> jax.Array:
            return bind_promoted(node, xs)[0]

        if node.name not in ("mul", "div", *PRODUCTS, *SOLVES) or not is_inexact(node.eqn.outvars[0].aval):
            return bind_promoted(node, operands)
        linear = [Role.LINEAR in role for role in self._roles[node]]
        inner, settings = in_scope(node, INNER_SLOPE), self._settings
        if not (inner or any(linear)):
            return bind_promoted(node, operands)
        if node.name in SOLVES:
            return [products.solve(node, compute, operands, settings.flatten, settings.constant_step)]
        # In an inner derivative, either operand may be the slope.
        slopes = [i for i in (0, 1) if not linear[i]]
        if node.name in PRODUCTS:
            return [products.contraction(compute, operands, slopes, settings.flatten)]
        if any(map(_is_regular_literal, node.eqn.invars)) and not (
            node.name == "div" and 1 in slopes and inner
        ):
            return [compute(operands)]
        factors = (0,) if node.name == "div" else (0, 1)
        return [
            products.elementwise(
                compute(operands),
                absorbing=[operands[i] for i in factors if linear[i] or not self._keeps_overflow],
                factors=[operands[i] for i in factors if i in slopes],
                divisors=[operands[i] for i in slopes if i not in factors],
                flatten=settings.flatten,
            )
        ]

    def _round(self, x: jax.Array, aval: Any) -> jax.Array:
        if not is_half(aval):
            return x
        return jnp.where(self._settings.rounded, lax.convert_element_type(x, aval.dtype).astype(x.dtype), x)


def _is_regular_literal(atom: Any) -> bool:
    return isinstance(atom, core.Literal) and np.ndim(atom.val) == 0 and 0 < abs(atom.val) < np.inf
