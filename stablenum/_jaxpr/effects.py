"""Keeps a step's side effects from happening again in the replay."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from stablenum import _compat
from stablenum._jaxpr import source
from stablenum._jaxpr.nodes import Body, Equation, Node
from stablenum._mesh import spread_like, vary

Tapes = list[list[jax.Array]]  # For each recordable callback, each of its results by iteration.
_MOST_RECORDED_BYTES = 1 << 28  # A data loader in a long scan would otherwise fill the device.


def recordable(body: Body) -> list[Node]:
    """Returns the `io_callback`s whose results the real run keeps on a tape for the replay."""

    def fits(node: Node) -> bool:
        if any(level.name in ("while", "shard_map") for level in node.lineage()):
            return False
        size = sum(var.aval.size * var.aval.dtype.itemsize for var in node.eqn.outvars)
        return 0 < size * math.prod(_trips(node)) <= _MOST_RECORDED_BYTES

    return [node for node in body.walk() if node.name == "io_callback" and fits(node)]


def _trips(node: Node) -> tuple[int, ...]:
    return tuple(loop.eqn.params["length"] for loop in node.loops())


def blank_tape(node: Node) -> list[jax.Array]:
    return [jnp.zeros((*_trips(node), *var.aval.shape), var.aval.dtype) for var in node.eqn.outvars]


def recorded(tapes: Tapes, number: int, iteration: list[ArrayLike], results: list[jax.Array]) -> Tapes:
    """Returns the tapes with one callback's results in this iteration."""
    tape = [track.at[tuple(iteration)].set(x) for track, x in zip(tapes[number], results, strict=True)]
    return [*tapes[:number], tape, *tapes[number + 1 :]]


def stand_in(node: Node, tape: list[jax.Array] | None, iteration: list[ArrayLike]) -> list[jax.Array]:
    """Returns results for a callback that is not called: those on its tape, or else zeros."""
    if tape is not None:
        return [track[tuple(iteration)] for track in tape]
    avals = [var.aval for var in node.eqn.outvars]
    return [vary(spread_like(lax.full((), 0, a.dtype), a), a.mat.varying) for a in avals]


def can_run_twice(eqn: Equation) -> bool:
    """The effects of a Pallas kernel are on its own buffers."""
    is_plain = all(isinstance(atom.aval, jax.core.ShapedArray) for atom in (*eqn.invars, *eqn.outvars))
    return is_plain and (not eqn.effects or eqn.primitive.name == "pallas_call")


def quiet_branch(node: Node) -> Body | None:
    """If `node` is Equinox's `error_if`, which Diffrax and Lineax use too, returns the branch that passes."""

    def raises(body: Body) -> bool:
        frames = (
            f for inner in body.nodes if inner.name == "pure_callback" for f in source.own_frames(inner)
        )
        return any(_compat.is_equinox_check(source.module_of(frame.file)) for frame in frames)

    if node.name != "cond":
        return None
    quiet = [body for body in node.bodies if not raises(body)]
    return quiet[0] if len(quiet) == 1 < len(node.bodies) else None
