"""Reads a limit, element by element, from values at shrinking steps along several directions.

Near a point, a value differs from its limit by a power of the step, so the differences between the terms form
a geometric series. If they shrink, Aitken's formula sums it. If they grow steadily, there is no limit.
Rounding errors do neither.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from stablenum._stabilize.nearby import RATIO

TERMS = 4  # They give two ratios, which check each other.
# The ratios of differences that count as shrinking and as not shrinking. The slope of x**1.05 has 0.95 for
# steps of a third, and that of x * log(x) has 1.
_SHRINKS, _GROWS = 0.97, 0.99


class Trend(NamedTuple):
    """Where one sequence leads. Its `error` is not finite if a term is not."""

    limit: jax.Array
    error: jax.Array
    diverges: jax.Array


def extrapolate(terms: jax.Array, rests_on_last: ArrayLike = False) -> Trend:
    """Takes `TERMS` values along the first axis, at steps that grow by `nearby.RATIO`.

    Args:
      rests_on_last: whether only the last is sure to be right, so that the others must lead up to it.
    """
    fine, middle, coarse = (terms[i] - terms[i + 1] for i in range(TERMS - 1))
    ratio, before = (fine / middle).real, (middle / coarse).real

    def rest(difference: jax.Array, ratio: jax.Array) -> jax.Array:
        return difference * (ratio / (1 - ratio)).astype(difference.dtype)

    # The terms may have settled. A slow trend can hide in three of them, so the fourth counts a little.
    limit, error = terms[1], abs(fine) + abs(middle) + abs(coarse) / 10
    # Aitken's formula finds the power of the step, as it must for a root.
    aitken = terms[0] + rest(fine, ratio)
    is_steady = (abs(ratio - before) <= 0.3 * ratio) & (jnp.maximum(ratio, before) <= _SHRINKS)
    # Richardson's takes whole powers, two at once, and so reads a limit from larger steps.
    lines = [terms[i] + difference / (RATIO - 1) for i, difference in enumerate((fine, middle, coarse))]
    curves = [lines[i] + (lines[i] - lines[i + 1]) / (RATIO**2 - 1) for i in (0, 1)]
    curve_error = jnp.minimum(2 * abs(curves[0] - lines[0]), abs(curves[0] - curves[1]) / 6)
    is_quick = (abs(fine) <= 0.5 * abs(middle)) | (
        abs(fine) + abs(middle) <= 0.5 * (abs(middle) + abs(coarse))
    )
    for applies, new_limit, new_error in (
        (is_steady, aitken, abs(aitken - terms[1] - rest(middle, before))),
        (is_quick, curves[0], curve_error),
    ):
        is_better = applies & (new_error < error)
        limit, error = jnp.where(is_better, new_limit, limit), jnp.where(is_better, new_error, error)
    misfit = jnp.minimum(abs(terms[-1] - limit), (RATIO - 1) * (RATIO**2 - 1) * abs(curves[0] - curves[1]))
    error += jnp.where(rests_on_last, misfit, 0)
    # Rounding errors give two ratios within 2% of each other about once in 200 tries.
    diverges = (ratio >= _GROWS) & (abs(ratio - before) <= 0.02 * ratio) & (abs(fine) > 1e-4 * abs(terms[0]))
    return Trend(limit, error, diverges & jnp.isfinite(ratio))


class Limit(NamedTuple):
    """What the trends along all directions say together.

    Attributes:
      value: the mean of their limits.
      error: how far any of them may be from it.
      distance: how far the terms still are from it, at the second smallest step.
      differs: whether each has a clear trend, and they have no common limit.
      diverges: whether all of them diverge.
    """

    value: jax.Array
    error: jax.Array
    distance: jax.Array
    differs: jax.Array
    diverges: jax.Array


def common_limit(
    terms: jax.Array,
    rests_on_last: ArrayLike = False,
    ignored: ArrayLike = False,
    opposites_cancel: ArrayLike = False,
) -> Limit:
    """Takes terms as `extrapolate` does, with the directions of `nearby.py` along their second axis.

    Args:
      ignored: the directions that lie outside the domain. One of two opposite directions must count.
      opposites_cancel: whether to take the mean of opposite directions first. For the slope of a norm at 0
        that is 0, and what remains is the limit of the rest.
    """

    def opposite(x: jax.Array) -> jax.Array:
        return jnp.stack([x[1], x[0], x[3], x[2]])

    found = *extrapolate(terms, rests_on_last), terms[1]
    limits, errors, diverges, second = (jnp.where(ignored, opposite(x), x) for x in found)
    limits = jnp.where(opposites_cancel, (limits + opposite(limits)) / 2, limits)
    value = limits.mean(0)
    spread = abs(limits - value).max(0)
    differs = ((diverges | (errors <= 0.03 * spread)).all(0) & (spread > 0)) | diverges.all(0)
    distance = jnp.where(opposites_cancel, 0, abs(second - value).max(0))
    return Limit(value, spread + errors.max(0), distance, differs, diverges.all(0))
