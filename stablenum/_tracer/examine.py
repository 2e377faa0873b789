"""The second pass: the operands, the count and the true magnitude at one site.

Looking at a site costs far more to compile than following keys does, so this pass looks only at the
sites that it is given. Its keys follow something else: zeros that are underflows.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stablenum._finite import widen
from stablenum._jaxpr.evaluate import bind
from stablenum._jaxpr.nodes import Body, Node
from stablenum._jaxpr.phases import Phases
from stablenum._jaxpr.primitives import ELEMENTWISE
from stablenum._mesh import spread_like
from stablenum._tracer import flow, keys, repair
from stablenum._tracer.keys import NONE, Key
from stablenum._tracer.walk import (
    CONTROL_FLOW,
    Options,
    Shadowed,
    Site,
    Walker,
    holds_floats,
    indices,
    loop_depth,
    site_of,
)

NEVER = np.int32(np.iinfo(np.int32).max)
_MOST_OPERANDS = 3
_SUMS = ("dot_general", "conv_general_dilated", "reduce_sum", "cumsum", "reduce_window_sum")


class Target(NamedTuple):
    """The fault to examine.

    Attributes:
      site: the site's number in the survey.
      element: the first fault at or after this position is examined.
      anytime: whether to take the first iteration with a fault, instead of `iteration`.
    """

    site: Any
    element: Any
    iteration: Any
    anytime: Any


class Record(NamedTuple):
    element: Any  # NEVER if no fault was found.
    count: Any
    underflow: Any  # One more than the number of the operation that made a zero operand, or 0.
    iteration: Any
    values: Any  # Rows for the result and the operands; columns for the real and imaginary parts.
    peak: Any  # log2 of the largest result, computed without overflow.


class Reading(NamedTuple):
    """How to read the record of a site.

    Attributes:
      operands: the dtypes of the operands that it holds.
      summarised: whether those are largest magnitudes, as no single operand element is to blame.
      measured: whether it holds a peak.
    """

    operands: tuple[Any, ...]
    summarised: bool
    measured: bool


class _Finished(Exception):
    """Every site has been read, so the rest of the step need not be traced."""


class Examination(Walker):
    """Reads the operands at some of the sites.

    Args:
      numbers: the sites to look at, with their numbers in the survey.
      on_sharding: if given, called while compiling with a site and the sharding of its result.
    """

    state: Record

    def __init__(
        self,
        body: Body,
        phases: Phases,
        options: Options,
        tapes: Any,
        target: Target,
        numbers: Mapping[Site, int],
        on_sharding: Callable[[Site, Any], None] | None,
    ) -> None:
        values = jnp.zeros((1 + _MOST_OPERANDS, 2), _widest())
        record = Record(
            jnp.asarray(NEVER),
            jnp.int32(0),
            jnp.int32(0),
            indices([], loop_depth(body)),
            values,
            jnp.float32(0),
        )
        super().__init__(body, phases, options, tapes, record)
        self.target, self.numbers, self.on_sharding = target, numbers, on_sharding
        self.readings: dict[Site, Reading] = {}
        self.underflows: list[Node] = []
        self._follows_zeros = not options.coarse and any(
            site.node and site.node.name in repair.NEEDS_ZERO for site in numbers
        )

    def read_sites(self, arrays: Sequence[Any]) -> None:
        with contextlib.suppress(_Finished):
            self.start(arrays)

    def equation(self, node: Node, boxes: list[Any]) -> list[Any]:
        if len(self.readings) == len(self.numbers) and not any(
            n.name in CONTROL_FLOW for n in node.lineage()
        ):
            raise _Finished
        return super().equation(node, boxes)

    def source(self, site: Site, value: Any) -> None:
        if site in self.numbers:
            self._look(site, value, None, [], summarised=False)

    def compute(self, node: Node, op: flow.Operation, boxes: list[Shadowed]) -> list[Key | None]:
        for slot in range(len(op.outs)):
            if (site := site_of(node, op, slot)) and site in self.numbers:
                self._look_at_result(site, node, op, slot)
        out, known = op.outs[0] if op.outs else None, [key for key in op.keys if key is not None]
        if not (self._follows_zeros and node.name in flow.KEEPS_ZERO and holds_floats(out)):
            return [None] * len(op.outs)
        own = None
        if node.name in flow.CAN_UNDERFLOW and not flow.keeps_keys(op.eqn):
            self.underflows.append(node)
            own = keys.encode(np.int32(len(self.underflows) - 1))
        key = flow.inherited(op._replace(tangents=()))[0][0] if known else None
        return [None if key is None and own is None else _underflow(out, key, own, op.values if own else [])]

    def _look_at_result(self, site: Site, node: Node, op: flow.Operation, slot: int) -> None:
        out, name = op.outs[slot], node.name
        floats = [x for x in op.values if holds_floats(x)]
        by_value = [
            keys.by_value(x) if holds_floats(x) and kind != "constant" else None
            for x, kind in zip(op.values, op.constants, strict=True)
        ]
        key = flow.inherited(op._replace(keys=by_value, tangents=()), self.options.coarse)[0][slot]
        if site.kind == "constant":
            given = [x for x in self.call_operands if holds_floats(x) and jnp.shape(x) == out.shape]
            self._look(site, out, key, given, summarised=False)
        elif name in ELEMENTWISE:
            zeros = [key for key in op.keys if key is not None and name in repair.NEEDS_ZERO]
            self._look(site, out, key, op.values, summarised=False, zero=keys.merge(zeros) if zeros else None)
        elif name == "gather":
            self._look(
                site,
                out,
                key,
                [op.values[1].min(), op.values[1].max()] if op.values[1].size else [],
                summarised=True,
            )
        else:
            sizes = [_largest_finite(x) for x in floats[:_MOST_OPERANDS]]
            measures = name in _SUMS and len(floats) == len(op.values) and not self.options.coarse
            self._look(
                site, out, key, sizes, summarised=True, peak=_log2_peak(op, sizes) if measures else None
            )

    def _look(
        self,
        site: Site,
        out: Any,
        key: Key | None,
        operands: list[Any],
        summarised: bool,
        zero: Any = None,
        peak: Any = None,
    ) -> None:
        operands = [jnp.asarray(x) for x in operands[:_MOST_OPERANDS]]
        self.readings[site] = Reading(tuple(x.dtype for x in operands), summarised, peak is not None)
        if self.on_sharding and not site.shards and isinstance(out, jax.core.Tracer):
            jax.debug.inspect_array_sharding(out, callback=functools.partial(self.on_sharding, site))
        target, old = self.target, self.state
        element, count, underflow, values = _take(out, key, operands, zero, target.element)
        iteration = indices(self.iteration, old.iteration.size)
        new = Record(element, count, underflow, iteration, values, old.peak if peak is None else peak)
        self.state = _keep(new, old, target, np.int32(self.numbers[site]))

    def merge(self, axes: tuple[Any, ...]) -> None:
        shard, element = lax.axis_index(axes), self.state.element
        owner = lax.pmin(jnp.where(element == lax.pmin(element, axes), shard, NEVER), axes)
        self.state = jax.tree.map(
            lambda x: lax.psum(jnp.where(shard == owner, x, jnp.zeros_like(x)), axes), self.state
        )


def _widest() -> Any:
    return jax.dtypes.canonicalize_dtype(np.float64)


@jax.jit
def _keep(new: Record, old: Record, target: Target, number: Any) -> Record:
    wanted = (
        (target.site == number)
        & (old.element == NEVER)
        & (target.anytime | (new.iteration == target.iteration).all())
    )
    return jax.tree.map(lambda a, b: jnp.where(wanted, a, b), new, old)


@jax.jit
def _take(out: Any, key: Key | None, operands: list[Any], zero: Key | None, floor: Any) -> tuple[Any, ...]:
    """Counts the faults born in `out`, and reads the first from `floor` on. A reduction shards well."""
    born = ~jnp.isfinite(widen(out))
    born = born if key is None else born & ~keys.inherits(out, key)
    element, numbers = keys.elements(out), [widen(out), *operands]
    parts = [part for x in numbers for part in ((x.real, x.imag) if jnp.iscomplexobj(x) else (x,))]
    taken = [
        spread_like(x, out)
        for x in (*(part.astype(_widest()) for part in parts), NONE if zero is None else zero)
    ]
    lanes = [born.astype(jnp.int32), jnp.where(born & (element >= floor), element, NEVER), *taken]

    def combine(a: list[Any], b: list[Any]) -> list[Any]:
        return [lax.add(a[0], b[0]), *map(functools.partial(lax.select, lax.le(a[1], b[1])), a[1:], b[1:])]

    start = [NEVER if i == 1 else np.zeros((), lane.dtype) for i, lane in enumerate(lanes)]
    count, first, *found, zero = keys.reduce_together(lanes, start, combine)
    nothing = jnp.zeros((), _widest())
    values = [
        part for x in numbers for part in (found.pop(0), found.pop(0) if jnp.iscomplexobj(x) else nothing)
    ]
    values += [nothing] * (2 * (1 + _MOST_OPERANDS) - len(values))
    return first, count, jnp.where(zero == 0, 0, keys.decode(zero) + 1), jnp.stack(values).reshape(-1, 2)


@jax.jit
def _underflow(out: Any, key: Key | None, own: Any, operands: list[Any]) -> Key:
    result = keys.blank(out) if key is None else key
    if own is not None:
        healthy = [jnp.isfinite(x) & (x != 0) for x in map(widen, operands)]
        result = jnp.where(functools.reduce(jnp.logical_and, healthy), own, result)
    return jnp.where(widen(out) == 0, result, NONE)


@jax.jit
def _largest_finite(x: Any) -> jax.Array:
    size = abs(widen(x))
    return jnp.max(jnp.where(jnp.isfinite(size), size, 0), initial=0)


def _log2_peak(op: flow.Operation, sizes: list[jax.Array]) -> jax.Array:
    """Repeats a sum or a product on operands scaled to order one, where it cannot overflow."""
    sizes = [jnp.clip(size, 1, jnp.finfo(size.dtype).max / 256) for size in sizes]
    pairs = zip(map(widen, op.values), sizes, strict=True)
    scaled = [jnp.where(jnp.isfinite(x), x, 0) / size.astype(x.dtype) for x, size in pairs]
    (out,) = bind(
        op.eqn, scaled, **({"preferred_element_type": None, "precision": None} if len(scaled) == 2 else {})
    )
    return sum(
        (jnp.log2(x).astype(jnp.float32) for x in sizes),
        jnp.log2(jnp.max(abs(out), initial=0)).astype(jnp.float32),
    )
