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
from stablenum._jaxpr import decisions, effects, source
from stablenum._jaxpr.dataflow import Place
from stablenum._jaxpr.nodes import Body, Node
from stablenum._primitives import Kind
from stablenum._step import refs
from stablenum._step.flatten import FlatCall, Results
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
        self.jaxpr, self.refs = traced.jaxpr, refs.Refs()
        self._program, self._captured = _compat.plain_jaxpr(traced), _compat.captured_tracers(traced)
        self.body = self.unfold()
        self.results, self.placement = results, placement(self.body)
        self.input_paths, self.with_module_names = input_paths, with_module_names
        if refs.holds_refs(self.body):
            self._take_refs_out()
        self.nodes = list(self.body.walk())
        self.marks = [node for node in self.nodes if node.name == "stablenum_mark"]
        floats = [is_inexact(atom.aval) for atom in self.body.outvars]
        self.policy, self.checks = policy, list_checks(policy, self.results.paths, floats, self.marks)

    def _take_refs_out(self) -> None:
        self._program, self._captured, self.refs = refs.without_refs(self.body)
        self.body, self.input_paths = self.unfold(), [*self.input_paths, *self.refs.names]
        written = [self.input_paths[i] for i in self.refs.written]
        self.results = dataclasses.replace(self.results, paths=(*self.results.paths, *written))
        self.placement = dataclasses.replace(
            self.placement,
            inputs=(*self.placement.inputs, *[None] * len(self.refs.closed_over)),
            outputs=(*self.placement.outputs, *[None] * len(written)),
        )
        self.with_module_names = None  # That trace would have its Refs still.

    def unfold(self, expand: bool = False) -> Body:
        return Body(self._program, expand=expand, captured=self._captured)

    def with_ref_values(self, call: FlatCall) -> FlatCall:
        """Returns the call as `body` takes it, with the value that each `jax.Ref` holds now."""
        if not self.refs.positions:
            return call
        arrays, live = self.refs.read(call.arrays)
        return call._replace(arrays=arrays, refs=live)

    def deliver(self, outs: Sequence[jax.Array], call: FlatCall) -> Any:
        """Returns what the step does, and writes its changes into the call's NNX objects and Refs."""
        own = len(outs) - len(self.refs.written)
        for i, value in zip(self.refs.written, outs[own:], strict=True) if call.refs else ():
            call.refs[i][...] = value
        return self.results.deliver(outs[:own], call.objects)

    def undo(self, call: FlatCall) -> None:
        """Puts the call's NNX objects and Refs back as they were before it."""
        for i in self.refs.written if call.refs else ():
            call.refs[i][...] = call.arrays[i]
        if call.objects:
            call.objects.restore(call.arguments().state)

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

    def places(self, check: Check, body: Body | None = None) -> list[Place]:
        """Returns where a check's floats stand in `body`, which is this step's own or an unfolding of it."""
        if check.kind == "output":
            body = body or self.body
            return [Place(body, body.outvars[check.position])]
        marks = [node for node in body.walk() if node.name == "stablenum_mark"] if body else self.marks
        named = [node for node in marks if node.eqn.params["name"] == check.path and check.kind == "watch"]
        return [Place(node.home, node.eqn.invars[0]) for node in named]

    @functools.cached_property
    def watched_decisions(self) -> dict[Node, int]:
        """Numbers the decisions that each call must watch for a NaN."""
        nodes = list(filter(decisions.is_decision, self.nodes)) if self.policy.strict else []
        if self.policy.strict is None:
            checked = (place for check in (*self.outputs, *self.alarms) for place in self.places(check))
            nodes = decisions.unseen(self.nodes, checked)
        return {node: number for number, node in enumerate(nodes)}

    @functools.cached_property
    def needs_monitor(self) -> bool:
        """Whether something inside the step must come out, which its own executable cannot give."""
        shows = self.alarms or self.watched_decisions or self.refs.positions
        return bool(shows or self.holds("check") or effects.recordable(self.body))

    @functools.cached_property
    def files(self) -> frozenset[str]:
        """The files whose code the trace went through."""
        tracebacks = {id(t): t for node in self.nodes if (t := node.eqn.source_info.traceback)}
        return frozenset(code.co_filename for each in tracebacks.values() for code in each.raw_frames()[0])

    @property
    def modules(self) -> frozenset[str]:
        """The modules of installed packages among them."""
        return frozenset(filter(None, map(source.module_of, self.files)))

    @functools.cached_property
    def differentiates(self) -> bool:
        return any("jvp" in source.transformations(node) for node in self.nodes)

    @functools.cached_property
    def has_callback(self) -> bool:
        """Whether it calls back into Python, as a library's own primitive may do inside."""
        return any(node.name.endswith("_callback") for node in self.unfold(expand=True).walk())

    @functools.cached_property
    def has_side_effects(self) -> bool:
        """Whether a second run could be noticed. A callback that is called pure may not be."""
        prints = any(node.op.kind is Kind.EFFECT and node.name != "check" for node in self.nodes)
        declares = any(node.eqn.params.get("has_side_effect") for node in self.nodes)
        return prints or declares or self.has_callback
