"""What one run of the tracer writes down. Its size does not depend on arrays or on trip counts.

A site is a place where a fault can be born, and its time is its number plus a clock that loops
advance. A run cannot know beforehand which fault will reach an output, so it examines the one site
that its `Query` puts in focus, and the same executable runs again for the next.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stablenum._finite import INFINITE, NAN, widen
from stablenum._jaxpr.nodes import Node
from stablenum._mesh import largest, manual_axes, spread_like, vary, varying_axes
from stablenum._tracer import keys
from stablenum._tracer.keys import LAST, NONE, Key

NEVER = np.int32(np.iinfo(np.int32).max)
MOST_OPERANDS = 3


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """The static facts about a site.

    Attributes:
      kind: "constant" is a NaN literal or a library's infinity, and "written" is the user's infinity.
      operands: the abstract values of the operands that the record holds.
      summarised: whether those are the operands' largest magnitudes, as no single element is to blame.
      measured: whether the record holds a peak.
      shards: the name and size of each mapped mesh axis.
    """

    kind: Literal["operation", "argument", "closure", "constant", "written"]
    node: Node | None
    aval: Any
    name: str = ""
    operands: tuple[Any, ...] = ()
    summarised: bool = False
    measured: bool = False
    shards: tuple[tuple[Any, int], ...] = ()


class Query(NamedTuple):
    focus: Any = np.int32(-1)  # The time of the site to examine.
    element: Any = np.int32(0)  # Examine its first fault at or after this position.
    after: Any = np.int32(-1)  # Also find the first site past this one that made any fault.


class Record(NamedTuple):
    """What the site in focus did."""

    site: Any
    count: Any
    element: Any
    zero: Any  # The key of an operand that had underflowed.
    iteration: Any
    values: Any  # Rows for the result and the operands; columns for the real and imaginary parts.
    peak: Any  # log2 of the largest result, computed without overflow.


class Sighting(NamedTuple):
    """What reached one checked array. Each field is a maximum, so sightings merge by taking it again."""

    grade: Any  # By value alone.
    key: Any
    later: Any  # Encodes the earliest fault after the focus.
    element: Any  # Encodes the first element of the focus.
    hard: Any


class Ledger(NamedTuple):
    clock: Any
    latest: Any  # The time of the latest fault.
    following: Any  # The site that `Query.after` asks for, and the time of its first fault.
    turned: Any  # The time and site at which the infinity in focus first became NaN.
    blurred: Any  # The last site that passed the focus on by the default rule.
    record: Record
    marks: Any  # A row of `Sighting` for each mark.


def new_ledger(depth: int, marks: int) -> Ledger:
    none, real = jnp.int32(-1), jax.dtypes.canonicalize_dtype(np.float64)
    values = jnp.zeros((1 + MOST_OPERANDS, 2), real)
    record = Record(none, jnp.int32(0), NEVER, NONE, jnp.zeros(depth, jnp.int32), values, jnp.float32(0))
    never = jnp.full(2, NEVER)
    sightings = jnp.zeros((marks, len(Sighting._fields)), jnp.uint32)
    return jax.tree.map(jnp.asarray, Ledger(jnp.int32(0), none, never, never, none, record, sightings))


def _reduce(lanes: Sequence[Any], start: Sequence[Any], combine: Any) -> list[jax.Array]:
    """Reduces several arrays in one kernel, which matters more to compile time than anything else."""
    if not lanes[0].ndim:
        return list(lanes)
    return lax.reduce(vary(list(lanes)), vary(list(start)), combine, tuple(range(lanes[0].ndim)))


@functools.partial(jax.jit, static_argnames="allow_inf")
def sight(value: Any, key: Key, focus: Any, allow_inf: bool) -> jax.Array:
    value = widen(value)
    alarm = key >= keys.floor(keys.NAN if allow_inf else keys.USED)
    in_focus, number = key & keys.FOCUS != 0, key & (keys.FOCUS - 1) | keys.HARD
    lanes = Sighting(
        grade=jnp.where(jnp.isnan(value), NAN, jnp.where(jnp.isinf(value), INFINITE, 0)).astype(jnp.uint32),
        key=key,
        later=jnp.where(alarm & ~in_focus & (keys.decode(key) > focus), number, NONE),
        element=jnp.where(alarm & in_focus, number, NONE),
        hard=jnp.where(alarm, key & keys.HARD, NONE),
    )
    return jnp.stack(_reduce(lanes, [NONE] * len(lanes), lambda a, b: list(map(lax.max, a, b))))


def _elements(out: Any) -> jax.Array:
    """Numbers the elements of `out`, shard after shard."""
    position, size = keys.positions(out), max(1, min(math.prod(jnp.shape(out)), LAST))
    if axes := manual_axes():
        position += jnp.minimum(lax.axis_index(axes), LAST // size + 1) * size
    return jnp.minimum(position, LAST)


@jax.jit
def examine(
    out: Any, key: Key, born: Any, turned: Any, operands: list[Any], zero: Any, fresh: Key, now: Any, query: Query
) -> tuple[Key, jax.Array, jax.Array]:
    """Gives the elements `born` at a site their keys, and takes down the first that `query` asks for.

    Args:
      fresh: the kind and the repair bit of the new keys. A NaN's kind is always NAN.
      zero: the keys of the operands, or None if they cannot have underflowed.

    Returns:
      The keys; the count, whether the focus `turned` NaN, the element and `zero`; and the values.
    """
    out, element = widen(out), _elements(out)
    number = jnp.where(now == query.focus, keys.encode(element) | keys.FOCUS, keys.encode(now))
    fresh = jnp.where(jnp.isnan(out), fresh & keys.HARD | keys.floor(keys.NAN), fresh)
    key = jnp.where(born, fresh | number, key)

    real = jax.dtypes.canonicalize_dtype(np.float64)
    numbers = [out, *operands]
    parts = [part for x in numbers for part in ((x.real, x.imag) if jnp.iscomplexobj(x) else (x,))]
    taken = [spread_like(part.astype(real), out) for part in parts]
    if zero is not None:
        taken.append(spread_like(zero.astype(jnp.int32), out))
    first = jnp.where(born & (element >= query.element), element, NEVER)
    lanes = [born.astype(jnp.int32), spread_like(turned, out).astype(jnp.int32), first, *taken]

    def combine(a: list[Any], b: list[Any]) -> list[Any]:
        earlier = lax.le(a[2], b[2])
        return [lax.add(a[0], b[0]), lax.max(a[1], b[1]), *map(functools.partial(lax.select, earlier), a[2:], b[2:])]

    start = [NEVER if lane is first else np.zeros((), lane.dtype) for lane in lanes]
    count, any_turned, first, *found = _reduce(lanes, start, combine)
    zero = found.pop() if zero is not None else jnp.int32(0)
    nothing = jnp.zeros((), real)
    values = [part for x in numbers for part in (found.pop(0), found.pop(0) if jnp.iscomplexobj(x) else nothing)]
    values += [nothing] * (2 * (1 + MOST_OPERANDS) - len(values))
    return key, jnp.stack([count, any_turned, first, zero]), jnp.stack(values)


class Entry(NamedTuple):
    """One execution of a site, waiting to be posted."""

    site: int
    listed: bool  # Whether `Query.after` may find it.
    integers: jax.Array
    values: jax.Array
    peak: Any


def post(ledger: Ledger, entries: list[Entry], query: Query, iteration: list[jax.Array]) -> Ledger:
    """Adds entries that were all made at the ledger's current clock."""
    sites = np.array([entry.site for entry in entries], np.int32)
    listed = np.array([entry.listed for entry in entries])
    counts, turns, elements, zeros = jnp.stack([entry.integers for entry in entries]).T
    times = ledger.clock + sites

    def earliest(best: jax.Array, first: Any, second: Any, among: jax.Array) -> jax.Array:
        at = jnp.argmax(among)
        found = jnp.stack([jnp.asarray(first)[at], jnp.asarray(second)[at]])
        return jnp.where(among[at] & (found[0] < best[0]), found, best)

    hit = times == query.focus
    at = jnp.argmax(hit)
    indices = [*iteration, *[jnp.int32(0)] * (ledger.record.iteration.size - len(iteration))]
    peaks = [jnp.where(hit[i], entry.peak, 0) for i, entry in enumerate(entries) if entry.peak is not None]
    record = Record(
        site=jnp.asarray(sites)[at],
        count=counts[at],
        element=elements[at],
        zero=zeros[at].astype(jnp.uint32),
        iteration=jnp.array(indices, jnp.int32),
        values=jnp.stack([entry.values for entry in entries])[at].reshape(-1, 2),
        peak=sum(peaks, jnp.float32(0)),
    )
    return ledger._replace(
        latest=jnp.maximum(ledger.latest, jnp.max(jnp.where(counts > 0, times, -1))),
        following=earliest(ledger.following, sites, times, (counts > 0) & listed & (sites > query.after)),
        turned=earliest(ledger.turned, times, sites, turns > 0),
        record=jax.tree.map(lambda new, old: jnp.where(hit[at], new, old), record, ledger.record),
    )


