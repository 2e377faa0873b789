"""Finds the rows of a batch that make a step fail, by running it again with good rows in their place."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from stablenum._guard.batches import MOST_BYTES, Batch, is_too_large
from stablenum._guard.calls import Dispatched, Outcome
from stablenum._guard.trials import Trials
from stablenum._report import render
from stablenum._report.origin import Origin
from stablenum._step.roles import Role
from stablenum._text import summary

# Processes must make the same runs, so several go by their number alone. One goes by the clock too.
_RUNS_IN_LOCKSTEP, _MOST_RUNS, _SECONDS = 48, 600, 20.0
_LEAST_FILLERS, _MOST_FILLERS, _SECONDS_FOR_FILLERS = 4, 48, 1.0
# Times the largest magnitude in a batch that passed. Among 100 normal numbers that is 2.5, give or take a
# fifth, and a feature of 19 then overflows a Poisson regression.
_OUTLIER = 3
Fails = Callable[[Dispatched, Outcome], bool]  # Tells whether a rerun has gone wrong in the same way.


class Blame(NamedTuple):
    """What is at fault, in a word and in a sentence."""

    on: Literal["data", "state", "unknown"]
    words: str
    rows: tuple[int, ...] = ()


class _OutOfRuns(Exception):
    pass


def runs_again(trials: Trials) -> bool:
    """Tells whether `find` will run the step."""
    return bool(trials.plan.roles.batched) and not trials.plan.step.has_side_effects


def find(trials: Trials, fails: Fails, origin: Origin | None, follows_growth: bool) -> Blame | None:
    """Returns None for a call that has no batch. `follows_growth` tells that an overflow ended a rise."""
    try:
        plan = trials.plan
        if not plan.roles.batched:
            return None
        if plan.step.has_side_effects:
            return Blame(
                "unknown", "not looked for, as that would repeat the step's side effects or callbacks"
            )
        if is_too_large(plan.roles, trials.flat.arrays):
            return Blame("unknown", f"not looked for, as the data is over {MOST_BYTES >> 20} MiB")
        return _RowSearch(trials, fails).blame(origin, follows_growth)
    except Exception as error:
        return Blame("unknown", f"not known, as the search for them failed: {summary(error)}")


class _RowSearch:
    """The search for one failing call."""

    def __init__(self, trials: Trials, fails: Fails) -> None:
        plan = trials.plan
        self._trials, self._has_failed = trials, fails
        self._step, self._roles, self._healthy = plan.step, plan.roles, plan.healthy.batch
        self._data = Batch.copy(0, plan.roles, trials.flat.arrays).leaves
        self._is_alone = trials.clock.mesh is None
        self._start, self._runs = time.monotonic(), 0
        self._responsible: list[int] = []

    def blame(self, origin: Origin | None, follows_growth: bool) -> Blame:
        roles = dict(zip(self._step.input_paths, self._roles.of, strict=True))
        if origin and origin.argument and roles[origin.argument] is not Role.DATA:
            return Blame("state", f"not the data: `{origin.argument}` was not finite when it came in")
        # Just below an overflow, it is chance which ordinary batch causes it.
        if follows_growth and self._is_ordinary():
            return Blame("state", "not the data, which is of its usual size: the state had grown")
        try:
            return self._with_healthy_rows(self._healthy) if self._healthy else self._with_own_rows()
        except _OutOfRuns:
            ended = f"The search ended after {self._runs} runs of the step"
            if self._responsible:
                return self._blame_rows(f", and perhaps others. {ended}")
            return Blame("unknown", f"not known. {ended}")

    def _is_ordinary(self) -> bool:
        def size(x: np.ndarray) -> float:
            return float(np.abs(x).max(initial=0))

        if self._healthy is None or not self._is_alone:  # Each process sees only its own rows.
            return False
        return all(size(x) <= _OUTLIER * size(self._healthy.leaves[i]) for i, x in self._data.items())

    def _with_healthy_rows(self, healthy: Batch) -> Blame:
        if self._fails(healthy.leaves):
            return Blame("state", f"not the data: the batch that passed at step {healthy.step} now fails too")
        passes = f"the batch of step {healthy.step} still passes"
        filler = {i: healthy.leaves[i] for i in self._roles.batched}
        if len(filler) < len(healthy.leaves) and self._fails(filler):
            return Blame("data", f"the data, but not the rows of {self._names()}: {passes}")
        return self._bisect(filler) or Blame("data", f"the batch as a whole, and no single row: {passes}")

    def _with_own_rows(self) -> Blame:
        size = self._roles.batch_size
        if size < 2 or not self._is_alone:
            return Blame("unknown", "not known, since no earlier batch of this shape has passed")
        for tried, rows in enumerate(self._likely_good_rows()):
            late = time.monotonic() - self._start > _SECONDS_FOR_FILLERS
            if tried == _MOST_FILLERS or (tried >= _LEAST_FILLERS and late):
                break
            filler = {i: self._data[i][np.resize(rows, size)] for i in self._roles.batched}
            if not self._fails(filler):
                words = "the batch as a whole, and no single row: a part of it passes when repeated"
                return self._bisect(filler) or Blame("data", words)
        return Blame("unknown", "the state or the batch as a whole: each part that was tried fails too")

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

    def _bisect(self, filler: dict[int, np.ndarray]) -> Blame | None:
        """The step passes on `filler`, and fails with all its own rows."""

        def fails_with(rows: Sequence[int]) -> bool:
            mixed = {i: x.copy() for i, x in filler.items()}
            for i, x in mixed.items():
                x[rows] = self._data[i][rows]
            return self._fails(mixed)

        everyone = list(range(self._roles.batch_size))
        waiting = [everyone]
        while waiting:
            rows = waiting.pop()
            if rows is not everyone and not fails_with(rows):
                continue
            if len(rows) == 1:
                self._responsible += rows
            else:
                waiting += [rows[len(rows) // 2 :], rows[: len(rows) // 2]]
        if not self._responsible:
            return None
        rest = sorted(set(everyone) - set(self._responsible))
        if not rest:
            return self._blame_rows(", which is all that there are")
        return self._blame_rows(". The batch also fails without those rows" if fails_with(rest) else "")

    def _blame_rows(self, remark: str) -> Blame:
        rows = f"row{'s' * (len(self._responsible) > 1)} {render.some_numbers(self._responsible)}"
        return Blame("data", f"{rows} of {self._names()}{remark}", tuple(self._responsible))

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
