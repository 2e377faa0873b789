"""Rewrites the user's function, before it is differentiated, into the one that a repair looks at."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching

from stablenum._finite import widen
from stablenum._jaxpr import dataflow
from stablenum._jaxpr.evaluate import Evaluator, bind
from stablenum._jaxpr.nodes import Body, Node
from stablenum._mesh import spread_like
from stablenum._primitives import ROUNDINGS, Edge
from stablenum._stabilize import scopes
from stablenum._stabilize.formulas import formula
from stablenum._stabilize.program import Outcome
from stablenum._stabilize.rules import Arrays, differentiable, floats, placed
from stablenum._tree import is_inexact

_SIDES = {"max": (1,), "min": (-1,), "clamp": (1, -1)}  # The sides of its bound that each lets through.


def careful(body: Body, args: Sequence[jax.Array]) -> Outcome:
    results = floats(map(jnp.asarray, Preparer().run(body, args)))
    return Outcome(results, [jnp.isfinite(widen(x)) for x in results], results)


class Preparer(Evaluator):
    """Gives the same values, with the rules of `formulas.py` and with each singular result marked."""

    def __init__(self, state: Any = ()) -> None:
        super().__init__(state)
        # By its id, each result of a clamp, which this keeps alive, and the clamps that it has come through.
        self._clamped: dict[int, tuple[jax.Array, list[tuple[str, Arrays]]]] = {}

    def enters(self, node: Node) -> bool:
        return not node.op.own_rule

    def call(self, node: Node, boxes: Arrays) -> Arrays:
        if node.name != "remat2":
            return super().call(node, boxes)

        def run(boxes: Arrays, state: Any) -> tuple[Arrays, Any]:
            self.state = state
            return self.run(node.bodies[0], boxes), self.state

        params = node.eqn.params
        again = jax.checkpoint(run, prevent_cse=bool(np.any(params["prevent_cse"])), policy=params["policy"])
        with self.apart():
            outs, self.state = again(boxes, self.state)
        return outs

    def primitive(self, node: Node, boxes: Arrays) -> Arrays:
        if node.name == "stablenum_mark":
            return boxes
        if node.op.own_rule:
            with jax.named_scope(scopes.OWN_RULE):
                outs = bind(node.eqn, boxes)
            return [_straight_through(node, boxes, outs[0])] if len(outs) == 1 else outs
        boxes = list(boxes)
        for edge in node.edges:
            boxes[edge.operand] = self._unclamped(boxes[edge.operand], edge)
        outs = with_formula(node, boxes)
        if node.name in _SIDES and floats(outs):
            before = [clamp for x in boxes for clamp in self._clamps(x)[-1:]]
            self._clamped[id(outs[0])] = outs[0], [*before, (node.name, boxes)]
        return [_marked(node, boxes, outs[0])] if node.edges and node.op.domain and not node.op.pole else outs

    def _clamps(self, x: jax.Array) -> list[tuple[str, Arrays]]:
        return self._clamped[id(x)][1] if id(x) in self._clamped else []

    def _unclamped(self, x: jax.Array, edge: Edge) -> jax.Array:
        """Skips a clamp that only touches the edge, as in `arccos(clip(cosine, -1, 1))` at 1.

        It marks the end of the domain. So its flat side is no evidence against a derivative.
        """
        for name, operands in self._clamps(x):
            if edge.is_end and edge.side in _SIDES[name]:
                tied = operands[1:2] if name == "clamp" else operands
                ties = functools.reduce(
                    operator.and_, [lax.stop_gradient(y) == edge.point for y in (x, *tied)]
                )
                x = jnp.where(ties, edge.point + sum(jnp.asarray(y) - edge.point for y in tied), x)
        return x


def with_formula(node: Node, operands: Arrays) -> Arrays:
    """Applies the node's primitive, with its rule from `formulas.py` if it has one."""
    eqn, traced = node.eqn, [i for i, x in enumerate(operands) if isinstance(x, jax.core.Tracer)]
    if not ((own := formula(eqn)) and floats(operands[i] for i in traced)):
        return bind(eqn, operands)
    fixed = placed(operands, traced, [None] * len(traced))

    def rule(xs: Sequence[jax.Array], moving: dict[int, jax.Array]) -> tuple[Arrays, Arrays]:
        tangents = placed([None] * len(fixed), [traced[i] for i in moving], moving.values())
        return own(eqn, placed(fixed, traced, xs), tangents)

    apply = differentiable(lambda *xs: bind(eqn, placed(fixed, traced, xs)), rule)
    return apply(*(operands[i] for i in traced))


def _straight_through(node: Node, operands: Arrays, out: jax.Array) -> jax.Array:
    """Makes a function that is constant in an operand, and has a rule that says otherwise, move with it."""

    def before(place: dataflow.Place) -> list[dataflow.Place]:
        producer = place.producer
        if producer is None or producer.bodies:
            return [] if place.body is body and not producer else dataflow.passed_from(place)
        is_constant = producer.name in ("sign", *ROUNDINGS) or not is_inexact(place.atom.aval)
        return [] if is_constant else dataflow.operands(producer)

    (body,) = node.bodies
    reached = {id(place.atom) for place in dataflow.backward([dataflow.Place(body, body.outvars[0])], before)}
    for var, x in zip(body.invars, node.operands_of(body, operands), strict=True):
        if (
            id(var) not in reached
            and floats([x])
            and (var.aval.shape, var.aval.dtype) == (out.shape, out.dtype)
        ):
            return out + scopes.without_tangent(jnp.nan_to_num(x - lax.stop_gradient(x)))
    return out


def _marked(node: Node, operands: Arrays, out: jax.Array) -> jax.Array:
    singular = functools.reduce(operator.or_, [jnp.equal(operands[0], edge.point) for edge in node.edges])
    if node.name == "pow":
        singular &= jnp.real(operands[1]) < 1
    return singular_p.bind(out, spread_like(singular, out))


def _transpose(cotangent: Any, _: Any, singular: jax.Array) -> list[Any]:
    """An infinite slope that meets a cotangent other than 0 is, as a rule, a point with no derivative."""
    cotangent = ad.instantiate_zeros(cotangent)
    with jax.named_scope(scopes.NO_DERIVATIVE):
        dropped = lax.bitwise_and(singular, widen(cotangent) != 0)
    return [lax.select(dropped, jnp.zeros_like(cotangent), cotangent), None]


def _batch(args: Arrays, dims: Sequence[int | None]) -> tuple[jax.Array, int]:
    size = next(x.shape[dim] for x, dim in zip(args, dims, strict=True) if dim is not None)
    x, singular = (batching.bdim_at_front(x, dim, size) for x, dim in zip(args, dims, strict=True))
    return singular_p.bind(x, spread_like(singular, x)), 0


# Returns its first operand. The second says which elements are results at a singular point.
singular_p = core.Primitive("stablenum_singular")
singular_p.def_impl(lambda x, singular: x)
singular_p.def_abstract_eval(lambda x, singular: x)
ad.primitive_jvps[singular_p] = lambda xs, ts: (xs[0], singular_p.bind(ad.instantiate_zeros(ts[0]), xs[1]))
ad.primitive_transposes[singular_p] = _transpose
batching.primitive_batchers[singular_p] = _batch
