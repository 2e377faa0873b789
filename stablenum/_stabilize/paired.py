"""Evaluates a derivative again, at the point and at nearby arguments side by side.

At the point, every singular slope counts as zero. Nearby, only those do that have stayed as they were: their
operand does not move, so its result is a constant and the zero slope is exact.
"""

from __future__ import annotations

import dataclasses
import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from stablenum._finite import widen
from stablenum._jaxpr.nodes import Node
from stablenum._primitives import COMPARISONS, Edge, Kind
from stablenum._stabilize import branches, effects, nearby, products, rounding, scopes
from stablenum._stabilize.analysis import May
from stablenum._stabilize.control import PairedControl
from stablenum._stabilize.pairs import Box, Paired, here, near
from stablenum._stabilize.precision import bind_promoted
from stablenum._stabilize.rules import Arrays, floats
from stablenum._tree import is_inexact

# With this bound the derivative of `betaln` compiles in half the time.
_LONGEST_CHAIN = 16


class PairedRerun(PairedControl):
    def primitive(self, node: Node, boxes: list[Box]) -> list[Box]:
        if node in self._traced.inner_arguments:
            return [self._inner_argument(node, boxes[0])]
        if node.name in ("new_ref", "empty_ref"):
            at_point, moved = (bind_promoted(node, list(map(run, boxes)))[0] for run in (here, near))
            return [Paired(at_point, moved)]
        if not any(isinstance(x, Paired) for x in boxes):
            return super().primitive(node, boxes)
        if node.name == "and" and scopes.is_in(node, scopes.NO_DERIVATIVE):
            (flags,) = bind_promoted(node, list(map(here, boxes)))
            return [Paired(jnp.zeros_like(flags), flags & self._settings.mode.flattens)]
        if node.name == "stop_gradient" and not scopes.is_in(node, scopes.STILL_MOVES):
            # The derivative takes it for a constant, as in `v - stop_gradient(v)`. But a size that is 0 must
            # move, or a test such as `stop_gradient(norm) > 0` would keep its answer.
            x, is_size = boxes[0], May.BE_NEGATIVE not in self._traced.facts[node][0]
            return [Paired(here(x), jnp.where(here(x) == 0, near(x), here(x))) if is_size else here(x)]
        is_derivative = self._traced.slopes(node) or any(self._tangents(node))
        results = (self._derivative if is_derivative else self._value)(node, boxes)
        depth = 1 + max(x.depth for x in boxes if isinstance(x, Paired))
        return [_at_depth(x, depth) for x in results]

    def _inner_argument(self, node: Node, x: Box) -> Paired:
        step, direction, mode = self._settings.step, self._settings.direction, self._settings.mode
        # All literals are one argument, as in `jax.grad(u)(0.0)`. The outer arguments have the small seeds.
        is_literal = isinstance(node.eqn.invars[0], core.Literal)
        seed, point = 2**20 + (0 if is_literal else 1 + node.home.nodes.index(node)), jnp.asarray(here(x))
        change = nearby.displacement(
            point, step, direction, seed, jnp.logical_not(mode.reflects), mode.is_relative
        )
        if (before := x.change if isinstance(x, Paired) else 0) is None:
            return Paired(point, near(x) + change)
        return rounding.with_change(point, before + change, self._settings)

    def _derivative(self, node: Node, boxes: list[Box]) -> list[Paired]:
        """Applies an operation to tangents."""
        flat_here, flat_near = {}, {}
        for i in self._traced.slopes(node):
            if isinstance(slope := boxes[i], Paired) and self._traced.may_be_singular(node, i):
                flat_here[i] = products.singular(node, i, slope.here)
                flat_near[i] = self._still_flat(node, slope, boxes[1 - i], flat_here[i], i)
        at_point = self._rounded(node, self._apply(node, list(map(here, boxes)), flat_here))
        if self._settings.follows_masks:
            return list(map(Paired, at_point, self._masked(node, boxes)))
        outs = self._apply(node, list(map(near, boxes)), flat_near)
        may_underflow = node.name in ("mul", "div") and (flat_near or not self._traced.is_gradient)
        if may_underflow and not self._settings.is_probe:
            factors = [jnp.where(flat_near.get(i, False), 0, near(x)) for i, x in enumerate(boxes)]
            outs = [rounding.with_underflow(outs[0], factors, self._settings)]
        return list(map(Paired, at_point, outs))

    def _masked(self, node: Node, boxes: list[Box]) -> Arrays:
        """Returns tangents that are 0 where a mask discards them, and else NaN.

        True ones would not do: at a probe's step they can cancel or underflow, as behind a saturated `tanh`.
        """
        slopes, operands = self._traced.slopes(node), list(map(near, boxes))
        if node.op.kind is not Kind.ELEMENTWISE or not slopes:
            unknown = [
                x * np.nan if i in slopes and isinstance(boxes[i], Paired) else x
                for i, x in enumerate(operands)
            ]
            return self._apply(node, unknown, dict.fromkeys(slopes, jnp.array(False)))
        is_zero = [
            widen(x) == 0
            for i, x in enumerate(operands)
            if i not in slopes or not isinstance(boxes[i], Paired)
        ]
        (out,) = bind_promoted(node, operands)
        return [products.without(out * np.nan, functools.reduce(operator.or_, is_zero, jnp.array(False)))]

    def _still_flat(
        self, node: Node, slope: Paired, tangent: Box, is_singular: jax.Array, position: int
    ) -> jax.Array:
        """Tells which elements of a slope count as zero nearby too."""
        stays = (slope.near == slope.here) | (jnp.isnan(slope.near) & jnp.isnan(slope.here))
        is_met: jax.Array | bool = True
        if node.op.kind is Kind.ELEMENTWISE:
            stays |= (widen(here(tangent)) != 0) & self._settings.mode.flattens_roots
            if self._settings.follows_masks:
                is_met = widen(near(tangent)) != 0
        # A NaN may be far outside its domain, and enter it at some large step, so it is not counted on.
        needed = is_singular & ~stays & is_met
        self._count(needed=needed, moved=is_singular & ~stays & ~jnp.isnan(slope.here))
        if self._settings.is_probe:
            size, is_elementwise = abs(widen(slope.here)), node.op.kind is Kind.ELEMENTWISE
            is_divisor = node.name == "triangular_solve" or (node.name, position) == ("div", 1)
            self._count(
                complications=needed & (not self._traced.is_slope_of_norm(node, position)),
                not_corners=needed & (widen(here(tangent)) == 0)
                if is_elementwise and not is_divisor
                else needed,
                doubt=jnp.where(needed, 1 / size if is_divisor else size, 0),
            )
        return is_singular & stays

    def _value(self, node: Node, boxes: list[Box]) -> list[Paired]:
        """Applies an operation that computes a value or a slope."""
        facts, is_formula = self._traced.facts[node], node in self._traced.formulas
        for edge in self._traced.edges(node):
            self._keep_in_domain(node, boxes, edge)
        exact = bind_promoted(node, list(map(here, boxes)))
        at_point, changes = self._rounded(node, exact), rounding.exact_changes(node, boxes)
        boxes, guards = (
            branches.without_guard(node, facts, boxes, self._settings) if is_formula else (boxes, None)
        )
        outs = bind_promoted(node, list(map(near, boxes)))
        if guards is not None:
            self._count(ties=guards)
        if node.name == "bitcast_convert_type" and floats([here(boxes[0])]):  # As in `copysign`.
            self._count(ties=_is_moved_zero(boxes[0]))
        if self._settings.is_probe and node in self._traced.kinks:
            self._count(complications=branches.at_kink(node, facts, boxes))
        if branches.is_decision(node):
            if is_formula and node.name in COMPARISONS and floats([here(boxes[0])]):
                self._count(ties=_is_moved_zero(boxes[0]) | _is_moved_zero(boxes[-1]))
            return [
                branches.decide(node, facts, boxes, Paired(at_point[0], outs[0]), self._settings, is_formula)
            ]
        if changes:
            pairs = zip(at_point, changes, strict=True)
            results = [rounding.with_change(*pair, self._settings, may_be_noisy=is_formula) for pair in pairs]
            if guards is not None:
                results[0].near = jnp.where(guards, outs[0], results[0].near)
        else:
            results = list(map(rounding.with_same_error, at_point, exact, outs))
        return [self._in_formula(node, boxes, x) for x in results] if is_formula else results

    def _in_formula(self, node: Node, operands: list[Box], result: Paired) -> Paired:
        if effects.is_ref(result.here) or not is_inexact(jax.typeof(result.here)):
            return result
        if not self._settings.is_probe:
            result.near = rounding.with_noise(node, operands, result, self._settings)
        if node in self._traced.differences:
            result = rounding.cancelled(operands, result)
        if node in self._traced.slope_factors:
            result = rounding.overflowed(node, operands, result)
        return rounding.saturated(node, operands, result)

    def _keep_in_domain(self, node: Node, boxes: list[Box], edge: Edge) -> None:
        """Changes an operand in place, so that the node's slope, which comes later, reads the same one."""
        if not isinstance(x := boxes[edge.operand], Paired):
            return
        if edge.point:
            stays = rounding.is_within_rounding(abs(x.near - edge.point) + abs(x.here - edge.point), 1.0)
            # If it is known to have moved, this step is too small to tell anything.
            settled = x.here if x.change is None else jnp.where(x.change == 0, x.here, jnp.nan)
            x.near = jnp.where(stays, settled, x.near)
        self._count(moved=(x.here == edge.point) & (x.near != edge.point))
        # A standing point pays for each count in the probes. One more tripled the time of a distance matrix.
        if not self._settings.is_probe:
            self._count(strays=(x.here != edge.point) & (abs(x.near - x.here) > abs(x.here - edge.point)))
        if not edge.is_end or jnp.iscomplexobj(x.here):
            return
        has_left = (edge.side * (x.here - edge.point) >= 0) & (edge.side * (x.near - edge.point) < 0)
        if node.name == "pow":  # A whole power takes any base.
            is_fraction = jnp.asarray(near(boxes[1]) % 1 != 0)
            has_left &= is_fraction if is_fraction.shape == has_left.shape else is_fraction.any()
        self._count(outside=has_left)
        may_cross = edge.point or May.BE_NEGATIVE in self._traced.facts[node][edge.operand]
        if self._settings.is_probe and may_cross:
            self._count(complications=has_left & (x.here == edge.point))
        x.near = jnp.where(has_left & self._settings.mode.reflects, 2 * edge.point - x.near, x.near)
        x.change = x.change if edge.point else None


def _at_depth(x: Paired, depth: int) -> Paired:
    """Ends a long chain. XLA compiles a chain again into each of its readers, which takes quadratic time."""
    if depth < _LONGEST_CHAIN or effects.is_ref(x.here):
        return dataclasses.replace(x, depth=depth)
    at_point, moved = lax.optimization_barrier((x.here, x.near))
    return Paired(at_point, moved, x.change)


def _is_moved_zero(x: Box) -> jax.Array:
    return (widen(here(x)) == 0) & (widen(near(x)) != 0)
