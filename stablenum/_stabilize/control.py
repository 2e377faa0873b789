"""Carries pairs through loops, branches and shards, where the two runs may go different ways."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from stablenum._jaxpr import source
from stablenum._jaxpr.effects import stand_in
from stablenum._jaxpr.evaluate import Evaluator, select_lanes
from stablenum._jaxpr.nodes import Body, Node
from stablenum._mesh import largest, manual_axes, on_any_shard, vary, varying_axes
from stablenum._primitives import Kind
from stablenum._stabilize.analysis import May, Traced
from stablenum._stabilize.effects import is_ref
from stablenum._stabilize.pairs import Box, Counts, Paired, RunSettings, here, near
from stablenum._stabilize.precision import promoted
from stablenum._stabilize.rerun import Rerun

# A loop may end only at the point. Nearby it is cut off after four times its trips there, and these.
_SPARE_TRIPS = 1000


class PairedControl(Rerun):
    """Its state is the `Counts`, and the settings while they are on their way into a `shard_map`."""

    def __init__(self, traced: Traced, settings: RunSettings) -> None:
        super().__init__(traced, (Counts.none(), None))
        self._settings = settings

    @property
    def counts(self) -> Counts:
        return self.state[0]

    def _count(self, **terms: jax.Array) -> None:
        totals = self.counts._asdict()
        added = {name: totals[name] + x.sum(dtype=totals[name].dtype) for name, x in terms.items()}
        self.state = self.counts._replace(**added), None

    def seal(self, box: Box) -> Box:
        return Paired(here(box), near(box))

    def equation(self, node: Node, boxes: list[Box]) -> list[Box]:
        # All that comes out of a loop is a pair, and much of that is a constant.
        pairs = zip(boxes, self._traced.facts[node], strict=True)
        return super().equation(node, [x if May.MOVE in fact else here(x) for x, fact in pairs])

    def run(self, body: Body, boxes: Sequence[Box]) -> list[Box]:
        if body.parent and body.parent.op.kind is Kind.CONTROL:
            # An operation may change a pair in place, and no tracer of the body may get out that way.
            boxes = [dataclasses.replace(x) if isinstance(x, Paired) else x for x in boxes]
        counts, settings = self.state
        if settings is not None:
            self._settings, self.state = jax.tree.map(_entered, self._settings, settings), (counts, None)
        return super().run(body, boxes)

    def shard_map(self, node: Node, boxes: list[Box]) -> list[Box]:
        """The settings enter with the state, since a `shard_map` cannot close over them."""
        before, settings = self.counts, self._settings
        self.state = Counts.none(), settings
        outs = super().shard_map(node, boxes)
        self._settings, self.state = settings, (jax.tree.map(jnp.add, before, self.counts), None)
        return outs

    def merge(self, axes: tuple[Any, ...]) -> None:
        self.state = lax.psum(vary(self.state), axes)

    def cond(self, node: Node, boxes: list[Box]) -> list[Box]:
        """Takes the point's branch, and then the nearby one if that is another. A loop compiles them once."""
        index, *operands = boxes
        if not isinstance(index, Paired):
            return super().cond(node, boxes)

        def take(carry: Any) -> Any:
            turn, before, self.state = carry
            # A backward branch that the point has not taken has only zeros for its residuals there.
            given = (
                [_turned(turn, x) for x in operands]
                if "transpose" in source.transformations(node)
                else operands
            )
            outs = Evaluator.cond(self, node, [here(_turned(turn, index)), *given])
            kept = [lax.select(turn == 0, x.here, old.here) for x, old in zip(outs, before, strict=True)]
            return turn + 1, list(map(Paired, kept, map(near, outs))), self.state

        switches = index.here != index.near
        self._count(needed=switches, complications=switches)
        blank = [self.seal(promoted(x)) for x in stand_in(node, None, [])]
        start = vary(jnp.int32(0), varying_axes(switches)), blank, vary(self.state)
        _, outs, self.state = lax.while_loop(lambda carry: carry[0] <= switches, take, start)
        return outs

    def loop(self, node: Node, boxes: list[Box]) -> list[Box]:
        """Runs a `while_loop` until both runs have ended, since a solver may need more trips nearby."""
        (test, body), consts = node.bodies, boxes[: node.carry.start]

        def going(carry: Any) -> Paired:
            values, state, trips, trips_here = carry
            outer, self._settings = self._settings, self._settings._replace(reach=jnp.float32(0))
            (flags,), _ = self._iterate(test, node.operands_of(test, [*consts, *values]), state, trips)
            self._settings = outer
            return Paired(flags.here, flags.near & (trips < 4 * trips_here + _SPARE_TRIPS))

        def either(carry: Any) -> jax.Array:
            flags = going(carry)
            return (flags.here | flags.near).any()

        def step(carry: Any) -> Any:
            (values, state, trips, trips_here), flags = carry, going(carry)
            outs, state = self._iterate(body, node.operands_of(body, [*consts, *values]), state, trips)
            outs = [jax.tree.map(select_lanes, flags, *pair) for pair in zip(outs, values, strict=True)]
            return outs, state, trips + 1, trips_here + flags.here.any()

        start = *self._leave(boxes[len(consts) :]), *vary([jnp.int32(0)] * 2)
        values, self.state, _, _ = lax.while_loop(either, step, start)
        return values


def _turned(turn: jax.Array, x: Box) -> Box:
    return (
        Paired(lax.select(turn == 0, x.here, x.near), x.near)
        if isinstance(x, Paired) and not is_ref(x.here)
        else x
    )


def _entered(outside: jax.Array | bool, x: jax.Array) -> jax.Array | bool:
    """The state is typed as differing between shards, and a setting must not make an operand so."""
    if isinstance(outside, bool):
        return outside
    return on_any_shard(x) if x.dtype == bool else largest(x, manual_axes())
