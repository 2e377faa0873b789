"""Powers of two, which move numbers into a safe range without rounding them."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stablenum._ops.arguments import Axes


def exponent(x: jax.Array) -> jax.Array:
    """Return floor(log2 |x|), clipped so that 2**e and 2**-e are both normal numbers.

    A TPU cannot read the bits of a float64, so there it comes from a logarithm, and may be off by one.
    """
    x, info = lax.stop_gradient(x), jnp.finfo(x.dtype)
    if x.dtype == np.float64:
        size = jnp.where(jnp.isfinite(x), jnp.maximum(abs(x), info.tiny), info.max)
        e = jnp.floor(jnp.log2(size)).astype(np.int64)
    else:
        biased = (lax.bitcast_convert_type(x, np.int32) >> info.nmant) & (2**info.nexp - 1)
        e = biased + (info.minexp - 1)
    return jnp.clip(e, info.minexp, -info.minexp)


def two_to(e: jax.Array) -> jax.Array:
    """Return 2**e as a float of the same width, with `e` clipped as in `exponent`."""
    info = jnp.finfo(f"float{8 * e.dtype.itemsize}")
    e = jnp.clip(e, info.minexp, -info.minexp)
    if info.dtype == np.float32:
        return lax.bitcast_convert_type((e - (info.minexp - 1)) << info.nmant, info.dtype)
    # A TPU cannot write the bits of a float64 either, so each bit of |e| gives one factor.
    size, one = abs(e), jnp.ones_like(e, info.dtype)
    factors = (jnp.where(size & (1 << bit), 2.0 ** (1 << bit), one) for bit in range(info.nexp - 1))
    power = functools.reduce(lax.mul, factors)
    return jnp.where(e < 0, 1 / power, power)


def halves(e: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return two factors of 2**e, for an `e` of up to twice the dtype's range."""
    return two_to(e >> 1), two_to(e - (e >> 1))


def magnitude(x: jax.Array) -> jax.Array:
    """Return |x| as a constant, or for a complex `x` its larger part, which cannot overflow."""
    x = lax.stop_gradient(x)
    return jnp.maximum(abs(x.real), abs(x.imag)) if jnp.iscomplexobj(x) else abs(x)


def top_exponent(x: jax.Array, axes: Axes) -> jax.Array:
    """Return the exponent of the largest magnitude along `axes`, or 0 if all count as zero."""
    top = magnitude(x).max(axes, keepdims=True, initial=0)
    return exponent(jnp.where(is_zero(top), 1, top))


def rescale(x: jax.Array, factor: jax.Array) -> jax.Array:
    """Multiply by a real factor. A complex product would make NaN of an infinite part."""
    return lax.complex(x.real * factor, x.imag * factor) if jnp.iscomplexobj(x) else x * factor


def laid_out_like(x: jax.Array, other: jax.Array) -> jax.Array:
    """Broadcast `x` against `other`, explicit sharding included, which a selection does not do itself."""
    return rescale(x, jnp.ones_like(other.real, dtype=x.real.dtype))


def is_zero(x: jax.Array) -> jax.Array:
    """Count subnormals as zero on every backend, as their reciprocals overflow."""
    return magnitude(x) < jnp.finfo(x.dtype).tiny


def not_positive(x: jax.Array) -> jax.Array:
    """Return where `x` is negative or counts as zero. A NaN is neither."""
    return x < jnp.finfo(x.dtype).tiny
