"""What every run of a replay shares: the tables of a traced step, and the evaluator of its sites."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import jax
from jax.typing import ArrayLike

from stablenum import _compat
from stablenum._finite import Severity
from stablenum._jaxpr import dataflow, decisions, effects, source
from stablenum._jaxpr.dataflow import Place
from stablenum._jaxpr.evaluate import Evaluator, bind_varying
from stablenum._jaxpr.nodes import Body, Node
from stablenum._jaxpr.phases import Phases
from stablenum._jaxpr.sites import Site, Sites, holds_floats, keeps_severity
from stablenum._primitives import Kind
from stablenum._replay.rules import Rule, Signature, SiteRule, rules_for
from stablenum._step.traced import Check, TracedStep
from stablenum._text import summary

# Stands for the step's own run-time checks, when one of them has raised.
RAISED = Check("the step's own check", "watch", Severity.FINITE)
# Stands for the checks that the real run failed, in a replay that has ended at a fault which must reach one.
FAILED = Check("the failed checks", "watch", Severity.FINITE)


class ReplayInputs(NamedTuple):
    """The arrays that went into the step, and the results that its `io_callback`s gave."""

    arrays: Sequence[ArrayLike]
    tapes: effects.Tapes | None = None


@dataclasses.dataclass(frozen=True)
class Options:
    """How to replay a step.

    Attributes:
      raised: whether the step raised by itself, so that its run-time checks must be kept from firing.
      mutes_callbacks: whether its pure callbacks must be kept from running too.
      coarse: whether to keep one tag for each array, which takes no memory.
    """

    raised: bool = False
    mutes_callbacks: bool = False
    coarse: bool = False


@jax.tree_util.register_static
class Replay:
    """The tables of one traced step."""

    def __init__(self, step: TracedStep) -> None:
        self.step, self.body = step, step.unfold(expand=True)
        self.sites, self.phases = Sites(self.body), Phases(self.body)
        self.marks = {check.path: check for check in step.checks if check.kind != "output"}
        self.taped = effects.recordable(self.body)
        self.shardings: dict[Site, jax.sharding.Sharding] = {}  # As the compiler has told them.
        self._rules: dict[Node, tuple[Rule, SiteRule]] = {}
        self._signatures: dict[Node, Signature] = {}

    def rules(self, node: Node) -> tuple[Rule, SiteRule]:
        if node not in self._rules:
            self._rules[node] = rules_for(node, self.sites)
        return self._rules[node]

    def signature(self, node: Node) -> Signature:
        if node not in self._signatures:
            self._signatures[node] = Signature(node.eqn)
        return self._signatures[node]

    @functools.cached_property
    def decisions(self) -> dict[Node, int]:
        """Numbers the operations that a NaN can steer, in program order."""
        return {node: i for i, node in enumerate(filter(decisions.is_decision, self.body.walk()))}

    @functools.cached_property
    def undone_casts(self) -> set[Node]:
        """The narrowing casts of floats whose result is cast again."""

        def before(place: Place) -> list[Place]:
            node = place.producer
            is_reshaped = node is not None and node.name in ("broadcast_in_dim", "reshape")
            return dataflow.operands(node)[:1] if node and is_reshaped else dataflow.passed_from(place)

        casts = [node for node in self.body.walk() if node.name == "convert_element_type"]
        casts = [
            node for node in casts if all(holds_floats(a.aval) for a in (*node.eqn.invars, *node.eqn.outvars))
        ]
        cast_again = {
            place.producer for place in dataflow.backward((dataflow.operands(n)[0] for n in casts), before)
        }
        return {node for node in casts if node in cast_again and not keeps_severity(node)}

    @functools.cached_property
    def has_optimizer(self) -> bool:
        return any(map(_compat.is_optimizer_module, self.step.modules))

    @functools.cached_property
    def tests_gradients(self) -> bool:
        """Whether the step tests for finite values after a backward pass, other than in a function of JAX."""
        later = itertools.dropwhile(lambda node: not self.phases.is_backward(node), self.body.walk())
        return any(node.name == "is_finite" and not source.is_inside_jax_function(node) for node in later)

    def scope(self, node: Node | None) -> str:
        return source.scope(self._named[0].get(node, node))

    @property
    def scope_notes(self) -> list[str]:
        """Why the NNX modules have no names, if they have none."""
        return self._named[1]

    def notes(self, options: Options, inputs_taped: bool, names_scopes: bool) -> list[str]:
        """Returns the reasons to distrust any run with these options."""
        notes = list(self.scope_notes) if names_scopes else []
        for node in self.body.walk():
            if is_muted(node, options) and node.eqn.outvars and not (inputs_taped and node in self.taped):
                notes.append(
                    f"The replay does not call `{node.name}` again and takes zeros for its results, "
                    "so it may differ."
                )
        if options.coarse:
            notes.append(
                "The replay followed whole arrays, so it may blame a harmless NaN beside the real one."
            )
        return notes

    @functools.cached_property
    def _named(self) -> tuple[dict[Node | None, Node], list[str]]:
        """Pairs each node with its twin in a trace whose NNX modules open scopes, which NNX does not do.

        Only the scopes come from that trace, and only if it has the same operations on the same lines.
        """
        if self.step.with_module_names is None:
            return {}, []
        try:
            twins = list(Body(_compat.plain_jaxpr(self.step.with_module_names()), expand=True).walk())
        except Exception as error:  # It runs the user's code again, which may no longer work.
            return {}, [f"The NNX modules have no names here, as tracing them failed: {summary(error)}"]
        nodes = list(self.body.walk())
        if list(map(_identity, nodes)) != list(map(_identity, twins)):
            return {}, [
                "The NNX modules have no names here, as the step's code no longer gives what was run."
            ]
        return dict(zip(nodes, twins, strict=True)), []


def _identity(node: Node) -> tuple[object, ...]:
    return node.name, [var.aval for var in node.eqn.outvars]


def is_muted(node: Node, options: Options) -> bool:
    return node.op.kind is Kind.EFFECT or (options.mutes_callbacks and node.name == "pure_callback")


Box = TypeVar("Box")


class SiteEvaluator(Evaluator, Generic[Box]):
    """Runs a step with no side effect, and shows a subclass each site and each checked value.

    Attributes:
      call_operands: those of the library function that the user called.
    """

    def __init__(
        self, replay: Replay, options: Options, tapes: effects.Tapes | None, state: object = ()
    ) -> None:
        super().__init__(state)
        self.replay, self.sites, self.options = replay, replay.sites, options
        self.tapes = dict(zip(replay.taped, tapes, strict=True)) if tapes else {}
        self.call_operands: list[Box] = []

    # What a subclass overrides.

    def source(self, site: Site, box: Box) -> Box:
        """Sees an argument, or a constant that is not finite."""
        return box

    def operate(self, node: Node, boxes: list[Box]) -> list[Box]:
        """Runs a primitive."""
        return list(map(self.lift, self.apply(node, list(map(self.value, boxes)))))

    def look(self, check: Check, boxes: Sequence[Box], when: ArrayLike = True) -> None:
        """Sees the float arrays of a mark, or those of a run-time check that may have raised."""

    def avoids(self, node: Node, branch: Body, index: Box) -> ArrayLike:
        """Tells whether a `cond` takes another branch."""
        return self.value(index) != node.bodies.index(branch)

    # The walk.

    def apply(self, node: Node, values: list[jax.Array]) -> list[jax.Array]:
        if is_muted(node, self.options):
            return effects.stand_in(node, self.tapes.get(node), list(self.iteration))
        return bind_varying(node.eqn, values)

    def start(self, arrays: Sequence[ArrayLike]) -> list[Box]:
        return self.run(self.replay.body, self.visit(self.sites.arguments, list(map(self.lift, arrays))))

    def visit(self, sites: dict[int, Site], boxes: list[Box]) -> list[Box]:
        return (
            [self.source(sites[i], box) if i in sites else box for i, box in enumerate(boxes)]
            if sites
            else boxes
        )

    def closure(self, body: Body) -> list[Box]:
        return self.visit(self.sites.closures[body], super().closure(body))

    def run(self, body: Body, boxes: Sequence[Box]) -> list[Box]:
        return self.visit(self.sites.returned[body], super().run(body, boxes))

    def equation(self, node: Node, boxes: list[Box]) -> list[Box]:
        boxes = self.visit(self.sites.operands[node], boxes)
        if not node.bodies:
            return self.primitive(node, boxes)
        if self.options.raised and (quiet := effects.quiet_branch(node)):
            self.look(RAISED, _floats(node, boxes), when=self.avoids(node, quiet, boxes[0]))
            return self.run(quiet, boxes[1:])
        outer = self.call_operands
        if not node.is_call:
            self.call_operands = []
        elif node.name == "jit" and source.is_called_by_user(node):
            pairs = zip(boxes, node.eqn.invars, self.sites.constants[node], strict=True)
            self.call_operands = [box for box, atom, kind in pairs if not kind and holds_floats(atom.aval)]
        try:
            return super().equation(node, boxes)
        finally:
            self.call_operands = outer

    def primitive(self, node: Node, boxes: list[Box]) -> list[Box]:
        if node.name == "stablenum_mark":
            if check := self.replay.marks.get(node.eqn.params["name"]):
                self.look(
                    check, _floats(node, boxes), True if check.kind == "watch" else self.value(boxes[0])
                )
            return boxes
        if self.options.raised and is_muted(node, self.options):
            self.look(RAISED, _floats(node, boxes))
        return self.operate(node, boxes)


def _floats(node: Node, boxes: Sequence[Box]) -> list[Box]:
    return [box for box, atom in zip(boxes, node.eqn.invars, strict=True) if holds_floats(atom.aval)]


def loop_depth(body: Body) -> int:
    return max((len(node.loops()) + 1 for node in body.walk() if node.name in ("scan", "while")), default=0)
