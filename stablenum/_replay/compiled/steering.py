"""Finds out whether a decision that met a NaN made a difference to a finite result.

Here a tag numbers a decision, and lies beside each element of any dtype that depends on its outcome. It ends
where the element is dropped, is multiplied by zero, or is itself a NaN, which the other replays follow.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from stablenum._finite import widen
from stablenum._jaxpr import decisions
from stablenum._jaxpr.nodes import Node
from stablenum._jaxpr.sites import holds_floats
from stablenum._mesh import largest, manual_axes, spread_like, vary
from stablenum._primitives import Kind
from stablenum._replay import clock, flow, tags
from stablenum._replay.compiled.programs import WithTags, same_tag
from stablenum._replay.replay import Options, Replay, ReplayInputs, SiteEvaluator
from stablenum._replay.tags import NONE, Tag
from stablenum._step.traced import Check

_AXIS_PARAMETERS = ("axes", "dimension", "axis", "reduction_dimension")
_ABSORBING = {"and": 0, "reduce_and": 0, "mul": 0, "div": 0, "or": 1, "reduce_or": 1}


def steered_paths(replay: Replay) -> list[str]:
    """Names what `follow` gives a tag for: the results that are not ignored, then the watched values."""
    step = replay.step
    return [*(step.results.paths[i] for i in step.heeded), *(check.path for check in _watches(replay))]


def _watches(replay: Replay) -> list[Check]:
    return [check for check in replay.marks.values() if check.kind == "watch"]


def follow(replay: Replay, numbers: ArrayLike, inputs: ReplayInputs) -> jax.Array:
    """`numbers` has a tag for each of `replay.decisions`. Returns the largest in each of `steered_paths`."""
    evaluator = _FollowDecisions(replay, numbers, inputs)
    outs = evaluator.start(inputs.arrays)
    return jnp.stack([*(_in_finite_elements(outs[i]) for i in replay.step.heeded), *evaluator.state])


def _in_finite_elements(box: WithTags) -> Tag:
    if box.tag is None:
        return jnp.asarray(NONE)
    is_float = holds_floats(jax.typeof(box.value))
    return _top(jnp.where(jnp.isfinite(widen(box.value)), box.tag, NONE) if is_float else box.tag)


class _FollowDecisions(SiteEvaluator[WithTags]):
    """Its state holds the largest tag in each watched value."""

    def __init__(self, replay: Replay, numbers: ArrayLike, inputs: ReplayInputs) -> None:
        self._watches = _watches(replay)
        super().__init__(replay, Options(), inputs.tapes, [jnp.asarray(NONE)] * len(self._watches))
        self._numbers = jnp.asarray(numbers)

    def lift(self, value: Any) -> WithTags:
        return WithTags(value)

    def value(self, box: WithTags) -> Any:
        return box.value

    def seal(self, box: WithTags) -> WithTags:
        return WithTags(box.value, vary(tags.blank(box.value) if box.tag is None else box.tag))

    def unshard(self, box: WithTags, axes: tuple[Any, ...]) -> WithTags:
        return WithTags(box.value, largest(box.tag, axes))

    def merge(self, axes: tuple[Any, ...]) -> None:
        self.state = largest(self.state, axes)

    def look(self, check: Check, boxes: Sequence[WithTags], when: ArrayLike = True) -> None:
        found = list(map(_in_finite_elements, boxes))
        self.state = [
            tags.merge(vary([tag, *found])) if watch == check else tag
            for watch, tag in zip(self._watches, self.state, strict=True)
        ]

    def follows_test(self, node: Node) -> bool:
        return True

    def decided(self, test: WithTags, boxes: list[WithTags]) -> list[WithTags]:
        if test.tag is None:
            return boxes
        lanes = tuple(range(test.tag.ndim))
        return [
            WithTags(value, _joined([tag, _unless_nan(spread_like(test.tag, value, lanes), value)], value))
            for value, tag in map(self.seal, boxes)
        ]

    def cond(self, node: Node, boxes: list[WithTags]) -> list[WithTags]:
        return self.decided(boxes[0], super().cond(node, boxes))

    def operate(self, node: Node, boxes: list[WithTags]) -> list[WithTags]:
        clock.tick(from_host=False)
        values, given = [box.value for box in boxes], [box.tag for box in boxes]
        outs = self.apply(node, values)
        if node in self.replay.decisions:
            number = self._numbers[self.replay.decisions[node]]
            positions = decisions.compared(node, range(len(values)))
            for i, odd in zip(
                positions, decisions.arbitrary(node.eqn, [values[i] for i in positions]), strict=True
            ):
                given[i] = _joined([given[i], jnp.where(odd != 0, number, NONE)], values[i])
        if all(tag is None for tag in given) or self._tests_for_nan(node):
            return list(map(WithTags, outs))
        if node.op.kind is Kind.IDENTITY:
            return [WithTags(out, same_tag(tag, out)) for out, tag in zip(outs, given, strict=False)]
        found = _passed_on(node, list(map(jnp.asarray, values)), given, outs)
        return [WithTags(out, _unless_nan(tag, out)) for out, tag in zip(outs, found, strict=True)]

    def _tests_for_nan(self, node: Node) -> bool:
        if node.name not in ("eq", "ne"):
            return node.name == "is_finite"
        return node.eqn.invars[0] is node.eqn.invars[1] or any(self.sites.constants[node])


def _top(tag: Tag, axes: Any = None, keepdims: bool = False) -> Tag:
    return jnp.max(tag, axes, keepdims=keepdims, initial=NONE)


def _joined(parts: Sequence[Tag | None], like: ArrayLike) -> Tag:
    return tags.merge(vary([tags.blank(like), *(spread_like(tag, like) for tag in parts if tag is not None)]))


def _unless_nan(tag: Tag, out: ArrayLike) -> Tag:
    return jnp.where(jnp.isnan(widen(out)), NONE, tag) if holds_floats(jax.typeof(out)) else tag


def _passed_on(node: Node, values: list[jax.Array], given: list[Tag | None], outs: list[Any]) -> list[Tag]:
    """Returns the tags of an operation's results."""
    op, params = node.op, node.eqn.params
    known = [tag for tag in given if tag is not None]
    if op.orders and (name := next((name for name in _AXIS_PARAMETERS if name in params), None)):
        lines = [_top(tag, params[name], keepdims=tag.ndim == jnp.ndim(outs[0])) for tag in known]
        return [_joined(lines, out) for out in outs]
    if op.flow in ("elementwise", "clamp") or (
        not op.flow and {*map(jnp.shape, (*known, *outs))} == {outs[0].shape}
    ):
        return [_unless_absorbed(node, values, given, _joined(known, out)) for out in outs]
    if op.flow in ("", "variadic", "matrix"):
        named = tuple(axis for axis in jax.tree.leaves(params.get("axis_name")) if axis in manual_axes())
        return [_joined([largest(_top(tag), named) for tag in known], out) for out in outs]

    data = [i for i in range(len(values)) if op.data is None or i in op.data]
    carried = [_joined([given[i]], x) if i in data else None for i, x in enumerate(values)]
    operation = flow.Operation(node.eqn, values, carried, outs)
    if op.kind is Kind.PRODUCT:  # An element that meets nothing but zeros loses its tag.
        live = [
            x if tag is None else (widen(x) != 0) | (tag > 0) for x, tag in zip(values, carried, strict=True)
        ]
        operation = operation._replace(values=live, zeros_absorb=True)
    indices = [tag for i, tag in enumerate(given) if i not in data and tag is not None]
    return [
        _unless_absorbed(
            node, values, given, _joined([tag, *(_by_index(node, values, t, out) for t in indices)], out)
        )
        for tag, out in zip(flow.RULES[op.flow](operation), outs, strict=True)
    ]


