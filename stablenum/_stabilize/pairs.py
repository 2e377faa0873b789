"""A value at the point and at nearby arguments, and the settings of a run that computes both."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Paired:
    """A value that depends on the arguments that move.

    Attributes:
      change: `near - here` before it is rounded, for as long as the value is linear in the arguments. So
        `x - 1e6` moves by 1e-9 although `x` cannot.
      depth: the length of the longest chain of operations that XLA may fuse to compute it.
    """

    here: jax.Array
    near: jax.Array
    change: jax.Array | None = None
    depth: int = dataclasses.field(default=0, metadata={"static": True})


Box = jax.Array | Paired
Flag = jax.Array | bool


def here(box: Box) -> jax.Array:
    return box.here if isinstance(box, Paired) else box


def near(box: Box) -> jax.Array:
    return box.near if isinstance(box, Paired) else box


class Mode(NamedTuple):
    """Which function the nearby runs compute.

    Attributes:
      reflects: whether an operand that leaves its domain is reflected back into it, or gives NaN.
      keeps_guards: whether an epsilon such as that of `maximum(norm, 1e-12)` counts.
      flattens: whether an operation that has no derivative at the point keeps its slope from there nearby.
      flattens_roots: whether every infinite slope that meets a tangent at the point counts as such an
        operation. Forward mode has no cotangent to tell them by.
      is_relative: whether a large argument takes a large step.
    """

    reflects: Flag
    keeps_guards: Flag = False
    flattens: Flag = False
    flattens_roots: Flag = False
    is_relative: Flag = True


class RunSettings(NamedTuple):
    """How one run goes. All but the last two are arrays, so that the runs share one compiled program.

    Attributes:
      step, direction: where the nearby arguments are, as in `nearby.py`.
      is_noisy, seed: whether results get rounding errors of their own, and which.
      reach: the largest change that counts as a small move and not as a jump.
      is_probe: whether the run only tells if a search is needed. Then no noise is compiled into it.
      follows_masks: whether the nearby tangents only show which elements a mask discards.
    """

    step: jax.Array
    direction: jax.Array
    is_noisy: Flag
    seed: jax.Array
    reach: jax.Array
    mode: Mode
    is_probe: bool = False
    follows_masks: bool = False


class Counts(NamedTuple):
    """How many elements a run has met of each kind.

    Attributes:
      moved: operands and slopes that are singular at the point, and different nearby.
      needed: singular slopes that are different nearby. If there are none, the zero slopes are exact.
      complications: all that may make a zero slope wrong, as it never is for a plain norm. These are the
        needed slopes of other functions, and the kinks and ends of domains that may give a norm a sign.
      not_corners: those of the needed that meet a zero tangent, so that their product may have a limit.
      ties: zeros that have moved, and that are tested or meet an epsilon.
      outside: operands that have left their domain.
      strays: regular operands that have moved further than their distance from a singular point.
      doubt: the sum of the needed slopes themselves, which is not finite. A NaN that the search leaves is
        computed from it, and so a report traces that NaN to their lines and not to one that was repaired.
    """

    moved: jax.Array
    needed: jax.Array
    complications: jax.Array
    not_corners: jax.Array
    ties: jax.Array
    outside: jax.Array
    strays: jax.Array
    doubt: jax.Array

    @staticmethod
    def none() -> Counts:
        zero = jnp.int32(0)
        return Counts(zero, zero, zero, zero, zero, zero, zero, jnp.float32(0))
