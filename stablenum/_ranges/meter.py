"""Runs single operations and brings their tallies to the host, with as few executables as it can.

Compiling is most of what `ranges` costs, and a tally takes five times as long to compile as an operation.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from stablenum._jaxpr.nodes import Node
from stablenum._jaxpr.sites import holds_floats
from stablenum._mesh import manual_axes
from stablenum._primitives import Kind
from stablenum._ranges import probe, tally
from stablenum._ranges.probe import Probe
from stablenum._ranges.tally import Tally
from stablenum._replay.host.kernels import Kernel, Kernels, Region, Shards
from stablenum._replay.rules import Signature

# Up to these numbers of elements, optimizing a kernel takes longer than it could save.
_SMALL_OPERATION, _SMALL_TALLY = 1 << 16, 1 << 12
_PADDED_SIZES = (_SMALL_TALLY, 1 << 15)
_UNOPTIMIZED_ON_CPU = {"xla_backend_optimization_level": 0}


def _flat(_: None, x: jax.Array) -> jax.Array:
    return jnp.ravel(x)


def _padded(x: Any, size: int) -> np.ndarray:
    """Pads a small array on the host. On the device, each shape would cost a compilation."""
    dtype = jax.typeof(x).dtype
    values = np.asarray(x, dtype).ravel()
    padded = np.zeros(size, dtype if dtype.itemsize >= 4 else np.float32)
    padded[: values.size] = values
    return padded


def _plain_tally(_: None, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    found = tally.of_array(x).over_shards(manual_axes())
    return found.largest, found.counts


def _full_tally(each: Probe, operands: list[jax.Array], out: jax.Array) -> Tally:
    return probe.measure(each, operands, out).over_shards(manual_axes())


class Meter:
    """The kernels of one run.

    Attributes:
      region: the `shard_map` that the run is in.
    """

    def __init__(self, compiler_options: Mapping[str, Any], arrays: Sequence[Any] | None) -> None:
        """With no `arrays`, each kernel runs on the device of its operands."""
        self.kernels = Kernels(compiler_options).beside(arrays or ())
        quick = _UNOPTIMIZED_ON_CPU if jax.default_backend() == "cpu" else {}
        self._unoptimized = Kernels({**quick, **compiler_options}).beside(arrays or ())
        self.region: Region | None = None
        self._on_one_device = self if arrays is None else Meter(compiler_options, None)

    def compute(self, fn: Kernel, static: Any, *args: Any, small: bool = False) -> Any:
        return (self._unoptimized if small else self.kernels).get(fn, static, self.region)(*args)

    def read(self, fn: Kernel, static: Any, *args: Any, small: bool = False) -> Any:
        """Returns to the host a few numbers that are the same on all shards."""
        kernel = (self._unoptimized if small else self.kernels).get(fn, static, self.region, agreed=True)
        return jax.tree.map(np.asarray, kernel(*args))

    def apply(self, node: Node, signature: Signature, operands: list[Any]) -> list[Any]:
        sizes = (atom.aval.size for atom in (*node.eqn.invars, *node.eqn.outvars))
        small = node.op.kind is not Kind.OPAQUE and max(sizes, default=0) <= _SMALL_OPERATION
        return (self._unoptimized if small else self.kernels).apply(node, signature, self.region, operands)

    def tally(self, x: Any) -> Tally:
        """Arrays of one size share a kernel, whatever their shapes, and small ones are padded to one size."""
        is_whole = _is_whole(x)
        if is_whole and self is not self._on_one_device:
            with jax.set_mesh(None):
                return self._on_one_device.tally(_one_copy(x))
        size, padding = np.size(x.stacked if isinstance(x, Shards) else x), 0
        if is_whole and size <= _PADDED_SIZES[-1]:
            padding = next(padded for padded in _PADDED_SIZES if size <= padded) - size
            x = _padded(x, size + padding)
        elif _flattens_in_place(x):
            x = self.compute(_flat, None, x, small=True)
        largest, counts = self.read(_plain_tally, None, x, small=size <= _SMALL_TALLY)
        if padding:
            counts = counts.copy()
            counts[tally.ZERO] -= padding * (2 if jnp.iscomplexobj(x) else 1)
        return Tally(largest, largest, np.zeros(0, np.int32), counts)

    def measure(self, each: Probe, operands: list[Any], out: Any) -> Tally:
        """The operands are read too only if the result may have overflowed, underflowed or met a mask."""
        found, op = self.tally(out), each.op
        has_left_the_range = (op.grows or op.log2_size) and (
            found.counts[tally.INFINITE]
            or found.counts[tally.NAN]
            or (each.recomputes and tally.as_float(found.largest) == float(jnp.finfo(each.dtype).max))
        )
        if (
            each.floor <= tally.as_float(found.largest)
            or has_left_the_range
            or (found.counts[tally.ZERO] and self._may_underflow(each, operands))
        ):
            return self.read(_full_tally, each, operands, out)
        return found

    def _may_underflow(self, each: Probe, operands: list[Any]) -> bool:
        """A true result is monotonic in each operand's magnitude, so the extremes of those bound it."""
        op, eqn = each.op, each.signature.eqn
        if op.kind is Kind.PRODUCT:
            return each.recomputes
        if not op.underflows or op.log2_size is None:
            return op.underflows
        if not all(holds_floats(atom.aval) for atom in eqn.invars):
            return not op.copies  # A cast of an integer cannot, and a power with one can.
        extremes = [self._extremes(x, atom.aval.dtype) for x, atom in zip(operands, eqn.invars, strict=True)]
        corners = itertools.product(*extremes)
        least = min((op.log2_size(*corner, **eqn.params) for corner in corners), default=math.inf)
        rounds_in_place = op.copies and eqn.invars[0].aval.dtype == each.dtype  # As `reduce_precision` does.
        return least < jnp.finfo(each.dtype).minexp or rounds_in_place

    def _extremes(self, x: Any, dtype: np.dtype) -> list[float]:
        """Returns bounds on the nonzero elements of either sign."""
        if isinstance(x, jax.Array | Shards) or np.ndim(x):
            found = self.tally(x)
            exponents = np.flatnonzero(found.counts[tally.FIRST_EXPONENT :]) + tally.lowest_exponent(dtype)
            sizes = [2.0 ** (int(e) - 1) for e in exponents[:1]] + [tally.as_float(found.largest)]
        else:
            sizes = [abs(complex(x))]
        return [sign * size for size in sizes if size for sign in (1, -1)]


def _is_whole(x: Any) -> bool:
    """Tells whether each device has all of `x`."""
    return x.is_fully_replicated if isinstance(x, jax.Array) else not isinstance(x, Shards)


def _one_copy(x: Any) -> Any:
    return x.addressable_data(0) if isinstance(x, jax.Array) else x


def _flattens_in_place(x: Any) -> bool:
    """Tells whether flattening `x` is of use, and moves nothing from one device to another."""
    array = x.stacked if isinstance(x, Shards) else x
    if not isinstance(array, jax.Array):
        return np.ndim(array) != 1
    first = 1 + isinstance(x, Shards)
    return array.ndim != first and array.sharding.shard_shape(array.shape)[first:] == array.shape[first:]
