"""Finiteness tests for many arrays at once."""

from __future__ import annotations

import collections
import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from stablenum._mesh import on_device, over_replicas, reduced, varying_axes

# Below this size a kernel's launch costs more than its work, so like arrays share one.
_SMALL = 1 << 15
# XLA takes quadratic time to compile a concatenation: 6.5 s for 4,000 operands, and 0.7 s in chunks of this.
_MOST_JOINED = 64
# Adam's second moments reach 1e-25, whose square is 0 in float32. With this factor the squares of 1e-28 to
# 4e9 fit. Larger numbers are measured again, and smaller ones count as 0.
_BEFORE_SQUARING = 2.0**32
LEAST_QUICK = 1e-16  # Without that factor, squares begin to vanish at 1e-19.
T = TypeVar("T")


class Severity(enum.IntEnum):
    """The worst element of an array."""

    FINITE = 0
    INFINITE = 1
    NAN = 2


def widen(x: ArrayLike) -> jax.Array:
    """Returns `x` in device memory, and in float32 if it is narrower. Float8 supports few operations."""
    x = reduced(on_device(jnp.asarray(x)))
    if x.dtype.itemsize >= 4:
        return x
    wide = x.astype(jnp.float32)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return wide
    # XLA:GPU drops a narrowing cast that a widening one follows, and the overflow with it.
    edge, beyond = _overflow(x.dtype)
    return jnp.where(abs(wide) >= edge, jnp.sign(wide) * beyond, wide)


