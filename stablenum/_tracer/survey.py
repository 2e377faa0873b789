"""The first pass: which site, iteration and element each bad output comes from.

A site's time is its number plus a clock that loops advance. A run cannot know beforehand which fault
will reach an output, so its `Query` puts one time in focus, and the same executable runs again.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stablenum._finite import widen
from stablenum._jaxpr.evaluate import bind
from stablenum._jaxpr.nodes import Body, Node
from stablenum._jaxpr.phases import Phases
from stablenum._jaxpr.primitives import LOGIC
from stablenum._mesh import largest, manual_axes, spread_like, vary
from stablenum._tracer import flow, keys, repair
from stablenum._tracer.keys import COMPUTED, FAULT, FOCUS, HARD, NONE, Key, Ranking
from stablenum._tracer.walk import Options, Shadowed, Site, Walker, holds_floats, indices, loop_depth, site_of

_FLAGS = {"written": NONE, "argument": FAULT, "closure": FAULT}
_KEEPS_PREDICATE = ("broadcast_in_dim", "reshape", "squeeze")


class Query(NamedTuple):
    """What one run looks for.

    Attributes:
      focus: the time of the site whose elements are numbered.
      pace: 1, or 0 to stop the clock, so that a time is a site's number and covers all its iterations.
      blame: FAULT, or NONE to pardon the infinities in focus, so that what makes NaN of them is blamed.
        With NAN too, the focus outranks every other fault.
    """

    focus: Any = np.int32(-1)
    pace: Any = np.int32(1)
    blame: Any = FAULT
    ranking: Ranking = Ranking()


class Sighting(NamedTuple):
    """What reached one checked array. Each field is a maximum, so sightings merge by taking it again."""

    key: Any
    later: Any  # Encodes the earliest fault after the focus.
    element: Any  # Encodes the first element of the focus.
    hard: Any


class Log(NamedTuple):
    """What a run writes down. Its size does not depend on arrays or on trip counts."""

    clock: Any
    site: Any  # The number of the site in focus, or -1.
    iteration: Any
    blurred: Any  # The last site that passed the focus on by the default rule, or -1.
    marks: Any  # A row of `Sighting` for each mark, then one for the checks that may have raised.
    dropped: Any  # Encodes the earliest fault after the focus in any array that loses elements.


class Survey(Walker):
    """Follows keys from the sites to the outputs.

    Args:
      marks: for each mark that is checked, whether it may be infinite.
      census: whether to look for faults that reach no output too.
      clean: whether the arguments are known to be finite.
    """

    state: Log

    def __init__(
        self,
        body: Body,
        phases: Phases,
        options: Options,
        tapes: Any,
        query: Query,
        marks: Mapping[str, bool],
        census: bool,
        clean: bool = False,
    ) -> None:
        rows = jnp.zeros((len(marks) + 1, len(Sighting._fields)), jnp.uint32)
        log = Log(
            jnp.int32(0), jnp.int32(-1), indices([], loop_depth(body)), jnp.int32(-1), rows, jnp.uint32(0)
        )
        super().__init__(body, phases, options, tapes, log)
        self.query, self.census, self.clean = query, census, clean
        self.marks: dict[str | None, bool] = {**marks, None: False}  # type: ignore[dict-item]
        self.sites: list[Site] = []
        self._settled = 0
        self._unread: set[Any] = set()
        self._clock_runs = False  # Until a loop starts, times are constants, which compile to less.
        self._focus = keys.encode(query.focus)

    def _keys(
        self, site: Site | None, out: Any, key: Key | None, copies: Any, curable: Any = False
    ) -> Key | None:
        """Passes `key` on to `out`, and blames `site` for the bad elements that it does not explain."""
        if site is None:
            return None if key is None else self._coarsen(out, _pass_on(out, key, self.query.ranking, copies))
        time = np.int32(len(self.sites))
        self.sites.append(site)
        own = keys.encode(jnp.minimum(self.state.clock + time, keys.LAST) if self._clock_runs else time)
        flags = int(_FLAGS.get(site.kind, FAULT | COMPUTED))
        always, where = (copies, None) if isinstance(copies, bool) else (False, copies)
        curable = None if curable is False else curable
        return self._coarsen(
            out, _claim(out, key, own, self._focus, self.query, curable, where, flags, always)
        )

    def _coarsen(self, value: Any, key: Key) -> Key:
        if not self.options.coarse:
            return key
        return jnp.where(jnp.isfinite(widen(value)), NONE, jnp.max(key, initial=NONE))

    def source(self, site: Site, value: Any) -> Key | None:
        if self.clean and site.kind == "argument" and site.aval.size:
            self.sites.append(site)  # Sites keep their numbers either way.
            return None
        return self._keys(site, value, None, copies=True) if site.aval.size else None

    def compute(self, node: Node, op: flow.Operation, boxes: list[Shadowed]) -> list[Key | None]:
        name = node.name
        if not any(map(holds_floats, op.outs)):
            return [_predicate_key(node, boxes, out) for out in op.outs]
        if flow.keeps_keys(op.eqn):
            return [op.keys[0]]
        if flow.harmless_literal(op.eqn) and not any(op.constants):  # A third of an optimizer's operations.
            key = next((key for key in op.keys if key is not None), None)
            return [None if key is None else _computed(key)]
        inherited, exact = flow.inherited(op._replace(ranking=self.query.ranking), self.options.coarse)
        if name == "select_n" and boxes[0].key is not None:
            # `where(isnan(x), nan, y)` passes on the fault of `x`. Only a healthy test makes a new one.
            tested = jnp.where(boxes[0].key >= FAULT, boxes[0].key | COMPUTED, NONE)
            inherited = [
                spread_like(tested, op.outs[0]) if key is None else jnp.where(key == 0, tested, key)
                for key in inherited
            ]
        copies = name in flow.COPIES or not exact or flow.only_writes(op)
        results = []
        if self.options.fuses and name in ("mul", "square", "integer_pow") and op.outs[0].dtype.itemsize >= 4:
            op = op._replace(outs=self._twin(op))
        for slot, (out, key) in enumerate(zip(op.outs, inherited, strict=True)):
            factors = [op.values[i] for i in op.tangents if i == 0 or name != "div"]
            if factors and key is not None and name in ("mul", "div", "stablenum_scale"):
                key = _soften(key, factors, self.query.ranking)
            site = site_of(node, op, slot)
            if site and not exact and not self.options.coarse and key is not None:
                through = jnp.where(jnp.any(key & FOCUS != 0), len(self.sites), -1)
                self.state = self.state._replace(blurred=jnp.maximum(self.state.blurred, through))
            curable = bool(site and self.phases.is_backward(node)) and repair.curable(
                node, self.phases, op.values, out
            )
            results.append(self._keys(site, out, key, copies, curable) if holds_floats(out) else None)
        return results

    def _twin(self, op: flow.Operation) -> list[Any]:
        """Computes a product again, in a form that the compiler cannot tell is the same.

        A product with a second reader is not fused into a multiply-add, and so rounds differently.
        """
        first, *rest = op.values
        one = (self.query.focus >= -1).astype(jax.typeof(first).dtype)
        return bind(op.eqn, vary([first * one, *rest]))

    def sight(self, box: Any, allow_inf: bool) -> jax.Array:
        return _sight(self.seal(box).key, self._focus, allow_inf)

    def check(self, name: str | None, boxes: Sequence[Any], when: Any = True) -> None:
        if name in self.marks and (
            rows := [self.sight(box, self.marks[name]) for box in boxes if holds_floats(box.value)]
        ):
            seen = jnp.where(jnp.any(when), keys.merge(rows), NONE)
            self.state = self.state._replace(
                marks=self.state.marks.at[list(self.marks).index(name)].max(seen)
            )

    def drop(self, boxes: Sequence[Any]) -> None:
        if self.census:
            found = [
                _later(box.key, self._focus)
                for box in boxes
                if box.key is not None and holds_floats(box.value)
            ]
            self.state = self.state._replace(dropped=keys.merge([self.state.dropped, *found]))

    def settle(self) -> None:
        first, self._settled, log = self._settled, len(self.sites), self.state
        if first < self._settled:
            number = self.query.focus - log.clock
            hit = (first <= number) & (number < self._settled)
            iteration = jnp.where(hit, indices(self.iteration, log.iteration.size), log.iteration)
            self.state = log._replace(site=jnp.where(hit, number, log.site), iteration=iteration)

    def repeat(self, body: Body, boxes: list[Any]) -> list[Any]:
        first, self._clock_runs = len(self.sites), True
        outs = [self.seal(box) for box in self.run(body, boxes)]
        self.settle()
        clock = self.state.clock + (len(self.sites) - first) * self.query.pace
        self.state = self.state._replace(clock=jnp.minimum(clock, keys.LAST))
        return outs

    def run(self, body: Body, boxes: Sequence[Any]) -> list[Any]:
        if self.census:
            eqns = body.jaxpr.eqns
            read = {
                id(atom) for atom in (*body.jaxpr.outvars, *(atom for eqn in eqns for atom in eqn.invars))
            }
            self._unread.update(var for eqn in eqns for var in eqn.outvars if id(var) not in read)
        return super().run(body, boxes)

    def equation(self, node: Node, boxes: list[Any]) -> list[Any]:
        outs = super().equation(node, boxes)
        self.drop([out for out, var in zip(outs, node.eqn.outvars, strict=True) if var in self._unread])
        uneven = ("while", "cond")
        if (
            node.name in uneven
            and manual_axes()
            and not any(n.name in uneven for n in list(node.lineage())[1:])
        ):
            # Shards may have looped for different lengths, and a time must mean one site on all of them.
            self.state = self.state._replace(clock=vary(largest(self.state.clock, manual_axes())))
        return outs

    def merge(self, axes: tuple[Any, ...]) -> None:
        self.state = largest(self.state, axes)


def _predicate_key(node: Node, boxes: list[Shadowed], out: Any) -> Key | None:
    """A boolean has the keys of what it compared."""
    known = [box.key for box in boxes if box.key is not None]
    if not known or jax.typeof(out).dtype != bool:
        return None
    if node.name in LOGIC:
        return keys.merge([spread_like(key, out) for key in known])
    if node.name in ("reduce_or", "reduce_and"):
        return jnp.max(known[0], node.eqn.params["axes"], initial=NONE)
    return bind(node.eqn, known)[0] if node.name in _KEEPS_PREDICATE else None


# These are jitted so that JAX traces and lowers each once per shape, not once per equation.


@functools.partial(jax.jit, static_argnums=3)
def _pass_on(out: Any, key: Key, ranking: Ranking, copies: bool) -> Key:
    return keys.pass_on(out, key, NONE, copies, ranking)


@functools.partial(jax.jit, static_argnums=(7, 8))
def _claim(
    out: Any,
    key: Key | None,
    time: Any,
    focus: Any,
    query: Query,
    curable: Any,
    copies: Any,
    flags: int,
    always: bool,
) -> Key:
    stamp = query.blame & np.uint32(flags | keys.NAN) | np.uint32(flags & COMPUTED | FOCUS | HARD)
    own = jnp.where(time == focus, keys.encode(keys.elements(out)) | stamp, time | np.uint32(flags | HARD))
    own = own if curable is None else keys.soften(own, curable, query.ranking)
    return keys.pass_on(out, key, own, always if copies is None else copies, query.ranking)


@jax.jit
def _computed(key: Key) -> Key:
    return jnp.where(key == 0, key, key | COMPUTED)


@jax.jit
def _soften(key: Key, factors: list[Any], ranking: Ranking) -> Key:
    return keys.soften(key, repair.any_zero(factors), ranking)


def _after_focus(key: Key, focus: Any, alarm: Any) -> Key:
    number = key & (keys.NUMBER | FOCUS)
    return jnp.where(alarm & (number < focus), number, NONE)


@jax.jit
def _later(key: Key, focus: Any) -> jax.Array:
    return jnp.max(_after_focus(key, focus, key >= (FAULT | COMPUTED)), initial=NONE)


@functools.partial(jax.jit, static_argnums=2)
def _sight(key: Key, focus: Any, allow_inf: bool) -> jax.Array:
    alarm = key & (keys.NAN if allow_inf else COMPUTED) != 0
    alarming = jnp.where(alarm, key, NONE)
    lanes = Sighting(key, _after_focus(key, focus, alarm), alarming & (keys.NUMBER | FOCUS), alarming & HARD)
    top, later, element, hard = keys.reduce_together(lanes, [NONE] * 4, lambda a, b: list(map(lax.max, a, b)))
    return jnp.stack([top, later, jnp.where(element >= FOCUS, element, NONE), hard])
