"""Finds the lines whose rounding makes an error, by runs in which only some operations round."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from stablenum._jaxpr.nodes import Node, Value
from stablenum._precision.excuses import Excuses, Values
from stablenum._precision.outputs import Output, upstream
from stablenum._precision.result import percent
from stablenum._wide import WideProgram, WideStep
from stablenum._wide.operations import DOUBLE, OWN, SINGLE
from stablenum._wide.run import Line, Records, line_of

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


class _TrialErrors(NamedTuple):
    errors: Mapping[Output, float]
    failing: set[Output]
    flips: list[Flips]

    def worst(self, outputs: Sequence[Output]) -> float:
        return max(self.errors[output] for output in outputs)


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
    """The trials of one step, which all run one executable.

    Args:
      real: the errors of the compiled step.
      suspects: the outputs that are to be explained.
    """

    def __init__(
        self,
        wide: WideStep,
        inputs: Sequence[Value],
        real: Mapping[Output, float],
        suspects: Sequence[Output],
        excuses: Excuses,
        most_trips: int,
    ) -> None:
        self._inputs, self._real, self._excuses, self._wide = inputs, real, excuses, wide
        self._most_trips = most_trips
        self._outputs = sorted(excuses.with_moments(suspects), key=lambda output: output.position)
        needed = upstream(wide.body, self._outputs)
        nodes = [node for node in wide.rounding if node in needed]
        self._choices = [node for node in wide.choices if node in needed]
        self._lines: dict[Line, list[Node]] = {}
        for node in nodes:
            self._lines.setdefault(line_of(node), []).append(node)
        self._program = WideProgram(wide, nodes, self._choices, outputs=[o.position for o in self._outputs])
        self._true_choices = self._program(inputs).records if self._choices else {}
        self._as_written = dict.fromkeys(nodes, OWN)
        self._first = self._trial(self._as_written)
        self._left: tuple[int, float] | None = None

    def _values(self, bits: Mapping[Node, int], repeats: Collection[Node] = ()) -> tuple[Values, Records]:
        run = self._program(
            self._inputs, bits, {node: self._true_choices[node] for node in repeats}, self._most_trips
        )
        return dict(zip(self._outputs, run.outputs, strict=True)), run.records

    def _error(
        self, outputs: Sequence[Output], bits: Mapping[Node, int], repeats: Collection[Node] = ()
    ) -> float:
        values, _ = self._values(bits, repeats)
        return max(output.error(values[output]) for output in outputs)

    def _trial(self, bits: Mapping[Node, int], repeats: Collection[Node] = ()) -> _TrialErrors:
        values, choices = self._values(bits, repeats)
        errors = {output: output.error(value) for output, value in values.items()}
        failing = {output for output, excuse in self._excuses.sort(values, self._real).items() if not excuse}
        return _TrialErrors(errors, failing, _count_flips(self._true_choices, choices))

    def _widened(self, widths: Mapping[Line, int]) -> _TrialErrors:
        wider = {node: bits for line, bits in widths.items() for node in self._lines[line]}
        return self._trial(self._as_written | wider) if wider else self._first

    def _reproduced(self, outputs: Sequence[Output]) -> list[Output]:
        """The compiler rounds a little differently, so an error near the tolerance may be within it here."""
        return [o for o in outputs if o in self._first.failing or self._first.errors[o] >= self._real[o] / 3]

    def flips(self, outputs: Sequence[Output]) -> tuple[list[Output], Flips | None]:
        """Returns the outputs that are sound with the choices of float64, and the responsible choice."""
        if not self._first.flips:
            return [], None
        repeated = self._trial(self._as_written, self._choices)
        cured = [
            output
            for output in self._reproduced(outputs)
            if output not in repeated.failing and repeated.errors[output] < self._first.errors[output]
        ]
        if not cured:
            return [], None

        def error(free: Sequence[Flips]) -> float:
            lines = {line_of(each.node) for each in free}
            return self._error(cured, self._as_written, [n for n in self._choices if line_of(n) not in lines])

        return cured, worst_of(self._first.flips, error, self._first.worst(cured))

    def culprits(
        self, outputs: Sequence[Output], flipped: Collection[Output], flips: Flips | None
    ) -> list[Culprit]:
        """Widens the worst line until the outputs are sound. Then puts each back, to see what it costs."""
        widths: dict[Line, int] = {}
        failing, now = self._reproduced(outputs), self._first
        while failing and len(widths) < min(_MOST_LINES, len(self._lines)):
            left = [line for line in self._lines if line not in widths]
            line = worst_of(left, functools.partial(self._error_of_lines, failing), now.worst(failing))
            widths[line] = SINGLE if any(map(self._wide.is_below_single, self._lines[line])) else DOUBLE
            now = self._widened(widths)
            failing = [output for output in outputs if output in now.failing]
            if failing and widths[line] == SINGLE:
                wider = self._widened(widths | {line: DOUBLE})
                if wider.worst(failing) < now.worst(failing) / 2:
                    widths[line], now = DOUBLE, wider
                    failing = [output for output in outputs if output in now.failing]
        self._left = (len(widths), now.worst(failing)) if failing and widths else None

        trials = {line: self._widened({k: v for k, v in widths.items() if k != line}) for line in widths}
        # A line may have been taken for another's error, if that was 100% already.
        while idle := [line for line in widths if not self._harmed(outputs, trials[line], now)]:
            now, widths = trials[idle[-1]], {k: v for k, v in widths.items() if k != idle[-1]}
            trials = {line: self._widened({k: v for k, v in widths.items() if k != line}) for line in widths}
        found = []
        for line, without in trials.items():
            harmed = self._harmed(outputs, without, now)
            worst = [max(harmed, key=without.errors.__getitem__)]
            needed = upstream(self._wide.body, worst)
            nodes = [node for node in self._lines[line] if node in needed]
            node = worst_of(nodes, functools.partial(self._error_of_nodes, worst), without.worst(worst))
            through = flips if all(output in flipped for output in harmed) else None
            found.append(Culprit(line, node, widths[line], without.worst(harmed), now.worst(harmed), through))
        # Where each of two lines loses everything, the one that runs first is the place to start.
        order = list(self._as_written)
        return sorted(found, key=lambda culprit: (-float(f"{culprit.before:.2g}"), order.index(culprit.node)))

    def _harmed(self, outputs: Sequence[Output], without: _TrialErrors, now: _TrialErrors) -> list[Output]:
        """Returns the outputs that are sound `now` and not `without` a line, or at least twice as good."""
        failing = (
            self._reproduced(outputs) if without is self._first else without.failing.intersection(outputs)
        )
        return [
            output
            for output in outputs
            if output in failing
            and without.errors[output]
            > now.errors[output] * (1 if output in without.failing - now.failing else 2)
        ]

    def _error_of_nodes(self, outputs: Sequence[Output], nodes: Sequence[Node]) -> float:
        return self._error(outputs, dict.fromkeys(nodes, OWN))

    def _error_of_lines(self, outputs: Sequence[Output], lines: Sequence[Line]) -> float:
        return self._error_of_nodes(outputs, [node for line in lines for node in self._lines[line]])

    def remarks(self, outputs: Sequence[Output]) -> Iterator[str]:
        """Says where the lines that were found do not explain the real errors."""
        real, imitated = max(self._real[output] for output in outputs), self._first.worst(outputs)
        if not imitated / 2 <= real <= 2 * imitated:
            yield (
                f"The compiled step is off by {percent(real)}, but by {percent(imitated)} when each "
                "operation rounds as it is written, which is how lines are tried. A compiler may reorder or "
                "fuse operations."
            )
        if self._left:
            yield (
                f"The error is spread over many lines. With the worst {self._left[0]} computed wider it is "
                f"still {percent(self._left[1])}, so the step as a whole needs a wider dtype."
            )


def _count_flips(true: Records, rounded: Records) -> list[Flips]:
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
