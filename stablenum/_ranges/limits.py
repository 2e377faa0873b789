"""Where rounding to a float dtype overflows, and where it gives zero."""

from __future__ import annotations

import dataclasses
import functools
import math

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike


@dataclasses.dataclass(frozen=True)
class Limits:
    """The ends of one dtype, under rounding to nearest with ties to even.

    Attributes:
      largest: its largest number.
      last_to_fit: the largest magnitude that rounds to that number, and not beyond it.
      zero_exponent: magnitudes up to 2 to this power round to zero. It is -inf for a dtype with no zero.
    """

    name: str
    largest: float
    last_to_fit: float
    zero_exponent: float

    def highest_scale(self, magnitude: float) -> int:
        """Returns the largest k for which `magnitude * 2**k` fits."""
        (ours, our_exponent), (its, its_exponent) = math.frexp(self.last_to_fit), math.frexp(magnitude)
        return our_exponent - its_exponent - (its > ours)


def limits_of(dtype: DTypeLike) -> Limits:
    """A complex dtype has the limits of its parts."""
    try:
        known = None if dtype is None else jnp.dtype(dtype)
    except TypeError:
        known = None
    if known is None or not jnp.issubdtype(known, jnp.inexact):
        raise TypeError(
            f"`dtype` must be a float dtype or its name, such as 'float16' or 'float8_e4m3fn', not {dtype!r}."
        )
    return _limits(known)


@functools.cache
def _limits(dtype: np.dtype) -> Limits:
    info = jnp.finfo(dtype)
    largest = float(info.max)
    spacing = math.ldexp(1, math.frexp(largest)[1] - 1 - info.nmant)
    tie = largest + spacing / 2
    last_to_fit = math.nextafter(tie, 0) if largest / spacing % 2 else tie
    has_zero = np.zeros(()).astype(dtype) == 0
    zero_exponent = math.log2(float(info.smallest_subnormal)) - 1 if has_zero else -math.inf
    return Limits(dtype.name, largest, last_to_fit, zero_exponent)
