"""Runs a step from the host, one operation at a time, and reads a tally of each result.

Equal operations share their executables, so a deep model compiles no more than one layer does.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from stablenum._jaxpr.evaluate import Evaluator
from stablenum._jaxpr.nodes import Body, Node
from stablenum._ranges import compiled, tally
from stablenum._ranges.compiled import Part, Probes
from stablenum._ranges.meter import Meter
from stablenum._ranges.probe import Probe
from stablenum._ranges.tally import Tally
from stablenum._replay.host import functions, kernels
from stablenum._replay.host.kernels import ForHost, Region
from stablenum._replay.replay import Replay

# Compiling an operation with its tally takes about as long as running it this often from the host.
MOST_TRIPS = 256


@dataclasses.dataclass
class Total:
    """The tallies of one operation, over its results, iterations and shards."""

    largest: float
    peak: float
    iteration: tuple[int, ...]
    counts: np.ndarray

    def add(self, later: Total) -> None:
        if later.largest > self.largest:
            self.largest, self.iteration = later.largest, later.iteration
        self.peak, self.counts = max(self.peak, later.peak), self.counts + later.counts


def _stack(_: None, rows: list[jax.Array]) -> jax.Array:
    return jnp.stack(rows)


class MeasuredRun(Evaluator):
    """One run of a step.

    Attributes:
      totals: for each operation that has run, and each dtype among its results.
    """

    def __init__(self, replay: Replay, probes: Probes, meter: Meter) -> None:
        super().__init__()
        self._replay, self._probes, self._meter = replay, probes, meter
        self._indices: list[int] = []
        self._trips: collections.Counter[Node] = collections.Counter()
        self.totals: dict[tuple[Node, np.dtype], Total] = {}

    def _note(self, node: Node, each: Probe, found: Tally) -> None:
        if not found.counts.any():  # It is in a compiled branch that was not taken.
            return
        iteration = (*self._indices, *found.iteration.tolist())
        largest, peak = tally.as_float(found.largest), tally.as_float(found.peak)
        total = Total(largest, peak, iteration, found.counts.astype(np.float64))
        if (known := self.totals.setdefault((node, each.dtype), total)) is not total:
            known.add(total)

    def at(self, node: Node) -> Any:
        return contextlib.nullcontext()  # Each kernel enters the context of its own equation.

    def primitive(self, node: Node, boxes: list[Any]) -> list[Any]:
        if compiled.is_assertion(node):
            return []
        outs = self._meter.apply(node, self._replay.signature(node), boxes)
        for each in self._probes.get(node, ()):
            self._note(node, each, self._meter.measure(each, boxes, outs[each.slot]))
        return outs

    def call(self, node: Node, boxes: list[Any]) -> list[Any]:
        (body,), params = node.bodies, node.eqn.params
        boxes = self.constrain(node.operands_of(body, boxes), params.get("in_shardings"))
        return self.constrain(self.run(body, boxes), params.get("out_shardings"))

    def constrain(self, boxes: list[Any], shardings: Sequence[Any] | None) -> list[Any]:
        def constrain(x: Any, sharding: Any) -> Any:
            is_given = isinstance(sharding, jax.NamedSharding)
            return self._meter.compute(functions.constrain, sharding, x, None)[0] if is_given else x

        return list(map(constrain, boxes, shardings)) if shardings else boxes

    # Loops, branches and shards.

    def _compiled(self, node: Node, boxes: list[Any], done: int = 0) -> list[Any]:
        """Runs what the host cannot, or only slowly. A `while` has `done` iterations behind it."""
        part = Part(node, self._probes)
        outs, tallies = self._meter.kernels.get_loop(compiled.run, part, self._meter.region)(boxes)
        tallies = jax.tree.map(lambda x: np.array(x.array), tallies, is_leaf=lambda x: isinstance(x, ForHost))
        for (inner, each), found in zip(part.results(), tallies, strict=True):
            found.iteration[:1] += done
            self._note(inner, each, found)
        return outs

    def _once(self, body: Body, boxes: list[Any], index: int) -> list[Any]:
        self._indices.append(index)
        outs = self.run(body, boxes)
        self._indices.pop()
        return outs

    def scan(self, node: Node, boxes: list[Any]) -> list[Any]:
        (body,), length = node.bodies, node.eqn.params["length"]
        self._trips[node] += length
        if not length or self._trips[node] > MOST_TRIPS:
            return self._compiled(node, boxes)
        fixed, carried = node.carry.start, node.carried
        consts, carry, xs = boxes[:fixed], boxes[fixed : fixed + carried], boxes[fixed + carried :]
        ys: list[Any] = [None] * length
        for index in reversed(range(length)) if node.eqn.params["reverse"] else range(length):
            rows = [self._meter.compute(functions.row, None, x, np.int32(index)) for x in xs]
            outs = self._once(body, [*consts, *carry, *rows], index)
            carry, ys[index] = outs[:carried], outs[carried:]
        return [*carry, *(self._meter.compute(_stack, None, list(rows)) for rows in zip(*ys, strict=True))]

    def loop(self, node: Node, boxes: list[Any]) -> list[Any]:
        test, body = node.bodies
        fixed, done = node.carry.start, 0
        # Shards and lanes may each end alone.
        in_step = not (self._meter.region or test.outvars[0].aval.ndim)
        while in_step and self._trips[node] < MOST_TRIPS:
            (going,) = self._once(test, node.operands_of(test, boxes), done)
            if not self._meter.read(functions.extremes, None, going)[0]:
                return boxes[fixed:]
            boxes = [*boxes[:fixed], *self._once(body, node.operands_of(body, boxes), done)]
            self._trips[node] += 1
            done += 1
        return self._compiled(node, boxes, done)

    def cond(self, node: Node, boxes: list[Any]) -> list[Any]:
        low, high = self._meter.read(functions.extremes, None, boxes[0])
        return self.run(node.bodies[low], boxes[1:]) if low == high else self._compiled(node, boxes)

    def shard_map(self, node: Node, boxes: list[Any]) -> list[Any]:
        (body,), params = node.bodies, node.eqn.params
        if any(inner.name == "shard_map" for inner in body.walk()):
            return self._compiled(node, boxes)
        region = Region.of(node)
        operands = zip(boxes, params["in_specs"], strict=True)
        inside = [self._meter.compute(kernels.enter, (region, spec), x, None)[0] for x, spec in operands]
        self._meter.region = region
        results = zip(self.run(body, inside), params["out_specs"], strict=True)
        self._meter.region = None
        return [self._meter.compute(kernels.leave, (region, spec, False), x, None)[0] for x, spec in results]
