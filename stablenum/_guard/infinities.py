"""What a guard has learnt about the infinities that its step holds on purpose.

An infinity is intended if it is only a copy of a constant or an argument, as in a mask or a best loss so far.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from stablenum import _finite
from stablenum._finite import Severity
from stablenum._guard import monitor
from stablenum._guard.copies import Copies
from stablenum._jaxpr.nodes import Node, Value
from stablenum._step.traced import Check, TracedStep


class Infinities:
    """Those of one trace.

    Attributes:
      excused: the checks in which an infinity can only be a copy, so that any passes.
      followed: those that can hold either kind, so that the step is rewritten to tell them apart.
      examined: the positions of the other checked outputs, in which an infinity calls for a look.
    """

    def __init__(self, step: TracedStep) -> None:
        self._step = step
        self.excused: frozenset[Check] = frozenset()
        self.followed: tuple[Check, ...] = ()
        self._intended_flags: dict[Node, int] = {}
        self._has_expected = False
        self._update()

    def _update(self) -> None:
        lenient = {*self.followed, *self.excused}
        checks = enumerate(self._step.outputs)
        self.examined = tuple(i for i, c in checks if c.limit is Severity.FINITE and c not in lenient)

    @functools.cached_property
    def copies(self) -> Copies:
        return Copies(self._step)

    def without_mere_copies(self, bad: Mapping[Check, Severity]) -> dict[Check, Severity]:
        """Returns `bad` less the infinities that no operation can have produced, and excuses those."""
        infinite = (check for check, worst in bad.items() if worst is Severity.INFINITE)
        if copies := {check for check in infinite if not self.copies.sources(check).computed}:
            self.excused |= copies
            self._update()
        return {check: worst for check, worst in bad.items() if check not in copies}

    def is_certain_failure(self, bad: Mapping[Check, Severity], arrays: Sequence[Value] | None) -> bool:
        """Tells whether this is a failure, whatever a replay finds. `arrays` are the inputs, if alive."""
        return Severity.NAN in bad.values() or not all(self._may_be_intended(c, arrays) for c in bad)

    def _may_be_intended(self, check: Check, arrays: Sequence[Value] | None) -> bool:
        sources = self.copies.sources(check)
        if sources.written or arrays is None:
            return bool(sources.written or sources.arguments)
        return any(_finite.read_severities([arrays[i] for i in sorted(sources.arguments)]))

    def intend(self, checks: Iterable[Check]) -> None:
        """Notes that the infinities in these checks were intended, so that the next ones cost no replay."""
        if new := tuple(check for check in checks if check not in self.followed):
            self.followed += new
            self._update()

    def expect(self, arrays: Sequence[Value]) -> None:
        """Follows from the first call whatever may be intended, for a guard that cannot always replay."""
        if not self._has_expected:
            checks = (c for c in (*self._step.outputs, *self._step.alarms) if c.limit is Severity.FINITE)
            mixed = (check for check in checks if self.copies.sources(check).computed)
            self.intend(check for check in mixed if self._may_be_intended(check, arrays))
            self._has_expected = True

    # Decisions.

    def suspect_decisions(self, flags: np.ndarray) -> dict[Node, int]:
        """Returns the decisions that met a NaN, or an infinity of a sign that is not known to be intended."""
        pairs = zip(self._step.watched_decisions, flags.tolist(), strict=True) if flags.any() else ()
        return {node: met for node, met in pairs if met & ~self._intended_flags.get(node, 0)}

    def intend_at_decisions(self, decisions: Mapping[Node, int]) -> None:
        for node, met in decisions.items():
            self._intended_flags[node] = self._intended_flags.get(node, 0) | met & ~monitor.MET_NAN
