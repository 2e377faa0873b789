"""Traces a derivative, and finds the operations in it that may be singular."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from stablenum import _compat
from stablenum._jaxpr.nodes import Body, Node
from stablenum._stabilize import nudges
from stablenum._stabilize.precision import is_half
from stablenum._stabilize.program import Program
from stablenum._stabilize.roles import Role, operand_roles
from stablenum._stabilize.signs import Sign, operand_signs


class Traced:
    """A program's careful form as a jaxpr, with what is known of it before it runs.

    Attributes:
      structure: makes an `Outcome` of the body's results.
      edges: the singular points that each node's operands may reach.
      sites: the number of each node that may be singular in an operand that the derivative moves.
    """

    def __init__(self, program: Program, args: Sequence[jax.Array]) -> None:
        traced = jax.jit(lambda *xs: program.careful(*xs), keep_unused=True).trace(*args)
        self.body = Body(_compat.plain_jaxpr(traced))
        self.structure: Any = jax.tree.structure(traced.out_info)
        self.is_gradient = program.is_gradient
        self.roles = operand_roles(self.body, [_role(program, i) for i in range(program.arity)])
        signs = operand_signs(self.body)
        self.edges = {
            node: [edge for edge in nudges.edges(node) if _may_reach(node, edge, roles, signs[node])]
            for node, roles in self.roles.items()
        }
        self.sites = {node: number for number, node in enumerate(filter(self._is_site, self.roles))}

    def _is_site(self, node: Node) -> bool:
        operands = [0] if nudges.spectrum(node) is not None else [edge.operand for edge in self.edges[node]]
        return any(self.roles[node][i] == Role.MOVING for i in operands)

    def may_be_singular(self) -> bool:
        """Tells whether a slope may be infinite at a finite value. If not, there can only be leaks."""
        return bool(self.sites) or any(
            edges or node.name == "triangular_solve" for node, edges in self.edges.items()
        )

    def has_halves(self) -> bool:
        return any(is_half(var.aval) for node in self.roles for var in node.eqn.outvars)


def _role(program: Program, position: int) -> Role:
    if position in program.linear:
        return Role.LINEAR
    return Role.MOVING if position in program.moving else Role.CONSTANT


def _may_reach(node: Node, edge: nudges.Edge, roles: list[Role], signs: list[Sign]) -> bool:
    atom, role = node.eqn.invars[edge.operand], roles[edge.operand]
    if isinstance(atom, core.Literal) and np.ndim(atom.val) == 0:
        return bool(atom.val == edge.point)
    if node.name == "div" and role == Role.CONSTANT:  # At zero it has no finite value to repair.
        return False
    known = Sign.POSITIVE if edge.point == 0 else Sign.NOT_NEGATIVE
    return Role.LINEAR not in role and not (edge.point <= 0 and signs[edge.operand] >= known)
