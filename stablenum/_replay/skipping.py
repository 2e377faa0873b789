"""Runs a loop compiled and with no tags, up to the first iteration in which something new goes bad."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import partial_eval
from jax.typing import ArrayLike

from stablenum import _compat
from stablenum._finite import severity, widen
from stablenum._jaxpr import decisions, effects
from stablenum._jaxpr.evaluate import select_lanes
from stablenum._jaxpr.nodes import Node
from stablenum._jaxpr.sites import Site, holds_floats
from stablenum._mesh import largest, manual_axes, spread_like, vary
from stablenum._replay.replay import Options, Replay, SiteEvaluator
from stablenum._step.traced import Check


@dataclasses.dataclass(frozen=True)
class Loop:
    """A `scan` or a `while`.

    Attributes:
      watched: the checks, sites and decisions inside it, at which a worse value than any so far is news.
      is_whole: whether even the values that nothing reads must be right, as they may hold a masked fault.
    """

    replay: Replay
    options: Options
    node: Node
    watched: tuple[Check | Site | Node, ...]
    is_whole: bool

    @functools.cached_property
    def arity(self) -> tuple[int, int]:
        """How many operands are constants, and how many are carried."""
        if self.node.name == "scan":
            return _compat.scan_arity(self.node.eqn)
        params = self.node.eqn.params
        return params["cond_nconsts"] + params["body_nconsts"], len(self.node.eqn.outvars)

    @functools.cached_property
    def needed(self) -> tuple[bool, ...]:
        """For each result, whether anything depends on it. A simulator carries much that nothing does."""
        node, (fixed, carried) = self.node, self.arity
        if self.is_whole or self.options.raised or node.name != "scan":
            return (True,) * len(node.eqn.outvars)
        home = next(
            body for body in (node.parent.bodies if node.parent else [self.replay.body]) if node in body.nodes
        )
        unread = set(home.finished[node])
        needed = [var not in unread for var in node.eqn.outvars]
        while True:
            read = partial_eval.dce_jaxpr(node.bodies[0].jaxpr, needed)[1][fixed : fixed + carried]
            if (wider := [*map(operator.or_, needed, read), *needed[carried:]]) == needed:
                return tuple(needed)
            needed = wider

    @property
    def length(self) -> int | None:
        return self.node.eqn.params.get("length")

    def position(self, done: Any) -> Any:
        """Returns the index in `xs` of the iteration that follows `done` others."""
        return self.node.eqn.params["length"] - 1 - done if self.node.eqn.params.get("reverse") else done


class Progress(NamedTuple):
    """How far a loop has come. `ys` holds the stacked results of a `scan`."""

    done: Any
    carry: list[Any]
    ys: list[Any]


class Known(NamedTuple):
    """What is no news.

    Attributes:
      ys: for each result that a `scan` stacks, a value whose bad elements it may have.
      severities: for each of `Loop.watched`, the worst so far.
    """

    ys: list[Any]
    severities: ArrayLike


class _Watchful(SiteEvaluator[Any]):
    """Its state tells whether a watched value was worse than is known."""

    def __init__(self, loop: Loop, tapes: effects.Tapes | None, known: ArrayLike) -> None:
        super().__init__(loop.replay, loop.options, tapes, vary(jnp.array(False)))
        self._rows, self._known = {item: i for i, item in enumerate(loop.watched)}, jnp.asarray(known)

    def _see(self, item: Check | Site | Node, x: jax.Array, when: ArrayLike = True) -> None:
        if item in self._rows:
            self.state |= jnp.any(when) & (severity(x) > self._known[self._rows[item]])

    def look(self, check: Check, boxes: Sequence[Any], when: ArrayLike = True) -> None:
        for x in boxes:
            self._see(check, x, when)

    def operate(self, node: Node, boxes: list[Any]) -> list[Any]:
        outs = self.apply(node, boxes)
        for x in decisions.compared(node, boxes) if node in self._rows else ():
            self._see(node, x)
        for slot, site in self.sites.results[node].items():
            self._see(site, outs[slot])
        return outs

    def merge(self, axes: tuple[Any, ...]) -> None:
        self.state = on_any_shard(self.state, axes)


def on_any_shard(flag: ArrayLike, axes: tuple[Any, ...] | None = None) -> jax.Array:
    return largest(jnp.any(flag).astype(jnp.int32), manual_axes() if axes is None else axes) > 0


def _is_news(x: jax.Array, known: jax.Array, may_heal: bool) -> jax.Array:
    """Tells whether an element of `x` is bad in another way than that of `known`."""
    if not holds_floats(jax.typeof(x)):
        return jnp.array(False)
    x, known = widen(x), widen(known)
    differs = (jnp.isnan(x) != jnp.isnan(known)) | (jnp.isinf(x) != jnp.isinf(known))
    return (differs & ~jnp.isfinite(x) if may_heal else differs).any()


def blank_stack(aval: Any) -> jax.Array:
    return vary(spread_like(jnp.zeros((), aval.dtype), aval), aval.mat.varying)


def skip(
    loop: Loop,
    consts: list[jax.Array],
    start: Progress,
    xs: list[jax.Array],
    x_tags: list[jax.Array],
    known: Known,
    tapes: effects.Tapes | None,
    outer_iteration: list[ArrayLike],
) -> Progress:
    """Runs on from `start`, and stops before the first iteration with news or with a bad element in `xs`."""
    node, (_, carried) = loop.node, loop.arity

    def evaluator(index: jax.Array) -> _Watchful:
        watchful = _Watchful(loop, tapes, known.severities)
        watchful.iteration = [*map(jnp.asarray, outer_iteration), index]
        return watchful

    def lanes(now: Progress) -> jax.Array:
        test = node.bodies[0]
        return evaluator(now.done).run(test, node.operands_of(test, [*consts, *now.carry]))[0]

    def goes_on(state: tuple[Progress, jax.Array]) -> jax.Array:
        now, news = state
        return ~news & (on_any_shard(lanes(now)) if loop.length is None else now.done < loop.length)

    def iterate(state: tuple[Progress, jax.Array]) -> tuple[Progress, jax.Array]:
        now, body = state[0], node.bodies[-1]
        index = loop.position(now.done)
        watchful = evaluator(index)
        if loop.length is None:  # The test is run again so that its news counts.
            test = node.bodies[0]
            going = watchful.run(test, node.operands_of(test, [*consts, *now.carry]))[0]
            outs = watchful.run(body, node.operands_of(body, [*consts, *now.carry]))
            if jnp.ndim(going) or manual_axes():
                outs = [select_lanes(going, new, old) for new, old in zip(outs, now.carry, strict=True)]
        else:
            outs = watchful.run(body, [*consts, *now.carry, *(row(x, index) for x in xs)])
        stale = [*now.carry, *known.ys]
        outs = [
            new if is_needed else old for new, old, is_needed in zip(outs, stale, loop.needed, strict=True)
        ]
        changes = [watchful.state, *(_is_news(x, old, True) for x, old in zip(outs, now.carry, strict=False))]
        changes += [_is_news(y, old, False) for y, old in zip(outs[carried:], known.ys, strict=True)]
        changes += [jnp.any((row(tag, index) if tag.ndim else tag) != 0) for tag in x_tags]
        news = on_any_shard(functools.reduce(jnp.logical_or, changes))
        carry = [select_lanes(news, old, new) for new, old in zip(outs, now.carry, strict=False)]
        ys = [with_row(stack, y, index) for stack, y in zip(now.ys, outs[carried:], strict=True)]
        return Progress(now.done + jnp.where(news, 0, 1).astype(jnp.int32), carry, ys), news

    if loop.length is None:  # Shards that make different numbers of trips end with different values.
        start = start._replace(carry=vary(start.carry, node.bodies[0].outvars[0].aval.mat.varying))
    with node.eqn.ctx.manager:
        return lax.while_loop(goes_on, iterate, (start, jnp.array(False)))[0]


def row(x: jax.Array, index: ArrayLike) -> jax.Array:
    return lax.dynamic_index_in_dim(x, index, keepdims=False)


def with_row(stack: jax.Array, y: ArrayLike, index: ArrayLike) -> jax.Array:
    return lax.dynamic_update_index_in_dim(stack, y, index, 0)
