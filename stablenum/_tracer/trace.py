"""The rule table that carries a key beside every float element, and notes where faults are born."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stablenum._finite import widen
from stablenum._jaxpr import source
from stablenum._jaxpr.evaluate import Evaluator, bind
from stablenum._jaxpr.nodes import Body, Node
from stablenum._jaxpr.phases import Phases
from stablenum._jaxpr.primitives import IDENTITIES, MOVES
from stablenum._mesh import largest, manual_axes, spread_like, vary
from stablenum._tracer import effects, flow, keys, ledger, repair
from stablenum._tracer.keys import NONE, Key
from stablenum._tracer.ledger import Entry, Ledger, Query, Site
from stablenum._tree import is_inexact

RAISED = "the operands of the check that raised"
_SUMS = ("dot_general", "conv_general_dilated", "reduce_sum", "cumsum", "reduce_window_sum")
_KEEPS_CONSTANT = ("broadcast_in_dim", "convert_element_type", "reshape", "pvary", "copy", "reshard", "neg")
_KEEPS_PREDICATE = ("broadcast_in_dim", "reshape", "squeeze", "pvary", "convert_element_type")


class Shadowed(NamedTuple):
    """A value and its keys. None stands for all zeros. A boolean has the keys of what it compared."""

    value: Any
    key: Key | None = None


@dataclasses.dataclass(frozen=True)
class Unclaimed:
    """A NaN literal or a library's infinity. It becomes a fault where something chooses or reads it."""

    value: Any
    reader: Node | None
    key = None


@dataclasses.dataclass(frozen=True)
class Options:
    """Attributes:
    allow_inf: for each mark that is checked, whether it may be infinite.
    coarse: whether to follow whole arrays, which needs no memory for keys.
    raised: whether the step raised by itself, so that its run-time checks must be kept from firing.
    """

    allow_inf: Mapping[str, bool]
    coarse: bool = False
    raised: bool = False


