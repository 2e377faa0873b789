"""The named scopes by which the traced function passes notes to its repair. They outlive differentiation."""

from __future__ import annotations

import jax
from jax import lax

from stablenum import _compat
from stablenum._jaxpr.nodes import Node

OWN_RULE = "stablenum_own_rule"  # A function with a derivative rule of its own.
NO_DERIVATIVE = "stablenum_no_derivative"  # The test for an element that has no derivative.
STILL_MOVES = "stablenum_still_moves"  # A `stop_gradient` of our own.
# The two parts of a derivative that the function takes itself, and a value that enters it.
INNER_VALUE, INNER_SLOPE = "stablenum_inner_value", "stablenum_inner_slope"
INNER_ARGUMENT = "stablenum_inner_argument"


def is_in(node: Node, *names: str) -> bool:
    return any(name in names for level in node.lineage() for name, _ in _compat.name_stack(level.eqn))


def without_tangent(x: jax.Array) -> jax.Array:
    """Unlike the user's `stop_gradient`, whose result is a constant, this moves with the arguments."""
    with jax.named_scope(STILL_MOVES):
        return lax.stop_gradient(x)
