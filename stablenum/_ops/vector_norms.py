"""Vector norms of every order, over any set of axes. All of them keep their dimensions."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp

from stablenum._ops.arguments import Axes
from stablenum._ops.arithmetic import divide, reciprocal
from stablenum._ops.lengths import length
from stablenum._ops.powers import power
from stablenum._ops.scaling import is_zero
from stablenum._ops.slopes import Factors, SafeOp, nan_or_one


def vector_norm(x: jax.Array, order: float, axes: Axes) -> jax.Array:
    """Return the norm of a real or complex `x`. That of an empty vector is 0."""
    if jnp.iscomplexobj(x):
        # The 2-norm is smooth at a zero element, and that element's modulus is not.
        parts = jnp.stack([x.real, x.imag], -1)
        if order == 2:
            return length(parts, (*axes, x.ndim)).norm.squeeze(-1)
        x = length(parts, (x.ndim,)).norm.squeeze(-1)
    if order == 2 or x.size == 0:
        return length(x, axes).norm
    if order in (0, 1):
        return _total(x, axes=axes, order=order)
    if math.isinf(order):
        return _extreme(x, axes=axes, largest=order > 0)
    return _general(x, axes=axes, order=order)


@SafeOp
def _total(x: jax.Array, *, axes: Axes, order: float) -> jax.Array:
    return abs(x if order == 1 else jnp.sign(x)).sum(axes, keepdims=True)


@_total.defslopes
def _total_slopes(out: jax.Array, x: jax.Array, *, axes: Axes, order: float) -> list[Factors]:
    return [(order * jnp.sign(x),)]


@SafeOp
def _extreme(x: jax.Array, *, axes: Axes, largest: bool) -> jax.Array:
    # Not every backend's maximum carries a NaN.
    return (jnp.max if largest else jnp.min)(abs(x), axes, keepdims=True) * nan_or_one(
        abs(x).sum(axes, keepdims=True)
    )


@_extreme.defslopes
def _extreme_slopes(out: jax.Array, x: jax.Array, *, axes: Axes, largest: bool) -> list[Factors]:
    tied = (abs(x) == out).astype(x.dtype)
    return [(jnp.sign(x) * tied * reciprocal(tied.sum(axes, keepdims=True)),)]


@SafeOp
def _general(x: jax.Array, *, axes: Axes, order: float) -> jax.Array:
    # Relative to the element that weighs most, every term lies in [0, 1] and their sum in [1, n].
    lead = _extreme(x, axes=axes, largest=order > 0)
    trivial = is_zero(lead) | jnp.isinf(lead)
    size, unit = jnp.where(trivial, 1, abs(x)), jnp.where(trivial, 1, lead)
    if abs(order) < 1:
        # A ratio that underflows would still count, and the root of the sum can leave the range.
        root = divide(size**order, unit**order).sum(axes, keepdims=True) ** (0.5 / order)
        norm = unit * root * root
    else:
        ratio = divide(size, unit) if order > 0 else divide(unit, size)
        norm = unit * (ratio ** abs(order)).sum(axes, keepdims=True) ** (1 / order)
    return jnp.where(trivial, lead, norm)


@_general.defslopes
def _general_slopes(out: jax.Array, x: jax.Array, *, axes: Axes, order: float) -> list[Factors]:
    # The slope is sign(x) * (|x| / out) ** (order - 1).
    sign, p = jnp.sign(x), jnp.full((1,) * x.ndim, order - 1, x.dtype)
    size = jnp.where(x < 0, -x, x)
    if order < 0:
        return [(sign * power(divide(out, size), -p),)]
    if order < 2:
        return [(sign * power(size, p), power(out, -p))]
    if order % 2 == 0:
        return [(power(divide(x, out), p),)]
    return [(sign * power(divide(size, out), p),)]
