"""The replay as two pure JAX functions: one follows the faults, and one reads the operands at a site.

It serves `checked(locate=True)`, long loops in short steps, and faults that only fusion makes.

A fault's number is its site's, plus a clock that loops advance. A run cannot know beforehand which fault will
reach an output, so its `Query` puts one number in focus. That site numbers its elements instead.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from stablenum._finite import Severity
from stablenum._jaxpr.evaluate import bind
from stablenum._jaxpr.nodes import Body, Node
from stablenum._jaxpr.sites import Site, holds_floats, keeps_severity
from stablenum._mesh import largest, manual_axes, spread_like, vary
from stablenum._primitives import Kind
from stablenum._replay import clock, operands, rules, tags
from stablenum._replay.operands import NEVER, Operands, Reader
from stablenum._replay.replay import RAISED, Options, Replay, ReplayInputs, SiteEvaluator, loop_depth
from stablenum._replay.tags import FOCUS, NONE, Reached, Tag
from stablenum._step.traced import Check


class Query(NamedTuple):
    """What one run looks for.

    Attributes:
      focus: the number of the fault whose elements are numbered, or -1.
      counts_iterations: 1, or 0 to stop the clock, so that a number covers all iterations of its site.
    """

    focus: ArrayLike = np.int32(-1)
    counts_iterations: ArrayLike = np.int32(1)


class Log(NamedTuple):
    """What a run writes down. Its size does not depend on arrays or on trip counts.

    Attributes:
      site: the number of the site in focus, or -1.
      iteration: the index in each loop around it.
      inexact_site: the last site that passed the focus on by the default rule, or -1.
      reached: a row of `Reached` for each of the step's checks, then one for RAISED.
    """

    clock: jax.Array
    site: jax.Array
    iteration: jax.Array
    inexact_site: jax.Array
    reached: jax.Array


class Target(NamedTuple):
    """The fault to read: the first at or after `element`, in `iteration` or with `anytime` in any."""

    site: ArrayLike
    element: ArrayLike
    iteration: ArrayLike
    anytime: ArrayLike


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Followed:
    """The result of `follow`.

    Attributes:
      patterns: for each checked output, which of its elements are bad.
      problems: by site number, why a primitive's own rule could not be used.
    """

    log: Log
    patterns: list[jax.Array]
    problems: dict[int, rules.Problem]

    def reached(self) -> Reached:
        """Merges what reached each check."""
        return Reached(*self.log.reached.max(0))

    def target(self, anytime: bool = False) -> Target:
        """Points at the element in focus that reached an output, or at the first if none did."""
        element = self.reached().element
        floor = jnp.where(element > 0, tags.decode(element), 0)
        return Target(self.log.site, floor, self.log.iteration, np.bool_(anytime))


class WithTags(NamedTuple):
    """A value and its tags. None stands for all zeros."""

    value: Any
    tag: Tag | None = None


def follow(
    replay: Replay, options: Options, inputs_finite: bool, query: Query, inputs: ReplayInputs
) -> Followed:
    """Follows faults from their sites to the checks. `inputs_finite` saves compiling the arguments' tags."""
    evaluator = FollowFaults(replay, options, inputs, query, inputs_finite)
    outs = evaluator.start(inputs.arrays)
    for check in replay.step.outputs:
        evaluator.look(check, [outs[check.position]])
    evaluator.settle()
    patterns = [tags.pattern(outs[check.position].value) for check in replay.step.outputs]
    log, patterns = largest((evaluator.finished_log(), patterns), manual_axes())
    return Followed(log, patterns, evaluator.problems)


