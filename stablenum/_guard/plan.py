"""How one kind of call is run and checked, and what has been learnt about its infinities."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import checkify

from stablenum import _finite
from stablenum._finite import Severity
from stablenum._guard import monitor
from stablenum._guard.batches import Batch
from stablenum._guard.copies import Copies
from stablenum._replay.search import Explainer
from stablenum._step.roles import Roles, guess_roles
from stablenum._step.snapshot import Snapshot
from stablenum._step.traced import Check, TracedStep


@functools.partial(jax.jit, static_argnums=0)
def measure(exact: tuple[int, ...], outputs: list[jax.Array]) -> tuple[jax.Array, jax.Array | None]:
    """The check of a call's results: the sum of the squares of each.

    An infinite sum calls for a look at the array. For those at `exact` it is taken here, as a later call may
    have donated them by the time that the host reads the sums.
    """
    sums = _finite.sums_of_squares(outputs)
    if not exact:
        return sums, None
    arrays = [outputs[i] for i in exact]
    suspect = jnp.isinf(sums[np.array(exact)]).any()
    return sums, lax.cond(
        suspect, lambda: _finite.severities(arrays), lambda: jnp.zeros(len(exact), jnp.int8)
    )


@jax.tree_util.register_static
class Plan:
    """What a guard keeps for each trace of its step.

    Attributes:
      frozen: the objects that the trace has read. If they change, it no longer stands for the step.
      followed: the checks in which an infinity may be meant, so that the program tells the two kinds apart.
      excused: those in which any infinity passes.
      examined: the positions of the checked outputs in which an infinity calls for a look.
      passed: how many calls have passed.
      healthy: the data of one of them.
    """

    def __init__(self, step: TracedStep, frozen: Snapshot) -> None:
        self.step, self.frozen, self.explainer = step, frozen, Explainer(step)
        self.followed: tuple[Check, ...] = ()
        self.excused: frozenset[Check] = frozenset()
        self.has_run = False
        self.passed = 0
        self.healthy: Batch | None = None
        self._update()

    def _update(self) -> None:
        lenient = {*self.followed, *self.excused}
        self.examined = tuple(
            i
            for i, check in enumerate(self.step.outputs)
            if check.limit is Severity.FINITE and check not in lenient
        )
        self.__dict__.pop("monitored", None)

    @functools.cached_property
    def copies(self) -> Copies:
        return Copies(self.step)

    @functools.cached_property
    def roles(self) -> Roles:
        return guess_roles(self.step)

    @property
    def is_rewritten(self) -> bool:
        return self.step.needs_monitor or bool(self.followed)

    @functools.cached_property
    def monitored(self) -> Callable[..., Any]:
        """The step, rewritten to return `Seen` and the errors of its assertions too."""
        step, followed = self.step, self.followed
        run = functools.partial(
            monitor.run, step, copies=self.copies if followed else None, followed=followed
        )

        def monitored_step(*arrays: jax.Array) -> tuple[list[jax.Array], Any]:
            errors, (outs, seen) = (
                checkify.checkify(run)(arrays) if step.holds("check") else (None, run(arrays))
            )
            return outs, (seen, errors)

        return step.placement.jit(monitored_step)

    def excuse_copies(self, bad: dict[Check, Severity]) -> dict[Check, Severity]:
        """Returns `bad` less the infinities that can be nothing but copies."""
        copies = {
            c
            for c, worst in bad.items()
            if worst is Severity.INFINITE and not self.copies.sources(c).computed
        }
        if copies:
            self.excused |= copies
            self.examined = tuple(i for i in self.examined if self.step.outputs[i] not in copies)
        return {check: worst for check, worst in bad.items() if check not in copies}

    def is_certain(self, bad: Mapping[Check, Severity], arrays: Sequence[Any] | None) -> bool:
        """Tells whether this is a failure, whatever a replay finds. `arrays` are the inputs, if alive."""

        def may_be_meant(check: Check) -> bool:
            sources = self.copies.sources(check)
            if sources.written or sources.opaque:
                return True
            return bool(sources.arguments) if arrays is None else _holds_infinity(arrays, sources.arguments)

        return Severity.NAN in bad.values() or not all(map(may_be_meant, bad))

    def intend(self, checks: Iterable[Check]) -> None:
        """Notes that the infinities in these checks were meant, so that the next ones cost no replay."""
        for check in checks:
            if check in self.followed or self.copies.sources(check).opaque:  # The program cannot tell.
                self.excused |= {check}
            else:
                self.followed += (check,)
            self._update()

    def expect_infinities(self, arrays: Sequence[Any]) -> None:
        """Follows from the start the checks that may hold a meant infinity, as there may be no replay."""
        for check in (*self.step.outputs, *self.step.alarms):
            sources = self.copies.sources(check)
            is_mixed = check.limit is Severity.FINITE and sources.computed and not sources.opaque
            if is_mixed and (sources.written or _holds_infinity(arrays, sources.arguments)):
                self.intend([check])


def _holds_infinity(arrays: Sequence[Any], positions: Iterable[int]) -> bool:
    return any(_finite.read_severities([arrays[i] for i in sorted(positions)]))
