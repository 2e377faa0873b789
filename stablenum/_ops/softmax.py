"""Softmax and its logarithm, for rows that may have nothing left in them.

Inside, whatever is excluded is -inf.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from stablenum._ops.arguments import (
    Axes,
    Axis,
    boolean_mask,
    canonical_axes,
    operands,
)
from stablenum._ops.pooling import keep
from stablenum._ops.shortcut import plain_or_careful
from stablenum._ops.slopes import Factors, SafeOp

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


def _over_rows(fn: Callable[..., jax.Array], x: ArrayLike, axis: Axis, where: ArrayLike | None) -> jax.Array:
    (x,), result = operands(x=x)
    lowest = float(jnp.finfo(result.dtype).min)
    return result.strong.cast(fn(x, boolean_mask(where, x.shape), canonical_axes(axis, x.ndim), lowest))


@jax.custom_jvp
def exclude(x: jax.Array) -> jax.Array:
    """Give an entry of -inf a zero gradient, even beside a NaN. The value costs no pass."""
    return x


@exclude.defjvp
def _exclude_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    (x,), (dx,) = primals, tangents
    return exclude(x), jnp.where(x == -jnp.inf, 0, dx)


def masked(x: jax.Array, mask: jax.Array | None) -> jax.Array:
    """Return logits in which all that is excluded is -inf."""
    return exclude(keep(mask, x, -jnp.inf))


def peak(x: jax.Array, axes: Axes) -> jax.Array:
    """Return each row's maximum as a constant, or 0 where that is not finite."""
    top = lax.stop_gradient(x).max(axes, keepdims=True, initial=-jnp.inf)
    return jnp.where(jnp.isfinite(top), top, 0)


@SafeOp
def log_total(x: jax.Array, top: jax.Array, offset: jax.Array, *, axes: Axes) -> jax.Array:
    """Return `offset + log(sum(exp(x - top)))`, which is -inf for an empty row."""
    # With the sign moved, XLA fuses the difference with the sum, and does not store it for others to share.
    total = lax.exp(x + -top).sum(axes, keepdims=True)
    empty = total == 0
    plain = jnp.where(empty, -jnp.inf, offset + lax.log(jnp.where(empty, 1, total)))
    # A maximum that stands alone swallows the small terms, which shows only in a small result.
    swallowed = (total < 1.9) & (abs(plain) < 1)

    def careful() -> jax.Array:
        terms = lax.exp(x - top)
        others = (terms - jnp.floor(terms)).sum(axes, keepdims=True)
        return jnp.where(swallowed, offset + lax.log1p(others), plain)

    return plain_or_careful(~swallowed, plain, careful)


@log_total.defslopes
def _log_total_slopes(
    out: jax.Array, x: jax.Array, top: jax.Array, offset: jax.Array, *, axes: Axes
) -> list[Factors]:
    return [(_probabilities(x, axes),)]


@_compile
def _softmax(x: jax.Array, mask: jax.Array | None, axes: Axes, lowest: float) -> jax.Array:
    return _probabilities(masked(x, mask), axes)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _probabilities(x: jax.Array, axes: Axes) -> jax.Array:
    terms = lax.exp(x + -peak(x, axes))  # Spelled as in `log_total`, whose slope this is.
    total = terms.sum(axes, keepdims=True)
    return jnp.where(x == -jnp.inf, 0, terms * (1 / jnp.where(total == 0, 1, total)))


@_probabilities.defjvp
def _probabilities_jvp(
    axes: Axes, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (x,), (dx,) = primals, tangents
    p = _probabilities(x, axes)
    return p, jnp.where(x == -jnp.inf, 0, p * (dx - (p * dx).sum(axes, keepdims=True)))


@_compile
def _log_softmax(x: jax.Array, mask: jax.Array | None, axes: Axes, lowest: float) -> jax.Array:
    x = masked(x, mask)
    top = peak(x, axes)
    shift = log_total(x, top, jnp.zeros_like(top), axes=axes)
    return jnp.where(x == -jnp.inf, lowest, (x - top) - jnp.where(shift == -jnp.inf, 0, shift))
