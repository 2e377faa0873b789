"""The Kullback-Leibler divergence between two softmaxes."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from stablenum._ops.arguments import Axes, Axis, boolean_mask, canonical_axes, operands
from stablenum._ops.arithmetic import reciprocal
from stablenum._ops.scaling import laid_out_like
from stablenum._ops.slopes import Factors, SafeOp
from stablenum._ops.softmax import masked, peak


def safe_kl_divergence(
    p_logits: ArrayLike, q_logits: ArrayLike, *, axis: Axis = -1, where: ArrayLike | None = None
) -> jax.Array:
    """Take KL(p, q) of two softmaxes, to which an entry that `p` excludes adds nothing.

    `(p * (log_p - log_q)).sum()` is NaN for such an entry, and for close distributions is mostly rounding
    error of either sign. This is never negative, and exactly 0 for equal logits.

    Args:
      p_logits: Real logits of the distribution that weighs the terms. An entry of -inf is excluded.
      q_logits: Real logits of the other, which broadcast against `p_logits`.
      axis: The axis or axes that form a row, or `None` for all.
      where: A boolean mask of the entries that count in both, which broadcasts to them.

    Returns:
      The divergence of each row, which is 0 if nothing is left of `p`. Where it is infinite, because `q`
      excludes an entry that `p` keeps, or too large, it is the dtype's largest value, with a zero gradient.

    Examples:
      >>> import jax.numpy as jnp, stablenum as sn
      >>> round(float(sn.safe_kl_divergence(jnp.array([0.0, -jnp.inf]), jnp.zeros(2))), 4)
      0.6931
    """
    (x, y), result = operands(p_logits=p_logits, q_logits=q_logits)
    x, y = laid_out_like(x, y), laid_out_like(y, x)
    axes, mask = canonical_axes(axis, x.ndim), boolean_mask(where, x.shape)
    out = _masked_divergence(x, y, mask, axes, float(jnp.finfo(result.dtype).max))
    return result.strong.cast(out.squeeze(axes))


@functools.partial(jax.jit, static_argnums=(3, 4))
def _masked_divergence(
    x: jax.Array, y: jax.Array, mask: jax.Array | None, axes: Axes, largest: float
) -> jax.Array:
    return _divergence(masked(x, mask), masked(y, mask), axes=axes, largest=largest)


class _Terms(NamedTuple):
    """For each entry, with d = log(q / p): p, q - p, p * d / 2 and the term q - p - p * d.

    These terms have the same sum as the usual ones, and none is negative.
    """

    p: jax.Array
    excess: jax.Array
    half_gain: jax.Array
    term: jax.Array
    empty: jax.Array


def _terms(x: jax.Array, y: jax.Array, axes: Axes) -> _Terms:
    x_top, y_top = peak(x, axes), peak(y, axes)
    p, q = lax.exp(x - x_top), lax.exp(y - y_top)
    p_total, q_total = p.sum(axes, keepdims=True), q.sum(axes, keepdims=True)
    p, q = p * reciprocal(p_total), q * reciprocal(q_total)

    # Halves cannot overflow. Close logits have an exact difference, and distant rows have small gaps.
    direct = (y / 2 - x / 2) - (y_top / 2 - x_top / 2)
    half_d = jnp.where(abs(y_top - x_top) < 1, direct, (y / 2 - y_top / 2) - (x / 2 - x_top / 2))
    both = (x != -jnp.inf) & (y != -jnp.inf)
    log_ratio = lax.log(jnp.maximum(q_total, 0.5) / jnp.maximum(p_total, 0.5))
    half_d = jnp.where(both, half_d - log_ratio / 2, 0)

    close = both & (abs(half_d) < 0.5)
    d = jnp.where(close, 2 * half_d, 0)
    curve = _exp_beyond_tangent(d)
    excess = jnp.where(close, p * (d + curve), q - p)
    term = jnp.where(close, p * curve, q - p - 2 * (p * half_d))
    term = term + jnp.where((y == -jnp.inf) & (x != -jnp.inf), jnp.inf, jnp.zeros_like(term))
    return _Terms(p, excess, p * half_d, term, (p_total == 0) & ~jnp.isnan(q_total))


def _exp_beyond_tangent(d: jax.Array) -> jax.Array:
    """Return exp(d) - 1 - d for |d| < 1, by its series."""
    last = 11 if d.dtype == jnp.float32 else 19
    total = jnp.full_like(d, 1 / math.factorial(last))
    for k in range(last - 1, 1, -1):
        total = total * d + 1 / math.factorial(k)
    return total * d * d


@SafeOp
def _divergence(x: jax.Array, y: jax.Array, *, axes: Axes, largest: float) -> jax.Array:
    terms = _terms(x, y, axes)
    total = terms.term.sum(axes, keepdims=True)
    return jnp.where(terms.empty, 0, jnp.where(total > largest, largest, total))


@_divergence.defslopes
def _divergence_slopes(
    out: jax.Array, x: jax.Array, y: jax.Array, *, axes: Axes, largest: float
) -> list[Factors]:
    terms = _terms(x, y, axes)
    flat = terms.empty | (out == largest)
    by_x = -2 * (terms.half_gain + terms.p * (out / 2))
    return [(jnp.where(flat, 0, by_x),), (jnp.where(flat, 0, terms.excess),)]
