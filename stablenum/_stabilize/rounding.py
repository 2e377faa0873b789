"""Keeps rounding from passing for a limit.

At a small step, `1 - cos(r)` is exactly 0, and a derivative that is made of it looks settled and is wrong.
So half of the runs are noisy: a result that may have lost a change gets an error of its own, which makes a
ruined term erratic. And in all runs, a singular operand that changes only by rounding stays where it is.
"""

from __future__ import annotations

import functools
import operator
import zlib

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stablenum._jaxpr.nodes import Node
from stablenum._mesh import reduced, unreduced_like
from stablenum._primitives import SUMS, Kind
from stablenum._stabilize.pairs import Box, Paired, RunSettings, here, near
from stablenum._stabilize.precision import bind_promoted
from stablenum._stabilize.rules import Arrays, floats
from stablenum._tree import is_inexact

# In units of the dtype's epsilon. The diagonal of `|x|**2 + |y|**2 - 2 * x @ y.T` stays within it.
_WITHIN_ROUNDING = 32


def exact_changes(node: Node, operands: list[Box]) -> Arrays | None:
    """Returns the changes of the results, if the node is linear in operands whose changes are exact."""
    changes = {i: x.change for i, x in enumerate(operands) if isinstance(x, Paired) and x.change is not None}
    if len(changes) < sum(isinstance(x, Paired) for x in operands):
        return None
    scales = list(changes) == [0] if node.name == "div" else len(changes) == 1
    scales &= node.name in ("mul", "div", "dot_general")
    copies = node.op.kind in (Kind.MOVE, Kind.IDENTITY) and node.eqn.params.get("fill_value") is None
    adds = copies or node.name in (*SUMS, "neg", "reduce_sum", "convert_element_type")
    if not (scales or adds) or not all(is_inexact(var.aval) for var in node.eqn.outvars):
        return None
    constants = [jnp.zeros_like(x) if adds and floats([x]) else x for x in map(here, operands)]
    return bind_promoted(node, [changes.get(i, x) for i, x in enumerate(constants)])


def with_change(x: jax.Array, change: jax.Array, settings: RunSettings, may_be_noisy: bool = True) -> Paired:
    """The sum may lose a change that `x - 2` keeps, and `x * log(x / 2) - (x - 2)` then looks settled."""
    moved = x + change
    if may_be_noisy and not settings.is_probe:
        moved = unreduced_like(_scaled("change", settings, reduced(moved), reduced(change)), moved)
    return Paired(x, jnp.where(jnp.isfinite(x), moved, x), change)


def with_same_error(at_point: jax.Array, exact: jax.Array, nearby: jax.Array) -> Paired:
    """Gives a nearby value the error that half precision has made at the point, so that it tends to that."""
    if at_point is exact:
        return Paired(at_point, nearby)
    is_small = abs(at_point - exact) <= abs(nearby)
    return Paired(at_point, jnp.where(is_small, (nearby - exact) + at_point, nearby))


def is_within_rounding(x: jax.Array, size: jax.Array | float) -> jax.Array:
    return x < _WITHIN_ROUNDING * jnp.finfo(x.dtype).eps * abs(size)


def cancelled(operands: list[Box], result: Paired) -> Paired:
    """Keeps a difference still if it cancels both here and nearby, as `x - x.mean()` does for equal `x`."""
    first = operands[0]
    if result.change is None:
        cancels = is_within_rounding(abs(result.here) + abs(result.near), near(first))
        return Paired(result.here, jnp.where(cancels, result.here, result.near))
    if not isinstance(first, Paired) or first.change is None:
        return result
    cancels = is_within_rounding(abs(result.change), first.change)
    change = jnp.where(cancels, 0, result.change)
    return Paired(result.here, jnp.where(cancels, result.here, result.near), change)


def saturated(node: Node, operands: list[Box], result: Paired) -> Paired:
    """Keeps a function at the level that it has reached. JAX's slope is 0 there."""
    if node.name not in ("exp", "logistic", "tanh", "erf"):
        return result
    size, level = abs(here(operands[0])), abs(result.here)
    stays = (size > 3) & (size < np.inf) & ((level == 0) | (level == 1))
    return Paired(result.here, jnp.where(stays, result.here, result.near))


def overflowed(node: Node, operands: list[Box], result: Paired) -> Paired:
    """Makes a slope NaN nearby if it is infinite here and not singular. Then no zero slope can hide it."""
    if not node.op.underflows or node.op.kind is not Kind.ELEMENTWISE:
        return result
    regular = [jnp.isfinite(x.here) for x in operands if isinstance(x, Paired)]
    regular += [here(operands[edge.operand]) != edge.point for edge in node.edges]
    overflows = functools.reduce(operator.and_, regular, abs(result.here) == np.inf)
    return Paired(result.here, jnp.where(overflows, jnp.nan, result.near), result.change)


def with_noise(node: Node, operands: list[Box], result: Paired, settings: RunSettings) -> jax.Array:
    """Returns `result.near` with an error of up to twice the dtype's epsilon."""
    op, out = node.op, result.near
    moving = [x for x in operands if isinstance(x, Paired) and floats([x.here])]
    if op.exact or op.copies or not moving or result.change is not None:
        return out
    if op.kind in (Kind.REDUCTION, Kind.PRODUCT, Kind.MATRIX):
        return _scaled(node.name, settings, out, out)
    if op.kind is not Kind.ELEMENTWISE:
        return out
    if op.underflows and len(moving) == len(operands) and node.name not in ("exp", "logistic", "erfc"):
        out = with_underflow(out, [x.near for x in moving], settings)
    if node.name == "mul" or (node.name in SUMS and len(moving) == 2):
        return out  # The operations before these have errors enough, and compiling more takes time.
    key = moving[-1]
    noisy = _scaled(node.name, settings, out, key.near if key.change is None else key.change)
    # Adding 0 is exact. JAX 0.10's derivative of `eigh` relies on that, as it adds an identity matrix.
    constants = [x for x in operands if not isinstance(x, Paired)] if node.name in SUMS else []
    return jnp.where(constants[0] == 0, out, noisy) if constants else noisy


def with_underflow(out: jax.Array, operands: Arrays, settings: RunSettings) -> jax.Array:
    """In a noisy run, a product that has underflowed is a little too large instead."""
    is_lost = functools.reduce(operator.and_, [x != 0 for x in operands], (out == 0) & settings.is_noisy)
    return jnp.where(is_lost, jnp.finfo(out.dtype).tiny * (1 + settings.seed % 256).astype(out.dtype), out)


def _scaled(name: str, settings: RunSettings, x: jax.Array, key: jax.Array) -> jax.Array:
    """Equal keys give equal errors, so that `f(x) - f(x)` stays 0. A key of 0 gives none."""
    factor = (settings.seed ^ np.uint32(zlib.crc32(name.encode()))) | 1
    bits = _bits(key.real) * factor
    random = jnp.where(key == 0, 0, bits.astype(jnp.int32).astype(jnp.float32))
    epsilons = random * (np.float32(2**-30) * settings.is_noisy)
    return x * (1 + epsilons.astype(x.dtype) * jnp.finfo(x.dtype).eps)


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32)  # A TPU has no bitcast of float64.
