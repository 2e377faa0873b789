"""Traces a derivative, and finds what is known of each of its values before it runs."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from stablenum import _compat
from stablenum._jaxpr import dataflow
from stablenum._jaxpr.nodes import Aval, Body, Node, Value
from stablenum._mesh import reduced, unreduced_like
from stablenum._primitives import COMPARISONS, SUMS, Edge, Kind
from stablenum._stabilize import scopes
from stablenum._stabilize.effects import is_ref_type
from stablenum._stabilize.products import is_product
from stablenum._stabilize.program import Evaluation, Program
from stablenum._tree import is_inexact


class May(enum.Enum):
    """What a value may be or do. A fact is a set of these, and of the inner arguments that it is made of."""

    MOVE = enum.auto()  # It depends on an argument in which a derivative is taken.
    BE_TANGENT = enum.auto()  # Or a cotangent.
    BE_SINGULAR = enum.auto()  # It comes from a singular operation, with no layer of a network in between.
    BE_LOG_OF_CONSTANT = enum.auto()  # The same for the logarithm in the slope of `x ** p` in `p`.
    NEED_LIMIT = enum.auto()  # The same, where that operation is not the root of a norm or its slope.
    BE_EXTREMUM = enum.auto()  # JAX finds the largest element by comparing each with this.
    BE_GUARD = enum.auto()  # It is a constant that may be as small as `GUARD`.
    BE_NEGATIVE = enum.auto()
    BE_ZERO = enum.auto()
    UNDERFLOW = enum.auto()  # It is an exponential. A sum of them counts as positive: no limit hides in it.


# A constant this small that meets a zero only guards a division. The largest in common use is 1e-8, and
# the 1e-6 of a norm layer is part of the function.
GUARD = 2e-8

Fact = frozenset[May | Node]
_POSITIVE: Fact = frozenset()
_NOT_NEGATIVE: Fact = frozenset({May.BE_ZERO, May.UNDERFLOW})
_ANY_SIGN: Fact = _NOT_NEGATIVE | {May.BE_NEGATIVE}
_FACTORIZATIONS = ("eigh", "eig", "svd", "qr", "triangular_solve")


class Traced(dataflow.Forward[Fact]):
    """A program's careful form as a jaxpr.

    Attributes:
      structure: makes an `Evaluation` of the body's results.
      facts: those about each node's operands.
      inner_arguments: the arguments of an inner derivative on which a singular operand depends.
      can_be_singular: whether a limit may be needed. Most networks divide only by sums of exponentials and
        by variances plus an epsilon, and so they compile no nearby runs.
    """

    def __init__(self, program: Program, args: Sequence[jax.Array]) -> None:
        def careful(*xs: jax.Array) -> Evaluation:
            """Takes and gives finished sums, since JAX 0.12 lowers an unreduced array to another shape."""
            return jax.tree.map(reduced, program.careful(*map(unreduced_like, xs, args)))

        traced = jax.jit(careful, keep_unused=True).trace(*map(reduced, args))
        self.body = Body(_compat.plain_jaxpr(traced))
        self.structure: Any = jax.tree.structure(traced.out_info)
        self.is_gradient = bool(program.gradient_of)
        self._is_first_order = bool(program.gradient_of or program.tangent_of)
        self.facts: dict[Node, list[Fact]] = {}
        roles = {i: {May.MOVE} for i in program.moving} | {i: {May.BE_TANGENT} for i in program.linear}
        self.run(self.body, [_ANY_SIGN.union(roles.get(i, {May.BE_GUARD})) for i in range(program.arity)])
        singular = [self.facts[node][edge.operand] for node in self.facts for edge in self.edges(node)]
        singular += [facts[0] for node, facts in self.facts.items() if node.name in _FACTORIZATIONS]
        self.inner_arguments = {x for fact in singular for x in fact if isinstance(x, Node)}
        self.can_be_singular = any(May.MOVE in fact for fact in singular)

    @property
    def tests_tangents(self) -> bool:
        """Whether a rule of the user's looks at a tangent, as one that replaces NaNs does."""
        tests = [node for node in self.facts if node.name in ("is_finite", *COMPARISONS)]
        tests = [node for node in tests if May.BE_TANGENT in self.join(self.facts[node])]
        return not all(scopes.is_in(node, scopes.NO_DERIVATIVE) for node in tests)

    def edges(self, node: Node) -> list[Edge]:
        """Returns the singular points that the node's operands may reach."""

        def may_reach(edge: Edge) -> bool:
            fact = self.facts[node][edge.operand]
            needed = {May.BE_NEGATIVE} if edge.point < 0 else _NOT_NEGATIVE
            return May.BE_TANGENT not in fact and (edge.point > 0 or bool(fact & needed))

        return list(filter(may_reach, node.edges))

    def slopes(self, node: Node) -> list[int]:
        """Returns the operands by which the node multiplies a tangent. In an inner derivative, both."""
        tangents = [May.BE_TANGENT in fact for fact in self.facts[node]]
        if not is_product(node) or not (any(tangents) or scopes.is_in(node, scopes.INNER_SLOPE)):
            return []
        return [i for i in (0, 1) if not tangents[i]]

    def may_be_singular(self, node: Node, slope: int) -> bool:
        is_divisor = (node.name, slope) in (("div", 1), ("triangular_solve", 0))
        is_made_so = self.facts[node][slope] & {May.BE_SINGULAR, May.BE_LOG_OF_CONSTANT}
        return bool(is_made_so) or (is_divisor and self._is_source(node))

    def is_slope_of_norm(self, node: Node, slope: int) -> bool:
        """Tells whether, in a first derivative, it is the slope of a root whose operand is never negative.

        Such a root is the same on opposite sides of its zero, to first order. So a smooth function of it has
        either no derivative there, or the one that a zero slope gives.
        """
        return self._is_first_order and node.name == "mul" and _is_norm(self.facts[node][slope])

    @functools.cached_property
    def formulas(self) -> set[Node]:
        """The operations around those that may be singular, as far as the layers of a network.

        Only their rounding matters to a limit. To treat all alike doubles the compile time of a transformer.
        """

        def is_singular(node: Node) -> bool:
            fact = self.join(self.facts[node])
            return May.BE_TANGENT not in fact and (May.BE_SINGULAR in fact or self._is_source(node))

        nodes = [node for node in self.facts if not node.bodies and is_singular(node)]
        return {*nodes, *producers([place for node in nodes for place in dataflow.operands(node)], _is_layer)}

    @functools.cached_property
    def differences(self) -> set[Node]:
        """The sums whose cancellation can make an operand singular."""

        def may_cancel(node: Node) -> bool:
            return node.name in SUMS and (
                node.name == "sub" or May.BE_NEGATIVE in self.join(self.facts[node])
            )

        places = [
            dataflow.operands(node)[edge.operand] for node in self.formulas for edge in self.edges(node)
        ]
        return set(filter(may_cancel, producers(places, lambda node: node.name == "sub" or _is_layer(node))))

    @functools.cached_property
    def kinks(self) -> set[Node]:
        """Those that may have an uneven kink. That of `abs` is even, but for a sum like `x + abs(x)`."""
        terms = producers([x for node in self.differences for x in dataflow.operands(node)], _is_layer)
        return {node for node in self.formulas if node.name != "abs" or node in terms}

    @functools.cached_property
    def slope_factors(self) -> set[Node]:
        """The last operations that make a slope that may be singular, and that no value needs."""
        slopes = [
            dataflow.operands(node)[i]
            for node in self.facts
            for i in self.slopes(node)
            if self.may_be_singular(node, i)
        ]
        outcome = self.structure.unflatten([dataflow.Place(self.body, atom) for atom in self.body.outvars])
        values = producers(outcome.values, lambda node: False)
        return producers(slopes, lambda node: node.name in SUMS or node in values) - values

    def _is_source(self, node: Node) -> bool:
        return node.name in _FACTORIZATIONS or any(
            May.MOVE in self.facts[node][e.operand] for e in self.edges(node)
        )

    def constant(self, value: Value, aval: Aval) -> Fact:
        if isinstance(value, jax.core.Tracer) or not _is_real(aval) or aval.shape:
            return _ANY_SIGN | {May.BE_GUARD}
        number = float(np.asarray(value))
        sign = (
            _POSITIVE if number >= jnp.finfo(aval.dtype).tiny else _NOT_NEGATIVE if number >= 0 else _ANY_SIGN
        )
        return sign | {May.BE_GUARD} if 0 < abs(number) <= GUARD else sign

    def join(self, facts: Sequence[Fact]) -> Fact:
        return _POSITIVE.union(*facts)

    def equation(self, node: Node, facts: list[Fact]) -> list[Fact]:
        self.facts[node] = facts
        results = super().equation(node, facts)
        # What a branch or a loop returns depends on its test too.
        moves = node.op.kind is Kind.CONTROL and node.name in ("cond", "while")
        tested = facts[:1] if node.name == "cond" else facts
        return [x | {May.MOVE} for x in results] if moves and May.MOVE in self.join(tested) else results

    def primitive(self, node: Node, facts: list[Fact]) -> list[Fact]:
        inherited = self.join(facts) - _ANY_SIGN
        if May.MOVE in inherited:
            inherited -= {May.BE_GUARD}
        if not node.op.copies:
            inherited -= {May.BE_EXTREMUM}
        elif node.op.extremum and node.op.flow != "elementwise":
            inherited |= {May.BE_EXTREMUM}
        if self._is_source(node):
            inherited |= {May.BE_SINGULAR, May.NEED_LIMIT}
            is_root = node.name == "sqrt" and May.BE_NEGATIVE not in facts[0]
            is_its_slope = node.name == "div" and May.MOVE not in facts[0] and _is_norm(facts[1])
            if is_root or is_its_slope:
                inherited -= {May.NEED_LIMIT}
        elif node.name in ("log", "log1p") and self.edges(node):
            inherited |= {May.BE_LOG_OF_CONSTANT}
        if _is_layer(node) or May.BE_TANGENT in inherited:
            inherited -= {May.BE_SINGULAR, May.BE_LOG_OF_CONSTANT, May.NEED_LIMIT}
        if is_inner_argument(node, facts):
            inherited |= {May.MOVE, node}

        def result(aval: Aval) -> Fact:
            if is_ref_type(aval):  # Anything may be written to it later.
                return inherited | _ANY_SIGN | {May.MOVE}
            if not is_inexact(aval):
                return inherited & {May.MOVE} | _ANY_SIGN
            return inherited | (_sign(node, [x & _ANY_SIGN for x in facts]) if _is_real(aval) else _ANY_SIGN)

        return [result(var.aval) for var in node.eqn.outvars]


