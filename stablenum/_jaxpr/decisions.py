"""The operations that make a finite result of a NaN without saying so: orderings, and casts to an integer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import jax.numpy as jnp

from stablenum import _compat
from stablenum._jaxpr import source
from stablenum._jaxpr.nodes import Node
from stablenum._jaxpr.sites import holds_floats

T = TypeVar("T")


def is_decision(node: Node) -> bool:
    casts = node.name == "convert_element_type" and jnp.issubdtype(
        node.eqn.outvars[0].aval.dtype, jnp.integer
    )
    if not (node.op.orders or casts) or not compared(node, node.eqn.invars):
        return False
    return not _expects_nan(node)


def compared(node: Node, operands: Sequence[T]) -> list[T]:
    """Picks the float operands that a decision goes by. A sort only carries its others along."""
    keys = node.eqn.invars[: node.eqn.params.get("num_keys")]
    return [x for x, atom in zip(operands, keys, strict=False) if holds_floats(atom.aval) and atom.aval.size]


def _expects_nan(node: Node) -> bool:
    """Our own functions are written for a NaN operand, and so are a few of JAX's."""
    for frame in (frame for level in node.lineage() for frame in source.own_frames(level)):
        package, _, module = (source.module_of(frame.file) or "").partition(".")
        if package == "jax" and _compat.ignores_nan(frame.function):
            return True
        if package not in ("jax", "python"):
            return package == "stablenum" and not module.startswith("_step")  # That one only calls the step.
    return False
