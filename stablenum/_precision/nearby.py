"""How far the outputs move in float64 when the inputs move by as little as rounding would move them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

import jax.numpy as jnp
import numpy as np

from stablenum._jaxpr.nodes import Value
from stablenum._precision.outputs import Output, norm
from stablenum._tree import is_inexact


class Nearby:
    """Each `seed` is one random direction. A run is made when it is first needed, and serves all outputs.

    Attributes:
      epsilon: the spacing of the numbers to which the step's products round the weights.
    """

    def __init__(
        self,
        run: Callable[[Sequence[Value]], Sequence[np.ndarray]],
        inputs: Sequence[Value],
        outputs: Sequence[Output],
        weights: Collection[int],
        epsilon: float,
    ) -> None:
        self._run, self._inputs, self._weights, self.epsilon = run, inputs, weights, epsilon
        self._outputs = [output for output in outputs if output.is_float]
        self._spacings = {i: float(jnp.finfo(x.dtype).eps) for i, x in enumerate(inputs) if is_inexact(x)}
        self.has_only_wide_inputs = max(self._spacings.values(), default=0) < 1e-6
        self._known: dict[tuple[str, int, int], dict[Output, float]] = {}

    def by_float64_noise(self, output: Output) -> float:
        """So small a change only draws the rounding errors of float64 anew."""
        return self._moves(("noise", 0, 0), dict.fromkeys(self._spacings, 2.0**-46))[output]

    def by_last_bits(self, output: Output, seed: int, units: int = 1) -> float:
        """Each input changes by up to so many units in the last place of its own dtype."""
        return self._moves(("bits", units, seed), {i: units * x for i, x in self._spacings.items()})[output]

    def by_rounded_weights(self, output: Output, seed: int) -> float:
        amounts = {i: self.epsilon / 2 for i in self._spacings if i in self._weights}
        return self._moves(("weights", 0, seed), amounts)[output]

    def _moves(self, key: tuple[str, int, int], amounts: Mapping[int, float]) -> dict[Output, float]:
        if key not in self._known:
            draw, moved = np.random.default_rng(key[-1]), list(self._inputs)
            for i, amount in amounts.items():
                moved[i] = np.asarray(moved[i]) * (1 + amount * draw.uniform(-1, 1, moved[i].shape))
            outs = self._run(moved)
            self._known[key] = {
                o: norm(
                    outs[o.position] - (0 if o.updates is None else np.asarray(moved[o.updates])) - o.change
                )
                for o in self._outputs
            }
        return self._known[key]
