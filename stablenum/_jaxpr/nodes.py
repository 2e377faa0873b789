"""A jaxpr unfolded into a tree.

JAX caches inner traces, so two calls can share one equation. A node is an equation at one place
in the program, which is what has a source line, a scope and a phase.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend import core

from stablenum import _compat
from stablenum._primitives import UNKNOWN, Edge, Kind, Op, op_of
from stablenum._tree import is_inexact

# JAX's own annotations for these hide the shapes and dtypes, so the names are only for the reader.
Equation = Any  # A `JaxprEqn`.
Atom = Any  # A variable or a literal of a jaxpr.
Aval = Any  # An abstract value, which is a `ShapedArray` unless it is a token.
Value = Any  # An array, a tracer or a Python number.

# The names that `stabilize` puts on equations: on all that it wraps, and on the `cond` that may repair them.
STABILIZE, REPAIR_SCOPE = "stabilize", "stablenum_repair"
# The `cond` in which `stabilize` looks for limits counts as one operation of this name. It runs thousands of
# derivatives at other arguments, and none of their NaNs is the user's.
SEARCH_SCOPE = "stablenum_search"


def variables(atoms: Sequence[Atom]) -> list[Atom]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


class Body:
    """The equations of one jaxpr, inside `parent`.

    Args:
      expand: whether a primitive from outside JAX that is written in JAX has that code as its body.
      captured: values for the jaxpr's first operands, which then count among its constants.
    """

    def __init__(
        self, jaxpr: Any, parent: Node | None = None, expand: bool = False, captured: Sequence[jax.Array] = ()
    ) -> None:
        self.jaxpr, consts = _compat.open_jaxpr(jaxpr)
        self.consts = [*consts, *captured]
        self.constvars = [*self.jaxpr.constvars, *self.jaxpr.invars[: len(captured)]]
        self.invars, self.outvars = self.jaxpr.invars[len(captured) :], self.jaxpr.outvars
        self.parent = parent
        self.nodes = [Node(eqn, self, expand) for eqn in self.jaxpr.eqns]

    def walk(self) -> Iterator[Node]:
        """Yields every node at any depth, in program order."""
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()

    @functools.cached_property
    def size(self) -> int:
        """How many nodes there are at any depth."""
        return sum(1 + sum(body.size for body in node.bodies) for node in self.nodes)

    @functools.cached_property
    def producers(self) -> dict[Atom, Node]:
        return {var: node for node in self.nodes for var in node.eqn.outvars}

    @functools.cached_property
    def constants(self) -> dict[Atom, Value]:
        return dict(zip(self.constvars, self.consts, strict=True))

    @functools.cached_property
    def positions(self) -> dict[Atom, int]:
        return {var: position for position, var in enumerate(self.invars)}

    @functools.cached_property
    def operand_positions(self) -> list[int]:
        """For each of its arguments, which of the parent's operands that is."""
        assert self.parent is not None
        return self.parent.operands_of(self, list(range(len(self.parent.eqn.invars))))

    @functools.cached_property
    def finished(self) -> dict[Node, list[Atom]]:
        """For each node, the variables that nothing needs once it has run."""
        return self._last_uses(results=False)

    @functools.cached_property
    def completed(self) -> dict[Node, list[Atom]]:
        """For each node, the body's results that no later node reads."""
        return self._last_uses(results=True)

    def _last_uses(self, results: bool) -> dict[Node, list[Atom]]:
        last = {var: node for node in self.nodes for var in (*variables(node.eqn.invars), *node.eqn.outvars)}
        returned = set(variables(self.outvars))
        found: dict[Node, list[Atom]] = {node: [] for node in self.nodes}
        for var, node in last.items():
            if (var in returned) == results:
                found[node].append(var)
        return found

    def first_reader(self, var: Atom) -> Node | None:
        """Returns the first operation that reads `var`, looking into calls and loops."""
        for node in self.nodes:
            if any(atom is var for atom in node.eqn.invars):
                for body in node.bodies:
                    for outer, inner in zip(node.operands_of(body), body.invars, strict=True):
                        if outer is var and (reader := body.first_reader(inner)):
                            return reader
                return node
        return self.parent


