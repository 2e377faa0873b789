"""Exponentials, logarithms and powers."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from stablenum._ops.arguments import operands
from stablenum._ops.arithmetic import reciprocal_factors
from stablenum._ops.scaling import is_zero, laid_out_like, not_positive
from stablenum._ops.slopes import Factors, SafeOp, nan_or_one


def safe_exp(x: ArrayLike) -> jax.Array:
    """Take the exponential, with the dtype's largest value and a zero gradient where it would overflow.

    `jnp.exp` overflows from 88.7 in float32 and from 11.1 in float16. An infinite `x` still shows.

    Args:
      x: A real array.

    Returns:
      The exponential of each element.

    Examples:
      >>> import jax.numpy as jnp, stablenum as sn
      >>> sn.safe_exp(jnp.array([0.0, 12.0], jnp.float16)).tolist()
      [1.0, 65504.0]
    """
    (x,), result = operands(x=x)
    return result.cast(_exp(x, largest=float(jnp.finfo(result.dtype).max)))


def _overflows(x: jax.Array, largest: float) -> jax.Array:
    edge = x.dtype.type(math.log(largest))
    if float(edge) > math.log(largest):
        edge = np.nextafter(edge, x.dtype.type(0))
    return (x > edge) & (x < jnp.inf)


@SafeOp
def _exp(x: jax.Array, *, largest: float) -> jax.Array:
    saturated = _overflows(x, largest)
    out = lax.exp(jnp.where(saturated, 0, x))
    # An inexact exponential may overflow just below the edge.
    return jnp.where(saturated | ((out > largest) & (x < jnp.inf)), largest, out)


@_exp.defslopes
def _exp_slopes(out: jax.Array, x: jax.Array, *, largest: float) -> list[Factors]:
    return [(jnp.where(_overflows(x, largest), 0, out),)]


def safe_log(x: ArrayLike) -> jax.Array:
    """Take the natural logarithm, with a finite floor and a zero gradient for `x <= 0`.

    Args:
      x: A real array.

    Returns:
      The logarithm. The floor is that of the dtype's smallest subnormal number, so no positive `x`
      gives less.

    Examples:
      >>> import jax.numpy as jnp, stablenum as sn
      >>> [round(v, 1) for v in sn.safe_log(jnp.array([0.0, 1.0], "float32")).tolist()]
      [-103.3, 0.0]
    """
    (x,), result = operands(x=x)
    return result.cast(log(x, floor=_log_floor(result.dtype)))


def _log_floor(dtype: np.dtype) -> float:
    info = jnp.finfo(dtype)
    return (info.minexp - info.nmant) * math.log(2)


@SafeOp
def log(x: jax.Array, *, floor: float) -> jax.Array:
    singular = not_positive(x)
    return jnp.where(singular, floor, lax.log(jnp.where(singular, 1, x)))


@log.defslopes
def _log_slopes(out: jax.Array, x: jax.Array, *, floor: float) -> list[Factors]:
    return [_log_slope(x)]


def _log_slope(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    return reciprocal_factors(jnp.where(not_positive(x), 0, x))


def safe_xlogy(x: ArrayLike, y: ArrayLike) -> jax.Array:
    """Compute `x * safe_log(y)`, the term of an entropy or a cross-entropy.

    `jax.scipy.special.xlogy` is 0 at (0, 0), but infinite at (1, 0).

    Args:
      x: The factor.
      y: The argument of the logarithm, which broadcasts against `x`.

    Returns:
      The product.

    Examples:
      >>> import jax, jax.numpy as jnp, stablenum as sn
      >>> jax.grad(lambda q: sn.safe_xlogy(jnp.array([0.0, 1.0]), q).sum())(jnp.array([0.0, 0.5])).tolist()
      [0.0, 2.0]
    """
    (x, y), result = operands(x=x, y=y)
    return result.cast(_xlogy(x, y, floor=_log_floor(result.dtype)))


@SafeOp
def _xlogy(x: jax.Array, y: jax.Array, *, floor: float) -> jax.Array:
    return x * log(y, floor=floor)


@_xlogy.defslopes
def _xlogy_slopes(out: jax.Array, x: jax.Array, y: jax.Array, *, floor: float) -> list[Factors]:
    scale, inverse = _log_slope(y)
    return [(log(y, floor=floor),), (x * scale, inverse)]


def safe_power(x: ArrayLike, p: ArrayLike) -> jax.Array:
    """Raise `x` to the power `p`, with finite values and derivatives at a zero or negative base.

    Args:
      x: The base. It counts as 0 where it is negative and `p` is not a whole number.
      p: The exponent, which broadcasts against `x`.

    Returns:
      `x ** p`, as a float. `0 ** p` is 1 for `p == 0`, and otherwise 0.

    Examples:
      >>> import jax, stablenum as sn
      >>> [float(jax.grad(sn.safe_power)(0.0, p)) for p in (0.5, 1.0, 2.0)]
      [0.0, 1.0, 0.0]
    """
    (x, p), result = operands(x=x, p=p)
    return result.cast(power(laid_out_like(x, p), laid_out_like(p, x)))


def _counts_as_zero(x: jax.Array, p: jax.Array) -> jax.Array:
    return is_zero(x) | ((x < 0) & (p != jnp.floor(p)))


@SafeOp
def power(x: jax.Array, p: jax.Array) -> jax.Array:
    zero = _counts_as_zero(x, p) & ((p < 1) | (p != jnp.floor(p)))
    value = jnp.where(zero & ~is_zero(p), 0, jnp.where(zero, 1, x) ** p)
    # IEEE 754 makes 1 of nan ** 0 and of 1 ** nan.
    return value * nan_or_one(x) * nan_or_one(p)


@power.defslopes
def _power_slopes(out: jax.Array, x: jax.Array, p: jax.Array) -> list[Factors]:
    # Only a positive, finite base has derivatives along p, mixed ones included.
    smooth = ~not_positive(x) & (x < jnp.inf)
    by_p = out, log(jnp.where(smooth, x, 1), floor=0.0)
    p = jnp.where(smooth, p, lax.stop_gradient(p))

    # p * x**(p - 1) where p - 1 is exact, and p * x**p / x elsewhere.
    lowered = (p >= 0.5) & (p < 2.0 ** jnp.finfo(p.dtype).nmant)
    base = power(x, jnp.where(lowered, p - 1, p))
    scale, inverse = reciprocal_factors(jnp.where(lowered, 1, jnp.where(_counts_as_zero(x, p), 0, x)))
    # p joins the factor that it cannot push out of range. Where the power vanishes, so does the slope.
    small = abs(p) < 1
    p = jnp.where(jnp.isinf(p) | ((base == 0) & ~lowered), 0, p)
    by_x = base * scale * jnp.where(small, p, 1), inverse * jnp.where(small, 1, p)
    return [by_x, by_p]
