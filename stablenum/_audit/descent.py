"""Moves one leaf or one layer until a hazard's operand is at its singular point, as learning does."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from stablenum._audit import distance
from stablenum._audit.changes import Values
from stablenum._audit.leaves import Leaf, Leaves, layer_name, real
from stablenum._audit.runs import Runs
from stablenum._audit.survey import Hazard, Survey
from stablenum._guard import foreign_errors
from stablenum._replay.clock import Clock
from stablenum._report.render import number

_MOST_DATA, _MOST_LAYERS = 3, 2  # That are moved for one group of hazards.
# Newton's method reaches an exact fit in a few steps. These limits end the searches that lead nowhere.
_MOST_STEPS, _MOST_DOUBLINGS, _MOST_HALVINGS = 24, 10, 4
_NEAR = 1e-5  # Of the first distance. From there on, rounding decides.
_JITTERS = 8  # Runs with the last bits changed, see `_jittered`.


class Point(NamedTuple):
    values: Values
    distance: float
    hits: float
    gradients: dict[int, Any]


def movable(hazard: Hazard, leaves: Leaves, survey: Survey) -> list[Leaf]:
    """Returns the leaves that may be moved towards a hazard.

    What a model's data must satisfy by itself, such as a box's positive width, the example cannot tell.
    And any unbounded exponential overflows for weights that are chosen to that end, so those only grow.
    """
    if not distance.is_measurable(hazard) or (leaves.parameters and not hazard.inputs & survey.parameters):
        return []
    return [
        leaf
        for leaf in leaves.at.values()
        if hazard.inputs >> leaf.position & 1
        and not (leaf.is_whole or leaf.is_complex or leaf.is_symmetric)
        and not (hazard.overflows and (not leaf.is_data or survey.is_logarithm(leaf)))
    ]


class Descent:
    """Newton's method with a line search. One executable serves every group of hazards."""

    def __init__(
        self, runs: Runs, leaves: Leaves, survey: Survey, groups: Sequence[Sequence[Hazard]]
    ) -> None:
        self._runs, self._leaves, self._survey = runs, leaves, survey
        self._movable = [
            {leaf.position for h in group for leaf in movable(h, leaves, survey)} for group in groups
        ]
        self._moved = sorted(set().union(*self._movable))
        lowered = distance.program(runs.step, groups, self._moved).lower(np.int32(0), runs.example)
        self._measure = Clock("inputs at singular points", runs.seconds_left()).run(lowered.compile)

    def _at(self, group: int, values: Values) -> Point:
        self._runs.seconds_left()
        try:
            reading, gradients = self._measure(np.int32(group), self._runs.arrays(values))
            gap, hits = map(float, jax.device_get(reading))
        except (RuntimeError, ValueError) as error:
            if not (values and foreign_errors.may_be_from_callback(self._runs.step, error)):
                raise
            return Point(values, math.inf, 0, {})  # The step's own check refuses these inputs.
        return Point(values, gap, hits, dict(zip(self._moved, gradients, strict=True)))

    def candidates(self, group: int, random: np.random.Generator) -> Iterator[tuple[Sequence[Leaf], Values]]:
        """Yields inputs at the singular point, or so near it that the step's rounding may put them there."""
        start = self._at(group, {})
        for moved in self._choose(group, start):
            end = self._descend(group, start, moved)
            if end.hits > start.hits or end.distance < _NEAR * start.distance:
                if end.hits <= start.hits and len(moved) > 1:  # A bias alone can set the last bits.
                    end = self._descend(group, end, [min(moved, key=lambda leaf: len(leaf.shape))])
                yield moved, end.values
                yield from ((moved, _jittered(moved, end.values, random)) for _ in range(_JITTERS))

    def _choose(self, group: int, start: Point) -> list[Sequence[Leaf]]:
        """Takes the data first. Of each kind it takes those that need the least change for their size."""

        def pull(moved: Sequence[Leaf]) -> float:
            size = max(leaf.magnitude for leaf in moved) or 1
            return size * math.hypot(*(np.linalg.norm(_gradient(start, leaf)) for leaf in moved))

        def best(options: Sequence[Sequence[Leaf]], most: int) -> list[Sequence[Leaf]]:
            allowed = [[leaf for leaf in moved if leaf.position in self._movable[group]] for moved in options]
            pulls = [(pull(moved), moved) for moved in allowed if moved]
            return [moved for size, moved in sorted(pulls, key=lambda pair: -pair[0])[:most] if size > 0]

        layers = self._leaves.layers(self._survey.stacked)
        return best([[leaf] for leaf in self._leaves.data], _MOST_DATA) + best(layers, _MOST_LAYERS)

    def _descend(self, group: int, start: Point, moved: Sequence[Leaf]) -> Point:
        point, slow = start, 0
        for _ in range(_MOST_STEPS):
            if (better := _step(point, moved, lambda values: self._at(group, values))) is None:
                break
            slow = slow + 1 if better.distance > 0.8 * point.distance else 0
            point = better
            if point.hits > start.hits or slow == 2:
                break
        return point