def merge(ledger: Ledger, axes: tuple[Any, ...]) -> Ledger:
    """Combines the ledgers of all shards along `axes`."""
    shard = lax.axis_index(axes)

    def of_best_shard(tree: Any, rank: jax.Array) -> Any:
        owner = lax.pmin(jnp.where(rank == lax.pmin(rank, axes), shard, NEVER), axes)
        return jax.tree.map(lambda x: lax.psum(jnp.where(shard == owner, x, jnp.zeros_like(x)), axes), tree)

    site, time = ledger.following
    first_site = lax.pmin(site, axes)
    return largest(ledger._replace(following=None, turned=None, record=None), axes)._replace(
        following=jnp.stack([first_site, lax.pmin(jnp.where(site == first_site, time, NEVER), axes)]),
        turned=of_best_shard(ledger.turned, ledger.turned[0]),
        record=of_best_shard(ledger.record, ledger.record.element),
    )


def shards_of(value: Any) -> tuple[tuple[Any, int], ...]:
    """Returns `Site.shards`, with None for the name of an axis along which `value` is replicated."""
    # Without `check_vma`, as in `pmap`, nothing is typed as varying and anything may vary.
    typed = varying_axes(vary(value))
    varying = varying_axes(value) if typed else manual_axes()
    return tuple((axis if axis in varying else None, lax.axis_size(axis)) for axis in manual_axes())
