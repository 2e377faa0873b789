"""Keeps the magnitude of each checked output over a run of any length, in a table of a fixed size."""

from __future__ import annotations

import threading

import numpy as np

from stablenum._guard.calls import Dispatched
from stablenum._guard.plan import Plan
from stablenum._report.history import OPENING, History, Outputs, history_of

_ROWS = 256  # Enough for a chart. With 1,000 outputs the table takes 2 MB.
_DROPPED = 64  # Rows, each time that the table is full.


class Recorder:
    """It takes the magnitudes that the check has measured anyway, so the device does nothing for it."""

    def __init__(self) -> None:
        self._steps = np.zeros(_ROWS, np.int64)
        self._sizes = np.zeros((_ROWS, 0))
        self._count, self._lock = 0, threading.Lock()
        self._columns: dict[str, int] = {}
        self._checks: object = None
        self._plan: Plan | None = None
        self._places: slice | list[int] = slice(0)

    def record(self, number: int, call: Dispatched, magnitudes: np.ndarray) -> None:
        """Notes a call that has passed."""
        with self._lock:
            if self._count == _ROWS:
                self._thin_out()
            if call.checks is not self._checks:
                self._make_room(call)
            self._steps[self._count] = number
            self._sizes[self._count, self._places] = abs(magnitudes)
            self._count += 1

    def _make_room(self, call: Dispatched) -> None:
        places = [self._columns.setdefault(check.path, len(self._columns)) for check in call.checks]
        if new := len(self._columns) - self._sizes.shape[1]:
            self._sizes = np.pad(self._sizes, ((0, 0), (0, new)), constant_values=np.nan)
        self._places = slice(len(places)) if places == list(range(len(places))) else places
        self._checks, self._plan = call.checks, call.plan

    def _thin_out(self) -> None:
        """Merges the rows that lie closest, on a scale of half time and half its logarithm."""
        ages = self._steps.max() - np.maximum.accumulate(self._steps)
        oldest = max(int(ages[0]), 1)
        scale = ages / oldest + np.log1p(ages) / np.log1p(oldest)
        candidates = np.arange(OPENING, _ROWS - 1, 2)  # No two of them are neighbours.
        dropped = candidates[np.argsort(scale[candidates - 1] - scale[candidates + 1])[:_DROPPED]]
        self._sizes[dropped + 1] = np.fmax(self._sizes[dropped], self._sizes[dropped + 1])
        kept = np.delete(np.arange(_ROWS), dropped)
        self._count = len(kept)
        self._steps[: self._count], self._sizes[: self._count] = self._steps[kept], self._sizes[kept]
        self._sizes[self._count :] = np.nan

    def history(self, counts_drift: bool = False) -> History:
        with self._lock:
            order = np.argsort(self._steps[: self._count], kind="stable")  # Threads finish in any order.
            steps, magnitudes = (
                self._steps[order],
                dict(zip(self._columns, self._sizes[order].T, strict=True)),
            )
        return history_of(steps, magnitudes, self._plan.outputs if self._plan else Outputs(), counts_drift)
