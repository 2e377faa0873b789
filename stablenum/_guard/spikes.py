"""Notices a loss that leaps or climbs far beyond anything that the run has shown, and explains it.

The measure is the run's early level, and not its recent one. After an exact fit, Adam's jitter multiplies the
loss by thousands and means nothing. A run is ruined only when the loss ends up far above where it began.
"""

from __future__ import annotations

import collections
import math
import re
import statistics
import threading
from typing import NamedTuple

import numpy as np

from stablenum._guard import examples, measure
from stablenum._guard.calls import Dispatched, Outcome
from stablenum._guard.plan import Plan
from stablenum._guard.recorder import Recorder
from stablenum._guard.trials import Trials
from stablenum._report.diagnosis import Action, Fix
from stablenum._report.report import Report, Spike

RECENT = 8  # Calls. A loss that triples with each is compared with the range that it had before those.
# The limit lies this many ranges above the early loss. A loss that has never fallen may not be one that
# should: a critic's grows a hundredfold while its agent finds the rewards.
_RANGES, _RANGES_IF_NEVER_FELL = 10, 1000
# A loss that has stayed this small may not have met its scale. With sparse rewards, a critic's loss fell from
# 0.04 towards 0, and then went to 2,700 as the agent found them. So a fall from there does not count.
_SMALL, _RANGES_IF_SMALL = 0.1, 100_000
_LEAST_RISE = 100  # For other losses. A batch of one example took a healthy one from 1 to 18.
_CALM_CALLS = 32  # Below the limit, to end an episode.
_MOST_WARNINGS = 3  # Each may run the step again many times, and a ruined run spikes over and over.
_ATTENTION = re.compile(r"query|\bkey\b|qkv|\b(w_?)?[qk](_proj)?\b", re.IGNORECASE)


class Leap(NamedTuple):
    value: float
    usual: float
    limit: float


class LossWatch:
    """Follows one loss, in a few floats."""

    def __init__(self) -> None:
        self._recent: collections.deque[float] = collections.deque(maxlen=RECENT)
        self._count = 0
        self._early = self._usual = self._low = self._high = 0.0
        self._has_fallen = False
        self._highs: collections.deque[tuple[int, float]] = collections.deque()
        self._calm_for = _CALM_CALLS

    def see(self, value: float) -> Leap | None:
        """Returns a leap for the first call of an episode."""
        limit = self._limit(self._high)
        # A slow climb widens its own range, so it is held against the first half of the run.
        if self._highs and min(self._recent) > self._limit(self._highs[0][1]):
            limit = self._limit(self._highs[0][1])
        if self._highs and value > limit:
            is_new, self._calm_for = self._calm_for >= _CALM_CALLS, 0
            return Leap(value, self._usual, limit) if is_new else None
        self._calm_for += 1
        self._accept(value)
        return None

    def _limit(self, high: float) -> float:
        extent = max(high - self._low, abs(self._early))
        ranges = _RANGES if self._has_fallen and abs(self._early) >= _SMALL else _RANGES_IF_NEVER_FELL
        rise = _RANGES_IF_SMALL * extent if extent < _SMALL else max(ranges * extent, _LEAST_RISE)
        return self._early + rise if extent else math.inf

    def _accept(self, value: float) -> None:
        recent = self._recent
        if self._count == RECENT:
            self._early = self._usual = statistics.median(recent)
            self._low, self._high = min(recent), max(recent)
        if self._count >= RECENT:
            self._low, self._high = min(self._low, recent[0]), max(self._high, recent[0])
            if self._count % RECENT == 0:
                self._note_level()
        recent.append(value)
        self._count += 1

    def _note_level(self) -> None:
        """Keeps the highest loss so far for a few points in time, the earliest of them half a run ago."""
        level, highs = statistics.median(self._recent), self._highs
        self._has_fallen |= max(self._recent) < self._early
        self._usual = level if level <= self._early or not self._has_fallen else self._usual
        if not highs or self._count >= 1.2 * highs[-1][0]:
            highs.append((self._count, self._high))
        while len(highs) > 1 and 2 * highs[1][0] <= self._count:
            highs.popleft()


def report_on(leap: Leap, column: int, call: Dispatched, trials: Trials | None, recorder: Recorder) -> Report:
    """`column` is the position of the loss among the call's checked outputs."""
    own = float(measure.read(call).magnitudes[column])  # For a running total, that is not the loss itself.
    # A rerun must explain a tenth of the rise. One that is just below the limit is no healthy step.
    limit = own - leap.value + min(leap.limit, leap.usual + 0.1 * (leap.value - leap.usual))

    def leaps(_: Dispatched, outcome: Outcome) -> bool:
        return not outcome.magnitudes[column] <= limit

    blame = examples.find(trials, leaps, None, False) if trials else None
    is_data = bool(blame and blame.on == "data")
    history = recorder.history(counts_drift=not is_data)
    fixes = [] if is_data else [_LOWER_RATE]
    if not is_data and any(_ATTENTION.search(history.names.get(path, path)) for path in history.grew):
        fixes.append(_NORM_QUERIES)
    if not (blame and blame.on == "state"):
        fixes.append(_BAD_BATCH)
    return Report(
        spike=Spike(call.checks[column].path, leap.value, leap.usual, tuple(fixes)),
        examples=blame.rows if blame else (),
        examples_note=blame.words if blame else "",
        history=history,
    )


_LOWER_RATE = Fix(
    Action.CHANGE_TRAINING,
    "The run may be diverging. Go back to a checkpoint from before the rise, and lower the learning rate or "
    "lengthen its warm-up.",
)
_NORM_QUERIES = Fix(
    Action.CHANGE_TRAINING,
    "The weights of attention's queries or keys grew, and its logits with them. Normalize queries and "
    "keys, as normalize_qk=True does in Flax.",
)
_BAD_BATCH = Fix(
    Action.CHANGE_TRAINING,
    "One bad batch can ruin the optimizer's state for thousands of steps. Check that data, and either wrap "
    "the optimizer in sn.skip_spikes or clip the gradient with sn.safe_clip_by_global_norm.",
)


class Losses:
    """Watches the losses of one guard."""

    def __init__(self) -> None:
        self._watches: dict[str, LossWatch] = collections.defaultdict(LossWatch)
        self._totals: dict[str, float] = {}
        self._opening: list[tuple[Plan, np.ndarray]] | None = []
        self._left, self._lock = _MOST_WARNINGS, threading.Lock()

    def see(self, plan: Plan, magnitudes: np.ndarray) -> tuple[Leap, int] | None:
        """Returns a leap that deserves a warning, with the position of its loss among the checked outputs."""
        with self._lock:
            if self._opening is not None:  # Finding the losses takes a pass over the step, which can wait.
                if len(self._opening) < RECENT:
                    self._opening.append((plan, magnitudes))
                    return None
                for earlier in self._opening:
                    self._see(*earlier)
                self._opening = None
            found = self._see(plan, magnitudes) if self._left else None
            self._left -= bool(found)
            return found

    def _see(self, plan: Plan, magnitudes: np.ndarray) -> tuple[Leap, int] | None:
        found = None
        for column, path, is_total in plan.loss_columns:
            value = float(magnitudes[column])
            if is_total:  # As in `nnx.metrics`. After a reset, the total is the loss itself.
                before, self._totals[path] = self._totals.get(path, 0.0), value
                value = min(value - before, value, key=abs) if value >= before or before < 0 else value
            if math.isfinite(value) and (leap := self._watches[path].see(value)):
                found = found or (leap, column)
        return found
