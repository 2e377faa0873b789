"""Runs a step, and brings out what its own executable cannot: marks, tapes, infinities and decisions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from stablenum._finite import Severity, large_in_place_of, severity, widen
from stablenum._guard.copies import Copies, is_opaque, passes_copies
from stablenum._jaxpr import decisions, effects
from stablenum._jaxpr.evaluate import Evaluator, bind
from stablenum._jaxpr.nodes import Body, Node
from stablenum._jaxpr.sites import Site, holds_floats
from stablenum._mesh import largest, over_replicas, vary
from stablenum._step.traced import Check, TracedStep

MET_NAN, MET_PLUS_INFINITY, MET_MINUS_INFINITY = 1, 2, 4


class Monitored(NamedTuple):
    """What a monitored run brings out.

    Attributes:
      alarms: the severity of each of the step's alarms.
      outputs: that of each followed output, in the order of the step's.
      decisions: for each watched decision, flags for the numbers that made it arbitrary.
    """

    alarms: jax.Array
    outputs: list[jax.Array]
    decisions: jax.Array
    tapes: effects.Tapes


class Twinned(NamedTuple):
    """A value, and its twin, which has the largest finite number for each infinity that is intended."""

    value: Any
    twin: Any = None

    def unmasked(self) -> Any:
        return self.value if self.twin is None else self.twin


def run(
    step: TracedStep,
    arrays: Sequence[ArrayLike],
    copies: Copies | None = None,
    followed: Sequence[Check] = (),
) -> tuple[list[jax.Array], Monitored]:
    """Returns the step's results. For the `followed` checks, an intended infinity counts as finite."""
    monitor = _Monitor(step, copies, followed)
    boxes = [Twinned(x, _finite_twin(x) if i in monitor.arguments else None) for i, x in enumerate(arrays)]
    outs = monitor.run(step.body, boxes)
    severities = [severity(outs[check.position].unmasked()) for check in step.outputs if check in followed]
    severities = over_replicas(severities, lax.pmax, [out.value for out in outs]) if severities else []
    flags = monitor.state.decisions * np.array([[MET_NAN, MET_PLUS_INFINITY, MET_MINUS_INFINITY]], np.int8)
    return [out.value for out in outs], monitor.state._replace(outputs=severities, decisions=flags.sum(1))


def _finite_twin(x: ArrayLike) -> jax.Array:
    x = jnp.asarray(x)
    return jnp.where(
        jnp.isinf(widen(x)), (jnp.sign(widen(x).real) * float(jnp.finfo(x.dtype).max)).astype(x.dtype), x
    )


def _twins_of_a_kernel(node: Node, boxes: list[Twinned], outs: list[jax.Array]) -> list[Any]:
    """Runs an opaque operation again without the intended infinities. What is then finite was a copy."""
    if all(box.twin is None for box in boxes):
        return [None] * len(outs)

    def without_intended(box: Twinned) -> Any:
        return box.value if box.twin is None else large_in_place_of(box.value, box.value != box.twin)

    def twin(out: jax.Array, again: jax.Array) -> jax.Array | None:
        if not holds_floats(jax.typeof(out)):
            return None
        return jnp.where(jnp.isinf(widen(again)), out, _finite_twin(out))

    return list(map(twin, outs, bind(node.eqn, list(map(without_intended, boxes)))))