@dataclasses.dataclass(eq=False)
class Node:
    """One equation at one place in the program. `home` is the body that it stands in."""

    eqn: Equation
    home: Body
    expand: bool

    @property
    def parent(self) -> Node | None:
        return self.home.parent

    @functools.cached_property
    def name(self) -> str:
        name = self.eqn.primitive.name
        is_search = name == "cond" and _compat.name_stack(self.eqn)[-1:] == [(SEARCH_SCOPE, False)]
        return SEARCH_SCOPE if is_search else name

    @functools.cached_property
    def op(self) -> Op:
        eqn = self.eqn
        if self.name == "scatter" and eqn.params["update_jaxpr"] is not None:  # `x.at[i].apply(f)`
            return op_of("scatter-apply")
        if self.name == "bitcast_convert_type" and eqn.invars[0].aval.shape == eqn.outvars[0].aval.shape:
            return op_of("copy" if eqn.invars[0].aval.dtype == eqn.outvars[0].aval.dtype else "bitcast-each")
        return op_of(self.name)

    @property
    def edges(self) -> tuple[Edge, ...]:
        """The singular points of its float operands."""
        if self.name == "integer_pow" and self.eqn.params["y"] >= 0:
            return ()
        return tuple(edge for edge in self.op.edges if is_inexact(self.eqn.invars[edge.operand].aval))

    @functools.cached_property
    def bodies(self) -> list[Body]:
        """The inner jaxprs that compute this node's results. Other primitives are opaque."""
        name, params = self.name, self.eqn.params
        if self.op.body:
            inner = [params[self.op.body]]
        elif name in ("scan", "shard_map"):
            inner = [params["jaxpr"]]
        elif name == "while":
            inner = [params["cond_jaxpr"], params["body_jaxpr"]]
        elif name == "cond":
            inner = list(params["branches"])
        elif name == "custom_linear_solve":
            inner = [params["jaxprs"].solve]
        else:
            inner = self._implementation() if self.expand else []
        return [Body(jaxpr, self, self.expand) for jaxpr in inner]

    def _implementation(self) -> list[Any]:
        primitive = self.eqn.primitive
        home = getattr(getattr(primitive.impl, "func", primitive.impl), "__module__", None) or "jax"
        if home.partition(".")[0] == "jax" or self.op is not UNKNOWN:
            return []
        try:
            with self.eqn.ctx.manager:
                jaxpr = jax.make_jaxpr(lambda *xs: primitive.impl(*xs, **self.eqn.params))(
                    *(atom.aval for atom in self.eqn.invars)
                )
        except Exception:  # It needs concrete arrays, so it stays opaque.
            return []
        same = [(a.shape, a.dtype) for a in jaxpr.out_avals] == [
            (v.aval.shape, v.aval.dtype) for v in self.eqn.outvars
        ]
        calls_itself = any(node.name == self.name for node in Body(jaxpr).walk())
        return [jaxpr] if same and not calls_itself else []

    @property
    def is_call(self) -> bool:
        """Whether its one body runs once, on its operands."""
        return bool(self.bodies) and self.op.kind is not Kind.CONTROL

    @property
    def is_loop(self) -> bool:
        return self.name in ("scan", "while")

    @functools.cached_property
    def carry(self) -> slice:
        """For a loop, the operands that it carries. Constants come before them, and a scan's `xs` after.

        The carry is also the first of the results, and the first of what the body returns.
        """
        if self.name == "scan":
            constants, carried = _compat.scan_arity(self.eqn)
            return slice(constants, constants + carried)
        return slice(len(self.eqn.invars) - len(self.eqn.outvars), len(self.eqn.invars))

    @property
    def carried(self) -> int:
        """How many values a loop carries."""
        return self.carry.stop - self.carry.start

    def operands_of(self, body: Body, operands: list[Any] | None = None) -> list[Any]:
        """Picks the operands that `body` takes, from the equation's own or from their stand-ins."""
        params = self.eqn.params
        operands = list(self.eqn.invars if operands is None else operands)
        if self.name == "cond":
            return operands[1:]
        if self.name == "while":
            test, step = params["cond_nconsts"], params["body_nconsts"]
            return operands[:test] + operands[test + step :] if body is self.bodies[0] else operands[test:]
        if self.name == "custom_linear_solve":
            lengths = params["const_lengths"]
            start = lengths.matvec + lengths.vecmat
            return operands[start : start + lengths.solve] + operands[sum(lengths) :]
        return operands

    def lineage(self) -> Iterator[Node]:
        """Yields this node, then those that enclose it."""
        node: Node | None = self
        while node is not None:
            yield node
            node = node.parent

    def loops(self) -> list[Node]:
        """Returns the enclosing loops, outermost first."""
        return [node for node in self.lineage() if node is not self and node.is_loop][::-1]
