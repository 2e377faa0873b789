"""Decides for each element, one step after another, whether it has a limit, has none, or cannot tell yet."""

from __future__ import annotations

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from stablenum._stabilize.limits import Limit

# The largest error bound of a limit. The errors themselves are several times smaller: the Hessian of
# Rodrigues' formula in float32 needs this bound, and is right to 1e-3.
_TOLERANCE = 1e-2
# An element that is 0 but for rounding has no digits, so it may also err by this much of its array's largest.
_FLOOR = 2e-3
# An operand that begins to move upsets the trend for three steps. More mean that the function has changed.
_MOST_MISSES = 5
# In units of the dtype's epsilon: how far rounding alone may take a limit from the zero slope.
_SAME_SLOPE = 16


class ElementStatus(enum.IntFlag):
    """What is known of an element of the derivative."""

    SETTLED = 1
    UNKNOWN = 2
    JUMPS = 4  # It has a limit, but the function's value jumps, perhaps because of another element.
    DIFFERS = 8  # Its limit depends on the direction.
    DIVERGES = 16
    DOUBTFUL = 32  # It seems to have no limit, and the evidence is weak.
    CROWDED = 64  # It had a limit at steps too small for some operand, and none at larger ones.


# The ranks of evidence: some operands move, those of the first probe do, and those of the second one too.
_SOME, _ENOUGH, _ALL = 1, 2, 3


def has(status: jax.Array, flags: ArrayLike) -> jax.Array:
    return status & jnp.int8(flags) != 0


class Evidence(NamedTuple):
    """What the latest steps are good for. It is the same for all elements.

    Attributes:
      rank: how many of the singular operands they move. A finding stands until one of a higher rank comes.
      is_resolved: whether even the smallest of them moves those of the first probe.
      is_far: whether they are too far from the point to be sure of that.
      has_strayed: whether they exceed the distance to a singular point of many operands that are not at one.
      is_large: whether they are larger than the arguments.
      is_tiny: whether they are so small that a jump of the values must be a true one.
      is_reflected: whether an operand has been reflected into its domain.
      jumps: whether the function's values lead elsewhere than to those at the point.
    """

    rank: jax.Array
    is_resolved: jax.Array
    is_far: jax.Array
    has_strayed: jax.Array
    is_large: jax.Array
    is_tiny: jax.Array
    is_reflected: jax.Array
    jumps: jax.Array


class ElementFindings(NamedTuple):
    """The best that is known of each element of one pack.

    Attributes:
      error: that of `limit`, or else the least that a step has had.
      is_open: whether a larger step may still tell more.
      rank: that of the evidence for the finding.
      differed, ever_differed: whether the step before showed no common limit, and whether any did.
      misses: for how many steps in a row there has been no limit after a provisional finding.
    """

    status: jax.Array
    limit: jax.Array
    error: jax.Array
    is_open: jax.Array
    rank: jax.Array
    differed: jax.Array
    ever_differed: jax.Array
    misses: jax.Array


def start(flat: jax.Array, is_open: jax.Array) -> ElementFindings:
    no, zero = jnp.zeros_like(is_open), jnp.zeros_like(is_open, jnp.int8)
    return ElementFindings(
        zero + np.int8(ElementStatus.UNKNOWN),
        flat,
        jnp.full_like(flat.real, np.inf),
        is_open,
        zero,
        no,
        no,
        zero,
    )


def settle(old: ElementFindings, flag: jax.Array) -> ElementFindings:
    """If `flag` holds, the zero slopes are exact."""
    status = jnp.where(flag & old.is_open, np.int8(ElementStatus.SETTLED), old.status)
    return old._replace(status=status, is_open=old.is_open & ~flag)


def size(old: ElementFindings, new: Limit, flat: jax.Array) -> jax.Array:
    """Returns the magnitude that an element is known to have. Terms that lead to 0 give their own."""
    sizes = jnp.where(new.error <= _TOLERANCE * abs(new.value), abs(new.value), 0), _approach(new, flat)
    return jnp.fmax(jnp.fmax(*sizes), jnp.fmax(abs(old.limit), abs(flat)))


