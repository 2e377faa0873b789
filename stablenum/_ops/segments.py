"""Reductions over segments, any of which may be empty."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from stablenum._dtypes import ResultType, as_array, promote
from stablenum._ops.arguments import check_shape
from stablenum._ops.arithmetic import filled
from stablenum._ops.pooling import HEADROOM, regrow
from stablenum._ops.shortcut import plain_or_careful
from stablenum._ops.slopes import nan_or_one

_RUN = 32  # How many elements of an average segment are added one after another.


def safe_segment_mean(
    data: ArrayLike, segment_ids: ArrayLike, num_segments: int, *, fill: ArrayLike = 0.0
) -> jax.Array:
    """Take the mean of each segment, which is `fill` for an empty one.

    A `jax.ops.segment_sum` over a count is NaN there, as for a graph's node with no neighbour.

    Args:
      data: A real array, whose first axis is reduced.
      segment_ids: One integer for each row of `data`, in any order. An id that is negative, or is
        `num_segments` or more, excludes its row, whatever the row holds.
      num_segments: The static number of segments.
      fill: The result for an empty segment. It does not affect the result's dtype.

    Returns:
      An array with one row for each segment.

    Examples:
      >>> import jax.numpy as jnp, stablenum as sn
      >>> sn.safe_segment_mean(jnp.array([1.0, 3.0, jnp.nan]), jnp.array([0, 0, -1]), 2).tolist()
      [2.0, 0.0]
    """
    return _reduce(_mean, data, segment_ids, num_segments, fill)


def safe_segment_max(
    data: ArrayLike, segment_ids: ArrayLike, num_segments: int, *, fill: ArrayLike = 0.0
) -> jax.Array:
    """Take the maximum of each segment, which is `fill` for an empty one. Ties share the gradient.

    `jax.ops.segment_max` gives -inf there, of which the next layer makes NaN.

    Args:
      data: A real array, whose first axis is reduced.
      segment_ids: One integer for each row of `data`. An id out of range excludes its row.
      num_segments: The static number of segments.
      fill: The result for an empty segment. It does not affect the result's dtype.

    Returns:
      An array with one row for each segment.

    Examples:
      >>> import jax.numpy as jnp, stablenum as sn
      >>> sn.safe_segment_max(jnp.array([-1.0, -3.0]), jnp.array([0, 0]), 2).tolist()
      [-1.0, 0.0]
    """
    return _reduce(_max, data, segment_ids, num_segments, fill)


def safe_segment_min(
    data: ArrayLike, segment_ids: ArrayLike, num_segments: int, *, fill: ArrayLike = 0.0
) -> jax.Array:
    """Take the minimum of each segment, which is `fill` for an empty one. Ties share the gradient.

    Args:
      data: A real array, whose first axis is reduced.
      segment_ids: One integer for each row of `data`. An id out of range excludes its row.
      num_segments: The static number of segments.
      fill: The result for an empty segment. It does not affect the result's dtype.

    Returns:
      An array with one row for each segment.

    Examples:
      >>> import jax.numpy as jnp, stablenum as sn
      >>> sn.safe_segment_min(jnp.array([1.0, 3.0]), jnp.array([1, 1]), 2, fill=9.0).tolist()
      [9.0, 1.0]
    """
    return _reduce(_min, data, segment_ids, num_segments, fill)


def safe_segment_softmax(logits: ArrayLike, segment_ids: ArrayLike, num_segments: int) -> jax.Array:
    """Take the softmax within each segment, which is 0 for an excluded entry.

    Args:
      logits: A real array, whose first axis holds the segments. An entry of -inf is excluded.
      segment_ids: One integer for each row of `logits`. An id out of range excludes its row.
      num_segments: The static number of segments.

    Returns:
      Probabilities in the shape of `logits`.

    Examples:
      >>> import jax.numpy as jnp, stablenum as sn
      >>> sn.safe_segment_softmax(jnp.array([1.0, 1.0, -jnp.inf]), jnp.array([0, 0, 1]), 2).tolist()
      [0.5, 0.5, 0.0]
    """
    x, ids, count, result = _arguments("logits", logits, segment_ids, num_segments)
    return result.cast(_in_any_sharding(_softmax, x, ids, count, keeps_rows=True))


def _arguments(
    name: str, data: ArrayLike, segment_ids: ArrayLike, num_segments: int
) -> tuple[jax.Array, jax.Array, int, ResultType]:
    """Check the arguments. Each excluded row gets the id of one spare segment, after the others."""
    (x,), result = promote(**{name: data})  # type: ignore[arg-type]
    ids = as_array("segment_ids", segment_ids)
    message = f"`{name}` must have one row for each segment id, got a scalar"
    chex.assert_shape(x, (None, ...), custom_message=message, include_default_message=False)
    message = f"`segment_ids` must hold integers, got {ids.dtype}"
    chex.assert_type(ids, int, custom_message=message, include_default_message=False)
    check_shape("segment_ids", ids, x.shape[:1], f"one id for each row of `{name}`")
    try:
        count: Any = (
            num_segments if jax.export.is_symbolic_dim(num_segments) else operator.index(num_segments)
        )
    except TypeError:
        raise TypeError(
            f"`num_segments` must be a static integer, got {num_segments!r}. Under jax.jit, mark it static."
        ) from None
    if count < 0:
        raise ValueError(f"`num_segments` must be 0 or more, got {count}.")
    ids = ids.astype(jnp.int32) if ids.dtype.itemsize < 4 else ids
    return x, jnp.where((ids >= 0) & (ids < count), ids, count).astype(jnp.int32), count, result.strong


def _reduce(
    fn: Callable[..., jax.Array], data: ArrayLike, segment_ids: ArrayLike, num_segments: int, fill: ArrayLike
) -> jax.Array:
    x, ids, count, result = _arguments("data", data, segment_ids, num_segments)
    out, sizes = (_in_any_sharding(f, v, ids, count, keeps_rows=False) for f, v in ((fn, x), (_sizes, ids)))
    return result.cast(filled(jnp.expand_dims(sizes == 0, range(1, x.ndim)), fill, out))


@functools.partial(jax.jit, static_argnames=("fn", "count", "keeps_rows"))
def _in_any_sharding(
    fn: Callable[..., jax.Array], x: jax.Array, ids: jax.Array, count: int, keeps_rows: bool
) -> jax.Array:
    """Run `fn` with the spare segment. XLA shards it, as JAX cannot type a scatter's explicit sharding."""

    def run(x: jax.Array, ids: jax.Array) -> jax.Array:
        out = fn(x, ids, count + 1)
        return out if keeps_rows else out[:count]

    sharding = jax.typeof(x).sharding
    if not any(sharding.spec) and not any(jax.typeof(ids).sharding.spec):
        return run(x, ids)
    spec = sharding.spec if keeps_rows else jax.P(None, *tuple(sharding.spec)[1:])
    mesh = sharding.mesh if any(sharding.spec) else jax.typeof(ids).sharding.mesh
    return jax.sharding.auto_axes(run, out_sharding=jax.NamedSharding(mesh, spec))(x, ids)


