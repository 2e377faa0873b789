"""Checks of the options of the transformations."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax


def check_number(
    name: str, value: object, is_allowed: Callable[[float], bool], expected: str, *, whole: bool = False
) -> None:
    """Raises unless `value` is an allowed scalar. `optax.inject_hyperparams` passes arrays and tracers."""
    is_valid = False
    if isinstance(value, (jax.Array, np.ndarray, np.generic)):
        kinds = (jnp.integer,) if whole else (jnp.integer, jnp.floating)
        if value.shape == () and any(jnp.issubdtype(value.dtype, kind) for kind in kinds):
            is_valid = isinstance(value, jax.core.Tracer) or is_allowed(value.item())
    elif isinstance(value, int if whole else (int, float)) and not isinstance(value, bool):
        is_valid = is_allowed(value)
    if not is_valid:
        advice = " For a schedule, use optax.inject_hyperparams." if callable(value) else ""
        raise ValueError(f"`{name}` must be {expected}, not {value!r}.{advice}")


def check_patience(patience: object) -> None:
    if patience is not None:
        expected = "None or a whole number that is 0 or more"
        check_number("patience", patience, lambda n: n >= 0, expected, whole=True)


def as_transformation(inner: object, wrapper: str) -> optax.GradientTransformationExtraArgs:
    """Returns the optimizer that was passed to the function named `wrapper`."""
    if isinstance(inner, type) or not (hasattr(inner, "init") and hasattr(inner, "update")):
        name = getattr(inner, "__name__", None)
        advice = (
            f"Call it first: sn.{wrapper}({name}(...))." if name else "Pass one such as optax.adam(1e-3)."
        )
        raise TypeError(
            f"`inner` must be an Optax transformation, not {name or type(inner).__name__}. {advice}"
        )
    if isinstance(inner, optax.MultiSteps):
        inner = inner.gradient_transformation()
    return optax.with_extra_args_support(inner)
