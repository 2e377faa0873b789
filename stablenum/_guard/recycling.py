"""Keeps the inputs of a donating `jax.jit` on one CPU with no copy, which there would cost a sixth of a step.

The step is compiled to write its results into the buffers that the call before it has given up. Fresh buffers
would be as slow as a copy, for their page faults. An accelerator copies quickly, and has no memory to spare.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.interpreters import partial_eval

from stablenum import _compat
from stablenum._guard import donation
from stablenum._mesh import is_on_one_cpu
from stablenum._step.traced import TracedStep

# Donated to the identity, arrays are deleted as the step would have deleted them, and their memory stays.
_take_over = jax.jit(lambda arrays: arrays, donate_argnums=0)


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
            return result, check(lax.optimization_barrier(jax.tree.leaves(result)))

        self._run = jax.jit(recycling_step, donate_argnums=0, keep_unused=True)

    def run(self, arrays: Sequence[Any]) -> tuple[Any, Any, list[jax.Array]] | None:
        """Returns the result, its measures and the arrays that the step has used up, or None if it cannot."""
        donated = [arrays[i] for i in self._positions]
        kinds = [(x.sharding, x.committed) if isinstance(x, jax.Array) else None for x in donated]
        if kinds != self._kinds:
            if not all(kind and is_on_one_cpu(x) for kind, x in zip(kinds, donated, strict=True)):
                return None
            self._kinds, self._spares = kinds, []
        spares, self._spares = self._spares or donation.with_copies(donated, range(len(donated)), None), []
        result, measures = self._run(spares, *arrays)
        return result, measures, [x for x, spare in zip(donated, spares, strict=True) if spare.is_deleted()]

    def take(self, consumed: Sequence[jax.Array]) -> bool:
        """Takes over what a call that has passed has used up, if that makes a whole set of spares."""
        whole = len(set(map(id, consumed))) == len(self._positions) and not any(
            map(donation.is_gone, consumed)
        )
        if whole := whole and [(x.sharding, x.committed) for x in consumed] == self._kinds:
            self._spares = _take_over(list(consumed))
        return whole