class FollowFaults(SiteEvaluator[WithTags]):
    state: Log

    def __init__(
        self, replay: Replay, options: Options, inputs: ReplayInputs, query: Query, inputs_finite: bool
    ) -> None:
        # Outputs are looked at last, so their rows need not pass through loops.
        self._carried = [*replay.marks.values(), RAISED]
        self._outputs: list[jax.Array] = []
        rows = jnp.zeros((len(self._carried), len(Reached._fields)), jnp.uint32)
        log = Log(jnp.int32(0), jnp.int32(-1), _padded([], loop_depth(replay.body)), jnp.int32(-1), rows)
        super().__init__(replay, options, inputs.tapes, vary(log))
        self.query, self.inputs_finite = query, inputs_finite
        self.problems: dict[int, rules.Problem] = {}
        self._unsettled: list[int] = []  # The sites that were passed since the state last crossed an edge.
        self._clock_runs = False  # Until a loop starts, numbers are constants, which compile to less.

    def finished_log(self) -> Log:
        return self.state._replace(reached=jnp.concatenate([*self._outputs, self.state.reached]))

    def lift(self, value: Any) -> WithTags:
        return WithTags(value)

    def value(self, box: WithTags) -> Any:
        return box.value

    def seal(self, box: WithTags) -> WithTags:
        if not holds_floats(jax.typeof(box.value)):
            return WithTags(box.value)
        return WithTags(box.value, vary(tags.blank(box.value) if box.tag is None else box.tag))

    def unshard(self, box: WithTags, axes: tuple[Any, ...]) -> WithTags:
        return WithTags(box.value, largest(box.tag, axes))

    def _stamp(self, site: Site) -> rules.Stamp:
        self._unsettled.append(site.number)
        number: ArrayLike = np.int32(site.number)
        if self._clock_runs:
            number = jnp.minimum(self.state.clock + number, tags.LAST)
        return _stamp(number, self.query.focus)

    def source(self, site: Site, box: WithTags) -> WithTags:
        if self.inputs_finite and site.kind == "argument":
            return box
        rule = rules.SiteRule(site.kind)
        return WithTags(box.value, rules.tag_result(rule, box.value, None, [], self._stamp(site)))

    def operate(self, node: Node, boxes: list[WithTags]) -> list[WithTags]:
        clock.tick(from_host=False)
        values, given = [box.value for box in boxes], [box.tag for box in boxes]
        outs, sites = self.apply(node, values), self.sites.results[node]
        if node.op.kind is Kind.IDENTITY or keeps_severity(node):
            return [WithTags(out, same_tag(tag, out)) for out, tag in zip(outs, given, strict=False)]
        rule, site_rule = self.replay.rules(node)
        arrays, problem = list(map(_array_or_zero, values)), rules.Problem()
        found: list[Tag | None] = [None] * len(outs)
        if any(tag is not None for tag in given):
            found, problem = rules.inherited_tags(rule, arrays, given, list(map(_array_or_zero, outs)))
        if sites and (problem or not node.op.flow):
            self._note_inexact(next(iter(sites.values())), given, problem)
        needed = arrays if site_rule.writes else []
        for slot, out in enumerate(self._twin(node, values) or outs):
            passes = node.op.kind is not Kind.MOVE or problem
            if slot in sites or (passes and found[slot] is not None and holds_floats(jax.typeof(out))):
                stamp = self._stamp(sites[slot]) if slot in sites else rules.Stamp(0, 0, NONE)
                found[slot] = rules.tag_result(site_rule, out, found[slot], needed, stamp)
        return [WithTags(*pair) for pair in zip(outs, found, strict=True)]

    def _note_inexact(self, site: Site, given: list[Tag | None], problem: rules.Problem) -> None:
        self.problems[site.number] = problem
        for tag in (tag for tag in given if tag is not None):
            through = jnp.where(jnp.any(tag & FOCUS != 0), site.number, -1)
            self.state = self.state._replace(inexact_site=jnp.maximum(self.state.inexact_site, through))

    def _twin(self, node: Node, values: list[jax.Array]) -> list[jax.Array] | None:
        """Computes a product again, in a form that the compiler cannot tell is the same.

        A product with a second reader is not fused into a multiply-add, and so rounds differently.
        """
        aval = node.eqn.outvars[0].aval if node.name in ("mul", "square", "integer_pow") else None
        if not holds_floats(aval) or aval.dtype.itemsize < 4:  # type: ignore[union-attr]
            return None
        one = jnp.greater_equal(self.query.focus, -1).astype(jax.typeof(values[0]).dtype)
        return bind(node.eqn, vary([values[0] * one, *values[1:]]))

    def look(self, check: Check, boxes: Sequence[WithTags], when: ArrayLike = True) -> None:
        after = tags.encode(jnp.asarray(self.query.focus))
        rows = [tags.reached(check.limit > Severity.FINITE, self.seal(box).tag, after) for box in boxes]
        if check.kind == "output":
            self._outputs.append(rows[0][None])
        elif rows:
            row = jnp.where(jnp.any(when), tags.merge(rows), NONE)
            self.state = self.state._replace(
                reached=self.state.reached.at[self._carried.index(check)].max(row)
            )

    def settle(self) -> None:
        passed, self._unsettled, log = self._unsettled, [], self.state
        if passed:
            number = self.query.focus - log.clock
            hit = (min(passed) <= number) & (number <= max(passed))
            iteration = jnp.where(hit, _padded(self.iteration, log.iteration.size), log.iteration)
            self.state = log._replace(site=jnp.where(hit, number, log.site), iteration=iteration)

    def repeat(self, body: Body, boxes: list[WithTags]) -> list[WithTags]:
        self._clock_runs = True
        outs = self.run(body, boxes)
        self.settle()
        later = self.state.clock + self.sites.counts[body] * self.query.counts_iterations
        self.state = self.state._replace(clock=jnp.minimum(later, tags.LAST))
        return outs

    def equation(self, node: Node, boxes: list[WithTags]) -> list[WithTags]:
        outs = super().equation(node, boxes)
        uneven = [level.name in ("while", "cond") for level in node.lineage()] if node.bodies else [False]
        if uneven[0] and not any(uneven[1:]) and manual_axes():
            # Shards may have looped for different lengths, and a number must mean one site on all of them.
            self.state = self.state._replace(clock=vary(largest(self.state.clock, manual_axes())))
        return outs

    def merge(self, axes: tuple[Any, ...]) -> None:
        self.state = largest(self.state, axes)


