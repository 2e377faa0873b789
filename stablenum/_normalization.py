"""Batch normalization as a pure function."""

from __future__ import annotations

import operator
from collections.abc import Hashable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from stablenum._dtypes import as_array, check_real, promote
from stablenum._ops.arguments import Axes, align, canonical_axes, check_range, check_shape
from stablenum._ops.pooling import Pool, keep
from stablenum._standardize import Affine, standardize, standardize_with, update_running


class BatchStats(NamedTuple):
    """The running statistics of `batch_norm`.

    Attributes:
      mean: The mean of each feature.
      var: The variance of each feature.
    """

    mean: jax.Array
    var: jax.Array


def init_batch_stats(features: int | tuple[int, ...]) -> BatchStats:
    """Make the statistics that `batch_norm` starts from.

    Args:
      features: The length of the feature axis, or the lengths of several.

    Returns:
      Means of 0 and variances of 1, in float32.

    Examples:
      >>> import stablenum as sn
      >>> sn.init_batch_stats(2).var.tolist()
      [1.0, 1.0]
    """
    shape = features if isinstance(features, tuple) else (features,)
    if not all(hasattr(size, "__index__") and operator.index(size) >= 0 for size in shape):
        raise ValueError(f"`features` must be a non-negative integer or a tuple of them, got {features!r}.")
    return BatchStats(jnp.zeros(shape, jnp.float32), jnp.ones(shape, jnp.float32))


def batch_norm(
    x: ArrayLike,
    stats: BatchStats,
    training: bool = True,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    axis: int | tuple[int, ...] = -1,
    momentum: ArrayLike = 0.99,
    epsilon: ArrayLike = 1e-5,
    mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
    unbiased: bool = False,
) -> tuple[jax.Array, BatchStats]:
    """Normalize each feature over the batch, and update the running statistics.

    The variance is never negative, is exactly 0 for a constant feature, and keeps its digits beside a
    large mean. The statistics stay finite: a feature with no element, or whose batch moments are not
    finite, keeps its old ones. A NaN in `x` still shows in `y`.

    Args:
      x: A real array of any rank.
      stats: The running statistics, from `init_batch_stats` or the last call.
      training: Whether to normalize by the batch's own statistics and update `stats`, or by `stats`.
      scale: A factor for each feature.
      bias: An offset for each feature.
      axis: The feature axis, or several. All the others are reduced.
      momentum: The share of the old statistics that stays, as in Flax. PyTorch's is `1 - momentum`.
      epsilon: Added to the variance. With 0, a constant feature gives `bias`.
      mask: Broadcasts to `x`. An element where it is zero or false does not count and gets a zero
        gradient, whatever it holds; `y` is unspecified there.
      axis_name: A mapped axis, or a tuple of them, to pool the batch over. Each shard weighs as much as
        it has elements.
      unbiased: Whether to store the `n - 1` variance, as PyTorch does. A feature with one element then
        keeps its stored variance.

    Returns:
      `y` in the shape and dtype of `x`, and the new statistics in the dtype of `stats`.

    Examples:
      >>> import jax.numpy as jnp, stablenum as sn
      >>> x = jnp.array([[1.0, 7.0], [5.0, 7.0]])
      >>> y, stats = sn.batch_norm(x, sn.init_batch_stats(2), momentum=0.5, epsilon=0.0)
      >>> y.round(4).tolist(), stats.var.tolist()
      ([[-1.0, 0.0], [1.0, 0.0]], [2.5, 0.5])
    """
    (x,), result = promote(x=x)
    features, others = split_axes(axis, x.ndim)
    check_range("momentum", momentum, 0, 1)
    check_range("epsilon", epsilon, 0)
    for name, flag in (("training", training), ("unbiased", unbiased)):
        if isinstance(flag, jax.core.Tracer):
            raise TypeError(f"`{name}` must be a static bool, got a traced {flag.dtype}: mark it static.")
    if not isinstance(stats, BatchStats):
        raise TypeError(f"`stats` must be a BatchStats from init_batch_stats, got a {type(stats).__name__}.")

    def spread(name: str, p: ArrayLike) -> jax.Array:
        check_real(name, as_array(name, p))
        return along_features(name, p, x.shape, features)

    mean, var = spread("stats.mean", stats.mean), spread("stats.var", stats.var)
    message = f"`stats` must hold floats, got {mean.dtype} and {var.dtype}"
    chex.assert_type([mean, var], float, custom_message=message, include_default_message=False)
    affine = Affine(*(p if p is None else spread(name, p) for name, p in (("scale", scale), ("bias", bias))))
    kept = element_mask(mask, x.shape)
    if training:
        y, batch = standardize(keep(kept, x), kept, affine, epsilon, Pool(others, hashable(axis_name)))
        stats = BatchStats(
            *update_running(stats.mean, stats.var, batch, momentum, 1 - momentum, bool(unbiased))
        )
    else:
        y = standardize_with(keep(kept, x), kept, affine, epsilon, mean, var)
    return result.strong.cast(keep(kept, y)), stats


def split_axes(axis: int | tuple[int, ...], ndim: int) -> tuple[Axes, Axes]:
    """Return the feature axes in ascending order, and the others."""
    if axis is None:
        raise TypeError("`axis` must be a static integer or a tuple of them, got None.")
    features = tuple(sorted(canonical_axes(axis, ndim)))
    return features, tuple(a for a in range(ndim) if a not in features)


def along_features(name: str, p: ArrayLike, shape: tuple[int, ...], features: Axes) -> jax.Array:
    """Lay one value for each feature along the feature axes of `shape`."""
    p = as_array(name, p)
    check_shape(name, p, tuple(shape[a] for a in features), f"axes {features} of an input of shape {shape}")
    return jnp.expand_dims(p, [a for a in range(len(shape)) if a not in features])


def element_mask(mask: ArrayLike | None, shape: tuple[int, ...]) -> jax.Array | None:
    """Return `mask` as booleans with the rank of `shape`."""
    return None if mask is None else align("mask", as_array("mask", mask).astype(bool), shape)


def hashable(names: Any) -> Any:
    """Turn nested lists of axis names or indices into tuples, which `jax.jit` can take as static."""
    if isinstance(names, np.ndarray):
        names = names.tolist()
    return tuple(map(hashable, names)) if isinstance(names, list | tuple | range) else names
