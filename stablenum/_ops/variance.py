"""The variance and the standard deviation."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from stablenum._ops.arguments import (
    Axes,
    Axis,
    boolean_mask,
    canonical_axes,
    check_range,
    drop_axes,
    operands,
)
from stablenum._ops.arithmetic import reciprocal, rsqrt, sqrt
from stablenum._ops.moments import Moments, moments
from stablenum._ops.pooling import Pool, keep
from stablenum._ops.slopes import nan_or_one, times


def safe_var(
    x: ArrayLike,
    axis: Axis = None,
    *,
    where: ArrayLike | None = None,
    ddof: float = 0,
    keepdims: bool = False,
) -> jax.Array:
    """Take the variance, which is exactly 0 for constant data and for `n <= ddof`.

    It is never negative, and keeps its digits however large the mean is.

    Args:
      x: A real array.
      axis: The axis or axes to reduce, or `None` for all.
      where: A boolean mask of the elements that count, which broadcasts to `x`.
      ddof: The divisor is `n - ddof`, for `n` elements that count.
      keepdims: Whether the reduced axes stay, with length 1.

    Returns:
      The variance.

    Examples:
      >>> import jax.numpy as jnp, stablenum as sn
      >>> float(sn.safe_var(jnp.array([1e7, 1e7 + 1])))
      0.25
      >>> float(sn.safe_var(jnp.array([5.0]), ddof=1))
      0.0
    """
    return _checked_spread(x, axis, where, ddof, keepdims, root=False)


def safe_std(
    x: ArrayLike,
    axis: Axis = None,
    *,
    where: ArrayLike | None = None,
    ddof: float = 0,
    keepdims: bool = False,
) -> jax.Array:
    """Take the standard deviation, which is 0 with a zero gradient for constant data and for `n <= ddof`.

    `jnp.std` has a NaN gradient there. The result is right even where the variance is out of range.

    Args:
      x: A real array.
      axis: The axis or axes to reduce, or `None` for all.
      where: A boolean mask of the elements that count, which broadcasts to `x`.
      ddof: The variance's divisor is `n - ddof`, for `n` elements that count.
      keepdims: Whether the reduced axes stay, with length 1.

    Returns:
      The standard deviation.

    Examples:
      >>> import jax, jax.numpy as jnp, stablenum as sn
      >>> jax.grad(sn.safe_std)(jnp.full(3, 0.1)).tolist()
      [0.0, 0.0, 0.0]
    """
    return _checked_spread(x, axis, where, ddof, keepdims, root=True)


def _checked_spread(
    x: ArrayLike, axis: Axis, where: ArrayLike | None, ddof: float, keepdims: bool, root: bool
) -> jax.Array:
    (x,), result = operands(x=x)
    axes = canonical_axes(axis, x.ndim)
    check_range("ddof", ddof, -jnp.inf)
    spread = _masked_spread(x, boolean_mask(where, x.shape), ddof, axes, root)
    return result.strong.cast(drop_axes(spread, axes, keepdims))


@functools.partial(jax.jit, static_argnums=(3, 4))
def _masked_spread(
    x: jax.Array, mask: jax.Array | None, ddof: ArrayLike, axes: Axes, root: bool
) -> jax.Array:
    freedom = Pool(axes).size(x, mask) - jnp.asarray(ddof).astype(x.dtype)
    share = jax.lax.stop_gradient(reciprocal(jnp.maximum(freedom, 0)))
    return _spread(keep(mask, x), mask, share, axes, root)


def _corrected(m: Moments, share: jax.Array) -> jax.Array:
    return m.var * (m.n * share)


@functools.partial(jax.custom_jvp, nondiff_argnums=(3, 4))
def _spread(x: jax.Array, mask: jax.Array | None, share: jax.Array, axes: Axes, root: bool) -> jax.Array:
    return _unscaled(moments(x, mask, Pool(axes)), share, root)


def _unscaled(m: Moments, share: jax.Array, root: bool) -> jax.Array:
    var = _corrected(m, share)
    return (sqrt(var) if root else var * m.unit) * m.unit


@_spread.defjvp
def _spread_jvp(
    axes: Axes, root: bool, primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[jax.Array, jax.Array]:
    x, mask, share = primals
    m = moments(x, mask, Pool(axes))
    out = _unscaled(m, share, root)
    half = keep(mask, m.offsets - m.residual) * (share * nan_or_one(out))
    slope = (half * rsqrt(_corrected(m, share)),) if root else (2 * half, m.unit)
    return out, times(tangents[0], slope).sum(axes, keepdims=True)
