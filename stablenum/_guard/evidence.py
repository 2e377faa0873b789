"""Saves a failing call before the search for its origin, which a watchdog or the OOM killer may end."""

from __future__ import annotations

import sys
from typing import Any

from stablenum._dump.about import About
from stablenum._dump.write import begin_dump, complete_dump, discard_dump
from stablenum._guard.recorder import Recorder
from stablenum._guard.runner import Call
from stablenum._guard.settings import Settings
from stablenum._report import render
from stablenum._report.report import Report
from stablenum._step.step import Step, summary

_RECORDED = ("first_step", "lag", "keep_inputs", "budget", "history")


class Dumps:
    """The dumps of one guard. What goes wrong with one never replaces the failure that it is of."""

    def __init__(self, step: Step, settings: Settings) -> None:
        self._step, self._settings, self.left = step, settings, settings.max_dumps

    def begin(self, call: Call, paths: tuple[str, ...], recorder: Recorder | None) -> None:
        """Says what went bad, and writes the inputs. A call that is judged again keeps its dump."""
        settings = self._settings
        if settings.dump is None or not self.left or call.dump or call.dump_problem:
            return
        _say(
            f"step {call.number} went bad in {render.some_paths(paths)}. Saving its inputs to {settings.dump}"
        )
        try:
            inputs = self._step.inputs(call.flat) if call.has_inputs else None
            names = self._step.argument_names(len(inputs[0]) if inputs else 0)
            options = {**vars(settings.policy), **{name: getattr(settings, name) for name in _RECORDED}}
            about = About(self._step.name, names, options)
            known = Report(outputs=paths, step=call.number, history=recorder.history() if recorder else None)
            call.dump = begin_dump(settings.dump, known, inputs, about)
        except Exception as error:
            call.dump_problem = f"No dump was written to {settings.dump}: {summary(error)}"
            _say(call.dump_problem)
        else:
            self.left -= 1
            _say(f"saved {call.dump}. Searching for the origin")

    def complete(self, call: Call, error: Any) -> None:
        error.dump = call.dump
        if call.dump_problem:
            error.add_note(call.dump_problem)
        if call.dump is None:
            return
        try:
            complete_dump(call.dump, error.report)
        except Exception as failure:
            error.add_note(
                f"The inputs are in {call.dump}, but the report could not be added: {summary(failure)}"
            )
        else:
            what = "The report is" if error.inputs is None else "The report and the inputs are"
            error.add_note(f"{what} in {call.dump}. Open it with sn.load_dump or `stablenum show`.")

    def discard(self, call: Call) -> None:
        if call.dump is None:
            return
        _say(f"the infinity at step {call.number} is meant, so that is no failure. Removing {call.dump}")
        self.left += 1
        try:
            discard_dump(call.dump)
        except OSError as error:
            _say(f"{call.dump} could not be removed: {summary(error)}")


def _say(text: str) -> None:
    print(f"stablenum: {render.printable(text)}", file=sys.stderr, flush=True)
