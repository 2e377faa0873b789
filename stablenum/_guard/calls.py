"""A call that has been dispatched, and what it turned out to give."""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import checkify

from stablenum._finite import Severity
from stablenum._guard import donation
from stablenum._guard.monitor import Monitored
from stablenum._guard.plan import Plan
from stablenum._jaxpr.nodes import Node, Value
from stablenum._mesh import shared_mesh
from stablenum._replay.replay import ReplayInputs
from stablenum._step.flatten import FlatCall
from stablenum._step.step import Untraceable
from stablenum._step.traced import Check


@dataclasses.dataclass(slots=True)
class Returned:
    """What a call returned. A search lets go of it, because it may need the memory.

    Attributes:
      result: what the caller gets.
      outputs: the arrays that are checked.
    """

    result: Any
    outputs: Sequence[Value]


class Measures(NamedTuple):
    """What the device computes about the checked outputs.

    Attributes:
      magnitudes: for each, as `_finite.magnitudes` gives it with `is_quick`.
      severities: for those at `examined`, in case a later call donates them before the host can look.
    """

    magnitudes: Any
    examined: tuple[int, ...] = ()
    severities: Any = None
    is_quick: bool = False


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Dispatched:
    """A call that may still be running.

    Attributes:
      plan: None if the step ran with no trace. Then `obstacle` says why.
      checks: one for each of the checked outputs.
      monitored: what came out of the step besides its results, if it was rewritten for that.
      followed: the checks whose severities in `monitored` leave out the infinities that are intended.
    """

    flat: FlatCall
    plan: Plan | None
    returned: Returned
    checks: Sequence[Check]
    measures: Measures
    monitored: Monitored | None = None
    followed: tuple[Check, ...] = ()
    assertions: checkify.Error | None = None
    obstacle: Untraceable | None = None

    @property
    def has_inputs(self) -> bool:
        return not any(map(donation.is_gone, self.flat.arrays))

    @property
    def mesh(self) -> jax.sharding.Mesh | None:
        """The step's mesh, if other processes run this call too."""
        return shared_mesh([self.measures.magnitudes, *self.flat.arrays])

    @property
    def replay_inputs(self) -> ReplayInputs:
        return ReplayInputs(self.flat.arrays, self.monitored.tapes if self.monitored else None)

    def undo(self) -> None:
        """Puts the NNX objects and the Refs back as they were before the call."""
        if self.plan and self.has_inputs:
            self.plan.step.undo(self.flat)

    def with_arrays(self, arrays: list[Value]) -> Dispatched:
        return dataclasses.replace(self, flat=self.flat._replace(arrays=arrays))


class Outcome(NamedTuple):
    """What the host has read about a call.

    Attributes:
      bad: the checks that it failed, unless a replay finds that their infinities are intended.
      assertion: the error of a chex assertion that failed.
      decisions: those that met a NaN or an infinity, with the flags of `monitor` that say which.
    """

    magnitudes: np.ndarray
    bad: Mapping[Check, Severity] = types.MappingProxyType({})
    assertion: Exception | None = None
    decisions: Mapping[Node, int] = types.MappingProxyType({})

    @property
    def is_suspect(self) -> bool:
        return bool(self.bad or self.assertion or self.decisions)


class StepRaised(Exception):
    """The step itself has raised `error`, which is the one to show."""

    def __init__(self, call: Dispatched, error: Exception) -> None:
        super().__init__(error)
        self.call, self.error = call, error
