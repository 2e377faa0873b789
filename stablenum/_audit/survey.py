"""Reads a step's jaxpr, with no run, for the operations that may be singular and for its layers."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from stablenum._audit import intervals
from stablenum._audit.leaves import Leaf, Leaves
from stablenum._audit.options import Interval
from stablenum._jaxpr import dataflow, source
from stablenum._jaxpr.nodes import Aval, Body, Node, Value
from stablenum._jaxpr.phases import Phases
from stablenum._primitives import Edge, Kind
from stablenum._report.origin import Origin
from stablenum._tree import is_inexact

_MOST_READ = 1 << 16  # Elements of a constant whose range is worth reading.
_DRAWS = ("random_bits", "random_gamma", "rng_bit_generator")


class Span(NamedTuple):
    """What is known of a value. Each set of inputs is an integer with a bit for each.

    Attributes:
      inputs: the data and the parameters that it depends on.
      recent: the parameters that went into it since the last product with a weight.
      draws: the inputs that may be its keys, and in higher bits the random draws that it depends on.
      peak_of: the span of which it is the maximum, as a softmax subtracts it.
      reaches_top: whether an element along that maximum's axis is at the top of `ends`.
    """

    ends: Interval = intervals.ANY
    inputs: int = 0
    recent: int = 0
    is_gradient: bool = False
    draws: int = 0
    peak_of: Any = None
    reaches_top: bool = False


class Hazard(NamedTuple):
    """An operation whose operand may reach a point at which it has no value or no derivative.

    Attributes:
      edge: that point. None for the origin of `arctan2`.
      overflows: whether the point is where its result leaves the dtype.
      draws: as in `Span`.
    """

    node: Node
    edge: Edge | None
    inputs: int
    overflows: bool = False
    draws: int = 0


def _union(sets: Any) -> int:
    return functools.reduce(operator.or_, sets, 0)


def _join(spans: Sequence[Span]) -> Span:
    return Span(
        intervals.hull([span.ends for span in spans]),
        _union(span.inputs for span in spans),
        _union(span.recent for span in spans),
        any(span.is_gradient for span in spans),
        _union(span.draws for span in spans),
    )


def is_transposed(node: Node) -> bool:
    return "transpose" in source.transformations(node)


class Survey(dataflow.Forward[Span]):
    """Follows ranges in place of values through all but the backward pass.

    Attributes:
      hazards: the operations that it could not show to be safe, in program order.
      random_hazards: those of them whose operand depends on random draws and on no data or parameter.
      gradient_tests: the operations that test a gradient or an update with `isfinite` or `isnan`.
      keys: the positions of the inputs from which the step draws.
      has_fixed_draws: whether it also draws from a key that is no input.
      draws_at_risk: whether a draw reaches a hazard, or one of the operations named under `at_risk`.
      at_risk: the inputs that reach one, or a factorization, a long product, float16 or foreign code.
      order: for each parameter, when it is first read.
      rectified: for each ReLU, the parameters of the layer before it.
      stacked: the parameters that a `scan` takes a slice of in each iteration.
      reused: those that a loop reads whole in each.
    """

    def __init__(self, body: Body, arrays: Sequence[Any], leaves: Leaves) -> None:
        self.order: dict[int, int] = {}
        self.rectified: dict[int, None] = {}
        self.stacked: set[int] = set()
        self.reused: set[int] = set()
        self.parameters = _union(1 << leaf.position for leaf in leaves.parameters)
        self._suspects: dict[Node, list[Hazard]] = {}
        self._after_gradient: set[Node] = set()
        self.at_risk, self._is_differentiated = 0, False
        self.gradient_tests: set[Node] = set()
        self.keys: set[int] = set()
        self.has_fixed_draws = self.draws_at_risk = False
        self._draws: dict[Node, int] = {}
        self._inputs = len(arrays)

        def start(i: int) -> Span:
            if i not in leaves.at:
                return self.constant(arrays[i])._replace(draws=1 << i if _may_be_key(arrays[i]) else 0)
            return (
                Span(leaves.at[i].limits, 1 << i)
                if leaves.at[i].is_data
                else Span(inputs=1 << i, recent=1 << i)
            )

        self.run(body, list(map(start, range(len(arrays)))))
        suspects = [hazard for found in self._suspects.values() for hazard in found]
        # A derivative's coefficients run with the forward pass, and are singular where their primal is.
        phases = Phases(body) if suspects else None
        hazards = [
            hazard
            for hazard in suspects
            if phases and not phases.is_backward(hazard.node) and not source.is_in_safe_function(hazard.node)
        ]
        self.hazards = [hazard for hazard in hazards if hazard.inputs]
        self.random_hazards = [hazard for hazard in hazards if not hazard.inputs]
        self.at_risk |= _union(hazard.inputs for hazard in self.hazards)
        self.draws_at_risk |= any(hazard.draws for hazard in hazards)

    def draws_of(self, hazard: Hazard) -> list[Node]:
        return [node for node, bit in self._draws.items() if hazard.draws & bit]

    def is_at_risk(self, position: int) -> bool:
        return bool(self.at_risk >> position & 1)

    def is_logarithm(self, leaf: Leaf) -> bool:
        """Tells whether a leaf is a learned log-scale, or the log-probabilities of an importance ratio."""
        bit = 1 << leaf.position
        exponentials = [hazard for hazard in self.hazards if hazard.overflows and hazard.inputs & bit]
        if leaf.bounds or not exponentials:
            return False
        if leaf.is_data:
            return leaf.seen[1] <= 0
        return any(
            hazard.inputs == bit and math.prod(hazard.node.eqn.outvars[0].aval.shape) == leaf.values.size
            for hazard in exponentials
        )

    def follows_gradient(self, origin: Origin) -> bool:
        """Tells whether a fault was produced in the backward pass or in the update."""
        nodes = (node for node in self._after_gradient if node.name == origin.primitive)
        return origin.phase == "backward" or any(tuple(source.stack(node)) == origin.stack for node in nodes)

    # The walk.

    def constant(self, value: Value, aval: Aval = None) -> Span:
        is_key = jax.dtypes.issubdtype(getattr(value, "dtype", float), jax.dtypes.extended)
        return Span() if is_key or np.size(value) > _MOST_READ else Span(intervals.of_value(value))

    def join(self, facts: Sequence[Span]) -> Span:
        return _join(facts)

    def widen(self, before: Span, after: Span) -> Span:
        """An end of a carry's range that moves at all is taken to move without limit."""
        (low, high), (new_low, new_high) = before.ends, after.ends
        low = low if new_low >= low else 0 if new_low >= 0 else -math.inf
        return _join([before, after])._replace(ends=(low, high if new_high <= high else math.inf))

    def equation(self, node: Node, facts: list[Span]) -> list[Span]:
        names, outer = source.transformations(node), self._is_differentiated
        if "transpose" in names:
            return [Span(inputs=_join(facts).inputs, is_gradient=True)] * len(node.eqn.outvars)
        self._is_differentiated = outer or "jvp" in names
        results = super().equation(node, facts)
        self._is_differentiated = outer
        return results

    def loop(self, node: Node, facts: list[Span]) -> list[Span]:
        for found, spans in (
            (self.reused, facts[: node.carry.start]),
            (self.stacked, facts[node.carry.stop :]),
        ):
            alone = (span.inputs for span in spans if span.inputs.bit_count() == 1)
            found.update(bit.bit_length() - 1 for bit in alone if bit & self.parameters)
        return super().loop(node, facts)

    def primitive(self, node: Node, facts: list[Span]) -> list[Span]:
        whole, results = _join(facts), node.eqn.outvars
        if whole.is_gradient and not self._is_differentiated:
            self._after_gradient.add(node)
            if _tests_for_nan(node):
                self.gradient_tests.add(node)
            return [whole._replace(ends=intervals.ANY)] * len(results)
        whole = whole._replace(ends=intervals.ANY, is_gradient=False)
        if node.name in _DRAWS:
            whole = whole._replace(draws=whole.draws | self._note_draw(node, whole))
        avals = [atom.aval for atom in (*node.eqn.invars, *results)]
        if not results or not all(isinstance(aval, jax.core.ShapedArray) for aval in avals):
            return [whole] * len(results)
        operands = [
            intervals.in_dtype(span.ends, aval.dtype) for span, aval in zip(facts, avals, strict=False)
        ]
        if whole.inputs or whole.draws:
            self._note_layers(node, facts, operands)
            self._note_hazards(node, facts, operands)
        if node.op.kind is Kind.PRODUCT:
            whole = whole._replace(recent=_union(b.recent for b in facts if not b.inputs & ~self.parameters))
        ends = intervals.in_dtype(intervals.of_result(node, operands), results[0].aval.dtype)
        first = _as_in_softmax(node, facts, whole._replace(ends=ends))
        return [first, *[first if node.op.kind is Kind.MOVE else whole] * (len(results) - 1)]

    def _note_draw(self, node: Node, operands: Span) -> int:
        keys = {i for i in range(min(operands.draws.bit_length(), self._inputs)) if operands.draws >> i & 1}
        self.keys |= keys
        self.has_fixed_draws |= not keys
        return self._draws.setdefault(node, 1 << self._inputs + len(self._draws)) if keys else 0

    def _note_layers(self, node: Node, facts: list[Span], operands: list[Interval]) -> None:
        for span in facts:
            if span.inputs.bit_count() == 1 and span.inputs & self.parameters:
                self.order.setdefault(span.inputs.bit_length() - 1, len(self.order))
        if node.op.extremum > 0 and (0, 0) in operands and min(operands)[0] < 0:
            whole = _join(facts)
            # The other uses of a maximum with 0, in a variance or a softplus, are in a library's function.
            if whole.recent and whole.inputs & ~self.parameters and _is_relu(node):
                self.rectified[whole.recent] = None

    def _note_hazards(self, node: Node, facts: list[Span], operands: list[Interval]) -> None:
        result, op = node.eqn.outvars[0].aval, node.op
        if not is_inexact(result):
            return
        is_real = all(jnp.issubdtype(atom.aval.dtype, jnp.floating) for atom in node.eqn.invars)
        overflows_soon = op.grows and (op.underflows or jnp.finfo(result.dtype).maxexp < 32)
        if op.kind in (Kind.MATRIX, Kind.OPAQUE) or overflows_soon or (op.domain and not is_real):
            self.at_risk |= _join(facts).inputs
            self.draws_at_risk |= bool(_join(facts).draws)
        if not is_real:
            return
        found = [
            Hazard(node, edge, facts[edge.operand].inputs, draws=facts[edge.operand].draws)
            for edge in node.edges
            if self._may_reach(node, edge, operands)
        ]
        if op.domain and op.tame and len(facts) == 2:
            found.append(Hazard(node, None, _join(facts).inputs, draws=_join(facts).draws))
        if (point := _overflow_point(node)) and operands[0][1] > point / 3:  # An optimizer squares it.
            found.append(
                Hazard(node, Edge(0, point, -1), facts[0].inputs, overflows=True, draws=facts[0].draws)
            )
        self._suspects[node] = [hazard for hazard in found if hazard.inputs or hazard.draws]

    def _may_reach(self, node: Node, edge: Edge, operands: list[Interval]) -> bool:
        low, high = operands[edge.operand]
        if not low <= edge.point <= high:
            return False
        crosses = low < edge.point if edge.side > 0 else high > edge.point
        if node.name == "pow":
            least, most = operands[1]
            return least < 1 or (crosses and not (least == most and float(least).is_integer()))
        return node.op.pole or crosses or self._is_differentiated


