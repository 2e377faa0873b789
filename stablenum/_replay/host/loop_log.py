"""What a replay learns about an outermost loop while it skips: its history, and where it first goes bad."""

from __future__ import annotations

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np

from stablenum import _finite
from stablenum._finite import widen
from stablenum._jaxpr import dataflow, source
from stablenum._jaxpr.dataflow import Place
from stablenum._jaxpr.nodes import Node
from stablenum._jaxpr.phases import is_differentiated
from stablenum._jaxpr.sites import holds_floats
from stablenum._primitives import Kind
from stablenum._replay.host.skipping import Loop, Progress
from stablenum._replay.replay import Replay
from stablenum._report.history import History, Outputs, history_of
from stablenum._step.roles import is_key

_root_mean_squares = jax.jit(_finite.root_mean_squares)


@dataclasses.dataclass
class LoopLog:
    """The log of one loop.

    Attributes:
      done: how many iterations are known to be healthy.
      is_stopped: whether something went bad in the iteration after those.
      lanes: under `vmap`, the lanes in which it did.
      carry: by the number of iterations done, the root mean square of each float in the carry.
      starts_at_zero: for each float in the carry, whether it was all zeros before the first iteration.
      stacked: for each float that a `scan` stacks, that of each row.
    """

    loop: Loop
    done: int = 0
    is_stopped: bool = False
    lanes: list[tuple[int, ...]] = dataclasses.field(default_factory=list)
    carry: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)
    starts_at_zero: list[bool] = dataclasses.field(default_factory=list)
    stacked: list[np.ndarray] = dataclasses.field(default_factory=list)

    @property
    def trains_on_the_same_data(self) -> bool:
        """Whether each iteration takes a gradient and no batch, so that no row explains a late fault."""
        node = self.loop.node
        xs = (atom.aval for atom in node.eqn.invars[node.carry.stop :])
        trains = any("transpose" in source.transformations(inner) for inner in node.bodies[-1].walk())
        return trains and not is_differentiated(node) and all(x.ndim < 2 or is_key(x) for x in xs)

    def note_healthy(self, done: int, now: Progress) -> None:
        sizes = np.asarray(_root_mean_squares(_floats(now.carry)), np.float64)
        if done:
            self.carry[done] = sizes
        else:
            self.starts_at_zero = (sizes == 0).tolist()
        self.done = done

    def note_new_fault(self, healthy: Progress, bad: Progress) -> None:
        """`bad` is one iteration further than `healthy`."""
        self.is_stopped = True
        self.stacked = [np.asarray(sizes, np.float64) for sizes in _sizes_of_rows(_floats(healthy.ys))]
        depth = sum(source.transformations(level).count("vmap") for level in self.loop.node.lineage())
        shapes = {atom.aval.shape[:depth] for atom in self.loop.replay.body.outvars}
        # Then the whole step is mapped, and a mapped carry leads with its lanes.
        if depth and len(shapes) == 1:
            index = np.int32(self.loop.position(self.done))
            lanes = np.asarray(
                _bad_lanes(shapes.pop(), _floats(healthy.carry), _floats(bad.carry), _floats(bad.ys), index)
            )
            self.lanes = [] if lanes.all() else list(map(tuple, np.argwhere(lanes).tolist()))

    def history(self, outputs: Outputs, counts_drift: bool) -> History:
        """The carry is sampled at the end of each chunk of iterations. Stacked results keep their peaks."""
        node, ends = self.loop.node, np.array(sorted(self.carry), np.int64)
        slots = [slot for slot, var in enumerate(node.eqn.outvars) if holds_floats(var.aval)]
        columns: list[np.ndarray] = list(np.stack([self.carry[end] for end in ends.tolist()], 1))
        for sizes in self.stacked:
            in_order = sizes[self.loop.position(np.arange(self.done))]
            columns.append(np.maximum.reduceat(in_order, [0, *ends[:-1]]))
        names = _names(self.loop.replay, node)
        pairs = zip(slots, columns, strict=False)
        magnitudes = {names[slot]: column for slot, column in pairs if self.loop.needed[slot]}
        from_zero = outputs.from_zero | {
            names[slot] for slot in itertools.compress(slots, self.starts_at_zero)
        }
        return history_of(
            ends - 1, magnitudes, outputs._replace(from_zero=from_zero), counts_drift, "iteration"
        )


def _floats(values: list[jax.Array]) -> list[jax.Array]:
    return [x for x in values if holds_floats(jax.typeof(x))]


@jax.jit
def _sizes_of_rows(stacks: list[jax.Array]) -> list[jax.Array]:
    return [_finite.of_each_row(widen(stack)) for stack in stacks]


def _bad_lanes_of(
    shape: tuple[int, ...],
    before: list[jax.Array],
    carry: list[jax.Array],
    ys: list[jax.Array],
    index: jax.Array,
) -> jax.Array:
    bad = [
        jnp.isfinite(widen(old)) & ~jnp.isfinite(widen(new)) for old, new in zip(before, carry, strict=True)
    ]
    bad += [~jnp.isfinite(widen(stack[index])) for stack in ys]
    lanes = [x.any(tuple(range(len(shape), x.ndim))) for x in bad if x.shape[: len(shape)] == shape]
    return jnp.stack([jnp.zeros(shape, bool), *lanes]).any(0)


_bad_lanes = jax.jit(_bad_lanes_of, static_argnums=0)


def _names(replay: Replay, node: Node) -> list[str]:
    """Names each result of a loop after the output that it becomes, or else the argument that it was."""

    def copied_from(place: Place) -> list[Place]:
        maker = place.producer
        if maker is node:
            return []
        is_copy = maker and (
            maker.op.kind is Kind.IDENTITY or maker.name in ("transpose", "convert_element_type")
        )
        return dataflow.operands(maker)[:1] if maker and is_copy else dataflow.passed_from(place)

    count, step = node.carried, replay.step
    names = [f"carry/{i}" if i < count else f"ys/{i - count}" for i in range(len(node.eqn.outvars))]
    for slot, start in enumerate(dataflow.operands(node)[node.carry]):
        for place in dataflow.backward([start], copied_from):
            names[slot] = names[slot] if place.argument is None else step.input_paths[place.argument]
    for atom, path in zip(replay.body.outvars, step.results.paths, strict=True):
        for place in dataflow.backward([Place(replay.body, atom)], copied_from):
            if place.producer is node:
                names[node.eqn.outvars.index(place.atom)] = path
    return names
