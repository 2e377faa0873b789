"""What a guard keeps for each trace of its step."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import checkify

from stablenum._finite import is_large
from stablenum._guard import monitor
from stablenum._guard.batches import HealthyBatch
from stablenum._guard.infinities import Infinities
from stablenum._jaxpr.nodes import Node
from stablenum._patch.judge import Judge
from stablenum._replay.search import Explainer
from stablenum._report.history import LOSS, Outputs
from stablenum._step.losses import loss_positions
from stablenum._step.roles import Role, Roles, guess_roles
from stablenum._step.snapshot import Snapshot
from stablenum._step.traced import Check, TracedStep


@jax.tree_util.register_static
class Plan:
    """How one kind of call is run, checked and explained.

    Attributes:
      frozen: the objects that the trace has read. If they change, it no longer stands for the step.
      has_tiny_outputs: whether a large output of the latest call was too near 0 for the quick check.
    """

    def __init__(self, step: TracedStep, frozen: Snapshot) -> None:
        self.step, self.frozen = step, frozen
        self.explainer, self.infinities, self.healthy = Explainer(step), Infinities(step), HealthyBatch()
        self.judges: dict[Node | None, Judge] = {}  # By the fault whose patch they check.
        self.has_tiny_outputs = False
        self._monitored: dict[tuple[Check, ...], Callable[..., Any]] = {}

    @functools.cached_property
    def roles(self) -> Roles:
        return guess_roles(self.step)

    @functools.cached_property
    def large_outputs(self) -> list[int]:
        """Their places among the checked outputs."""
        atoms = self.step.body.outvars
        return [i for i, check in enumerate(self.step.outputs) if is_large(atoms[check.position].aval.size)]

    @functools.cached_property
    def losses(self) -> tuple[Check, ...]:
        """The checked outputs that hold a value which the step differentiates."""
        by_position = {check.position: check for check in self.step.outputs}
        return tuple(
            by_position[i] for i in loss_positions(self.step.body, self.roles.updates) if i in by_position
        )

    @functools.cached_property
    def loss_columns(self) -> list[tuple[int, str, bool]]:
        """For each loss: its place among the checked outputs, its path, and if it is a running total."""
        return [(self.step.outputs.index(c), c.path, c.position in self.roles.updates) for c in self.losses]

    @functools.cached_property
    def outputs(self) -> Outputs:
        """Names the outputs as the user knows them: the loss, then the parameters, then other state."""
        paths, inputs, roles = self.step.results.paths, self.step.input_paths, self.roles
        names = {check.path: LOSS for check in self.losses[:1] if check.position not in roles.updates}
        for j, i in sorted(roles.updates.items(), key=lambda pair: list(Role).index(roles.of[pair[1]])):
            names |= {paths[j]: inputs[i]} if paths[j].removeprefix("out/") != inputs[i] else {}
        moments = (paths[j] for j, i in roles.updates.items() if roles.of[i] is Role.OPTIMIZER)
        return Outputs(names, frozenset(moments))

    @property
    def is_rewritten(self) -> bool:
        return self.step.needs_monitor or bool(self.infinities.followed)

    def monitored(self, followed: tuple[Check, ...]) -> Callable[..., Any]:
        """Returns the step, rewritten to give `Monitored` and the errors of its assertions too."""
        if known := self._monitored.get(followed):
            return known
        step, copies = self.step, self.infinities.copies if followed else None
        run = functools.partial(monitor.run, step, copies=copies, followed=followed)

        def monitored_step(*arrays: jax.Array) -> tuple[list[jax.Array], Any]:
            errors, (outs, seen) = (
                checkify.checkify(run)(arrays) if step.holds("check") else (None, run(arrays))
            )
            return outs, (seen, errors)

        self._monitored = {followed: (compiled := step.placement.jit(monitored_step))}
        return compiled
