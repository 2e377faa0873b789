"""Evaluates a derivative again, with its leaks stopped and its singular operands nudged."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from stablenum import _compat
from stablenum._finite import widen
from stablenum._jaxpr.effects import quiet_branch
from stablenum._jaxpr.evaluate import Evaluator
from stablenum._jaxpr.nodes import Body, Node
from stablenum._mesh import largest, manual_axes
from stablenum._stabilize import branches, effects, nudges, products
from stablenum._stabilize.branches import Box, Pair, nudged, still
from stablenum._stabilize.names import COMPARISONS, CONTROL_FLOW, INNER_SLOPE, PRODUCTS, REPAIR_SCOPE, SOLVES
from stablenum._stabilize.precision import bind_promoted, is_half, promoted
from stablenum._stabilize.program import Outcome
from stablenum._stabilize.roles import Role, in_scope
from stablenum._stabilize.rules import Arrays, replaced
from stablenum._stabilize.shards import anywhere
from stablenum._stabilize.sites import Traced
from stablenum._tree import is_inexact


class Settings(NamedTuple):
    """How one run goes. They are arrays, so that all runs share one compiled program.

    Attributes:
      steps: for each site, how far to nudge it. Zero leaves it on its singular point.
      constant_step: the same for an operand that the derivative does not move. Only a probe has one.
      flatten: whether a slope that is not finite counts as zero.
      rounded: whether half-precision results are rounded, as in the plain run.
      most_trips: where a `while_loop` is cut off, since a nudge may keep it from ending.
      shared: whether the later readers of a nudged array see the nudge too.
    """

    steps: jax.Array
    constant_step: jax.Array
    flatten: jax.Array
    rounded: jax.Array
    most_trips: jax.Array
    shared: jax.Array


class Seen(NamedTuple):
    """What a run met: the sites that were singular, and the most trips of a `while_loop`."""

    singular: jax.Array
    trips: jax.Array
    settings: Settings | None = None  # Only on their way into a `shard_map`.


class Rerun(Evaluator):
    """One run. Its state is a `Seen`."""

    def __init__(self, traced: Traced, settings: Settings) -> None:
        super().__init__(Seen(jnp.zeros(len(settings.steps), jnp.int32), jnp.int32(0)))
        self._traced, self._sites, self._settings = traced, traced.sites, settings
        # By its id, each array that was nudged, which this keeps alive, and what its later readers get.
        self._nudged: dict[int, tuple[Box, Box]] = {}
        self._unrecorded: dict[int, jax.Array] = {}

    def outcome(self, args: Sequence[jax.Array]) -> Outcome:
        """Runs the program. Its floats come back in float32 or wider."""
        outs = self.run(self._traced.body, [promoted(x) for x in args])
        results, sound, values = self._traced.structure.unflatten(map(nudged, outs))
        return Outcome([widen(x) for x in results], sound, [widen(x) for x in values])

    def lift(self, value: Any) -> jax.Array:
        return promoted(value)

    def run(self, body: Body, boxes: Sequence[Box]) -> list[Box]:
        if body.parent and body.parent.name not in CONTROL_FLOW:
            return super().run(body, boxes)
        if self.state.settings is not None:
            # The state is typed as differing between shards, and a nudge must not make its operand so.
            self._settings = jax.tree.map(_same_on_all_shards, self.state.settings)
            self.state = self.state._replace(settings=None)
        outer, self._nudged = self._nudged, dict(self._nudged)
        outs = [self._current(x) for x in super().run(body, boxes)]
        self._nudged = outer
        self.settle()
        if body.parent and body.parent.name == "while":
            trips = self.iteration[-1]
            if body is body.parent.bodies[0]:
                return [nudged(outs[0]) & (trips < self._settings.most_trips)]
            self.state = self.state._replace(trips=jnp.maximum(self.state.trips, trips + 1))
        return outs

    def seal(self, box: Box) -> Box:
        box = self._current(box)
        if not (self._sites and _is_float_array(nudged(box))):
            return nudged(box)
        return Pair(nudged(box), still(box))

    def settle(self) -> None:
        if self._unrecorded:
            flags = [self._unrecorded.get(site, False) for site in range(len(self._settings.steps))]
            self.state = self.state._replace(
                singular=jnp.maximum(self.state.singular, jnp.stack(flags).astype(jnp.int32))
            )
            self._unrecorded = {}

    def _shard(self, node: Node, boxes: list[Box]) -> list[Box]:
        """Enters a `shard_map` with the settings in its state, since it cannot close over them."""
        outer, self.state = self._settings, self.state._replace(settings=self._settings)
        outs = super().equation(node, boxes)
        self._settings, self.state = outer, self.state._replace(settings=None)
        return outs

    def merge(self, axes: tuple[Any, ...]) -> None:
        self.state = largest(self.state, axes)

    def equation(self, node: Node, boxes: list[Box]) -> list[Box]:
        # The outermost `stabilize` repairs for all, so those inside it keep their plain results.
        if node.name == "cond" and (REPAIR_SCOPE, False) in _compat.name_stack(node.eqn):
            return self.run(node.bodies[0], boxes[1:])
        if node.name == "stablenum_leave":
            return boxes[: len(node.eqn.outvars)]
        if quiet := quiet_branch(node):
            return self.run(quiet, boxes[1:])
        return self._shard(node, boxes) if node.name == "shard_map" else super().equation(node, boxes)

    def primitive(self, node: Node, boxes: list[Box]) -> list[Box]:
        if effects.only_reports(node):
            return boxes[: len(node.eqn.outvars)]
        if node.name == "io_callback":
            return [*effects.call_unordered(node, [nudged(x) for x in boxes])]
        # A test of the operand itself keeps its answer, so what `where` dropped stays dropped.
        operands = boxes if node.name in COMPARISONS else self._off_edges(node, boxes)
        outs = self._rounded(node, self._compute(node, [nudged(x) for x in operands]))
        may_decide = not (node.eqn.effects or self._is_linear(node))
        results: list[Box] = [*outs]
        if may_decide and any(isinstance(x, Pair) for x in operands):
            stills = self._rounded(node, bind_promoted(node, [still(x) for x in operands]))
            results = [branches.join(node, operands, Pair(*xs)) for xs in zip(outs, stills, strict=True)]
        if node in self._sites and (i := nudges.spectrum(node)) is not None:
            values, singular = nudges.spread(outs[i], node.name, self._step(node))
            results[i] = Pair(values, still(results[i]))
            self._record(node, singular)
        return results

    def _current(self, box: Box) -> Box:
        return self._nudged[id(box)][1] if id(box) in self._nudged else box

    def _is_linear(self, node: Node) -> bool:
        return any(Role.LINEAR in role for role in self._traced.roles[node])

    def _step(self, node: Node) -> jax.Array:
        return self._settings.steps[self._sites[node]]

    def _record(self, node: Node, singular: jax.Array) -> None:
        site = self._sites[node]
        self._unrecorded[site] = singular.any() | self._unrecorded.get(site, False)

    def _off_edges(self, node: Node, boxes: list[Box]) -> list[Box]:
        operands = [self._current(x) for x in boxes]
        # Each site takes its own step, so that one can be nudged and another left flat.
        operands = replaced(
            operands, {edge.operand: boxes[edge.operand] for edge in self._traced.edges[node]}
        )
        for edge in self._traced.edges[node]:
            i = edge.operand
            moves = self._traced.roles[node][i] == Role.MOVING
            step = self._step(node) if moves else self._settings.constant_step
            value, singular = nudges.off_edge(jnp.asarray(nudged(operands[i])), edge, step)
            value = nudges.into_domain(value, node, self._settings.constant_step)
            operands[i] = Pair(value, still(operands[i])) if moves else value
            if moves:
                for_others = jnp.where(self._settings.shared, value, nudged(boxes[i]))
                self._nudged[id(boxes[i])] = boxes[i], Pair(for_others, still(operands[i]))
                self._record(node, singular)
        return operands

    def _compute(self, node: Node, operands: Arrays) -> Arrays:
        def compute(xs: Arrays) -> jax.Array:
            return bind_promoted(node, xs)[0]

        if node.name not in ("mul", "div", *PRODUCTS, *SOLVES) or not is_inexact(node.eqn.outvars[0].aval):
            return bind_promoted(node, operands)
        linear = [Role.LINEAR in role for role in self._traced.roles[node]]
        inner, settings = in_scope(node, INNER_SLOPE), self._settings
        if not (inner or any(linear)):
            return bind_promoted(node, operands)
        if node.name in SOLVES:
            return [products.solve(node, compute, operands, settings.flatten, settings.constant_step)]
        # In an inner derivative, either operand may be the slope.
        slopes = [i for i in (0, 1) if not linear[i]]
        if node.name in PRODUCTS:
            return [products.contraction(node, compute, operands, slopes, settings.flatten)]
        literals = [i for i, atom in enumerate(node.eqn.invars) if _is_regular_literal(atom)]
        if set(literals) & set(slopes) and not inner:
            return [compute(operands)]
        factors = [0] if node.name == "div" else [0, 1]
        # Loss scaling must see a cotangent that has overflowed, even beside a zero slope.
        absorbing = [i for i in factors if linear[i] or inner or not self._traced.is_gradient]
        return [
            products.elementwise(
                compute(operands),
                absorbing=[operands[i] for i in absorbing],
                factors=[operands[i] for i in factors if i in slopes],
                divisors=[operands[i] for i in slopes if i not in factors],
                flatten=settings.flatten,
            )
        ]

    def _rounded(self, node: Node, outs: Arrays) -> Arrays:
        def rounded(x: jax.Array, dtype: Any) -> jax.Array:
            return jnp.where(self._settings.rounded, lax.convert_element_type(x, dtype).astype(x.dtype), x)

        def matters(aval: Any) -> bool:
            # A tangent is rounded for its overflow alone, and bfloat16 has the range of float32.
            return is_half(aval) and not (aval.dtype == jnp.bfloat16 and self._is_linear(node))

        pairs = zip(outs, node.eqn.outvars, strict=True)
        return [rounded(x, var.aval.dtype) if matters(var.aval) else x for x, var in pairs]


def _is_float_array(x: Any) -> bool:
    return isinstance(jax.typeof(x), jax.core.ShapedArray) and is_inexact(jax.typeof(x))


def _same_on_all_shards(x: jax.Array) -> jax.Array:
    return anywhere(x) if x.dtype == bool else largest(x, manual_axes())


def _is_regular_literal(atom: Any) -> bool:
    return isinstance(atom, core.Literal) and np.ndim(atom.val) == 0 and 0 < abs(atom.val) < np.inf
