"""Keeps a nearby run on the branches that the function takes at the point.

A step that switched a ReLU would give the derivative of another piece of the function. At a tie the nearby
run decides for itself, so that `where(angle > 0, angle, 1)` lets the limit through.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from stablenum._finite import widen
from stablenum._jaxpr.nodes import Node
from stablenum._primitives import COMPARISONS, ROUNDINGS
from stablenum._stabilize.analysis import GUARD, Fact, May
from stablenum._stabilize.pairs import Box, Paired, RunSettings, here, near
from stablenum._stabilize.rounding import is_within_rounding
from stablenum._stabilize.rules import floats
from stablenum._tree import is_inexact


def without_guard(
    node: Node, facts: list[Fact], operands: list[Box], settings: RunSettings
) -> tuple[list[Box], jax.Array | None]:
    """Returns the operands with a guard's epsilon 0 nearby, and where the node is a guard, if it may be."""
    pairs = zip(operands, facts, strict=True)
    constants = floats(x for x, fact in pairs if May.BE_GUARD in fact and not isinstance(x, Paired))
    if node.name not in ("add", "max", "min", *COMPARISONS) or len(constants) != 1:
        return operands, None
    (x,), (constant,) = [x for x in operands if isinstance(x, Paired)], constants
    guards = (x.here == 0) & (x.near != 0) & (constant != 0) & (abs(constant) <= GUARD)
    epsilon = Paired(constant, jnp.where(guards & jnp.logical_not(settings.mode.keeps_guards), 0, constant))
    return [x if box is x else epsilon for box in operands], guards


def decide(
    node: Node,
    facts: list[Fact],
    operands: list[Box],
    result: Paired,
    settings: RunSettings,
    is_formula: bool,
) -> Paired:
    """Returns the result of a node of which `is_decision` holds, with the choice made as at the point."""
    if not _is_real(operands[0]):
        return result
    # After a jump, such as that of `sin(r) / where(r > 0, r, 1)`, the choice at the point says nothing.
    pairs = [x for x in operands if isinstance(x, Paired)]
    small = [abs(x.near - x.here) < settings.reach * (1 + abs(x.here)) for x in pairs]
    is_kept = small[0] & small[-1]
    if node.name in (*ROUNDINGS, "convert_element_type"):
        # The rest of the function may make up for the jump, as in `gamma`.
        is_tie = _may_jump(pairs[0]) & jnp.logical_not(settings.mode.flattens | settings.mode.keeps_guards)
        return Paired(result.here, jnp.where(is_kept & ~is_tie, result.here, result.near))
    gap = _gap(operands, here)
    is_tie = abs(gap) <= GUARD
    if is_formula:  # Rounding takes a cosine just past 1, and a clamp takes it back.
        is_tie |= is_within_rounding(abs(gap), 1.0)
    if node.name in ("max", "min"):
        kept = jnp.where((gap > 0) == (node.name == "max"), near(operands[0]), near(operands[1]))
        return Paired(result.here, jnp.where(is_kept & ~is_tie, kept, result.near))
    # A test for equality, or of a norm, switches in every direction, as a guard does. A ReLU's does not.
    is_signed = any(May.BE_NEGATIVE in fact and May.MOVE in fact for fact in facts)
    if is_signed and (node.name not in ("eq", "ne") or any(May.BE_EXTREMUM in fact for fact in facts)):
        is_tie &= jnp.logical_not(settings.mode.flattens)
    return Paired(
        result.here, jnp.where(is_kept & ~is_tie, result.here, _compared(node, operands, gap, result.near))
    )


def _compared(node: Node, operands: list[Box], gap: jax.Array, rounded: jax.Array) -> jax.Array:
    """Breaks a tie by the exact changes, since `x == 1e6` would hold at every small step."""
    changes: list[Any] = [x.change if isinstance(x, Paired) else 0 for x in operands]
    if node.name == "sign" or any(change is None for change in changes):
        return rounded
    return jnp.where(gap == 0, getattr(lax, node.name)(gap + (changes[0] - changes[1]), 0 * gap), rounded)


def at_kink(node: Node, facts: list[Fact], operands: list[Box]) -> jax.Array:
    """Tells where the node may do one thing on one side of the point, and another on the other.

    That can cancel the corner of a norm: `where(x >= 3, 1, -1) * norm(x - 3)` is `x - 3`.
    """
    if not _is_real(operands[0]) or any(May.BE_EXTREMUM in fact for fact in facts):
        return jnp.array(False)
    if node.name in (*COMPARISONS, "max", "min", "abs"):
        return (_gap(operands, here) == 0) & (_gap(operands, near) != 0)
    if is_decision(node):
        return _may_jump(operands[0])
    return jnp.array(bool(node.op.orders or node.op.extremum) or node.name in ("clamp", "rem"))


def is_decision(node: Node) -> bool:
    to_integer = node.name == "convert_element_type" and not is_inexact(node.eqn.outvars[0].aval)
    return to_integer or node.name in ("max", "min", *COMPARISONS, *ROUNDINGS)


def _gap(operands: list[Box], run: Callable[[Box], jax.Array]) -> jax.Array:
    """Returns what a decision compares with 0: the difference of two operands, or the only one."""
    first, *other = (widen(run(x)) for x in operands)
    return first - other[0] if other else first


def _may_jump(x: Box) -> jax.Array:
    """Each way to round jumps at the whole numbers, or halfway between them."""
    return 2 * here(x) % 1 == 0


def _is_real(box: Box) -> bool:
    return jnp.issubdtype(jax.typeof(here(box)).dtype, jnp.floating)
