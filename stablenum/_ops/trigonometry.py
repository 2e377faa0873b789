"""Inverse trigonometric and hyperbolic functions."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from stablenum._ops.arguments import operands
from stablenum._ops.arithmetic import reciprocal, rsqrt
from stablenum._ops.scaling import exponent, is_zero, two_to
from stablenum._ops.slopes import Factors, SafeOp


def _one_minus_square(x: jax.Array) -> jax.Array:
    """Return max(1 - x**2, 0). The product keeps the value's digits near 1, the square the slope's near 0."""
    x = jnp.where(abs(x) >= 1, 1, x)
    return jnp.where(abs(x) < 0.5, 1 - x * x, (1 - x) * (1 + x))


def _inside(x: jax.Array) -> jax.Array:
    return jnp.where(abs(x) >= 1, 0, x)


def safe_arcsin(x: ArrayLike) -> jax.Array:
    """Take the inverse sine of `x` clamped to [-1, 1], with a zero gradient at and beyond the ends.

    Args:
      x: A real array.

    Returns:
      Angles in [-pi/2, pi/2].

    Examples:
      >>> import jax, stablenum as sn
      >>> [round(float(v), 4) for v in jax.value_and_grad(sn.safe_arcsin)(1.0001)]
      [1.5708, 0.0]
    """
    (x,), result = operands(x=x)
    return result.cast(_arcsin(x))


@SafeOp
def _arcsin(x: jax.Array) -> jax.Array:
    angle = jnp.where(abs(x) >= 1, jnp.sign(x) * (math.pi / 2), lax.asin(_inside(x)))
    # On JAX 0.10, `lax.asin` flushes the smallest normal numbers to zero.
    return jnp.where(abs(x) < 4 * jnp.finfo(x.dtype).tiny, x, angle)


@_arcsin.defslopes
def _arcsin_slopes(out: jax.Array, x: jax.Array) -> list[Factors]:
    return [(rsqrt(_one_minus_square(x)),)]


def safe_arccos(x: ArrayLike) -> jax.Array:
    """Take the inverse cosine of `x` clamped to [-1, 1], with a zero gradient at and beyond the ends.

    The dot product of two equal unit vectors is 1, where `jnp.arccos` has an infinite slope, or rounds
    to just above 1, where it is NaN.

    Args:
      x: A real array.

    Returns:
      Angles in [0, pi].

    Examples:
      >>> import jax, stablenum as sn
      >>> [abs(float(v)) for v in jax.value_and_grad(sn.safe_arccos)(1.0001)]
      [0.0, 0.0]
    """
    (x,), result = operands(x=x)
    return result.cast(_arccos(x))


@SafeOp
def _arccos(x: jax.Array) -> jax.Array:
    return jnp.where(abs(x) >= 1, (1 - jnp.sign(x)) * (math.pi / 2), lax.acos(_inside(x)))


@_arccos.defslopes
def _arccos_slopes(out: jax.Array, x: jax.Array) -> list[Factors]:
    return [(-rsqrt(_one_minus_square(x)),)]


def safe_arctanh(x: ArrayLike) -> jax.Array:
    """Take the inverse hyperbolic tangent, which stays finite with a zero gradient for `abs(x) >= 1`.

    Args:
      x: A real array. It is clamped to the values of its dtype that lie nearest to -1 and 1 inside them.

    Returns:
      The inverse hyperbolic tangent of each element.

    Examples:
      >>> import jax.numpy as jnp, stablenum as sn
      >>> round(float(sn.safe_arctanh(jnp.float32(1))), 2)
      8.66
    """
    (x,), result = operands(x=x)
    return result.cast(_arctanh(x, edge=1 - float(jnp.finfo(result.dtype).epsneg)))


@SafeOp
def _arctanh(x: jax.Array, *, edge: float) -> jax.Array:
    size = jnp.where(abs(x) > edge, edge, abs(x))
    # `copysign` reads the sign bit, which a TPU cannot do for a float64.
    return jnp.where(x < 0, -0.5, jnp.full_like(x, 0.5)) * lax.log1p(2 * size / (1 - size))


@_arctanh.defslopes
def _arctanh_slopes(out: jax.Array, x: jax.Array, *, edge: float) -> list[Factors]:
    return [(reciprocal(_one_minus_square(x)),)]


def safe_arctan2(y: ArrayLike, x: ArrayLike) -> jax.Array:
    """Take the angle of the point (x, y), which is 0 with a zero gradient at the origin.

    The gradient of `jnp.arctan2` is NaN at the origin, and wrong wherever `x**2 + y**2` leaves the range.

    Args:
      y: The ordinate.
      x: The abscissa, which broadcasts against `y`.

    Returns:
      Angles in [-pi, pi].

    Examples:
      >>> import jax, stablenum as sn
      >>> [float(jax.grad(sn.safe_arctan2)(0.0, x)) for x in (0.0, 2.0)]
      [0.0, 0.5]
    """
    (y, x), result = operands(y=y, x=x)
    return result.cast(_arctan2(y, x))


@SafeOp
def _arctan2(y: jax.Array, x: jax.Array) -> jax.Array:
    origin = is_zero(x) & is_zero(y)
    return jnp.arctan2(jnp.where(origin, 0, y), jnp.where(origin, 1, x))


@_arctan2.defslopes
def _arctan2_slopes(out: jax.Array, y: jax.Array, x: jax.Array) -> list[Factors]:
    flat = jnp.isinf(x) | jnp.isinf(y) | (is_zero(x) & is_zero(y))
    scale = two_to(-jnp.maximum(exponent(x), exponent(y)))
    y, x = (jnp.where(flat, 0, v * scale) for v in (y, x))
    inverse = reciprocal(x * x + y * y)
    return [(x * inverse, scale), (-y * inverse, scale)]
