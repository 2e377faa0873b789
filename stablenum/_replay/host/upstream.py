"""Follows the zero or the negative number that an operation could not take back to where it was produced."""

from __future__ import annotations

import collections
import dataclasses
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from stablenum._finite import widen
from stablenum._jaxpr import source
from stablenum._jaxpr.dataflow import Place, passed_from
from stablenum._jaxpr.nodes import Node
from stablenum._jaxpr.sites import Site, holds_floats
from stablenum._mesh import largest, manual_axes, spread_like
from stablenum._primitives import Kind
from stablenum._replay import flow, operands, rules, tags
from stablenum._replay.describe import at, function_name, position
from stablenum._replay.host.kernels import Region
from stablenum._replay.host.operations import HostOperations
from stablenum._replay.host.records import Event, Maker
from stablenum._report.facts import OperandSource
from stablenum._report.render import subscript

Sought = Literal["zero", "negative"]
_MOST_EVENTS = 32  # Operations to look back through. The arrays of each are kept in memory.


def ancestors(events: list[Event], serial: int) -> set[int]:
    """Returns the events whose arrays the way back from an operation may need, the nearest first."""
    node = events[serial].cause
    if isinstance(node, Site) or not (node.op.domain or node.name == "rem"):
        return set()
    found: set[int] = set()
    waiting = collections.deque([events[serial].makers[_singular_operand(node)]])
    while waiting and len(found) < _MOST_EVENTS:
        if (maker := waiting.popleft()) and maker[0] not in found:
            found.add(maker[0])
            cause, makers = events[maker[0]]
            if isinstance(cause, Node) and cause.op.keeps_zero and cause.op.kind is not Kind.PRODUCT:
                waiting += makers
    return found


def _singular_operand(node: Node) -> int:
    return 1 if node.name in ("div", "rem") else 0


class _Behind(NamedTuple):
    """The elements of one operand that a result element depends on.

    Attributes:
      element: the first of them that is what is sought, or -1.
      value: what that holds. For an elementwise operation, what the only one holds.
      others: whether some are not what is sought.
    """

    element: Any
    value: Any
    others: Any


def _is(sought: Sought, x: jax.Array) -> jax.Array:
    x = widen(x)
    return x == 0 if sought == "zero" else x.real < 0


def _pick(x: jax.Array, like: jax.Array, element: jax.Array) -> jax.Array:
    """Reads one element in a way that shards well. `x` is broadcast to `like`."""
    here = tags.elements(like) == element
    found = jnp.sum(jnp.where(here, spread_like(x, like), jnp.zeros((), x.dtype)), dtype=x.dtype)
    return operands.from_first_shard(found, jnp.where(here.any(), 0, 1), manual_axes())


def _behind(
    static: tuple[rules.Rule, int, int, Sought],
    values: list[jax.Array],
    outs: list[jax.Array],
    element: jax.Array,
) -> _Behind:
    rule, operand, slot, sought = static
    x, out = jnp.asarray(values[operand]), outs[slot]
    hit, numbered = _is(sought, x), tags.encode(tags.elements(x))

    def depends_on(tag: jax.Array) -> jax.Array:
        if rule.row.flow != "elementwise" and not rule.selects:
            given = [tag if i == operand else None for i in range(len(values))]
            tag = flow.inherited(rule.row, flow.Operation(rule.eqn, values, given, outs), measures=False)[
                slot
            ]
        return _pick(tag, out, element)

    first, other = (depends_on(jnp.where(mask, numbered, tags.NONE)) for mask in (hit, ~hit))
    value = _pick(widen(x).real, x, tags.decode(jnp.where(first > 0, first, other)))
    return _Behind(jnp.where(first > 0, tags.decode(first), -1), value, other > 0)


def _whole(_: None, x: jax.Array, element: jax.Array) -> tuple[jax.Array, jax.Array]:
    nonzero = largest(jnp.any(widen(x) != 0).astype(jnp.int32), manual_axes())
    return nonzero, _pick(widen(x).real, x, element)


