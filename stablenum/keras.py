"""A Keras callback that finds, skips or repairs the NaNs of `model.fit`. It needs Keras 3 on JAX."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any

from stablenum._guard.donation import is_gone
from stablenum._guard.guard import guard
from stablenum._keras import ModelStep, Named, State, check_backend, check_model, keras
from stablenum._report import render
from stablenum._step.policy import Policy
from stablenum._step.step import Step, Untraceable

__all__ = ["Guard"]


class Guard(keras.callbacks.Callback):
    """Runs each batch of `fit` and `evaluate` under `sn.guard`.

    A NaN or an infinity in the weights, the optimizer's state or the metrics raises a `NonFiniteError`, whose
    report names the layer and the line. The model then holds its weights from before that batch. A healthy
    `fit` gives the results that it would have given anyway.

    Args:
      skip: whether to drop a bad batch and go on. Each new cause is printed once.
      repair: whether to differentiate the loss through `sn.stabilize`.
      **options: those of `sn.guard`. Patterns match `logs/<name>` and `variables/<variable.path>`.
        `on_error` gets the error of each bad batch, which is then dropped as with `skip`.

    Attributes:
      skipped: the steps of the latest `fit` whose training batches were dropped.

    Examples:
      >>> import keras, numpy as np, stablenum as sn
      >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, name="head")], name="net")
      >>> model.compile("sgd", "mse")
      >>> x, y = np.float32([[1], [2], [np.nan]]), np.ones(3)
      >>> try:
      ...     model.fit(x, y, batch_size=1, shuffle=False, verbose=0, callbacks=[sn.keras.Guard()])
      ... except sn.NonFiniteError as error:
      ...     print(error.step, error.report.origin.argument)
      2 batch/x
    """

    def __init__(self, skip: bool = False, repair: bool = False, **options: Any) -> None:
        check_backend()
        super().__init__()
        for name, value in (("skip", skip), ("repair", repair)):
            if not isinstance(value, bool):
                raise TypeError(f"`{name}` must be True or False, not {value!r}.")
        guard(**options)  # It raises for a wrong option now, and not in the first batch.
        if not options.get("keep_inputs", True):
            raise ValueError(
                "keep_inputs=False would leave the model with no weights after a failure. Omit it."
            )
        self._train, self._test = _Loop("train", skip, repair, options), _Loop("test", skip, False, options)
        self._is_fitting = False

    @property
    def skipped(self) -> tuple[int, ...]:
        return tuple(self._train.skipped)

    # `self.model` would copy the state back into the model, which is slow. And with no `on_*_batch_end`,
    # Keras can still run the other callbacks asynchronously.

    def on_train_begin(self, logs: Any = None) -> None:
        self._train.reset(self._model)
        self._test.reset(self._model)
        self._is_fitting = True

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._train.begin(f"epoch {epoch + 1}")

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._train.take_next_call(batch, (self.params or {}).get("steps"))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._train.end()

    def on_train_end(self, logs: Any = None) -> None:
        self._is_fitting = False

    def on_test_begin(self, logs: Any = None) -> None:
        self._train.end()
        if not (self._is_fitting and self._test.model is self._model):
            self._test.reset(self._model)
        self._test.begin("the evaluation")

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._test.take_next_call(batch, None)

    def on_test_end(self, logs: Any = None) -> None:
        self._test.end()


class _Loop:
    """The batches of training, or those of evaluation."""

    def __init__(self, kind: str, skip: bool, repair: bool, options: dict[str, Any]) -> None:
        self._kind, self._repair, self._options = kind, repair, dict(options)
        self._on_error = self._options.pop("on_error", None)
        self._drops = skip or self._on_error is not None
        if self._drops or kind == "test":  # The next batch needs to know whether this one counts.
            self._options["lag"] = 0
        if kind == "test" and options.get("dump") is not None:
            self._options["dump"] = os.path.join(options["dump"], "evaluation")
        self._step: ModelStep | None = None
        self.reset(None)

    def reset(self, model: Any) -> None:
        self.model, self._guarded = model, None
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
            self._step, self._guarded = ModelStep(self.model, self._kind, state, self._repair), None
        step = self._step
        try:
            data = next(iterator)
        except StopIteration:
            self._flush()
            raise
        variables = step.name(state)
        for batch in step.batches(data):
            variables = self._run(step, variables, batch)
        if is_last:  # Before any callback saves the weights of this epoch.
            self._flush()
        return step.metrics(variables) if self._logs is None else self._logs, step.state(variables)

    def _run(self, step: ModelStep, variables: Named, batch: Named) -> Named:
        try:
            if self._guarded is None:
                options = (
                    self._options if self._kind == "train" else _fitted(self._options, step, variables, batch)
                )
                self._guarded = guard(step.run, **{**options, "first_step": self._number})
            self._number += 1
            out = self._guarded(variables, batch)
        except BaseException as error:
            if not (self._drops and _is_failure(error)):
                self._stop(error, variables)
                raise
            return self._drop(step, error, variables)
        self._logs = out["logs"]
        return out["variables"]

    def _flush(self) -> None:
        try:
            if self._guarded is not None:
                self._guarded.flush()
        except Exception as error:
            self._stop(error, None)
            raise

    def _stop(self, error: Any, variables: Named | None) -> None:
        """Leaves the model with weights, which Keras takes out of it for the length of an epoch."""
        assert self._step is not None
        if _is_failure(error) and error.inputs:
            variables = error.inputs[0][0]
        has_weights = variables is not None and not any(map(is_gone, variables.values()))
        if variables is not None and has_weights:
            self._step.put_back(variables)
        if _is_failure(error):
            holds = " The model holds its weights from before it." if has_weights else ""
            error.add_note(f"This is {self._batch_of(error)}.{holds}")
            if (origin := error.report.origin) and "sn.stabilize" in origin.hint:
                error.add_note("sn.keras.Guard(repair=True) applies sn.stabilize to the model's loss.")

    def _drop(self, step: ModelStep, error: Any, variables: Named) -> Named:
        """Returns the variables with which to go on."""
        self.skipped.append(error.step)
        self._dropped += 1
        if self._on_error:
            self._stop(error, variables)  # The handler may read the weights, set them or raise.
            self._on_error(error)
            return step.current()
        if (cause := str(error.report.origin or render.some_paths(error.report.outputs))) not in self._told:
            self._told.add(cause)
            _say(f"dropped {self._batch_of(error)}: {cause}")
        return variables

    def _batch_of(self, error: Any) -> str:
        return f"batch {error.step - self._first + 1} of {self._title}"


def _is_failure(error: BaseException) -> bool:
    """A failed chex assertion has a report too."""
    return isinstance(error, AssertionError) and hasattr(error, "report")


def _fitted(options: dict[str, Any], step: ModelStep, variables: Named, batch: Named) -> dict[str, Any]:
    """Leaves out the patterns that match nothing in an evaluation, such as those of the optimizer."""
    policy = Policy.of(options.get("ignore", ()), options.get("allow_inf", False))
    if not policy.ignore and not isinstance(policy.allow_inf, tuple):
        return options
    paths = [f"out/variables/{path}" for path in variables]
    paths += [f"out/logs/{name}" for name in step.metrics(variables)]
    with contextlib.suppress(Untraceable):
        tracer = Step(step.run, Policy())
        paths = [check.path for check in tracer.trace(*tracer.flatten(((variables, batch), {}))[:2]).checks]
    kept = functools.partial(_matching, paths)
    allow_inf = policy.allow_inf if isinstance(policy.allow_inf, bool) else kept(policy.allow_inf)
    return {**options, "ignore": kept(policy.ignore), "allow_inf": allow_inf}


def _matching(paths: list[str], patterns: tuple[str, ...]) -> list[str]:
    found = []
    for pattern in patterns:
        with contextlib.suppress(ValueError):  # It matches no path.
            Policy(ignore=(pattern,)).select(paths)
            found.append(pattern)
    return found


def _say(text: str) -> None:
    print(f"stablenum: {render.printable(text)}", file=sys.stderr, flush=True)
