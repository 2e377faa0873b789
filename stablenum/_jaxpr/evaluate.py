"""The one evaluator: it walks a jaxpr and rebuilds its control flow."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core, source_info_util
from jax.sharding import PartitionSpec

from stablenum._jaxpr.nodes import Body, Equation, Node
from stablenum._mesh import manual_axes, spread_like, vary, varying_axes, with_sharding

Box = Any  # A value with whatever a subclass keeps beside it.


def bind(eqn: Equation, values: Sequence[Any], **changes: Any) -> list[Any]:
    """Applies the equation's primitive to other values."""
    out = eqn.primitive.bind(*values, **eqn.primitive.get_bind_params({**eqn.params, **changes}))
    return list(out) if eqn.primitive.multiple_results else [out]


def bind_varying(eqn: Equation, values: Sequence[Any]) -> list[Any]:
    """Like `bind`, for values that may vary over more shards than the equation's.

    JAX types the counter of a loop as the same on all shards, even if they make different numbers of trips.
    """
    if not manual_axes():
        return bind(eqn, values)
    if eqn.primitive.name == "pvary":
        return vary(list(values), eqn.params["axes"])
    is_array = all(isinstance(jax.typeof(x), jax.core.ShapedArray) for x in values)
    alike = is_array and len({atom.aval.mat.varying for atom in eqn.invars}) == 1
    return bind(eqn, vary(list(values), frozenset().union(*map(varying_axes, values))) if alike else values)


