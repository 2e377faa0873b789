"""Keeps rounding from passing for a limit.

At a small step, `1 - cos(r)` is exactly 0, and derivatives that are made of it look settled and are wrong. So
half of the runs are noisy: each result gets an error of its own, and a term that rounding has ruined is then
erratic. The other half are quiet: a change within rounding counts as none, so that they can tell which
singular operands have truly moved.
"""

from __future__ import annotations

import functools
import operator
import zlib
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stablenum._jaxpr.nodes import Node
from stablenum._primitives import Kind
from stablenum._stabilize.nearby import scrambled
from stablenum._stabilize.pairs import Box, Pair, RunSettings, here, near
from stablenum._stabilize.precision import bind_promoted
from stablenum._stabilize.rules import floats

# In units of the dtype's epsilon. The diagonal of `|x|**2 + |y|**2 - 2 * x @ y.T` reaches 8 for 512 features.
_WITHIN_ROUNDING = 32
_SUMS = ("add", "add_any", "sub")


def is_within_rounding(x: jax.Array, size: jax.Array | float) -> jax.Array:
    return abs(x) <= _WITHIN_ROUNDING * jnp.finfo(x.dtype).eps * abs(size)


def moved(x: jax.Array, change: jax.Array, settings: RunSettings) -> Pair:
    """Returns `x` with an exact change."""
    if settings.is_noisy is False:
        return Pair(x, x + change, change)
    shifted = _with_noise(x + change, change, "", settings)
    return Pair(x, jnp.where((change != 0) & jnp.isfinite(x), shifted, x), change)


def exact_change(node: Node, operands: list[Box], settings: RunSettings) -> list[jax.Array] | None:
    """Returns the changes of the results of a node that is linear in operands whose changes are exact."""
    changes = {i: x.change for i, x in enumerate(operands) if isinstance(x, Pair)}
    scales = node.name in ("mul", "dot_general") and len(changes) == 1 or (node.name, [*changes]) == ("div", [0])
    copies = node.op.kind in (Kind.MOVE, Kind.IDENTITY) and node.eqn.params.get("fill_value") is None
    adds = copies or node.name in (*_SUMS, "neg", "reduce_sum", "convert_element_type")
    is_float = all(jnp.issubdtype(var.aval.dtype, jnp.inexact) for var in node.eqn.outvars if scales or adds)
    if not ((scales or adds) and is_float) or any(x is None for x in changes.values()):
        return None
    rest = [jnp.zeros_like(x) if adds and floats([x]) else x for x in map(here, operands)]
    given = [changes.get(i, x) for i, x in enumerate(rest)]
    outs = bind_promoted(node, given)  # type: ignore[arg-type]
    if node.name in _SUMS and len(changes) == 2:
        return [jnp.where(jnp.logical_not(settings.is_noisy) & is_within_rounding(outs[0], given[0]), 0, outs[0])]  # type: ignore[arg-type]
    return outs


def nearby_result(node: Node, operands: list[Box], result: Pair, settings: RunSettings) -> jax.Array:
    """Returns `result.near` of an arithmetic operation, for a noisy or a quiet run."""
    op, (at_point, out) = node.op, (result.here, result.near)
    if op.exact or op.copies:
        return out
    if op.kind in (Kind.REDUCTION, Kind.PRODUCT, Kind.MATRIX):
        return _with_noise(out, out, node.name, settings)
    if op.kind is not Kind.ELEMENTWISE:
        return out
    pairs = [x for x in operands if isinstance(x, Pair) and floats([x.here])]
    if not pairs:
        return out
    changes = [x.near - x.here if x.change is None else x.change for x in pairs]
    stays = _all(change == 0 for change in changes)
    key = functools.reduce(operator.add, [x.near if x.change is None else x.change for x in pairs])
    if settings.is_noisy is not False and op.underflows and len(pairs) == len(floats(map(here, operands))):
        is_lost = (out == 0) & (at_point == 0) & _all(x.near != 0 for x in pairs) & ~stays & settings.is_noisy
        out = jnp.where(is_lost, 4 * jnp.finfo(out.dtype).tiny * (1 + _random(key, node.name, settings) / 4), out)
    out = jnp.where(stays, out, _with_noise(out, key, node.name, settings))
    if node.name in _SUMS:
        cancels = is_within_rounding(at_point, here(operands[0])) & is_within_rounding(out, near(operands[0]))
        return jnp.where(cancels & jnp.logical_not(settings.is_noisy), at_point, out)
    if node.name in ("exp", "logistic", "tanh", "erf"):
        # Where these are saturated, JAX's slope is 0, and only a huge step would move them.
        size = abs(pairs[0].here)
        return jnp.where((size > 3) & (size < np.inf) & ((at_point == 0) | (abs(at_point) == 1)), at_point, out)
    return out


def overflows(node: Node, operands: list[Box], result: jax.Array) -> jax.Array | None:
    """Tells where a result is infinite although the node is not singular. No zero slope may hide that."""
    if not node.op.underflows or node.op.kind is not Kind.ELEMENTWISE or node.name in ("exp", "logistic"):
        return None
    return jnp.isinf(result) & _all(jnp.isfinite(x) & (x != 0) for x in map(here, operands))


def _all(flags: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(operator.and_, flags)


def _with_noise(x: jax.Array, key: jax.Array, name: str, settings: RunSettings) -> jax.Array:
    if settings.is_noisy is False:
        return x
    size = jnp.where(settings.is_noisy, jnp.finfo(x.dtype).eps, 0)
    return x * (1 + size * _random(key, name, settings).astype(size.dtype)).astype(x.dtype)


def _random(key: jax.Array, name: str, settings: RunSettings) -> jax.Array:
    """Returns numbers from -2 to 2. Equal operands get equal ones, so that `f(x) - f(x)` stays 0."""
    seed = scrambled(_bits(settings.step) + settings.direction.astype(jnp.uint32)) + np.uint32(zlib.crc32(name.encode()))
    bits = (_bits(key.real) ^ seed) * np.uint32(0x9E3779B1)
    return (bits >> 24).astype(jnp.float32) / 64 - 2


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32)  # A TPU has no bitcast of float64.
