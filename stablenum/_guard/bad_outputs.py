"""Reads what a search needs to know about a call's bad outputs, so that they can be freed before it."""

from __future__ import annotations

from collections.abc import Mapping

import jax
import numpy as np

from stablenum import _finite
from stablenum._finite import Severity
from stablenum._guard import donation
from stablenum._guard.calls import Dispatched
from stablenum._jaxpr.nodes import Value
from stablenum._replay import tags
from stablenum._replay.search import Failure
from stablenum._step.traced import Check

# Each shape costs a compilation, and a bad loss makes hundreds of outputs bad in the same way.
_MOST_READ = 4


def read(call: Dispatched, bad: Mapping[Check, Severity]) -> Failure:
    pairs = zip(call.checks, call.returned.outputs, strict=False)
    arrays = {check: x for check, x in pairs if check in bad and not donation.is_gone(x)}
    # Vectors come first, since the index in a curve of losses says most.
    chosen = sorted(arrays, key=lambda check: (np.ndim(arrays[check]) != 1, check.path.count("/")))[
        :_MOST_READ
    ]
    arrays = {check: arrays[check] for check in chosen}
    with jax.set_mesh(None):  # A shard is on one device, and an untraced step's result may be on any.
        found = jax.device_get(list(map(tags.pattern_and_first, arrays.values())))
        holders = [_holders(check, x) for check, x in arrays.items()]
    patterns, firsts = {}, {}
    for (check, x), (pattern, first) in zip(arrays.items(), found, strict=True):
        patterns[check] = int(pattern)
        if np.ndim(x) and first < min(np.size(x), tags.LAST):
            firsts[check.path] = tuple(map(int, np.unravel_index(first, np.shape(x))))
    return Failure(bad, patterns, firsts=firsts, holders="; ".join(filter(None, holders)))


def _holders(check: Check, x: Value) -> str:
    """Names the shards and the devices of this process that hold a bad output."""
    shards = x.addressable_shards if isinstance(x, jax.Array) else []
    severities = _finite.read_severities([shard.data for shard in shards]) if len(shards) > 1 else None
    places = [
        f"{_spelt(shard.index, x.shape)}{shard.device}"
        for i, shard in enumerate(shards)
        if severities is None or severities[i] > check.limit
    ]
    return f"{check.path} was bad {', '.join(places)}" if places else ""


def _spelt(index: tuple[slice, ...], shape: tuple[int, ...]) -> str:
    ends = [part.indices(size)[:2] for part, size in zip(index, shape, strict=True)]
    whole = all(end == (0, size) for end, size in zip(ends, shape, strict=True))
    return "on " if whole else f"in [{','.join(f'{start}:{stop}' for start, stop in ends)}] on "
