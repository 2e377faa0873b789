"""Keeps a search to its budget, and shows its progress once it has taken a while."""

from __future__ import annotations

import concurrent.futures
import contextlib
import contextvars
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax

from stablenum._mesh import on_any_process
from stablenum._text import say

T = TypeVar("T")
_FIRST_WORD, _NEXT_WORD = 5.0, 15.0  # Seconds.
_AGREE_EVERY = 64  # Operations.
_current: contextvars.ContextVar[Clock | None] = contextvars.ContextVar("clock", default=None)
_abandoned: contextvars.ContextVar[threading.Event] = contextvars.ContextVar("abandoned")


class OutOfTime(BaseException):
    """The budget is spent. It is no `Exception`, lest an attempt take it for a failure and try another."""


class Clock:
    """The time of one search.

    Args:
      subject: what is searched for, in words.
      budget: the seconds that it may take from now, or None for any.
      mesh: that of the step, if other processes search too.
    """

    def __init__(
        self, subject: str, budget: float | None = None, mesh: jax.sharding.Mesh | None = None
    ) -> None:
        self.subject, self.budget, self.mesh = subject, budget, mesh
        self.stage = "preparing the replay"
        self._start, self._operations = time.monotonic(), 0

    def seconds_left(self) -> float:
        return math.inf if self.budget is None else self._start + self.budget - time.monotonic()

    def restarted(self) -> Clock:
        """Returns a clock with the whole budget again, for a search that the user asks for later."""
        return Clock(self.subject, self.budget, self.mesh)

    def run(self, search: Callable[[], T]) -> T:
        """Returns what `search` does, or raises `OutOfTime`."""
        is_abandoned = threading.Event()

        def timed() -> T:
            _current.set(self)
            _abandoned.set(is_abandoned)
            return search()

        context = contextvars.copy_context()
        with self._showing_progress():
            if self.budget is None or self.mesh is not None:
                return context.run(timed)
            # Nothing interrupts the compiler, so it is left behind in a thread, which stops at its next tick.
            pool = concurrent.futures.ThreadPoolExecutor(1, "stablenum")
            try:
                return pool.submit(context.run, timed).result(max(self.seconds_left(), 0))
            except TimeoutError:
                raise OutOfTime from None
            finally:
                is_abandoned.set()
                pool.shutdown(wait=False)

    @contextlib.contextmanager
    def _showing_progress(self) -> Iterator[None]:
        done = threading.Event()

        def show() -> None:
            pause = _FIRST_WORD
            while not done.wait(pause):
                pause, seconds = _NEXT_WORD, time.monotonic() - self._start
                text = f"{self.stage}, {self._operations:,} operations so far, {seconds:.0f} s"
                say(f"searching for {self.subject}: {text}")

        thread = threading.Thread(target=show, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _tick(self, from_host: bool) -> None:
        self._operations += from_host
        if self.budget is None:
            return
        late = self.seconds_left() <= 0 or _abandoned.get().is_set()
        if self.mesh is not None:  # All must stop at one operation, or the rest would wait for ever.
            due = from_host and self._operations % _AGREE_EVERY == 1
            late = due and on_any_process(late, self.mesh)
        if late:
            raise OutOfTime


def tick(from_host: bool) -> None:
    """Counts one operation that has been run from the host or traced, and stops a search that is late."""
    if clock := _current.get():
        clock._tick(from_host)


def set_stage(stage: str) -> None:
    if clock := _current.get():
        clock.stage = stage
