"""Other random keys, since a rare draw is a common cause: a time of 0, or a uniform 0 under a logarithm.

The whole step can be run on hundreds of keys. A float32 uniform is 0 only once in 2**23 draws, so for a
hazard that depends on nothing but draws, a program of just those draws searches millions of keys first.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from stablenum._audit import distance
from stablenum._audit.changes import Values
from stablenum._audit.runs import Runs, is_typed_key, key_data, with_key_data
from stablenum._audit.survey import Hazard, Survey
from stablenum._jaxpr import source
from stablenum._jaxpr.nodes import Node, Value
from stablenum._replay.clock import Clock

KIND = "random keys"
# 1,024 runs on a batch of 8 miss one value in 1,000, such as a diffusion's time 0, once in 3,600 audits.
_FEWEST_RUNS, _MOST_RUNS = 8, 1024
# Counted in elements that the step computes, so that the result does not depend on the machine's speed.
_WORK_OF_RUNS = 1 << 28
# Eight times the draws that it takes to expect one float32 zero, which is then missed once in 3,000 audits.
_SEARCHED_DRAWS, _DRAWS_AT_ONCE = 1 << 26, 1 << 20
_KEY_COST = 4  # Splitting a key takes about as long as this many draws.
_MOST_CANDIDATES = 4  # For each hazard. If these pass, the step most likely masks that hazard.


def _elements(node: Node) -> int:
    """A `while` loop counts as one trip."""
    trips = math.prod(loop.eqn.params.get("length", 1) for loop in node.loops())
    return trips * sum(math.prod(getattr(var.aval, "shape", ())) for var in node.eqn.outvars)


def is_in_sampler(node: Node) -> bool:
    """Tells whether a function of `jax.random` made the node. Each is a `jit` that takes a typed key."""
    call = node.parent
    takes_key = call is not None and any(is_typed_key(atom.aval) for atom in call.eqn.invars)
    return takes_key and source.is_inside_jax_function(node)


def _random_data(key: Value, random: np.random.Generator, *count: int) -> np.ndarray:
    return random.integers(2**32, size=(*count, *jax.eval_shape(key_data, key).shape), dtype=np.uint32)


def other_keys(
    runs: Runs, survey: Survey, keys: Sequence[int], random: np.random.Generator
) -> Iterator[Values]:
    """Yields new data for the inputs at `keys`: more if a draw reaches a hazard and the step is small."""
    affordable = _WORK_OF_RUNS // max(sum(map(_elements, runs.step.nodes)), 1)
    count = min(max(affordable, _FEWEST_RUNS), _MOST_RUNS) if survey.draws_at_risk else _FEWEST_RUNS
    data = {i: _random_data(runs.example[i], random, count) for i in keys}
    return ({i: data[i][number] for i in keys} for number in range(count))


class KeySearch:
    """Finds keys that put one of the hazards at its singular point, with no run of the model."""

    def __init__(self, runs: Runs, survey: Survey, keys: Sequence[int], hazards: Sequence[Hazard]) -> None:
        self._runs, self._keys, self._hazards = runs, keys, hazards
        draws = {node for hazard in hazards for node in survey.draws_of(hazard)}
        self._cost = _KEY_COST + sum(map(_elements, draws))
        self._chunk = max(_DRAWS_AT_ONCE // self._cost, 1)

        def hits(data: Values, arrays: list[Value]) -> jax.Array:
            changed = [with_key_data(x, data[i]) if i in data else x for i, x in enumerate(arrays)]
            return distance.hits(runs.step, hazards, changed)

        shapes = {i: _random_data(runs.example[i], np.random.default_rng(0), self._chunk) for i in keys}
        lowered = jax.jit(jax.vmap(hits, (0, None))).lower(shapes, runs.example)
        self._hits = Clock("rare draws", runs.seconds_left()).run(lowered.compile)

    def candidates(self, random: np.random.Generator) -> Iterator[tuple[Hazard, Values]]:
        offered: collections.Counter[int] = collections.Counter()
        for _ in range(max(_SEARCHED_DRAWS // (self._chunk * self._cost), 1)):
            self._runs.seconds_left()
            data = {i: _random_data(self._runs.example[i], random, self._chunk) for i in self._keys}
            hits = np.asarray(self._hits(data, self._runs.example))
            for number, hazard in enumerate(self._hazards):
                # Hits that every key has are those of elements that the step masks.
                rows = np.flatnonzero(hits[:, number] > hits[:, number].min() * (self._chunk > 1))
                for row in rows[: _MOST_CANDIDATES - offered[number]]:
                    offered[number] += 1
                    yield hazard, {i: data[i][row] for i in self._keys}
            if all(offered[number] == _MOST_CANDIDATES for number in range(len(self._hazards))):
                return