def producers(places: list[dataflow.Place], is_last: Callable[[Node], bool]) -> set[Node]:
    """Returns the operations that these values are made by, going back as far as those that are last."""

    def before(place: dataflow.Place) -> list[dataflow.Place]:
        node = place.producer
        if node is None or node.bodies:
            return dataflow.passed_from(place)
        return [] if is_last(node) else dataflow.operands(node)

    return {place.producer for place in dataflow.backward(places, before) if place.producer}


def is_inner_argument(node: Node, facts: list[Fact]) -> bool:
    return (
        node.name == "copy" and May.BE_TANGENT not in facts[0] and scopes.is_in(node, scopes.INNER_ARGUMENT)
    )


def _is_norm(fact: Fact) -> bool:
    return May.BE_SINGULAR in fact and not fact & {May.NEED_LIMIT, May.BE_LOG_OF_CONSTANT, May.BE_NEGATIVE}


def _is_layer(node: Node) -> bool:
    """Tells a network's products from those of geometry, whose sums are short."""
    if node.name != "dot_general":
        return node.op.kind is Kind.PRODUCT
    (contracted, _), _ = node.eqn.params["dimension_numbers"]
    return math.prod(node.eqn.invars[0].aval.shape[axis] for axis in contracted) > 16


def _is_real(aval: Aval) -> bool:
    return is_inexact(aval) and jnp.issubdtype(aval.dtype, jnp.floating)


