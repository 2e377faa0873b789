"""How one operation passes tags on and makes its own. Both ways to drive a replay share these pure functions."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from stablenum import _compat
from stablenum._finite import widen
from stablenum._jaxpr import source
from stablenum._jaxpr.evaluate import bind
from stablenum._jaxpr.nodes import Equation, Node
from stablenum._jaxpr.phases import Phases
from stablenum._jaxpr.sites import SiteKind, Sites, holds_floats
from stablenum._mesh import spread_like
from stablenum._primitives import UNKNOWN, Kind, Op, op_of
from stablenum._replay import flow, tags
from stablenum._replay.tags import COMPUTED, FAULT, NONE, UNREPAIRABLE, Ranking, Tag

_FLAGS = {"written": NONE, "argument": FAULT, "closure": FAULT}

# Where `stabilize` would keep a fault from being born at an operation.
Repair = Literal["never", "always", "at a zero numerator", "at a zero or a NaN"]


class Signature:
    """An equation that equals any other which computes the same function, so that they share executables."""

    def __init__(self, eqn: Equation) -> None:
        self.eqn = eqn
        self._key: Hashable = eqn.primitive, tuple(eqn.params.items()), eqn.ctx
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Signature) and self._key == other._key


@dataclasses.dataclass(frozen=True)
class Rule:
    """All that is static about the tags of one operation.

    Attributes:
      row: its row in the table of primitives, cut down to what tags depend on.
      signature: None if the primitive and its parameters make no difference.
      born: the kind of site that its results are, if a fault can be born there.
      tangents: the operands that may be tangents or cotangents.
      absorbs: whether, under `stabilize`, a zero in one of those would stop a NaN in the other.
      writes: the position of an operand, and the magnitude at which it leaves a written infinity as it is.
      selects: whether the first operand is a predicate, whose tags can stand in for a constant's.
    """

    row: Op
    signature: Signature | None
    born: SiteKind | None
    tangents: tuple[int, ...] = ()
    absorbs: bool = False
    repair: Repair = "never"
    writes: tuple[int, int] | None = None
    selects: bool = False

    @property
    def eqn(self) -> Equation:
        return self.signature and self.signature.eqn


def rule_for(node: Node, sites: Sites, phases: Phases) -> Rule:
    op, name, constants = node.op, node.name, sites.constants[node]
    born = next((site.kind for site in sites.results[node].values()), None)
    copies = op.copies or not op.flow or (op.flow == "variadic" and flow.only_chooses(node.eqn))
    absorbs = name in ("mul", "div", "stablenum_scale")
    tangents = tuple(i for i in phases.tangents(node) if name != "div" or i == 0)
    writes = None
    if name in ("mul", "add", "sub") and "written" in constants:  # As in `inf * ones` and `zeros - inf`.
        writes = 1 - constants.index("written"), 1 if name == "mul" else 0
    return Rule(
        Op(op.kind, op.flow, op.extremum, copies=copies),
        None if op.flow == "elementwise" else Signature(node.eqn),
        born,
        tangents if absorbs or op.kind is Kind.PRODUCT else (),
        absorbs and bool(tangents),
        _repair(node, phases) if born and phases.is_backward(node) else "never",
        writes,
        name == "select_n",
    )


def _repair(node: Node, phases: Phases) -> Repair:
    primal = op_of(phases.primal(node) or "")
    if primal.flow == "matrix" and node.name == "triangular_solve":
        return "always"
    if not (node.op.pole or node.name in ("pow", "rem")):
        return "never"
    if any(
        _compat.is_custom_vjp_frame(f.function) for level in node.lineage() for f in source.own_frames(level)
    ):
        return "never"  # Its singular points are the author's to define.
    if primal.pole:  # Only a zero cotangent, as from a dropped branch, makes a pole harmless.
        return "at a zero numerator" if node.name == "div" else "never"
    return "at a zero or a NaN"


class Stamp(NamedTuple):
    """How a site numbers the faults that are born at it: element i gets `number + stride * i`, and `bits`."""

    number: ArrayLike
    stride: ArrayLike
    bits: ArrayLike


@jax.tree_util.register_static
class Problem(str):
    """Why a primitive's own rule could not be used."""


