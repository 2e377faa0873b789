"""Tells which errors beyond the tolerance are no fault. Nearly every sound train step has some.

The gradient of attention's key bias is exactly zero, so all of it is noise, and Adam scales that noise up to
a whole update. Adam's first update is the sign of the gradient, which noise flips wherever that is near 0.
"""

from __future__ import annotations

import collections
import enum
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from stablenum._jaxpr import dataflow
from stablenum._jaxpr.dataflow import Place
from stablenum._jaxpr.nodes import Body, Node
from stablenum._precision.nearby import Nearby
from stablenum._precision.outputs import Output, inner, norm, ratio, upstream
from stablenum._step.roles import Role

Values = Mapping[Output, np.ndarray]
# In tolerances. In sound bfloat16 transformers and convnets, single biases have gradients off by up to 20%.
_ONE_LEAF = 3
# The weights are one of a dozen things that a layer rounds, and a single number's noise varies threefold.
_AS_MUCH = 8
_FEW_ELEMENTS = 64  # So few can all be small by chance, as the gradient of an output bias often is.
_LAST_BITS = 2e-6  # Of float32: 16 units in the last place.


class Excuse(enum.StrEnum):
    ZERO = "zero but for rounding"
    MINOR = "a small part of a tree that is sound as a whole"
    MOMENT = "a second moment has twice the tolerance, since a square doubles the gradient's error"
    OPTIMIZER = "the optimizer scales up noise where the gradient is near zero"
    SENSITIVE = "rounding the weights alone moves it nearly as much"
    COMPENSATED = "another output carries what rounding has lost"
    COUNT = "a loop that tests for convergence ends a little sooner or later"
    FLIPS = "rounding flips a few near ties, and no digits that matter are lost"


Verdicts = dict[Output, Excuse | None]


