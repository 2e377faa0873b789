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
from stablenum._jaxpr.primitives import IDENTITIES, MOVES, names

Equation = Any  # A `JaxprEqn`, whose own annotations hide the shapes and dtypes of its operands.

# Primitives that pass their operands to one inner jaxpr, and the parameter that holds it.
CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "composite": "jaxpr",
    "call": "call_jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}


_HAVE_RULES = names("stablenum_scale stablenum_forward_only")


def variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


class Body:
    """The equations of one jaxpr, inside `parent`.

    With `expand`, a primitive from outside JAX that is written in JAX has that code as its body.
    """

    def __init__(self, jaxpr: Any, parent: Node | None = None, expand: bool = False) -> None:
        self.jaxpr, self.consts = _compat.open_jaxpr(jaxpr)
        self.parent = parent
        self.nodes = [Node(eqn, parent, expand) for eqn in self.jaxpr.eqns]

    def walk(self) -> Iterator[Node]:
        """Yields every node at any depth, in program order."""
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()

    def first_reader(self, var: Any) -> Node | None:
        """Returns the first operation that reads `var`, looking into calls and loops."""
        for node in self.nodes:
            if any(atom is var for atom in node.eqn.invars):
                for body in node.bodies:
                    for outer, inner in zip(node.operands_of(body), body.jaxpr.invars, strict=True):
                        if outer is var and (reader := body.first_reader(inner)):
                            return reader
                return node
        return self.parent


@dataclasses.dataclass(eq=False)
class Node:
    eqn: Equation
    parent: Node | None
    expand: bool

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @functools.cached_property
    def bodies(self) -> list[Body]:
        """The inner jaxprs that compute this node's results. Other primitives are opaque."""
        name, params = self.name, self.eqn.params
        if name in CALLS:
            inner = [params[CALLS[name]]]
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
        if home.partition(".")[0] == "jax" or self.name in MOVES | IDENTITIES | _HAVE_RULES:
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
        return [node for node in self.lineage() if node is not self and node.name in ("scan", "while")][::-1]
