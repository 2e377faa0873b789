"""Compiles and runs the small functions that a replay from the host is made of.

Each is compiled once for all operations with the same parameters, shapes and shardings. Inside a `shard_map`
each is mapped on its own, so that the host can look between any two.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from stablenum._jaxpr.evaluate import bind_varying, mapped_axes, unnamed_axes
from stablenum._jaxpr.nodes import Node
from stablenum._mesh import largest, spread_like, vary, varying_axes, with_sharding
from stablenum._replay.host.shardings import Shardings
from stablenum._replay.rules import Signature

Kernel = Callable[..., Any]  # Takes one hashable argument, then pytrees of arrays.
# Compiling is most of a replay's time, and one operation gains little from optimization.
_QUICK_ON_CPU = {"xla_backend_optimization_level": 1, "xla_disable_hlo_passes": "constant_folding"}


@functools.partial(jax.tree_util.register_dataclass, data_fields=["stacked"], meta_fields=["axes"])
@dataclasses.dataclass(frozen=True)
class Shards:
    """A value inside `shard_map` that differs along the mesh `axes`. Its shards are stacked on a new axis."""

    stacked: jax.Array
    axes: tuple[Any, ...]


@functools.partial(jax.tree_util.register_dataclass, data_fields=["element"], meta_fields=["aval"])
@dataclasses.dataclass(frozen=True)
class Filled:
    """An array like `aval` with one `element` throughout. Only kernels spell it out."""

    element: np.generic
    aval: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ForHost:
    """A result that is the same on all shards, and comes back as a plain array."""

    array: jax.Array


@dataclasses.dataclass(frozen=True)
class Region:
    """The inside of a `shard_map`."""

    mesh: Any
    axes: tuple[Any, ...]
    check_vma: bool

    @classmethod
    def of(cls, node: Node) -> Region:
        return cls(node.eqn.params["mesh"], mapped_axes(node), node.eqn.params["check_vma"])

    def run(self, fn: Callable[..., Any], args: Any, in_specs: Any = None, out_specs: Any = None) -> Any:
        """Maps `fn(*args)`. Where no specs are given, the values are `Shards` or the same on all shards."""

        def local(*given: Any) -> Any:
            return fn(
                *jax.tree.map(lambda x: x.stacked[0] if _is_shards(x) else x, given, is_leaf=_is_shards)
            )

        if in_specs is None:
            in_specs = jax.tree.map(
                lambda x: _spec(x.axes if _is_shards(x) else ()), args, is_leaf=_is_shards
            )
        mapped = functools.partial(
            jax.shard_map,
            mesh=self.mesh,
            in_specs=in_specs,
            axis_names=set(self.axes),
            check_vma=self.check_vma,
        )
        if out_specs is not None:
            return mapped(local, out_specs=out_specs)(*args)

        # The specs are needed before the results are known, so there is a list for each that they could have.
        subsets = [axes for n in range(len(self.axes) + 1) for axes in itertools.combinations(self.axes, n)]
        traced: dict[str, Any] = {}

        def sorted_by_spec(*given: Any) -> list[list[jax.Array]]:
            leaves, traced["tree"] = jax.tree.flatten(local(*given), is_leaf=lambda x: isinstance(x, ForHost))
            traced["axes"] = list(map(self._varying, leaves))
            pairs = list(zip(leaves, traced["axes"], strict=True))
            return [[x[None] if axes else x for x, own in pairs if own == axes] for axes in subsets]

        lists = dict(
            zip(subsets, mapped(sorted_by_spec, out_specs=list(map(_spec, subsets)))(*args), strict=True)
        )
        leaves = [Shards(lists[axes].pop(0), axes) if axes else lists[()].pop(0) for axes in traced["axes"]]
        return jax.tree.unflatten(traced["tree"], leaves)

    def _varying(self, x: jax.Array | ForHost) -> tuple[Any, ...]:
        if isinstance(x, ForHost):
            return ()
        return tuple(axis for axis in self.axes if not self.check_vma or axis in varying_axes(x))


def _is_shards(x: object) -> bool:
    return isinstance(x, Shards)


def _spec(axes: tuple[Any, ...]) -> PartitionSpec:
    return PartitionSpec(axes) if axes else PartitionSpec()


def enter(static: tuple[Region, PartitionSpec], value: jax.Array, tag: jax.Array | None) -> Any:
    """Takes an operand of a `shard_map` inside."""
    region, spec = static
    whole = tag is not None and tag.shape != jax.numpy.shape(value)  # A coarse tag.
    return region.run(lambda *pair: pair, (value, tag), (spec, PartitionSpec() if whole else spec))


def leave(static: tuple[Region, PartitionSpec, bool], value: Any, tag: Any) -> Any:
    """Brings a result of a `shard_map` outside. A coarse tag becomes the largest of any shard."""
    region, spec, coarse = static
    axes = region.axes if coarse else unnamed_axes(spec, region.axes)
    specs = spec, PartitionSpec() if coarse else spec
    return region.run(lambda x, tag: (x, largest(tag, axes)), (value, tag), out_specs=specs)


def apply(signature: Signature, *values: jax.Array) -> list[jax.Array]:
    with signature.eqn.ctx.manager:
        return bind_varying(signature.eqn, values)


def _apply(static: tuple[Signature, jax.NamedSharding | None], *values: jax.Array) -> list[jax.Array]:
    signature, sharding = static
    return [with_sharding(out, sharding) if sharding else out for out in apply(signature, *values)]


def _spelt_out(x: Any) -> Any:
    return vary(spread_like(x.element, x.aval), x.aval.mat.varying) if isinstance(x, Filled) else x


def _build(
    fn: Kernel, static: Hashable, region: Region | None, agreed: bool, options: tuple[tuple[str, Any], ...]
) -> Callable[..., Any]:
    def bound(*args: Any) -> Any:
        return fn(static, *jax.tree.map(_spelt_out, args, is_leaf=lambda x: isinstance(x, Filled)))

    def kernel(anchor: jax.Array | None, *args: Any) -> Any:
        return (
            region.run(bound, args, out_specs=PartitionSpec() if agreed else None) if region else bound(*args)
        )

    return jax.jit(kernel, keep_unused=True, compiler_options=dict(options))


_shared = functools.lru_cache(maxsize=4096)(_build)


def _zero_on(sharding: jax.NamedSharding) -> jax.Array:
    return jax.make_array_from_callback((), sharding, lambda _: np.zeros((), np.int8))


class Kernels:
    """The kernels of one step, compiled with its `compiler_options`."""

    def __init__(self, compiler_options: Mapping[str, Any]) -> None:
        quick = _QUICK_ON_CPU if jax.default_backend() == "cpu" else {}
        self._options = tuple({**quick, **compiler_options}.items())
        self._loop_options = tuple(compiler_options.items())
        self._built: dict[Hashable, Callable[..., Any]] = {}
        self._anchor: jax.Array | None = None
        self._shardings = Shardings(())

    def beside(self, arrays: Sequence[Any]) -> Kernels:
        """Returns these kernels, run on the devices of `arrays` even where they read none of them."""
        placed = copy.copy(self)
        placed._shardings = Shardings(arrays)
        shardings = [x.sharding for x in arrays if getattr(x, "committed", False)]
        if named := [s for s in shardings if isinstance(s, jax.NamedSharding)]:
            placed._anchor = _zero_on(jax.NamedSharding(named[0].mesh, PartitionSpec()))
        elif shardings and len(devices := shardings[0].device_set) == 1:
            placed._anchor = jax.device_put(np.int8(0), *devices)
        return placed

    def get(
        self, fn: Kernel, static: Hashable, region: Region | None, agreed: bool = False
    ) -> Callable[..., Any]:
        """With `agreed`, the results must be the same on all shards, and come back as plain arrays."""
        key = fn, static, region, agreed
        if (kernel := self._built.get(key)) is None:
            kernel = self._built[key] = _shared(*key, self._options)
        return functools.partial(kernel, self._anchor)

    def apply(
        self, node: Node, signature: Signature, region: Region | None, values: Sequence[Any]
    ) -> list[Any]:
        """Runs one operation."""
        eqn, sharding = node.eqn, None
        if len(eqn.outvars) == 1 and not region:
            sharding = self._shardings.guess(eqn.outvars[0].aval, [atom.aval for atom in eqn.invars], values)
        outs = self.get(_apply, (signature, sharding), region)(*values)
        self._shardings.learn(outs)
        return outs

    def get_loop(
        self, fn: Kernel, static: Hashable, region: Region | None, agreed: bool = False
    ) -> Callable[..., Any]:
        """A loop is fully optimized, and is not shared with other steps, which would keep this one alive."""
        key = fn, static, region, agreed
        if key not in self._built:
            self._built[key] = _build(*key, self._loop_options)
        return functools.partial(self._built[key], self._anchor)
