"""Measures a part of a step inside one program. That is slow to compile, and quick for a long loop."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from stablenum._jaxpr.evaluate import Evaluator, bind
from stablenum._jaxpr.nodes import Body, Node
from stablenum._mesh import manual_axes, vary
from stablenum._ranges import probe, tally
from stablenum._ranges.probe import Probe
from stablenum._ranges.tally import Tally
from stablenum._replay.kernels import ForHost

Probes = Mapping[Node, Sequence[Probe]]


@dataclasses.dataclass(frozen=True)
class Part:
    """A loop, a branch or a `shard_map`, or else a whole step."""

    code: Node | Body
    probes: Probes = dataclasses.field(compare=False)

    def results(self) -> list[tuple[Node, Probe]]:
        """Lists the results that are measured in it."""
        return [(node, each) for node in _inside(self.code) for each in self.probes.get(node, ())]


def _inside(code: Node | Body) -> Iterable[Node]:
    return code.walk() if isinstance(code, Body) else (node for body in code.bodies for node in body.walk())


def is_assertion(node: Node) -> bool:
    """An assertion of chex or `checkify` cannot be compiled by itself, and has no result."""
    return node.name == "check"


class _Measuring(Evaluator):
    """Its state has a tally for each result of the part."""

    def __init__(self, part: Part) -> None:
        self._probes, self._results = part.probes, part.results()
        self._places = {(node, each.slot): i for i, (node, each) in enumerate(self._results)}
        self._outer_loops = len(part.code.loops()) if isinstance(part.code, Node) else 0
        self._refs: dict[int, Any] = {}
        super().__init__(self._blank())

    def _blank(self) -> list[Tally]:
        return vary(
            [tally.blank(each.dtype, len(node.loops()) - self._outer_loops) for node, each in self._results]
        )

    def copy_refs(self, values: Iterable[Any]) -> None:
        """The step writes to these copies, and the user's own stay as they are."""
        self._refs = {id(x): jax.new_ref(x[...]) for x in values if _is_ref(x)}

    def lift(self, value: Any) -> Any:
        return self._refs.get(id(value), value)

    def primitive(self, node: Node, boxes: list[Any]) -> list[Any]:
        outs = [] if is_assertion(node) else bind(node.eqn, boxes)
        for each in self._probes.get(node, ()):
            operands = [None if _is_ref(x) else x for x in boxes]
            found = probe.measure(each, operands, outs[each.slot])
            if self.iteration:
                found = found._replace(iteration=jnp.stack(vary(self.iteration)))
            place, self.state = self._places[node, each.slot], list(self.state)
            self.state[place] = self.state[place].plus(vary(found))
        return outs

    def shard_map(self, node: Node, boxes: list[Any]) -> list[Any]:
        # The shards' counts are added up, so each must begin with none.
        before, self.state = self.state, self._blank()
        outs = super().shard_map(node, boxes)
        self.state = list(map(Tally.plus, before, self.state))
        return outs

    def merge(self, axes: tuple[Any, ...]) -> None:
        self.state = [found.over_shards(axes) for found in self.state]


def _is_ref(x: Any) -> bool:
    return isinstance(jax.typeof(x), jax.ref.AbstractRef)


def run(part: Part, values: list[Any]) -> tuple[list[Any], list[Tally]]:
    """Returns the results of a loop, a branch or a `shard_map`, and a tally for each of `part.results()`."""
    measuring, code, outs = _Measuring(part), part.code, []
    if isinstance(code, Node):
        with measuring.at(code):
            outs = measuring.equation(code, values)
    else:
        closed_over = [x for node in code.walk() for body in node.bodies for x in body.consts]
        measuring.copy_refs([*values, *code.consts, *closed_over])
        measuring.run(code, list(map(measuring.lift, values)))
    measuring.merge(manual_axes())
    return outs, jax.tree.map(ForHost, measuring.state)
