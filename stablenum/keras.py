"""A Keras callback that finds, skips or repairs the NaNs of `model.fit`. It needs Keras 3 on JAX."""

from __future__ import annotations

from typing import Any

from stablenum._guard.guard import guard
from stablenum._keras.loop import Loop
from stablenum._keras.step import Callback, check_backend

__all__ = ["Guard"]


class Guard(Callback):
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
        self._train, self._test = Loop("train", skip, repair, options), Loop("test", skip, False, options)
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
