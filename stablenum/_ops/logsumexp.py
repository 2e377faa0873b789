"""Logarithms of sums of exponentials, of which nothing may be left."""

from __future__ import annotations

import functools
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from stablenum._ops.arguments import (
    Axes,
    Axis,
    boolean_mask,
    canonical_axes,
    common_shape,
    drop_axes,
    operands,
)
from stablenum._ops.pooling import keep
from stablenum._ops.powers import log
from stablenum._ops.scaling import is_zero, laid_out_like
from stablenum._ops.shortcut import is_whole, plain_or_careful
from stablenum._ops.slopes import Factors, SafeOp, nan_or_one, times
from stablenum._ops.softmax import exclude, log_total, masked, peak


@overload
def safe_logsumexp(
    x: ArrayLike,
    axis: Axis = None,
    *,
    where: ArrayLike | None = None,
    keepdims: bool = False,
    b: ArrayLike | None = None,
    return_sign: Literal[False] = False,
) -> jax.Array: ...


@overload
def safe_logsumexp(
    x: ArrayLike,
    axis: Axis = None,
    *,
    where: ArrayLike | None = None,
    keepdims: bool = False,
    b: ArrayLike | None = None,
    return_sign: Literal[True],
) -> tuple[jax.Array, jax.Array]: ...


