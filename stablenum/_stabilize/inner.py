"""Prepares a function that takes a derivative of its own, as a loss on forces or on a PDE's residual does.

JAX has already made that derivative, so its operations are found and marked afterwards.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from stablenum._finite import widen
from stablenum._jaxpr import source
from stablenum._jaxpr.nodes import Body, Node
from stablenum._jaxpr.phases import Phases
from stablenum._mesh import vary
from stablenum._primitives import Kind
from stablenum._stabilize import scopes
from stablenum._stabilize.prepare import Preparer, with_formula
from stablenum._stabilize.program import Outcome
from stablenum._stabilize.rules import Arrays, floats, replaced


def holds_derivative(body: Body) -> bool:
    return any("jvp" in source.transformations(node) for node in body.walk())


def careful(body: Body, args: Sequence[jax.Array]) -> Outcome:
    evaluator = _InnerPreparer(body)
    results = floats(map(jnp.asarray, evaluator.run(body, args)))
    # The results are derivatives, which may jump. It is the inner function's value that must not.
    sound = [jnp.isfinite(widen(x)) & jnp.isfinite(evaluator.state) for x in results]
    return Outcome(results, sound, [evaluator.state])


def _is_inner(node: Node | None) -> bool:
    return node is not None and any("jvp" in source.transformations(level) for level in node.lineage())


def _is_traced_apart(node: Node | None) -> bool:
    return node is None or node.op.kind is Kind.CONTROL or node.name == "remat2"


def _argument(x: jax.Array) -> jax.Array:
    with jax.named_scope(scopes.INNER_ARGUMENT):
        return lax.copy_p.bind(x)


class _InnerPreparer(Preparer):
    """Its state is the sum of the values of the inner functions. Its tables go by the ids of arrays."""

    def __init__(self, body: Body) -> None:
        super().__init__(jnp.float32(0))
        self._phases = Phases(body)
        self._unread: dict[int, jax.Array] = {}  # A value that no inner operation reads is a result.
        self._slopes: dict[int, jax.Array] = {}  # These, and what is made of them, are no values.
        self._scalars: set[complex] = {0}
        self._inside: dict[int, tuple[jax.Array, jax.Array]] = {}  # Each array, and what inner code reads.

    def run(self, body: Body, boxes: Sequence[jax.Array]) -> Arrays:
        if not _is_traced_apart(body.parent):
            return super().run(body, boxes)
        outer, self._unread, self._inside = (self._unread, self._inside), {}, {}
        outs = super().run(body, boxes)
        if _is_inner(body.parent):
            self._read(outs)
        for x in self._unread.values():
            self.state += widen(scopes.without_tangent(x)).real.sum().astype(jnp.float32)
        self._unread, self._inside = outer
        return outs

    def equation(self, node: Node, boxes: Arrays) -> Arrays:
        if _is_traced_apart(node):
            self._read(boxes)
        if not _is_inner(node) or _is_inner(node.parent):
            return super().equation(node, boxes)
        outs = super().equation(node, list(map(self._entered, boxes)))
        self._inside.update({id(x): (x, x) for x in outs})
        return outs

    def _entered(self, x: jax.Array) -> jax.Array:
        """The jaxpr does not say what the inner derivative is taken in. It may be any array from outside."""
        if not (isinstance(x, jax.core.Tracer) or jnp.ndim(x)) or not floats([x]) or isinstance(x, jax.Ref):
            return x
        if id(x) not in self._inside:
            self._inside[id(x)] = x, _argument(x)
        return self._inside[id(x)][1]

    def primitive(self, node: Node, boxes: Arrays) -> Arrays:
        if not _is_inner(node) or node.name == "stablenum_mark":
            return super().primitive(node, boxes)
        is_slope = self._phases.is_backward(node)
        with jax.named_scope(scopes.INNER_SLOPE if is_slope else scopes.INNER_VALUE):
            outs = with_formula(node, self._with_scalar_arguments(node, boxes))
        if is_slope or any(id(x) in self._slopes for x in boxes):
            self._slopes.update({id(x): x for x in outs})
        else:
            self._read(boxes)
            self._unread.update({id(x): x for x in floats(outs)} if len(outs) == 1 else {})
        return outs

    def merge(self, axes: tuple[Any, ...]) -> None:
        self.state = lax.psum(vary(self.state), axes)

    def _read(self, boxes: Arrays) -> None:
        for x in boxes:
            self._unread.pop(id(x), None)

    def _with_scalar_arguments(self, node: Node, operands: Arrays) -> Arrays:
        """The argument of `jax.grad(u)(1.0)` is a literal, and looks like any constant of the same value.

        It is taken to be 0, or a literal that makes an operation singular with no array's help.
        """
        scalars = [i for i, x in enumerate(operands) if not (isinstance(x, jax.core.Tracer) or jnp.ndim(x))]
        if node.op.kind is not Kind.ELEMENTWISE or len(floats(operands)) < len(operands):
            return operands
        values = [complex(operands[i]) for i in scalars]
        cancels = node.name in ("add", "sub") and len(values) == 2 and abs(values[0]) == abs(values[1])
        if cancels or any(
            edge.operand in scalars and operands[edge.operand] == edge.point for edge in node.edges
        ):
            self._scalars.update(values if len(values) == len(operands) else ())
        if node.name in ("add", "sub"):  # Python's `sum` adds a 0, and both sides of `1 - x` must not move.
            scalars = scalars[1:]
        return replaced(
            operands, {i: _argument(operands[i]) for i in scalars if complex(operands[i]) in self._scalars}
        )
