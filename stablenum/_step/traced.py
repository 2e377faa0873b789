"""One trace of a step, and what is to be checked in it."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax

from stablenum import _compat
from stablenum._finite import Severity
from stablenum._jaxpr import decisions, effects
from stablenum._jaxpr.nodes import Body, Node
from stablenum._primitives import Kind
from stablenum._step.flatten import Results
from stablenum._step.placement import Placement
from stablenum._step.policy import Policy
from stablenum._tree import is_inexact


@dataclasses.dataclass(frozen=True)
class Check:
    """One thing that must stay finite.

    Attributes:
      kind: an "output", or the kind of a mark. A "skip" is no failure, and interests `diagnose` alone.
      limit: the worst that passes.
      position: for an output, which of the step's results it is. Two outputs can share a path.
    """

    path: str
    kind: Literal["output", "watch", "stall", "skip"]
    limit: Severity
    position: int = -1


def list_checks(
    policy: Policy, paths: Sequence[str], floats: Sequence[bool], marks: Sequence[Node] = ()
) -> tuple[Check, ...]:
    """Returns the checks of the results with these paths, then those of the marks."""
    kinds = {node.eqn.params["name"]: node.eqn.params["kind"] for node in marks}
    limits = {
        path: Severity.INFINITE if allow_inf else Severity.FINITE
        for path, allow_inf in policy.select([*paths, *kinds]).items()
    }
    return (
        *(Check(p, "output", limits[p], i) for i, p in enumerate(paths) if floats[i] and p in limits),
        *(Check(name, kind, limits[name]) for name, kind in kinds.items() if name in limits),
    )


@jax.tree_util.register_static
class TracedStep:
    """A step as one function from a flat list of arrays to another.

    Args:
      placement: reads how the user had it compiled.
      input_paths: the name of each array that goes in.
      with_module_names: traces it again with a named scope for each NNX module, if it has any.
    """

    def __init__(
        self,
        traced: jax.stages.Traced,
        results: Results,
        policy: Policy,
        placement: Callable[[Body], Placement],
        input_paths: Sequence[str],
        with_module_names: Callable[[], jax.stages.Traced] | None,
    ) -> None:
        self.jaxpr, self._traced = traced.jaxpr, traced
        self.body = self.unfold()
        self.results, self.placement = results, placement(self.body)
        self.input_paths, self.with_module_names = input_paths, with_module_names
        self.nodes = list(self.body.walk())
        self.marks = [node for node in self.nodes if node.name == "stablenum_mark"]
        floats = [is_inexact(atom.aval) for atom in self.body.outvars]
        self.policy, self.checks = policy, list_checks(policy, results.paths, floats, self.marks)

    def unfold(self, expand: bool = False) -> Body:
        captured = _compat.captured_tracers(self._traced)
        return Body(_compat.plain_jaxpr(self._traced), expand=expand, captured=captured)

    def placed(self, placement: Placement) -> TracedStep:
        other = copy.copy(self)
        other.placement = placement
        return other

    def takes(self, arrays: Sequence[Any]) -> bool:
        avals = [var.aval for var in self.body.invars]
        return [(a.shape, a.dtype) for a in map(jax.typeof, arrays)] == [(a.shape, a.dtype) for a in avals]

    def holds(self, *primitives: str) -> bool:
        return not self._primitives.isdisjoint(primitives)

    @functools.cached_property
    def _primitives(self) -> frozenset[str]:
        return frozenset(node.name for node in self.nodes)

    @functools.cached_property
    def outputs(self) -> tuple[Check, ...]:
        return tuple(check for check in self.checks if check.kind == "output")

    @functools.cached_property
    def alarms(self) -> tuple[Check, ...]:
        """The checks of marks that count as failures."""
        return tuple(check for check in self.checks if check.kind in ("watch", "stall"))

    @functools.cached_property
    def heeded(self) -> tuple[int, ...]:
        """The positions of the results of any dtype that are not ignored."""
        everything = list_checks(
            self.policy, self.results.paths, [True] * len(self.results.paths), self.marks
        )
        return tuple(check.position for check in everything if check.kind == "output")

    @functools.cached_property
    def strict_decisions(self) -> frozenset[Node]:
        """The operations that each call must watch for a NaN."""
        return frozenset(filter(decisions.is_decision, self.nodes) if self.policy.strict else ())

    @functools.cached_property
    def needs_monitor(self) -> bool:
        """Whether something inside the step must come out, which its own executable cannot give."""
        return bool(
            self.alarms or self.strict_decisions or self.holds("check") or effects.recordable(self.body)
        )

    @functools.cached_property
    def has_callback(self) -> bool:
        """Whether it calls back into Python, as a library's own primitive may do inside."""
        return any(node.name.endswith("_callback") for node in self.unfold(expand=True).walk())

    @functools.cached_property
    def has_side_effects(self) -> bool:
        """Whether a second run could be noticed. A callback that is called pure may not be."""
        prints = any(node.op.kind is Kind.EFFECT and node.name != "check" for node in self.nodes)
        declares = any(node.eqn.params.get("has_side_effect") for node in self.nodes)
        return prints or declares or self.changes_a_ref or self.has_callback

    @functools.cached_property
    def changes_a_ref(self) -> bool:
        avals: list[Any] = [var.aval for var in (*self.body.invars, *self.body.constvars)]
        return any(isinstance(aval, jax.ref.AbstractRef) for aval in avals)
