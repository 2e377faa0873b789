"""Finds the rows of a batch that make a step fail, by running it again with good rows in their place."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from stablenum._guard.batches import Batch
from stablenum._guard.calls import Dispatched, Outcome
from stablenum._guard.trials import Trials
from stablenum._report import render
from stablenum._report.report import Origin
from stablenum._step.roles import Role

# Processes must make the same runs, so several go by their number alone. One goes by the clock too.
_RUNS_IN_LOCKSTEP, _MOST_RUNS, _SECONDS = 48, 600, 20.0
_LEAST_FILLERS, _MOST_FILLERS, _SECONDS_FOR_FILLERS = 4, 48, 1.0
_OUTLIER = 10  # Times the largest magnitude in a batch that passed.


class Verdict(NamedTuple):
    """What is at fault, in a word and in a sentence."""

    blames: Literal["data", "state", "unknown"]
    words: str
    rows: tuple[int, ...] = ()


class _OutOfRuns(Exception):
    pass


class RowSearch:
    """The search for one failing call.

    Args:
      fails: tells whether a rerun has gone wrong in the same way as the call itself.
    """

    def __init__(self, trials: Trials, fails: Callable[[Dispatched, Outcome], bool]) -> None:
        plan = trials.plan
        self._trials, self._has_failed = trials, fails
        self._step, self._roles, self._healthy = plan.step, plan.roles, plan.healthy.batch
        self._data = Batch.copy(0, plan.roles, trials.flat.arrays).leaves
        self._is_alone = trials.clock.mesh is None
        self._start, self._runs = time.monotonic(), 0
        self._guilty: list[int] = []

    def verdict(self, origin: Origin | None, follows_growth: bool) -> Verdict:
        """`follows_growth` tells that an overflow ended a stretch of growth."""
        roles = dict(zip(self._step.input_paths, self._roles.of, strict=True))
        if origin and origin.argument and roles[origin.argument] is not Role.DATA:
            return Verdict("state", f"not the data: `{origin.argument}` came in bad")
        # At the brink, it is chance which ordinary batch tips a run over.
        if follows_growth and self._is_ordinary():
            return Verdict("state", "not the data, which is of its usual size: the state had grown")
        try:
            return self._with_healthy_rows(self._healthy) if self._healthy else self._with_own_rows()
        except _OutOfRuns:
            ended = f"The search ended after {self._runs} runs of the step"
            if self._guilty:
                return self._guilty_rows(f", and perhaps others. {ended}")
            return Verdict("unknown", f"not known. {ended}")

    def _is_ordinary(self) -> bool:
        def size(x: np.ndarray) -> float:
            return float(np.abs(x).max(initial=0))

        if self._healthy is None or not self._is_alone:  # Each process sees only its own rows.
            return False
        return all(size(x) <= _OUTLIER * size(self._healthy.leaves[i]) for i, x in self._data.items())

    def _with_healthy_rows(self, healthy: Batch) -> Verdict:
        if self._fails(healthy.leaves):
            return Verdict(
                "state", f"not the data: the batch that passed at step {healthy.step} now fails too"
            )
        passes = f"the batch of step {healthy.step} still passes"
        filler = {i: healthy.leaves[i] for i in self._roles.batched}
        if len(filler) < len(healthy.leaves) and self._fails(filler):
            return Verdict("data", f"the data, but not the rows of {self._names()}: {passes}")
        return self._bisect(filler) or Verdict("data", f"the batch as a whole, and no row alone: {passes}")

    def _with_own_rows(self) -> Verdict:
        size = self._roles.batch_size
        if size < 2 or not self._is_alone:
            return Verdict("unknown", "not known, since no earlier batch of this shape has passed")
        for tried, rows in enumerate(self._likely_good_rows()):
            late = time.monotonic() - self._start > _SECONDS_FOR_FILLERS
            if tried == _MOST_FILLERS or (tried >= _LEAST_FILLERS and late):
                break
            filler = {i: self._data[i][np.resize(rows, size)] for i in self._roles.batched}
            if not self._fails(filler):
                words = "the batch as a whole, and no row alone: a part of it passes when repeated"
                return self._bisect(filler) or Verdict("data", words)
        return Verdict("unknown", "the state or the batch as a whole: each part that was tried fails too")

    def _likely_good_rows(self) -> Iterator[np.ndarray]:
        """Large sets come first, since repeated rows can make faults of their own."""
        rows = np.arange(self._roles.batch_size)
        leaves = [self._data[i].reshape(len(rows), -1) for i in self._roles.batched]
        finite = np.all([np.isfinite(x).all(1) for x in leaves], 0)
        if finite.any() and not finite.all():
            yield (rows := rows[finite])
        for parts in sorted({min(parts, len(rows)) for parts in (2, 8, len(rows))} - {1}):
            blocks = np.array_split(rows, parts)
            yield from (blocks[i] for i in np.random.default_rng(0).permutation(parts))

    def _bisect(self, filler: dict[int, np.ndarray]) -> Verdict | None:
        """The step passes on `filler`, and fails with all its own rows."""

        def fails_with(rows: Sequence[int]) -> bool:
            mixed = {i: x.copy() for i, x in filler.items()}
            for i, x in mixed.items():
                x[rows] = self._data[i][rows]
            return self._fails(mixed)

        def narrow(rows: list[int]) -> None:
            if len(rows) == 1:
                self._guilty += rows
                return
            for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :]):
                if fails_with(half):
                    narrow(half)

        everyone = list(range(self._roles.batch_size))
        narrow(everyone)
        if not self._guilty:
            return None
        rest = sorted(set(everyone) - set(self._guilty))
        if not rest:
            return self._guilty_rows(", which is all that there are")
        return self._guilty_rows(". The other rows fail too, together" if fails_with(rest) else "")

    def _guilty_rows(self, remark: str) -> Verdict:
        rows = f"row{'s' * (len(self._guilty) > 1)} {render.some_numbers(self._guilty)}"
        return Verdict("data", f"{rows} of {self._names()}{remark}", tuple(self._guilty))

    def _names(self) -> str:
        return render.some_paths([self._step.input_paths[i] for i in self._roles.batched])

    def _fails(self, changed: dict[int, np.ndarray]) -> bool:
        if self._is_alone:
            is_late = time.monotonic() - self._start >= _SECONDS or self._trials.clock.seconds_left() <= 0
            is_over = is_late or self._runs == _MOST_RUNS
        else:
            is_over = self._runs == _RUNS_IN_LOCKSTEP
        if is_over:
            raise _OutOfRuns
        self._runs += 1
        return self._has_failed(*self._trials.run(self._trials.arrays(changed)))
