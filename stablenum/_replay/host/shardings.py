"""Shards the result of an operation that runs alone, as XLA would have from the operations around it.

The cotangent of a mean is a broadcast scalar. In the step, XLA shards it like the activation that it meets.
Alone, it would land whole on every device. Any sharding gives the same values, so a guess is safe.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import jax

from stablenum._jaxpr.nodes import Aval, Value

_LARGE = 1 << 16  # Elements. In a smaller array, an axis of the batch's length is likely a coincidence.


class Shardings:
    """Remembers how the arrays of one run were split over the mesh's automatic axes."""

    def __init__(self, arrays: Iterable[Value]) -> None:
        self._by_shape: dict[tuple[int, ...], jax.NamedSharding] = {}
        self._by_length: dict[int, tuple[Any, Any]] = {}  # The mesh, and its axes for a length.
        self.learn(arrays)

    def learn(self, arrays: Iterable[Value]) -> None:
        for x in arrays:
            if _is_split(x) and x.shape not in self._by_shape and not x.sharding.mesh.explicit_axes:
                self._by_shape[x.shape] = jax.NamedSharding(x.sharding.mesh, x.sharding.spec)
                for length, axes in zip(x.shape, x.sharding.spec, strict=False):
                    if axes:
                        self._by_length.setdefault(length, (x.sharding.mesh, axes))

    def guess(
        self, aval: Aval, operands: Sequence[Aval], values: Sequence[Value]
    ) -> jax.NamedSharding | None:
        """Returns a sharding for a result that is larger than its operands, or None to leave it to XLA."""
        if not self._by_shape or any(operand.size >= aval.size for operand in operands):
            return None
        if aval.shape in self._by_shape or any(map(_is_split, values)):
            return self._by_shape.get(aval.shape)
        for axis, length in enumerate(aval.shape if aval.size >= _LARGE else aval.shape[:1]):
            if length in self._by_length:
                mesh, axes = self._by_length[length]
                return jax.NamedSharding(mesh, jax.P(*[None] * axis, axes))
        return None


def _is_split(x: Value) -> bool:
    sharding = x.sharding if isinstance(x, jax.Array) else None
    return isinstance(sharding, jax.NamedSharding) and not sharding.is_fully_replicated
