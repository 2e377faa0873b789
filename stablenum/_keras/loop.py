"""Takes the place of Keras's train, test or predict function, and decides what becomes of each batch."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from stablenum._guard.donation import is_gone
from stablenum._keras import hooks
from stablenum._keras.guards import Guards, is_failure
from stablenum._keras.step import Kind, ModelStep, Named, State, check_model, one_by_one
from stablenum._report import render
from stablenum._report.diagnosis import Action
from stablenum._text import say

_DUMP_FOLDERS = {"test": "evaluation", "predict": "prediction"}


class BatchLoop:
    """The batches of training, of evaluation or of prediction.

    Args:
      patience: how many batches in a row `skip` may drop, or None for any number.
    """

    def __init__(
        self,
        kind: Kind,
        options: dict[str, Any],
        skip: bool = False,
        repair: bool = False,
        patience: int | None = None,
    ) -> None:
        self._kind, self._repair, self._patience, self._options = kind, repair, patience, dict(options)
        # A prediction needs a row for each input, so there `on_error` is the guard's own, and drops nothing.
        self._on_error = None if kind == "predict" else self._options.pop("on_error", None)
        self._drops = skip or self._on_error is not None
        if self._drops:  # The next batch needs to know whether this one counts.
            self._options["lag"] = 0
        if kind in _DUMP_FOLDERS and options.get("dump") is not None:
            self._options["dump"] = os.path.join(options["dump"], _DUMP_FOLDERS[kind])
        self._step: ModelStep | None = None
        self.reset(None)

    def reset(self, model: Any) -> None:
        self.model = model
        self._guards: Guards | None = None
        self._logs: Named | None = None  # Those of the latest batch that passed.
        self._number: int = self._options.get("first_step", 0)
        self.skipped: list[int] = []
        self._dropped_in_a_row = 0
        self._printed_causes: set[str] = set()
        self.begin("")

    def begin(self, title: str) -> None:
        """Starts an epoch, an evaluation or a prediction."""
        self._title, self._first, self._dropped = title, self._number, 0
        self._unused_metrics: Named | None = None  # The real ones, while Keras holds NaN in their place.

    def end(self) -> None:
        self._flush()
        # Keras has read the NaNs, which must not be saved with the model.
        if self._unused_metrics is not None:
            self._unused_metrics = None
            self.model.reset_metrics()
        if self._dropped and not self._on_error:
            say(f"dropped {self._dropped} of {self._number - self._first} batches in {self._title}")
        self._dropped = 0

    def take_next_call(self, batch: int, run: dict[str, Any] | None) -> None:
        """Stands in for Keras's function for one call, since no hook is told that `fit` has raised.

        `run` is the `params` of the callback. All callbacks of one `fit` or `evaluate` share that object.
        """
        check_model(self.model, self._kind)
        model, name = self.model, f"{self._kind}_function"
        present, history = getattr(model, name), getattr(model, "history", None)
        original = getattr(present, "stands_in_for", present)
        if present is not original and present.loop is not self and present.run is run:
            setattr(model, name, original)
            raise ValueError(
                "`callbacks` holds two sn.keras.Guard, and only one can run the batches. Give all the "
                "options to one, as in Guard(skip=True, repair=True)."
            )
        count = (run or {}).get("steps") if self._kind == "train" else None

        def once(state: State, iterator: Iterator[Any]) -> tuple[Any, State]:
            setattr(model, name, original)
            if getattr(model, "history", None) is not history:  # Another callback ended the `fit` just then.
                return original(state, iterator)
            return self._execute(
                state, iterator, count is not None and batch + model.steps_per_execution < count
            )

        vars(once).update(stands_in_for=original, loop=self, run=run)
        setattr(model, name, once)

    def _execute(self, state: State, iterator: Iterator[Any], has_more: bool) -> tuple[Any, State]:
        if self._step is None or not self._step.stands_for(self.model, state):
            self._flush()
            self._step, self._guards = ModelStep(self.model, self._kind, state, self._repair), None
        step = self._step
        batches, variables = step.take(iterator), step.name(state)
        if self._unused_metrics is not None:
            variables, self._unused_metrics = step.with_metrics_of(self._unused_metrics, variables), None
        with self._keeping(variables):
            if self._guards is None:
                self._guards = Guards(step, self._options, variables, one_by_one(batches)[0])
        if self._kind == "predict":
            results, variables = self._predict(self._guards, variables, batches)
        else:
            results, variables = self._train_or_test(self._guards, step, variables, batches, has_more)
        if self._options.get("lag"):
            hooks.flush_before_weights_are_read(self.model, self._flush)
        return results, step.state(variables)

    def _predict(self, guards: Guards, variables: Named, batches: Named | list[Named]) -> tuple[Any, Named]:
        outputs = []
        for batch in one_by_one(batches):
            self._number += 1
            with self._keeping(variables):
                out = guards.run(self._number - 1, variables, batch)
            outputs.append(out["outputs"])
            variables = variables | out["variables"]
        return jax.tree.map(lambda *parts: jnp.concatenate(parts), *outputs), variables

    def _train_or_test(
        self, guards: Guards, step: ModelStep, variables: Named, batches: Named | list[Named], has_more: bool
    ) -> tuple[Named, Named]:
        """Trains on the batches of one execution, or evaluates them. Returns the logs and the variables."""
        if (
            guards.can_scan
            and isinstance(batches, dict)
            and (scanned := self._scan(guards, variables, batches))
        ):
            variables = scanned
        else:
            for batch in one_by_one(batches):
                variables = self._run(guards, step, variables, batch)
        if self._logs is not None and self._dropped < self._number - self._first:
            return self._logs, variables
        self._unused_metrics, variables = variables, step.with_nan_metrics(variables)
        # `TerminateOnNaN` would end a run whose epoch merely begins with a bad batch.
        if self._logs is not None and has_more and not self._on_error:
            return self._logs, variables
        return jax.tree.map(lambda x: x * jnp.nan, self._logs or step.metrics(variables)), variables

    def _scan(self, guards: Guards, variables: Named, batches: Named) -> Named | None:
        """Runs a whole execution as Keras does, which rounds differently from batch by batch."""
        self._flush()
        end = self._number + self.model.steps_per_execution
        with self._keeping(variables):
            if (out := guards.scan(end - 1, variables, batches)) is None:
                return None
        self._number, self._logs, self._dropped_in_a_row = end, out["logs"], 0
        return out["variables"]

    def _run(self, guards: Guards, step: ModelStep, variables: Named, batch: Named) -> Named:
        self._number += 1
        try:
            with self._keeping(variables):
                out = guards.run(self._number - 1, variables, batch)
        except AssertionError as error:
            if not (self._drops and is_failure(error)):
                raise
            if self._dropped_in_a_row == self._patience and not self._on_error:
                error.add_note(
                    f"The {self._patience} batches before it were dropped too, so the model has stopped "
                    "learning. Fix the cause, or raise `patience`."
                )
                raise
            self._drop(error)
            return step.current()  # The handler may have set the weights.
        self._logs, self._dropped_in_a_row = out["logs"], 0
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
            holds = " The model holds its weights from before it." if has_weights else ""
            error.add_note(f"This is {self._batch_of(error)}.{holds}")
            if (
                self._kind == "train"
                and (origin := error.report.origin)
                and any(fix.action is Action.STABILIZE for fix in origin.fixes)
            ):
                error.add_note("sn.keras.Guard(repair=True) applies sn.stabilize to the model's loss.")

    def _drop(self, error: Any) -> None:
        self.skipped.append(error.step)
        self._dropped, self._dropped_in_a_row = self._dropped + 1, self._dropped_in_a_row + 1
        cause = str(error.report.origin or render.some_paths(error.report.outputs))
        if self._on_error:
            self._on_error(error)
        elif cause not in self._printed_causes:
            self._printed_causes.add(cause)
            say(f"dropped {self._batch_of(error)}: {cause}")

    def _batch_of(self, error: Any) -> str:
        return f"batch {error.step - self._first + 1} of {self._title}"
