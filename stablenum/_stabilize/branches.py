"""Keeps a nearby run on the branches that the function takes at the point.

A step that switched a ReLU would give the derivative of another piece of the function. At a tie the nearby run
decides for itself, so that `where(angle > 0, angle, 1)` lets the limit through.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import lax

from stablenum._finite import widen
from stablenum._jaxpr.nodes import Node
from stablenum._primitives import COMPARISONS, ROUNDINGS
from stablenum._stabilize.analysis import GUARD, Fact, May
from stablenum._stabilize.pairs import Box, Pair, RunSettings, here, near
from stablenum._stabilize.rules import floats
from stablenum._tree import is_inexact


def without_guard(
    node: Node, facts: list[Fact], operands: list[Box], settings: RunSettings
) -> tuple[list[Box], jax.Array] | None:
    """If the node may be a guard, returns its operands with the epsilon 0 nearby, and where it was one."""
    constants = [
        x for x, fact in zip(operands, facts, strict=True) if May.BE_GUARD in fact and not isinstance(x, Pair)
    ]
    if node.name not in ("add", "max", "min", *COMPARISONS) or len(floats(constants)) != 1:
        return None
    (x,), (constant,) = [x for x in operands if isinstance(x, Pair)], constants
    guards = (x.here == 0) & (x.near != 0) & (constant != 0) & (abs(constant) <= GUARD)
    epsilon = Pair(constant, jnp.where(guards & jnp.logical_not(settings.mode.keeps_guards), 0, constant))
    return [x if box is x else epsilon for box in operands], guards


def decide(node: Node, facts: list[Fact], operands: list[Box], result: Pair, settings: RunSettings) -> Pair:
    """Returns the result of a comparison, an extremum or a rounding, with the choice made as at the point."""
    if any(May.BE_TANGENT in fact for fact in facts) or not _is_real(operands[0]):
        return result
    # After a jump, such as that of `sin(r) / where(r > 0, r, 1)`, the choice at the point says nothing.
    pairs = [x for x in operands if isinstance(x, Pair)]
    small = [abs(x.near - x.here) < settings.reach * (1 + abs(x.here)) for x in pairs]
    is_kept = small[0] & small[-1]
    if node.name in (*ROUNDINGS, "convert_element_type"):
        return Pair(result.here, jnp.where(is_kept, result.here, result.near))
    left, right = [*(widen(here(x)) for x in operands), 0][:2]
    is_tie = abs(left - right) <= GUARD
    if node.name in ("max", "min"):
        kept = jnp.where((left > right) == (node.name == "max"), near(operands[0]), near(operands[1]))
        return Pair(result.here, jnp.where(is_kept & ~is_tie, kept, result.near))
    if len(operands) == 2 and all(x.change is not None for x in pairs):
        first, second = (x.change if isinstance(x, Pair) else 0 for x in operands)
        exact = getattr(lax, node.name)((left - right) + (first - second), jnp.zeros_like(left))
        result = Pair(result.here, jnp.where(left == right, exact, result.near))
    # A test for equality, or of a norm, switches in every direction, as a guard does. A ReLU's does not.
    signed = [May.BE_NEGATIVE in fact for fact in facts if May.MOVE in fact]
    if node.name not in ("eq", "ne") and any(signed):
        is_tie &= jnp.logical_not(settings.mode.flattens)
    return Pair(result.here, jnp.where(is_kept & ~is_tie, result.here, result.near))


def is_decision(node: Node) -> bool:
    to_integer = node.name == "convert_element_type" and not is_inexact(node.eqn.outvars[0].aval)
    return to_integer or node.name in ("max", "min", *COMPARISONS, *ROUNDINGS)


def _is_real(box: Box) -> bool:
    return jnp.issubdtype(jax.typeof(here(box)).dtype, jnp.floating)