def _gradient(point: Point, leaf: Leaf) -> np.ndarray:
    return np.nan_to_num(np.asarray(point.gradients[leaf.position]).astype(np.float64), posinf=0, neginf=0)


def _step(point: Point, moved: Sequence[Leaf], measure: Callable[[Values], Point]) -> Point | None:
    """Newton's step is exact for a linear distance, twice it for a square, and many times it for a tail."""
    here = {leaf: real(point.values.get(leaf.position, leaf.values)) for leaf in moved}
    gradients = {}
    for leaf, x in here.items():  # An element at its limit takes no part.
        gradient = _gradient(point, leaf)
        if leaf.constant_entries is not None:
            gradient = np.where(leaf.constant_entries, 0, gradient)
        gradients[leaf] = np.where(
            np.where(gradient > 0, x <= leaf.limits[0], x >= leaf.limits[1]), 0, gradient
        )
    if not (steepness := sum(float(np.square(gradient).sum()) for gradient in gradients.values())):
        return None

    def taken(times: float) -> Point | None:
        length = times * point.distance / steepness
        values = {leaf.position: leaf.nearest(x - length * gradients[leaf]) for leaf, x in here.items()}
        is_admitted = all(leaf.admits(values[leaf.position]) for leaf in moved)
        return measure(point.values | values) if is_admitted else None

    def is_better(new: Point | None, old: Point) -> bool:
        return new is not None and (new.hits, -new.distance) > (old.hits, -old.distance)

    best = point
    for times in (2.0**k for k in range(_MOST_DOUBLINGS)):
        if best.hits > point.hits or not is_better(new := taken(times), best):
            break
        best = new or best
    if best is not point:
        return best
    # A step may be too long, or so short that rounding swallows it.
    others = (taken(times) for times in (2, 4, *(2.0**-k for k in range(1, _MOST_HALVINGS))))
    return next((new for new in others if is_better(new, point)), None)


def _jittered(moved: Sequence[Leaf], values: Values, random: np.random.Generator) -> Values:
    """The step's own executable is fused in another way, so its singular point may be a few bits off."""
    jittered = {}
    for leaf in moved:
        x = values[leaf.position]
        noise = (
            random.integers(-1, 2, x.shape) * (x != leaf.values) * float(jnp.finfo(jnp.result_type(x)).eps)
        )
        jittered[leaf.position] = leaf.nearest(real(x) * (1 + noise))
    return jittered


def collapses(moved: Sequence[Leaf], values: Values, drift: float) -> bool:
    """Tells whether a row or a column of a weight has all but vanished, which takes a penalty on it."""
    for leaf in moved:
        if not leaf.is_data and len(leaf.shape) > 1:
            old, new = (
                np.square(real(x)).reshape(-1, leaf.shape[-1]) for x in (leaf.values, values[leaf.position])
            )
            if any(
                (drift**2 * new.sum(axis) < old.sum(axis)).any() for axis in (0, 1) if old.shape[axis] > 1
            ):
                return True
    return False


def words(moved: Sequence[Leaf], values: Values, hazard: Hazard) -> str:
    """Says what has moved, how far, and to what effect."""
    shifts = [abs(real(values[leaf.position]) - real(leaf.values)) for leaf in moved]
    what = layer_name(moved)
    if moved[0].is_data and moved[0].shape:
        rows = np.flatnonzero(shifts[0].reshape(len(shifts[0]), -1).any(1))
        what = f"row {rows[0]} of {what}" if len(rows) == 1 else what
    domain, edge = hazard.node.op.domain, hazard.edge
    if domain is None:
        effect = f"{hazard.node.name} overflows"
    elif edge is None:
        effect = f"{domain.name} is taken at the origin"
    else:
        operand = "a divisor" if edge.operand else f"the operand of {domain.name}"
        effect = f"{operand} reaches {number(edge.point)}"
    return f"{what} moves by up to {max(float(shift.max()) for shift in shifts):.2g}, until {effect}"
