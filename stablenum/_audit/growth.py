"""What a long run does to the parameters, and an outlier to the data: growth, and dead units."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from stablenum._audit.changes import Change, Family, assigning
from stablenum._audit.leaves import Leaf, Leaves, layer_name, real
from stablenum._audit.survey import Survey

DEAD = "dead units"
# How many are tried, if no operation may be singular and if one may. Each costs up to three runs.
_LAYERS, _DEAD_LAYERS = (3, 12), (1, 4)
_LAYERS_WITH_SMALLER_FACTORS = 4


def families(leaves: Leaves, survey: Survey, drift: float, random: np.random.Generator) -> Iterator[Family]:
    """Only one layer grows at a time, since growth compounds: 30 times in each of 12 layers is no drift."""
    thorough = bool(survey.at_risk & survey.parameters)
    for positions in list(survey.rectified)[::-1][: _DEAD_LAYERS[thorough]]:
        dead = [leaf for leaf in leaves.parameters if positions >> leaf.position & 1]
        change = assigning(dead, ..., 0, "the units of a layer are dead, with {} at 0")
        yield Family(DEAD, [change._replace(is_divisible=False)], is_harsh=True)
    for leaf in leaves.data:
        if leaf.is_float and not leaf.levels and leaf.magnitude:
            room = [limit / end for limit, end in zip(leaf.limits, leaf.seen, strict=True) if limit * end > 0]
            most = min([_most([leaf], survey, drift), *room])
            yield from _growing([leaf], ..., leaf.path, most, survey.is_at_risk(leaf.position), False)
    slices = _slices(leaves, survey)
    if thorough:  # The first layers may feed nothing that is at risk, or the last ones.
        slices.sort(key=lambda pair: not survey.is_at_risk(pair[0][0].position))
    for rank, (layer, index) in enumerate(_some(slices, _LAYERS[thorough], random)):
        name = layer_name(layer) if index is ... else f"layer {index} of {layer_name(layer)}"
        # A weight that a loop applies again and again compounds with itself.
        compounds = any(leaf.position in survey.reused for leaf in layer)
        most = _most(layer, survey, drift)
        yield from _growing(
            layer, index, name, most, thorough and rank < _LAYERS_WITH_SMALLER_FACTORS, compounds
        )


def _most(layer: Sequence[Leaf], survey: Survey, drift: float) -> float:
    """Of a logarithm, it is the exponential that may drift."""
    logarithms = [leaf for leaf in layer if leaf.magnitude and survey.is_logarithm(leaf)]
    return min([drift, *(1 + math.log(drift) / leaf.magnitude for leaf in logarithms)])


def _slices(leaves: Leaves, survey: Survey) -> list[tuple[list[Leaf], Any]]:
    """Returns the layers that the step reads, last first. A scanned stack has one in each slice."""
    layers = [layer for layer in leaves.layers(survey.stacked) if layer[0].position in survey.order]
    layers.sort(key=lambda layer: survey.order[layer[0].position])
    slices: list[tuple[list[Leaf], Any]] = []
    for layer in layers:
        if any(leaf.magnitude for leaf in layer):
            is_stack = layer[0].position in survey.stacked and len({leaf.shape[:1] for leaf in layer}) == 1
            slices += [(layer, i) for i in range(layer[0].shape[0])] if is_stack else [(layer, ...)]
    return slices[::-1]


def _some(items: list[Any], most: int, random: np.random.Generator) -> list[Any]:
    """Takes the layers next to the loss, the first layer, and a sample of those between."""
    if len(items) <= most:
        return items
    ends = most // 3
    between = np.sort(random.choice(np.arange(ends, len(items) - 1), most - ends - 1, replace=False))
    return [*items[:ends], *(items[i] for i in between), items[-1]]


def _growing(
    layer: Sequence[Leaf], index: Any, name: str, most: float, thorough: bool, is_harsh: bool
) -> Iterator[Family]:
    """A clip can hide at 30 times what shows at 15, so smaller factors are tried for their own sake too."""
    factors = [factor for k in range(64) if (factor := _round_down(most / 2**k)) >= 1.5][::-1]
    changes = [_scaled(layer, index, name, factor) for factor in factors]
    for count in range(len(changes), 0, -1)[: 3 if thorough else 1]:
        yield Family("growth", changes[:count], is_harsh)


def _round_down(factor: float) -> float:
    factor *= 1 + 1e-6  # A limit has been rounded to its dtype.
    return math.floor(factor) if factor >= 3 else math.floor(2 * factor) / 2


def _scaled(layer: Sequence[Leaf], index: Any, name: str, factor: float) -> Change:
    def make(leaf: Leaf) -> np.ndarray:
        new = leaf.values.copy()
        new[index] = factor * (new[index] if leaf.is_complex else real(new[index]))
        return new

    return Change(tuple(layer), lambda _: f"{name} is {factor:g} times as large", make, False, factor)
