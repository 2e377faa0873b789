"""A `custom_jvp` whose partial derivatives are products of finite factors.

A slope can overflow where the value does not, and a zero cotangent times that infinity is NaN. So a rule
gives each slope as a few factors that are finite wherever the value is, and the tangent meets them one
at a time. Factors are made of safe functions, which keeps every higher derivative safe.

JAX 0.10 drops the rules from a `scan` that it differentiates twice. So the values, too, are written to
have finite derivatives at the singular points.
"""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

Factors = Sequence[jax.Array]
Rule = Callable[..., Sequence[Factors]]


def nan_or_one(x: jax.Array) -> jax.Array:
    """Return a constant factor that carries the NaNs of `x` into a derivative."""
    x = lax.stop_gradient(x)
    return jnp.where(jnp.isnan(x), x, 1)


def times(tangent: jax.Array, factors: Factors) -> jax.Array:
    """Multiply by one factor at a time."""
    first, *rest = factors
    # The negations stop XLA from multiplying two constant factors together first.
    return functools.reduce(lambda product, factor: -product * -factor, rest, tangent * first)


class SafeOp:
    """Decorates a function of arrays that share one dtype and rank.

    Its keyword-only arguments are static. With one named `axes` it is a reduction that keeps its
    dimensions; otherwise it is elementwise.
    """

    def __init__(self, value: Callable[..., jax.Array]) -> None:
        def apply(*operands: jax.Array, **options: Any) -> jax.Array:
            fn = jax.custom_jvp(functools.partial(value, **options))
            fn.defjvp(functools.partial(self._jvp, options), symbolic_zeros=True)
            return fn(*operands)

        apply.__name__ = value.__name__
        self._apply = jax.jit(apply, static_argnames=inspect.getfullargspec(value).kwonlyargs)

    def __call__(self, *operands: jax.Array | None, **options: Any) -> jax.Array:
        return self._apply(*operands, **options)

    def defslopes(self, rule: Rule) -> Rule:
        """Register `rule(out, *operands, **options)`, which returns the factors of each operand's slope.

        Trailing operands that it leaves out, such as masks and counts, are constants.
        """
        self._rule = rule
        return rule

    def _jvp(
        self, options: dict[str, Any], primals: Sequence[jax.Array], tangents: Sequence[Any]
    ) -> tuple[jax.Array, jax.Array]:
        out = self(*primals, **options)
        slopes = self._rule(out, *primals, **options)
        terms = [
            times(tangent, (first * nan_or_one(out), *rest))
            for tangent, (first, *rest) in zip(tangents, slopes, strict=False)
            if not isinstance(tangent, SymbolicZero)
        ]
        total = functools.reduce(operator.add, terms)
        return out, total.sum(options["axes"], keepdims=True) if "axes" in options else total
