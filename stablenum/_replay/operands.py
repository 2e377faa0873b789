"""Reads the operands, the count and the true magnitude at one site."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from stablenum._finite import widen
from stablenum._jaxpr.evaluate import bind
from stablenum._jaxpr.nodes import Node
from stablenum._jaxpr.sites import Site, holds_floats
from stablenum._mesh import spread_like, vary
from stablenum._primitives import Kind
from stablenum._replay import flow, rules, tags
from stablenum._replay.replay import Replay
from stablenum._replay.tags import Tag

T = TypeVar("T")
NEVER = np.int32(np.iinfo(np.int32).max)
_ROWS = 4  # The result and three operands.
_ABSENT, _INTEGER, _REAL, _COMPLEX = range(4)


class Operands(NamedTuple):
    """What was read at a site. It has the same shapes for every site, so that a loop can carry it.

    Attributes:
      element: the position of the element that was read, or NEVER if no fault was produced there.
      produced: how many were produced there.
      parts: rows for that element and its operands, with columns for the real and the imaginary part.
      kinds: for each row, whether it is absent, an integer, real or complex.
      peak: log2 of the largest true result of a sum, or NaN if it was not measured.
    """

    element: jax.Array
    produced: jax.Array
    parts: jax.Array
    kinds: jax.Array
    peak: jax.Array

    @classmethod
    def nothing(cls) -> Operands:
        parts, kinds = jnp.zeros((_ROWS, 2), _widest()), jnp.zeros(_ROWS, jnp.int32)
        return cls(jnp.asarray(NEVER), jnp.int32(0), parts, kinds, jnp.float32(0))

    def numbers(self) -> list[complex]:
        """Returns the element and its operands as Python numbers."""
        rows = zip(np.asarray(self.parts).tolist(), np.asarray(self.kinds).tolist(), strict=True)
        return [
            complex(real, imag) if kind == _COMPLEX else int(real) if kind == _INTEGER else real
            for (real, imag), kind in rows
            if kind != _ABSENT
        ]


@dataclasses.dataclass(frozen=True)
class Reader:
    """All that is static about reading the result of an operation.

    Attributes:
      constants: the operands that are faulty constants, which account for nothing.
      measures: whether to find the true size of a sum.
    """

    rule: rules.Rule
    slot: int
    constants: tuple[bool, ...]
    measures: bool

    @classmethod
    def of(cls, replay: Replay, node: Node, slot: int, measures: bool = True) -> Reader:
        constants = tuple(kind == "constant" for kind in replay.sites.constants[node])
        return cls(replay.rules(node)[0], slot, constants, measures and node.op.sums)


def is_summarised(site: Site) -> bool:
    """Tells whether the operands that are read are extremes, as no single element of them is to blame."""
    return site.kind == "operation" and site.node is not None and site.node.op.kind is not Kind.ELEMENTWISE


def read_source(value: jax.Array, floor: ArrayLike) -> Operands:
    """Reads the first bad element from `floor` on of an argument or a constant."""
    return _take(value, None, [], floor)


def read_result(
    reader: Reader,
    values: list[jax.Array],
    outs: list[jax.Array],
    call_operands: list[jax.Array],
    floor: ArrayLike,
) -> Operands:
    """Reads the first element from `floor` on at which an operation made a fault."""
    rule, out = reader.rule, outs[reader.slot]
    floats = [holds_floats(jax.typeof(x)) for x in values]
    by_value = [
        tags.by_value(x) if real and not constant else None
        for x, real, constant in zip(values, floats, reader.constants, strict=True)
    ]
    tag = rules.inherit(rule, flow.Operation(rule.eqn, values, by_value, outs))[0][reader.slot]
    if rule.selects:
        return _take(out, tag, [x for x in call_operands if jnp.shape(x) == out.shape], floor)
    if rule.row.kind is Kind.ELEMENTWISE:
        return _take(out, tag, [x for x in values if not jnp.issubdtype(x.dtype, jax.dtypes.extended)], floor)
    if rule.row.flow == "gather":
        return _take(out, tag, [values[1].min(), values[1].max()] if values[1].size else [], floor)
    sizes = {i: _largest_finite(x) for i, x in enumerate(values) if floats[i]}
    found = _take(out, tag, list(sizes.values()), floor)
    return found._replace(peak=_log2_peak(rule, values, sizes)) if reader.measures and sizes else found


def from_first_shard(found: T, element: jax.Array, axes: tuple[Any, ...]) -> T:
    """Returns, on every shard, what the one with the earliest `element` has found."""
    if not axes:
        return found
    shard = lax.axis_index(axes)
    owner = lax.pmin(jnp.where(element == lax.pmin(vary(element), axes), shard, NEVER), axes)
    return jax.tree.map(lambda x: lax.psum(jnp.where(shard == owner, x, jnp.zeros_like(x)), axes), found)


def _widest() -> np.dtype:
    return jax.dtypes.canonicalize_dtype(np.float64)


def _kind(x: jax.Array) -> int:
    return _COMPLEX if jnp.iscomplexobj(x) else _REAL if jnp.issubdtype(x.dtype, jnp.floating) else _INTEGER


@jax.jit
def _take(out: jax.Array, tag: Tag | None, operands: list[jax.Array], floor: ArrayLike) -> Operands:
    """Counts the faults produced in `out`, and reads the first from `floor` on. A reduction shards well."""
    produced = ~jnp.isfinite(widen(out))
    produced = produced if tag is None else produced & ~tags.explains(tag, out)
    numbers = [out, *operands][:_ROWS]
    wide = list(map(widen, numbers))
    parts = [part for x in wide for part in ((x.real, x.imag) if jnp.iscomplexobj(x) else (x,))]
    element = tags.elements(out)
    lanes = [produced.astype(jnp.int32), jnp.where(produced & (element >= floor), element, NEVER)]
    lanes += [spread_like(part.astype(_widest()), out) for part in parts]

    def combine(a: list[jax.Array], b: list[jax.Array]) -> list[jax.Array]:
        earlier = lax.le(a[1], b[1])
        return [lax.add(a[0], b[0]), *(lax.select(earlier, x, y) for x, y in zip(a[1:], b[1:], strict=True))]

    start = [NEVER if i == 1 else np.zeros((), lane.dtype) for i, lane in enumerate(lanes)]
    count, first, *found = tags.reduce_together(lanes, start, combine)
    zero, absent = jnp.zeros((), _widest()), _ROWS - len(numbers)
    rows = [[found.pop(0), found.pop(0) if jnp.iscomplexobj(x) else zero] for x in wide] + [
        [zero, zero]
    ] * absent
    kinds = jnp.array([*map(_kind, numbers), *[_ABSENT] * absent], jnp.int32)
    return Operands(first, count, jnp.array(rows), kinds, jnp.float32(jnp.nan))


@jax.jit
def _largest_finite(x: jax.Array) -> jax.Array:
    size = abs(widen(x))
    return jnp.max(jnp.where(jnp.isfinite(size), size, 0), initial=0)


def _log2_peak(rule: rules.Rule, values: list[jax.Array], sizes: dict[int, jax.Array]) -> jax.Array:
    """Repeats a sum or a product on operands scaled to order one, where it cannot overflow."""
    sizes = {i: jnp.clip(size, 1, jnp.finfo(size.dtype).max / 256) for i, size in sizes.items()}

    def scaled(i: int, x: jax.Array) -> jax.Array:
        x = widen(x)
        return jnp.where(jnp.isfinite(x), x, 0) / sizes[i].astype(x.dtype) if i in sizes else x

    plain = {"preferred_element_type": None, "precision": None} if rule.row.kind is Kind.PRODUCT else {}
    (out,) = bind(rule.eqn, [scaled(i, x) for i, x in enumerate(values)], **plain)
    return sum(jnp.log2(x).astype(jnp.float32) for x in (*sizes.values(), jnp.max(abs(out), initial=0)))  # type: ignore[return-value]
