"""Division and square roots."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from stablenum._dtypes import as_array, check_real
from stablenum._ops.arguments import align, operands
from stablenum._ops.scaling import is_zero, laid_out_like, magnitude, not_positive, rescale
from stablenum._ops.slopes import Factors, SafeOp

_LARGE = 2.0**64  # Beyond this a square overflows float32.
_SHIFT = 2.0**32


def filled(singular: jax.Array, fill: ArrayLike, out: jax.Array) -> jax.Array:
    """Check a `fill` argument, and put it into `out` where `singular` holds."""
    fill = as_array("fill", fill)
    if not jnp.iscomplexobj(out):
        check_real("fill", fill)
    return jnp.where(singular, laid_out_like(align("fill", fill.astype(out.dtype), out.shape), out), out)


def safe_divide(x: ArrayLike, y: ArrayLike, *, fill: ArrayLike = 0.0) -> jax.Array:
    """Divide `x` by `y`, with `fill` and a zero gradient where `y` is zero.

    Args:
      x: The numerator, real or complex.
      y: The denominator, which broadcasts against `x`.
      fill: The result where `y` is zero, unless `x` is NaN. It does not affect the result's dtype.

    Returns:
      The quotient, with no epsilon in it.

    Examples:
      >>> import jax.numpy as jnp, stablenum as sn
      >>> sn.safe_divide(jnp.array([1.0, 0.0, 3.0]), jnp.array([0.0, 0.0, 2.0])).tolist()
      [0.0, 0.0, 1.5]
    """
    (x, y), result = operands(x=x, y=y, allow_complex=True)
    quotient = divide(x, y)
    if not (isinstance(fill, int | float) and fill == 0):  # The default needs no pass of its own.
        quotient = filled(is_zero(y) & ~jnp.isnan(x), fill, quotient)
    return result.cast(quotient)


@SafeOp
def divide(x: jax.Array, y: jax.Array) -> jax.Array:
    # The division comes last, as XLA would store its result for any selection after it to read.
    singular = is_zero(y) & ~jnp.isnan(x)
    x, y = jnp.where(singular, 0, x), jnp.where(singular, 1, y)
    if jnp.iscomplexobj(x):
        # Complex division adds products of the parts, which leave the range at both of its ends.
        x_scale, y_scale = (jnp.where(magnitude(v) < 1 / _LARGE, _SHIFT, _shrink(v)) for v in (x, y))
        return rescale(rescale(x, x_scale) / rescale(y, y_scale), y_scale / x_scale)
    # A divisor that depends on `x` is no constant, whose reciprocal XLA would fold into the scale.
    return (x * _shrink(y)) / jnp.where(jnp.isnan(x), x, y * _shrink(y))


@divide.defslopes
def _divide_slopes(out: jax.Array, x: jax.Array, y: jax.Array) -> list[Factors]:
    scale, inverse = reciprocal_factors(y)
    return [(reciprocal(y),), (-out * scale, inverse)]


def _shrink(y: jax.Array) -> jax.Array:
    """XLA may multiply by the reciprocal instead of dividing, and that of a huge `y` is flushed to zero."""
    size = magnitude(y)
    return jnp.where(size > _LARGE, 1 / _SHIFT, jnp.ones_like(size))


@SafeOp
def reciprocal(y: jax.Array) -> jax.Array:
    """Return 1 / y, and 0 where `y` is zero."""
    if jnp.iscomplexobj(y):
        return divide(jnp.ones_like(y), y)
    return 1 / jnp.where(is_zero(y), jnp.inf, y)


@reciprocal.defslopes
def _reciprocal_slopes(out: jax.Array, y: jax.Array) -> list[Factors]:
    return [(-out, out)]


def reciprocal_factors(y: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return a constant of at most 1 and a normal number, whose product is `reciprocal(y)`."""
    scale = _shrink(y)
    return scale.astype(y.dtype), reciprocal(rescale(y, scale))


def safe_sqrt(x: ArrayLike) -> jax.Array:
    """Take the square root, which is 0 with a zero gradient for `x <= 0`.

    `jnp.sqrt` has an infinite slope at 0, and is NaN for a difference that rounds to just below 0.

    Args:
      x: A real or complex array. A complex root is that of `jnp.sqrt`, with a zero gradient at 0.

    Returns:
      The square root of each element.

    Examples:
      >>> import jax, jax.numpy as jnp, stablenum as sn
      >>> jax.vmap(jax.grad(sn.safe_sqrt))(jnp.array([0.0, 4.0])).tolist()
      [0.0, 0.25]
    """
    (x,), result = operands(x=x, allow_complex=True)
    return result.cast(sqrt(x))


@SafeOp
def sqrt(x: jax.Array) -> jax.Array:
    if jnp.iscomplexobj(x):
        # The formula adds the modulus to a part, which leaves the range at both of its ends.
        size, singular = magnitude(x), is_zero(x)
        scale = jnp.where(size < 1 / _LARGE, _SHIFT, jnp.where(size > _LARGE, 0.25, jnp.ones_like(size)))
        root = lax.sqrt(jnp.where(singular, 1, rescale(x, scale * scale)))
        return jnp.where(singular, 0, rescale(root, 1 / scale))
    singular = not_positive(x)
    return jnp.where(singular, 0, lax.sqrt(jnp.where(singular, 1, x)))


@sqrt.defslopes
def _sqrt_slopes(out: jax.Array, x: jax.Array) -> list[Factors]:
    return [(0.5 * reciprocal(out),)]


def safe_rsqrt(x: ArrayLike, *, fill: ArrayLike = 0.0) -> jax.Array:
    """Take `1 / sqrt(x)`, with `fill` and a zero gradient for `x <= 0`.

    Args:
      x: A real array.
      fill: The result for `x <= 0`. It does not affect the result's dtype.

    Returns:
      The reciprocal square root of each element.

    Examples:
      >>> import jax.numpy as jnp, stablenum as sn
      >>> sn.safe_rsqrt(jnp.array([0.0, 4.0]), fill=1.0).tolist()
      [1.0, 0.5]
    """
    (x,), result = operands(x=x)
    return result.cast(filled(not_positive(x), fill, rsqrt(x)))


@SafeOp
def rsqrt(x: jax.Array) -> jax.Array:
    singular = not_positive(x)
    return jnp.where(singular, 0, lax.rsqrt(jnp.where(singular, 1, x)))


@rsqrt.defslopes
def _rsqrt_slopes(out: jax.Array, x: jax.Array) -> list[Factors]:
    return [(-0.5 * out, reciprocal(jnp.where(not_positive(x), 0, x)))]
