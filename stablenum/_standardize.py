"""The arithmetic that `batch_norm` and the Flax layers share."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from stablenum._dtypes import upcast, working_dtype
from stablenum._ops.arithmetic import reciprocal, rsqrt
from stablenum._ops.moments import Moments, average, moments
from stablenum._ops.pooling import Pool, keep
from stablenum._ops.scaling import laid_out_like, rescale
from stablenum._ops.slopes import nan_or_one

# Times the largest reciprocal square root, this is still finite.
_MODERATE = 2.0**60

Results = tuple[jax.Array, jax.Array, jax.Array]  # The output, the mean and the variance.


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

    dtype = working_dtype(x.dtype, *(p.dtype for p in affine if p is not None))
    epsilon = jnp.asarray(epsilon).astype(x.dtype)
    affine = Affine(*(p if p is None else p.astype(dtype) for p in affine))
    y, mean, var = _standardize(x, mask, affine, epsilon, pool, centre)
    return y, Measured(mean, var, pool.size(x, mask))


class _Scores(NamedTuple):
    """`z = deviations * gain`, in the units of `moments`, and the elements not taken to be the mean."""

    moments: Moments
    deviations: jax.Array
    gain: jax.Array
    live: jax.Array | None

    def results(self, affine: Affine) -> Results:
        m = self.moments
        y = _apply(self.deviations * self.gain, affine)
        return y, (m.anchor + m.residual) * m.unit, m.var * m.unit * m.unit


def _score(x: jax.Array, mask: jax.Array | None, epsilon: jax.Array, pool: Pool, centre: bool) -> _Scores:
    m = moments(x, mask, pool, floor=lax.sqrt(lax.stop_gradient(epsilon)), centre=centre)
    live = None if mask is None else mask | ((abs(m.offsets) < _MODERATE) & (m.n > 0))
    return _Scores(m, keep(live, m.offsets - m.residual), rsqrt(m.var + epsilon * m.scale * m.scale), live)


@functools.partial(jax.custom_jvp, nondiff_argnums=(4, 5))
def _standardize(
    x: jax.Array, mask: jax.Array | None, affine: Affine, epsilon: jax.Array, pool: Pool, centre: bool
) -> Results:
    return _score(x, mask, epsilon, pool, centre).results(affine)


@functools.partial(_standardize.defjvp, symbolic_zeros=True)
def _standardize_jvp(
    pool: Pool, centre: bool, primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[Results, Results]:
    """dz = gain * (dx - mean(dx) - z * mean(z * dx)), with the means taken under the mask."""
    x, mask, affine, epsilon = primals
    dx, _, changes, d_epsilon = tangents
    m, deviations, gain, live = scores = _score(x, mask, epsilon, pool, centre)
    mean = functools.partial(average, mask=mask, count=m.n, pool=pool)
    out = scores.results(affine)
    dx = (jnp.zeros_like(x) if isinstance(dx, SymbolicZero) else dx) * m.scale
    d_mean, half_d_var = mean(dx) if centre else jnp.zeros_like(m.var), mean(deviations * dx)
    stretch = half_d_var
    if not isinstance(d_epsilon, SymbolicZero):
        stretch += 0.5 * d_epsilon * m.scale * m.scale
    d_scale, d_bias = (None if isinstance(d, SymbolicZero) else d for d in changes)

    def gained(v: jax.Array) -> jax.Array:
        return _apply(v * gain, affine._replace(bias=None))

    shrinking = stretch * gain * gain
    if all(p is None or all(p.shape[a] == 1 for a in pool.axes) for p in affine):
        # With all else folded into two numbers per feature, the backward pass needs only two sums.
        slope, shift = -gained(shrinking), -gained(d_mean)
        if d_scale is not None:
            slope += d_scale * gain.astype(d_scale.dtype)
        if d_bias is not None and live is None:
            shift, d_bias = shift + d_bias, None
        dy = keep(live, gained(dx) + shift) + deviations.astype(slope.dtype) * slope
    else:
        dy = gained(keep(live, dx - d_mean) - deviations * shrinking)
        if d_scale is not None:
            dy += d_scale * (deviations * gain).astype(d_scale.dtype)
    return out, (dy if d_bias is None else dy + d_bias, d_mean * m.unit, 2 * half_d_var * m.unit * m.unit)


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
