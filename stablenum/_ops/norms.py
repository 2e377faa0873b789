"""`safe_norm`, and the vector norms of every order behind it."""

from __future__ import annotations

import functools
import math
import numbers

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from stablenum._ops.arguments import Axes, Axis, canonical_axes, check_range, drop_axes, operands
from stablenum._ops.arithmetic import divide, reciprocal
from stablenum._ops.lengths import length
from stablenum._ops.powers import power
from stablenum._ops.scaling import is_zero
from stablenum._ops.slopes import Factors, SafeOp, nan_or_one
from stablenum._ops.spectral import spectral_norm

_MATRIX_ORDERS = (None, "fro", "f", "nuc", 1, -1, 2, -2, math.inf, -math.inf)


def safe_norm(
    x: ArrayLike,
    *,
    ord: float | str | None = None,
    axis: Axis = None,
    keepdims: bool = False,
    min_norm: ArrayLike = 0.0,
) -> jax.Array:
    """Take a vector or matrix norm, with a zero gradient at zero.

    `jnp.linalg.norm` has a NaN gradient at zero, and squares its elements, which overflows from 2e19 in
    float32 and from 256 in float16. Unlike in `optax.safe_norm`, every option is a keyword.

    Args:
      x: A real or complex array.
      ord: The order, as in `jnp.linalg.norm`. `None` is the 2-norm of all the elements along `axis`.
      axis: One axis for a vector norm, two for a matrix norm, or `None` for all. With `ord=None`, any
        number of axes.
      keepdims: Whether the reduced axes stay, with length 1.
      min_norm: The result, with a zero gradient, wherever the norm is at most this scalar.

    Returns:
      The norm, which is real.

    Examples:
      >>> import jax, jax.numpy as jnp, stablenum as sn
      >>> jax.grad(sn.safe_norm)(jnp.zeros(2)).tolist()
      [0.0, 0.0]
      >>> float(sn.safe_norm(jnp.array([300, 400], jnp.float16)))
      500.0
    """
    (x,), result = operands(x=x, allow_complex=True)
    axes = canonical_axes(axis, x.ndim)
    check_range("min_norm", min_norm, 0)
    if ord is None:
        ord = "fro"
    elif len(axes) == 1:
        ord = vector_order(ord)
    elif len(axes) != 2:
        raise ValueError(
            f"`axis` must select one or two axes when `ord` is {ord!r}, got {axis!r} for shape {x.shape}."
        )
    elif ord not in _MATRIX_ORDERS:
        raise ValueError(f"`ord` of a matrix norm must be one of {_MATRIX_ORDERS}, got {ord!r}.")
    return result.strong.cast(drop_axes(_norm(x, min_norm, ord, axes), axes, keepdims))


def vector_order(order: float | str | None) -> float:
    """Check the `ord` of a vector norm."""
    if order is None:
        return 2.0
    if not isinstance(order, numbers.Real) or math.isnan(order):
        raise ValueError(f"`ord` of a vector norm must be a static number or None, got {order!r}.")
    return float(order)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _norm(x: jax.Array, min_norm: ArrayLike, order: float | str, axes: Axes) -> jax.Array:
    if order in ("fro", "f") or x.size == 0:
        norm = vector_norm(x, 2, axes)
    elif len(axes) == 1:
        norm = vector_norm(x, float(order), axes)
    elif order in ("nuc", 2, -2):
        norm = jnp.moveaxis(spectral_norm(jnp.moveaxis(x, axes, (-2, -1)), order), (-2, -1), axes)
    else:
        summed, compared = axes if order in (1, -1) else axes[::-1]
        norm = vector_norm(vector_norm(x, 1, (summed,)), float(order) * math.inf, (compared,))
    floor = jnp.asarray(min_norm).astype(norm.dtype)
    return jnp.where(norm <= floor, floor, norm)


def vector_norm(x: jax.Array, order: float, axes: Axes) -> jax.Array:
    """Return the norm of a real or complex `x`, with its dimensions kept. That of an empty vector is 0."""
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
