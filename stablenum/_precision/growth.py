"""Follows the error of one operation through those after it, to see where it grows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stablenum._jaxpr import dataflow
from stablenum._jaxpr.nodes import Aval, Node, Value
from stablenum._wide import WideProgram, WideStep, operations
from stablenum._wide.operations import OWN

SAMPLE = 4096  # Elements of a result. They give its error to a few percent.
_FARTHEST, _MOST_FOLLOWED = 6, 24  # In a one-pass variance, the subtraction is 4 operations after the cast.
_LEAST_GAIN = 10  # The difference of two random arrays has up to 5 times their mean relative error.


class Growth(NamedTuple):
    """What becomes of the error when only one operation rounds.

    Attributes:
      own: the mean relative error of that operation's elements.
      vanished: the share of them that became zero.
      amplifier: the later operation in which the error grows most, if it grows much.
      gain: by which factor.
    """

    own: float
    vanished: float
    amplifier: Node | None
    gain: float


class _Hops(dataflow.Forward[int]):
    """Counts the arithmetic operations between one node and each that depends on it."""

    def __init__(self, start: Node) -> None:
        self._start = start
        self.found: dict[Node, int] = {}

    def constant(self, value: Value, aval: Aval) -> int:
        return _FARTHEST + 1

    def join(self, facts: Sequence[int]) -> int:
        return min(facts, default=_FARTHEST + 1)

    def primitive(self, node: Node, facts: list[int]) -> list[int]:
        distance = (
            0 if node is self._start else min(self.join(facts) + operations.can_round(node), _FARTHEST + 1)
        )
        if distance <= _FARTHEST and operations.can_round(node):
            self.found[node] = distance
        return [distance] * len(node.eqn.outvars)


def _followed(wide: WideStep, start: Node) -> dict[Node, int]:
    distances = _Hops(start)
    distances.run(wide.body, [_FARTHEST + 1] * len(wide.body.invars))
    return dict(sorted(distances.found.items(), key=lambda pair: pair[1])[:_MOST_FOLLOWED])


def growths(
    wide: WideStep, inputs: Sequence[Value], nodes: Sequence[Node], most_trips: int
) -> Iterator[Growth]:
    followed = {node: _followed(wide, node) for node in nodes}
    recorded = list(dict.fromkeys(each for found in followed.values() for each in found))
    program = WideProgram(wide, nodes, recorded, SAMPLE, outputs=())
    true = program(inputs).records
    for node, distances in followed.items():
        got = program(inputs, {node: OWN}, most_trips=most_trips).records
        errors = {each: _mean_error(got[each][0], true[each][0]) for each in distances}
        gains = {
            each: errors[each] / max(errors[other] for other in distances if distances[other] < distance)
            for each, distance in distances.items()
            if distance and errors[node]
        }
        large = [each for each in gains if gains[each] >= _LEAST_GAIN]
        amplifier, nonzero = max(large, key=gains.__getitem__, default=None), true[node][0] != 0
        vanished = np.sum(got[node][0][nonzero] == 0) / max(int(nonzero.sum()), 1)
        yield Growth(errors[node], float(vanished), amplifier, gains[amplifier] if amplifier else 1)


def _mean_error(got: np.ndarray, true: np.ndarray) -> float:
    """Each element counts alike, since a later division can make a small one matter."""
    counted = np.isfinite(true) & (true != 0)
    return float(np.fmin(abs(got[counted] / true[counted] - 1), 1).mean()) if counted.any() else 0.0
