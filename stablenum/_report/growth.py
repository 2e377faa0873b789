"""Tells the growth that ends a run from that of healthy training.

Biases, moments and running totals start at zero, so they multiply in any run. But they do it like a low power
of time, which gains less than `_RUNAWAY` times in the second half of a run.
"""

from __future__ import annotations

import numpy as np

from stablenum._report.history import History

OPENING = 8  # The first calls, which show where an output started.
_RUNAWAY = 10  # Times the largest magnitude in the first half of the run.
_DRIFT = 8  # Times the largest in the opening, for an output that is still rising.
_STILL_RISING = 1.25
_LEFT_RANGE = 2


def history_of(
    steps: np.ndarray, magnitudes: dict[str, np.ndarray], counts_drift: bool, unit: str = "step"
) -> History:
    found = {path: beginning(steps - steps[:1] + 1, row, counts_drift) for path, row in magnitudes.items()}
    began = sorted(((path, int(steps[i])) for path, i in found.items() if i is not None), key=lambda x: x[1])
    rows = {path: tuple(row.tolist()) for path, row in magnitudes.items()}
    return History(tuple(steps.tolist()), rows, dict(began), unit)


def beginning(ages: np.ndarray, sizes: np.ndarray, counts_drift: bool) -> int | None:
    """Returns the position of the last of `sizes` within their earlier range, or None if they stayed there.

    Args:
      ages: for each size, the number of its call, counted from 1.
      counts_drift: whether slow growth counts too. Healthy weights have it, so it takes an overflow as proof.
    """
    known = np.flatnonzero(np.isfinite(sizes) & (sizes > 0))
    if len(known) < 2 or not sizes[-1] > 0:
        return None
    from_zero = sizes[0] == 0 or _rises_like_a_power(sizes[:OPENING])
    ages, sizes = ages[known], sizes[known]
    half = (ages[0] + ages[-1]) / 2
    late_gain = sizes[-1] / sizes[ages <= half].max()
    gain = sizes[-1] / sizes[: max(1, min(OPENING, len(sizes) // 4))].max()
    if from_zero:
        grew = late_gain >= _RUNAWAY and sizes[-1] > 1
    else:
        drifts = gain >= _DRIFT**2 or (gain >= _DRIFT and late_gain >= _STILL_RISING)
        grew = late_gain >= _RUNAWAY or (counts_drift and drifts)
    if not grew:
        return None
    first = int(np.searchsorted(ages, half / 2)) if from_zero else 0
    first = min(first, len(ages) - 2)
    return int(known[first + _departure(ages[first:], sizes[first:])])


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
