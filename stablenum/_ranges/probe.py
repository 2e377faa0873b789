"""Measures one operation. Its result alone cannot tell an overflow from a mask, or underflow from zero."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from stablenum._finite import widen
from stablenum._jaxpr.evaluate import bind
from stablenum._jaxpr.sites import holds_floats
from stablenum._primitives import Kind, Op
from stablenum._ranges import tally
from stablenum._ranges.tally import Tally
from stablenum._replay.rules import Signature


def is_narrow(dtype: np.dtype) -> bool:
    """Tells whether float32 has far more range, which is not so for bfloat16."""
    return jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).nexp < 8


@dataclasses.dataclass(frozen=True)
class Probe:
    """All that is static about the measuring of one result. Equal probes share their executables.

    Attributes:
      slot: which of the operation's results it is.
      floor: the magnitude from which an element of the result is a mask.
      operand_floors: the same for each operand.
      excuses_masks: whether a mask may overflow, as `finfo.min` does when anything is taken from it.
    """

    signature: Signature
    op: Op
    slot: int
    dtype: np.dtype
    floor: float
    operand_floors: tuple[float, ...]
    excuses_masks: bool

    @property
    def recomputes(self) -> bool:
        """Whether the operation is done again in float32, for the true size of what left the range."""
        return is_narrow(self.dtype) and bool(self.op.underflows or self.op.log2_size or self.op.sums)


@functools.partial(jax.jit, static_argnums=0)
def measure(probe: Probe, operands: Sequence[jax.Array], out: jax.Array) -> Tally:
    result = true = widen(out)
    overflowed, vanished = _faults(probe, operands, result)
    if probe.recomputes:
        wide = _in_float32(probe, operands)
        # Float4 and float6 stop at their largest number.
        is_at_an_end = (result == 0) | ~(abs(result) < float(jnp.finfo(probe.dtype).max))
        true = jnp.where(is_at_an_end, wide, result)
        # Float8 may have no infinity, and overflow to NaN.
        overflowed |= jnp.isfinite(wide) & ~jnp.isfinite(result)
        vanished &= wide == 0
    if probe.excuses_masks and not jnp.iscomplexobj(true):
        overflowed &= ~((true < 0) & _is_masked(probe, operands))
    found = tally.of_array(true)
    places = jnp.arange(len(found.counts))
    counts = jnp.where(places == tally.OVERFLOWED, jnp.sum(overflowed, dtype=jnp.float32), found.counts)
    return found._replace(
        largest=tally.largest_below(tally.magnitudes(out), math.inf),
        peak=tally.largest_below(tally.magnitudes(true), probe.floor),
        counts=jnp.where(places == tally.VANISHED, jnp.sum(vanished, dtype=jnp.float32), counts),
    )


def _faults(probe: Probe, operands: Sequence[jax.Array], result: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the elements that overflowed in this very operation, and those that underflowed to zero."""
    op, none = probe.op, jnp.array(False)
    if op.grows:
        if not probe.recomputes:  # Without the infinities that it was given, it shows its own.
            result = widen(_apply(probe, list(map(_finite_part, operands))))
        return (none if probe.recomputes else ~jnp.isfinite(result)), none
    if op.kind is not Kind.ELEMENTWISE or not (op.log2_size or op.underflows):
        return none, none
    wide = list(map(widen, operands))
    finite = functools.reduce(jnp.logical_and, map(jnp.isfinite, wide))
    nonzero = functools.reduce(jnp.logical_and, [x != 0 for x in wide])
    # 1 / 0 is infinite in every dtype.
    overflowed = jnp.isinf(result) & finite & (nonzero if op.domain else True)
    vanished = (result == 0) & finite & nonzero & ~_is_masked(probe, operands) if op.underflows else none
    return overflowed, vanished


def _is_masked(probe: Probe, operands: Sequence[jax.Array]) -> jax.Array:
    pairs = zip(operands, probe.operand_floors, strict=True)
    masked = [abs(widen(x)) >= floor for x, floor in pairs if floor < math.inf]
    is_each = probe.op.kind is Kind.ELEMENTWISE
    return functools.reduce(jnp.logical_or, masked if is_each else map(jnp.any, masked), jnp.array(False))


def _finite_part(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(widen(x)), x, jnp.zeros_like(x)) if holds_floats(jax.typeof(x)) else x


def _apply(probe: Probe, operands: Sequence[jax.Array], **changes: np.dtype) -> jax.Array:
    with probe.signature.eqn.ctx.manager:
        return bind(probe.signature.eqn, operands, **changes)[probe.slot]


def _in_float32(probe: Probe, operands: Sequence[jax.Array]) -> jax.Array:
    params = probe.signature.eqn.params
    narrow = [name for name, value in params.items() if isinstance(value, np.dtype) and is_narrow(value)]
    wide = [widen(x) if holds_floats(jax.typeof(x)) else x for x in operands]
    return widen(_apply(probe, wide, **dict.fromkeys(narrow, np.dtype(np.float32))))
