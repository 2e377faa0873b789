"""Keeps the magnitude of each checked output over a run of any length, in a table of a fixed size."""

from __future__ import annotations

import numpy as np

from stablenum import _finite
from stablenum._guard import donation
from stablenum._guard.runner import Call
from stablenum._report import growth
from stablenum._report.history import History

_ROWS = 256
_DROPPED = 64  # Rows, each time that the table is full.


class Recorder:
    """It reads the sums of squares that the check has taken anyway, so the device does nothing for it."""

    def __init__(self) -> None:
        self._steps = np.zeros(_ROWS, np.int64)
        self._squares = np.zeros((_ROWS, 0))
        self._count = 0
        self._columns: dict[str, int] = {}
        self._checks: object = None
        self._places: slice | list[int] = slice(0)
        self._sizes = np.ones(0)

    def record(self, call: Call, may_overflow: bool) -> None:
        """Notes a call that has passed."""
        if self._count == _ROWS:
            self._thin_out()
        if call.checks is not self._checks:
            self._make_room(call)
        self._steps[self._count] = call.number
        self._squares[self._count, self._places] = call.sums_on_host / self._sizes
        self._count += 1
        if may_overflow:
            self._mend_overflows(call)

    def _mend_overflows(self, call: Call) -> None:
        """Measures again the finite outputs of the latest call whose squares overflowed."""
        for i in np.flatnonzero(np.isinf(call.sums_on_host)).tolist():
            if (call.plan is None or i in call.plan.examined) and call.outputs:
                column, x = self._columns[call.checks[i].path], call.outputs[i]
                if not donation.is_gone(x):
                    self._squares[self._count - 1, column] = _finite.read_mean_square(x)

    def _make_room(self, call: Call) -> None:
        places = [self._columns.setdefault(check.path, len(self._columns)) for check in call.checks]
        if new := len(self._columns) - self._squares.shape[1]:
            self._squares = np.pad(self._squares, ((0, 0), (0, new)), constant_values=np.nan)
        self._places = slice(len(places)) if places == list(range(len(places))) else places
        if call.plan:
            avals = call.plan.step.body.outvars
            sizes = [avals[check.position].aval.size for check in call.checks]
        else:
            sizes = list(map(np.size, call.outputs))
        self._checks, self._sizes = call.checks, np.maximum(np.array(sizes, np.float64), 1)

    def _thin_out(self) -> None:
        """Drops the rows whose neighbours are closest, on a scale of half time and half its logarithm."""
        ages = self._steps[-1] - self._steps
        scale = ages / ages[0] + np.log1p(ages) / np.log1p(ages[0])
        candidates = np.arange(growth.OPENING, _ROWS - 1, 2)  # No two of them are neighbours.
        gaps = scale[candidates - 1] - scale[candidates + 1]
        kept = np.delete(np.arange(_ROWS), candidates[np.argsort(gaps)[:_DROPPED]])
        self._count = len(kept)
        self._steps[: self._count], self._squares[: self._count] = self._steps[kept], self._squares[kept]
        self._squares[self._count :] = np.nan

    def history(self, counts_drift: bool = False) -> History:
        steps, sizes = self._steps[: self._count], np.sqrt(self._squares[: self._count]).T
        magnitudes, ages = dict(zip(self._columns, sizes, strict=True)), steps - steps[:1] + 1
        found = {path: growth.beginning(ages, row, counts_drift) for path, row in magnitudes.items()}
        began = [(path, int(steps[i])) for path, i in found.items() if i is not None]
        return History(
            tuple(steps.tolist()),
            {path: tuple(row.tolist()) for path, row in magnitudes.items()},
            dict(sorted(began, key=lambda pair: pair[1])),
        )
