"""A Keras callback that finds, skips or repairs the NaNs of `model.fit`. It needs Keras 3 on JAX."""

from __future__ import annotations

from typing import Any

from stablenum._guard.guard import guard
from stablenum._keras import hooks
from stablenum._keras.loop import BatchLoop
from stablenum._keras.step import Callback, check_backend
from stablenum._optax.options import check_patience

__all__ = ["Guard"]


class Guard(Callback):
    """Runs each batch of `fit`, `evaluate` and `predict` under `sn.guard`.

    A NaN or an infinity in the weights, the optimizer's state, the metrics or a prediction raises a
    `NonFiniteError`, whose report names the layer and the line. The model then holds its weights from before
    that batch. A healthy `fit` gives the results that it would have given anyway.

    Args:
      skip: whether to drop a bad batch and go on. Each new cause is printed once. `predict` still raises.
      repair: whether to differentiate the loss through `sn.stabilize`.
      patience: how many training batches in a row `skip` may drop. The next bad one raises. None never does.
      **options: those of `sn.guard`. Patterns match `logs/<name>`, `variables/<variable.path>` and `outputs`.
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

    def __init__(
        self, skip: bool = False, repair: bool = False, *, patience: int | None = 100, **options: Any
    ) -> None:
        check_backend()
        super().__init__()
        for name, value in (("skip", skip), ("repair", repair)):
            if not isinstance(value, bool):
                raise TypeError(f"`{name}` must be True or False, not {value!r}.")
        check_patience(patience)
        guard(**options)  # It raises for a wrong option now, and not in the first batch.
        if not options.get("keep_inputs", True):
            raise ValueError(
                "keep_inputs=False would leave the model with no weights after a failure. Omit it."
            )
        self._train = BatchLoop("train", options, skip, repair, patience)
        self._test, self._predict = BatchLoop("test", options, skip), BatchLoop("predict", options)
        self._params_of_fit: dict[str, Any] | None = None

    @property
    def skipped(self) -> tuple[int, ...]:
        return tuple(self._train.skipped)

    # `self.model` would copy the state back into the model, which is slow. And with no `on_*_batch_end`,
    # Keras can still run the other callbacks asynchronously.

    def on_train_begin(self, logs: Any = None) -> None:
        self._train.reset(self._model)
        self._test.reset(self._model)
        self._params_of_fit = self.params

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._train.begin(f"epoch {epoch + 1}")
        hooks.keep_weights_from_empty_averages(self._model.optimizer)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._train.take_next_call(batch, self.params)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._train.end()

    def on_test_begin(self, logs: Any = None) -> None:
        # The validations of one `fit` count their steps together. Any other call has `params` of its own.
        if self.params is self._params_of_fit and self._test.model is self._model:
            self._train.end()
        else:
            self._test.reset(self._model)
        self._test.begin("the evaluation")

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._test.take_next_call(batch, self.params)

    def on_test_end(self, logs: Any = None) -> None:
        self._test.end()

    def on_predict_begin(self, logs: Any = None) -> None:
        self._predict.reset(self._model)
        self._predict.begin("the prediction")

    def on_predict_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._predict.take_next_call(batch, self.params)

    def on_predict_end(self, logs: Any = None) -> None:
        self._predict.end()