def _may_be_key(x: Any) -> bool:
    dtype = getattr(x, "dtype", np.dtype(float))
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) or (dtype == np.uint32 and np.ndim(x) > 0)


def _tests_for_nan(node: Node) -> bool:
    """A line search and a solver meet NaNs by design, and those run in a `while` loop."""
    operands = node.eqn.invars
    is_test = node.name == "is_finite" or (node.name == "ne" and operands[0] is operands[1])
    is_in_while = any(loop.name == "while" for loop in node.loops())
    return is_test and is_inexact(operands[0].aval) and not (is_in_while or source.is_in_safe_function(node))


def _is_relu(node: Node) -> bool:
    frames = source.stack(node)
    depth = source.user_depth(frames)
    library = [
        frame for frame in frames[0 if depth is None else depth + 1 :] if source.package_of(frame) != "jax"
    ]
    in_rule = node.parent is not None and node.parent.name == "jit" and len(node.parent.bodies[0].nodes) == 1
    return in_rule or not (library or source.is_inside_jax_function(node))


def _overflow_point(node: Node) -> float | None:
    """Returns the operand at which an exponential overflows, and None for any other operation."""
    size = node.op.log2_size
    if size is None or node.op.domain or len(node.eqn.invars) != 1 or (slope := size(1e3) / 1e3) < 0.9:
        return None
    return jnp.finfo(node.eqn.outvars[0].aval.dtype).maxexp / slope


def _as_in_softmax(node: Node, facts: list[Span], result: Span) -> Span:
    """Ranges alone do not show that `exp(x - max(x))` is at most 1, and that its sum is at least 1."""
    op = node.op
    if op.extremum > 0 and op.flow == "reduce":
        return result._replace(peak_of=facts[0])
    if op.kind in (Kind.IDENTITY, Kind.MOVE, Kind.CHOICE):
        return result._replace(
            peak_of=next((span.peak_of for span in facts if span.peak_of is not None), None)
        )
    if node.name == "sub" and facts[1].peak_of is facts[0]:
        return result._replace(ends=(-math.inf, 0), reaches_top=True)
    if facts and facts[0].reaches_top and node.name == "exp":
        return result._replace(reaches_top=True)
    if facts and facts[0].reaches_top and op.sums and op.flow == "reduce" and facts[0].ends[0] >= 0:
        return result._replace(ends=(facts[0].ends[1], math.inf))
    return result
