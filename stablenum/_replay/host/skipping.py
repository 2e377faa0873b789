"""Runs the healthy parts of a long step compiled and with no tags: iterations, and the code before a loop.

The loop's body is compiled as it is in the step, with no check inside it. Any further reader of a value can
change how XLA fuses and rounds it, and a chaotic run then goes elsewhere.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import partial_eval
from jax.typing import ArrayLike

from stablenum import _finite
from stablenum._finite import severity, widen
from stablenum._jaxpr import decisions, effects
from stablenum._jaxpr.evaluate import bind, select_lanes
from stablenum._jaxpr.nodes import Atom, Node, Value
from stablenum._jaxpr.sites import Site, holds_floats
from stablenum._mesh import largest, manual_axes, spread_like, vary
from stablenum._replay.replay import Options, Replay, SiteEvaluator, is_muted
from stablenum._step.traced import Check

NEVER = jnp.iinfo(jnp.int32).max


@dataclasses.dataclass(frozen=True)
class Loop:
    """A `scan` or a `while`.

    Attributes:
      watched: the checks, sites and decisions inside it, at which a value worse than any so far is new.
      is_whole: whether even the values that nothing reads must be right, as they may hold a masked fault.
    """

    replay: Replay
    options: Options
    node: Node
    watched: tuple[Check | Site | Node, ...]
    is_whole: bool

    @functools.cached_property
    def needed(self) -> tuple[bool, ...]:
        """For each result, whether anything depends on it. A simulator carries much that nothing does."""
        node = self.node
        if self.is_whole or self.options.raised or node.name != "scan":
            return (True,) * len(node.eqn.outvars)
        unread = set(node.home.finished[node])
        needed = [var not in unread for var in node.eqn.outvars]
        while True:
            read = partial_eval.dce_jaxpr(node.bodies[0].jaxpr, needed)[1][node.carry]
            if (wider := [*map(operator.or_, needed, read), *needed[node.carried :]]) == needed:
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
    carry: list[Value]
    ys: list[Value]


class _Watchful(SiteEvaluator[Any]):
    """Its state tells whether a watched value was worse than is known."""

    def __init__(self, loop: Loop, tapes: effects.Tapes | None, known: ArrayLike) -> None:
        super().__init__(loop.replay, loop.options, tapes, vary(jnp.array(False)))
        self._rows, self._known = {item: i for i, item in enumerate(loop.watched)}, jnp.asarray(known)
        self._enters_all = loop.is_whole or loop.options.raised

    def enters(self, node: Node) -> bool:
        return self._enters_all or not is_plain(node, self.options)

    def _see(self, item: Check | Site | Node, x: jax.Array, when: ArrayLike = True) -> None:
        if item in self._rows:
            self.state |= jnp.any(when) & (severity(x) > self._known[self._rows[item]])

    def look(self, check: Check, boxes: Sequence[Any], when: ArrayLike = True) -> None:
        for x in boxes:
            self._see(check, x, when)

    def operate(self, node: Node, boxes: list[Any]) -> list[Any]:
        outs = self.apply(node, boxes)
        if node in self._rows:
            for x in decisions.arbitrary(node.eqn, decisions.compared(node, boxes)):
                self._see(node, x)
        for slot, site in self.sites.results[node].items():
            self._see(site, outs[slot])
        return outs

    def merge(self, axes: tuple[Any, ...]) -> None:
        self.state = on_any_shard(self.state, axes)


def is_plain(node: Node, options: Options) -> bool:
    """Tells whether a node can run as it is: it has no side effect and no mark at any depth."""
    inside = (node, *(inner for body in node.bodies for inner in body.walk()))
    return not any(is_muted(inner, options) or inner.name == "stablenum_mark" for inner in inside)


def on_any_shard(flag: ArrayLike, axes: tuple[Any, ...] | None = None) -> jax.Array:
    return largest(jnp.any(flag).astype(jnp.int32), manual_axes() if axes is None else axes) > 0


def blank_stack(aval: Any) -> jax.Array:
    return vary(spread_like(jnp.zeros((), aval.dtype), aval), aval.mat.varying)


def advance(
    loop: Loop,
    consts: list[jax.Array],
    start: Progress,
    stop: ArrayLike,
    xs: list[jax.Array],
    known: ArrayLike,
    tapes: effects.Tapes | None,
    outer_iteration: list[ArrayLike],
) -> tuple[Progress, jax.Array]:
    """Runs from `start` until `stop` iterations are done, or the loop ends, or a watched value gets worse.

    Returns:
      How far it came, and whether the last iteration made one worse. `known` has the worst that is not new.
    """
    node = loop.node

    def evaluator(index: jax.Array) -> _Watchful:
        watchful = _Watchful(loop, tapes, known)
        watchful.iteration = [*map(jnp.asarray, outer_iteration), index]
        return watchful

    def lanes(watchful: _Watchful, now: Progress) -> jax.Array:
        return watchful.run(node.bodies[0], node.operands_of(node.bodies[0], [*consts, *now.carry]))[0]

    def goes_on(state: tuple[Progress, jax.Array]) -> jax.Array:
        now, is_new = state
        is_due = ~is_new & (now.done < stop)
        return is_due if loop.length is not None else is_due & on_any_shard(lanes(evaluator(now.done), now))

    def iterate(state: tuple[Progress, jax.Array]) -> tuple[Progress, jax.Array]:
        now, body = state[0], node.bodies[-1]
        index = loop.position(now.done)
        watchful = evaluator(index)
        if loop.length is None:  # The test is run again so that a new fault in it counts.
            going = lanes(watchful, now)
            outs = watchful.run(body, node.operands_of(body, [*consts, *now.carry]))
            if jnp.ndim(going) or manual_axes():
                outs = [select_lanes(going, new, old) for new, old in zip(outs, now.carry, strict=True)]
        else:
            outs = watchful.run(body, [*consts, *now.carry, *(row(x, index) for x in xs)])
        carry = [
            new if needed else old for new, old, needed in zip(outs, now.carry, loop.needed, strict=False)
        ]
        stacked = zip(now.ys, outs[node.carried :], loop.needed[node.carried :], strict=True)
        ys = [with_row(stack, y, index) if needed else stack for stack, y, needed in stacked]
        return Progress(now.done + 1, carry, ys), on_any_shard(watchful.state)

    if loop.length is None:  # Shards that make different numbers of trips end with different values.
        start = start._replace(carry=vary(start.carry, node.bodies[0].outvars[0].aval.mat.varying))
    with node.eqn.ctx.manager:
        return lax.while_loop(goes_on, iterate, (start, jnp.array(False)))


class Known(NamedTuple):
    """The bad elements that are not new. None stands for a value that has none.

    Attributes:
      carry, ys: values with those elements, for the carry and for one row of each stacked result.
      x_tags: the tags of those `xs` that have any. A row with a tag is always new.
    """

    carry: list[Value | None]
    ys: list[Value | None]
    x_tags: list[Value]


def first_new_fault(
    loop: Loop, before: jax.Array, now: Progress, watched_got_worse: ArrayLike, known: Known
) -> jax.Array:
    """Looks at what `advance` has made since `before` iterations were done.

    Returns:
      How many are done now, and the latest iteration by which something new had gone bad, or NEVER. Both
      count from the loop's start, also in a reversed `scan`.
    """
    clean = [x for x, old in zip(now.carry, known.carry, strict=True) if old is None and _has_floats(x)]
    in_carry = [watched_got_worse, _finite.severities(clean).any()]
    for x, old in zip(now.carry, known.carry, strict=True):
        if old is not None:
            in_carry.append((_differs(x, old) & ~jnp.isfinite(widen(x))).any())
    latest = jnp.where(on_any_shard(jnp.stack(vary(in_carry))), jnp.maximum(now.done - 1, before), NEVER)
    rows = [tag != 0 for tag in known.x_tags]
    rows += [
        _differs(y, 0.0 if old is None else old)
        for y, old in zip(now.ys, known.ys, strict=True)
        if _has_floats(y)
    ]
    for bad in rows:
        bad = bad.any(tuple(range(1, bad.ndim)))
        number = spread_like(loop.position(jnp.arange(loop.length or 0)), bad) if bad.ndim else before
        is_new = bad & (before <= number) & (number < now.done)
        latest = jnp.minimum(latest, jnp.min(jnp.where(is_new, number, NEVER), initial=NEVER))
    return largest(jnp.stack(vary([now.done, -latest])).astype(jnp.int32), manual_axes()) * jnp.array([1, -1])


def _has_floats(x: Value) -> bool:
    return holds_floats(jax.typeof(x))


def _differs(x: jax.Array, known: ArrayLike) -> jax.Array:
    """Tells where `x` is finite, infinite or NaN and `known` is not the same."""
    x, known = widen(x), spread_like(widen(known), x)
    return (jnp.isnan(x) != jnp.isnan(known)) | (jnp.isinf(x) != jnp.isinf(known))


def row(x: jax.Array, index: ArrayLike) -> jax.Array:
    return lax.dynamic_index_in_dim(x, index, keepdims=False)


def with_row(stack: jax.Array, y: ArrayLike, index: ArrayLike) -> jax.Array:
    return lax.dynamic_update_index_in_dim(stack, y, index, 0)


class Stretch(NamedTuple):
    """Some consecutive nodes of a body, the variables that they read, and those that later code needs."""

    nodes: tuple[Node, ...]
    reads: tuple[Atom, ...]
    gives: tuple[Atom, ...]

    @classmethod
    def of(cls, nodes: Sequence[Node]) -> Stretch:
        made = dict.fromkeys(var for node in nodes for var in node.eqn.outvars)
        atoms = (atom for node in nodes for atom in node.eqn.invars if not isinstance(atom, core.Literal))
        finished = {var for node in nodes for var in node.home.finished[node]}
        reads = dict.fromkeys(var for var in atoms if var not in made)
        return cls(tuple(nodes), tuple(reads), tuple(var for var in made if var not in finished))


def run_stretch(stretch: Stretch, values: list[jax.Array]) -> tuple[list[jax.Array], jax.Array]:
    """Returns what the stretch gives, and whether any of that is not finite."""
    known = dict(zip(stretch.reads, values, strict=True))
    for eqn in (node.eqn for node in stretch.nodes):
        operands = [atom.val if isinstance(atom, core.Literal) else known[atom] for atom in eqn.invars]
        with eqn.ctx.manager:
            known.update(zip(eqn.outvars, bind(eqn, operands), strict=True))
    outs = lax.optimization_barrier([known[var] for var in stretch.gives])
    return outs, _finite.severities(list(filter(_has_floats, outs))).any()
