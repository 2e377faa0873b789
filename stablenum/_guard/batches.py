"""Takes the data of a call to the host, and puts other data in its place with no new compilation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.experimental.layout import Format

from stablenum._guard import donation
from stablenum._step.placement import Place
from stablenum._step.roles import Role, Roles

MOST_BYTES = 1 << 29  # For each process. More is a whole data set, and no batch.


class Batch(NamedTuple):
    """A copy of each data leaf of one call, by its flat position. Rows of other processes are zeros."""

    step: int
    leaves: dict[int, np.ndarray]

    @classmethod
    def copy(cls, step: int, roles: Roles, arrays: Sequence[Any]) -> Batch:
        return cls(step, {i: _on_host(arrays[i]) for i in roles.positions(Role.DATA)})


class HealthyBatch:
    """Keeps the data of a call that has passed. Only calls 1, 2, 4, 8 and so on pay for the copy."""

    def __init__(self) -> None:
        self.batch: Batch | None = None
        self._passed = 0

    def offer(self, number: int, arrays: Sequence[Any], guess_roles: Callable[[], Roles]) -> None:
        self._passed += 1
        if self._passed.bit_count() > 1:
            return
        try:
            roles = guess_roles()
            is_gone = any(donation.is_gone(arrays[i]) for i in roles.positions(Role.DATA))
            if roles.batched and not is_gone and not is_too_large(roles, arrays):
                with jax.transfer_guard("allow"):
                    self.batch = Batch.copy(number, roles, arrays)
        except Exception:  # A healthy run must go on. A failure meets the same error, and reports it.
            self.batch = None


def is_too_large(roles: Roles, arrays: Sequence[Any]) -> bool:
    return sum(arrays[i].nbytes for i in roles.positions(Role.DATA)) > MOST_BYTES * jax.process_count()


def _on_host(x: Any) -> np.ndarray:
    if not isinstance(x, jax.Array):
        return np.array(x)
    whole = np.zeros(x.shape, x.dtype)
    for shard in x.addressable_shards:
        whole[shard.index] = shard.data
    return whole


def like(old: Any, values: np.ndarray, place: Place) -> Any:
    """Returns `values` as an argument that `jax.jit` cannot tell from `old`."""
    if not isinstance(old, jax.Array):
        return values if isinstance(old, np.ndarray) else type(old)(values)
    if old.committed:
        where = old.format if isinstance(place, Format) else old.sharding  # type: ignore[attr-defined]
        new = jax.make_array_from_callback(old.shape, where, lambda index: values[index].copy())
    else:
        new = jax.device_put(values.copy())
    return _weakly_typed(new) if old.weak_type else new


@jax.jit
def _weakly_typed(x: jax.Array) -> jax.Array:
    return lax.convert_element_type_p.bind(x, new_dtype=x.dtype, weak_type=True, sharding=None)
