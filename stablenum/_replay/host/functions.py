"""The functions that a replay from the host compiles. The first argument of each is static.

A coarse tag is one scalar for a whole array. It is spread over the bad elements only inside a kernel, where
the compiler need not store it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from stablenum._finite import Severity, severity, widen
from stablenum._jaxpr import decisions
from stablenum._jaxpr.evaluate import select_lanes
from stablenum._jaxpr.sites import holds_floats
from stablenum._mesh import largest, manual_axes, spread_like, vary, with_sharding
from stablenum._replay import operands, rules, tags
from stablenum._replay.host import skipping
from stablenum._replay.host.kernels import ForHost, apply
from stablenum._replay.host.records import Steps
from stablenum._replay.tags import NONE, Tag


def apply_fused(
    static: tuple[rules.Signature, int, Steps], source: jax.Array, *others: jax.Array
) -> list[jax.Array]:
    """Compiles an operation together with the steps that made its operand at one position from `source`."""
    signature, position, steps = static
    for step in steps:
        (source,) = apply(step, source)
    return apply(signature, *others[:position], source, *others[position:])


def arbitrary(signature: rules.Signature, compared: list[tuple[jax.Array, Tag | None]]) -> list[Any]:
    """Keeps the values and the tags of the elements that make a decision arbitrary."""
    odd = decisions.arbitrary(signature.eqn, [x for x, _ in compared])
    return [(x, _spread(True, x, tag)) for x, (_, tag) in zip(odd, compared, strict=True)]


def constrain(sharding: jax.NamedSharding, value: jax.Array, tag: Tag | None) -> tuple[jax.Array, Tag | None]:
    value = with_sharding(value, sharding)
    return value, None if tag is None else same_tag(None, tag, value)


def same_tag(_: None, tag: Tag, out: jax.Array) -> Tag:
    return spread_like(tag, out) if tag.ndim else tag


def _spread(coarse: bool, value: jax.Array, tag: Tag | None) -> Tag | None:
    if tag is None or not coarse:
        return tag
    return jnp.where(jnp.isfinite(widen(value)), NONE, tag) if holds_floats(jax.typeof(value)) else None


def _gathered(coarse: bool, tag: Tag | None) -> Tag | None:
    return jnp.max(tag, initial=NONE) if coarse and tag is not None else tag


def inherited_tags(
    static: tuple[rules.Rule, bool],
    values: list[jax.Array],
    given: list[Tag | None],
    outs: list[jax.Array],
) -> tuple[list[Tag | None], rules.Problem]:
    rule, coarse = static
    given = [_spread(coarse, x, tag) for x, tag in zip(values, given, strict=True)]
    found, problem = rules.inherited_tags(rule, values, given, outs)
    return [_gathered(coarse, tag) for tag in found], problem


class ResultSummary(NamedTuple):
    """What the host learns about a result.

    Attributes:
      worst: the largest tag.
      not_least: the complement of the smallest, where an element that is no NaN counts as 0.
      produced: whether any is the site's own.
    """

    worst: Any
    not_least: Any
    produced: Any
    severity: Any


def tag_result(
    site: rules.SiteRule, out: jax.Array, tag: Tag | None, values: list[jax.Array], numbers: jax.Array
) -> Tag:
    """`numbers` holds a `Stamp` in one array, as each array costs a transfer to every device."""
    number, stride = numbers[:2].astype(jnp.int32)
    stamp = rules.Stamp(number, stride, numbers[2])
    return rules.tag_result(site, out, tag, values, stamp)


def tag_result_and_summary(
    static: tuple[rules.SiteRule, bool],
    out: jax.Array,
    tag: Tag | None,
    values: list[jax.Array],
    numbers: jax.Array,
) -> tuple[Tag | None, ForHost]:
    (site, coarse), x = static, widen(out)
    tag = tag_result(site, out, tag, values, numbers)
    worst = jnp.where(jnp.isnan(x), Severity.NAN.value, jnp.isinf(x).astype(jnp.int32))
    lanes = ResultSummary(
        tag, ~jnp.where(jnp.isnan(x), tag, NONE), _is_produced_here(tag, numbers[0].astype(jnp.int32)), worst
    )
    summary = tags.largest_together([spread_like(lane.astype(jnp.uint32), tag) for lane in lanes])
    return _gathered(coarse, tag), ForHost(largest(jnp.stack(summary), manual_axes()))


def _is_produced_here(tag: Any, number: Any) -> Any:
    return (tag != 0) & (tag & tags.NUMBER <= tags.encode(number))


# What the host reads. Each result is the same on all shards.


def total(_: None, value: jax.Array) -> jax.Array:
    """A finite sum shows that all elements are, and compiles five times faster than `worst_element`."""
    found = widen(value).sum()
    return lax.psum(vary(found), manual_axes()) if manual_axes() else found


def worst_element(_: None, value: jax.Array) -> jax.Array:
    return largest(severity(value).astype(jnp.int32), manual_axes())


def extremes(_: None, value: jax.Array) -> jax.Array:
    """Returns the least and the greatest element of a predicate or an index."""
    value = jnp.asarray(value, jnp.int32)
    return largest(jnp.stack([-value.min(), value.max()]), manual_axes()) * jnp.array([-1, 1])


def reached(static: tuple[bool, bool], value: jax.Array, tag: Tag, after: jax.Array) -> jax.Array:
    allow_inf, coarse = static
    return largest(tags.reached(allow_inf, _spread(coarse, value, tag), after), manual_axes())


def read_source(_: None, value: jax.Array, floor: jax.Array) -> operands.Operands:
    found = operands.read_source(value, floor)
    return operands.from_first_shard(found, found.element, manual_axes())


def read_result(reader: operands.Reader, *args: Any) -> operands.Operands:
    found = operands.read_result(reader, *args)
    return operands.from_first_shard(found, found.element, manual_axes())


# Loops and branches.


def row(_: None, x: jax.Array, index: jax.Array) -> jax.Array:
    return skipping.row(x, index) if x.ndim else x  # A coarse tag serves every row.


def with_row(aval: Any, stack: jax.Array | None, y: jax.Array, index: jax.Array) -> jax.Array:
    """Writes one result of a `scan`. A new stack gets the sharding of its first row."""
    return skipping.with_row(spread_like(y, aval) if stack is None else stack, y, index)


def blank_stack(aval: Any) -> jax.Array:
    return skipping.blank_stack(aval)


def as_array(_: None, value: jax.Array) -> jax.Array:
    if jnp.issubdtype(value.dtype, jax.dtypes.extended):
        return value
    return lax.convert_element_type_p.bind(value, new_dtype=value.dtype, weak_type=False, sharding=None)


def where_bad(coarse: bool, value: jax.Array, tag: Tag) -> Tag | None:
    return _gathered(coarse, _spread(True, value, tag))


def with_tag_rows(static: tuple[Any, bool], stack: Tag | None, tag: Tag, rows: jax.Array) -> Tag:
    """Gives one tag to the rows of a stack from `rows[0]` to `rows[1]`."""
    aval, coarse = static
    if coarse:
        return tag if stack is None else jnp.maximum(stack, tag)
    index = spread_like(jnp.arange(aval.shape[0]), aval, (0,))
    return jnp.where(
        (rows[0] <= index) & (index <= rows[1]), spread_like(tag, aval), NONE if stack is None else stack
    )


def same_tags(_: None, a: Tag, b: Tag) -> jax.Array:
    """An infinity that the user wrote gets a new number in each iteration, which is of no account."""
    a, b = (jnp.where(tag < tags.FAULT, tag & tags.COMPUTED, tag) for tag in (a, b))
    return ~skipping.on_any_shard(a != b)


def equals(number: int, index: jax.Array) -> jax.Array:
    return index == number


def select(coarse: bool, going: jax.Array, new: tuple[Any, Any], old: tuple[Any, Any]) -> tuple[Any, Any]:
    """Keeps the old value and tag in the lanes or the shards that stand still."""
    value = select_lanes(going, new[0], old[0])
    if new[1] is None and old[1] is None:
        return value, None
    pair = [tags.blank(x) if tag is None else _spread(coarse, x, tag) for x, tag in (new, old)]
    return value, _gathered(coarse, select_lanes(going, *vary(pair)))