def _sizes(x: jax.Array, ids: jax.Array, count: int) -> jax.Array:
    """Count each segment's rows, in the rank of `x`."""
    return jnp.expand_dims(jax.ops.segment_sum(jnp.ones_like(ids), ids, count), range(1, x.ndim))


def _spread(values: jax.Array, ids: jax.Array) -> jax.Array:
    return values.at[ids].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _sum(x: jax.Array, ids: jax.Array, count: int) -> jax.Array:
    """A scatter adds in sequence, which loses a long segment's digits. So rows take turns among sums."""
    rows = x.shape[0]
    parts = rows // (_RUN * count) if isinstance(rows * count, int) else 1
    if parts <= 1:
        return jax.ops.segment_sum(x, ids, count)
    sums = jax.ops.segment_sum(x, ids + count * (jnp.arange(rows, dtype=ids.dtype) % parts), parts * count)
    return sums.reshape(parts, count, *x.shape[1:]).sum(0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _mean(x: jax.Array, ids: jax.Array, count: int) -> jax.Array:
    sizes, total = jnp.maximum(_sizes(x, ids, count), 1).astype(x.dtype), _sum(x, ids, count)

    def careful() -> jax.Array:
        return jnp.where(jnp.isfinite(total), total / sizes, regrow(_sum(x / HEADROOM, ids, count) / sizes))

    return plain_or_careful(jnp.isfinite(total), total / sizes, careful)


@_mean.defjvp
def _mean_jvp(count: int, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[jax.Array, jax.Array]:
    x, ids = primals
    out = _mean(x, ids, count)
    share = _carry_nans(out) / jnp.maximum(_sizes(x, ids, count), 1).astype(x.dtype)
    return out, jax.ops.segment_sum(tangents[0], ids, count) * share


def _carry_nans(out: jax.Array) -> jax.Array:
    """Return the factor that takes each segment's NaN into its gradient, except for the spare one."""
    return nan_or_one(out).at[-1].set(1)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _extreme(x: jax.Array, ids: jax.Array, count: int, largest: bool) -> jax.Array:
    return (jax.ops.segment_max if largest else jax.ops.segment_min)(x, ids, count)


@_extreme.defjvp
def _extreme_jvp(
    count: int, largest: bool, primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[jax.Array, jax.Array]:
    x, ids = primals
    out = _extreme(x, ids, count, largest)
    # Beside a NaN every element ties.
    tied = ~(x < _spread(out, ids) if largest else x > _spread(out, ids))
    ties = jax.ops.segment_sum(tied.astype(jnp.int32), ids, count)
    share = _carry_nans(out) / jnp.maximum(ties, 1).astype(x.dtype)
    return out, jax.ops.segment_sum(jnp.where(tied, tangents[0], 0), ids, count) * share


def _max(x: jax.Array, ids: jax.Array, count: int) -> jax.Array:
    return _extreme(x, ids, count, True)


def _min(x: jax.Array, ids: jax.Array, count: int) -> jax.Array:
    return _extreme(x, ids, count, False)


def _kept(x: jax.Array, ids: jax.Array, count: int) -> jax.Array:
    return jnp.expand_dims(ids < count - 1, range(1, x.ndim)) & (x != -jnp.inf)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _softmax(x: jax.Array, ids: jax.Array, count: int) -> jax.Array:
    top = jax.ops.segment_max(lax.stop_gradient(x), ids, count)
    terms = lax.exp(x - _spread(jnp.where(jnp.isfinite(top), top, 0), ids))
    total = _sum(terms, ids, count)
    return jnp.where(_kept(x, ids, count), terms / _spread(jnp.where(total == 0, 1, total), ids), 0)


@_softmax.defjvp
def _softmax_jvp(
    count: int, primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[jax.Array, jax.Array]:
    x, ids = primals
    p, kept = _softmax(x, ids, count), _kept(x, ids, count)
    weighted = p * jnp.where(kept, tangents[0], 0)
    return p, jnp.where(kept, weighted - p * _spread(jax.ops.segment_sum(weighted, ids, count), ids), 0)
