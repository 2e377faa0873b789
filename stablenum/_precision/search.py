"""Finds the lines whose rounding makes an error, by runs in which only some operations round."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from stablenum._jaxpr import dataflow
from stablenum._jaxpr.dataflow import Place
from stablenum._jaxpr.nodes import Node, Value
from stablenum._precision.excuses import Excuses, Values
from stablenum._precision.outputs import Output
from stablenum._precision.result import percent
from stablenum._wide import WideProgram, WideStep, operations
from stablenum._wide.operations import DOUBLE, OWN, SINGLE
from stablenum._wide.run import Line, line_of

T = TypeVar("T")
_MOST_LINES = 8  # An error that more lines share is the dtype's, and no line's.


class Flips(NamedTuple):
    """The choices of one line that rounding has changed."""

    node: Node
    flipped: int
    total: int


class Culprit(NamedTuple):
    """A line that has been tried.

    Attributes:
      node: the operation on it that rounds worst.
      bits: the width in which it was tried.
      before, after: the error with this line as it is, and wider. The other lines found are wider in both.
      flips: the choice through which its rounding acts, if it loses no digits that matter.
    """

    line: Line
    node: Node
    bits: int
    before: float
    after: float
    flips: Flips | None


def worst_of(items: Sequence[T], error: Callable[[Sequence[T]], float], whole: float) -> T:
    """Bisects for the item that makes most of the error. Independent errors add up as squares."""
    while len(items) > 1:
        first, second = items[: len(items) // 2], items[len(items) // 2 :]
        own = error(first)
        if own <= 0.3 * whole and math.isfinite(whole):
            items, whole = second, math.sqrt(whole**2 - own**2)
        elif own >= 0.7 * whole or own >= (other := error(second)):
            items, whole = first, own
        else:
            items, whole = second, other
    return items[0]


class LineSearch:
    """The trials for the outputs at `suspects`, which all run one executable."""

    def __init__(
        self,
        wide: WideStep,
        inputs: Sequence[Value],
        outputs: Sequence[Output],
        excuses: Excuses,
        trips: int,
    ) -> None:
        self._inputs, self._outputs, self._excuses = inputs, outputs, excuses
        self.most_trips = 4 * trips + 100
        upstream = _upstream(wide, outputs)
        self._nodes = [node for node in wide.rounding if node in upstream]
        self._choices = [node for node in wide.choices if node in upstream]
        self._platform = wide.platform
        self._program = WideProgram(wide, self._nodes, self._choices, outputs=[o.position for o in outputs])
        self._true_choices = self._program(inputs).records if self._choices else {}
        self._as_written = dict.fromkeys(self._nodes, OWN)
        self.values, choices = self._run(self._as_written)
        self._flips = _count_flips(self._true_choices, choices)

    def _run(
        self, bits: Mapping[Node, int], repeats: Collection[Node] = ()
    ) -> tuple[Values, Mapping[Node, Sequence[np.ndarray]]]:
        repeated = {node: self._true_choices[node] for node in repeats}
        run = self._program(self._inputs, bits, repeated, self.most_trips)
        return dict(zip(self._outputs, run.outputs, strict=True)), run.records

    def _error(
        self, outputs: Sequence[Output], bits: Mapping[Node, int], repeats: Collection[Node] = ()
    ) -> float:
        return _worst(outputs, self._run(bits, repeats)[0])

    def _failing(self, outputs: Sequence[Output], values: Values) -> list[Output]:
        found = self._excuses.sort(values)
        return [output for output in outputs if found.get(output, True) is None]

    def flips(self, outputs: Sequence[Output]) -> tuple[list[Output], Flips | None]:
        """Returns the outputs that are sound once each choice is made as in float64, and the choice at fault."""
        if not self._flips:
            return [], None
        failing = self._failing(outputs, self._run(self._as_written, self._choices)[0])
        if not (cured := [output for output in self._failing(outputs, self.values) if output not in failing]):
            return [], None

        def error(free: Sequence[Flips]) -> float:
            lines = {line_of(each.node) for each in free}
            return self._error(cured, self._as_written, [n for n in self._choices if line_of(n) not in lines])

        return cured, worst_of(self._flips, error, _worst(cured, self.values))

    def culprits(
        self, outputs: Sequence[Output], flipped: Collection[Output], flips: Flips | None
    ) -> list[Culprit]:
        """Takes out the worst line until the outputs are sound. Then puts each back, to see what it costs."""
        lines: dict[Line, list[Node]] = {}
        for node in self._nodes:
            lines.setdefault(line_of(node), []).append(node)

        def alone(targets: Sequence[Output]) -> Callable[[Sequence[Node]], float]:
            return lambda nodes: self._error(targets, dict.fromkeys(nodes, OWN))

        def widened(widths: Mapping[Line, int]) -> Values:
            return self._run(
                self._as_written | {node: bits for line, bits in widths.items() for node in lines[line]}
            )[0]

        widths: dict[Line, int] = {}
        values = self.values
        while (failing := self._failing(outputs, values)) and len(widths) < min(_MOST_LINES, len(lines)):
            error = alone(failing)
            left = [line for line in lines if line not in widths]
            line = worst_of(
                left, lambda some: error([n for each in some for n in lines[each]]), _worst(failing, values)
            )  # noqa: B023
            widths[line] = DOUBLE
            values = widened(widths)
        self._left, self._tried = _worst(failing, values) if failing else 0.0, len(widths)
        if not widths:
            return []
        # Float32 is enough for a line unless the error then comes back.
        for line in widths:
            if any(
                operations.width(n) < SINGLE or operations.product_bits(n, self._platform)
                for n in lines[line]
            ):
                narrower = widened(widths | {line: SINGLE})
                if set(self._failing(outputs, narrower)) <= set(failing):
                    widths[line], values = SINGLE, narrower
        found = []
        for line in list(widths):
            rest = {other: bits for other, bits in widths.items() if other != line}
            without = widened(rest) if rest else self.values
            harmed = [output for output in self._failing(outputs, without) if output not in failing]
            if not harmed and failing and _worst(failing, without) > 2 * _worst(failing, values):
                harmed = failing
            if not harmed:
                widths, values = rest, without
                continue
            before = _worst(harmed, without)
            node = worst_of(lines[line], alone(harmed), before)
            through = flips if all(output in flipped for output in harmed) else None
            found.append(Culprit(line, node, widths[line], before, _worst(harmed, values), through))
        return sorted(found, key=lambda culprit: -culprit.before)

    def remarks(self, outputs: Sequence[Output], errors: Mapping[Output, float]) -> list[str]:
        """Says where the lines that were found do not explain the real `errors`."""
        real, imitated = max(map(errors.__getitem__, outputs)), _worst(outputs, self.values)
        found = []
        if not imitated / 2 <= real <= 2 * imitated:
            found.append(
                f"The compiled step is off by {percent(real)}, but by {percent(imitated)} when each operation "
                "rounds as it is written, which is how lines are tried. A compiler may reorder or fuse operations."
            )
        if self._left:
            found.append(
                f"The error is spread over many lines. With the worst {self._tried} in float64 it is still "
                f"{percent(self._left)}, so the step as a whole needs a wider dtype."
            )
        return found


def _worst(outputs: Sequence[Output], values: Values) -> float:
    return max(output.error(values[output]) for output in outputs)


def _upstream(wide: WideStep, outputs: Sequence[Output]) -> set[Node | None]:
    def before(place: Place) -> list[Place]:
        if (node := place.producer) is None or node.is_call:
            return dataflow.passed_from(place)
        if node.name == "while":
            return [*dataflow.passed_from(place), Place(node.bodies[0], node.bodies[0].outvars[0])]
        steering = dataflow.operands(node)[: node.name == "cond"]
        return [*dataflow.passed_from(place), *steering] if node.bodies else dataflow.operands(node)

    ends = (Place(wide.body, wide.body.outvars[output.position]) for output in outputs)
    return {place.producer for place in dataflow.backward(ends, before)}


def _count_flips(
    true: Mapping[Node, Sequence[np.ndarray]], rounded: Mapping[Node, Sequence[np.ndarray]]
) -> list[Flips]:
    """Returns, for each line with any, its flips and the choice that has the most."""
    lines: dict[Line, list[Flips]] = {}
    for node in true:
        a, b = true[node][-1], rounded[node][-1]
        # What max pooling chooses is hidden in its derivative, so its flips cannot be counted.
        is_hidden = node.name == "select_and_scatter_add"
        if (flipped := int(np.sum(a != b))) and (is_hidden or a.dtype.kind != "f" or not node.op.orders):
            lines.setdefault(line_of(node), []).append(Flips(node, 0 if is_hidden else flipped, a.size))
    return [
        Flips(
            max(each, key=lambda f: f.flipped).node, sum(f.flipped for f in each), sum(f.total for f in each)
        )
        for each in lines.values()
    ]
