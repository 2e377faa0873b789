"""Measures a part of a step inside one program. That is slow to compile, and quick for a long loop."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from stablenum._jaxpr.evaluate import Evaluator, bind
from stablenum._jaxpr.nodes import Node
from stablenum._mesh import manual_axes, vary
from stablenum._ranges import probe, tally
from stablenum._ranges.probe import Probe
from stablenum._ranges.tally import Tally
from stablenum._replay.host.kernels import ForHost

Probes = Mapping[Node, Sequence[Probe]]


@dataclasses.dataclass(frozen=True)
class Part:
    """A loop, a branch or a `shard_map`."""

    node: Node
    probes: Probes = dataclasses.field(compare=False)

    def results(self) -> list[tuple[Node, Probe]]:
        """Lists the results that are measured in it."""
        inside = (node for body in self.node.bodies for node in body.walk())
        return [(node, each) for node in inside for each in self.probes.get(node, ())]


def is_assertion(node: Node) -> bool:
    """An assertion of chex or `checkify` cannot be compiled by itself, and has no result."""
    return node.name == "check"


class _Measuring(Evaluator):
    """Its state has a tally for each result of the part."""

    def __init__(self, part: Part) -> None:
        self._probes, self._results = part.probes, part.results()
        self._places = {(node, each.slot): i for i, (node, each) in enumerate(self._results)}
        self._outer_loops = len(part.node.loops())
        super().__init__(self._blank())

    def _blank(self) -> list[Tally]:
        return vary(
            [tally.blank(each.dtype, len(node.loops()) - self._outer_loops) for node, each in self._results]
        )

    def primitive(self, node: Node, boxes: list[Any]) -> list[Any]:
        outs = [] if is_assertion(node) else bind(node.eqn, boxes)
        for each in self._probes.get(node, ()):
            found = probe.measure(each, boxes, outs[each.slot])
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


def run(part: Part, values: list[Any]) -> tuple[list[Any], list[Tally]]:
    """Returns the results of a loop, a branch or a `shard_map`, and a tally for each of `part.results()`."""
    measuring = _Measuring(part)
    with measuring.at(part.node):
        outs = measuring.equation(part.node, values)
    measuring.merge(manual_axes())
    return outs, jax.tree.map(ForHost, measuring.state)
