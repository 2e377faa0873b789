"""One evaluator for every rule table: it walks a jaxpr and rebuilds its control flow."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core, source_info_util
from jax.sharding import PartitionSpec

from stablenum import _compat
from stablenum._jaxpr.nodes import Body, Equation, Node, variables
from stablenum._mesh import spread_like, vary

Box = Any  # A value with whatever a subclass keeps beside it.


def bind(eqn: Equation, values: Sequence[Any], **changes: Any) -> list[Any]:
    """Applies the equation's primitive to other values."""
    out = eqn.primitive.bind(*values, **eqn.primitive.get_bind_params({**eqn.params, **changes}))
    return list(out) if eqn.primitive.multiple_results else [out]


class Evaluator:
    """Evaluates a jaxpr. Alone it changes nothing; a subclass supplies the rules.

    Attributes:
      state: a pytree of arrays that is threaded through loops, branches and shards in program order.
      iteration: the index in each loop around the current equation, outermost first.
    """

    names_readers = False  # Finding who first reads a constant takes a search, which few rules need.

    def __init__(self, state: Any = ()) -> None:
        self.state = state
        self.iteration: list[jax.Array] = []
        self._traceback: Any = None

    # What a subclass overrides.

    def lift(self, value: Any, reader: Node | None, role: str) -> Box:
        """Boxes a "literal" operand, a literal "result" of a jaxpr, or a "closure" constant."""
        return value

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
        jaxpr = body.jaxpr
        env = dict(zip(jaxpr.invars, boxes, strict=True))
        for var, const in zip(jaxpr.constvars, body.consts, strict=True):
            env[var] = self.lift(const, body.first_reader(var) if self.names_readers else None, "closure")
        last_use = {atom: node for node in body.nodes for atom in variables(node.eqn.invars)}
        kept = set(variables(jaxpr.outvars))

        def read(atom: Any, reader: Node | None, role: str) -> Box:
            if not isinstance(atom, core.Literal):
                return env[atom]
            return self.lift(atom.val, reader, "closure" if jnp.ndim(atom.val) else role)

        for node in body.nodes:
            with self._at(node):
                outs = self.equation(node, [read(atom, node, "literal") for atom in node.eqn.invars])
            env.update(zip(node.eqn.outvars, outs, strict=True))
            for var in variables(node.eqn.invars):  # Outside `jit` these are real buffers.
                if last_use[var] is node and var not in kept:
                    env.pop(var, None)
        return [read(atom, body.parent, "result") for atom in jaxpr.outvars]

    def equation(self, node: Node, boxes: list[Box]) -> list[Box]:
        if not node.bodies or not self.enters(node):
            return self.primitive(node, boxes)
        rule = {"scan": self._scan, "while": self._while, "cond": self._cond, "shard_map": self._shard_map}
        if node.name not in rule:
            return self.call(node, boxes)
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
    def _at(self, node: Node) -> Iterator[None]:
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
            place = jax.sharding.reshard if sharding.mesh.explicit_axes else lax.with_sharding_constraint
            return jax.tree.map(lambda x: place(x, sharding), self.seal(box))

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

    def _scan(self, node: Node, boxes: list[Box]) -> list[Box]:
        (body,), params = node.bodies, node.eqn.params
        consts, carried = _compat.scan_arity(node.eqn)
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

    def _while(self, node: Node, boxes: list[Box]) -> list[Box]:
        (test, body), params = node.bodies, node.eqn.params
        consts = boxes[: params["cond_nconsts"] + params["body_nconsts"]]

        def going(carry: Any) -> jax.Array:
            values, self.state, index = carry
            outs, _ = self._iterate(test, node.operands_of(test, [*consts, *values]), self.state, index)
            return self.value(outs[0])

        def step(carry: Any) -> Any:
            values, state, index = carry
            outs, state = self._iterate(body, node.operands_of(body, [*consts, *values]), state, index)
            if test.jaxpr.outvars[0].aval.ndim:  # Under `vmap`, lanes that have finished stand still.
                outs = jax.tree.map(functools.partial(_select_lanes, going(carry)), outs, values)
            return outs, state, index + 1

        start = *self._leave(boxes[len(consts) :]), vary(jnp.int32(0))
        values, self.state, _ = lax.while_loop(lambda carry: jnp.any(going(carry)), step, start)
        return values

    def _cond(self, node: Node, boxes: list[Box]) -> list[Box]:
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

    def _shard_map(self, node: Node, boxes: list[Box]) -> list[Box]:
        (body,), params = node.bodies, node.eqn.params
        mesh = params["mesh"]
        axes = tuple(axis for axis in mesh.axis_names if axis in params["newly_manual_axes"])
        iteration = self.iteration

        def shard(operands: list[Box], state: Any, indices: list[jax.Array]) -> Any:
            self.state, self.iteration = vary(state), list(indices)
            outs, self.state = self._leave(self.run(body, operands))
            self.merge(axes)
            specs = params["out_specs"]
            return [self.unshard(out, _unnamed(spec, axes)) for out, spec in zip(outs, specs, strict=True)], (
                self.state
            )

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
            outs, self.state = mapped(*self._leave(boxes), iteration)
        finally:
            self.iteration = iteration
        return outs

    def unshard(self, box: Box, axes: tuple[Any, ...]) -> Box:
        """Makes a result of `shard_map` the same along the `axes` over which it is replicated."""
        return box


def _unnamed(spec: PartitionSpec, axes: tuple[Any, ...]) -> tuple[Any, ...]:
    named = jax.tree.leaves(tuple(spec.partitions if hasattr(spec, "partitions") else spec))
    return tuple(axis for axis in axes if axis not in named)


def _select_lanes(going: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    return lax.select(spread_like(going, new, tuple(range(going.ndim))), new, old)
