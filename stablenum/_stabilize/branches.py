"""Keeps a nearby run on the branches that the function takes at the point.

A step that switched a ReLU would give the derivative of another piece of the function. At a tie the nearby run
decides for itself, so that `where(angle > 0, angle, 1)` lets the limit through.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp

from stablenum._finite import widen
from stablenum._jaxpr.nodes import Node
from stablenum._primitives import COMPARISONS, ROUNDINGS
from stablenum._stabilize import scopes
from stablenum._stabilize.analysis import Fact, May
from stablenum._stabilize.pairs import Box, Pair, RunSettings, here, near
from stablenum._stabilize.rules import floats
from stablenum._tree import is_inexact

# A constant this small that meets a zero only guards a division. The largest in common use is 1e-8, and
# the 1e-6 of a norm layer is part of the function.
_GUARD = 2e-8


def without_guard(node: Node, operands: list[Box], settings: RunSettings) -> tuple[list[Box], jax.Array] | None:
    """If the node may be a guard, returns its operands with the epsilon 0 nearby, and where it was one."""
    moving = [x for x in operands if isinstance(x, Pair)]
    if node.name not in ("add", "max", "min", *COMPARISONS) or (len(operands), len(moving)) != (2, 1):
        return None
    (x,), (constant,) = moving, [x for x in operands if not isinstance(x, Pair)]
    is_known = not isinstance(constant, jax.core.Tracer) and not jnp.ndim(constant)
    if not floats([constant]) or (is_known and not 0 < abs(constant) <= _GUARD):
        return None
    guards = (x.here == 0) & (x.near != 0) & (constant != 0) & (abs(constant) <= _GUARD)
    epsilon = Pair(constant, jnp.where(guards & jnp.logical_not(settings.mode.keeps_guards), 0, constant))
    return [x if box is x else epsilon for box in operands], guards


def decide(node: Node, facts: list[Fact], operands: list[Box], result: Pair, settings: RunSettings) -> Pair:
    """Returns the result of a comparison, an extremum or a rounding, with the choice made as at the point."""
    if any(May.BE_TANGENT in fact for fact in facts) or not _is_real(operands[0]):
        return result
    # After a jump, such as that of `sin(r) / where(r > 0, r, 1)`, the choice at the point says nothing.
    small = [abs(widen(near(x)) - widen(here(x))) <= settings.reach * (1 + abs(widen(here(x)))) for x in operands]
    is_kept = small[0] & small[-1]
    if node.name in ROUNDINGS and scopes.is_in(node, scopes.OWN_RULE):
        # A straight-through estimator has a tangent, so it must move.
        return Pair(result.here, result.here + (near(operands[0]) - here(operands[0])))
    if node.name in (*ROUNDINGS, "convert_element_type"):
        return Pair(result.here, jnp.where(is_kept, result.here, result.near))
    left, right = [*(widen(here(x)) for x in operands), 0][:2]
    is_tie = abs(left - right) <= _GUARD
    if node.name in ("max", "min"):
        kept = jnp.where((left > right) == (node.name == "max"), near(operands[0]), near(operands[1]))
        return Pair(result.here, jnp.where(is_kept & ~is_tie, kept, result.near))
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