def _array_or_zero(x: Any) -> ArrayLike:
    """A `jax.Ref` has no elements for a rule to read."""
    return x if isinstance(jax.typeof(x), jax.core.ShapedArray) else np.int32(0)


def same_tag(tag: Tag | None, out: jax.Array) -> Tag | None:
    """Returns an operand's tag for a result that equals it, but may be sharded in another way."""
    return None if tag is None else spread_like(tag, out)


@jax.jit
def _stamp(number: ArrayLike, focus: ArrayLike) -> rules.Stamp:
    hit = jnp.equal(number, focus)
    return rules.Stamp(jnp.where(hit, 0, number), hit.astype(jnp.int32), jnp.where(hit, FOCUS, NONE))


def _padded(iteration: Sequence[ArrayLike], depth: int) -> jax.Array:
    """There is always one index: JAX 0.11's partitioner crashes on an empty array in `shard_map`."""
    return jnp.array([*iteration, *[0] * (max(depth, 1) - len(iteration))], jnp.int32)


class Read(NamedTuple):
    operands: Operands
    iteration: jax.Array


def read(
    replay: Replay,
    options: Options,
    sites: frozenset[Site],
    on_sharding: Callable[[Site, jax.sharding.Sharding], None] | None,
    target: Target,
    inputs: ReplayInputs,
) -> Read:
    """Reads the target, which must be one of `sites`. Each of those costs far more to compile than its tags.

    `on_sharding` is called while compiling, with each site and the sharding that the compiler gives it.
    """
    evaluator = ReadOperands(replay, options, inputs, sites, on_sharding, target)
    with contextlib.suppress(_AllRead):
        evaluator.start(inputs.arrays)
    evaluator.merge(manual_axes())
    return evaluator.state


class _AllRead(Exception):
    """Every site has been read, so the rest of the step need not be traced."""


class ReadOperands(SiteEvaluator[Any]):
    state: Read

    def __init__(
        self,
        replay: Replay,
        options: Options,
        inputs: ReplayInputs,
        sites: frozenset[Site],
        on_sharding: Callable[[Site, jax.sharding.Sharding], None] | None,
        target: Target,
    ) -> None:
        start = Read(Operands.nothing(), _padded([], loop_depth(replay.body)))
        super().__init__(replay, options, inputs.tapes, vary(start))
        self.wanted, self.on_sharding, self.target = sites, on_sharding, target
        self._unread = set(sites)

    def equation(self, node: Node, boxes: list[Any]) -> list[Any]:
        if not self._unread and all(level.op.kind is not Kind.CONTROL for level in node.lineage()):
            raise _AllRead
        return super().equation(node, boxes)

    def source(self, site: Site, box: Any) -> Any:
        if site in self.wanted:
            self._keep(site, box, operands.read_source(box, self.target.element))
        return box

    def operate(self, node: Node, boxes: list[Any]) -> list[Any]:
        outs = self.apply(node, boxes)
        for slot, site in self.sites.results[node].items():
            if site in self.wanted:
                values = [jnp.asarray(_array_or_zero(x)) for x in boxes]
                reader = Reader.of(self.replay, node, slot)
                found = operands.read_result(reader, values, outs, self.call_operands, self.target.element)
                self._keep(site, outs[slot], found)
        return outs

    def _keep(self, site: Site, out: jax.Array, found: Operands) -> None:
        self._unread.discard(site)
        if self.on_sharding and not site.shards and isinstance(out, jax.core.Tracer):
            jax.debug.inspect_array_sharding(out, callback=functools.partial(self.on_sharding, site))
        new = Read(found, _padded(self.iteration, self.state.iteration.size))
        self.state = _keep(new, self.state, self.target, np.int32(site.number))

    def merge(self, axes: tuple[Any, ...]) -> None:
        self.state = operands.from_first_shard(self.state, self.state.operands.element, axes)


@jax.jit
def _keep(new: Read, old: Read, target: Target, number: ArrayLike) -> Read:
    now = target.anytime | (new.iteration == target.iteration).all()
    wanted = (target.site == number) & (old.operands.element == NEVER) & now
    return jax.tree.map(lambda a, b: jnp.where(wanted, a, b), new, old)