class Evaluator:
    """Evaluates a jaxpr. Alone it changes nothing; a subclass supplies the rules.

    Attributes:
      state: a pytree of arrays that is threaded through loops, branches and shards in program order.
      iteration: the index in each loop around the current equation, outermost first.
    """

    def __init__(self, state: Any = ()) -> None:
        self.state = state
        self.iteration: list[Any] = []  # Arrays under a trace, and Python integers on the host.
        self._traceback: Any = None

    # What a subclass overrides.

    def lift(self, value: Any) -> Box:
        """Boxes a literal or a constant."""
        return value

    def closure(self, body: Body) -> list[Box]:
        """Boxes the constants that a body closes over."""
        return list(map(self.lift, body.consts))

    def value(self, box: Box) -> Any:
        return box

    def seal(self, box: Box) -> Box:
        """Returns a pytree of arrays whose structure depends on the value's type alone."""
        return box

    def primitive(self, node: Node, boxes: list[Box]) -> list[Box]:
        return bind(node.eqn, boxes)

    def enters(self, node: Node) -> bool:
        """Tells whether to look inside a node, or to hand it to `primitive` whole."""
        return True

    def settle(self) -> None:
        """Brings `state` up to date. Called before it crosses the edge of a loop, branch or shard."""

    def repeat(self, body: Body, boxes: list[Box]) -> list[Box]:
        """Runs one iteration of a loop."""
        return self.run(body, boxes)

    def follows_test(self, node: Node) -> bool:
        """Tells whether the test of a `while` may change `state`, and is to be shown to `decided`."""
        return False

    def decided(self, test: Box, boxes: list[Box]) -> list[Box]:
        """Sees the carry of such a loop, with the test that began its iteration or ended the loop."""
        return boxes

    def merge(self, axes: tuple[Any, ...]) -> None:
        """Makes `state` the same on all shards along `axes`."""

    def call(self, node: Node, boxes: list[Box]) -> list[Box]:
        """Inlines a `jit`, a custom-derivative call or the like, and keeps its shardings."""
        (body,), params = node.bodies, node.eqn.params
        if node.name == "remat2" and params["differentiated"] and params["prevent_cse"]:
            # Without the barrier XLA would keep the activations that the user chose to recompute.
            boxes = lax.optimization_barrier([self.seal(box) for box in boxes])
        boxes = self.constrain(node.operands_of(body, boxes), params.get("in_shardings"))
        return self.constrain(self.run(body, boxes), params.get("out_shardings"))

    # The walk.

    def run(self, body: Body, boxes: Sequence[Box]) -> list[Box]:
        env = dict(zip(body.invars, boxes, strict=True))
        env.update(zip(body.constvars, self.closure(body), strict=True))

        def read(atom: Any) -> Box:
            return self.lift(atom.val) if isinstance(atom, core.Literal) else env[atom]

        for node in body.nodes:
            with self.at(node):
                env.update(
                    zip(node.eqn.outvars, self.equation(node, list(map(read, node.eqn.invars))), strict=True)
                )
            for var in body.finished[node]:  # Outside `jit` these are real buffers.
                del env[var]
        return list(map(read, body.outvars))

    def equation(self, node: Node, boxes: list[Box]) -> list[Box]:
        if not node.bodies or not self.enters(node):
            return self.primitive(node, boxes)
        if node.is_call:
            return self.call(node, boxes)
        rule = {"scan": self.scan, "while": self.loop, "cond": self.cond, "shard_map": self.shard_map}
        with self.apart():
            return rule[node.name](node, boxes)

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        """Marks a stretch in which bodies become jaxprs again, so their frames need no joining."""
        outer, self._traceback = self._traceback, None
        try:
            yield
        finally:
            self._traceback = outer

    @contextlib.contextmanager
    def at(self, node: Node) -> Iterator[None]:
        """Gives new equations the source line and scope of `node`, so that reports still name it."""
        info, outer = node.eqn.source_info, self._traceback
        self._traceback = info.traceback + outer if info.traceback and outer else info.traceback or outer
        names = source_info_util.current_name_stack() + info.name_stack
        try:
            with source_info_util.user_context(self._traceback, name_stack=names), node.eqn.ctx.manager:
                yield
        finally:
            self._traceback = outer

    def constrain(self, boxes: list[Box], shardings: Sequence[Any] | None) -> list[Box]:
        """Applies the `in_shardings` or `out_shardings` of a `jit`."""

        def constrain(box: Box, sharding: Any) -> Box:
            if not isinstance(sharding, jax.NamedSharding):
                return box
            return jax.tree.map(lambda x: with_sharding(x, sharding), self.seal(box))

        return list(map(constrain, boxes, shardings)) if shardings else boxes

    def _leave(self, boxes: Sequence[Box]) -> tuple[list[Box], Any]:
        sealed = [self.seal(box) for box in boxes]
        self.settle()
        return sealed, vary(self.state)

    def _iterate(self, body: Body, boxes: list[Box], state: Any, index: jax.Array) -> tuple[list[Box], Any]:
        self.state = state
        self.iteration.append(index)
        try:
            return self._leave(self.repeat(body, boxes))
        finally:
            self.iteration.pop()

    def scan(self, node: Node, boxes: list[Box]) -> list[Box]:
        (body,), params = node.bodies, node.eqn.params
        consts, carried = node.carry.start, node.carried
        length, reverse = params["length"], params["reverse"]

        def step(carry: Any, xs: list[Box]) -> Any:
            values, state, index = carry
            outs, state = self._iterate(body, [*boxes[:consts], *values, *xs], state, index)
            return (outs[:carried], state, index + (-1 if reverse else 1)), outs[carried:]

        sealed, state = self._leave(boxes[consts:])
        start = sealed[:carried], state, jnp.int32(length - 1 if reverse else 0)
        (values, self.state, _), ys = lax.scan(
            step, start, sealed[carried:], length, reverse=reverse, unroll=params["unroll"]
        )
        return [*values, *ys]

    def loop(self, node: Node, boxes: list[Box]) -> list[Box]:
        (test, body), consts = node.bodies, boxes[: node.carry.start]

        def going(carry: Any) -> jax.Array:
            values, self.state, index = carry
            outs, _ = self._iterate(test, node.operands_of(test, [*consts, *values]), self.state, index)
            return self.value(outs[0])

        def step(carry: Any) -> Any:
            values, state, index = carry
            outs, state = self._iterate(body, node.operands_of(body, [*consts, *values]), state, index)
            if test.outvars[0].aval.ndim:  # Under `vmap`, lanes that have finished stand still.
                outs = jax.tree.map(functools.partial(select_lanes, going(carry)), outs, values)
            return outs, state, index + 1

        start = *self._leave(boxes[len(consts) :]), vary(jnp.int32(0))
        if self.follows_test(node):
            return self._loop_carrying_test(node, consts, start)
        values, self.state, _ = lax.while_loop(lambda carry: jnp.any(going(carry)), step, start)
        return values

    def _loop_carrying_test(self, node: Node, consts: list[Box], start: tuple[Any, ...]) -> list[Box]:
        """Nothing but a predicate can leave JAX's own test, so this one runs at the end of the body."""
        test, body = node.bodies

        def tested(values: list[Box], state: Any, index: jax.Array) -> Any:
            (going,), state = self._iterate(test, node.operands_of(test, [*consts, *values]), state, index)
            return going, values, state, index

        def step(carry: Any) -> Any:
            going, values, state, index = carry
            outs, state = self._iterate(body, node.operands_of(body, [*consts, *values]), state, index)
            if test.outvars[0].aval.ndim:
                outs = jax.tree.map(functools.partial(select_lanes, self.value(going)), outs, values)
            return tested(self.decided(going, outs), state, index + 1)

        end = lax.while_loop(lambda carry: jnp.any(self.value(carry[0])), step, tested(*start))
        going, values, self.state, _ = end
        return self.decided(going, values)

    def cond(self, node: Node, boxes: list[Box]) -> list[Box]:
        def branch(body: Body, state: Any) -> Any:
            self.state = state
            return self._leave(self.run(body, boxes[1:]))

        branches: list[Callable[..., Any]] = [functools.partial(branch, body) for body in node.bodies]
        _, state = self._leave([])
        if platforms := node.eqn.params.get("branches_platforms"):
            pairs = zip(platforms, branches, strict=True)
            choices = {name: run for names, run in pairs for name in names or ("default",)}
            outs, self.state = lax.platform_dependent(state, **choices)
        else:
            outs, self.state = lax.switch(self.value(boxes[0]), branches, state)
        return outs

    def shard_map(self, node: Node, boxes: list[Box]) -> list[Box]:
        (body,), params = node.bodies, node.eqn.params
        mesh, axes = params["mesh"], mapped_axes(node)
        iteration = self.iteration

        def shard(operands: list[Box], state: Any, indices: list[jax.Array]) -> Any:
            self.state, self.iteration = vary(_unpacked(state)), list(indices)
            outs, self.state = self._leave(self.run(body, operands))
            self.merge(axes)
            specs = params["out_specs"]
            return [
                self.unshard(out, unnamed_axes(spec, axes)) for out, spec in zip(outs, specs, strict=True)
            ], _packed(self.state)

        whole = PartitionSpec()
        mapped = jax.shard_map(
            shard,
            mesh=mesh,
            in_specs=(list(params["in_specs"]), whole, whole),
            out_specs=(list(params["out_specs"]), whole),
            axis_names=set(axes),
            check_vma=params["check_vma"],
        )
        try:
            operands, state = self._leave(boxes)
            outs, state = mapped(operands, _packed(state), iteration)
        finally:
            self.iteration = iteration
        self.state = _unpacked(state)
        return outs

    def unshard(self, box: Box, axes: tuple[Any, ...]) -> Box:
        """Makes a result of `shard_map` the same along the `axes` over which it is replicated."""
        return box


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Empty:
    """Stands for an array with no elements, which crashes JAX 0.11 if it enters a `shard_map`."""

    shape: tuple[int, ...]
    dtype: Any


def _packed(state: Any) -> Any:
    return jax.tree.map(lambda x: x if jnp.size(x) else _Empty(x.shape, x.dtype), state)


def _unpacked(state: Any) -> Any:
    def unpacked(x: Any) -> Any:
        return jnp.zeros(x.shape, x.dtype) if isinstance(x, _Empty) else x

    return jax.tree.map(unpacked, state, is_leaf=lambda x: isinstance(x, _Empty))


def mapped_axes(node: Node) -> tuple[Any, ...]:
    """Returns the mesh axes over which a `shard_map` maps, in the mesh's order."""
    params = node.eqn.params
    return tuple(axis for axis in params["mesh"].axis_names if axis in params["newly_manual_axes"])


def unnamed_axes(spec: PartitionSpec, axes: tuple[Any, ...]) -> tuple[Any, ...]:
    named = jax.tree.leaves(tuple(spec.partitions if hasattr(spec, "partitions") else spec))
    return tuple(axis for axis in axes if axis not in named)


def select_lanes(going: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    """Takes `new` where `going` holds, which has their leading axes."""
    return lax.select(spread_like(going, new, tuple(range(jnp.ndim(going)))), new, old)
