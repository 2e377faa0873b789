"""Finiteness tests for many arrays at once."""

from __future__ import annotations

import collections
import enum
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from stablenum._mesh import on_device, reduced, varying_axes

# Below this size a kernel's launch costs more than its work, so like arrays share one.
_SMALL = 1 << 15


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


def severity(x: ArrayLike) -> jax.Array:
    x = widen(x)
    each = jnp.where(jnp.isnan(x), np.int8(Severity.NAN), jnp.isinf(x).astype(jnp.int8))
    return jnp.max(each, initial=np.int8(Severity.FINITE))


def severities(arrays: Sequence[ArrayLike]) -> jax.Array:
    return jnp.stack([severity(x) for x in arrays]) if arrays else jnp.zeros(0, jnp.int8)


_compiled_severity = jax.jit(severity)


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


def _like_arrays(arrays: Sequence[jax.Array]) -> list[list[int]]:
    """Groups the positions of small arrays of one type. Each large array is a group of its own."""
    groups = collections.defaultdict(list)
    for i, x in enumerate(arrays):
        aval = jax.typeof(x)
        groups[(aval.shape, aval.dtype, aval.sharding) if x.size <= _SMALL else i].append(i)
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


def sums_of_squares(arrays: Sequence[ArrayLike]) -> jax.Array:
    """Returns one sum for each array, as fast as a plain sum.

    It is NaN exactly if the array holds a NaN. An infinite one calls for an exact look.
    """
    wide = [widen(x) for x in arrays]
    wide = [jnp.stack([x.real, x.imag]) if jnp.iscomplexobj(x) else x for x in wide]
    groups, parts = _like_arrays(wide), []
    for group in groups:
        if len(group) == 1:
            parts.append(jnp.sum(wide[group[0]] * wide[group[0]])[None])
        else:
            rows = jnp.stack([wide[i] for i in group])
            parts.append(jnp.sum(rows * rows, tuple(range(1, rows.ndim))))
    if not parts:
        return jnp.zeros(0, jnp.float32)
    dtype = np.result_type(*(part.dtype for part in parts))
    return jnp.concatenate([part.astype(dtype) for part in parts])[np.argsort(np.concatenate(groups))]


def count_nonfinite(x: ArrayLike) -> jax.Array:
    """Counts in int32, over all shards of a manual mesh axis along which `x` is known to vary."""
    count = jnp.sum(~jnp.isfinite(widen(x)), dtype=jnp.int32)
    axes = tuple(varying_axes(count))
    return lax.psum(count, axes) if axes else count


def saturating_add(a: jax.Array, b: jax.Array) -> jax.Array:
    return a + jnp.minimum(b, jnp.iinfo(jnp.int32).max - a)


@jax.jit
def _scaled_mean_square(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    x = abs(widen(x))
    scale = jnp.sqrt(x.max())  # The reciprocal of the largest element itself can be subnormal.
    return scale, jnp.mean(jnp.square(x / scale / lax.optimization_barrier(scale)))


def read_mean_square(x: ArrayLike) -> float:
    """Returns the mean of the squares of an array, also where they overflow its dtype."""
    scale, mean = map(np.float64, jax.device_get(_scaled_mean_square(x)))
    with np.errstate(over="ignore"):
        return float(mean * scale**4)
