"""Decides which failures of a whole program are worth a search, and which of those a report."""

from __future__ import annotations

import time

import jax
import numpy as np

from stablenum._finite import Severity
from stablenum._guard.calls import Dispatched, Outcome
from stablenum._guard.measure import measure_anywhere
from stablenum._jaxpr import source
from stablenum._report.diagnosis import Cause
from stablenum._report.report import Report
from stablenum._run.totals import Totals
from stablenum._text import say
from stablenum._tree import is_inexact

_STARTED = time.monotonic()
# Searches that find nothing new may take this share of the run's time, and these seconds besides.
_SHARE, _SECONDS = 0.1, 10.0


class News:
    """The triage of one function's calls."""

    def __init__(self, totals: Totals) -> None:
        self._totals, self._began = totals, 0.0
        self._repeats: dict[object, int] = {}

    def wants_search(self, call: Dispatched, outcome: Outcome) -> bool:
        totals, self._began = self._totals, time.monotonic()
        kind = call.plan, frozenset(outcome.bad), frozenset(outcome.decisions)
        self._repeats[kind] = repeats = self._repeats.get(kind, 0) + 1
        # Processes must agree, so they go by counts and never by the clock.
        has_time = call.mesh is None and totals.search_seconds < _SECONDS + _SHARE * (self._began - _STARTED)
        wanted = (has_time or repeats.bit_count() == 1) and not (totals.reported and _is_given_nan(call))
        totals.unsearched += not wanted
        return wanted

    def is_news(self, call: Dispatched, outcome: Outcome, report: Report) -> bool:
        totals, origin = self._totals, report.origin
        place = (origin.stack[-1:], origin.file, origin.line) if origin else call.plan
        if place in totals.reported or self._is_deliberate(call, outcome, report):
            totals.search_seconds += time.monotonic() - self._began
            return False
        totals.reported.add(place)
        return True

    def _is_deliberate(self, call: Dispatched, outcome: Outcome, report: Report) -> bool:
        if (origin := report.origin) is None or call.plan is None:
            return False
        trains = call.plan.step.differentiates
        if origin.kind is Cause.BAD_INPUT:  # It may mark missing data, but no gradient can be taken of that.
            is_first = not self._totals.reported
            if (
                is_first
                and not trains
                and origin.value != origin.value
                and not self._totals.has_told_of_inputs
            ):
                self._totals.has_told_of_inputs = True
                say("a call passed on a NaN that it was given, which came from data or from code outside jit")
            return not (is_first and trains)
        packages = [source.package_of(frame) for frame in origin.stack]
        innermost = next((package for package in reversed(packages) if package != "jax"), None)
        if origin.kind is Cause.CONSTANT and innermost is not None:  # As Diffrax pads a solution.
            return True
        return None not in packages and not trains and Severity.NAN not in outcome.bad.values()


def _is_given_nan(call: Dispatched) -> bool:
    floats = [x for x in call.flat.arrays if is_inexact(jax.typeof(x))]
    return bool(np.isnan(measure_anywhere(floats).magnitudes).any())
