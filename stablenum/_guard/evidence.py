"""Saves a failing call before the search for its origin, which a watchdog or the OOM killer may end."""

from __future__ import annotations

import dataclasses
import threading
from typing import Any

from stablenum._dump.about import About
from stablenum._dump.folders import Folder
from stablenum._dump.write import begin_dump, complete_dump, discard_dump
from stablenum._guard.calls import Dispatched
from stablenum._guard.settings import Settings
from stablenum._report import render
from stablenum._report.report import Report
from stablenum._step.step import Step
from stablenum._text import say, summary

_RECORDED = ("first_step", "lag", "keep_inputs", "budget", "history")


@dataclasses.dataclass(frozen=True)
class Saved:
    """The dump of one call, or why it could not be written."""

    folder: Folder | None = None
    problem: str = ""


class Dumps:
    """The dumps of one guard. What goes wrong with one never replaces the failure that it is of."""

    def __init__(self, step: Step, settings: Settings) -> None:
        self._step, self._settings, self.left = step, settings, settings.max_dumps
        self._lock = threading.Lock()

    def begin(self, call: Dispatched, known: Report) -> Saved | None:
        """Says what went bad, and writes the inputs. Returns None if no dump is wanted."""
        with self._lock:
            return self._begin(call, known) if self._settings.dump is not None and self.left else None

    def _begin(self, call: Dispatched, known: Report) -> Saved:
        settings, paths = self._settings, render.some_paths(known.outputs)
        say(f"step {known.step} went bad in {paths}. Saving its inputs to {settings.dump}")
        try:
            # A dump holds arrays, so a Ref is saved as its value.
            inputs = self._step.inputs(call.flat._replace(refs={})) if call.has_inputs else None
            names = self._step.argument_names(len(inputs[0]) if inputs else 0)
            options = {**vars(settings.policy), **{name: getattr(settings, name) for name in _RECORDED}}
            folder = begin_dump(settings.dump, known, inputs, About(self._step.name, names, options))
        except Exception as error:
            say(problem := f"No dump was written to {settings.dump}: {summary(error)}")
            return Saved(problem=problem)
        self.left -= 1
        say(f"saved {folder}. Searching for the cause")
        return Saved(folder)

    def complete(self, saved: Saved | None, error: Any) -> None:
        error.dump = folder = saved and saved.folder
        if saved and saved.problem:
            error.add_note(saved.problem)
        if folder is None:
            return
        try:
            complete_dump(folder, error.report)
        except Exception as failure:
            error.add_note(
                f"The inputs are in {folder}, but the report could not be added: {summary(failure)}"
            )
        else:
            what = (
                "The report is" if getattr(error, "inputs", ()) is None else "The report and the inputs are"
            )
            error.add_note(f"{what} in {folder}. Open it with sn.load_dump or `stablenum show`.")

    def discard(self, saved: Saved | None, number: int) -> None:
        if saved is None or saved.folder is None:
            return
        say(f"the infinity at step {number} is intended, so that is no failure. Removing {saved.folder}")
        with self._lock:
            self.left += 1
        try:
            discard_dump(saved.folder)
        except OSError as error:
            say(f"{saved.folder} could not be removed: {summary(error)}")