class Trail:
    """The way back from one fault, through the arrays that `run` has kept."""

    def __init__(self, run: HostOperations) -> None:
        self._run, self._replay = run, run.replay

    def operand_source(self, maker: Maker, element: int, numbers: list[complex]) -> OperandSource | None:
        """`numbers` are the operands of the responsible element."""
        node = self._run.events[maker[0]].cause
        if isinstance(node, Site) or not (node.op.domain or node.name == "rem") or not numbers:
            return None
        operand = _singular_operand(node)
        x, domain = numbers[operand], node.op.domain
        if x == 0:
            sought: Sought = "zero"
        elif domain and domain.low == 0 and not isinstance(x, complex) and x < 0:
            sought = "negative"
        else:
            return None
        return self._follow(maker, operand, self._look(maker, operand, element, sought).element, sought, ())

    def _look(self, maker: Maker, operand: int, element: int, sought: Sought) -> _Behind:
        kept, node = self._run.kept[maker[0]], self._run.events[maker[0]].cause
        assert isinstance(node, Node)
        rule = self._replay.rules(node)[0]
        if node.op.kind is Kind.IDENTITY:
            rule = rules.ELEMENTWISE
        kernel = self._run.kernels.get(_behind, (rule, operand, maker[1], sought), kept.region, agreed=True)
        return _Behind(*(x.item() for x in jax.device_get(kernel(kept.values, kept.outs, np.int32(element)))))

    def _follow(
        self, reader: Maker, operand: int, element: int, sought: Sought, way: tuple[str, ...]
    ) -> OperandSource | None:
        """Explains one element of an operand of `reader`."""
        event = self._run.events[reader[0]]
        assert isinstance(event.cause, Node)
        maker, atom = event.makers[operand], event.cause.eqn.invars[operand]
        if isinstance(atom, core.Literal):
            return OperandSource(
                "constant", "", np.asarray(atom.val).dtype, at(self._replay, event.cause), way=way
            )
        if element >= 0 and _is_closed_over(Place(event.cause.home, atom)):
            return self._closure(reader, operand, atom.aval, element, way)
        if maker is None or maker[0] not in self._run.kept or element < 0:
            return None
        if self._run.kept[maker[0]].region != self._run.kept[reader[0]].region:  # Elements are numbered anew.
            cause = self._run.events[maker[0]].cause
            return self._input(cause, maker, None, way) if isinstance(cause, Site) else None
        cause = self._run.events[maker[0]].cause
        if isinstance(cause, Site):
            return self._input(cause, maker, element, way)
        return self._operation(cause, maker, element, sought, way)

    def _read(self, x: Any, element: int, region: Region | None) -> tuple[bool, float]:
        """Returns whether any element of `x` is not zero, and the value of this one."""
        kernel = self._run.kernels.get(_whole, None, region, agreed=True)
        nonzero, value = jax.device_get(kernel(x, np.int32(element)))
        return bool(nonzero), value.item()

    def _closure(
        self, reader: Maker, operand: int, aval: Any, element: int, way: tuple[str, ...]
    ) -> OperandSource:
        kept = self._run.kept[reader[0]]
        nonzero, value = self._read(kept.values[operand], element, kept.region)
        index = tuple(map(int, np.unravel_index(element % aval.size, aval.shape)))
        name, numbers = f"{aval.dtype}{subscript(aval.shape)}", (_plain(value, aval),)
        return OperandSource("closure", name, aval.dtype, "", numbers, index if nonzero else None, way)

    def _input(
        self, site: Site, maker: Maker, element: int | None, way: tuple[str, ...]
    ) -> OperandSource | None:
        kept = self._run.kept[maker[0]]
        nonzero, value = self._read(kept.outs[0], element or 0, kept.region)
        if site.kind != "argument" or (nonzero and element is None):
            return None
        index = position(site, element or 0, None)[0] if nonzero or not site.aval.ndim else None
        name = self._replay.step.input_paths[site.slot]
        return OperandSource("argument", name, site.aval.dtype, "", (_plain(value, site.aval),), index, way)

    def _operation(
        self, node: Node, maker: Maker, element: int, sought: Sought, way: tuple[str, ...]
    ) -> OperandSource | None:
        op, aval = node.op, node.eqn.outvars[maker[1]].aval
        each = op.flow == "elementwise" or op.kind is Kind.IDENTITY or node.name == "select_n"
        here = OperandSource("operation", node.name, aval.dtype, at(self._replay, node), way=way)
        here = dataclasses.replace(here, functions=tuple(map(function_name, source.stack(node))))
        if op.flow == "scatter" and any("segment_" in frame.function for frame in source.stack(node)):
            return (
                here
                if self._look(maker, 2, element, sought)[::2] != (-1, False)
                else _as(here, "empty segment")
            )
        carriers = self._carriers(node, maker, element, each)
        behind = {i: self._look(maker, i, element, sought) for i in carriers}
        if node.name == "select_n":
            chosen = 1 + int(behind[0].value)
            behind = {chosen: behind[chosen]}
        numbers = tuple(_plain(b.value, node.eqn.invars[i].aval) for i, b in behind.items()) if each else ()
        if sought == "zero" and node.eqn.invars and _has_lost_constant(node):
            return _as(here, "lost constant")
        # In a product, one zero is enough.
        needs_one = each or op.kind is Kind.MOVE or (sought == "zero" and op.underflows)
        hits = [i for i, b in behind.items() if b.element >= 0 and (needs_one or not b.others)]
        sums = node.name in ("add", "add_any", "sub")
        if sought == "zero":
            passes = op.keeps_zero and hits and (len(hits) == 2 if sums else node.name != "div" or 0 in hits)
            passes = passes and not (op.extremum and each)
        else:
            passes = hits and (
                op.copies
                or node.name in ("mul", "div", "reduce_sum")
                or (node.name == "add" and (len(hits) == 2 or _adds_a_constant(node)))
            )
        if passes and op.kind is not Kind.PRODUCT:
            moves = op.kind in (Kind.MOVE, Kind.IDENTITY) or node.name == "convert_element_type"
            longer = way if moves else (node.name, *way)
            earlier = self._follow(maker, hits[0], behind[hits[0]].element, sought, longer)
            return earlier if earlier or moves else _as(here, numbers=numbers)  # A move is no source.
        if sought == "negative" and not holds_floats(aval) and node.name in ("add", "mul") and not hits:
            return _as(here, "wrapping", numbers)
        if (
            sought == "zero"
            and op.underflows
            and holds_floats(aval)
            and not hits
            and np.isfinite(numbers).all()
        ):
            in_det = "det" in here.functions
            return _as(dataclasses.replace(here, name="det") if in_det else here, "underflow", numbers)
        return _as(here, "cancellation" if sums else "operation", numbers)

    def _carriers(self, node: Node, maker: Maker, element: int, each: bool) -> list[int]:
        """Returns the operands whose elements can be followed. Only floats have tags for the flow rules."""
        avals = [atom.aval for atom in node.eqn.invars]
        if node.op.kind is Kind.IDENTITY:
            return [maker[1]]
        if each:
            return [i for i, aval in enumerate(avals) if not jnp.issubdtype(aval.dtype, jax.dtypes.extended)]
        if not node.op.keeps_zero or node.op.kind is Kind.PRODUCT or not all(aval.size for aval in avals):
            return []
        if node.name in ("concatenate", "stack"):  # Of what may be hundreds, one holds the element.
            return [i for i in [_joined_operand(node, element)] if holds_floats(avals[i])]
        return [0] if len(avals) == 1 else [i for i, aval in enumerate(avals) if holds_floats(aval)]


