"""The walk that both passes of the tracer share: where the sites are, and how keys move between them.

The survey follows faults from their sites to the outputs, and the examination looks at one site's operands.
"""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stablenum._jaxpr import source
from stablenum._jaxpr.evaluate import Evaluator, bind
from stablenum._jaxpr.nodes import Body, Node
from stablenum._jaxpr.phases import Phases
from stablenum._jaxpr.primitives import IDENTITIES, MOVES
from stablenum._mesh import largest, manual_axes, vary, varying_axes
from stablenum._tracer import effects, flow, keys
from stablenum._tracer.keys import Key
from stablenum._tree import is_inexact

_KEEPS_CONSTANT = ("broadcast_in_dim", "convert_element_type", "reshape", "pvary", "copy", "reshard", "neg")
_THROUGH_REF = "The tracer does not follow values through a `jax.Ref`, so it may blame a read."
CONTROL_FLOW = ("scan", "while", "cond", "shard_map")


@dataclasses.dataclass(frozen=True)
class Site:
    """A place where a fault can be born.

    Attributes:
      kind: "constant" is a NaN literal or a library's infinity, and "written" is the user's infinity.
      slot: which of the node's results, or which argument or constant.
      shards: the name and size of each mapped mesh axis. The name is None where the value is replicated.
    """

    kind: Literal["operation", "argument", "closure", "constant", "written"]
    node: Node | None
    slot: int
    aval: Any = dataclasses.field(compare=False)
    shards: tuple[tuple[Any, int], ...] = dataclasses.field(compare=False)

    @classmethod
    def of(cls, kind: Any, node: Node | None, slot: int, value: Any) -> Site:
        # Without `check_vma`, as in `pmap`, nothing is typed as varying and anything may vary.
        varying = varying_axes(value) if varying_axes(vary(value)) else manual_axes()
        shards = tuple((axis if axis in varying else None, lax.axis_size(axis)) for axis in manual_axes())
        return cls(kind, node, slot, jax.typeof(value), shards)


class Shadowed(NamedTuple):
    """A value and its keys. None stands for all zeros."""

    value: Any
    key: Key | None = None


@dataclasses.dataclass(frozen=True)
class Constant:
    """A non-finite literal, perhaps broadcast. Its site is the place where something chooses or reads it."""

    value: Any
    kind: Literal["constant", "written"]
    reader: Node | None
    literal: Any
    key = None


@dataclasses.dataclass(frozen=True)
class Options:
    """How to replay a step.

    Attributes:
      coarse: whether to follow whole arrays, which needs no memory for keys.
      raised: whether the step raised by itself, so that its run-time checks must be kept from firing.
      fuses: whether to leave products free to fuse with sums, as in the real run. It compiles slower.
    """

    coarse: bool = False
    raised: bool = False
    fuses: bool = True


