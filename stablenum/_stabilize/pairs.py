"""A value at the point and at nearby arguments, and the settings of a run that computes both."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import jax


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Pair:
    """A value that depends on the arguments that move.

    Attributes:
      change: `near - here` before it is rounded, for as long as the value is linear in the arguments. So
        `x - 1e6` moves by 1e-9 although `x` cannot.
    """

    here: jax.Array
    near: jax.Array
    change: jax.Array | None = None


Box = jax.Array | Pair


def here(box: Box) -> jax.Array:
    return box.here if isinstance(box, Pair) else box


def near(box: Box) -> jax.Array:
    return box.near if isinstance(box, Pair) else box


class Mode(NamedTuple):
    """Which function the nearby runs compute.

    Attributes:
      reflects: whether an operand that leaves its domain is reflected back into it, or gives NaN.
      keeps_guards: whether an epsilon such as that of `maximum(norm, 1e-12)` counts.
      flattens: whether an operation that has no derivative at the point keeps its slope from there nearby.
    """

    reflects: jax.Array
    keeps_guards: jax.Array
    flattens: jax.Array
    flattens_roots: jax.Array | bool = False


class RunSettings(NamedTuple):
    """How one run goes. They are arrays, so that all runs share one compiled program.

    Attributes:
      step, direction: where the nearby arguments are, as in `nearby.py`.
      is_noisy: whether each result gets a rounding error of its own.
      reach: the largest change that counts as a small move and not as a jump.
    """

    step: jax.Array
    direction: jax.Array
    is_noisy: jax.Array
    seed: jax.Array
    reach: jax.Array
    mode: Mode
