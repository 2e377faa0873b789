"""Helpers for code that may run inside `shard_map` or `pmap`, or on explicitly sharded arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax import lax


def manual_axes() -> tuple[Any, ...]:
    """Returns the mesh axes over which the calling code is mapped."""
    return tuple(jax.sharding.get_abstract_mesh().manual_axes)


def varying_axes(x: Any) -> frozenset[Any]:
    return jax.typeof(x).mat.varying


def vary(tree: Any, axes: Iterable[Any] | None = None) -> Any:
    """Types each leaf as different on every shard, so that loop carries and branches agree."""
    if not (axes := manual_axes() if axes is None else tuple(axes)):
        return tree

    def cast(x: Any) -> Any:
        missing = tuple(axis for axis in axes if axis not in varying_axes(x))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(cast, tree)


def vary_alike(x: Any, y: Any) -> tuple[Any, Any]:
    return vary((x, y), varying_axes(x) | varying_axes(y))


def largest(tree: Any, axes: tuple[Any, ...]) -> Any:
    """Takes each leaf's maximum over the shards along `axes`, which may be none."""
    return lax.pmax(vary(tree), axes) if axes else tree


def on_any_shard(flag: jax.Array) -> jax.Array:
    """Makes a decision that all shards take alike, as they must where a branch holds collectives."""
    axes = manual_axes()
    return largest(flag.astype(np.int32), axes) > 0 if axes else flag


def sum_over_shards(tree: Any) -> Any:
    axes = manual_axes()
    return lax.psum(vary(tree), axes) if axes else tree


def spread_like(x: Any, like: Any, dims: tuple[int, ...] | None = None) -> jax.Array:
    """Broadcasts `x` to the shape and the explicit sharding of `like`, an array or an abstract value."""
    have = jax.typeof(x)
    want = like if isinstance(like, jax.core.ShapedArray) else jax.typeof(like)
    if have.shape == want.shape and have.sharding.spec == want.sharding.spec and isinstance(x, jax.Array):
        return x
    if dims is None:
        dims = tuple(range(want.ndim - have.ndim, want.ndim))
    if not any(want.sharding.spec) and not any(have.sharding.spec):
        return lax.broadcast_in_dim(x, want.shape, dims)
    if have.shape == want.shape:
        return jax.sharding.reshard(x, want.sharding)
    return lax.broadcast_in_dim(x, want.shape, dims, out_sharding=want.sharding)


def on_device(x: jax.Array) -> jax.Array:
    """Returns `x` where it can be computed with, which an array that was offloaded to the host is not."""
    space = jax.memory.Space
    return jax.device_put(x, space.Device) if jax.typeof(x).memory_space == space.Host else x


def reduced(x: jax.Array) -> jax.Array:
    """Finishes a sum that the mesh has left unreduced. Only linear operations accept such an array."""
    sharding = jax.typeof(x).sharding
    if not (sharding.spec.unreduced or sharding.spec.reduced):
        return x
    return jax.sharding.reshard(x, sharding.update(spec=jax.P(*sharding.spec.partitions)))


def with_sharding(x: jax.Array, sharding: jax.NamedSharding) -> jax.Array:
    """Does what an inner `jit` does with one of its shardings. Only the outermost heeds a memory kind."""
    place = jax.sharding.reshard if sharding.mesh.explicit_axes else lax.with_sharding_constraint
    return place(x, jax.NamedSharding(sharding.mesh, sharding.spec))


def shared_mesh(arrays: Iterable[Any]) -> jax.sharding.Mesh | None:
    """Returns the mesh of these arrays if several processes hold them. All of those must then act alike."""
    spread = (x.sharding for x in arrays if isinstance(x, jax.Array) and not x.is_fully_addressable)
    return next((getattr(sharding, "mesh", None) for sharding in spread), None)


def on_any_process(flag: bool, mesh: jax.sharding.Mesh) -> bool:
    """Tells whether any process of the mesh has passed True. Each of them must call this."""
    sharding = jax.NamedSharding(mesh, jax.P(mesh.axis_names))
    return bool(jax.make_array_from_callback((mesh.size,), sharding, lambda _: np.array([flag])).any())


def over_replicas(tree: Any, combine: Callable[..., jax.Array], beside: Iterable[Any] = ()) -> Any:
    """Combines the copies of replicated values. They differ after a `shard_map` that wrongly claims not.

    The mesh is that of `tree`, or else of the arrays `beside` it.
    """
    meshes = (jax.typeof(x).sharding.mesh for x in (*jax.tree.leaves(tree), *beside))
    if (mesh := next((mesh for mesh in meshes if mesh.size > 1), None)) is None or mesh.manual_axes:
        return tree
    each = functools.partial(jax.tree.map, lambda x: combine(x, mesh.axis_names))
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(each, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)(tree)