@functools.cache
def _overflow(dtype: np.dtype) -> tuple[np.float32, np.float32]:
    """Returns the least float32 that overflows a narrower dtype, and what it becomes there."""
    info = jnp.finfo(dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        edge = np.float32(float(info.max) + 2.0 ** (info.maxexp - info.nmant - 2))
        if np.isfinite(edge.astype(dtype)):  # The tie rounds down.
            edge = np.nextafter(edge, np.float32(np.inf))
        return edge, edge.astype(dtype).astype(np.float32)


def large_in_place_of(x: jax.Array, where: jax.Array) -> jax.Array:
    """Replaces the infinities at `where` with a number of their sign that leaves room for arithmetic."""
    large = jnp.sign(widen(x).real) * float(jnp.finfo(x.dtype).max) ** 0.5
    return jnp.where(where & jnp.isinf(widen(x)), large.astype(x.dtype), x)


def severity(x: ArrayLike) -> jax.Array:
    x = widen(x)
    each = jnp.where(jnp.isnan(x), np.int8(Severity.NAN), jnp.isinf(x).astype(jnp.int8))
    return jnp.max(each, initial=np.int8(Severity.FINITE))


def severities(arrays: Sequence[ArrayLike]) -> jax.Array:
    def worst(rows: jax.Array) -> jax.Array:
        each = jnp.where(jnp.isnan(rows), np.int8(Severity.NAN), jnp.isinf(rows).astype(jnp.int8))
        return jnp.max(each, tuple(range(1, rows.ndim)), initial=np.int8(Severity.FINITE))

    return _for_each(worst, arrays) if arrays else jnp.zeros(0, jnp.int8)


@jax.jit
def _compiled_severity(x: jax.Array) -> jax.Array:
    return over_replicas(severity(x), lax.pmax, [x])


def read_severities(arrays: Sequence[ArrayLike]) -> list[Severity]:
    """Looks at concrete arrays one at a time, so that each shape is compiled once for all its arrays."""
    found = [_compiled_severity(x) if isinstance(x, jax.Array) else host_severity(x) for x in arrays]
    return [Severity(int(x)) for x in jax.device_get(found)]


def host_severity(x: ArrayLike) -> Severity:
    """Looks at a NumPy array or a Python number, which needs no device."""
    x = np.asarray(x)
    with np.errstate(invalid="ignore"):
        if np.isfinite(x).all():
            return Severity.FINITE
        return Severity.NAN if np.isnan(x).any() else Severity.INFINITE


def host_magnitude(x: ArrayLike) -> float:
    """Gives what `magnitudes` does, for a NumPy array or a Python number."""
    x = np.asarray(x)
    if x.size == 1 and not np.iscomplexobj(x):
        return float(x.item())
    with np.errstate(all="ignore"):
        size = np.linalg.norm(x.astype(np.complex128).ravel()) / math.sqrt(max(x.size, 1))
    return math.nan if np.isnan(x).any() else float(size)


def is_large(size: int) -> bool:
    return size > _SMALL


def _like_arrays(arrays: Sequence[jax.Array]) -> list[list[int]]:
    """Groups the positions of small arrays of one type. Each large array is a group of its own."""
    groups = collections.defaultdict(list)
    for i, x in enumerate(arrays):
        aval = jax.typeof(x)
        groups[i if is_large(x.size) else (aval.shape, aval.dtype, aval.sharding)].append(i)
    return list(groups.values())


def surely_finite(arrays: Sequence[ArrayLike]) -> jax.Array:
    """Returns True only if all elements are finite. False calls for an exact look.

    A sum is not finite if any term is not, and XLA sums several times faster than it reduces a
    predicate. Huge finite terms can overflow the sum, which is why False proves nothing.
    """
    wide = [lax.stop_gradient(widen(x)) for x in arrays]
    sums = collections.defaultdict(list)
    for group in _like_arrays(wide):
        total = functools.reduce(lax.add, [wide[i] for i in group])
        sums[total.dtype].append(total.sum())
    finite = [jnp.isfinite(functools.reduce(lax.add, terms)) for terms in sums.values()]
    return functools.reduce(jnp.logical_and, finite, jnp.array(True))


def magnitudes(arrays: Sequence[ArrayLike], is_quick: bool = False) -> jax.Array:
    """Returns each array's root mean square, as fast as a plain sum. A single real number keeps its sign.

    It is NaN exactly if the array holds a NaN. An infinite one calls for an exact look.

    Args:
      is_quick: whether a large array may count as 0 below `LEAST_QUICK`. That takes half the time.
    """
    # The barrier keeps XLA from taking the factor out of the square.
    factor = lax.optimization_barrier(np.float32(_BEFORE_SQUARING))

    def root_mean_square(rows: jax.Array) -> jax.Array:
        count, axes = max(math.prod(rows.shape[1:]), 1), tuple(range(1, rows.ndim))
        if count == 1 and not jnp.iscomplexobj(rows):
            return rows.sum(axes)
        parts = [rows.real, rows.imag] if jnp.iscomplexobj(rows) else [rows]
        is_scaled = not (is_quick and is_large(count))
        parts = [part * factor.astype(part.dtype) for part in parts] if is_scaled else parts
        total = functools.reduce(jnp.add, [jnp.sum(jnp.square(part), axes) for part in parts])
        return jnp.sqrt(total / float(count)) / (_BEFORE_SQUARING if is_scaled else 1)

    return _for_each(root_mean_square, arrays) if arrays else jnp.zeros(0, jnp.float32)


def _for_each(reduce_rows: Callable[[jax.Array], jax.Array], arrays: Sequence[ArrayLike]) -> jax.Array:
    """Returns one number for each array. Small arrays of one type are stacked, and reduced together."""
    wide = [widen(x) for x in arrays]
    groups = [chunk for group in _like_arrays(wide) for chunk in _chunks(group)]
    parts = [reduce_rows(jnp.stack([wide[i] for i in group])) for group in groups]
    dtype = np.result_type(*(part.dtype for part in parts))
    while len(parts := [jnp.concatenate(chunk, dtype=dtype) for chunk in _chunks(parts)]) > 1:
        parts = lax.optimization_barrier(parts)
    return parts[0][np.argsort(np.concatenate(groups))]


def _chunks(items: Sequence[T]) -> list[Sequence[T]]:
    return [items[start : start + _MOST_JOINED] for start in range(0, len(items), _MOST_JOINED)]


def count_nonfinite(x: ArrayLike) -> jax.Array:
    """Counts in int32, over all shards of a manual mesh axis along which `x` is known to vary."""
    count = jnp.sum(~jnp.isfinite(widen(x)), dtype=jnp.int32)
    axes = tuple(varying_axes(count))
    return lax.psum(count, axes) if axes else count


def saturating_add(a: jax.Array, b: jax.Array) -> jax.Array:
    return a + jnp.minimum(b, jnp.iinfo(jnp.int32).max - a)


def of_each_row(rows: jax.Array) -> jax.Array:
    """Returns the root mean square of each row, also where squares overflow. It reads the rows twice."""
    sizes, axes = abs(rows), tuple(range(1, rows.ndim))
    # Dividing by the root twice, since the reciprocal of the largest element itself can be subnormal.
    root = jnp.sqrt(jnp.max(sizes, axes, keepdims=True, initial=0))
    safe = jnp.where(root > 0, root, 1)
    squares = jnp.square(sizes / safe / lax.optimization_barrier(safe))
    mean = jnp.sum(squares, axes) / float(max(math.prod(rows.shape[1:]), 1))
    return jnp.sqrt(mean) * jnp.squeeze(root, axes) ** 2


def root_mean_squares(arrays: Sequence[ArrayLike]) -> jax.Array:
    return _for_each(of_each_row, arrays) if arrays else jnp.zeros(0, jnp.float32)


_compiled_root_mean_squares = jax.jit(root_mean_squares)


def read_root_mean_square(x: ArrayLike) -> float:
    return float(np.asarray(_compiled_root_mean_squares([x]))[0])