class Walker(Evaluator, abc.ABC):
    names_readers = True

    def __init__(self, body: Body, phases: Phases, options: Options, tapes: Any, state: Any) -> None:
        super().__init__(vary(state))
        self.body, self.phases, self.options = body, phases, options
        self.tapes = dict(zip(effects.recordable(body), tapes, strict=True)) if tapes else {}
        self.doubts: dict[str, None] = {}  # Reasons to distrust the result, in order.
        self.call_operands: list[Any] = []  # Those of the library function that the user called.

    @abc.abstractmethod
    def source(self, site: Site, value: Any) -> Key | None:
        """Returns the keys of an argument or a constant."""

    @abc.abstractmethod
    def compute(self, node: Node, op: flow.Operation, boxes: list[Any]) -> list[Key | None]:
        """Returns the keys of the results of a primitive that does more than move elements."""

    def check(self, name: str | None, boxes: Sequence[Any], when: Any = True) -> None:
        """Sees the arrays of the mark `name`, or with None those of a run-time check that may have raised."""

    def drop(self, boxes: Sequence[Any]) -> None:
        """Sees arrays of which some elements may go no further."""

    def start(self, arrays: Sequence[Any]) -> list[Any]:
        boxes = [
            Shadowed(x, self.source(Site.of("argument", None, i, x), x) if holds_floats(x) else None)
            for i, x in enumerate(arrays)
        ]
        return self.run(self.body, boxes)

    def lift(self, value: Any, reader: Node | None, role: str) -> Any:
        if not holds_floats(value):
            return Shadowed(value)
        on_one_device = not isinstance(value, jax.core.Tracer) and (
            not isinstance(value, jax.Array) or len(value.devices()) == 1
        )
        if on_one_device:
            data = np.asarray(value)
            data = data.astype(np.float32) if data.itemsize < 4 else data
            finite, has_nan = np.isfinite(data), np.isnan(data).any()
            if finite.all():
                return Shadowed(value)
            # A closed-over array of nothing but zeros and infinities is a mask that somebody wrote.
            if role != "closure" or not (has_nan or data[finite].any()):
                guilty = has_nan or source.written_by_library(reader, default=role == "literal")
                return Constant(value, "constant" if guilty else "written", reader, value)
        return Shadowed(value, self.source(Site.of("closure", reader, id(value), value), value))

    def claimed(self, box: Any) -> Shadowed:
        if not isinstance(box, Constant):
            return box
        return Shadowed(
            box.value, self.source(Site.of(box.kind, box.reader, id(box.literal), box.value), box.value)
        )

    def value(self, box: Any) -> Any:
        return box.value

    def seal(self, box: Any) -> Shadowed:
        value, key = self.claimed(box)
        return Shadowed(
            value, vary(keys.blank(value) if key is None else key) if holds_floats(value) else None
        )

    def unshard(self, box: Shadowed, axes: tuple[Any, ...]) -> Shadowed:
        return Shadowed(box.value, largest(box.key, axes))

    def equation(self, node: Node, boxes: list[Any]) -> list[Any]:
        if self.options.raised and (quiet := effects.quiet_branch(node)):
            self.check(None, boxes, when=boxes[0].value != node.bodies.index(quiet))
            return self.run(quiet, boxes[1:])
        outer = self.call_operands
        if node.name in CONTROL_FLOW:
            self.call_operands = []
        elif node.name == "jit" and any(source.module_of(f.file) is None for f in source.own_frames(node)):
            self.call_operands = [box.value for box in boxes if not isinstance(box, Constant)]
        try:
            return super().equation(node, boxes)
        finally:
            self.call_operands = outer

    def primitive(self, node: Node, boxes: list[Any]) -> list[Any]:
        eqn, name = node.eqn, node.name
        if name == "stablenum_mark":
            self.check(eqn.params["name"], boxes, when=eqn.params["kind"] == "watch" or boxes[0].value)
            return boxes
        values = [box.value for box in boxes]
        if name in effects.SILENT or (
            name == "pure_callback" and self.options.raised and self.options.coarse
        ):
            if self.options.raised:
                self.check(None, boxes)
            outs, doubts = effects.stand_in(node, self.tapes.get(node), self.iteration)
            self.doubts.update(dict.fromkeys(doubts))
        else:
            outs = bind(eqn, values)

        if name in _KEEPS_CONSTANT and isinstance(boxes[0], Constant) and holds_floats(outs[0]):
            return [dataclasses.replace(boxes[0], value=outs[0])]
        if name in IDENTITIES and len(outs) in (1, len(boxes)):
            return [Shadowed(out, self.claimed(box).key) for out, box in zip(outs, boxes, strict=False)]
        if any(isinstance(atom.aval, jax.ref.AbstractRef) for atom in eqn.invars):
            self.doubts[_THROUGH_REF] = None

        # A maximum that starts from -inf, as in `softmax`, does not make that infinity.
        neutral = {"max": -np.inf, "min": np.inf}.get(name)
        selects = name == "select_n" and any(getattr(box, "kind", None) == "constant" for box in boxes)
        constants = [getattr(box, "kind", None) for box in boxes]
        boxes = [
            Shadowed(box.value)
            if kind == "constant" and (selects or (neutral and np.all(np.asarray(box.literal) == neutral)))
            else self.claimed(box)
            for box, kind in zip(boxes, constants, strict=True)
        ]
        op = flow.Operation(
            eqn,
            values,
            [box.key if holds_floats(box.value) else None for box in boxes],
            outs,
            self.phases.tangents(node),
            constants,
        )
        if name in flow.DISCARDS or not any(map(holds_floats, outs)):
            self.drop(boxes)
        moves = name in MOVES or (name == "gather" and not flow.fills(eqn))
        if moves and not selects and any(map(holds_floats, outs)) and not self.options.coarse:
            if all(key is None for key in op.keys):
                return [Shadowed(out) for out in outs]
            moved, exact = flow.inherited(op)
            if exact:
                return [Shadowed(*pair) for pair in zip(outs, moved, strict=True)]
        return [Shadowed(*pair) for pair in zip(outs, self.compute(node, op, boxes), strict=True)]


def site_of(node: Node, op: flow.Operation, slot: int) -> Site | None:
    """Returns the site of a primitive's result, or None if no fault can be born there."""
    out, name = op.outs[slot], node.name
    if not holds_floats(out) or not out.size or flow.is_tame(op.eqn):
        return None
    if name == "select_n" and "constant" in op.constants:
        return Site.of("constant", node, slot, out)
    written = name == "gather" and np.isinf(op.eqn.params["fill_value"] or 0)
    return Site.of("written" if written else "operation", node, slot, out)


def holds_floats(value: Any) -> bool:
    aval = jax.typeof(value)
    return isinstance(aval, jax.core.ShapedArray) and is_inexact(aval)


def loop_depth(body: Body) -> int:
    return max((len(node.loops()) + 1 for node in body.walk() if node.name in ("scan", "while")), default=0)


def indices(iteration: list[Any], depth: int) -> jax.Array:
    return jnp.array([*iteration, *[0] * (depth - len(iteration))], jnp.int32)
