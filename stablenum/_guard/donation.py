"""Keeps the inputs of a step that donates them, by giving it copies."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.layout import Format

from stablenum._step.placement import Place


def _copy_each(arrays: list[jax.Array]) -> list[jax.Array]:
    return [x.copy() for x in arrays]


_copy_uncommitted = jax.jit(_copy_each)


@functools.lru_cache(maxsize=64)
def _copier(places: tuple[Place, ...]) -> Callable[..., list[jax.Array]]:
    return jax.jit(_copy_each, out_shardings=list(places))


def with_copies(arrays: Sequence[Any], positions: Iterable[int], places: Sequence[Place] | None) -> list[Any]:
    """Returns `arrays` with a copy at each of `positions`, which the step cannot tell from the original."""
    arrays, positions = list(arrays), [i for i in positions if isinstance(arrays[i], jax.Array)]
    committed = [i for i in positions if arrays[i].committed]
    groups: list[tuple[list[int], Callable[..., Any]]] = []
    if committed:
        laid_out = {i for i in committed if isinstance(places[i], Format)} if places else ()
        groups.append(
            (
                committed,
                _copier(tuple(arrays[i].format if i in laid_out else arrays[i].sharding for i in committed)),
            )
        )
    if len(committed) < len(positions):
        groups.append(([i for i in positions if not arrays[i].committed], _copy_uncommitted))
    for group, copy in groups:
        for i, x in zip(group, copy([arrays[i] for i in group]), strict=True):
            arrays[i] = x
    return arrays


def with_numpy_copies(arrays: Sequence[Any]) -> list[Any]:
    return [np.array(x) if isinstance(x, np.ndarray) else x for x in arrays]


def is_gone(x: Any) -> bool:
    return isinstance(x, jax.Array) and x.is_deleted()
