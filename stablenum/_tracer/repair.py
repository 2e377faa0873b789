"""Predicts, element by element, which faults in a derivative `stabilize` would remove."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from stablenum._finite import widen
from stablenum._jaxpr import source
from stablenum._jaxpr.nodes import Node
from stablenum._jaxpr.phases import Phases

# A zero operand can make these infinite or undefined.
NEEDS_ZERO = ("div", "mul", "log", "log2", "rsqrt", "pow", "integer_pow", "rem")
# Where these have no derivative they have no finite value either, and `stabilize` hides no such thing.
_POLES = ("log", "log2", "log1p", "div", "rsqrt", "atanh", "integer_pow", "lgamma", "digamma", "erf_inv")
_FACTORIZATIONS = ("eigh", "eig", "svd", "qr")


def any_zero(operands: Sequence[Any]) -> Any:
    return functools.reduce(jnp.logical_or, [widen(x) == 0 for x in operands])


def curable(node: Node, phases: Phases, operands: Sequence[Any], out: Any) -> Any:
    """Tells where a fault that is born at a backward node would not be born under `stabilize`."""
    primal = phases.primal(node)
    if primal in _FACTORIZATIONS and node.name == "triangular_solve":
        return True
    if node.name not in NEEDS_ZERO or node.name == "mul":
        return False
    if any("custom_vjp" in f.function for level in node.lineage() for f in source.own_frames(level)):
        return False  # Its singular points are the author's to define.
    if primal in _POLES:  # Only a zero cotangent, as from a dropped branch, makes them harmless.
        return node.name == "div" and any_zero(operands[:1])
    return any_zero(operands) | jnp.isnan(widen(out))
