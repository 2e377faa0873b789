"""What was measured of one operation."""

from __future__ import annotations

import dataclasses
import math

from stablenum._ranges.limits import Limits, limits_of

# Any large array of random values has a few near zero, so that a single lost element would flag every row.
MOST_LOST_PERCENT = 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Range:
    """The sizes of one operation's results, over all its iterations and shards, or those of one input.

    Attributes:
      file: the file of the innermost frame outside JAX and other installed packages.
      line: that frame's line.
      scope: the path of modules and named scopes around the operation. For an argument, its path.
      phase: "forward", "backward" for an operation that only a derivative needs, or "input".
      primitive: the JAX primitive. For an input it is "argument", or "constant" if the step closes over it.
      dtype: the name of the result's dtype.
      largest: the greatest finite magnitude. A complex number counts as its two parts.
      iteration: where that was: the index in each enclosing loop, outermost first.
      peak: as `largest`, but without masks, and with the true size of an overflow of float16 or float8.
      mask: the magnitude of a mask in the result that is written as a number, such as -1e9. Otherwise 0.
      overflowed: whether finite operands gave a result too large for `dtype`.
      vanished: how many elements underflowed to zero from a size that is not known.
      histogram: for each exponent e, how many elements have `2**(e - 1) < abs(x) <= 2**e`.
      scales_with_loss: whether a loss scale multiplies it. A local derivative is backward, but is not.
      after_gradient: whether it follows a backward pass and is not differentiated, as an optimizer's are.
    """

    __module__ = "stablenum"

    file: str | None
    line: int | None
    scope: str
    phase: str
    primitive: str
    dtype: str
    largest: float
    iteration: tuple[int, ...]
    peak: float = dataclasses.field(repr=False)
    mask: float = dataclasses.field(repr=False)
    overflowed: bool = dataclasses.field(repr=False)
    vanished: int = dataclasses.field(repr=False)
    histogram: dict[int, int] = dataclasses.field(repr=False, hash=False)
    scales_with_loss: bool = dataclasses.field(repr=False)
    after_gradient: bool = dataclasses.field(repr=False)


def size(row: Range) -> float:
    """Returns the magnitude that a dtype must hold. The true size of some overflows is not known."""
    beyond = math.nextafter(limits_of(row.dtype).last_to_fit, math.inf) if row.overflowed else 0.0
    return max(row.peak, beyond)


def is_too_large(row: Range, limits: Limits) -> bool:
    return size(row) > limits.last_to_fit


def _lost_and_nonzero(row: Range, limits: Limits) -> tuple[int, int]:
    lost = sum(count for exponent, count in row.histogram.items() if exponent <= limits.zero_exponent)
    # To any other dtype, what has vanished is a zero like the rest.
    vanished = row.vanished if limits.name == row.dtype else 0
    return lost + vanished, sum(row.histogram.values()) + vanished


def share_lost(row: Range, limits: Limits) -> float:
    """Returns the share of the nonzero elements that would become zero."""
    lost, nonzero = _lost_and_nonzero(row, limits)
    return lost / max(nonzero, 1)


def is_too_small(row: Range, limits: Limits) -> bool:
    lost, nonzero = _lost_and_nonzero(row, limits)
    return 100 * lost > MOST_LOST_PERCENT * nonzero


def low_exponent(row: Range) -> int:
    """Returns the lowest exponent whose loss, with all below it, would be an underflow."""
    nonzero, lost = sum(row.histogram.values()), 0
    for exponent, count in sorted(row.histogram.items()):
        lost += count
        if 100 * lost > MOST_LOST_PERCENT * nonzero:
            return exponent
    raise ValueError("The row has no nonzero element.")


def scale_exponents(rows: list[Range], limits: Limits) -> tuple[float, int] | None:
    """Returns log2 of the lowest and the highest loss scale, or None if no row has anything to scale."""
    scaled = [row for row in rows if row.scales_with_loss and row.histogram and 0 < size(row) < math.inf]
    if not scaled:
        return None
    lowest = limits.zero_exponent + 1 - min(map(low_exponent, scaled))
    return lowest, limits.highest_scale(max(map(size, scaled)))
