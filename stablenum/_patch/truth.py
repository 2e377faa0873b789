"""Runs the unedited step in float64, and gives it a meaning at the points where it has no value.

An overflow or a cancellation is simply gone in float64. A singular point is not, so there are two more runs:

- Without the elements that fail. A sum leaves out a NaN term, and a slope that is not finite counts as 0.
- At nearby arguments, to see whether the results have a limit that is another number than that.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.typing import ArrayLike

from stablenum._jaxpr import dataflow, source
from stablenum._jaxpr.nodes import Aval, Body, Node, Value
from stablenum._jaxpr.phases import Phases, is_differentiated
from stablenum._jaxpr.sites import holds_floats
from stablenum._primitives import Kind
from stablenum._stabilize import nearby
from stablenum._wide.evaluator import WideEvaluator, is_draw, is_foreign

_ROUNDING = 16  # Units in the last place by which an operand may be past its domain, as in `hints.py`.
_TINY = 1e-100  # Stands for what underflows even in float64, which must not pass for padding.
_MOST_MOVED = 32  # Operations before a fault. From a matrix of distances back to its differences there are 6.
_MOST_SCALE = 1e3  # An additive mask of -1e9 says nothing about the size of its zeros.
_PERIOD = 4099  # A prime, so that no two rows of a matrix move alike.
_SUMS = ("add", "add_any", "sub")
_LINEAR = (*_SUMS, "neg", "convert_element_type", "real", "imag", "conj", "complex")


class RunRules(NamedTuple):
    """The arguments that select one run.

    Attributes:
      zero_slopes: whether a slope that is not finite counts as 0, and so does anything times 0.
      drops: whether a sum leaves out its NaN terms.
      fills: whether 0 / 0 is 0, whatever follows from that.
      shift: in a nearby run, one of `directions` times a small step.
    """

    zero_slopes: ArrayLike = False
    drops: ArrayLike = False
    fills: ArrayLike = False
    is_nearby: ArrayLike = False
    shift: ArrayLike = np.zeros(_PERIOD)


class Regions(NamedTuple):
    """Which parts of a step each rule applies to.

    Attributes:
      moved: the operations before the fault, each with a seed. Their zeros move too, since no argument may
        reach them: a distance matrix has zeros on its diagonal wherever the points are.
      affected: the operations that a fault may reach.
      feeding_curves: those whose result goes into something that is not linear, with no sum between. To drop
        `b` from `(a - b) ** 2` would not make it add nothing.
    """

    phases: Phases
    moved: dict[Node, int]
    affected: Collection[Node]
    feeding_curves: Collection[Node]


class _Affected(dataflow.Forward[bool]):
    """Finds the operations that may meet a value which is not finite. The others need no rule, and leaving
    them alone halves the time to compile.
    """

    def __init__(self, phases: Phases, sources: Collection[Node]) -> None:
        self._phases, self._sources, self.nodes = phases, sources, set[Node]()

    def constant(self, value: Value, aval: Aval) -> bool:
        return not self._sources

    def join(self, facts: Sequence[bool]) -> bool:
        return any(facts)

    def primitive(self, node: Node, facts: list[bool]) -> list[bool]:
        is_slope = self._phases.is_backward(node) and _makes_slope(node)
        is_affected = any(facts) or node in self._sources or (is_slope and _may_be_singular(node))
        self.nodes |= {node} if is_affected else set()
        return [is_affected and not is_slope and holds_floats(var.aval) for var in node.eqn.outvars]


def _makes_slope(node: Node) -> bool:
    return node.op.kind in (Kind.ELEMENTWISE, Kind.PRODUCT, Kind.MATRIX) and node.name not in _LINEAR


def _may_be_singular(node: Node) -> bool:
    return bool(node.op.domain or node.op.edges) or node.op.kind is Kind.MATRIX or node.name == "reduce_max"


def regions_of(body: Body, phases: Phases, fault: Node | None) -> Regions:
    """`fault` is None for a bad input."""
    forward = [node for node in body.walk() if not node.bodies and not phases.is_backward(node)]
    earlier, sources = before(fault) if fault else [], set()
    if fault:  # A second fault may come later. If the first is in the loss, it is hardly in the optimizer.
        later = filter(_may_be_singular, itertools.dropwhile(lambda node: node is not fault, body.walk()))
        sources = {fault, *earlier, *(x for x in later if is_differentiated(x) == is_differentiated(fault))}
    affected = _Affected(phases, sources)
    affected.run(body, [fault is None] * len(body.invars))

    def linear_step(place: dataflow.Place) -> list[dataflow.Place]:
        node = place.producer
        if node is None or node.bodies:
            return dataflow.passed_from(place)
        return [] if node.op.kind in (Kind.REDUCTION, Kind.PRODUCT) else dataflow.operands(node)

    curved = (place for node in forward for place in _curved_operands(node))
    feeding = {place.producer for place in dataflow.backward(curved, linear_step)}
    moved = [node for node in earlier if not phases.is_backward(node) and not _is_mask(node)]
    return Regions(phases, _numbered(moved), affected.nodes, feeding - {None})  # type: ignore[arg-type]


def _curved_operands(node: Node) -> list[dataflow.Place]:
    operands = dataflow.operands(node)
    if node.op.kind not in (Kind.ELEMENTWISE, Kind.CHOICE) or node.name in _LINEAR:
        return []
    if node.name == "mul":
        return operands if operands[0].atom is operands[1].atom else []
    return operands[1:] if node.name == "div" else operands


def before(fault: Node) -> list[Node]:
    """Returns the nearest operations that the operands of a fault come from."""
    places, found = dataflow.operands(fault), dict[Node, None]()
    seen = {place.key for place in places}
    for place in places:
        node = place.producer
        is_operation = node is not None and not node.bodies
        if node and is_operation:
            found[node] = None
        if len(found) >= _MOST_MOVED:
            break
        for earlier in dataflow.operands(node) if node and is_operation else dataflow.passed_from(place):
            places += [] if earlier.key in seen else [earlier]
            seen.add(earlier.key)
    return list(found)


def _numbered(nodes: list[Node]) -> dict[Node, int]:
    """Gives one number to operations that compute the same, as an expression that is written twice does."""
    numbers: dict[Hashable, int] = {}

    def identity(place: dataflow.Place) -> Hashable:
        if (node := place.producer) in nodes:
            return number(node)
        if isinstance(place.atom, core.Literal):
            return str(place.atom.val)
        earlier = dataflow.passed_from(place)
        return identity(earlier[0]) if len(earlier) == 1 and not (node and node.is_loop) else place.key

    @functools.cache
    def number(node: Node) -> int:
        key = node.name, str(node.eqn.params), *map(identity, dataflow.operands(node))
        return numbers.setdefault(key, len(numbers))

    return {node: number(node) for node in nodes}


def _is_mask(node: Node) -> bool:
    return any(atom.aval.dtype == bool for atom in node.eqn.invars) and node.name == "convert_element_type"


def unreturned_loss(body: Body, phases: Phases) -> Node | None:
    """Returns the operation that computes the value which `jax.grad` drops."""
    read = {id(atom) for each in (body, *(b for n in body.walk() for b in n.bodies)) for atom in each.outvars}
    read |= {id(atom) for node in body.walk() for atom in node.eqn.invars}
    ends = [
        node
        for node in body.walk()
        if "jvp" in source.transformations(node) and not phases.is_backward(node)
        if all(level.is_call for level in node.lineage() if level is not node)
        if len(outs := node.eqn.outvars) == 1 and holds_floats(outs[0].aval) and not outs[0].aval.ndim
        if id(outs[0]) not in read
    ]
    return ends[-1] if ends else None


def _is_real(aval: Aval) -> bool:
    return holds_floats(aval) and not jnp.issubdtype(aval.dtype, jnp.complexfloating)


@functools.cache
def directions() -> np.ndarray:
    """Returns the directions of `stabilize`, each as one short vector that an array of any size repeats."""
    zeros, numbers = jnp.zeros(_PERIOD, np.float32), np.arange(nearby.DIRECTIONS)
    return np.float64(jax.jit(jax.vmap(lambda i: nearby.displacement(zeros, 1.0, i, seed=0)))(numbers))


def moved(x: Value, shift: Value, seed: int) -> Value:
    """Moves each element by `shift` times its own size, or times that of its array if that is larger."""
    xp = np if isinstance(x, np.ndarray) and isinstance(shift, np.ndarray) else jnp
    size = xp.where(xp.isfinite(x), abs(x), 0)
    largest = xp.max(size, initial=0)
    scale = xp.maximum(size, xp.where(largest > 0, xp.minimum(largest, _MOST_SCALE), 1))
    return x + scale * xp.resize(xp.roll(shift, 101 * seed), xp.shape(x))


@jax.jit
def _zero_if(condition: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.where(condition & ~jnp.isfinite(x), 0, x)


@jax.jit
def _without_nans(condition: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.where(condition & jnp.isnan(x), 0, x)


class SingularEvaluator(WideEvaluator):
    """The float64 run with the rules of a `RunRules`, which is the `extra` of its program."""

    def __init__(self, regions: Regions, *args: object) -> None:
        super().__init__(*args)  # type: ignore[arg-type]
        self._regions, self._mode = regions, self.extra

    def closure(self, body: Body) -> list[Value]:
        shift, consts = self._mode.shift, super().closure(body)
        return [moved(x, shift, -i) if holds_floats(jax.typeof(x)) else x for i, x in enumerate(consts, 1)]

    def primitive(self, node: Node, boxes: list[Value]) -> list[Value]:
        exact, regions, mode = functools.partial(super().primitive, node), self._regions, self._mode
        if (
            not node.eqn.outvars
            or not holds_floats(node.eqn.outvars[0].aval)
            or is_foreign(node)
            or is_draw(node)
        ):
            return exact(boxes)
        is_affected = node in regions.affected
        boxes = self._into_domain(node, boxes) if is_affected else boxes
        if regions.phases.is_backward(node):
            if not (is_affected and _makes_slope(node)):
                return exact(boxes)
            if node.op.kind is Kind.PRODUCT:
                return exact(
                    [_zero_if(mode.zero_slopes, x) if holds_floats(jax.typeof(x)) else x for x in boxes]
                )
            return [_zero_if(mode.zero_slopes, x) for x in exact(boxes)]
        first, *others = self._forward(node, boxes) if is_affected else exact(boxes)
        if node.op.underflows and node.op.kind is Kind.ELEMENTWISE and not node.op.keeps_zero:
            first = jnp.where(mode.zero_slopes & (first == 0) & jnp.isfinite(boxes[0]), _TINY, first)
        if node in regions.moved:
            first = jnp.where(first == 0, moved(first, mode.shift, -100 - regions.moved[node]), first)
        return [first, *others]

    def _into_domain(self, node: Node, boxes: list[Value]) -> list[Value]:
        """Takes an operand that rounding put past an end to that end. Reflects one that was moved there."""
        for edge in node.op.edges if node.name != "pow" else ():
            aval = node.eqn.invars[edge.operand].aval
            if edge.is_end and _is_real(aval):
                x = boxes[edge.operand]
                past = (edge.point - x) * edge.side
                is_rounding = self._mode.zero_slopes & (past <= _ROUNDING * float(jnp.finfo(aval.dtype).eps))
                inside = jnp.where(
                    self._mode.is_nearby, 2 * edge.point - x, jnp.where(is_rounding, edge.point, x)
                )
                boxes = [*boxes[: edge.operand], jnp.where(past > 0, inside, x), *boxes[edge.operand + 1 :]]
        return boxes

    def _forward(self, node: Node, boxes: list[Value]) -> list[Value]:
        exact, mode = functools.partial(super().primitive, node), self._mode
        if node.name == "mul":
            return [_zero_if(mode.zero_slopes & ((boxes[0] == 0) | (boxes[1] == 0)), exact(boxes)[0])]
        if node.name == "div":
            return [_zero_if(mode.fills & (boxes[0] == 0), exact(boxes)[0])]
        is_sum = node.op.sums or (node.name in _SUMS and node not in self._regions.feeding_curves)
        if not is_sum or len(node.eqn.outvars) > 1 or node.op.flow == "collective":
            return exact(boxes)
        floats = [holds_floats(jax.typeof(x)) for x in boxes]
        (total,) = exact(
            [
                _without_nans(mode.drops, x) if is_float else x
                for x, is_float in zip(boxes, floats, strict=True)
            ]
        )
        if node.name in _SUMS:
            is_empty = jnp.isnan(boxes[0]) & jnp.isnan(boxes[1])
        else:  # A row of which nothing is left is still missing, and no row of zeros.
            present = [
                (~jnp.isnan(x)).astype(x.dtype) if is_float else x
                for x, is_float in zip(boxes, floats, strict=True)
            ]
            is_empty = (exact(present)[0] == 0) & jnp.isnan(exact(boxes)[0])
        return [jnp.where(is_empty, jnp.nan, total)]
