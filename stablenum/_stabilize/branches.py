"""Keeps a nudged run on the branches that the function takes at the point itself.

A nudge that switched a ReLU or moved an index would give the derivative of another piece of the function.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp

from stablenum._finite import widen
from stablenum._jaxpr.nodes import Node
from stablenum._stabilize.names import COMPARISONS, STEPS
from stablenum._tree import is_inexact

# A threshold this close is a guard of the singular point, as in `maximum(norm, 1e-12)`.
_GUARD = 2e-8


class Pair(NamedTuple):
    """A float that a nudge may have changed. The compiler drops `still` unless a decision reads it."""

    nudged: jax.Array
    still: jax.Array


Box = jax.Array | Pair


def nudged(box: Box) -> jax.Array:
    return box.nudged if isinstance(box, Pair) else box


def still(box: Box) -> jax.Array:
    return box.still if isinstance(box, Pair) else box


def join(node: Node, operands: list[Box], result: Pair) -> Box:
    """Returns what stands for one of the node's results."""
    if node.name in COMPARISONS:
        left = widen(still(operands[0]))
        right = widen(still(operands[1])) if len(operands) > 1 else jnp.zeros_like(left)
        # At a tie the nudge decides, so that `where(angle > 0, angle, 1)` lets the limit through.
        return jnp.where(abs(left - right) > _GUARD, result.still, result.nudged)
    if node.name == "is_finite":
        return result.nudged
    return result if is_inexact(jax.typeof(result.still)) and node.name not in STEPS else result.still
