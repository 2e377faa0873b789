"""Summarizes an array on its devices, in a few hundred numbers that answer for every dtype and loss scale.

It reads bits, since arithmetic on a CPU or a TPU takes a subnormal number for zero. A TPU refuses a bitcast
of float64, so that dtype is measured by arithmetic, and its subnormals may count as zeros.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from stablenum._finite import widen
from stablenum._mesh import largest, vary, varying_axes

# Places in `Tally.counts`. The exponents follow, from that of the smallest subnormal number up.
ZERO, INFINITE, NAN, OVERFLOWED, VANISHED, FIRST_EXPONENT = range(6)


class Tally(NamedTuple):
    """What is known of the elements of one operation's results.

    Attributes:
      largest: the largest finite magnitude, as `magnitudes` gives it.
      peak: the same without masks, and with the true size of what overflowed.
      iteration: where `largest` was, in each loop that is compiled along with the operation.
      counts: how many elements there are of each kind, and with `2**(e - 1) < abs(x) <= 2**e` for each e.
    """

    largest: Any
    peak: Any
    iteration: Any
    counts: Any

    def plus(self, later: Tally) -> Tally:
        is_first = self.counts.sum() == 0
        return Tally(
            jnp.maximum(self.largest, later.largest),
            jnp.maximum(self.peak, later.peak),
            jnp.where(is_first | (later.largest > self.largest), later.iteration, self.iteration),
            self.counts + later.counts,
        )

    def over_shards(self, axes: tuple[Any, ...]) -> Tally:
        if not axes:
            return self
        own = vary(self)
        top, peak = largest((own.largest, own.peak), axes)
        holds_top = (own.largest == top) & (own.counts.sum() > 0)
        shard = jnp.where(holds_top, lax.axis_index(axes), jnp.iinfo(jnp.int32).max)
        iteration = own.iteration
        if iteration.size:
            iteration = lax.psum(jnp.where(shard == lax.pmin(shard, axes), iteration, 0), axes)
        else:
            iteration = jnp.zeros(0, jnp.int32)
        return Tally(top, peak, iteration, lax.psum(own.counts, axes))


def wide_dtype(dtype: np.dtype) -> np.dtype:
    """Returns the real dtype in which an array is read."""
    return np.dtype(np.float64 if jnp.finfo(dtype).bits == 64 else np.float32)


def lowest_exponent(dtype: np.dtype) -> int:
    info = jnp.finfo(wide_dtype(dtype))
    return info.minexp - info.nmant


def _length(dtype: np.dtype) -> int:
    return FIRST_EXPONENT + jnp.finfo(wide_dtype(dtype)).maxexp - lowest_exponent(dtype) + 1


def blank(dtype: np.dtype, loops: int) -> Tally:
    zero = jnp.zeros((), np.float64 if wide_dtype(dtype) == np.float64 else np.uint32)
    return Tally(zero, zero, jnp.zeros(loops, jnp.int32), jnp.zeros(_length(dtype), jnp.float32))


def as_float(magnitude: np.ndarray) -> float:
    return float(magnitude.view(f"float{8 * magnitude.itemsize}"))


def histogram(counts: np.ndarray, dtype: np.dtype) -> dict[int, int]:
    """Returns the count of each exponent that occurs."""
    by_exponent, lowest = counts[FIRST_EXPONENT:], lowest_exponent(dtype)
    return {lowest + int(i): int(by_exponent[i]) for i in np.flatnonzero(by_exponent)}


def magnitudes(x: jax.Array) -> jax.Array:
    """Returns the bits of `abs(x)` in float32, which are ordered as the numbers are, or `abs(x)` in float64.

    A complex number counts as its two parts.
    """
    x = widen(x)
    if jnp.iscomplexobj(x):
        x = jnp.stack([x.real, x.imag])
    return abs(x) if x.dtype == np.float64 else lax.bitcast_convert_type(x, np.uint32) << 1 >> 1


def _as_magnitude(number: float, like: jax.Array) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.array(number, f"float{8 * like.dtype.itemsize}").view(like.dtype)


def largest_below(sizes: jax.Array, bound: float) -> jax.Array:
    return jnp.max(jnp.where(sizes < _as_magnitude(bound, sizes), sizes, 0))


@jax.jit
def of_array(x: jax.Array) -> Tally:
    sizes, dtype = magnitudes(x), wide_dtype(x.dtype)
    exponents = _exponents_by_halving(sizes) if dtype == np.float64 else _exponents_from_bits(sizes)
    places = jnp.where(sizes == 0, ZERO, FIRST_EXPONENT + exponents - lowest_exponent(dtype))
    infinity = _as_magnitude(np.inf, sizes)
    places = jnp.where(sizes < infinity, places, jnp.where(sizes == infinity, INFINITE, NAN))
    top = largest_below(sizes, np.inf)
    return Tally(top, top, jnp.zeros(0, jnp.int32), _count(places.astype(jnp.int32), _length(dtype)))


def _exponents_from_bits(bits: jax.Array) -> jax.Array:
    info = jnp.finfo(np.float32)
    below = bits - 1  # So that a power of two counts with the numbers below it, as it does in rounding.
    field = below >> info.nmant
    steps = jnp.where(field == 0, info.bits - lax.clz(below), field + info.nmant)
    return steps.astype(jnp.int32) + lowest_exponent(info.dtype)


def _exponents_by_halving(sizes: jax.Array) -> jax.Array:
    """A binary search brings each size into (1/2, 2]. Multiplying by a power of two is exact."""
    exponents = jnp.zeros_like(sizes, jnp.int32)
    for step in (512, 512, 256, 128, 64, 32, 16, 8, 4, 2, 1):  # The subnormals need 512 twice.
        is_large, is_small = sizes > 2.0**step, sizes <= 2.0**-step
        sizes = sizes * jnp.where(is_large, 2.0**-step, jnp.where(is_small, 2.0**step, 1.0))
        exponents += step * (is_large.astype(jnp.int32) - is_small.astype(jnp.int32))
    return exponents + (sizes > 1).astype(jnp.int32)


def _count(places: jax.Array, length: int) -> jax.Array:
    """Each device counts its own shard. Flattening `places` first could gather it."""

    def count(places: jax.Array) -> jax.Array:
        zeros, ones = vary((jnp.zeros(length, jnp.uint32), jnp.ones(places.shape, jnp.uint32)), axes)
        numbers = lax.ScatterDimensionNumbers((), (0,), (0,))
        return lax.scatter_add(zeros, places[..., None], ones, numbers, mode="promise_in_bounds")

    axes, sharding = varying_axes(places), jax.typeof(places).sharding
    if any(sharding.spec):
        with jax.sharding.use_abstract_mesh(sharding.mesh):
            automatic = functools.partial(jax.sharding.auto_axes, axes=sharding.mesh.explicit_axes)
            return automatic(count, out_sharding=PartitionSpec())(places).astype(jnp.float32)
    return count(places).astype(jnp.float32)
