"""Finds the masks of a step: huge constants, such as -1e9 or `finfo.min`, that stand in for an infinity.

Left in, they would make every attention layer look too wide for any dtype.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from stablenum._jaxpr.dataflow import Forward
from stablenum._jaxpr.nodes import Aval, Node, Value
from stablenum._jaxpr.sites import holds_floats
from stablenum._primitives import Kind

LEAST_MASK = 2.0**29  # Just under 1e9, which bfloat16 rounds down.


class Mask(NamedTuple):
    """A constant that an array may hold.

    Attributes:
      is_limit: whether it comes from `finfo`, and so would change with the dtype.
      is_placed: whether it has been put among other values. Until then it could be any constant.
    """

    value: float
    is_limit: bool
    is_placed: bool

    @property
    def floor(self) -> float:
        """The magnitude from which an element counts as this mask, which a temperature may have divided."""
        # Attention divides by at most the root of a head's size, which is far below 256. Half of float16's
        # limit is all that its mask can lose before real values reach it.
        return abs(self.value) / (256 if abs(self.value) >= LEAST_MASK else 2)


def mask_of(value: float, dtype: np.dtype, is_placed: bool) -> Mask | None:
    limit = float(jnp.finfo(dtype).max)
    is_huge = LEAST_MASK <= abs(value) <= limit
    # `jax.nn.dot_product_attention` masks with 0.7 times the limit.
    is_limit = abs(value) == limit or (is_huge and value <= -limit / 2)
    return Mask(value, is_limit, is_placed) if is_huge or is_limit else None


class Masks(Forward[Mask | None]):
    """`of_arrays` has the mask that each array among the inputs is, by its id.

    Attributes:
      operands: for each primitive, the mask that each of its operands may hold.
      results: the same for its results.
    """

    def __init__(self, of_arrays: Mapping[int, Mask | None]) -> None:
        self._of_arrays = of_arrays
        self.operands: dict[Node, list[Mask | None]] = {}
        self.results: dict[Node, Mask | None] = {}

    def join(self, facts: Sequence[Mask | None]) -> Mask | None:
        return next(filter(None, facts), None)

    def constant(self, value: Value, aval: Aval) -> Mask | None:
        if not holds_floats(aval) or not jnp.issubdtype(aval.dtype, jnp.floating):
            return None
        if aval.ndim:
            return self._of_arrays.get(id(value))
        return mask_of(float(value), aval.dtype, is_placed=False)

    def primitive(self, node: Node, facts: list[Mask | None]) -> list[Mask | None]:
        self.operands[node], self.results[node] = facts, self._passed_on(node, facts)
        return [self.results[node]] * len(node.eqn.outvars)

    def _passed_on(self, node: Node, given: list[Mask | None]) -> Mask | None:
        masks, op = [mask for mask in given if mask], node.op
        # Sums, casts and scalings pass a mask on. An exponential or a product of matrices ends it.
        passes = op.copies or (op.keeps_zero and op.kind is Kind.ELEMENTWISE)
        if not (masks and passes and holds_floats(node.eqn.outvars[0].aval)):
            return None
        if len(given) == 1:
            return masks[0]
        # These are `where(mask, x, -1e9)` and its kin, and `(1 - mask) * -1e9`.
        placed = [
            mask._replace(is_placed=True)
            for mask in masks
            if mask.is_placed or op.kind is Kind.MOVE or (node.name == "mul" and mask.value < 0)
        ]
        return min(placed, key=lambda mask: abs(mask.value), default=None)
