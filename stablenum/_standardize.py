"""The arithmetic that `batch_norm` and the Flax layers share."""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from stablenum._dtypes import upcast, working_dtype
from stablenum._ops.arithmetic import reciprocal, rsqrt
from stablenum._ops.moments import moments
from stablenum._ops.pooling import Pool, keep
from stablenum._ops.scaling import laid_out_like, rescale
from stablenum._ops.slopes import nan_or_one

# Times the largest reciprocal square root, this is still finite.
_MODERATE = 2.0**60


class Affine(NamedTuple):
    """What follows the division by the spread. Arrays have the input's rank."""

    scale: jax.Array | None
    bias: jax.Array | None


class Measured(NamedTuple):
    """The statistics of one batch, with the input's rank."""

    mean: jax.Array
    var: jax.Array
    n: jax.Array


@functools.partial(jax.jit, static_argnames=("pool", "centre"))
def standardize(
    x: jax.Array, mask: jax.Array | None, affine: Affine, epsilon: ArrayLike, pool: Pool, centre: bool = True
) -> tuple[jax.Array, Measured]:
    """Normalize `x` by its own statistics over `pool`.

    As in Flax, `mask` keeps elements out of the statistics, and they are normalized with the rest. One
    that would not come out finite is taken to be the mean.
    """
    if jnp.iscomplexobj(x):
        real, imag = (standardize(v, mask, Affine(None, None), 0, pool, centre)[1] for v in (x.real, x.imag))
        measured = Measured(lax.complex(real.mean, imag.mean), real.var + imag.var, real.n)
        return standardize_with(x, mask, affine, epsilon, measured.mean, measured.var), measured

    epsilon = jnp.asarray(epsilon).astype(x.dtype)
    m = moments(x, mask, pool, floor=lax.sqrt(lax.stop_gradient(epsilon)), centre=centre)
    offsets = m.offsets
    if mask is not None:
        offsets = keep(mask | ((abs(offsets) < _MODERATE) & (m.n > 0)), offsets)
    gain = rsqrt(m.var + epsilon * m.scale * m.scale)
    y = _apply((offsets - m.residual) * gain, affine)
    return y, Measured((m.anchor + m.residual) * m.unit, m.var * m.unit * m.unit, m.n)


@jax.jit
def standardize_with(
    x: jax.Array, mask: jax.Array | None, affine: Affine, epsilon: ArrayLike, mean: jax.Array, var: jax.Array
) -> jax.Array:
    """Normalize `x` by given statistics. An excluded element that is not finite is taken to be the mean."""
    real = x.real.dtype
    gain = rsqrt(var.real.astype(real) + jnp.asarray(epsilon).astype(real))
    offsets = x - mean.astype(x.dtype)
    if mask is not None:
        offsets = keep(mask | (abs(offsets) < _MODERATE), offsets)
    return _apply(rescale(offsets, gain * nan_or_one(offsets.real)), affine)


def _apply(x: jax.Array, affine: Affine) -> jax.Array:
    dtype = working_dtype(x.dtype, *(p.dtype for p in affine if p is not None))
    x = x.astype(dtype)
    x = x if affine.scale is None else x * affine.scale.astype(dtype)
    return x if affine.bias is None else x + affine.bias.astype(dtype)


@functools.partial(jax.jit, static_argnames="unbiased")
def update_running(
    mean: jax.Array, var: jax.Array, batch: Measured, momentum: ArrayLike, rate: ArrayLike, unbiased: bool
) -> tuple[jax.Array, jax.Array]:
    """Move the stored statistics towards the batch's, wherever those exist and are finite.

    `rate` is `1 - momentum`, which the caller can often take before either is rounded to float32.
    """

    def blend(old: jax.Array, new: jax.Array) -> jax.Array:
        dtype = working_dtype(old.dtype, new.dtype)
        stays, moves = (jnp.asarray(share).astype(dtype) for share in (momentum, rate))
        mixed = stays * old.astype(dtype) + moves * new.reshape(old.shape).astype(dtype)
        # The mean of complex data starts out real, as in Flax.
        return mixed if jnp.iscomplexobj(mixed) else mixed.astype(old.dtype)

    batch_var = batch.var * (batch.n * reciprocal(batch.n - 1)) if unbiased else batch.var
    count = jnp.broadcast_to(batch.n, batch.var.shape).reshape(var.shape)
    new_mean, new_var = blend(mean, batch.mean), blend(var, batch_var)
    mean, var = laid_out_like(mean.astype(new_mean.dtype), new_mean), laid_out_like(var, new_var)
    finite_mean, finite_var = (jnp.isfinite(upcast(v, working_dtype(v.dtype))) for v in (new_mean, new_var))
    learns = (count > 0) & finite_mean & finite_var
    return jnp.where(learns, new_mean, mean), jnp.where(learns & (count > int(unbiased)), new_var, var)
