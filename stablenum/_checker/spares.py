"""Keeps the benefit of donation without giving up the inputs of a call that may fail.

A call writes its results into the buffers that an earlier, healthy call donated. That matters on CPU,
where each large new buffer costs page faults. An accelerator's allocator reuses memory by itself.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from typing import Any

import jax

from stablenum._checker.program import Program
from stablenum._mesh import is_on_host

_WORTH_BYTES = 1 << 17


def _kind(x: Any) -> tuple[Any, ...]:
    return getattr(x, "shape", None), getattr(x, "dtype", None)


class Spares:
    """The donated buffers of one program's calls."""

    def __init__(self, program: Program, arrays: Sequence[Any]) -> None:
        self._program, self._stock = program, collections.deque[list[Any]](maxlen=1)
        self._kinds = {i: _kind(arrays[i]) for i in _reusable(program, arrays)}

    def take(self, arrays: Sequence[Any]) -> list[Any]:
        """Returns buffers that a call with these arguments may overwrite."""
        if not self._kinds or not all(
            i < len(arrays) and _kind(arrays[i]) == kind and is_on_host(arrays[i])
            for i, kind in self._kinds.items()
        ):
            return []
        stock = self._stock.pop() if self._stock else []
        distinct = set(map(id, stock)).difference(map(id, arrays))
        if len(distinct) == len(self._kinds) and not any(x.is_deleted() for x in stock):
            return stock
        return [jax.device_put(arrays[i], may_alias=False) for i in self._kinds]

    def give(self, program: Program, arrays: Sequence[Any], in_use: Iterable[Any]) -> None:
        """Takes over the donated arguments of a call that has passed, unless another call still needs one."""
        if self._kinds and program is self._program:
            donated = [arrays[i] for i in self._kinds]
            if all(map(is_on_host, donated)) and set(map(id, donated)).isdisjoint(map(id, in_use)):
                self._stock.append(donated)


def _reusable(program: Program, arrays: Sequence[Any]) -> list[int]:
    """Returns the large arguments that the bare step would overwrite too, so that nobody still holds them."""
    jaxpr = program.body.jaxpr
    if program.holds("shard_map", "sharding_constraint") or not all(
        is_on_host(x) for x in arrays if isinstance(x, jax.Array)
    ):
        return []
    donated, returned = set(), set(map(id, jaxpr.outvars))
    for eqn in jaxpr.eqns:
        if any(
            isinstance(s, jax.sharding.Sharding)
            for name in ("in_shardings", "out_shardings")
            for s in eqn.params.get(name, ())
        ):
            return []
        donated |= {
            id(atom)
            for atom, gives in zip(eqn.invars, eqn.params.get("donated_invars", ()), strict=False)
            if gives
        }
    room = collections.Counter(_kind(atom.aval) for atom in jaxpr.outvars)
    reusable = []
    for i, (var, x) in enumerate(zip(jaxpr.invars, arrays, strict=True)):
        if (
            id(var) in donated
            and id(var) not in returned
            and is_on_host(x)
            and x.nbytes >= _WORTH_BYTES
            and room[_kind(x)]
        ):
            room[_kind(x)] -= 1
            reusable.append(i)
    return reusable
