"""A `shard_map` on one device: each mesh axis becomes an axis of `vmap`.

The float64 run takes place on the host, which has one device however many the step uses. JAX's own batching
rules for collectives lack groups and partial permutations, so each is written here as a gather.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from stablenum._jaxpr.nodes import Node, Value

_REDUCTIONS: dict[str, Callable[..., jax.Array]] = {"psum": jnp.sum, "pmax": jnp.max, "pmin": jnp.min}


def _names(entry: Any) -> tuple[Any, ...]:
    return entry if isinstance(entry, tuple) else () if entry is None else (entry,)


def _gathered(x: Value, axes: Sequence[Any]) -> jax.Array:
    """Stacks all shards' values on a new first axis."""
    x = jnp.asarray(x)[None]
    for axis in reversed(axes):
        x = jnp.concatenate(lax.all_gather(x, axis))
    return x


def _block(x: Value, dim: int, index: Value, count: int) -> jax.Array:
    size = x.shape[dim] // count
    return lax.dynamic_slice_in_dim(x, index * size, size, dim)


def own_block(x: Value, spec: PartitionSpec, axes: tuple[Any, ...]) -> Value:
    """Returns this shard's part of an operand. Of a sum that is yet to be finished, the first has all."""
    for dim, entry in enumerate(spec.partitions):
        if names := tuple(name for name in _names(entry) if name in axes):
            x = _block(x, dim, lax.axis_index(names), lax.axis_size(names))
    return jnp.where(lax.axis_index(tuple(spec.unreduced)) == 0, x, 0) if spec.unreduced else x


def whole(x: Value, spec: PartitionSpec, axes: tuple[Any, ...]) -> Value:
    """Puts a result together from all shards."""
    for dim, entry in enumerate(spec.partitions):
        if names := [name for name in _names(entry) if name in axes]:
            x = jnp.concatenate(_gathered(x, names), dim)
    return _gathered(x, tuple(spec.unreduced)).sum(0) if spec.unreduced else x


def _kind(node: Node) -> str:
    return node.name.removeprefix("unreduced_").removesuffix("_invariant").removesuffix("_reduced")


def is_collective(node: Node) -> bool:
    return _kind(node) in (
        *_REDUCTIONS,
        "all_gather",
        "reduce_scatter",
        "all_to_all",
        "ppermute",
        "pbroadcast",
    )


def collective(node: Node, x: Value) -> jax.Array:
    kind, params = _kind(node), node.eqn.params
    axes = _names(params.get("axes", params.get("axis_name")))
    names = tuple(axis for axis in axes if not isinstance(axis, int))
    stack, index = _gathered(x, names), lax.axis_index(names) if names else 0
    if groups := params.get("axis_index_groups"):
        group, index = jnp.divmod(jnp.asarray(np.argsort(np.ravel(groups)))[index], len(groups[0]))
        stack = stack[jnp.asarray(groups)[group]]
    if kind in _REDUCTIONS:
        return _REDUCTIONS[kind](stack, (0, *(axis + 1 for axis in axes if axis not in names)))
    if kind == "all_gather":
        return (jnp.concatenate if params["tiled"] else jnp.stack)(stack, params["all_gather_dimension"])
    if kind == "reduce_scatter":
        part = _block(stack.sum(0), params["scatter_dimension"], index, len(stack))
        return part.reshape(node.eqn.outvars[0].aval.shape)
    if kind == "all_to_all":
        return jnp.concatenate(
            _block(stack, params["split_axis"] + 1, index, len(stack)), params["concat_axis"]
        )
    if kind == "pbroadcast":
        return stack[params["source"]]
    senders = {to: sender for sender, to in params["perm"]}
    sender = jnp.asarray([senders.get(to, len(stack)) for to in range(len(stack))])[index]
    return stack.at[sender].get(mode="fill", fill_value=0)
