"""Finds which operands in a derivative are tangents, and which depend on what is differentiated."""

from __future__ import annotations

import enum
import functools
import operator
from collections.abc import Sequence

from jax.extend import core

from stablenum import _compat
from stablenum._jaxpr.nodes import Body, Node
from stablenum._stabilize.names import INNER_SLOPE, INNER_VALUE
from stablenum._tree import is_inexact


class Role(enum.Flag):
    CONSTANT = 0
    MOVING = enum.auto()  # It depends on an argument with respect to which a derivative is taken.
    LINEAR = enum.auto()  # It is a tangent or a cotangent.


def in_scope(node: Node, name: str) -> bool:
    return any((name, False) in _compat.name_stack(level.eqn) for level in node.lineage())


def operand_roles(body: Body, roles: Sequence[Role]) -> dict[Node, list[Role]]:
    """Returns the role of each node's operands, given those of the body's arguments."""
    found: dict[Node, list[Role]] = {}
    _follow(body, roles, found)
    return found


def _follow(body: Body, roles: Sequence[Role], found: dict[Node, list[Role]]) -> list[Role]:
    known = dict(zip(body.jaxpr.invars, roles, strict=True))

    def read(atom: core.Var | core.Literal) -> Role:
        return Role.CONSTANT if isinstance(atom, core.Literal) else known.get(atom, Role.CONSTANT)

    for node in body.nodes:
        operands = [read(atom) for atom in node.eqn.invars]
        if not node.bodies and (in_scope(node, INNER_VALUE) or in_scope(node, INNER_SLOPE)):
            # What an inner derivative moves can no longer be told.
            pairs = zip(operands, node.eqn.invars, strict=True)
            operands = [
                role if isinstance(atom, core.Literal) else role | Role.MOVING for role, atom in pairs
            ]
        found[node] = operands
        for var, role in zip(node.eqn.outvars, _results(node, operands, found), strict=True):
            known[var] = role if is_inexact(var.aval) else Role.CONSTANT
    return [read(atom) for atom in body.jaxpr.outvars]


def _union(roles: Sequence[Role]) -> Role:
    return functools.reduce(operator.or_, roles, Role.CONSTANT)


def _results(node: Node, operands: list[Role], found: dict[Node, list[Role]]) -> list[Role]:
    if not node.bodies:
        return [_union(operands)] * len(node.eqn.outvars)
    if node.name not in ("scan", "while"):
        branches = [_follow(body, node.operands_of(body, operands), found) for body in node.bodies]
        return [_union(roles) for roles in zip(*branches, strict=True)]
    if node.name == "scan":
        start, carried = _compat.scan_arity(node.eqn)
    else:
        carried = len(node.eqn.outvars)
        start = len(operands) - carried
    operands = list(operands)
    while True:  # Until the carried values gain no more roles.
        results = [_follow(body, node.operands_of(body, operands), found) for body in node.bodies][-1]
        before = operands[start : start + carried]
        after = [old | new for old, new in zip(before, results, strict=False)]
        if after == before:
            return after + results[carried:]
        operands[start : start + carried] = after
