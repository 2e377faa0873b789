"""Rewrites the user's function into the one whose derivative a repair looks at."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stablenum._finite import widen
from stablenum._jaxpr import source
from stablenum._jaxpr.evaluate import Evaluator, bind
from stablenum._jaxpr.nodes import Body, Node
from stablenum._jaxpr.phases import Phases
from stablenum._mesh import vary
from stablenum._stabilize import clamps
from stablenum._stabilize.formulas import formula
from stablenum._stabilize.names import CONTROL_FLOW, HAVE_RULES, INNER_SLOPE, INNER_VALUE
from stablenum._stabilize.program import Outcome
from stablenum._stabilize.rules import Arrays, differentiable, floats, placed


def is_differentiated(node: Node) -> bool:
    return any("jvp" in source.transformations(level) for level in node.lineage())


def holds_derivative(body: Body) -> bool:
    return any("jvp" in source.transformations(node) for node in body.walk())


def careful(body: Body, args: Sequence[jax.Array]) -> Outcome:
    """Evaluates `body` with the formulas of `formulas.py` as its derivative rules."""
    inner = holds_derivative(body)
    evaluator = _InnerMarker(body) if inner else _Preparer(body)
    results = floats(map(jnp.asarray, evaluator.run(body, args)))
    values = [lax.stop_gradient(x) for x in results]
    sound = [jnp.isfinite(widen(x)) for x in values]
    if not inner:
        return Outcome(results, sound, values)
    # The results are derivatives, which a nudge may change. The inner function's value must hold still.
    return Outcome(results, [ok & jnp.isfinite(evaluator.state) for ok in sound], [evaluator.state])


class _Preparer(Evaluator):
    def __init__(self, body: Body, state: Any = ()) -> None:
        super().__init__(state)
        self._guarded = clamps.guarded_points(body)

    def enters(self, node: Node) -> bool:
        return node.name not in HAVE_RULES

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
        eqn = node.eqn
        if node.name == "stablenum_mark":
            return boxes
        if node in self._guarded and floats(boxes):
            (out,) = bind(eqn, boxes)
            for point in self._guarded[node]:
                out = clamps.with_whole_slope(node, boxes, out, point)
            return [out]
        traced = [i for i, x in enumerate(boxes) if isinstance(x, jax.core.Tracer)]
        if not ((own := formula(eqn)) and floats(boxes[i] for i in traced)):
            return bind(eqn, boxes)
        fixed = placed(boxes, traced, [None] * len(traced))

        def rule(xs: Sequence[jax.Array], moving: dict[int, jax.Array]) -> tuple[Arrays, Arrays]:
            tangents = placed([None] * len(fixed), [traced[i] for i in moving], moving.values())
            return own(eqn, placed(fixed, traced, xs), tangents)

        return differentiable(lambda *xs: bind(eqn, placed(fixed, traced, xs)), rule)(
            *(boxes[i] for i in traced)
        )


class _InnerMarker(_Preparer):
    """Marks the derivatives that the function takes. Its state is the sum of what they are derivatives of."""

    def __init__(self, body: Body) -> None:
        super().__init__(body, jnp.float32(0))
        self._phases = Phases(body)
        self._unread: dict[int, jax.Array] = {}  # A value that no inner operation reads is a result.
        self._slopes: dict[int, jax.Array] = {}  # These, and what is made of them, are no values.

    def run(self, body: Body, boxes: Sequence[jax.Array]) -> Arrays:
        if body.parent and body.parent.name not in (*CONTROL_FLOW, "remat2"):
            return super().run(body, boxes)
        outer, self._unread = self._unread, {}
        outs = super().run(body, boxes)
        if body.parent and is_differentiated(body.parent):
            self._read(outs)
        for x in self._unread.values():
            self.state += widen(lax.stop_gradient(x)).real.sum().astype(jnp.float32)
        self._unread = outer
        return outs

    def equation(self, node: Node, boxes: Arrays) -> Arrays:
        if node.name in CONTROL_FLOW or node.name == "remat2":
            self._read(boxes)
        return super().equation(node, boxes)

    def primitive(self, node: Node, boxes: Arrays) -> Arrays:
        if not is_differentiated(node):
            return super().primitive(node, boxes)
        is_slope = self._phases.is_backward(node)
        with jax.named_scope(INNER_SLOPE if is_slope else INNER_VALUE):
            outs = super().primitive(node, boxes)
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
