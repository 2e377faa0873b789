"""Trace-time checks of axes, shapes and options."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Iterable, Sequence

import chex
import jax
from jax import lax
from jax.typing import ArrayLike

from stablenum._dtypes import ResultType, as_array, check_real, promote

Axis = int | Sequence[int] | None
Axes = tuple[int, ...]


def canonical_axes(axis: Axis, ndim: int, name: str = "axis") -> Axes:
    """Return `axis` as non-negative axes in the order given. `None` is all of them."""
    if axis is None:
        return tuple(range(ndim))
    try:
        several = isinstance(axis, Iterable) and getattr(axis, "ndim", 1) > 0
        axes = tuple(map(operator.index, axis if several else [axis]))  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"`{name}` must be a static integer or a tuple of them, got {axis!r}.") from None
    if not all(-ndim <= a < ndim for a in axes):
        raise ValueError(f"`{name}` must lie in [{-ndim}, {ndim}) for an array of rank {ndim}, got {axis!r}.")
    axes = tuple(a % ndim for a in axes)
    if len(set(axes)) < len(axes):
        raise ValueError(f"`{name}` must name each axis once, got {axis!r} for an array of rank {ndim}.")
    return axes


def check_range(name: str, value: ArrayLike, low: float, high: float = math.inf) -> None:
    """Require a real scalar in [low, high]. The value of a JAX array is not read."""
    array = as_array(name, value) if not isinstance(value, numbers.Real) else None
    if array is not None:
        check_real(name, array)
        check_shape(name, array, (), "a scalar")
    if not isinstance(value, jax.Array) and not low <= value <= high:  # type: ignore[operator]
        raise ValueError(f"`{name}` must lie in [{low}, {high}], got {value!r}.")


def check_shape(name: str, x: jax.Array, shape: tuple[int, ...], meaning: str) -> None:
    """Require exactly `shape`, which `meaning` explains."""
    chex.assert_shape(
        x,
        shape,
        custom_message=f"`{name}` must have shape {shape} ({meaning}), got {x.shape}",
        include_default_message=False,
    )


def align(name: str, x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Give `x` the rank of `shape`, to which it must broadcast."""
    chex.assert_is_broadcastable(
        x.shape,
        shape,
        custom_message=f"`{name}` must broadcast to shape {shape}, got shape {x.shape}",
        include_default_message=False,
    )
    return lax.expand_dims(x, range(len(shape) - x.ndim))


def common_shape(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    """Return what `shapes` broadcast to. Where they clash the first wins, and `align` says so."""
    ndim = max(map(len, shapes))
    columns = zip(*((1,) * (ndim - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in columns)


def operands(*, allow_complex: bool = False, **named: ArrayLike) -> tuple[list[jax.Array], ResultType]:
    """Promote operands that broadcast against each other, and give them one rank."""
    arrays, result = promote(allow_complex=allow_complex, **named)
    shape = common_shape(*(x.shape for x in arrays))
    return [align(name, x, shape) for name, x in zip(named, arrays, strict=True)], result


def boolean_mask(where: ArrayLike | None, shape: tuple[int, ...]) -> jax.Array | None:
    """Check a `where` argument, and give it the rank of `shape`."""
    if where is None:
        return None
    mask = as_array("where", where)
    chex.assert_type(
        mask, bool, custom_message=f"`where` must be boolean, got {mask.dtype}", include_default_message=False
    )
    return align("where", mask, shape)


def drop_axes(x: jax.Array, axes: Axes, keepdims: bool) -> jax.Array:
    """Finish a reduction that kept its dimensions."""
    return x if keepdims else lax.squeeze(x, axes)