class Tracer(Evaluator):
    names_readers = True
    state: Ledger

    def __init__(self, body: Body, phases: Phases, query: Query, options: Options, tapes: Any) -> None:
        self.marks = [*options.allow_inf, RAISED]
        depth = max((len(node.loops()) + 1 for node in body.walk() if node.bodies), default=0)
        super().__init__(vary(ledger.new_ledger(depth, len(self.marks))))
        self.phases, self.query, self.options = phases, query, options
        self.tapes = dict(zip(effects.recordable(body), tapes, strict=True)) if tapes else {}
        self.sites: list[Site] = []
        self.doubts: dict[str, None] = {}  # Reasons to distrust the result, in order.
        self._entries: list[Entry] = []
        self._call_operands: list[Any] = []

    # Sources of faults.

    def _site(
        self,
        site: Site,
        out: Any,
        key: Key | None = None,
        *,
        kind: int = keys.INFINITE,
        turned: Any = False,
        operands: Sequence[Any] = (),
        zero: Key | None = None,
        curable: Any = False,
        peak: Any = None,
    ) -> Shadowed:
        """Blames `site` for each non-finite element of `out` that has no key yet."""
        number, operands = len(self.sites), [jnp.asarray(x) for x in operands[: ledger.MOST_OPERANDS]]
        avals = tuple(map(jax.typeof, operands))
        self.sites.append(
            dataclasses.replace(site, operands=avals, measured=peak is not None, shards=ledger.shards_of(out))
        )
        if not site.aval.size:
            return Shadowed(out)
        key, integers, values = _claim(
            out, key, turned, operands, zero, curable, self.state.clock, np.int32(number), self.query, kind
        )
        listed = site.kind in ("operation", "argument", "closure")
        self._entries.append(Entry(number, listed, integers, values, peak))
        return Shadowed(out, self._coarsen(out, key))

    def argument(self, value: Any, name: str) -> Shadowed:
        if not is_inexact(jax.typeof(value)):
            return Shadowed(value)
        return self._site(Site("argument", None, jax.typeof(value), name), value, kind=keys.CARRIED)

    def lift(self, value: Any, reader: Node | None, role: str) -> Any:
        aval = jax.typeof(value)
        if not is_inexact(aval) or _is_reference(aval):
            return Shadowed(value)
        if isinstance(value, jax.core.Tracer) or not getattr(value, "is_fully_addressable", True):
            return self._site(Site("closure", reader, aval), value, kind=keys.CARRIED)
        data = np.asarray(value)
        data = data.astype(np.float32) if data.itemsize < 4 else data
        finite = np.isfinite(data)
        if finite.all():
            return Shadowed(value)
        # An array of nothing but zeros and infinities is a mask that somebody wrote.
        if role == "closure" and (np.isnan(data).any() or data[finite].any()):
            return self._site(Site("closure", reader, aval), value, kind=keys.CARRIED)
        if np.isnan(data).any() or source.written_by_library(reader, default=role == "literal"):
            return Unclaimed(value, reader)
        return self._site(Site("written", reader, aval), value, kind=keys.WRITTEN)

    def _claimed(self, box: Any) -> Shadowed:
        if isinstance(box, Unclaimed):
            return self._site(Site("constant", box.reader, jax.typeof(box.value)), box.value)
        return box

    def _coarsen(self, value: Any, key: Key) -> Key:
        if not self.options.coarse:
            return key
        return jnp.where(jnp.isfinite(widen(value)), NONE, jnp.max(key, initial=NONE))

    # The evaluator's hooks.

    def value(self, box: Any) -> Any:
        return box.value

    def seal(self, box: Any) -> Shadowed:
        value, key = self._claimed(box)
        aval = jax.typeof(value)
        if not is_inexact(aval) or _is_reference(aval):
            return Shadowed(value)
        return Shadowed(value, vary(keys.blank(value) if key is None else key))

    def settle(self) -> None:
        if self._entries:
            entries, self._entries = self._entries, []
            self.state = ledger.post(self.state, entries, self.query, self.iteration)

    def repeat(self, body: Body, boxes: list[Any]) -> list[Any]:
        start, first = self.state.clock, len(self.sites)
        outs = [self.seal(box) for box in self.run(body, boxes)]
        self.settle()
        clock = jnp.minimum(self.state.clock + (len(self.sites) - first), keys.LAST)
        # Healthy iterations take no time, so long loops do not exhaust the keys. Shards must keep step.
        if not manual_axes():
            clock = jnp.where(self.state.latest >= start + first, clock, start)
        self.state = self.state._replace(clock=clock)
        return outs

    def merge(self, axes: tuple[Any, ...]) -> None:
        self.state = ledger.merge(self.state, axes)

    def unshard(self, box: Shadowed, axes: tuple[Any, ...]) -> Shadowed:
        return Shadowed(box.value, largest(box.key, axes))

    def call(self, node: Node, boxes: list[Any]) -> list[Any]:
        outer = self._call_operands
        if node.name == "jit" and any(source.module_of(f.file) is None for f in source.own_frames(node)):
            self._call_operands = [box.value for box in boxes if not isinstance(box, Unclaimed)]
        try:
            return super().call(node, boxes)
        finally:
            self._call_operands = outer

    def equation(self, node: Node, boxes: list[Any]) -> list[Any]:
        if node.name in ("scan", "while", "cond", "shard_map"):
            if self.options.raised and (quiet := effects.quiet_branch(node)):
                self.note(RAISED, boxes, when=boxes[0].value != node.bodies.index(quiet))
                return self.run(quiet, boxes[1:])
            boxes = [self._claimed(box) for box in boxes] if node.name == "shard_map" else boxes
            outer, self._call_operands = self._call_operands, []
            try:
                return super().equation(node, boxes)
            finally:
                self._call_operands = outer
        return super().equation(node, boxes)

    def note(self, name: str, boxes: Sequence[Any], when: Any = True) -> None:
        """Checks `boxes` like outputs, under the mark `name`."""
        if name not in self.marks:
            return
        row, allow_inf = self.marks.index(name), self.options.allow_inf.get(name, False)
        sealed = [self.seal(box) for box in boxes]
        rows = [ledger.sight(*box, self.query.focus, allow_inf) for box in sealed if box.key is not None]
        if rows:
            seen = jnp.where(jnp.any(when), keys.merge(rows), NONE)
            self.state = self.state._replace(marks=self.state.marks.at[row].max(seen))

    # The rules.

    def primitive(self, node: Node, boxes: list[Any]) -> list[Any]:
        eqn, name = node.eqn, node.name
        if name == "stablenum_mark":
            watched = eqn.params["kind"] == "watch"
            self.note(eqn.params["name"], boxes, when=True if watched else boxes[0].value)
            return boxes
        values = [box.value for box in boxes]
        if name in effects.SILENT or (
            name == "pure_callback" and self.options.raised and self.options.coarse
        ):
            if self.options.raised:
                self.note(RAISED, boxes)
            outs, doubt = effects.stand_in(node, self.tapes.get(node), self.iteration)
            self.doubts.update(dict.fromkeys(doubt))
        else:
            outs = bind(eqn, values)

        if name in _KEEPS_CONSTANT and isinstance(boxes[0], Unclaimed) and is_inexact(eqn.outvars[0].aval):
            return [Unclaimed(outs[0], boxes[0].reader)]
        if name in IDENTITIES and (len(outs) == len(boxes) or len(outs) == 1):
            return [Shadowed(out, self._claimed(box).key) for out, box in zip(outs, boxes, strict=False)]
        if any(_is_reference(atom.aval) for atom in (*eqn.invars, *eqn.outvars)):
            self.doubts["The tracer does not follow values through `jax.Ref`s, so it may blame a read."] = (
                None
            )
            return [self._opaque(node, out) for out in outs]
        if not any(is_inexact(var.aval) for var in eqn.outvars):
            return [Shadowed(out, self._predicate_key(node, boxes, out)) for out in outs]

        chosen = name == "select_n" and any(isinstance(box, Unclaimed) for box in boxes)
        if not chosen:
            boxes = [self._claimed(box) for box in boxes]
        shadows = [
            (keys.blank(box.value) if box.key is None else box.key) if is_inexact(atom.aval) else None
            for box, atom in zip(boxes, eqn.invars, strict=True)
        ]
        op = flow.Operation(eqn, values, shadows, outs, self.phases.is_backward(node))
        if chosen:
            return [self._choose_constant(node, op, boxes[0].key)]
        if name in flow.ELEMENTWISE:
            return [self._elementwise(node, op, [box.key for box in boxes])]
        if name in MOVES and all(box.key is None for box in boxes):
            return [Shadowed(out) for out in outs]
        return self._structured(node, op)

    def _opaque(self, node: Node, out: Any) -> Shadowed:
        aval = jax.typeof(out)
        plain = is_inexact(aval) and not _is_reference(aval)
        return self._site(Site("operation", node, aval), out) if plain else Shadowed(out)

    def _predicate_key(self, node: Node, boxes: list[Any], out: Any) -> Key | None:
        known = [box.key for box in boxes if box.key is not None]
        if not known or jax.typeof(out).dtype != bool:
            return None
        if node.name in flow.LOGIC:
            return spread_like(keys.merge(known), out)
        if node.name in ("reduce_or", "reduce_and"):
            return jnp.max(known[0], node.eqn.params["axes"], initial=NONE)
        if node.name in ("pvary", "convert_element_type"):
            return known[0]
        return bind(node.eqn, known)[0] if node.name in _KEEPS_PREDICATE else None

    def _choose_constant(self, node: Node, op: flow.Operation, tested: Key | None) -> Shadowed:
        """`where(isnan(x), nan, y)` passes on the fault of `x`. Only a healthy test makes a new one."""
        (out,), (key,) = op.outs, flow.move(op)
        if tested is not None:
            key = jnp.where(
                key == 0, keys.inherit(out, jnp.where(keys.is_fault(tested), tested, NONE), False)[0], key
            )
        operands = [x for x in self._call_operands if is_inexact(jax.typeof(x)) and jnp.shape(x) == out.shape]
        return self._site(Site("constant", node, jax.typeof(out)), out, key, operands=operands)

    def _elementwise(self, node: Node, op: flow.Operation, known: list[Key | None]) -> Shadowed:
        name, (out,), aval = node.name, op.outs, op.eqn.outvars[0].aval
        inherited = [
            key for key, shadow in zip(known, op.keys, strict=True) if key is not None and shadow is not None
        ]
        tame = name in flow.TAME or _widens(op.eqn) or (name == "abs" and not jnp.iscomplexobj(op.values[0]))
        if tame and name in flow.COPIES and len(op.values) == 1 and not jnp.iscomplexobj(op.values[0]):
            return Shadowed(out, inherited[0] if inherited else None)
        underflow = np.int32(len(self.sites)) if name in flow.CAN_UNDERFLOW and not _widens(op.eqn) else None
        key, turned, zero = _inherit_elementwise(name, op.backward, out, op.values, inherited, underflow)
        if tame and underflow is None:
            return Shadowed(out, key)
        curable = repair.curable(node, self.phases, op.values, out) if op.backward else False
        site = Site("operation", node, aval)
        return self._site(site, out, key, turned=turned, operands=op.values, zero=zero, curable=curable)

    def _structured(self, node: Node, op: flow.Operation) -> list[Shadowed]:
        name = node.name
        rule = None if self.options.coarse else flow.move if name in MOVES else flow.RULES.get(name)
        try:
            inherited = rule(op) if rule else None
        except (
            Exception
        ):  # A layout that the rule does not know. The default is sound, and the report says so.
            inherited = None
        exact = inherited is not None
        boxes = []
        for out, var, key in zip(op.outs, op.eqn.outvars, inherited or flow.default(op), strict=True):
            if not is_inexact(var.aval):
                boxes.append(Shadowed(out))
                continue
            key = spread_like(key, out)
            fill = op.eqn.params.get("fill_value") if name == "gather" else 0
            fills = name == "gather" and op.eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
            if exact and (name in MOVES or name == "gather") and not fills:
                boxes.append(Shadowed(out, key))
                continue
            copies = fills or name in flow.CHOICES or not exact
            key, turned = _inherit(out, key, copies)
            if exact and name in flow.CHOICES:
                boxes.append(Shadowed(out, key))
                continue
            if not exact and not self.options.coarse and sum(k is not None for k in op.keys):
                through = jnp.where(jnp.any(key & keys.FOCUS != 0), len(self.sites), -1)
                self.state = self.state._replace(blurred=jnp.maximum(self.state.blurred, through))
            boxes.append(self._blame(node, op, out, key, turned, written=fills and np.isinf(fill or 0)))
        return boxes

    def _blame(
        self, node: Node, op: flow.Operation, out: Any, key: Key, turned: Any, written: bool
    ) -> Shadowed:
        site = Site("written" if written else "operation", node, jax.typeof(out), summarised=True)
        floats = [x for x, shadow in zip(op.values, op.keys, strict=True) if shadow is not None]
        sizes = [_largest_finite(x) for x in floats[: ledger.MOST_OPERANDS]]
        peak = None
        if node.name == "gather" and op.values[1].size:
            sizes = [jnp.min(op.values[1]), jnp.max(op.values[1])]
        elif node.name in _SUMS and len(floats) == len(op.values) and not self.options.coarse:
            peak = _log2_peak(op, sizes)
        curable = op.backward and repair.curable(node, self.phases, op.values, out)
        kind = keys.WRITTEN if written else keys.INFINITE
        return self._site(
            site, out, key, kind=kind, turned=turned, operands=sizes, curable=curable, peak=peak
        )