def _is_closed_over(place: Place) -> bool:
    """Tells whether this is an array that the step closes over, perhaps passed on through calls."""
    while not place.is_constant and not place.producer and place.body.parent and place.body.parent.is_call:
        (place,) = passed_from(place)
    return place.is_constant and not isinstance(place.atom, core.Literal)


def _adds_a_constant(node: Node) -> bool:
    """An epsilon does not make a number negative, so the way back goes on through the other operand."""
    return any(
        isinstance(atom, core.Literal) and np.all(np.asarray(atom.val).real >= 0) for atom in node.eqn.invars
    )


def _has_lost_constant(node: Node) -> bool:
    """Tells an `x + eps` or a `maximum(x, eps)` in a dtype that has rounded the usual epsilons to zero."""
    last, dtype = node.eqn.invars[-1], node.eqn.outvars[0].aval.dtype
    if node.name not in ("add", "max") or not isinstance(last, core.Literal) or np.any(last.val):
        return False
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and float(jnp.finfo(dtype).smallest_subnormal) > 1e-12
    return is_narrow and not source.is_inside_jax_function(node)


def _joined_operand(node: Node, element: int) -> int:
    eqn, joined = node.eqn, node.eqn.outvars[0].aval
    index = np.unravel_index(element % joined.size, joined.shape)  # The numbers go on from shard to shard.
    if node.name == "stack":
        return int(index[eqn.params["axis"]])
    axis = eqn.params["dimension"]
    return int(
        np.searchsorted(np.cumsum([atom.aval.shape[axis] for atom in eqn.invars]), index[axis], "right")
    )


def _plain(value: float, aval: Any) -> float:
    return value if jnp.issubdtype(aval.dtype, jnp.inexact) else int(value)


def _as(place: OperandSource, how: Any = "operation", numbers: tuple[float, ...] = ()) -> OperandSource:
    return dataclasses.replace(place, how=how, numbers=numbers)
