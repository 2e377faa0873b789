"""Numbers the places where a fault can be produced, in program order and before anything is traced."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from stablenum._jaxpr import source
from stablenum._jaxpr.evaluate import mapped_axes
from stablenum._jaxpr.nodes import Body, Equation, Node
from stablenum._mesh import manual_axes, vary, varying_axes
from stablenum._primitives import Kind
from stablenum._tree import is_inexact

# "constant" is a NaN literal or a library's infinity, and "written" is an infinity of the user's.
SiteKind = Literal["operation", "argument", "closure", "constant", "written"]


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """A place where a fault can be produced.

    Attributes:
      node: the operation whose line the report gives. None for an argument.
      slot: which argument it is, or which of the node's results.
      shards: the name and size of each mapped mesh axis. The name is None where the value is replicated.
    """

    number: int
    kind: SiteKind
    node: Node | None
    slot: int
    aval: jax.core.ShapedArray
    shards: tuple[tuple[Any, int], ...]

    @property
    def size(self) -> int:
        """How many elements it has on all shards."""
        return self.aval.size * math.prod(size for _, size in self.shards)


class _Constant(NamedTuple):
    """A non-finite literal, perhaps broadcast. Its site is the place where something chooses or reads it."""

    kind: SiteKind
    reader: Node | None
    data: np.ndarray | None


class _Axis(NamedTuple):
    name: Any
    size: int
    typed: bool  # Without `check_vma`, as in `pmap`, nothing is typed as varying and anything may vary.


class Sites:
    """The sites of one program. Each table goes from a position in a list of values to its site.

    Attributes:
      arguments: the program's own.
      closures: for each body, among its constants.
      operands: for each node, among its operands. These are non-finite constants.
      results: for each node, among its results.
      returned: for each body, among its results. These too are constants.
      constants: for each node, the kind of each operand that is a non-finite constant.
      counts: for each body, how many sites it holds at any depth.
    """

    def __init__(self, body: Body) -> None:
        self.all: list[Site] = []
        self.closures: dict[Body, dict[int, Site]] = {}
        self.operands: dict[Node, dict[int, Site]] = {}
        self.results: dict[Node, dict[int, Site]] = {}
        self.returned: dict[Body, dict[int, Site]] = {}
        self.constants: dict[Node, tuple[SiteKind | None, ...]] = {}
        self.counts: dict[Body, int] = {}
        typed = bool(manual_axes() and varying_axes(vary(jnp.zeros(()))))
        self._axes = [_Axis(name, lax.axis_size(name), typed) for name in manual_axes()]
        self.arguments = {
            i: self._add("argument", None, i, var.aval)
            for i, var in enumerate(body.invars)
            if _fits(var.aval)
        }
        self._number(body, [None] * len(body.invars))

    def argument(self, body: Body, i: int) -> Site:
        """Returns the site of an argument. One with no floats cannot go bad, and has no number."""
        return self.arguments.get(i) or Site(-1, "argument", None, i, body.invars[i].aval, ())

    def _add(self, kind: SiteKind, node: Node | None, slot: int, aval: Any) -> Site:
        shards = tuple(
            (axis.name if axis.name in aval.mat.varying or not axis.typed else None, axis.size)
            for axis in self._axes
        )
        self.all.append(Site(len(self.all), kind, node, slot, aval, shards))
        return self.all[-1]

    def _claim(self, constants: Sequence[_Constant | None], atoms: Sequence[Any]) -> dict[int, Site]:
        return {
            i: self._add(constant.kind, constant.reader, 0, atom.aval)
            for i, (constant, atom) in enumerate(zip(constants, atoms, strict=True))
            if constant and _fits(atom.aval)
        }

    def _number(self, body: Body, given: Sequence[_Constant | None]) -> list[_Constant | None]:
        """Numbers a body whose operands are the constants `given`. Returns those that it returns."""
        first, known = len(self.all), dict(zip(body.invars, given, strict=True))
        closed = [
            _constant(x, "closure", body, var) for var, x in zip(body.constvars, body.consts, strict=True)
        ]
        self.closures[body] = self._claim(
            [c if c and c.kind == "closure" else None for c in closed], body.constvars
        )
        known |= {var: c for var, c in zip(body.constvars, closed, strict=True) if c and c.kind != "closure"}

        def read(atom: Any, role: str, reader: Node | None) -> _Constant | None:
            if not isinstance(atom, core.Literal):
                return known.get(atom)
            return _constant(atom.val, "closure" if np.ndim(atom.val) else role, reader, None)

        for node in body.nodes:
            outs = self._number_node(node, [read(atom, "operand", node) for atom in node.eqn.invars])
            known.update(zip(node.eqn.outvars, outs, strict=False))
        returned = [read(atom, "result", body.parent) for atom in body.outvars]
        passes_on = body.parent is not None and body.parent.is_call
        self.returned[body] = {} if passes_on else self._claim(returned, body.outvars)
        self.counts[body] = len(self.all) - first
        return returned if passes_on else []

    def _number_node(self, node: Node, given: list[_Constant | None]) -> list[_Constant | None]:
        eqn, kinds = node.eqn, tuple(constant and constant.kind for constant in given)
        self.constants[node], self.operands[node], self.results[node] = kinds, {}, {}
        if node.is_call:
            return self._number(node.bodies[0], node.operands_of(node.bodies[0], given))
        if node.bodies:
            self._number_control(node, given)
            return []
        if len(given) == 1 and given[0] and given[0].kind != "closure" and _keeps_constant(node):
            return given
        selects = node.name == "select_n" and "constant" in kinds

        def is_claimed(constant: _Constant | None) -> bool:
            if constant is None or constant.kind != "constant":
                return True
            # A maximum that starts from -inf, as in `softmax`, does not make that infinity.
            neutral = node.op.flow == "elementwise" and node.op.extremum
            return not (selects or (neutral and np.all(constant.data == -node.op.extremum * np.inf)))

        self.operands[node] = self._claim([c if is_claimed(c) else None for c in given], eqn.invars)
        if kind := "constant" if selects else _result_kind(node, any(kinds)):
            self.results[node] = {
                i: self._add(kind, node, i, var.aval) for i, var in enumerate(eqn.outvars) if _fits(var.aval)
            }
        return []

    def _number_control(self, node: Node, given: list[_Constant | None]) -> None:
        """A constant that a loop does not carry, and any that a branch reads, is claimed inside."""
        params, outer = node.eqn.params, self._axes
        fixed = node.carry.start if node.is_loop else len(given) if node.name == "cond" else 0
        self.operands[node] = self._claim([None] * fixed + given[fixed:], node.eqn.invars)
        if node.name == "shard_map":
            sizes = params["mesh"].shape
            self._axes = outer + [_Axis(name, sizes[name], params["check_vma"]) for name in mapped_axes(node)]
        for body in node.bodies:
            self._number(body, node.operands_of(body, given[:fixed] + [None] * (len(given) - fixed)))
        self._axes = outer


def holds_floats(aval: Any) -> bool:
    return isinstance(aval, jax.core.ShapedArray) and is_inexact(aval)


def _fits(aval: Any) -> bool:
    return holds_floats(aval) and aval.size > 0


def _constant(value: Any, role: str, place: Body | Node | None, var: Any) -> _Constant | None:
    """Classifies a literal or a closed-over array. `place` is its reader, or the body that holds `var`."""
    if not holds_floats(jax.typeof(value)):
        return None
    data = None
    if not isinstance(value, jax.Array) or (
        not isinstance(value, jax.core.Tracer) and len(value.devices()) == 1
    ):
        data = np.asarray(value)
        data = data.astype(np.float32) if data.itemsize < 4 else data
        if np.isfinite(data).all():
            return None
    reader = place.first_reader(var) if isinstance(place, Body) else place
    if data is None:
        return _Constant("closure", reader, None)
    has_nan = np.isnan(data).any()
    # A closed-over array of nothing but zeros and infinities is a mask that somebody wrote.
    if role == "closure" and (has_nan or data[np.isfinite(data)].any()):
        return _Constant("closure", reader, data)
    responsible = has_nan or source.written_by_library(reader, default=role == "operand")
    return _Constant("constant" if responsible else "written", reader, data)


def _keeps_constant(node: Node) -> bool:
    passes = node.op.kind is Kind.IDENTITY and node.name != "stablenum_mark"
    reshapes = node.name in ("broadcast_in_dim", "reshape", "convert_element_type", "neg")
    return (passes or reshapes) and holds_floats(node.eqn.outvars[0].aval)


def _result_kind(node: Node, has_constants: bool) -> SiteKind | None:
    if node.name == "gather":
        fill, mode = node.eqn.params["fill_value"], node.eqn.params["mode"]
        if mode != lax.GatherScatterMode.FILL_OR_DROP or (fill is not None and np.isfinite(fill)):
            return None
        return "written" if fill is not None and np.isinf(fill) else "operation"
    if node.op.tame or keeps_severity(node) or (not has_constants and _has_harmless_literal(node.eqn)):
        return None
    return "operation"


def keeps_severity(node: Node) -> bool:
    """Tells whether each element of the result is finite, infinite or NaN exactly when the operand's is."""
    if not node.op.exact:
        return False
    old, new = (atom.aval.dtype for atom in (node.eqn.invars[0], node.eqn.outvars[0]))
    if not jnp.issubdtype(new, jnp.inexact) or jnp.issubdtype(old, jnp.complexfloating):
        return old == new
    if not jnp.issubdtype(old, jnp.inexact):
        return old.kind == "b" or new.itemsize >= 4
    return old == new or jnp.finfo(new).bits > max(jnp.finfo(old).bits, 16)


def _has_harmless_literal(eqn: Equation) -> bool:
    """Tells whether this scales by or adds a small literal, as a third of an optimizer's operations do."""
    if eqn.primitive.name not in ("mul", "add", "sub"):
        return False
    dtype = eqn.outvars[0].aval.dtype
    literals = [atom.val for atom in eqn.invars if isinstance(atom, core.Literal) and not np.ndim(atom.val)]
    return bool(
        jnp.issubdtype(dtype, jnp.floating)
        and dtype.itemsize > 1
        and len(literals) == 1
        and jnp.finfo(dtype).tiny <= abs(float(literals[0])) <= 1  # A larger factor can overflow.
    )