def _sign(node: Node, signs: list[Fact]) -> Fact:
    """Each sign is a superset of those that say more."""
    name, eqn = node.name, node.eqn
    if len(signs) == 1 and (
        node.op.kind is Kind.IDENTITY or name in ("broadcast_in_dim", "reshape", "squeeze")
    ):
        return signs[0]
    if name in ("transpose", "stablenum_singular"):
        return signs[0]
    if name == "convert_element_type":
        narrows = eqn.params["new_dtype"].itemsize < eqn.invars[0].aval.dtype.itemsize
        return signs[0] | _NOT_NEGATIVE if narrows else signs[0]
    if name == "exp":
        return frozenset({May.UNDERFLOW})
    if name == "reduce_sum":
        return signs[0] if May.BE_ZERO in signs[0] else _POSITIVE
    if name == "max" or (name == "add" and _ANY_SIGN not in signs):
        return min(signs)
    if name in ("abs", "sqrt") or (name == "pow" and signs[0] != _ANY_SIGN):
        return signs[0] & _NOT_NEGATIVE
    squares = name == "square" or (name in ("mul", "dot_general") and eqn.invars[0] is eqn.invars[1])
    if (squares and (name != "dot_general" or not eqn.outvars[0].aval.ndim)) or eqn.params.get(
        "y", 1
    ) % 2 == 0:
        return _NOT_NEGATIVE
    return _NOT_NEGATIVE.union(*signs) if name in ("mul", "div") else _ANY_SIGN