def safe_logsumexp(
    x: ArrayLike,
    axis: Axis = None,
    *,
    where: ArrayLike | None = None,
    keepdims: bool = False,
    b: ArrayLike | None = None,
    return_sign: bool = False,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Take `log(sum(b * exp(x)))`, which is the dtype's lowest finite value when nothing is left.

    `jax.nn.logsumexp` is -inf there, with a NaN gradient. Terms that cancel to 0 leave nothing, too.

    Args:
      x: A real array. An entry of -inf is excluded.
      axis: The axis or axes to reduce, or `None` for all.
      where: A boolean mask of the entries that count, which broadcasts to the others.
      keepdims: Whether the reduced axes stay, with length 1.
      b: Factors of any sign, which broadcast against `x`. A zero excludes its entry, and like that entry
        gets a zero gradient.
      return_sign: Whether to take the log of the sum's magnitude, and return its sign too. Without it, a
        negative sum gives NaN, as in SciPy.

    Returns:
      The log of the sum, or with `return_sign` that and the sign, which is 0 when nothing is left.

    Examples:
      >>> import jax, jax.numpy as jnp, stablenum as sn
      >>> jax.grad(sn.safe_logsumexp)(jnp.full(2, -jnp.inf)).tolist()
      [0.0, 0.0]
      >>> [float(v) for v in sn.safe_logsumexp(jnp.zeros(2), b=jnp.array([1, -2]), return_sign=True)]
      [0.0, -1.0]
    """
    arrays, result = operands(x=x) if b is None else operands(x=x, b=b)
    shape = common_shape(*(array.shape for array in arrays))
    axes, lowest = canonical_axes(axis, len(shape)), float(jnp.finfo(result.dtype).min)
    mask = boolean_mask(where, shape)
    if b is None:
        both = _logsumexp(arrays[0], mask, axes, lowest)
    else:
        both = _weighted_logsumexp(tuple(arrays), mask, axes, lowest, signed=bool(return_sign))
    out, sign = (result.strong.cast(drop_axes(v, axes, keepdims)) for v in both)
    return (out, sign) if return_sign else out


def safe_logaddexp(a: ArrayLike, b: ArrayLike) -> jax.Array:
    """Take `log(exp(a) + exp(b))`, which is the dtype's lowest finite value when both are -inf.

    Args:
      a: A real array.
      b: A real array that broadcasts against `a`.

    Returns:
      The `safe_logsumexp` of each pair.

    Examples:
      >>> import jax, jax.numpy as jnp, stablenum as sn
      >>> [float(jax.grad(sn.safe_logaddexp)(a, -jnp.inf)) for a in (0.0, -jnp.inf)]
      [1.0, 0.0]
    """
    (a, b), result = operands(a=a, b=b)
    return result.cast(_logaddexp(a, b, float(jnp.finfo(result.dtype).min)))


@functools.partial(jax.jit, static_argnums=(2, 3))
def _logsumexp(
    x: jax.Array, mask: jax.Array | None, axes: Axes, lowest: float
) -> tuple[jax.Array, jax.Array]:
    x = masked(x, mask)
    top = peak(x, axes)
    out = log_total(x, top, top, axes=axes)
    empty = out == -jnp.inf
    return jnp.where(empty, lowest, out), jnp.where(empty, 0, nan_or_one(out))


@functools.partial(jax.jit, static_argnames=("axes", "lowest", "signed"))
def _weighted_logsumexp(
    pair: tuple[jax.Array, ...], mask: jax.Array | None, axes: Axes, lowest: float, signed: bool
) -> tuple[jax.Array, jax.Array]:
    x, b = laid_out_like(*pair), laid_out_like(*pair[::-1])
    x = keep(~is_zero(b) if mask is None else ~is_zero(b) & mask, x, -jnp.inf)
    top = peak(x, axes)
    total, scale = _weighted_total(x, b, top, axes)
    empty = is_zero(total)
    sign = lax.stop_gradient(jnp.where(empty, 0, jnp.sign(total)))
    out = top + (log(total * sign, floor=0.0) - lax.log(lax.stop_gradient(scale)))
    if not signed:
        out = out * jnp.where(sign < 0, jnp.nan, jnp.ones_like(out))
    return jnp.where(empty, lowest, out), sign


def _roots(x: jax.Array, top: jax.Array) -> jax.Array:
    """A large factor can bring back a term whose exponential underflows, but not one whose root does."""
    return lax.exp((x - top) / 2)


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def _weighted_total(x: jax.Array, b: jax.Array, top: jax.Array, axes: Axes) -> tuple[jax.Array, jax.Array]:
    """Return `sum(b * exp(x - top)) * scale`, and the power of two `scale` that keeps it in range."""
    roots, limit = _roots(x, top), 2.0 ** (jnp.finfo(x.dtype).maxexp // 2)
    total = ((b * roots) * roots).sum(axes, keepdims=True)
    one = jnp.ones_like(total)

    def careful() -> tuple[jax.Array, jax.Array]:
        roots, factors = _roots(x, top), keep(x != -jnp.inf, b)
        size = ((abs(factors) * roots) * roots).sum(axes, keepdims=True)
        scale = jnp.where(size < 1 / limit, limit, jnp.where(size > limit, 1 / limit, one))
        return ((factors * (roots * scale)) * roots).sum(axes, keepdims=True), scale

    return plain_or_careful(is_whole(total) & (abs(total) < limit), (total, one), careful)


@_weighted_total.defjvp
def _weighted_total_jvp(axes: Axes, primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]) -> Any:
    (x, b, top), (dx, db, _) = primals, tangents
    total, scale = _weighted_total(x, b, top, axes)
    kept, roots = x != -jnp.inf, _roots(x, top)
    scaled = roots * lax.stop_gradient(scale)
    terms = times(keep(kept, b), (scaled, roots))
    # As in `times`, the negations keep XLA from regrouping constant factors.
    change = -keep(kept, dx) * -terms + times(keep(kept, db), (scaled, roots))
    return (total, scale), (change.sum(axes, keepdims=True), jnp.zeros_like(scale))


@functools.partial(jax.jit, static_argnums=2)
def _logaddexp(a: jax.Array, b: jax.Array, lowest: float) -> jax.Array:
    return _pair_total(exclude(laid_out_like(a, b)), exclude(laid_out_like(b, a)), lowest=lowest)


def _lesser_share(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the greater operand, and the ratio of the other's exponential to its own."""
    high, low = jnp.where(a > b, a, b), jnp.where(a > b, b, a)
    return high, lax.exp(low - jnp.where(jnp.isinf(high), 0, high))


@SafeOp
def _pair_total(a: jax.Array, b: jax.Array, *, lowest: float) -> jax.Array:
    high, ratio = _lesser_share(a, b)
    return jnp.where((a == -jnp.inf) & (b == -jnp.inf), lowest, high + lax.log1p(ratio))


@_pair_total.defslopes
def _pair_total_slopes(out: jax.Array, a: jax.Array, b: jax.Array, *, lowest: float) -> list[Factors]:
    _, ratio = _lesser_share(a, b)
    return [(jnp.where(a > b, 1, ratio) / (1 + ratio),), (jnp.where(a > b, ratio, 1) / (1 + ratio),)]
