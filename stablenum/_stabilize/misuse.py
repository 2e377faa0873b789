"""Catches `stabilize(grad(f))`, which would silently repair nothing."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax

from stablenum._jaxpr import source
from stablenum._jaxpr.nodes import Body

TRANSFORM = "stabilize"
_ADVICE = "A derivative that is already taken cannot be repaired. Write jax.grad(sn.stabilize(loss))."
_DERIVATIVES = ("grad_f", "grad_f_aux", "value_and_grad_f", "jacfun")


def _is_derivative(fn: Any) -> bool:
    code = getattr(fn, "__code__", None)
    if code is not None:
        return code.co_name in _DERIVATIVES and (source.module_of(code.co_filename) or "").startswith("jax.")
    return hasattr(fn, "__wrapped__") and _is_derivative(fn.__wrapped__)


def check_order(fn: Callable[..., Any], body: Body, arrays: Sequence[Any]) -> None:
    """A loss may hold a gradient of its own, so only a bare derivative is certainly a mistake."""
    if any(type(x).__name__ in ("JVPTracer", "LinearizeTracer") for x in arrays):
        return
    transforms = {name for node in body.walk() for name in source.name_stack(node, "Transform")}
    if TRANSFORM in transforms:
        return
    if _is_derivative(fn):
        raise TypeError(f"`stabilize` was given the result of jax.grad or its kin. {_ADVICE}")
    atoms: list[Any] = body.jaxpr.outvars
    if "transpose" in transforms and any(
        isinstance(a.aval, jax.core.ShapedArray) and a.aval.ndim for a in atoms[:2]
    ):
        warnings.warn(
            f"`stabilize` was given a function that takes a gradient inside. {_ADVICE}", stacklevel=3
        )
