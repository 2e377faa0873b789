"""The calls of a guard that have not been checked yet. Each thread has its own, and gets its own errors."""

from __future__ import annotations

import collections
import dataclasses
import inspect
import threading
import traceback
import warnings
import weakref
from typing import Any

import numpy as np

from stablenum._finite import Severity
from stablenum._guard import donation, measure
from stablenum._guard.calls import Dispatched, Outcome, StepRaised
from stablenum._guard.investigation import Investigation, Tools, with_likely_cause
from stablenum._jaxpr import source
from stablenum._report.report import SpikeWarning


@dataclasses.dataclass(slots=True)
class _Unchecked:
    number: int
    call: Dispatched
    investigation: Investigation | None = None


class _Queue:
    """The calls of one thread. The lock lets another thread flush them."""

    def __init__(self) -> None:
        self.calls: collections.deque[_Unchecked] = collections.deque()
        self.lock = threading.RLock()
        self.latest_inputs: list[Any] = []


class Backlog:
    """Its methods return the error to raise in a list, which the caller empties, so no frame holds it.

    Attributes:
      number: that of the next call.
    """

    def __init__(self, tools: Tools) -> None:
        self.tools, self.number = tools, tools.settings.first_step
        self._queues: dict[int, _Queue] = collections.defaultdict(_Queue)
        self._lock = threading.Lock()
        self._donated_elsewhere: set[int] = set()
        weakref.finalize(self, _warn_of_lost_failures, self._queues)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, list[Exception]]:
        settings, queue = self.tools.settings, self._queues[threading.get_ident()]
        with queue.lock:
            # An interrupt may have left a call unchecked.
            if len(queue.calls) > settings.lag and (errors := self._check(queue, settings.lag)):
                return None, errors
            try:
                call = self.tools.runner.dispatch(args, kwargs)
            except StepRaised as raised:
                return None, [with_likely_cause(self.tools, raised)]
            with self._lock:
                number, self.number = self.number, self.number + 1
            # A run that goes on after a failure must not build on state that is about to be put back.
            lag = 0 if settings.on_error and (call.flat.objects or call.flat.refs) else settings.lag
            queue.calls.append(_Unchecked(number, self._with_lasting_inputs(call, queue) if lag else call))
            errors = self._check(queue, lag)
            return call.returned.result, errors

    def flush(self) -> list[Exception]:
        for queue in list(self._queues.values()):
            with queue.lock:
                queue.latest_inputs = []
                if errors := self._check(queue, 0):
                    return errors
        return []

    def _with_lasting_inputs(self, call: Dispatched, queue: _Queue) -> Dispatched:
        """Copies the inputs that the caller may refill, or donate elsewhere, before they are checked."""
        arrays = donation.with_numpy_copies(call.flat.arrays)
        if self.tools.settings.keep_inputs:
            gone = {i for i, x in enumerate(queue.latest_inputs) if donation.is_gone(x)}
            self._donated_elsewhere, queue.latest_inputs = self._donated_elsewhere | gone, arrays
            at_risk = [
                i for i in self._donated_elsewhere if i < len(arrays) and not donation.is_gone(arrays[i])
            ]
            arrays = donation.with_copies(arrays, at_risk, None)
        return call.with_arrays(arrays)

    def _check(self, queue: _Queue, keep: int) -> list[Exception]:
        """Checks calls until `keep` are left, and any more that are ready."""
        calls, on_error = queue.calls, self.tools.settings.on_error
        while calls and (len(calls) > keep or _is_ready(calls[0].call)):
            try:
                errors = self._errors_of(calls[0])
            except StepRaised as raised:
                calls.clear()
                return [with_likely_cause(self.tools, raised)]
            except Exception:
                calls.clear()
                raise
            except BaseException as interrupt:
                step = f"Step {calls[0].number} has not been checked for NaNs yet."
                interrupt.add_note(f"{step} The next call or .flush() does that.")
                raise
            calls.popleft()
            if errors and isinstance(errors[0], SpikeWarning):
                warnings.warn(errors.pop(), stacklevel=_depth_of_caller())  # type: ignore[call-overload]
            elif errors and on_error is None:
                calls.clear()  # They ran on its bad state.
                queue.latest_inputs = []
                return errors
            elif errors and on_error:
                on_error(errors.pop())
        return []

    def _errors_of(self, entry: _Unchecked) -> list[Exception]:
        if entry.investigation is None:
            outcome = measure.read(entry.call)
            if not outcome.is_suspect:
                return self._note_healthy(entry, outcome)
            entry.investigation = Investigation(self.tools, entry.call, outcome, entry.number)
        if error := entry.investigation.error():
            return [error]
        if self.tools.settings.triage and Severity.NAN in entry.investigation.outcome.bad.values():
            return []  # It has failed, and is no news.
        return self._note_healthy(entry, entry.investigation.outcome)

    def _note_healthy(self, entry: _Unchecked, outcome: Outcome) -> list[Exception]:
        """Returns a `SpikeWarning` if the call's loss has leapt."""
        call, plan = entry.call, entry.call.plan
        if recorder := self.tools.recorder:
            magnitudes = measure.true_magnitudes(call, outcome)
            recorder.record(entry.number, call, magnitudes)
            if plan and (leap := self.tools.losses.see(plan, magnitudes)):
                return [Investigation(self.tools, call, outcome, entry.number).warning(*leap)]
        if plan and not plan.step.has_side_effects:
            plan.healthy.offer(entry.number, call.flat.arrays, lambda: plan.roles)
        return []


def _depth_of_caller() -> int:
    """Returns the `stacklevel` of the first frame that the user wrote."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe())]
    return next((depth for depth, file in enumerate(files) if source.module_of(file) is None), 1)


def _is_ready(call: Dispatched) -> bool:
    # Processes must fail at the same call, since the replay needs them all. Readiness differs among them.
    measured: Any = call.measures.magnitudes
    return isinstance(measured, np.ndarray) or (measured.is_fully_addressable and measured.is_ready())


def _warn_of_lost_failures(queues: dict[int, _Queue]) -> None:
    for entry in (entry for queue in queues.values() for entry in queue.calls):
        plan, monitored, magnitudes = entry.call.plan, entry.call.monitored, entry.call.measures.magnitudes
        magnitudes = np.asarray(magnitudes)
        is_suspect = np.isnan(magnitudes).any() or (monitored and (np.asarray(monitored.alarms) > 1).any())
        if is_suspect or (plan and np.isinf(magnitudes[list(plan.infinities.examined)]).any()):
            text = f"Step {entry.number} looks non-finite and was never reported."
            warnings.warn(f"{text} Call .flush() after the last step.", stacklevel=1)
            return
