"""Derivative rules for functions of flat lists, where only some entries have tangents."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from stablenum._tree import is_inexact


def replaced(items: Sequence[Any], changes: Mapping[int, Any]) -> list[Any]:
    return [changes.get(i, x) for i, x in enumerate(items)]


def float_jvp(
    fn: Callable[..., list[Any]], args: Sequence[Any], moving: Mapping[int, Any], with_results: bool = False
) -> Any:
    """Returns the tangents of the float results of `fn`, given those of the arguments `moving`."""

    def floats(given: dict[int, Any]) -> tuple[list[Any], list[Any]]:
        outs = fn(*replaced(args, given))
        return [x for x in outs if is_inexact(jax.typeof(x))], outs

    _, tangents, outs = jax.jvp(floats, ({i: args[i] for i in moving},), (dict(moving),), has_aux=True)
    return (outs, tangents) if with_results else tangents


def differentiable(
    fn: Callable[..., list[Any]], rule: Callable[[Sequence[Any], dict[int, Any]], tuple[list[Any], list[Any]]]
) -> Callable[..., list[Any]]:
    """Gives `fn` a `rule` from its arguments and nonzero tangents to its results and their float tangents."""
    apply = jax.custom_jvp(fn)

    def jvp(xs: Sequence[Any], ts: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        moving = {i: t for i, t in enumerate(ts) if not isinstance(t, SymbolicZero) and is_inexact(t)}
        outs, tangents = rule(xs, moving) if moving else (apply(*xs), [])
        rest, avals = iter(tangents), [jax.typeof(x) for x in outs]
        return outs, [
            next(rest) if moving and is_inexact(a) else SymbolicZero(a.to_tangent_aval()) for a in avals
        ]

    apply.defjvp(jvp, symbolic_zeros=True)
    return apply
