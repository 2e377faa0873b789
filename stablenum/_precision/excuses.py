"""Tells which errors beyond the tolerance are no fault. Nearly every sound train step has some.

The gradient of attention's key bias is exactly zero, so all of it is noise, and Adam scales that noise up to a
whole update. Adam's first update is the sign of the gradient, which noise flips wherever that is near zero.
"""

from __future__ import annotations

import collections
import enum
import math
from collections.abc import Callable, Mapping, Sequence

import jax.numpy as jnp
import numpy as np

from stablenum._jaxpr.nodes import Value
from stablenum._precision.outputs import Output, norm, ratio
from stablenum._step.roles import Role, Roles
from stablenum._tree import is_inexact

Values = Mapping[Output, np.ndarray]
_FLOAT64_NOISE = 2.0**-46  # A relative change of the inputs that draws the rounding of float64 anew.
# The weights are one of a dozen things that a layer rounds, and a single number's noise varies by a factor of 3.
_AS_MUCH = 8
_DIRECTIONS = 2
_FEW_ELEMENTS = 64  # So few can all be small by chance, as the gradient of an output bias often is.


class Excuse(enum.StrEnum):
    ZERO = "zero but for rounding"
    SMALL = "small beside the other parameters', and its error is noise"
    SENSITIVE = "moved as much by the mere rounding of the weights"
    OPTIMIZER = "the optimizer scales up noise where the gradient is near zero"
    COMPENSATED = "another output carries what rounding has lost"
    FLIPS = "rounding flips a few near ties, and no digits are lost"


class Excuses:
    """Args:
    run: runs the step in float64 on other inputs, and returns all its results.
    epsilon: the spacing of the numbers to which products round their operands.
    """

    def __init__(
        self,
        outputs: Sequence[Output],
        roles: Roles,
        inputs: Sequence[Value],
        run: Callable[[Sequence[Value]], list[np.ndarray]],
        tolerance: float,
        epsilon: float,
    ) -> None:
        self._outputs, self._roles, self._inputs, self._run = outputs, roles, inputs, run
        self._tolerance, self._epsilon = tolerance, epsilon
        self._moved: dict[tuple[float, bool, int], dict[Output, float]] = {}
        trees = collections.defaultdict(list)
        for output in outputs:
            trees[output.tree or output].append(output)
        self._typical = {
            output: math.sqrt(sum(o.size**2 for o in tree) / sum(o.true.size for o in tree))
            for tree in trees.values()
            for output in tree
        }

    def sort(self, values: Values) -> dict[Output, Excuse | None]:
        """Returns the outputs that are beyond the tolerance, each with its excuse or None."""
        errors = {output: output.error(value) for output, value in values.items()}
        beyond = [output for output in values if errors[output] > self._tolerance]
        found: dict[Output, Excuse | None] = {}
        for output in sorted(beyond, key=self._is_parameter):  # A parameter's depends on its moments'.
            found[output] = self._excuse(output, values, errors[output], found) if output.is_float else None
        return {output: found[output] for output in beyond}

    def _role(self, output: Output) -> Role | None:
        return None if output.updates is None else self._roles.of[output.updates]

    def _is_parameter(self, output: Output) -> bool:
        return self._role(output) is Role.PARAMETER

    def _excuse(
        self, output: Output, values: Values, error: float, found: Mapping[Output, Excuse | None]
    ) -> Excuse | None:
        value, is_late = values[output], output.position in self._roles.from_gradient
        distance = norm(value - output.true)
        if not np.isfinite(value[np.isfinite(output.true)]).all():
            return None
        if self._is_zero(output, distance):
            return Excuse.ZERO
        moments = [
            o
            for o in self._outputs
            if self._role(o) is Role.OPTIMIZER and o.is_float and o.parameter == output.parameter
        ]
        moments = moments if self._is_parameter(output) else []
        if any(found.get(moment) is Excuse.ZERO for moment in moments):
            return Excuse.ZERO
        is_small = distance / math.sqrt(value.size) <= self._tolerance * self._typical[output]
        if is_small and self._has_no_gradient(output, distance):
            return Excuse.ZERO
        if self._is_lost(output, value):
            return Excuse.COMPENSATED if self._is_compensated(output, values) else None
        is_noise = not self._is_biased(output, value, error)
        if moments and all(found.get(moment, True) for moment in moments):
            if is_noise or any(moment in found for moment in moments):
                return Excuse.OPTIMIZER
            is_small = True
        elif is_small and is_noise:
            return Excuse.SMALL
        may_be_chance = is_small or not is_late or value.size <= _FEW_ELEMENTS
        if may_be_chance and self._roles.from_gradient and len(self._outputs) > 1:
            moves = (self._move(output, self._epsilon / 2, True, seed) for seed in range(_DIRECTIONS))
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
        others = (values[o] - o.true for o in values if o is not output and o.true.shape == lost.shape)
        return any(min(norm(lost - kept), norm(lost + kept)) <= most for kept in others)

    def _is_biased(self, output: Output, value: np.ndarray, error: float) -> bool:
        """Tells whether the true change comes out scaled. Noise lies nearly at a right angle to it."""
        bias = ratio(abs(np.vdot(output.change, value - output.true).real), output.size**2)
        return bias > self._tolerance and bias > error * min(0.9, max(0.2, 4 / math.sqrt(value.size)))

    def _has_no_gradient(self, output: Output, distance: float) -> bool:
        """The moment of a gradient that is exactly zero only decays, whatever the weights are."""
        is_moment = self._role(
            output
        ) is Role.OPTIMIZER and distance <= 0.1 * self._tolerance * self._typical[output] * math.sqrt(
            output.true.size
        )
        return is_moment and self._move(output, self._epsilon / 2, True, 0) <= 1e-3 * self._epsilon * distance

    def _is_zero(self, output: Output, distance: float) -> bool:
        """An output is zero but for rounding if float64 gives noise too, or the inputs' last bits make all of it.

        The second holds for a residual at a solution. It then grows as the inputs move away, in proportion or
        with the square, which the sine of a large angle and the exponential of a large sum do not.
        """
        size = min(output.size, norm(output.true))
        if size <= 1e-5 * distance and (
            not size or self._move(output, _FLOAT64_NOISE, None, 0) >= 0.1 * size
        ):
            return True
        for seed in range(_DIRECTIONS + 1):
            near = self._move(output, 1, False, seed)
            if 30 * near < output.size:
                break
            if 2 * near >= output.size and distance <= 30 * near:
                return 16 * near <= self._move(output, 64, False, seed) <= 4 * 64**2 * near
        return False

    def _move(self, output: Output, amount: float, of_weights: bool | None, seed: int) -> float:
        """Returns how far an output moves in float64 when each input changes by up to a relative `amount`."""
        if (key := (amount, of_weights, seed)) not in self._moved:
            draw, moved = np.random.default_rng(seed), list(self._inputs)
            for i, x in enumerate(moved):
                if is_inexact(x) and (not of_weights or self._roles.of[i] is Role.PARAMETER):
                    scale = amount * float(jnp.finfo(x.dtype).eps) if of_weights is False else amount
                    moved[i] = np.asarray(x) * (1 + scale * draw.uniform(-1, 1, x.shape))
            outs = self._run(moved)
            self._moved[key] = {
                o: norm(
                    outs[o.position] - (0.0 if o.updates is None else np.asarray(moved[o.updates])) - o.change
                )
                for o in self._outputs
                if o.is_float
            }
        return self._moved[key][output]
