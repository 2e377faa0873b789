"""How one operation passes tags on and makes its own. Both ways to replay share these pure functions."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from stablenum._finite import widen
from stablenum._jaxpr.evaluate import bind
from stablenum._jaxpr.nodes import Equation, Node
from stablenum._jaxpr.sites import SiteKind, Sites, holds_floats
from stablenum._mesh import spread_like
from stablenum._primitives import UNKNOWN, Kind, Op
from stablenum._replay import flow, tags
from stablenum._replay.tags import COMPUTED, FAULT, NONE, Tag

_FLAGS = {"written": NONE, "argument": FAULT, "closure": FAULT}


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
    """All that is static about how one operation's results inherit tags.

    Attributes:
      row: its row in the table of primitives, cut down to what that depends on.
      signature: None if the primitive and its parameters make no difference.
      selects: whether the first operand is a predicate, whose tags can stand in for a constant's.
    """

    row: Op
    signature: Signature | None
    selects: bool

    @property
    def eqn(self) -> Equation:
        return self.signature and self.signature.eqn


ELEMENTWISE = Rule(Op(Kind.ELEMENTWISE, "elementwise"), None, False)


class SiteRule(NamedTuple):
    """All that is static about the faults that are produced in a result.

    Attributes:
      kind: that of its site. None if no fault can be produced there.
      copies: whether an infinity that it inherits stays a mere copy.
      writes: the position of an operand, and the magnitude at which it leaves a written infinity as it is.
    """

    kind: SiteKind | None
    copies: bool = True
    writes: tuple[int, int] | None = None


def rules_for(node: Node, sites: Sites) -> tuple[Rule, SiteRule]:
    op, name, constants = node.op, node.name, sites.constants[node]
    rule = Rule(
        Op(op.kind, op.flow, op.extremum),
        None if op.flow == "elementwise" and not op.extremum else Signature(node.eqn),
        name == "select_n",
    )
    kind = next((site.kind for site in sites.results[node].values()), None)
    copies = op.copies or not op.flow or (op.flow == "variadic" and flow.only_chooses(node.eqn))
    writes = None
    if name in ("mul", "add", "sub") and "written" in constants:  # As in `inf * ones` and `zeros - inf`.
        writes = 1 - constants.index("written"), 1 if name == "mul" else 0
    return rule, SiteRule(kind, copies, writes)


class Stamp(NamedTuple):
    """How a site numbers the faults that it produces: element i gets `number + stride * i`, and `bits`."""

    number: ArrayLike
    stride: ArrayLike
    bits: ArrayLike


@jax.tree_util.register_static
class Problem(str):
    """Why a primitive's own rule could not be used."""


@functools.partial(jax.jit, static_argnums=0)
def tag_result(site: SiteRule, out: jax.Array, tag: Tag | None, values: list[jax.Array], stamp: Stamp) -> Tag:
    """Returns the tags of one result from those that it inherits, and blames the site for the rest.

    An argument or a constant is a result that inherits nothing. `values` are needed only if the rule says so.
    """
    own = jnp.asarray(NONE)
    if site.kind:
        number = jnp.minimum(tags.elements(out) * stamp.stride + stamp.number, tags.LAST)
        own = tags.encode(number) | stamp.bits | _FLAGS.get(site.kind, FAULT | COMPUTED)
    copies = abs(widen(values[site.writes[0]])) == site.writes[1] if site.writes else site.copies
    return tags.pass_on(out, tag, own, copies)


@functools.partial(jax.jit, static_argnums=0)
def inherited_tags(
    rule: Rule, values: list[jax.Array], given: list[Tag | None], outs: list[jax.Array]
) -> tuple[list[Tag | None], Problem]:
    """Returns what each result inherits from the tags that the operands were `given`."""
    if not any(holds_floats(jax.typeof(out)) for out in outs):
        return [_tag_predicate(rule, given, out) for out in outs], Problem()
    floats = [tag if holds_floats(jax.typeof(x)) else None for x, tag in zip(values, given, strict=True)]
    found, problem = inherit(rule, flow.Operation(rule.eqn, values, floats, outs))
    if rule.selects and (tested := given[0]) is not None:
        # `where(isnan(x), nan, y)` passes on the fault of `x`. Only a healthy test makes a new one.
        tested = spread_like(jnp.where(tested >= FAULT, tested & ~tags.NAN | COMPUTED, NONE), outs[0])
        found = [tested if tag is None else jnp.where(tag == 0, tested, tag) for tag in found]
    return found, problem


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
