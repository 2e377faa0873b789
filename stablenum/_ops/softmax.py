"""Softmax and its relatives, for rows that may have nothing left in them.

No slope here can overflow, so selections alone keep the derivatives safe.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from stablenum._ops.arguments import Axes, Axis, boolean_mask, canonical_axes, drop_axes, operands
from stablenum._ops.scaling import laid_out_like

_compile = functools.partial(jax.jit, static_argnums=(2, 3))


def safe_softmax(x: ArrayLike, axis: Axis = -1, *, where: ArrayLike | None = None) -> jax.Array:
    """Take the softmax, which is 0 for an excluded entry and for a row with nothing left.

    `jax.nn.softmax` is NaN for a row of -inf, such as a padded query under an attention mask.

    Args:
      x: Real logits. An entry of -inf is excluded.
      axis: The axis or axes that form a row, or `None` for all.
      where: A boolean mask of the entries that count, which broadcasts to `x`.

    Returns:
      Probabilities in the shape of `x`.

    Examples:
      >>> import jax.numpy as jnp, stablenum as sn
      >>> sn.safe_softmax(jnp.array([[1.0, 1.0], [-jnp.inf, -jnp.inf]])).tolist()
      [[0.5, 0.5], [0.0, 0.0]]
    """
    return _over_rows(_softmax, x, axis, where)


def safe_log_softmax(x: ArrayLike, axis: Axis = -1, *, where: ArrayLike | None = None) -> jax.Array:
    """Take the log of the softmax, which is the dtype's lowest finite value for an excluded entry.

    A zero label times that value is 0, where it would be NaN with the -inf of `jax.nn.log_softmax`.

    Args:
      x: Real logits. An entry of -inf is excluded.
      axis: The axis or axes that form a row, or `None` for all.
      where: A boolean mask of the entries that count, which broadcasts to `x`.

    Returns:
      Log-probabilities in the shape of `x`.

    Examples:
      >>> import jax.numpy as jnp, stablenum as sn
      >>> sn.safe_log_softmax(jnp.array([3.0, -jnp.inf], jnp.float16)).tolist()
      [0.0, -65504.0]
    """
    return _over_rows(_log_softmax, x, axis, where)


def safe_logsumexp(
    x: ArrayLike, axis: Axis = None, *, where: ArrayLike | None = None, keepdims: bool = False
) -> jax.Array:
    """Take `log(sum(exp(x)))`, which is the dtype's lowest finite value when nothing is left.

    `jax.nn.logsumexp` is -inf there, with a NaN gradient.

    Args:
      x: A real array. An entry of -inf is excluded.
      axis: The axis or axes to reduce, or `None` for all.
      where: A boolean mask of the entries that count, which broadcasts to `x`.
      keepdims: Whether the reduced axes stay, with length 1.

    Returns:
      The log of the sum of the exponentials.

    Examples:
      >>> import jax, jax.numpy as jnp, stablenum as sn
      >>> jax.grad(sn.safe_logsumexp)(jnp.full(2, -jnp.inf)).tolist()
      [0.0, 0.0]
    """
    out = _over_rows(_logsumexp, x, axis, where)
    return drop_axes(out, canonical_axes(axis, out.ndim), keepdims)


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


def _over_rows(fn: Callable[..., jax.Array], x: ArrayLike, axis: Axis, where: ArrayLike | None) -> jax.Array:
    (x,), result = operands(x=x)
    lowest = float(jnp.finfo(result.dtype).min)
    return result.strong.cast(fn(x, boolean_mask(where, x.shape), canonical_axes(axis, x.ndim), lowest))


class _Rows(NamedTuple):
    """Logits as a constant maximum and their gaps to it, which are -inf where they are not kept."""

    kept: jax.Array
    top: jax.Array
    gaps: jax.Array


def _rows(x: jax.Array, mask: jax.Array | None, axes: Axes) -> _Rows:
    kept = x != -jnp.inf if mask is None else mask & (x != -jnp.inf)
    x = jnp.where(kept, x, -jnp.inf)
    top = lax.stop_gradient(x).max(axes, keepdims=True, initial=-jnp.inf)
    top = jnp.where(jnp.isfinite(top), top, 0)
    return _Rows(kept, top, x - top)


def _log_total(rows: _Rows, axes: Axes) -> tuple[jax.Array, jax.Array]:
    """Return the log of the sum of `exp(gaps)`, which is 0 for an empty row, and which rows are empty."""
    # The maximum's own 1 stays out of the sum, where it would swallow the small terms.
    ones = (rows.gaps == 0).astype(rows.gaps.dtype)
    rest = (lax.exp(rows.gaps) - ones).sum(axes, keepdims=True) + (ones.sum(axes, keepdims=True) - 1)
    empty = rest == -1
    return lax.log1p(jnp.where(empty, 0, rest)), empty


@_compile
def _softmax(x: jax.Array, mask: jax.Array | None, axes: Axes, lowest: float) -> jax.Array:
    rows = _rows(x, mask, axes)
    terms = lax.exp(rows.gaps)
    total = terms.sum(axes, keepdims=True)
    return jnp.where(rows.kept, terms / jnp.where(total == 0, 1, total), 0)


@_compile
def _log_softmax(x: jax.Array, mask: jax.Array | None, axes: Axes, lowest: float) -> jax.Array:
    rows = _rows(x, mask, axes)
    return jnp.where(rows.kept, rows.gaps - _log_total(rows, axes)[0], lowest)


@_compile
def _logsumexp(x: jax.Array, mask: jax.Array | None, axes: Axes, lowest: float) -> jax.Array:
    rows = _rows(x, mask, axes)
    log_total, empty = _log_total(rows, axes)
    return jnp.where(empty, lowest, rows.top + log_total)


@functools.partial(jax.jit, static_argnums=2)
def _logaddexp(a: jax.Array, b: jax.Array, lowest: float) -> jax.Array:
    # The selection gives an excluded operand a zero gradient, even beside a NaN.
    a, b = (jnp.where(x == -jnp.inf, -jnp.inf, x) for x in (laid_out_like(a, b), laid_out_like(b, a)))
    high, low = jnp.where(a > b, a, b), jnp.where(a > b, b, a)
    gap = low - jnp.where(jnp.isinf(high), 0, high)
    return jnp.where((a == -jnp.inf) & (b == -jnp.inf), lowest, high + lax.log1p(lax.exp(gap)))