def _own(kind: SiteKind, out: ArrayLike, stamp: Stamp) -> Tag:
    number = jnp.minimum(tags.elements(out) * stamp.stride + stamp.number, tags.LAST)
    return tags.encode(number) | stamp.bits | (_FLAGS.get(kind, FAULT | COMPUTED) | UNREPAIRABLE)


@functools.partial(jax.jit, static_argnums=0)
def tag_source(kind: SiteKind, value: ArrayLike, stamp: Stamp, ranking: Ranking) -> Tag:
    """Returns the tags of an argument or a constant."""
    return tags.pass_on(value, None, _own(kind, value, stamp), True, ranking)


@functools.partial(jax.jit, static_argnums=0)
def tag_results(
    rule: Rule,
    values: list[jax.Array],
    given: list[Tag | None],
    outs: list[jax.Array],
    stamps: dict[int, Stamp],
    ranking: Ranking,
) -> tuple[list[Tag | None], Problem]:
    """Returns the tags of an operation's results, from those that its operands were `given`."""
    if not any(holds_floats(jax.typeof(out)) for out in outs):
        return [_tag_predicate(rule, given, out) for out in outs], Problem()
    floats = [tag if holds_floats(jax.typeof(x)) else None for x, tag in zip(values, given, strict=True)]
    inherited, problem = inherit(rule, flow.Operation(rule.eqn, values, floats, outs, rule.tangents, ranking))
    if rule.row.kind is Kind.MOVE and not rule.born and not problem:
        return inherited, problem
    if rule.selects and (tested := given[0]) is not None:
        # `where(isnan(x), nan, y)` passes on the fault of `x`. Only a healthy test makes a new one.
        tested = spread_like(jnp.where(tested >= FAULT, tested | COMPUTED, NONE), outs[0])
        inherited = [tested if tag is None else jnp.where(tag == 0, tested, tag) for tag in inherited]
    copies: ArrayLike = rule.row.copies
    if rule.writes:
        copies = abs(widen(values[rule.writes[0]])) == rule.writes[1]

    def tag_of(slot: int, tag: Tag | None) -> Tag | None:
        out, own = outs[slot], jnp.asarray(NONE)
        if not holds_floats(jax.typeof(out)) or (tag is None and slot not in stamps):
            return None
        if tag is not None and rule.absorbs:
            tag = tags.mark_repairable(tag, _any_zero([values[i] for i in rule.tangents]), ranking)
        if rule.born and slot in stamps:
            own = _own(rule.born, out, stamps[slot])
            if rule.repair != "never":
                own = tags.mark_repairable(own, _repairable(rule.repair, values, out), ranking)
        return tags.pass_on(out, tag, own, copies, ranking)

    return [tag_of(*pair) for pair in enumerate(inherited)], problem


def inherit(rule: Rule, op: flow.Operation) -> tuple[list[Tag | None], Problem]:
    try:
        return flow.inherited(rule.row, op), Problem()
    except Exception as error:  # The default rule is sound, and the report will give this error.
        return flow.inherited(UNKNOWN, op), Problem(f"{type(error).__name__}: {str(error)[:200]}")


def _tag_predicate(rule: Rule, given: list[Tag | None], out: jax.Array) -> Tag | None:
    """A boolean has the tags of what it compared."""
    known = [tag for tag in given if tag is not None]
    if not known or jax.typeof(out).dtype != np.bool_:
        return None
    if rule.row.kind is Kind.LOGIC and rule.row.flow == "elementwise":
        return tags.merge([spread_like(tag, out) for tag in known])
    if rule.row.kind is Kind.LOGIC and rule.row.flow == "reduce":
        return jnp.max(known[0], rule.eqn.params["axes"], initial=NONE)
    return bind(rule.eqn, known)[0] if rule.row.flow == "move" and len(given) == 1 else None


def _any_zero(operands: Sequence[ArrayLike]) -> jax.Array:
    return functools.reduce(jnp.logical_or, [widen(x) == 0 for x in operands])


def _repairable(repair: Repair, values: Sequence[ArrayLike], out: ArrayLike) -> ArrayLike:
    if repair == "at a zero numerator":
        return _any_zero(values[:1])
    return True if repair == "always" else _any_zero(values) | jnp.isnan(widen(out))