# The helpers below are jitted so that JAX traces and lowers each once per shape, not once per equation.

_inherit = jax.jit(keys.inherit, static_argnums=2)


@functools.partial(jax.jit, static_argnums=9)
def _claim(
    out: Any,
    key: Key | None,
    turned: Any,
    operands: list[Any],
    zero: Key | None,
    curable: Any,
    clock: Any,
    number: Any,
    query: Query,
    kind: int,
) -> tuple[Key, jax.Array, jax.Array]:
    key = keys.blank(out) if key is None else key
    born = ~jnp.isfinite(widen(out)) & (key == 0)
    fresh = keys.soften(keys.floor(kind) | keys.HARD, curable)
    return ledger.examine(out, key, born, turned, operands, zero, fresh, clock + number, query)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _inherit_elementwise(
    name: str, backward: bool, out: Any, operands: list[Any], inherited: list[Key], underflow: Any
) -> tuple[Key, jax.Array, Key | None]:
    """Returns the keys of `out`, where the focus turned NaN, and the key of a zero that had underflowed."""
    key = spread_like(keys.merge([jnp.asarray(NONE), *inherited]), out)
    operands, copies, zero = [widen(x) if is_inexact(x) else x for x in operands], name in flow.COPIES, None
    if name in ("mul", "add", "sub"):  # `inf * ones` and `zeros - inf` are ways to write a constant.
        neutral = [abs(x) == (name == "mul") for x in operands]
        copies = (keys.kind_of(key) == keys.WRITTEN) & (neutral[0] | neutral[1])
    if name in repair.NEEDS_ZERO:
        zeros = [jnp.where(keys.kind_of(k) == keys.UNDERFLOW, k, NONE) for k in inherited]
        zero = keys.merge(zeros) if zeros else None
    key, turned = keys.inherit(out, key, copies)
    if backward and name in ("mul", "div"):
        key = keys.soften(key, repair.meets_zero(name, operands))
    if underflow is not None:
        healthy = functools.reduce(jnp.logical_and, [jnp.isfinite(x) & (x != 0) for x in operands])
        key = jnp.where((widen(out) == 0) & healthy, keys.floor(keys.UNDERFLOW) | keys.encode(underflow), key)
    return key, turned, zero


