"""Evaluates a derivative rule, and mends the coefficients by which it multiplies its tangents."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stablenum._finite import widen
from stablenum._jaxpr.evaluate import Evaluator, bind
from stablenum._jaxpr.nodes import Body, Node
from stablenum._mesh import spread_like
from stablenum._stabilize import products
from stablenum._tree import is_inexact

CONTRACTIONS = ("dot_general", "conv_general_dilated", "ragged_dot_general")
_SOLVES = ("triangular_solve", "custom_linear_solve", "tridiagonal_solve")
_CAN_OVERFLOW = (
    "mul",
    "div",
    "add",
    "sub",
    "neg",
    "square",
    "integer_pow",
    "pow",
    "exp",
    "convert_element_type",
)


@dataclasses.dataclass(frozen=True)
class Term:
    """A value in a rule.

    Attributes:
      linear: whether it depends on a tangent.
      overflowed: for a coefficient, where its infinity stands for a finite number that is too large.
    """

    value: Any
    linear: bool = False
    overflowed: Any = False


def finite(x: Any) -> jax.Array:
    return jnp.isfinite(widen(x))


class Mender(Evaluator):
    """Evaluates one rule.

    Args:
      evaluate: computes a node that involves no tangent, in such a way that its own derivative is mended.
      results: the values that are being differentiated. None asks only that zero tangents leak nothing.

    Attributes:
      zeroed: scalars that tell whether a coefficient was zeroed with no way to know which result it serves.
    """

    def __init__(
        self, evaluate: Callable[[Node, list[Any]], list[Any]], results: Sequence[Any] | None
    ) -> None:
        super().__init__()
        self._evaluate, self._results = evaluate, results
        self.zeroed: list[jax.Array] = []

    def lift(self, value: Any, reader: Node | None, role: str) -> Term:
        return Term(value)

    def enters(self, node: Node) -> bool:
        return node.name in ("jit", "closed_call", "eval_jaxpr")

    def call(self, node: Node, boxes: list[Term]) -> list[Term]:
        return self.run(node.bodies[0], boxes)

    def primitive(self, node: Node, boxes: list[Term]) -> list[Term]:
        values = [box.value for box in boxes]
        if not any(box.linear for box in boxes):
            outs = self._evaluate(node, values)
            return [Term(out, overflowed=_overflowed(node, boxes, out)) for out in outs]
        one_tangent = sum(box.linear for box in boxes) == 1
        if one_tangent and (node.name == "mul" or (node.name == "div" and boxes[0].linear)):
            outs = [self._scale(node, boxes)]
        elif one_tangent and node.name in CONTRACTIONS and self._results is None:
            outs = [contraction(node, values, linear=int(boxes[1].linear))]
        elif node.name in (*CONTRACTIONS, *_SOLVES) and self._results is not None:
            outs = bind(node.eqn, self._regular(node, boxes))
        else:
            outs = bind(node.eqn, values)
        return [Term(out, linear=True) for out in outs]

    def _scale(self, node: Node, boxes: list[Term]) -> Any:
        tangent, coefficient = boxes if boxes[0].linear else boxes[::-1]
        c, divide, like = coefficient.value, node.name == "div", node.eqn.outvars[0].aval
        known = (
            not isinstance(c, jax.core.Tracer)
            and np.ndim(c) == 0
            and np.isfinite(c)
            and not (divide and c == 0)
        )
        if known or not is_inexact(like) or {jax.typeof(box.value).dtype for box in boxes} != {like.dtype}:
            return bind(node.eqn, [box.value for box in boxes])[0]
        if self._results is not None:
            singular = (
                (widen(c) == 0) | jnp.isnan(widen(c))
                if divide
                else ~finite(c) & ~jnp.asarray(coefficient.overflowed)
            )
            if (
                len(self._results) == 1
                and jnp.shape(self._results[0]) == like.shape
                and self._results[0] is not None
            ):
                singular = spread_like(singular, like) & finite(self._results[0])
                c = spread_like(c, like)
            else:
                self.zeroed.append(singular.any())
            # To divide by infinity is to multiply by zero. A cotangent that is not finite stays so.
            c = jnp.where(singular, jnp.asarray(jnp.inf if divide else 0, like.dtype), c)
        return products.scale(tangent.value, c, like, divide=divide)

    def _regular(self, node: Node, boxes: list[Term]) -> list[Any]:
        """Returns the operands of a product or a solve, with nothing left in them that spreads a NaN."""
        values = [box.value for box in boxes]
        pivots = _pivoted_matrices(node)
        for i, box in enumerate(boxes):
            if not box.linear and is_inexact(jax.typeof(box.value)):
                x = jnp.asarray(box.value)
                bad, fill = ~finite(x), jnp.zeros_like(x)
                if i in pivots:
                    eye = spread_like(jnp.eye(x.shape[-1], dtype=bool), x)
                    bad, fill = bad | (eye & (x == 0)), eye.astype(x.dtype)
                self.zeroed.append(bad.any())
                values[i] = jnp.where(bad, fill, x)
        return values


def contraction(node: Node, values: Sequence[Any], linear: int) -> Any:
    """Computes a matrix product or a convolution whose operand number `linear` is a tangent."""
    eqn, rest = node.eqn, list(values[2:])
    if rest:  # The group sizes of a ragged product would be closed over, which a primitive cannot hold.
        return bind(eqn, values)[0]

    def fn(t: Any, c: Any) -> Any:
        return bind(eqn, [c, t] if linear else [t, c])[0]

    return products.contract(values[linear], values[1 - linear], fn)


def _pivoted_matrices(node: Node) -> list[int]:
    """Returns the operands that are triangular factors, whose diagonals are divided by."""
    if node.name == "triangular_solve":
        return [] if node.eqn.params["unit_diagonal"] else [0]
    if node.name != "custom_linear_solve":
        return []
    body: Body = node.bodies[0]
    inner = {each.name for each in body.walk()}
    if "triangular_solve" not in inner or inner & {"lu", "cholesky", "qr", "while"}:
        return []
    lengths = node.eqn.params["const_lengths"]
    shapes = {i: node.eqn.invars[i].aval.shape for i in range(lengths.matvec + lengths.vecmat, sum(lengths))}
    return [i for i, shape in shapes.items() if len(shape) > 1 and shape[-1] == shape[-2]]


def _overflowed(node: Node, boxes: list[Term], out: Any) -> Any:
    """An infinity has overflowed if finite, nonzero operands made it, or if it comes from one that has."""
    if node.name not in _CAN_OVERFLOW or not is_inexact(jax.typeof(out)):
        return False
    operands = [widen(box.value) for box in boxes]
    fresh = functools.reduce(jnp.logical_and, [jnp.isfinite(x) & (x != 0) for x in operands])
    return jnp.isinf(lax.stop_gradient(widen(out))) & functools.reduce(
        jnp.logical_or, [box.overflowed for box in boxes], fresh
    )
