"""Finds the values in which a fault is certain to reach a check that has failed.

A replay of a long run can end at such a value. Following the fault through the remaining iterations would
take as long as the run, and could only confirm it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from stablenum._finite import Severity
from stablenum._jaxpr.dataflow import Place, passed_from
from stablenum._jaxpr.nodes import Atom, Body, Node, variables
from stablenum._jaxpr.sites import holds_floats
from stablenum._primitives import Kind
from stablenum._replay import tags
from stablenum._step.traced import Check

_KEEP_ALL = ("broadcast_in_dim", "concatenate", "reshape", "rev", "squeeze", "stack", "tile", "transpose")
_KEEP_INFINITY = ("add", "add_any", "sub", "mul", "neg", "abs", "square", "sqrt", "convert_element_type")


class Certain:
    def __init__(self, body: Body, failed: Iterable[Check]) -> None:
        outputs = [check for check in failed if check.kind == "output"]
        self._for_nan = _Analysis(body, outputs, is_nan=True).marked
        strict = [check for check in outputs if check.limit is Severity.FINITE]
        self._for_infinity = _Analysis(body, strict, is_nan=False).marked

    def reaches_a_check(self, node: Node, slot: int, tag: np.uint32) -> bool:
        """Tells whether the fault with this tag, in one of the node's results, must reach a failed check."""
        marked = self._for_nan if tag & tags.NAN else self._for_infinity
        return bool(tag & tags.COMPUTED) and node.eqn.outvars[slot] in marked.get(node.home, ())


class _Analysis:
    """Goes backwards, and marks a value if any bad element of it makes some element of a marked one bad."""

    def __init__(self, body: Body, checks: Sequence[Check], is_nan: bool) -> None:
        self.marked: dict[Body, set[Atom]] = {}
        self._is_nan, positions = is_nan, {check.position for check in checks}
        self._mark(body, [i in positions for i in range(len(body.outvars))])

    def _mark(self, body: Body, results: Sequence[bool]) -> list[bool]:
        """Returns which of the body's arguments are marked, given which of its results are."""
        self.marked[body] = marked = set(_chosen(body.outvars, results))
        for node in reversed(body.nodes):
            outs = [var in marked for var in node.eqn.outvars]
            if node.bodies:
                marked.update(self._through(node, outs))
            elif any(outs):
                marked.update(variables(self._kept_by(node, outs)))
        return [var in marked for var in body.invars]

    def _through(self, node: Node, outs: list[bool]) -> set[Atom]:
        if not node.is_loop:  # A branch must keep the fault whichever way it goes.
            ways = [_chosen(node.operands_of(body), self._mark(body, outs)) for body in node.bodies]
            return set.intersection(*map(set, ways))
        body, first = node.bodies[-1], len(node.bodies[-1].invars) - len(node.eqn.invars) + node.carry.start
        while True:  # A carry counts only if every further iteration keeps it bad.
            arguments = self._mark(body, outs)
            lasting = [a and b for a, b in zip(outs[: node.carried], arguments[first:], strict=False)]
            if lasting == outs[: node.carried]:
                break
            outs[: node.carried] = lasting
        if node.eqn.params.get("length"):
            return set(_chosen(node.eqn.invars, arguments))
        if node.name == "while" and node.bodies[0].outvars[0].aval.ndim:  # Finished lanes drop their results.
            self._mark(body, [False] * len(outs))
        return set(_chosen(node.eqn.invars[node.carry], lasting))

    def _kept_by(self, node: Node, outs: list[bool]) -> list[Atom]:
        op, operands = node.op, node.eqn.invars
        if op.kind is Kind.IDENTITY:
            return _chosen(operands, outs)
        if not all(holds_floats(atom.aval) and atom.aval.size for atom in (*operands, *node.eqn.outvars)):
            return []
        if node.name == "mul" and any(_is_mask(Place(node.home, atom)) for atom in operands):
            return []
        is_power = node.name == "integer_pow" and node.eqn.params["y"] > 0
        is_sum = op.sums and op.flow in ("reduce", "cumulative", "dot")
        keeps_nan = (
            op.flow in ("elementwise", "reduce") and not op.drops_nan and node.name not in ("real", "imag")
        )
        if node.name in (*_KEEP_ALL, *_KEEP_INFINITY) or is_power or is_sum or (self._is_nan and keeps_nan):
            return operands
        return operands[:1] if node.name == "div" else []


def _chosen(atoms: Sequence[Atom], flags: Sequence[bool]) -> list[Atom]:
    return variables([atom for atom, flag in zip(atoms, flags, strict=True) if flag])


def _is_mask(place: Place) -> bool:
    """XLA turns a product with a cast of booleans into a select, which drops a NaN."""
    while place.atom.aval.dtype != np.bool_:
        if (node := place.producer) and node.name in ("convert_element_type", *_KEEP_ALL):
            place = Place(node.home, node.eqn.invars[0])
        elif len(earlier := passed_from(place)) == 1:
            (place,) = earlier
        else:
            return False
    return True