class Excuses:
    def __init__(self, body: Body, outputs: Sequence[Output], nearby: Nearby, tolerance: float) -> None:
        self._body, self._solutions = body, list(_results_of_loops(body, outputs))
        self._nearby, self._tolerance = nearby, tolerance
        self.is_training = len(outputs) > 1 and any(output.from_gradient for output in outputs)
        trees, self._moments = collections.defaultdict(list), collections.defaultdict(list)
        for output in outputs:
            trees[output if output.tree is None else output.tree].append(output)
            if output.role is Role.OPTIMIZER and output.from_gradient:
                self._moments[output.parameter].append(output)
        self._trees = {output: tree for tree in trees.values() for output in tree}

    def _moments_of(self, output: Output) -> list[Output]:
        """Returns the optimizer's state for a parameter, or if paths do not tell, all of the same shape."""
        if output.role is not Role.PARAMETER:
            return []
        named = [] if output.parameter is None else self._moments[output.parameter]
        return named or [moment for moment in self._moments[None] if moment.true.shape == output.true.shape]

    def with_moments(self, outputs: Sequence[Output]) -> set[Output]:
        """Returns the outputs whose values `sort` needs to check these."""
        return {*outputs, *(moment for output in outputs for moment in self._moments_of(output))}

    def sort(self, values: Values, real: Mapping[Output, float]) -> Verdicts:
        """Returns the outputs that are beyond the tolerance, each with its excuse or None.

        `real` has the errors of the compiled step. A trial has `values` for only some leaves of a tree, and
        the error of the whole tree is taken to have fallen as theirs has.
        """
        errors = {output: output.error(value) for output, value in values.items()}
        found: Verdicts = {output: None for output in values if errors[output] > self._tolerance}
        # A parameter's excuse depends on those of its moments.
        for output in sorted(found, key=lambda output: output.role is Role.PARAMETER):
            if not output.is_float:
                is_near = errors[output] <= 0.5 or norm(values[output] * 1.0 - output.true) <= 1
                is_count = output.true.size == 1 and any(loop.name == "while" for _, loop in self._solutions)
                found[output] = Excuse.COUNT if is_count and is_near else None
            elif np.isfinite(values[output][np.isfinite(output.true)]).all():
                tree = self._trees[output]
                known = [leaf for leaf in tree if leaf in errors]
                pooled = _pooled(real, tree) * ratio(_pooled(errors, known), _pooled(real, known))
                found[output] = self._excuse(output, values, errors[output], pooled, found)
        return found

    def _excuse(
        self, output: Output, values: Values, error: float, pooled: float, found: Verdicts
    ) -> Excuse | None:
        value, tree = values[output], self._trees[output]
        distance, whole = norm(value - output.true), math.hypot(*(leaf.size for leaf in tree))
        # The error of a typical element, beside the size of a typical element of the whole tree.
        beside = ratio(distance, whole) * math.sqrt(sum(leaf.true.size for leaf in tree) / value.size)
        is_small = beside <= self._tolerance
        moments = self._moments_of(output)
        if (is_lost := self._is_lost(output, value)) and self._is_compensated(output, values):
            return Excuse.COMPENSATED
        if (is_small and error > 1e5) or any(found.get(moment) is Excuse.ZERO for moment in moments):
            return Excuse.ZERO
        if (
            output.role is Role.OPTIMIZER
            and beside <= self._tolerance / 10
            and self._only_decays(output, distance)
        ):
            return Excuse.ZERO
        if is_lost:
            return Excuse.ZERO if self._is_zero(output, distance) else None

        is_square = output.role is Role.OPTIMIZER and output.from_gradient and output.true.real.min() >= 0
        most = self._tolerance * (2 if is_square else 1)
        if error <= most:
            return Excuse.MOMENT
        is_noise = not self._is_biased(output, value, error)
        if moments and all(found.get(moment, True) for moment in moments):
            if is_noise or any(moment in found for moment in moments):
                return Excuse.OPTIMIZER
            is_small = True
        elif is_small and is_noise:
            return Excuse.MINOR
        if error <= _ONE_LEAF * most and pooled <= most * whole:
            return Excuse.MINOR
        if self._is_residual(output, distance) or self._is_zero(output, distance):
            return Excuse.ZERO
        if self.is_training and (is_small or not output.from_gradient or value.size <= _FEW_ELEMENTS):
            moves = (self._nearby.by_rounded_weights(output, seed) for seed in range(2))
            return Excuse.SENSITIVE if any(distance <= _AS_MUCH * move for move in moves) else None
        return None

    def _is_lost(self, output: Output, value: np.ndarray) -> bool:
        """Tells whether the dtype of a piece of state is too narrow to hold its change."""
        if output.updates is None or not np.array_equal(value, value.astype(output.dtype)):
            return False
        return output.error(output.true.astype(output.dtype)) > self._tolerance

    def _is_compensated(self, output: Output, values: Values) -> bool:
        """Kahan's summation keeps what each update loses in a second array, which is zero in float64."""
        lost, most = values[output] - output.true, self._tolerance * output.size
        alike = (o for o in values if o.true.shape == lost.shape and o.magnitude <= 1e-5 * output.size)
        others = map(values.__getitem__, alike)
        return any(min(norm(lost - kept), norm(lost + kept)) <= most for kept in others)

    def _is_biased(self, output: Output, value: np.ndarray, error: float) -> bool:
        """Tells whether the true change comes out scaled. Noise lies nearly at a right angle to it.

        The cosine of that angle is about 1 / sqrt(n), but up to 0.2 where the noise has a low rank.
        """
        bias = ratio(abs(inner(output.change, value - output.true)), output.size**2)
        return bias > self._tolerance and bias > error * min(0.9, max(0.2, 4 / math.sqrt(value.size)))

    def _only_decays(self, moment: Output, distance: float) -> bool:
        """The moment of a gradient that is exactly zero does not depend on the weights."""
        is_noise = (
            distance > 0
            and self._nearby.by_rounded_weights(moment, 0) <= 1e-4 * self._nearby.epsilon * moment.size
        )
        return moment.from_gradient and is_noise

    def _is_residual(self, output: Output, distance: float) -> bool:
        """A solver stops short of the zero in float64 too. The last bits of its answer decide the rest."""
        near = {
            loop
            for solution, loop in self._solutions
            if solution is not output and distance <= _LAST_BITS * solution.magnitude
        }
        return bool(near) and output.updates is None and not near.isdisjoint(upstream(self._body, [output]))

    def _is_zero(self, output: Output, distance: float) -> bool:
        """An output is zero but for rounding if float64 gives noise too, or the inputs' last bits make it.

        The second holds for a residual at a solution. That grows as the inputs move away, in proportion or
        with the square, which the sine of a large angle and the exponential of a large sum do not.
        """
        size = min(output.size, output.magnitude)
        if size <= 1e-5 * distance and (not size or self._nearby.by_float64_noise(output) >= size / 10):
            return True
        # A solver leaves its answer some units in the last place off. In half precision that would be far.
        units = 16 if self._nearby.has_only_wide_inputs else 2
        for seed in range(3):  # A single number may move little by chance.
            near = self._nearby.by_last_bits(output, seed)
            if units * near >= output.size and distance <= 30 * near:
                return 16 * near <= self._nearby.by_last_bits(output, seed, 64) <= 4 * 64**2 * near
            if 10 * units * near < output.size or output.true.size > _FEW_ELEMENTS:
                break
        return False


def _pooled(errors: Mapping[Output, float], leaves: Sequence[Output]) -> float:
    return math.hypot(*(errors[leaf] * leaf.size for leaf in leaves if leaf.size))


def _results_of_loops(body: Body, outputs: Sequence[Output]) -> Iterator[tuple[Output, Node]]:
    """Yields the float outputs that a loop returns, as a solver does its answer, each with that loop."""

    def outside(place: Place) -> list[Place]:
        return [] if place.producer and place.producer.is_loop else dataflow.passed_from(place)

    for output in outputs:
        for place in dataflow.backward([Place(body, body.outvars[output.position])], outside):
            if (
                place.producer
                and place.producer.is_loop
                and output.is_float
                and output.role is not Role.PARAMETER
            ):
                yield output, place.producer
