"""Finiteness tests for many arrays at once."""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stablenum._mesh import is_on_host, varying_axes

FINITE, INFINITE, NAN = 0, 1, 2

# Below this size a kernel's launch costs more than its work, so like arrays share one.
_SMALL = 1 << 15


def widen(x: Any) -> jax.Array:
    """Returns `x` in float32 if it is narrower. Float8 supports few operations and no promotion."""
    x = jnp.asarray(x)
    return x.astype(jnp.float32) if x.dtype.itemsize < 4 else x


def grade(x: Any) -> jax.Array:
    """Returns the worst of FINITE, INFINITE and NAN among the elements of `x`."""
    x = widen(x)
    return jnp.max(jnp.where(jnp.isnan(x), NAN, jnp.isinf(x).astype(jnp.int8)), initial=FINITE)


def grades(arrays: Sequence[Any]) -> jax.Array:
    return jnp.stack([grade(x) for x in arrays]) if arrays else jnp.zeros(0, jnp.int8)


_compiled_grade = jax.jit(grade)


def read_grades(arrays: Sequence[Any]) -> list[int]:
    """Grades concrete arrays one at a time, so that each shape is compiled once for all its arrays."""
    found = [_host_grade(np.asarray(x)) if is_on_host(x) else _compiled_grade(x) for x in arrays]
    return [int(x) for x in jax.device_get(found)]


def _host_grade(x: np.ndarray) -> int:
    """NumPy reads an array that is already in host memory with no copy, and compiles nothing."""
    return FINITE if np.isfinite(x).all() else NAN if np.isnan(x).any() else INFINITE


def surely_finite(arrays: Sequence[Any]) -> jax.Array:
    """Returns True only if all elements are finite. False calls for an exact look.

    A sum is not finite if any term is not, and XLA sums several times faster than it reduces a
    predicate. Huge finite terms can overflow the sum, which is why False proves nothing.
    """
    groups = collections.defaultdict(list)
    for i, x in enumerate(lax.stop_gradient(widen(x)) for x in arrays):
        aval = jax.typeof(x)
        groups[(aval.shape, aval.dtype, aval.sharding) if x.size <= _SMALL else i].append(x)
    sums = collections.defaultdict(list)
    for group in groups.values():
        total = functools.reduce(lax.add, group)
        sums[total.dtype].append(total.sum())
    finite = [jnp.isfinite(functools.reduce(lax.add, terms)) for terms in sums.values()]
    return functools.reduce(jnp.logical_and, finite, jnp.array(True))


def count_nonfinite(x: Any) -> jax.Array:
    """Counts in int32, over all shards of a manual mesh axis along which `x` is known to vary."""
    count = jnp.sum(~jnp.isfinite(widen(x)), dtype=jnp.int32)
    axes = tuple(varying_axes(count))
    return lax.psum(count, axes) if axes else count


def saturating_add(a: Any, b: Any) -> jax.Array:
    return a + jnp.minimum(b, jnp.iinfo(jnp.int32).max - a)
