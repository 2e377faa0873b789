"""Evaluates a derivative again, at the point and at nearby arguments side by side.

At the point, every singular slope counts as zero. Nearby, only those do that have stayed as they were: their
operand does not move, so its result is a constant and the zero slope is exact.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import ad

from stablenum._finite import widen
from stablenum._jaxpr.evaluate import Evaluator, select_lanes
from stablenum._jaxpr.nodes import Body, Node
from stablenum._mesh import largest, manual_axes, on_any_shard, vary, varying_axes
from stablenum._primitives import COMPARISONS, Kind
from stablenum._stabilize import branches, effects, nearby, products, rounding, scopes
from stablenum._stabilize.analysis import May, Traced
from stablenum._stabilize.pairs import Box, Counts, Pair, RunSettings, here, near
from stablenum._stabilize.precision import bind_promoted, promoted
from stablenum._stabilize.rerun import Rerun
from stablenum._stabilize.rules import floats
from stablenum._tree import is_inexact

_SPARE_TRIPS = (
    1000  # A loop that ends only at the point is cut off this long after four times its trips there.
)


class PairedRerun(Rerun):
    """Runs it at the point and nearby. Its state is the `Counts`, and the settings that enter a `shard_map`."""

    def __init__(self, traced: Traced, settings: RunSettings) -> None:
        super().__init__(traced, (Counts.none(), None))
        self._settings = settings

    @property
    def counts(self) -> Counts:
        return self.state[0]

    def _inner_argument(self, node: Node, x: Box) -> Pair:
        step, direction, *_, mode = self._settings
        # All scalars that the user wrote are one argument, as in `jax.grad(u)(0.0)`.
        is_literal = isinstance(node.eqn.invars[0], core.Literal)
        seed = 1 << 20 if is_literal else (1 << 21) + node.home.nodes.index(node)
        point = jnp.asarray(here(x))
        change = nearby.displacement(point, step, direction, seed, jnp.logical_not(mode.reflects))
        before = x.change if isinstance(x, Pair) else 0
        return Pair(point, near(x) + change, None if before is None else before + change)

    def _count(self, **flags: jax.Array) -> None:
        counts, settings = self.state
        added = {name: getattr(counts, name) + x.sum(dtype=jnp.int32) for name, x in flags.items()}
        self.state = counts._replace(**added), settings

    # Operations.

    def primitive(self, node: Node, boxes: list[Box]) -> list[Box]:
        if node in self._traced.inner_arguments:
            return [self._inner_argument(node, boxes[0])]
        if not any(isinstance(x, Pair) for x in boxes):
            outs = super().primitive(node, boxes)
            is_ref = node.name in ("new_ref", "empty_ref")
            return [Pair(outs[0], super().primitive(node, boxes)[0])] if is_ref else outs  # type: ignore[arg-type]
        if node.name == "and" and scopes.is_in(node, scopes.NO_DERIVATIVE):
            (flags,) = bind_promoted(node, list(map(here, boxes)))
            return [Pair(jnp.zeros_like(flags), flags & self._settings.mode.flattens)]
        if node.name == "stop_gradient" and not scopes.is_in(node, scopes.STILL_MOVES):
            # The derivative takes it for a constant, as in `v - stop_gradient(v)`. But a size that is 0 must
            # move, or a test such as `stop_gradient(norm) > 0` would keep its answer.
            x, is_size = boxes[0], May.BE_NEGATIVE not in self._traced.facts[node][0]
            return [Pair(here(x), jnp.where(here(x) == 0, near(x), here(x))) if is_size else here(x)]
        if self._traced.slopes(node) or any(self._tangents(node)):
            return [*self._derivative(node, boxes)]
        return [*self._value(node, boxes)]

    def _derivative(self, node: Node, boxes: list[Box]) -> list[Pair]:
        flat_here, flat_near = {}, {}
        for i in self._traced.slopes(node):
            if isinstance(slope := boxes[i], Pair) and self._traced.may_be_singular(node, i):
                flat_here[i] = products.singular(node, i, slope.here)
                stays = (slope.near == slope.here) | (jnp.isnan(slope.near) & jnp.isnan(slope.here))
                if node.op.kind is Kind.ELEMENTWISE:
                    stays |= (widen(here(boxes[1 - i])) != 0) & self._settings.mode.flattens_roots
                flat_near[i] = flat_here[i] & stays
                is_met = widen(near(boxes[1 - i])) != 0 if node.op.kind is Kind.ELEMENTWISE else True
                moved = flat_here[i] & ~stays
                # A NaN may be far outside its domain, and enter it at some large step.
                self._count(needed=moved & is_met, moved=moved & ~jnp.isnan(slope.here))
        at_point = self._rounded(node, self._apply(node, list(map(here, boxes)), flat_here))
        outs = self._apply(node, list(map(near, boxes)), flat_near)
        is_delicate = flat_near or not self._traced.is_gradient
        if node.name in ("mul", "div") and is_delicate and self._settings.is_noisy is not False:
            kept = [
                jnp.where(flat_near[i], 0, near(x)) if i in flat_near else near(x)
                for i, x in enumerate(boxes)
            ]
            outs = [rounding.with_underflow(outs[0], kept, self._settings)]
        return list(map(Pair, at_point, outs))

    def _value(self, node: Node, boxes: list[Box]) -> list[Pair]:
        is_formula = node in self._traced.formulas
        self._keep_in_domain(node, boxes)
        exact = bind_promoted(node, list(map(here, boxes)))
        at_point, changes = self._rounded(node, exact), rounding.exact_changes(node, boxes)
        guards = None
        if is_formula and (
            guard := branches.without_guard(node, self._traced.facts[node], boxes, self._settings)
        ):
            boxes, guards = guard
            self._count(ties=guards)
        outs = bind_promoted(node, list(map(near, boxes)))
        if branches.is_decision(node):
            if is_formula and node.name in COMPARISONS and floats([here(boxes[0])]):
                self._count(ties=_is_moved_zero(boxes[0]) | _is_moved_zero(boxes[-1]))
            return [
                branches.decide(
                    node, self._traced.facts[node], boxes, Pair(at_point[0], outs[0]), self._settings
                )
            ]
        if changes:
            results = [
                Pair(x, jnp.where(jnp.isfinite(x), x + change, x), change)
                for x, change in zip(at_point, changes, strict=True)
            ]
            if guards is not None:
                results[0].near = jnp.where(guards, outs[0], results[0].near)
        else:
            results = list(map(with_rounding_error, at_point, exact, outs))
        is_float = [is_inexact(var.aval) and not effects.is_ref_type(var.aval) for var in node.eqn.outvars]
        return [
            self._in_formula(node, boxes, x) if is_formula and ok else x
            for x, ok in zip(results, is_float, strict=True)
        ]

    def _in_formula(self, node: Node, operands: list[Box], result: Pair) -> Pair:
        if self._settings.is_noisy is not False:
            result.near = rounding.with_noise(node, operands, result, self._settings)
        if node in self._traced.differences:
            result = rounding.cancelled(operands, result)
        if node in self._traced.slope_factors:
            result = rounding.overflowed(node, operands, result)
        return rounding.saturated(node, operands, result)

    def _keep_in_domain(self, node: Node, boxes: list[Box]) -> None:
        """Changes the operands in place, so that the node's slope, which comes later, reads the same ones."""
        for edge in self._traced.edges(node):
            x = boxes[edge.operand]
            if not isinstance(x, Pair):
                continue
            if edge.point:
                stays = rounding.is_within_rounding(abs(x.near - edge.point) + abs(x.here - edge.point), 1.0)
                # If it is known to have moved, this step is too small to tell anything.
                settled = x.here if x.change is None else jnp.where(x.change == 0, x.here, jnp.nan)
                x.near = jnp.where(stays, settled, x.near)
            self._count(moved=(x.here == edge.point) & (x.near != edge.point))
            if not edge.is_end or jnp.iscomplexobj(x.here):
                continue
            has_left = (edge.side * (x.here - edge.point) >= 0) & (edge.side * (x.near - edge.point) < 0)
            if node.name == "pow":
                has_left &= near(boxes[1]) % 1 != 0
                if has_left.shape != x.near.shape:
                    continue
            self._count(outside=has_left)
            x.near = jnp.where(has_left & self._settings.mode.reflects, 2 * edge.point - x.near, x.near)

    # Control flow.

    def equation(self, node: Node, boxes: list[Box]) -> list[Box]:
        # All that comes out of a loop is a pair, and much of that is a constant.
        boxes = [
            x if May.MOVE in fact else here(x)
            for x, fact in zip(boxes, self._traced.facts[node], strict=True)
        ]
        return super().equation(node, boxes)

    def seal(self, box: Box) -> Box:
        return Pair(here(box), near(box))

    def run(self, body: Body, boxes: Sequence[Box]) -> list[Box]:
        if body.parent and body.parent.op.kind is Kind.CONTROL:
            boxes = [dataclasses.replace(x) if isinstance(x, Pair) else x for x in boxes]
        counts, settings = self.state
        if settings is not None:
            # The state is typed as differing between shards, and a step must not make an operand so.
            self._settings, self.state = jax.tree.map(_same_on_all_shards, settings), (counts, None)
        return super().run(body, boxes)

    def shard_map(self, node: Node, boxes: list[Box]) -> list[Box]:
        """The settings enter with the state, since a `shard_map` cannot close over them."""
        (before, _), settings = self.state, self._settings
        self.state = Counts.none(), settings
        outs = super().shard_map(node, boxes)
        self._settings, self.state = settings, (jax.tree.map(jnp.add, before, self.state[0]), None)
        return outs

    def merge(self, axes: tuple[Any, ...]) -> None:
        self.state = lax.psum(vary(self.state), axes)

    def cond(self, node: Node, boxes: list[Box]) -> list[Box]:
        index, *operands = boxes
        if not isinstance(index, Pair):
            return super().cond(node, boxes)

        def take(carry: Any) -> Any:
            """Takes the point's branch, and then the nearby one if that is another."""
            turn, before, self.state = carry
            outs = Evaluator.cond(self, node, [jnp.where(turn == 0, index.here, index.near), *operands])
            pairs = zip(outs, before, strict=True)
            return (
                turn + 1,
                [Pair(_where(turn == 0, x.here, old.here), x.near) for x, old in pairs],
                self.state,
            )

        switches = index.here != index.near
        self._count(needed=switches)
        blank = [self.seal(promoted(ad.zeros_like_aval(var.aval))) for var in node.eqn.outvars]
        start = vary(jnp.int32(0)) if varying_axes(switches) else jnp.int32(0), blank, vary(self.state)
        _, outs, self.state = lax.while_loop(lambda carry: carry[0] <= switches, take, start)
        return outs

    def loop(self, node: Node, boxes: list[Box]) -> list[Box]:
        """Runs a `while_loop` until both runs have ended, since a solver may need more trips nearby."""
        (test, body), consts = node.bodies, boxes[: node.carry.start]

        def going(carry: Any) -> Pair:
            values, self.state, trips, trips_here = carry
            outer, self._settings = self._settings, self._settings._replace(reach=jnp.float32(-1))
            (flags,), _ = self._iterate(test, node.operands_of(test, [*consts, *values]), self.state, trips)
            self._settings = outer
            return Pair(flags.here, flags.near & (trips < 4 * trips_here + _SPARE_TRIPS))

        def step(carry: Any) -> Any:
            values, state, trips, trips_here = carry
            flags = going(carry)
            outs, state = self._iterate(body, node.operands_of(body, [*consts, *values]), state, trips)
            outs = [
                jax.tree.map(select_lanes, flags, new, old) for new, old in zip(outs, values, strict=True)
            ]
            return outs, state, trips + 1, trips_here + flags.here.any()

        def either(carry: Any) -> jax.Array:
            flags = going(carry)
            return (flags.here | flags.near).any()

        zero = vary(jnp.int32(0))
        values, self.state, _, _ = lax.while_loop(
            either, step, (*self._leave(boxes[len(consts) :]), zero, zero)
        )
        return values


def _where(flag: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    return lax.select(flag, x, y)


def _is_moved_zero(x: Box) -> jax.Array:
    return (widen(here(x)) == 0) & (widen(near(x)) != 0)


def _same_on_all_shards(x: jax.Array) -> jax.Array:
    return on_any_shard(x) if x.dtype == bool else largest(x, manual_axes())


def with_rounding_error(at_point: jax.Array, exact: jax.Array, nearby: jax.Array) -> Pair:
    """In half precision, the nearby value takes on the error of that at the point, so that it tends to it."""
    if at_point is exact:
        return Pair(at_point, nearby)
    return Pair(
        at_point, jnp.where(abs(at_point - exact) <= abs(nearby), (nearby - exact) + at_point, nearby)
    )
