"""Runs a call again with other values, and changes nothing of the user's. All reruns go through here."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from stablenum._guard import measure
from stablenum._guard.batches import like
from stablenum._guard.calls import Dispatched, Outcome
from stablenum._guard.plan import Plan
from stablenum._guard.runner import Runner
from stablenum._jaxpr.nodes import Value
from stablenum._replay.clock import Clock
from stablenum._step import nnx
from stablenum._step.flatten import FlatCall


class Trials:
    """The reruns of one call. None donates an input, changes an NNX object or a Ref, or compiles anything.

    Attributes:
      clock: holds the budget, which the reruns share with the rest of the search.
      runs: how many there have been.
    """

    def __init__(self, runner: Runner, flat: FlatCall, plan: Plan, clock: Clock) -> None:
        self._runner, self.flat, self.plan, self.clock = runner, flat, plan, clock
        self.runs = 0

    def arrays(self, values: Mapping[int, np.ndarray]) -> list[Value]:
        """Returns the call's arrays with `values` at their positions, placed and typed as the old ones."""
        places = self.plan.step.placement.inputs
        return [like(x, values[i], places[i]) if i in values else x for i, x in enumerate(self.flat.arrays)]

    def dispatch(self, arrays: list[Value]) -> Dispatched:
        self.runs += 1
        flat = FlatCall(self.flat.layout, arrays, None)
        if self.flat.objects:
            arguments = flat.arguments()
            flat = flat._replace(objects=nnx.Objects.merge(arguments.graph, arguments.state))
        return self._runner.run(flat, self.plan)

    def run(self, arrays: list[Value]) -> tuple[Dispatched, Outcome]:
        call = self.dispatch(arrays)
        return call, measure.read(call)