def _by_index(node: Node, values: list[jax.Array], tag: Tag, out: jax.Array) -> Tag:
    """Returns what a result inherits from an operand that only says which elements to take or to write."""
    numbers = node.eqn.params.get("dimension_numbers")
    if node.name == "select_n":
        differ = functools.reduce(jnp.logical_or, [case != values[1] for case in values[1:]])
        return jnp.where(differ, tag, NONE)
    if node.name == "gather":
        return _over_windows(tag, out, numbers.offset_dims)
    if node.name in ("scatter-add", "scatter-sub"):
        updates = values[2]
        return _top(jnp.where(updates != 0, _over_windows(tag, updates, numbers.update_window_dims), NONE))
    return _top(tag)


def _over_windows(index_tag: Tag, like: jax.Array, window_axes: Sequence[int]) -> Tag:
    return spread_like(_top(index_tag, -1), like, tuple(a for a in range(like.ndim) if a not in window_axes))


def _unless_absorbed(node: Node, values: list[jax.Array], given: list[Tag | None], tag: Tag) -> Tag:
    """A false in an `and`, a true in an `or` and a zero in a product settle the result by themselves."""
    absorbing = _ABSORBING.get(node.name)
    if absorbing is None or (absorbing and values[0].dtype != np.bool_):
        return tag
    for x, own in list(zip(values, given, strict=True))[: 1 if node.name == "div" else None]:
        settles = (widen(x) == absorbing) & (_joined([own], x) == NONE)
        tag = jnp.where(
            settles.any(node.eqn.params["axes"]) if node.op.flow == "reduce" else settles, NONE, tag
        )
    return tag
