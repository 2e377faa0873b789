"""Evaluates a step with every float held in float64, on one device and with no side effect."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stablenum import _compat
from stablenum._jaxpr import effects, source
from stablenum._jaxpr.evaluate import Evaluator, mapped_axes
from stablenum._jaxpr.nodes import Body, Node, Value
from stablenum._jaxpr.sites import holds_floats
from stablenum._primitives import Kind
from stablenum._wide import constants, operations, shards
from stablenum._wide.operations import DOUBLE, OWN, floats, wide_dtype, widened

_MOST_RECORDED = 1 << 26  # Elements of one node, over all iterations. That is 512 MiB of float64.


@dataclasses.dataclass(frozen=True)
class Wiring:
    """What is static about one program.

    Attributes:
      rounding: numbers the nodes that may round. All others compute in float64.
      recorded: numbers the nodes whose results come back.
      sample: the most elements to record of each result, or None for all in their own shape.
    """

    platform: str
    rounding: Mapping[Node, int]
    recorded: Mapping[Node, int]
    sample: int | None


class Given(NamedTuple):
    """What a program takes besides the step's arrays.

    Attributes:
      bits: for each node that may round, the fewest bits with which it computes. As slices of one array, they
        would keep XLA from sharing kernels between layers, and 12 layers took four times as long to compile.
      repeats: for each recorded node, whether it gives what its record holds in place of its own result.
      most_trips: where each `while` is cut off. In another precision it may never end.
      extra: a pytree of arrays for a subclass of the evaluator.
    """

    consts: list[list[Value]]
    tapes: effects.Tapes
    bits: list[Value]
    repeats: list[Value]
    most_trips: Value
    extra: Any = None


class Observed(NamedTuple):
    """The records by their number, and the most trips that a `while` has made."""

    records: dict[int, list[Value]]
    trips: Value


def is_draw(node: Node) -> bool:
    """Tells a part of a sampler of `jax.random`. It keeps its dtypes, so that it draws the same numbers."""
    files = (level.home.jaxpr.debug_info.func_filename for level in node.lineage() if level.parent)
    return any(file and _compat.is_random_module(source.module_of(file) or "") for file in files)


def is_foreign(node: Node) -> bool:
    """Tells an operation on floats that has no float64 form: a kernel, a callback, or a look at the bits."""
    is_opaque = node.op.kind is Kind.OPAQUE and not shards.is_collective(node)
    reads_bits = node.name in ("bitcast_convert_type", "nextafter") and node.op.kind is not Kind.IDENTITY
    is_made_here = node.name in ("iota", "empty", "empty2", "zeros_like")
    has_floats = floats([*node.eqn.invars, *node.eqn.outvars])
    return bool(has_floats and (is_opaque or reads_bits) and not (is_made_here or node.bodies))


def _recorded_atoms(node: Node) -> list[Any]:
    """The derivative of max pooling chooses inside, by its second operand."""
    return node.eqn.invars[1:] if node.name == "select_and_scatter_add" else node.eqn.outvars


def _trips(node: Node) -> tuple[int, ...] | None:
    """Returns the lengths of the loops around the node, or None if only its last iteration is recorded."""
    lengths = tuple(loop.eqn.params.get("length", 0) for loop in node.loops())
    size = math.prod(lengths) * sum(atom.aval.size for atom in _recorded_atoms(node))
    return lengths if not lengths or 0 < size <= _MOST_RECORDED else None


def _stride(size: int, sample: int) -> int:
    return size // sample | 1  # An even one would meet only some columns of most matrices.


def blank_record(node: Node, sample: int | None) -> list[np.ndarray]:
    """Its first axes are those of the shards around the node, and then those of the loops."""
    maps = [level for level in node.lineage() if level.name == "shard_map" and level is not node][::-1]
    lead = (
        *(each.eqn.params["mesh"].shape[axis] for each in maps for axis in mapped_axes(each)),
        *(_trips(node) or ()),
    )
    avals = [atom.aval for atom in _recorded_atoms(node)]
    shapes = [(len(range(0, a.size, _stride(a.size, sample))),) if sample else a.shape for a in avals]
    return [np.zeros((*lead, *shape), wide_dtype(a.dtype)) for a, shape in zip(avals, shapes, strict=True)]


class WideEvaluator(Evaluator):
    state: Observed

    def __init__(self, root: Body, wiring: Wiring, given: Given, records: dict[int, list[Value]]) -> None:
        super().__init__(Observed(records, jnp.int32(0)))
        self._wiring, self._given, self.extra = wiring, given, given.extra
        self._consts = dict(zip(closures(root), given.consts, strict=True))
        self._tapes = dict(zip(effects.recordable(root), given.tapes, strict=True))

    def lift(self, value: Value) -> Value:
        return np.asarray(value, getattr(value, "dtype", None))

    def closure(self, body: Body) -> list[Value]:
        return widened(self._consts.get(body, body.consts), body.constvars)

    def at(self, node: Node) -> Any:
        return contextlib.nullcontext()  # The equation's own context has the step's mesh.

    def constrain(self, boxes: list[Value], shardings: Sequence[Any] | None) -> list[Value]:
        return boxes

    def run(self, body: Body, boxes: Sequence[Value]) -> list[Value]:
        return widened(super().run(body, boxes), body.outvars)

    def equation(self, node: Node, boxes: list[Value]) -> list[Value]:
        boxes = widened(boxes, node.eqn.invars)
        if quiet := effects.quiet_branch(node):
            return self.run(quiet, boxes[1:])
        if node not in self._wiring.recorded:
            return super().equation(node, boxes)
        if node.name == "select_and_scatter_add":
            return super().equation(node, [boxes[0], *self._record(node, boxes[1:])])
        return self._record(node, super().equation(node, boxes))

    def _record(self, node: Node, values: list[Value]) -> list[Value]:
        number, sample, trips = self._wiring.recorded[node], self._wiring.sample, _trips(node)
        at, tracks = (
            tuple(self.iteration) if trips else (),
            list(map(jnp.asarray, self.state.records[number])),
        )
        if operations.is_choice(node) and not sample and trips is not None:
            # The values of a sort or a `top_k` change little when their order does, so they stay.
            values = [
                x
                if node.op.orders and holds_floats(jax.typeof(x))
                else lax.select(self._given.repeats[number], track[at], x)
                for x, track in zip(values, tracks, strict=True)
            ]
        kept = [jnp.ravel(x)[:: _stride(jnp.size(x), sample)] for x in values] if sample else values
        tracks = [track.at[at].set(x) if at else x for track, x in zip(tracks, kept, strict=True)]
        self.state = self.state._replace(records=self.state.records | {number: tracks})
        return values

    # Operations.

    def primitive(self, node: Node, boxes: list[Value]) -> list[Value]:
        if node.op.kind is Kind.IDENTITY:
            return boxes
        if node.op.kind is Kind.EFFECT:
            taped = [track[tuple(self.iteration)] for track in self._tapes.get(node, ())]
            return widened(taped or [np.zeros(var.aval.shape) for var in node.eqn.outvars], node.eqn.outvars)
        if is_foreign(node) or is_draw(node):
            return operations.in_own_dtypes(node, boxes)
        if node not in self._wiring.rounding:
            return self._exact(node, self._with_constants(node, boxes, DOUBLE))
        bits = self._given.bits[self._wiring.rounding[node]]
        boxes = self._with_constants(node, boxes, bits)
        if mantissa := operations.product_bits(node, self._wiring.platform):
            boxes[:2] = [operations.cut_operand(x, bits, mantissa) for x in boxes[:2]]
        if operations.rounds_inside(node) and not shards.is_collective(node):
            own = functools.partial(operations.in_own_dtypes, node)
            return lax.cond(
                bits <= operations.width(node), own, lambda xs: self._rounded(node, xs, bits), boxes
            )
        return self._rounded(node, boxes, bits)

    def _with_constants(self, node: Node, boxes: list[Value], bits: Value) -> list[Value]:
        written = constants.as_written(node)
        return [jnp.where(bits == OWN, x, written[i]) if i in written else x for i, x in enumerate(boxes)]

    def _rounded(self, node: Node, boxes: list[Value], bits: Value) -> list[Value]:
        pairs = zip(self._exact(node, boxes), (var.aval for var in node.eqn.outvars), strict=True)
        return [operations.rounded(x, bits, aval.dtype) if holds_floats(aval) else x for x, aval in pairs]

    def _exact(self, node: Node, boxes: list[Value]) -> list[Value]:
        if shards.is_collective(node):
            return widened([shards.collective(node, x) for x in boxes], node.eqn.outvars)
        inner = {
            name: self._retraced(x) for name, x in node.eqn.params.items() if name.endswith("jaxpr") and x
        }
        return operations.in_float64(node, boxes, **inner)

    def _retraced(self, jaxpr: Any) -> Any:
        """A scatter or a `reduce` has the function that combines two elements as a jaxpr of their dtype."""
        body = Body(jaxpr)
        types = [jax.ShapeDtypeStruct(var.aval.shape, wide_dtype(var.aval.dtype)) for var in body.invars]
        wide = jax.make_jaxpr(lambda *xs: self.run(body, xs))(*types)
        return wide if type(wide) is type(jaxpr) else _compat.open_jaxpr(wide)[0]

    # Loops and shards.

    def repeat(self, body: Body, boxes: list[Value]) -> list[Value]:
        outs, loop = self.run(body, boxes), body.parent
        if loop is None or loop.name != "while":
            return outs
        if body is loop.bodies[0]:
            return [outs[0] & (self.iteration[-1] < self._given.most_trips)]
        self.state = self.state._replace(trips=jnp.maximum(self.state.trips, self.iteration[-1] + 1))
        return outs

    def shard_map(self, node: Node, boxes: list[Value]) -> list[Value]:
        (body,), params, axes, outer = node.bodies, node.eqn.params, mapped_axes(node), self.state
        inside = {self._wiring.recorded[each] for each in body.walk() if each in self._wiring.recorded}

        def shard(records: dict[int, list[Value]]) -> tuple[list[Value], Observed]:
            self.state = Observed(records, outer.trips)
            blocks = [shards.own_block(*pair, axes) for pair in zip(boxes, params["in_specs"], strict=True)]
            results = zip(self.run(body, blocks), params["out_specs"], strict=True)
            return [shards.whole(*pair, axes) for pair in results], self.state

        for axis in reversed(axes):
            shard = jax.vmap(shard, axis_name=axis, axis_size=params["mesh"].shape[axis])
        outs, inner = shard({number: outer.records[number] for number in inside})
        self.state = Observed(outer.records | inner.records, inner.trips.max())
        return [x[(0,) * len(axes)] for x in outs]


def closures(root: Body) -> list[Body]:
    """Lists the bodies that close over arrays. Those are passed to the program, or XLA would fold them."""
    return [body for body in (root, *(body for node in root.walk() for body in node.bodies)) if body.consts]
