"""Steps in where Keras calls no callback: when it hands out the weights, and when a `fit` ends.

Each hook shadows one method of one object, and removes itself when Keras calls it. Keras calls both in a
`finally` clause of `fit`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from stablenum._keras.guards import is_failure


def _shadow_once(owner: object, name: str, method: Callable[..., None]) -> None:
    """`method` gets the error that has been raised since now, or None, and then the call's arguments."""
    earlier = sys.exception()  # The user may be fitting again inside an `except` clause.

    def once(*args: Any) -> None:
        del vars(owner)[name]
        error = sys.exception()
        if error is not None and error.__context__ is not earlier and is_failure(error.__context__):
            error = error.__context__  # `on_error` has raised an error of its own.
        method(None if error is earlier else error, *args)

    vars(owner)[name] = once


def keep_weights_from_empty_averages(optimizer: Any) -> None:
    """Under `use_ema`, every `fit` ends by replacing the weights with their averages, which begin as 0.

    That is left out if no update has been made, and after a failure, whose error promises the weights.
    """

    def finalize(error: BaseException | None, variables: Any) -> None:
        if not is_failure(error) and int(optimizer.iterations.value):
            optimizer.finalize_variable_values(variables)

    if getattr(getattr(optimizer, "inner_optimizer", optimizer), "use_ema", False):
        _shadow_once(optimizer, "finalize_variable_values", finalize)


def flush_before_weights_are_read(model: Any, flush: Callable[[], None]) -> None:
    """Under `lag`, a callback that saves the model must not get weights that are still unchecked."""
    name = "state_sync" if hasattr(model, "state_sync") else "jax_state_sync"  # The second before Keras 3.16.

    def sync(error: BaseException | None) -> None:
        if error is None:
            flush()
        getattr(model, name)()

    _shadow_once(model, name, sync)
