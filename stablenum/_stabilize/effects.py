"""Keeps the function's side effects from happening again in a repair."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from stablenum._jaxpr.effects import blank_tape, recorded, stand_in
from stablenum._jaxpr.evaluate import Evaluator, bind
from stablenum._jaxpr.nodes import Body, Node
from stablenum._primitives import Kind
from stablenum._stabilize.rules import Arrays, Flat, placed


def only_reports(node: Node) -> bool:
    """Tells whether a node returns its operands or nothing, and is there for its effect."""
    if node.name == "io_callback":
        return not node.eqn.outvars
    return node.op.kind is Kind.EFFECT or node.name == "stablenum_mark"


def is_ref(x: Any) -> bool:
    return isinstance(x, jax.Ref)


def is_ref_type(aval: Any) -> bool:
    return isinstance(aval, jax.ref.AbstractRef)


def with_own_refs(fn: Flat, refs: Sequence[int]) -> Flat:
    """Returns a pure `fn`, which takes the contents of the arguments `refs` and returns them last."""

    def pure(*args: jax.Array) -> Arrays:
        copies = [jax.new_ref(lax.stop_gradient(args[i])) for i in refs]
        outs = fn(*placed(args, refs, copies))
        return [*outs, *(lax.stop_gradient(jax.freeze(copy)) for copy in copies)]

    return pure


def _taped(body: Body) -> list[Node]:
    """Returns the callbacks whose results can be kept: those that run a known number of times."""

    def is_unfit(node: Node) -> bool:
        return node.name in ("while", "shard_map") or node.op.own_rule

    callbacks = [node for node in body.walk() if node.name == "io_callback"]
    return [node for node in callbacks if not any(map(is_unfit, node.lineage()))]


class _Tape(Evaluator):
    def __init__(self, body: Body, tracks: list[Arrays]) -> None:
        super().__init__()
        self.numbers = {node: number for number, node in enumerate(_taped(body))}
        self.tracks = tracks

    def enters(self, node: Node) -> bool:
        return any(node in callback.lineage() for callback in self.numbers)


class _TapeRecorder(_Tape):
    def primitive(self, node: Node, boxes: Arrays) -> Arrays:
        if only_reports(node) and node not in self.numbers:  # The run that follows reports.
            return boxes[: len(node.eqn.outvars)]
        outs = bind(node.eqn, boxes)
        if node in self.numbers:
            self.state = recorded(self.state, self.numbers[node], self.iteration, outs)
        return outs

    def enters(self, node: Node) -> bool:
        return not node.op.own_rule


class _Player(_Tape):
    def primitive(self, node: Node, boxes: Arrays) -> Arrays:
        if node not in self.numbers:
            return bind(node.eqn, boxes)
        return stand_in(node, self.tracks[self.numbers[node]], self.iteration)


def needs_tape(body: Body) -> bool:
    return any(node.eqn.outvars for node in _taped(body))


def record(body: Body, args: Sequence[jax.Array]) -> list[Arrays]:
    """Runs `body` for its callbacks, and returns what each gave in each iteration."""
    recorder = _TapeRecorder(body, [])
    recorder.state = list(map(blank_tape, recorder.numbers))
    recorder.run(body, lax.stop_gradient(list(args)))
    return recorder.state


def play(body: Body, tracks: list[Arrays], args: Sequence[jax.Array]) -> Arrays:
    """Runs `body` with what `record` returned in place of its callbacks."""
    return _Player(body, tracks).run(body, args)