class _Monitor(Evaluator):
    state: Monitored

    def __init__(self, step: TracedStep, copies: Copies | None, followed: Sequence[Check]) -> None:
        self.alarms = {check.path: check for check in step.alarms}
        self.taped, self.followed = effects.recordable(step.body), followed
        self.sites = copies.sites if copies and followed else None
        sources = [copies.sources(check) for check in followed] if copies else []
        self.arguments = {i for found in sources for i in found.arguments}
        self.twinned = {node for found in sources for node in found.nodes}
        marks = [node for node in step.marks if node.eqn.params["name"] in self.alarms]
        self.decisions = step.watched_decisions
        self.watched = {level for node in (*marks, *self.decisions) for level in node.lineage()}
        self.entered = (
            {level for node in self.taped for level in node.lineage()} | self.watched | self.twinned
        )
        # A flag is a column, so that shards can merge them by taking the maximum.
        alarms, flags = jnp.zeros(len(self.alarms), jnp.int8), jnp.zeros((len(self.decisions), 3), jnp.int8)
        super().__init__(vary(Monitored(alarms, [], flags, [*map(effects.blank_tape, self.taped)])))

    def lift(self, value: Any) -> Twinned:
        return Twinned(value)

    def value(self, box: Twinned) -> Any:
        return box.value

    def seal(self, box: Twinned) -> Twinned:
        # The compiler removes the twins that nothing reads.
        return Twinned(
            box.value, box.unmasked() if self.sites and holds_floats(jax.typeof(box.value)) else None
        )

    def enters(self, node: Node) -> bool:
        return node in self.entered

    def follows_test(self, node: Node) -> bool:
        return not self.watched.isdisjoint(node.bodies[0].nodes)

    def merge(self, axes: tuple[Any, ...]) -> None:
        self.state = largest(self.state, axes)

    def _intended(self, sites: dict[int, Site], boxes: list[Twinned]) -> list[Twinned]:
        return [
            Twinned(box.value, _finite_twin(box.value)) if i in sites and sites[i].kind != "constant" else box
            for i, box in enumerate(boxes)
        ]

    def closure(self, body: Body) -> list[Twinned]:
        boxes = super().closure(body)
        return self._intended(self.sites.closures[body], boxes) if self.sites else boxes

    def run(self, body: Body, boxes: Sequence[Twinned]) -> list[Twinned]:
        outs = super().run(body, boxes)
        return self._intended(self.sites.returned[body], outs) if self.sites else outs

    def equation(self, node: Node, boxes: list[Twinned]) -> list[Twinned]:
        if self.sites and node in self.entered:
            boxes = self._intended(self.sites.operands[node], boxes)
        return super().equation(node, boxes)

    def primitive(self, node: Node, boxes: list[Twinned]) -> list[Twinned]:
        values = [box.value for box in boxes]
        outs = values if node.name == "stablenum_mark" else bind(node.eqn, values)
        if node in self.taped:
            self._record(node, outs)
        elif node.name == "stablenum_mark" and (check := self.alarms.get(node.eqn.params["name"])):
            self._grade(check, boxes[0])
        elif node in self.decisions:
            self._note_decision(node, values)
        twins: list[Any] = [None] * len(outs)
        if self.sites and node in self.twinned:
            if passes_copies(node, self.sites.constants[node]):
                twins = self._twins(node, boxes, outs)
            elif is_opaque(node) and effects.can_run_twice(node.eqn):
                twins = _twins_of_a_kernel(node, boxes, outs)
        return [Twinned(*pair) for pair in zip(outs, twins, strict=True)]

    def _note_decision(self, node: Node, values: list[jax.Array]) -> None:
        odd = decisions.arbitrary(node.eqn, decisions.compared(node, values))
        flags = [jnp.stack([jnp.isnan(x).any(), (x.real > 0).any(), (x.real < 0).any()]) for x in odd]
        met = jnp.stack(vary(flags)).any(0).astype(jnp.int8)
        self.state = self.state._replace(decisions=self.state.decisions.at[self.decisions[node]].max(met))

    def _twins(self, node: Node, boxes: list[Twinned], outs: list[jax.Array]) -> list[Any]:
        if node.name == "gather" and np.isinf(node.eqn.params["fill_value"] or 0):
            return bind(node.eqn, [box.unmasked() for box in boxes], fill_value=0)
        if all(box.twin is None for box in boxes):
            return [None] * len(outs)
        if node.name == "convert_element_type":  # The largest number of a wider dtype would overflow.
            intended = jnp.isinf(widen(boxes[0].value)) & jnp.isfinite(widen(boxes[0].twin))
            return [
                jnp.where(intended, _finite_twin(outs[0]), outs[0])
                if holds_floats(jax.typeof(outs[0]))
                else None
            ]
        return bind(node.eqn, [box.unmasked() for box in boxes])

    def _record(self, node: Node, outs: list[jax.Array]) -> None:
        tapes = effects.recorded(self.state.tapes, self.taped.index(node), self.iteration, outs)
        self.state = self.state._replace(tapes=tapes)

    def _grade(self, check: Check, box: Twinned) -> None:
        if check.kind == "watch":
            found = severity(box.unmasked() if check in self.followed else box.value)
        else:
            found = jnp.where(jnp.any(box.value), np.int8(Severity.NAN), np.int8(Severity.FINITE))
        alarms = self.state.alarms.at[list(self.alarms).index(check.path)].max(found)
        self.state = self.state._replace(alarms=alarms)