@jax.jit
def _largest_finite(x: Any) -> jax.Array:
    size = abs(widen(x))
    return jnp.max(jnp.where(jnp.isfinite(size), size, 0), initial=0)


def _log2_peak(op: flow.Operation, sizes: list[jax.Array]) -> jax.Array:
    """Repeats a sum or a product on operands scaled to order one, where it cannot overflow."""
    sizes = [jnp.clip(size, 1, jnp.finfo(size.dtype).max / 256) for size in sizes]
    scaled = [
        jnp.where(jnp.isfinite(x), x, 0) / size.astype(x.dtype)
        for x, size in zip(map(widen, op.values), sizes, strict=True)
    ]
    changes = {"preferred_element_type": None, "precision": None} if len(scaled) == 2 else {}
    (out,) = bind(op.eqn, scaled, **changes)
    return sum(jnp.log2(x).astype(jnp.float32) for x in (jnp.max(abs(out), initial=0), *sizes))


def _widens(eqn: Any) -> bool:
    if eqn.primitive.name != "convert_element_type":
        return False
    old, new = eqn.invars[0].aval.dtype, eqn.outvars[0].aval.dtype
    if not jnp.issubdtype(old, jnp.inexact):
        return old == bool or new.itemsize >= 4
    return old == new or jnp.finfo(new).bits > max(jnp.finfo(old).bits, 16)


def _is_reference(aval: Any) -> bool:
    return isinstance(aval, jax.ref.AbstractRef)
