"""The magnitudes of a step's outputs over a run, and how growth that ends a run is told from healthy growth.

Biases, moments and running totals start at zero, so they multiply in any run. But they do it like a low power
of time, which gains less than `_RUNAWAY` times in the second half of a run.
"""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from stablenum._report import chart, render
from stablenum._report.page import Heading, Page, Picture, Tone

OPENING = 8  # The first calls, which show where an output started.
# Times the largest magnitude in the first half of the run. Under warm-up a bias grows as t**2, which gains 4.
_RUNAWAY = 10
# Slow growth, as towards float16's limit. Each pair is a gain since the opening, and one since the first half
# of the run. Steady updates cannot double a weight in the second half, so less of such growth counts.
_DRIFTS = (64, 0), (8, 1.25), (4, 2)
_LEFT_RANGE = 2  # Noise in a loss stays within this factor of its running maximum.
_MOST_LINES = 3


@dataclasses.dataclass(frozen=True, repr=False)
class History:
    """How large each checked output was in the calls that passed. Print it, or let a notebook draw it.

    Attributes:
      steps: the calls, from the first to the latest. A long run is thinned out to at most 256, of which the
        recent ones lie closest.
      magnitudes: by output path, the root mean square of its elements. Each number is the largest since the
        one before, so no peak is lost, and is NaN for calls that had no such output. The loss comes first.
      began: for each output that grew out of its earlier range, the last step before it did, earliest first.
      unit: what `steps` counts: "step" for the calls of a guard, or "iteration" for those of a loop.
      names: by output path, "loss" or the name of the argument that the output is the new value of.
    """

    __module__ = "stablenum"

    steps: tuple[int, ...] = ()
    magnitudes: dict[str, tuple[float, ...]] = dataclasses.field(default_factory=dict)
    began: dict[str, int] = dataclasses.field(default_factory=dict)
    unit: str = "step"
    names: dict[str, str] = dataclasses.field(default_factory=dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update({"names": {}, **state})  # Pickles of 0.2 have none.

    @property
    def grew(self) -> tuple[str, ...]:
        """The outputs that grew out of their earlier range, the first to grow first."""
        return tuple(self.began)

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields as strict JSON data, in which a non-finite number is "nan" or "inf"."""
        magnitudes = {
            p: [x if math.isfinite(x) else repr(x) for x in row] for p, row in self.magnitudes.items()
        }
        fields: dict[str, Any] = {
            "steps": list(self.steps),
            "magnitudes": magnitudes,
            "began": dict(self.began),
        }
        fields |= {"names": dict(self.names)} if self.names else {}
        return fields if self.unit == "step" else {**fields, "unit": self.unit}

    def rows(self) -> list[tuple[int, dict[str, float]]]:
        """Returns each step with its magnitudes by name, as TensorBoard and other loggers take them."""
        columns = {self.names.get(path, path): sizes for path, sizes in self.magnitudes.items()}
        return [
            (step, {name: sizes[i] for name, sizes in columns.items() if not math.isnan(sizes[i])})
            for i, step in enumerate(self.steps)
        ]

    def __repr__(self) -> str:
        return self._page().text().replace("\n\n", "\n")

    def _repr_html_(self) -> str:
        return self._page().html()

    def _page(self) -> Page:
        lines = self.growth() or ["no call has passed"]
        if self.steps and not self.began:
            lines = [f"no lasting growth from {self.unit} {self.steps[0]} to {self.steps[-1]}"]
        return Page([*map(Heading, lines), self.picture()], Tone.DOUBTFUL if self.began else Tone.GOOD)

    def _by_interest(self) -> list[str]:
        """The loss comes first, since it is what the user has been watching."""
        losses = [path for path in self.grew if self.names.get(path) == LOSS]
        return [*losses, *(path for path in self.grew if path not in losses)]

    def growth(self) -> list[str]:
        """Says in a few lines which outputs grew, from when and by how much."""

        def line(path: str) -> str:
            sizes, step = self.magnitudes[path], self.began[path]
            known = [x for x in sizes if 0 < x < math.inf]
            usual = statistics.median(x for x in sizes[: self.steps.index(step) + 1] if 0 < x < math.inf)
            times, before, after = map(render.roughly, (known[-1] / usual, usual, known[-1]))
            name = render.named(path, self.names)
            return f"from {self.unit} {step}, {name} grew {times} times, from {before} to {after}"

        return render.some(list(map(line, self._by_interest())), _MOST_LINES)

    def picture(self) -> Picture:
        labels = {path: LOSS for path, name in self.names.items() if name == LOSS}
        for path in self._by_interest():
            labels[path] = f"{render.named(path, self.names)}, from {self.unit} {self.began[path]}"
        return Picture(chart.draw(self.steps, self.magnitudes, labels, self.unit))


LOSS = "loss"


class Outputs(NamedTuple):
    """What is known about the outputs whose history is taken.

    Attributes:
      names: as `History.names`, with the one that matters most to the user first.
      from_zero: those that are known to have started at zero, as an optimizer's moments do.
    """

    names: Mapping[str, str] = {}
    from_zero: frozenset[str] = frozenset()


def history_of(
    steps: np.ndarray,
    magnitudes: Mapping[str, np.ndarray],
    outputs: Outputs,
    counts_drift: bool,
    unit: str = "step",
) -> History:
    """With `counts_drift`, slow growth counts too. Healthy weights have it, so that needs other evidence."""
    ages, names = steps - steps[:1] + 1, {p: name for p, name in outputs.names.items() if p in magnitudes}
    paths = dict.fromkeys([*names, *magnitudes])
    found = {
        path: _beginning(ages, magnitudes[path], counts_drift, path in outputs.from_zero) for path in paths
    }
    began = sorted(((path, int(steps[i])) for path, i in found.items() if i is not None), key=lambda x: x[1])
    losses = [path for path, name in names.items() if name == LOSS]
    rows = {path: tuple(magnitudes[path].tolist()) for path in dict.fromkeys([*losses, *magnitudes])}
    return History(tuple(steps.tolist()), rows, dict(began), unit, names)


def _beginning(ages: np.ndarray, sizes: np.ndarray, counts_drift: bool, from_zero: bool) -> int | None:
    """Returns the position of the last of `sizes` within their earlier range, or None if they stayed there.

    `ages` has the number of the call for each size, counted from 1.
    """
    known = np.flatnonzero(np.isfinite(sizes) & (sizes > 0))
    # An accumulator is zero on some of the latest calls, so the last one alone does not tell.
    if len(known) < 2 or known[-1] < len(sizes) - OPENING:
        return None
    from_zero = from_zero or sizes[0] == 0 or _rises_like_a_power(sizes[:OPENING])
    known = known[_after_old_peak(sizes[known]) :]
    ages, sizes = ages[known], sizes[known]
    half = (ages[0] + ages[-1]) / 2
    late_gain = sizes[-1] / sizes[ages <= half].max()
    gain = sizes[-1] / sizes[: max(1, min(OPENING, len(sizes) // 4))].max()
    if from_zero:  # A bias that leaves zero late multiplies quickly, and is still tiny.
        grew = late_gain >= _RUNAWAY and sizes[-1] > 1
    else:
        drifts = any(gain >= least and late_gain >= least_late for least, least_late in _DRIFTS)
        grew = late_gain >= _RUNAWAY or (counts_drift and drifts)
    if not grew:
        return None
    first = int(np.searchsorted(ages, half / 2)) if from_zero else 0
    first = min(first, len(ages) - 2)
    return int(known[first + _departure(ages[first:], sizes[first:])])


def _after_old_peak(sizes: np.ndarray) -> int:
    """Returns where the run had recovered from a spike, which would otherwise date all later growth."""
    peak = int(np.argmax(sizes))
    lowest = sizes[peak:].min()
    has_recovered = (
        sizes[peak] > _RUNAWAY * sizes[0] and _RUNAWAY * lowest < sizes[-1] < sizes[peak] / _RUNAWAY
    )
    return peak + int(np.argmax(sizes[peak:] <= _LEFT_RANGE * lowest)) if has_recovered else 0


def _rises_like_a_power(opening: np.ndarray) -> bool:
    """Tells a start from zero, whose rise slows down, from exponential growth, whose rise does not."""
    if len(opening) < OPENING:
        return len(opening) > 1 and bool(opening[0] < min(opening[1], 1))
    with np.errstate(all="ignore"):
        early, late = np.log(opening[3] / opening[0]), np.log(opening[7] / opening[3])
    return bool(early > 0.5 and late < 0.9 * early)


def _departure(ages: np.ndarray, sizes: np.ndarray) -> int:
    """Finds where the running maximum bends upwards, and then how long it stays near that level."""
    records = np.log(np.maximum.accumulate(sizes))
    rise = records[-1] - records[0]
    sag = np.interp(ages, ages[[0, -1]], records[[0, -1]]) - records
    bend = int(np.argmax(sag >= sag.max() - 0.1 * rise))
    near = np.searchsorted(records, records[bend] + np.log(_LEFT_RANGE), "right") - 1
    return int(min(near, len(sizes) - 2))
