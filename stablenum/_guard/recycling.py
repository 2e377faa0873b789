"""Keeps the inputs of a donating `jax.jit` on one CPU with no copy, which there would cost a sixth of a step.

The step is compiled to write its results into the buffers that the call before it has given up. Fresh buffers
would be as slow as a copy, for their page faults. An accelerator copies quickly, and has no memory to spare.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.interpreters import partial_eval

from stablenum import _compat
from stablenum._guard import donation
from stablenum._mesh import is_on_one_cpu
from stablenum._step.traced import TracedStep

# Donated to the identity, arrays are deleted as the step would have deleted them, and their memory stays.
_take_over = jax.jit(lambda arrays: arrays, donate_argnums=0)
_kind = operator.attrgetter("sharding", "committed")


def suits(step: TracedStep) -> bool:
    """Tells whether the step means the same inside another `jit`."""
    placement = step.placement
    places = (*placement.inputs, *placement.outputs)
    return (
        bool(placement.donated) and not placement.compiler_options and all(place is None for place in places)
    )


class Recycler:
    """The spare buffers of one trace.

    Args:
      call: calls the step on flat arrays.
      check: measures its flat results.
    """

    def __init__(
        self, step: TracedStep, call: Callable[..., Any], check: Callable[[list[jax.Array]], Any]
    ) -> None:
        jaxpr, placement = _compat.open_jaxpr(step.jaxpr)[0], step.placement
        used = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1]
        # JAX does not pass an argument that nothing reads, and so leaves it alive.
        self._positions = [i for i in placement.donated if used[i] or placement.keep_unused]
        self._spares: list[jax.Array] = []
        self._kinds: list[Any] = []

        def recycling_step(spares: list[jax.Array], *arrays: jax.Array) -> tuple[Any, Any]:
            result = call(arrays)
            return result, check(jax.tree.leaves(result))

        self._run = jax.jit(recycling_step, donate_argnums=0, keep_unused=True)

    def run(self, arrays: Sequence[Any]) -> tuple[Any, Any, list[jax.Array], bool] | None:
        """Runs the step, or returns None if these arrays do not suit.

        Returns:
          The result, its measures, the arrays that the step has used up, and whether they can be spares.
        """
        donated = [arrays[i] for i in self._positions]
        try:
            kinds = list(map(_kind, donated))
        except AttributeError:  # One is no JAX array.
            return None
        if kinds != self._kinds:
            if not all(map(is_on_one_cpu, donated)):
                return None
            self._kinds, self._spares = kinds, []
        spares, self._spares = self._spares or donation.with_copies(donated, range(len(donated)), None), []
        result, measures = self._run(spares, *arrays)
        consumed = [x for x, spare in zip(donated, spares, strict=True) if spare.is_deleted()]
        return result, measures, consumed, len(set(map(id, consumed))) == len(donated)

    def take(self, consumed: Sequence[jax.Array], is_latest: bool) -> bool:
        """Takes over what a call that has passed has used up. After a later call, that may be gone."""
        if not is_latest and (
            any(map(donation.is_gone, consumed)) or list(map(_kind, consumed)) != self._kinds
        ):
            return False
        self._spares = _take_over(list(consumed))
        return True
