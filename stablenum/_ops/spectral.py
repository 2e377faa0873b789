"""Matrix norms that are made of singular values."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
from jax import lax

from stablenum._ops.arithmetic import reciprocal
from stablenum._ops.scaling import magnitude, rescale, top_exponent, two_to
from stablenum._ops.slopes import nan_or_one

Svd = tuple[jax.Array, jax.Array, jax.Array]

_MATRIX = (-2, -1)
_matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def spectral_norm(x: jax.Array, order: float | str) -> jax.Array:
    """Return the norm of order 2, -2 or "nuc" over the last two axes, which are kept."""
    scaled, e = _prepare(x)
    values = jnp.linalg.svd(scaled, compute_uv=False)[..., None]
    reduce = jnp.sum if order == "nuc" else jnp.max if order == 2 else jnp.min
    fault = jnp.where(jnp.isfinite(x), 0, magnitude(x)).sum(_MATRIX, keepdims=True)
    return reduce(values, -2, keepdims=True) * two_to(e) + fault


@spectral_norm.defjvp
def _spectral_norm_jvp(
    order: float | str, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (x,), (tangent,) = primals, tangents
    out = spectral_norm(x, order)
    u, values, v = _svd(_prepare(x)[0])
    noise = _noise(values, x)
    if order == "nuc":
        weights = jnp.ones_like(values)
    else:
        chosen = values[..., :1] if order == 2 else values[..., -1:]
        tied = (abs(values - chosen) <= noise).astype(values.dtype)
        weights = tied / tied.sum(-1, keepdims=True)
    weights = jnp.where(values > noise, weights, 0) * nan_or_one(out)
    slope = _matmul(rescale(u, weights), _adjoint(v))
    return out, (slope.conj() * tangent).real.sum(_MATRIX, keepdims=True)


def _prepare(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return a finite matrix of order one, on which the decomposition converges, and its exponent."""
    x = jnp.where(jnp.isfinite(x), x, 0)
    e = top_exponent(x, _MATRIX)
    return rescale(x, two_to(-e)), e


def _noise(values: jax.Array, x: jax.Array) -> jax.Array:
    """Return the distance within which the decomposition cannot tell singular values apart, or from 0."""
    return lax.stop_gradient(values[..., :1]) * (max(x.shape[-2:]) * float(jnp.finfo(x.dtype).eps))


def _adjoint(x: jax.Array) -> jax.Array:
    return x.mT.conj()


@jax.custom_jvp
def _svd(x: jax.Array) -> Svd:
    """Return u, the singular values as a row, and v. JAX's own derivative is NaN at ties and zeros."""
    u, values, vh = jnp.linalg.svd(x, full_matrices=False)
    return u, values[..., None, :], _adjoint(vh)


@_svd.defjvp
def _svd_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[Svd, Svd]:
    (x,), (dx,) = primals, tangents
    u, values, v = _svd(x)

    def over(numerator: jax.Array, gap: jax.Array) -> jax.Array:
        return rescale(numerator, reciprocal(jnp.where(abs(gap) > _noise(values, x), gap, 0)))

    left, right = _matmul(dx, v), _matmul(_adjoint(dx), u)
    core = _matmul(_adjoint(u), left)
    together = over(core + _adjoint(core), values - values.mT) / 2
    apart = over(core - _adjoint(core), values + values.mT) / 2
    du = _matmul(u, together + apart) + over(left - _matmul(u, core), values)
    dv = _matmul(v, together - apart) + over(right - _matmul(v, _adjoint(core)), values)
    return (u, values, v), (du, (u.conj() * left).real.sum(-2, keepdims=True), dv)
