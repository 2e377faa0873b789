"""One run of a derivative at the point and nearby, from packed arguments to packed results."""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from stablenum._finite import widen
from stablenum._mesh import largest, manual_axes, sum_over_shards
from stablenum._stabilize import nearby
from stablenum._stabilize.analysis import Traced
from stablenum._stabilize.packing import Packing
from stablenum._stabilize.paired import PairedRerun
from stablenum._stabilize.pairs import Box, Counts, RunSettings, here, near
from stablenum._stabilize.program import Program
from stablenum._stabilize.rounding import with_change
from stablenum._stabilize.rules import Arrays, placed


class NearbyRun(NamedTuple):
    """What a run gives.

    Attributes:
      flat: the derivative at the point with zero slopes.
      sound: where the function's value is finite. Nothing else is repaired.
      terms: the derivative nearby.
      distance: how far the function's values have moved, beyond what rounding could do.
    """

    flat: Arrays
    sound: Arrays
    terms: Arrays
    counts: Counts
    distance: jax.Array


class NearbyRuns:
    """`packing` joins the results."""

    def __init__(self, program: Program, traced: Traced, args: Arrays, packing: Packing) -> None:
        self._program, self._traced, self._args, self.packing = program, traced, args, packing
        self._moving = program.gradient_of or program.tangent_of or sorted(program.moving - program.linear)
        point = [args[i] for i in self._moving]
        self._arguments = Packing(point)
        self._point = self._arguments.pack(point)

    @property
    def largest_argument(self) -> jax.Array:
        sizes = [
            jnp.where(jnp.isfinite(x), abs(x), 0).max(initial=0).astype(jnp.float32) for x in self._point
        ]
        return largest(functools.reduce(jnp.maximum, sizes, jnp.float32(0)), manual_axes())

    def needed(self, taken: Arrays) -> Arrays | None:
        """Tells which elements of the arguments must move for these results, if a first derivative says."""
        if self._program.gradient_of:
            return self._arguments.pack(self.packing.unpack(taken))
        if count := len(self._program.tangent_of):
            return self._arguments.pack([widen(x) != 0 for x in self._args[-count:]])
        return None

    def run(self, settings: RunSettings, needed: Arrays | None = None) -> NearbyRun:
        positive = jnp.logical_not(settings.mode.reflects)
        changes = [
            nearby.displacement(
                x, settings.step, settings.direction, seed, positive, settings.mode.is_relative
            )
            for seed, x in enumerate(self._point)
        ]
        if needed is not None:
            changes = [jnp.where(flags, x, 0) for flags, x in zip(needed, changes, strict=True)]
        changes = lax.optimization_barrier(changes)  # Or XLA compiles them again into each of their readers.
        pairs = zip((self._args[i] for i in self._moving), self._arguments.unpack(changes), strict=True)
        args = placed(self._args, self._moving, (with_change(x, change, settings) for x, change in pairs))
        rerun = PairedRerun(self._traced, settings)
        results, sound, values = rerun.outcome(args)
        flat = [widen(here(x)) for x in results]
        terms = [widen(near(x)) for x in results]
        if self._program.tangent_of:  # A zero slope would hide that a value has left its domain.
            terms = [jnp.where(near(ok), x, jnp.nan) for ok, x in zip(sound, terms, strict=True)]
        totals = sum_over_shards((rerun.counts, sum(map(_distance, values), jnp.float32(0))))
        return NearbyRun(self.packing.pack(flat), list(map(here, sound)), self.packing.pack(terms), *totals)


def _distance(value: Box) -> jax.Array:
    gap = abs(widen(near(value)) - widen(here(value)))
    return jnp.where(gap > 1e-5 * abs(widen(here(value))), gap, 0).sum().astype(jnp.float32)
