"""Keeps the inputs of a donating `jax.jit` on one CPU with no copy, which there would cost a sixth of a step.

The step is compiled to write its results into the buffers that an earlier call has donated. Fresh buffers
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

_LARGE_BYTES = 1 << 17  # The allocator reuses smaller buffers by itself.
_kind = operator.attrgetter("sharding", "committed")


def suits(step: TracedStep, arrays: Sequence[Any]) -> bool:
    """Tells whether the step donates, runs on one CPU, and means the same inside another `jit`."""
    placement = step.placement
    is_placed = any(place is not None for place in (*placement.inputs, *placement.outputs))
    on_one_cpu = all(is_on_one_cpu(x) for x in arrays if isinstance(x, jax.Array))
    is_cpu = on_one_cpu and jax.default_backend() == "cpu"
    return bool(placement.donated) and is_cpu and not placement.compiler_options and not is_placed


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
        donated = [i for i in placement.donated if used[i] or placement.keep_unused]
        returned = set(map(id, jaxpr.outvars))
        self._positions = [
            i for i in donated if id(var := jaxpr.invars[i]) not in returned and _is_large(var.aval)
        ]
        self.spares: Sequence[jax.Array] = ()

        def recycling_step(spares: list[jax.Array], *arrays: jax.Array) -> tuple[Any, Any]:
            result = call(arrays)
            return result, check(jax.tree.leaves(result))

        self._run = jax.jit(recycling_step, donate_argnums=0, keep_unused=True)

    def run(self, arrays: Sequence[Any]) -> tuple[Any, Any, list[jax.Array]] | None:
        """Runs the step, or returns None if these arrays do not suit.

        Returns:
          The result, its measures, and the arrays that can be the spares once the call has passed.
        """
        large, spares, self.spares = [arrays[i] for i in self._positions], list(self.spares), ()
        if not all(isinstance(x, jax.Array) for x in large):
            return None
        if not _can_stand_for(spares, large) or not set(map(id, spares)).isdisjoint(map(id, arrays)):
            spares = donation.with_copies(large, range(len(large)), None)
        result, measures = self._run(spares, *arrays)
        is_whole = all(map(donation.is_gone, spares)) and len(set(map(id, large))) == len(large)
        return result, measures, large if is_whole else []


def _is_large(aval: Any) -> bool:
    return aval.size * aval.dtype.itemsize >= _LARGE_BYTES


def _can_stand_for(spares: list[jax.Array], arrays: list[jax.Array]) -> bool:
    """The caller may have deleted an earlier argument, or have moved to another device since."""
    return not any(map(donation.is_gone, spares)) and list(map(_kind, spares)) == list(map(_kind, arrays))