def _approach(new: Limit, flat: jax.Array) -> jax.Array:
    """Returns how far the terms are from the zero slope if they clearly lead to it, and else 0."""
    return jnp.where(_is_flat(new, flat) & (new.error <= 0.05 * new.distance), new.distance, 0)


def _is_flat(new: Limit, flat: jax.Array) -> jax.Array:
    return abs(new.value - flat) <= 2 * new.error + _SAME_SLOPE * jnp.finfo(flat.dtype).eps * abs(flat)


def update(
    old: ElementFindings, new: Limit, flat: jax.Array, largest: jax.Array, evidence: Evidence
) -> ElementFindings:
    """Takes in a step. `flat` is the derivative with zero slopes. `largest` is the array's largest `size`."""
    is_flat = _is_flat(new, flat)
    # Rows that nearly fit have huge slopes under a root, beside which the terms further away are all small.
    has_faded = evidence.has_strayed & (abs(new.value) + 2 * new.error < abs(flat) / 2)
    floor = jnp.where(has_faded, 0, _FLOOR * largest)
    is_accurate = (new.error <= jnp.maximum(_TOLERANCE * abs(new.value), floor)) | (_approach(new, flat) > 0)
    # While rounding holds an operand still, the terms stay at the zero slope, which shows nothing.
    is_evidence = (evidence.rank >= _SOME) & (evidence.is_resolved | ~is_flat)
    agrees = is_evidence & is_accurate & jnp.isfinite(new.error) & ~new.diverges
    differs = evidence.is_resolved & ~evidence.is_large & new.differs & ~agrees & old.is_open
    cases = {
        ElementStatus.SETTLED: agrees & (~evidence.jumps | (is_flat & evidence.is_tiny)),
        ElementStatus.JUMPS: agrees,
        ElementStatus.DOUBTFUL: evidence.is_far | (evidence.is_reflected & ~new.diverges),
        ElementStatus.DIVERGES: new.diverges,
    }
    status = jnp.select(list(cases.values()), list(map(np.int8, cases)), np.int8(ElementStatus.DIFFERS))

    is_unknown = old.status == ElementStatus.UNKNOWN
    # To rule out chance, it takes two steps in a row to show that there is no limit.
    is_first = old.is_open & (evidence.rank > old.rank)
    is_first &= agrees | (differs & old.differed)
    is_better = old.is_open & has(old.status, ElementStatus.SETTLED | ElementStatus.JUMPS) & agrees
    is_better &= (new.error < old.error) & (abs(new.value - old.limit) <= 4 * old.error)
    takes, is_missed = is_first | is_better, is_unknown & ~is_first & (evidence.rank >= _ENOUGH)
    error = jnp.where(takes, new.error, jnp.where(is_missed, jnp.fmin(old.error, new.error), old.error))
    rank = jnp.where(is_first, evidence.rank, old.rank)
    misses = jnp.where(is_unknown | agrees, 0, old.misses + 1)

    # Rounding makes the error fall as the steps grow, until the function's curvature makes it rise.
    is_best = (
        differs | (error <= 100 * jnp.finfo(error.dtype).eps * abs(new.value)) | ~(new.error <= 8 * error)
    )
    # After that rise, a step can only show how the function goes on far away.
    is_past = (is_missed & evidence.is_large & jnp.isfinite(old.error) & ~(new.error < old.error)) | (
        misses > _MOST_MISSES
    )
    return ElementFindings(
        status=jnp.where(is_first, status, old.status),
        limit=jnp.where(takes, jnp.where(is_flat, flat, new.value), old.limit),
        error=error,
        is_open=old.is_open & ~((rank == _ALL) & is_best) & ~is_past,
        rank=rank,
        differed=differs,
        ever_differed=old.ever_differed | differs,
        misses=misses,
    )


def conclude(found: ElementFindings) -> jax.Array:
    """Returns the statuses."""
    is_doubtful = (found.status == ElementStatus.UNKNOWN) & found.ever_differed
    status = jnp.where(is_doubtful, np.int8(ElementStatus.DOUBTFUL), found.status)
    return jnp.where(found.rank == _SOME, np.int8(ElementStatus.CROWDED), status)
