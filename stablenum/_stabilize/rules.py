"""Derivative rules for functions of flat lists, where only some entries have tangents."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from stablenum._tree import is_inexact

Arrays = list[jax.Array]
Flat = Callable[..., Arrays]
Rule = Callable[[Sequence[jax.Array], dict[int, jax.Array]], tuple[Arrays, Arrays]]


def replaced(items: Sequence[Any], changes: Mapping[int, Any]) -> list[Any]:
    return [changes.get(i, x) for i, x in enumerate(items)]


def placed(items: Sequence[Any], positions: Iterable[int], values: Iterable[Any]) -> list[Any]:
    return replaced(items, dict(zip(positions, values, strict=True)))


def floats(arrays: Iterable[jax.Array]) -> Arrays:
    return [x for x in arrays if is_inexact(jax.typeof(x))]


def with_floats(arrays: Iterable[jax.Array], new: Iterable[jax.Array]) -> Arrays:
    """Returns `arrays` with `new` in place of its `floats`."""
    rest = iter(new)
    return [next(rest) if is_inexact(jax.typeof(x)) else x for x in arrays]


def float_jvp(
    fn: Flat, args: Sequence[jax.Array], moving: Mapping[int, jax.Array], linearize: bool = False
) -> tuple[Arrays, Arrays]:
    """Returns the results of `fn` and the tangents of its `floats`, given those of the arguments `moving`."""

    def of_moving(given: dict[int, jax.Array]) -> tuple[Arrays, Arrays]:
        outs = fn(*replaced(args, given))
        return floats(outs), outs

    primals = {i: args[i] for i in moving}
    if linearize:
        _, push_forward, outs = jax.linearize(of_moving, primals, has_aux=True)
        return outs, push_forward(dict(moving))
    _, tangents, outs = jax.jvp(of_moving, (primals,), (dict(moving),), has_aux=True)
    return outs, tangents


def differentiable(fn: Flat, rule: Rule) -> Flat:
    """Gives `fn` a `rule` from its arguments and nonzero tangents to its results and their float tangents."""
    apply = jax.custom_jvp(fn)

    def jvp(xs: Sequence[jax.Array], ts: Sequence[Any]) -> tuple[Arrays, list[Any]]:
        moving = {i: t for i, t in enumerate(ts) if not isinstance(t, SymbolicZero) and is_inexact(t)}
        outs, tangents = rule(xs, moving) if moving else (apply(*xs), [])
        rest, avals = iter(tangents), [jax.typeof(x) for x in outs]
        return outs, [
            next(rest) if moving and is_inexact(a) else SymbolicZero(a.to_tangent_aval()) for a in avals
        ]

    apply.defjvp(jvp, symbolic_zeros=True)
    return apply
