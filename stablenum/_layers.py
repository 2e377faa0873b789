"""What the Linen and the NNX layers compute, apart from where they keep their variables."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from stablenum._dtypes import as_array, upcast, working_dtype
from stablenum._normalization import BatchStats, along_features, element_mask, hashable, split_axes
from stablenum._ops.arguments import Axes, canonical_axes, check_range
from stablenum._ops.pooling import Pool
from stablenum._standardize import Affine, standardize, standardize_with, update_running

# A `layer` is a Flax module of either kind: both spell their options alike.
Layer = Any
Parameters = tuple[jax.Array | None, jax.Array | None]


def feature_shape(x: jax.Array, axes: Any, name: str) -> tuple[int, ...]:
    """Return the shape of a variable that has one value for each feature."""
    return tuple(x.shape[a] for a in _axes(axes, x.ndim, name))


def batch_norm_layer(
    layer: Layer,
    x: jax.Array,
    parameters: Parameters,
    mask: ArrayLike | None,
    stats: BatchStats,
    *,
    training: bool,
    across_shards: bool = True,
) -> tuple[jax.Array, BatchStats]:
    """Return the output of a `BatchNorm` and its next statistics."""
    check_range("momentum", layer.momentum, 0, 1)
    features, others = split_axes(_axes(layer.axis, x.ndim, "axis"), x.ndim)
    mean, var = (along_features(name, s, x.shape, features) for name, s in stats._asdict().items())
    arguments = _arguments(layer, x, parameters, mask, features)
    if training:
        y, batch = standardize(*arguments, _pool(layer, others) if across_shards else Pool(others))
        stats = BatchStats(*update_running(*stats, batch, layer.momentum, 1 - layer.momentum, unbiased=False))
    else:
        y = standardize_with(*arguments, mean, var)
    return _output(layer, y, x, parameters), stats


def layer_norm_layer(
    layer: Layer, x: jax.Array, parameters: Parameters, mask: ArrayLike | None, *, centre: bool
) -> jax.Array:
    """Return the output of a `LayerNorm`, or without `centre` that of an `RMSNorm`."""
    arguments = _arguments(layer, x, parameters, mask, _axes(layer.feature_axes, x.ndim, "feature_axes"))
    pool = _pool(layer, _axes(layer.reduction_axes, x.ndim, "reduction_axes"))
    return _output(layer, standardize(*arguments, pool, centre)[0], x, parameters)


def group_norm_layer(
    layer: Layer, x: jax.Array, parameters: Parameters, mask: ArrayLike | None, groups: int
) -> jax.Array:
    """Return the output of a `GroupNorm`."""
    last = x.ndim - 1
    given = (*range(1, last), -1) if layer.reduction_axes is None else layer.reduction_axes
    axes = _axes(given, x.ndim, "reduction_axes")
    if last not in axes:
        raise ValueError(
            f"`reduction_axes` must include the last axis, which holds the groups, got {given!r}."
        )

    def split(v: jax.Array) -> jax.Array:
        channels = v.shape[-1]
        return v.reshape(*v.shape[:-1], *((1, 1) if channels == 1 else (groups, channels // groups)))

    *arrays, epsilon = _arguments(layer, x, parameters, mask, (last,))
    y, _ = standardize(*jax.tree.map(split, arrays), epsilon, _pool(layer, (*axes[:-1], last + 1)))
    return _output(layer, y.reshape(x.shape), x, parameters)


def count_groups(channels: int, num_groups: int | None, group_size: int | None) -> int:
    """Check a `GroupNorm`'s two ways to give its groups, and return their number."""
    if (num_groups is None) == (group_size is None):
        raise ValueError(
            f"Exactly one of `num_groups` and `group_size` must be None, got {num_groups} and {group_size}. "
            "`num_groups` is 32 unless you pass it."
        )
    name, size = ("num_groups", num_groups) if group_size is None else ("group_size", group_size)
    if size is None or size <= 0 or channels % size:
        raise ValueError(f"`{name}` must be a positive divisor of the {channels} channels, got {size}.")
    return size if group_size is None else channels // size


def _axes(axes: Any, ndim: int, name: str) -> Axes:
    """Flax takes any iterable of axes, in any order and with repeats."""
    listed = hashable(list(axes)) if isinstance(axes, set | frozenset) else hashable(axes)
    each = listed if isinstance(listed, tuple) else (listed,)
    return tuple(sorted({a for axis in each for a in canonical_axes(axis, ndim, name)}))


def _pool(layer: Layer, axes: Axes) -> Pool:
    return Pool(axes, hashable(layer.axis_name), hashable(layer.axis_index_groups))


def _arguments(
    layer: Layer, x: jax.Array, parameters: Parameters, mask: ArrayLike | None, features: Axes
) -> tuple[jax.Array, jax.Array | None, Affine, ArrayLike]:
    """Return the leading arguments of `standardize` and `standardize_with`."""
    check_range("epsilon", layer.epsilon, 0)
    x = as_array("x", x)
    named = zip(Affine._fields, parameters, strict=True)
    affine = Affine(*(p if p is None else along_features(name, p, x.shape, features) for name, p in named))
    dtype = working_dtype(x.dtype, jax.dtypes.canonicalize_dtype(layer.dtype or x.dtype))
    return upcast(x, dtype), element_mask(mask, x.shape), affine, layer.epsilon


def _output(layer: Layer, y: jax.Array, x: jax.Array, parameters: Parameters) -> jax.Array:
    if layer.dtype is None:
        dtype = jnp.result_type(x, *(p for p in parameters if p is not None))
        return y.astype(dtype if jnp.issubdtype(dtype, jnp.inexact) else jnp.float32)
    if not jnp.issubdtype(layer.dtype, jnp.inexact):
        raise ValueError(f"`dtype` must be a float or complex dtype or None, got {jnp.dtype(layer.dtype)}.")
    return y.astype(layer.dtype)
