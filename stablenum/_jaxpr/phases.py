"""Tells the operations that only a derivative needs from those that compute a value.

No single sign settles it. Transposed equations are backward, but a rule's coefficients (the
division in the derivative of `sqrt`) run with the forward pass and carry the primal's traceback.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from jax.extend import core

from stablenum import _compat
from stablenum._jaxpr import source
from stablenum._jaxpr.nodes import Body, Node
from stablenum._primitives import Kind

_CUSTOM = ("custom_jvp_call", "custom_vjp_call")
_DECOMPOSITIONS = ("eigh", "eig", "svd", "qr")  # Their derivatives are singular where they are not.
_PREPARATION = ("convert_element_type", "broadcast_in_dim", "pvary")


@dataclasses.dataclass(frozen=True)
class _StackFacts:
    """What an equation's traceback says.

    Attributes:
      anchor: the call that the user's program made. A primal and its derivative share it.
      in_rule: whether a derivative rule made the equation.
      in_builtin_rule: whether that rule was one of JAX's formulas, which make no primal.
    """

    anchor: tuple[Any, ...]
    in_rule: bool
    in_builtin_rule: bool


def _place(node: Node) -> _StackFacts:
    traceback = node.eqn.source_info.traceback
    anchor: list[Any] = []
    in_rule = builtin = False
    frames: Any = zip(*traceback.raw_frames(), strict=True) if traceback else ()
    for code, address in frames:
        if not source.is_machinery(code.co_filename):
            anchor.append((code, address))
        elif anchor and _compat.calls_derivative_rule(source.module_of(code.co_filename), code.co_name):
            in_rule, anchor = True, []
            builtin |= _compat.calls_builtin_rule(code.co_name)
    return _StackFacts(tuple(anchor), in_rule, builtin)


class Phases:
    """The phase of every node in a program."""

    def __init__(self, body: Body) -> None:
        self._places = {node: _place(node) for node in body.walk()}
        self._backward: set[Node] = set()
        self._needed: set[Node] = set()
        self._primals: dict[Any, Node] = {}
        self._forward: set[Any] = set()
        self._hoisted = _hoisted(body)
        self._find_needed(body, [True] * len(body.jaxpr.outvars))
        self._classify(body, False, {})

    def is_backward(self, node: Node | None) -> bool:
        return node in self._backward

    def primal(self, node: Node) -> str | None:
        """Names the primitive or function whose derivative a backward node is part of, if that is known."""
        for level in node.lineage():
            primal = self._primals.get(self._places[level].anchor)
            if primal is not None and primal.name in _CUSTOM:
                return primal.bodies[0].jaxpr.debug_info.func_name.lstrip("_")
            if primal is not None and not primal.bodies:
                return primal.name
            if not self._places[level].in_rule and level is not node:
                break
        return None

    def is_in_users_rule(self, node: Node | None) -> bool:
        """Tells whether the node is backward, and part of a derivative rule that the user wrote."""
        if node is None or node not in self._backward:
            return False
        # A rule that runs inside a `jit` or a loop has the frames of its call, and not its own.
        primals = (self._primals.get(self._places[level].anchor) for level in node.lineage())
        return source.is_in_users_rule(node) or any(
            _is_users_custom_call(p) and p not in list(node.lineage()) for p in primals
        )

    def _find_needed(self, body: Body, results: list[bool]) -> list[bool]:
        """Collects the nodes with a path to a result, or to a dead end, that is never transposed.

        The dead end is the loss, which `jax.grad` computes and drops.
        """
        needed: dict[Any, bool] = {}

        def note(atoms: Any, flags: Any) -> None:
            for atom, flag in zip(atoms, flags, strict=True):
                if not isinstance(atom, core.Literal):
                    needed[atom] = needed.get(atom, False) or flag

        note(body.jaxpr.outvars, results)
        for node in reversed(body.nodes):
            eqn = node.eqn
            outs = [needed.get(var, True) and _direction(node) != "transposed" for var in eqn.outvars]
            if any(outs):
                self._needed.add(node)
            if not node.bodies or node.name in ("while", "cond"):
                note(eqn.invars, [any(outs)] * len(eqn.invars))
            for inner in node.bodies:
                matched = len(inner.jaxpr.outvars) == len(outs)
                flags = self._find_needed(inner, outs if matched else [True] * len(inner.jaxpr.outvars))
                note(node.operands_of(inner), flags)
        return [needed.get(var, False) for var in body.invars]

    def _classify(self, body: Body, in_rule: bool, derived: dict[int, int]) -> None:
        """`derived` has the id of each tangent and coefficient, with how many `jvp`s its maker is in."""
        head: Node | None = None  # The first of a run of equations with one traceback.
        # A custom rule that calls its function for the value computes nothing else but the derivative.
        calling = {
            self._places[node].anchor
            for node in body.nodes
            if node.name in _CUSTOM and self._places[node].in_rule
        }
        for node in body.nodes:
            place, direction = self._places[node], _direction(node)
            if direction == "plain" and not self._hoisted.isdisjoint(node.lineage()):
                direction = "differentiated"
            traceback = node.eqn.source_info.traceback
            if head is None or head.eqn.source_info.traceback is not traceback:
                head = node
            if head.name in _PREPARATION or node.name in _DECOMPOSITIONS:
                head = node
            identity = id(traceback), node.name
            depth = _jvp_depth(node) if direction == "differentiated" else 0
            if custom := _custom_call_around(node):
                backward = custom in self._backward
            elif direction == "recomputed":
                # The slope of a power holds a second power.
                backward = identity not in self._forward or (node.name == "pow" and head is not node)
            elif direction == "differentiated":
                follows = head is not node
                # `jax.numpy` wraps these functions one to one, so what follows is their derivative.
                is_single = head.op.domain is not None or head.name in _DECOMPOSITIONS
                backward = place.in_builtin_rule or (follows and is_single)
                backward |= node not in self._needed and (follows or in_rule or place.in_rule)
                if not node.bodies:
                    is_derived = any(derived.get(id(atom), depth + 1) <= depth for atom in node.eqn.invars)
                    is_derived |= node.name == "add_any" or (follows and _is_tangent_of(head, node))
                    is_derived |= (
                        place.in_rule and place.anchor in calling and node.op.kind is Kind.ELEMENTWISE
                    )
                    if is_derived and len(node.eqn.outvars) == 1:
                        backward, derived[id(node.eqn.outvars[0])] = True, depth
            else:
                backward = direction == "transposed"
            if backward:
                self._backward.add(node)
            else:
                self._forward.add(identity)
                known = self._primals.get(place.anchor)
                if place.anchor and (known is None or _rank(node) > _rank(known)):
                    self._primals[place.anchor] = node
            for inner in node.bodies:
                pairs = zip(node.operands_of(inner), inner.invars, strict=True)
                within = {id(var): derived[id(atom)] for atom, var in pairs if id(atom) in derived}
                self._classify(inner, in_rule or place.in_rule, within)
                results = (
                    zip(inner.outvars, node.eqn.outvars, strict=False) if inner is node.bodies[-1] else ()
                )
                derived.update((id(var), within[id(atom)]) for atom, var in results if id(atom) in within)


def _custom_call_around(node: Node) -> Node | None:
    """JAX never differentiates the body of a function with its own rule, but that body may take a derivative.

    Returns the innermost such function around the node, unless the node is part of such a derivative.
    """
    for level in node.lineage():
        if level is not node and level.name in _CUSTOM:
            return level
        if not {"jvp", "transpose"}.isdisjoint(source.transformations(level)):
            return None
    return None


def _hoisted(body: Body) -> set[Node]:
    """JAX takes what no iteration changes out of a differentiated `scan`, and drops its name stack."""
    scans = [node for node in body.walk() if node.name == "scan" and _direction(node) == "transposed"]
    inside = {id(inner.eqn.source_info.traceback) for scan in scans for inner in scan.bodies[0].walk()}
    return {node for node in body.walk() if id(node.eqn.source_info.traceback) in inside}


def _is_users_custom_call(node: Node | None) -> bool:
    if node is None or node.name not in _CUSTOM:
        return False
    file = node.bodies[0].jaxpr.debug_info.func_filename
    return file is not None and source.module_of(file) is None


def _jvp_depth(node: Node) -> int:
    return sum(source.transformations(level).count("jvp") for level in node.lineage())


def _is_tangent_of(head: Node, node: Node) -> bool:
    """Tells whether `node` applies the slope of `head`, which has the same traceback, to a tangent."""
    ours, theirs = node.eqn.invars, head.eqn.invars
    if head.name == "exp":
        return node.name == "mul" and ours[1] is head.eqn.outvars[0] and ours[0] is not theirs[0]
    is_bilinear = head.name == "mul" or head.op.kind is Kind.PRODUCT
    shares_a_factor = any(a is b for a, b in zip(ours, theirs, strict=False))
    same = node.name == head.name and node.eqn.outvars[0].aval.shape == head.eqn.outvars[0].aval.shape
    return is_bilinear and same and (shares_a_factor or any(isinstance(a, core.Literal) for a in ours))


def _rank(node: Node) -> int:
    """Orders the forward equations of one call by how well they name it."""
    if _is_users_custom_call(node):
        return 4
    if node.op.kind is Kind.MATRIX and node.op.flow == "matrix":
        return 3
    return 2 if node.op.domain and node.name != "div" else int(node.name not in _PREPARATION)


def _direction(node: Node) -> str:
    differentiated = False
    for level in node.lineage():
        for name, is_transform in reversed(_compat.name_stack(level.eqn)):
            if name == _compat.RECOMPUTED_SCOPE:
                return "recomputed"
            if is_transform and name == "transpose":
                return "transposed"
            differentiated |= is_transform and name == "jvp"
    return "differentiated" if differentiated else "plain"


def is_differentiated(node: Node) -> bool:
    """Tells whether the node belongs to a differentiated function, in either phase."""
    return _direction(node) != "plain"


def is_in_last_transposition(node: Node) -> bool:
    """Tells whether the node is transposed, and not in a gradient that is itself a part of the loss."""
    names = (name for level in reversed(list(node.lineage())) for name in source.transformations(level))
    outermost = next((name for name in names if name in ("jvp", "transpose")), None)
    return outermost == "transpose" and _direction(node) == "transposed"
