"""Takes the place of Keras's train or test function, and decides what becomes of each batch."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from stablenum._guard.donation import is_gone
from stablenum._keras.guards import Guards, for_evaluation, is_failure
from stablenum._keras.step import ModelStep, Named, State, check_model, one_by_one
from stablenum._report import render
from stablenum._report.diagnosis import Action


class Loop:
    """The batches of training, or those of evaluation."""

    def __init__(self, kind: str, skip: bool, repair: bool, options: dict[str, Any]) -> None:
        self._kind, self._repair, self._options = kind, repair, dict(options)
        self._on_error = self._options.pop("on_error", None)
        self._drops = skip or self._on_error is not None
        if self._drops:  # The next batch needs to know whether this one counts.
            self._options["lag"] = 0
        if kind == "test" and options.get("dump") is not None:
            self._options["dump"] = os.path.join(options["dump"], "evaluation")
        self._step: ModelStep | None = None
        self._guards: Guards | None = None
        self._logs: Named | None = None
        self.reset(None)

    def reset(self, model: Any) -> None:
        self.model, self._guards = model, None
        self._number: int = self._options.get("first_step", 0)
        self.skipped: list[int] = []
        self._told: set[str] = set()
        self.begin("")

    def begin(self, title: str) -> None:
        self._title, self._first, self._dropped, self._logs = title, self._number, 0, None

    def end(self) -> None:
        self._flush()
        if self._dropped and not self._on_error:
            _say(f"dropped {self._dropped} of {self._number - self._first} batches in {self._title}")
        self._dropped = 0

    def take_next_call(self, batch: int, count: int | None) -> None:
        """Stands in for Keras's function for one call, since no hook is told that `fit` has raised."""
        check_model(self.model, self._kind)
        model, name = self.model, f"{self._kind}_function"
        original, history = getattr(model, name), getattr(model, "history", None)
        original = getattr(original, "stands_in_for", original)

        def once(state: State, iterator: Iterator[Any]) -> tuple[Named, State]:
            setattr(model, name, original)
            if getattr(model, "history", None) is not history:  # Another callback ended the `fit` just then.
                return original(state, iterator)
            is_last = count is not None and batch + model.steps_per_execution >= count
            return self._execute(state, iterator, is_last)

        once.stands_in_for = original  # type: ignore[attr-defined]
        setattr(model, name, once)

    def _execute(self, state: State, iterator: Iterator[Any], is_last: bool) -> tuple[Named, State]:
        if self._step is None or not self._step.stands_for(self.model, state):
            self._flush()
            self._step, self._guards = ModelStep(self.model, self._kind, state, self._repair), None
        step = self._step
        try:
            batches = step.take(iterator)
        except StopIteration:
            self._flush()
            raise
        variables = step.name(state)
        with self._keeping(variables):
            if self._guards is None:
                options = self._options
                if self._kind == "test":
                    options = for_evaluation(options, step, variables, one_by_one(batches)[0])
                self._guards = Guards(step, options)
        if isinstance(batches, dict) and (scanned := self._scan(self._guards, variables, batches)):
            variables = scanned
        else:
            for batch in one_by_one(batches):
                variables = self._run(self._guards, step, variables, batch)
        if is_last:  # Before any callback saves the weights of this epoch.
            self._flush()
        return step.metrics(variables) if self._logs is None else self._logs, step.state(variables)

    def _scan(self, guards: Guards, variables: Named, batches: Named) -> Named | None:
        """Runs a whole execution as Keras does, which rounds otherwise than batch by batch."""
        self._flush()
        end = self._number + self.model.steps_per_execution
        with self._keeping(variables):
            if (out := guards.scan(end - 1, variables, batches)) is None:
                return None
        self._number, self._logs = end, out["logs"]
        return out["variables"]

    def _run(self, guards: Guards, step: ModelStep, variables: Named, batch: Named) -> Named:
        self._number += 1
        try:
            with self._keeping(variables):
                out = guards.run(self._number - 1, variables, batch)
        except AssertionError as error:
            if not (self._drops and is_failure(error)):
                raise
            self._drop(error)
            return step.current()  # The handler may have set the weights.
        self._logs = out["logs"]
        return out["variables"]

    def _flush(self) -> None:
        if self._guards is not None:
            with self._keeping(None):
                self._guards.flush()

    @contextlib.contextmanager
    def _keeping(self, variables: Named | None) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._put_back(error, variables)
            raise

    def _put_back(self, error: Any, variables: Named | None) -> None:
        """Leaves the model with weights, which Keras takes out of it for the length of an epoch."""
        assert self._step is not None
        if is_failure(error) and error.inputs:
            variables = error.inputs[0][0]
        has_weights = variables is not None and not any(map(is_gone, variables.values()))
        if variables is not None and has_weights:
            self._step.put_back(variables)
        if is_failure(error):
            if not self._drops:
                self._step.keep_weights_through(error)
            holds = " The model holds its weights from before it." if has_weights else ""
            error.add_note(f"This is {self._batch_of(error)}.{holds}")
            if (origin := error.report.origin) and any(
                fix.action is Action.STABILIZE for fix in origin.fixes
            ):
                error.add_note("sn.keras.Guard(repair=True) applies sn.stabilize to the model's loss.")

    def _drop(self, error: Any) -> None:
        self.skipped.append(error.step)
        self._dropped += 1
        cause = str(error.report.origin or render.some_paths(error.report.outputs))
        if self._on_error:
            self._on_error(error)
        elif cause not in self._told:
            self._told.add(cause)
            _say(f"dropped {self._batch_of(error)}: {cause}")

    def _batch_of(self, error: Any) -> str:
        return f"batch {error.step - self._first + 1} of {self._title}"


def _say(text: str) -> None:
    print(f"stablenum: {render.printable(text)}", file=sys.stderr, flush=True)
