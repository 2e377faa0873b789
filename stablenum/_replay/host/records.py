"""What a replay from the host keeps about values, operations and faults."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from stablenum._jaxpr.nodes import Node
from stablenum._jaxpr.sites import Site, holds_floats
from stablenum._primitives import Kind
from stablenum._replay import rules
from stablenum._replay.host.kernels import Filled, Region
from stablenum._replay.host.loop_log import LoopLog
from stablenum._replay.host.skipping import Progress
from stablenum._replay.tags import NONE
from stablenum._step.traced import Check

Maker = tuple[int, int]  # Which event of the run made a value, and which of its results that is.
Steps = tuple[rules.Signature, ...]


class Recipe(NamedTuple):
    """A cast, and the reshaping since. XLA turns a product with a cast of booleans into a select, which drops
    a NaN. On a GPU it also drops a narrowing cast that a widening one follows, and the overflow with it.
    """

    source: Any
    steps: Steps
    is_mask: bool


class Tagged(NamedTuple):
    """A value and its tags. None stands for all zeros.

    Attributes:
      largest: the largest tag, if that is known.
      recipe: how the value was made, if XLA may fuse those steps with the next and so change its result.
    """

    value: Any
    tag: Any = None
    maker: Maker | None = None
    largest: np.uint32 = ~NONE
    recipe: Recipe | None = None


def all_nan(aval: Any, tag: np.uint32, maker: Maker | None = None) -> Tagged:
    """Returns, in no memory, an array that is NaN throughout for one reason, as after a bad loss."""
    return Tagged(Filled(aval.dtype.type(np.nan), aval), Filled(tag, aval), maker, tag)


def spreads_nan(node: Node) -> bool:
    """Tells whether one operand that is NaN throughout makes every result so."""
    op, avals = node.op, [atom.aval for atom in (*node.eqn.invars, *node.eqn.outvars)]
    if not all(holds_floats(a) and a.size and np.isnan(_real_nan(a.dtype)) for a in avals):
        return False
    if op.kind in (Kind.MOVE, Kind.IDENTITY):
        return len(node.eqn.invars) == 1 and "axis_name" not in node.eqn.params
    # Of the whole powers, only the 0th drops it.
    keeps_nan = not op.drops_nan or bool(node.eqn.params.get("y"))
    return keeps_nan and op.flow in ("elementwise", "reduce", "cumulative", "dot")


@functools.cache
def _real_nan(dtype: np.dtype) -> np.float32:
    """The narrowest dtypes have no NaN, and a complex one has several."""
    return np.float32(dtype.type(np.nan) if jnp.issubdtype(dtype, jnp.floating) else 0)


class Event(NamedTuple):
    """An operation that has run, or an argument or a constant that has entered."""

    cause: Node | Site
    makers: tuple[Maker | None, ...] = ()


class Kept(NamedTuple):
    """The arrays of one event."""

    values: list[Any]
    outs: list[Any]
    call_operands: list[Any]
    region: Region | None


@dataclasses.dataclass(eq=False)
class Occurrence:
    """The faults that one site made in one iteration.

    Attributes:
      number: the first of their numbers.
      width: how many numbers they have: one for each element, or one in all.
      inexact: an operation that passed them on by the default rule, and why if it has a rule of its own.
    """

    site: Site
    maker: Maker
    iteration: tuple[int, ...]
    number: int
    width: int
    became_nan_at: Node | None = None
    inexact: tuple[Node, str] | None = None


@dataclasses.dataclass(frozen=True)
class RunOptions:
    """What one run is for.

    Attributes:
      finds_masked: whether it must see the faults that reach nothing, also in loops.
      numbered: the occurrences whose elements get a number each. None leaves that to their size.
      outranking: the sites whose faults are to outrank all others.
      failed: the checks that the real run failed. A long run ends at a fault that is certain to reach one.
      patterned: the outputs whose patterns it reads.
      keep: the events whose arrays are kept. With `stops`, the run ends after the last of them.
    """

    finds_masked: bool = False
    numbered: frozenset[Maker] | None = None
    outranking: frozenset[Site] = frozenset()
    failed: frozenset[Check] = frozenset()
    patterned: frozenset[Check] = frozenset()
    keep: frozenset[int] = frozenset()
    stops: bool = False


@dataclasses.dataclass
class Memory:
    """What the runs of one search share.

    Attributes:
      skips: where each skip through a long run ended, so that a later run need not make it again.
    """

    skips: dict[Hashable, Progress] = dataclasses.field(default_factory=dict)
    logs: dict[Node, LoopLog] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class FaultsAtCheck:
    """What reached one check.

    Attributes:
      faults: the earliest occurrences, each with the first of its elements that arrived.
      pattern: for an output, which of its elements are bad.
    """

    worst: int = 0
    faults: dict[Occurrence, int] = dataclasses.field(default_factory=dict)
    pattern: int | None = None
