"""Derivative rules for the primitives whose own formula cannot be repaired term by term.

Each takes the equation, its operands and their tangents (None for a constant), and returns its results
and theirs. They may divide by zero: like any rule, they run under the repair.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from stablenum._jaxpr.evaluate import bind
from stablenum._jaxpr.nodes import Equation
from stablenum._mesh import spread_like
from stablenum._stabilize import scopes
from stablenum._stabilize.rules import Arrays

Formula = Callable[[Equation, Arrays, list[Any]], tuple[Arrays, Arrays]]
_matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def _total(terms: Arrays, like: jax.Array) -> Arrays:
    return [functools.reduce(lax.add, [spread_like(term, like) for term in terms])]


def _divide(eqn: Equation, xs: Arrays, ts: list[Any]) -> tuple[Arrays, Arrays]:
    """JAX multiplies by `y**-2`, which overflows long before the slope `x / y**2` does."""
    y, (dx, dy), (out,) = xs[1], ts, bind(eqn, xs)
    terms = [] if dx is None else [lax.div(dx, y)]
    if dy is not None:
        terms.append(lax.div(lax.mul(lax.neg(dy), out), y))
    return [out], _total(terms, out)


def _arctan2(eqn: Equation, xs: Arrays, ts: list[Any]) -> tuple[Arrays, Arrays]:
    """`x**2 + y**2` underflows to a false singularity."""
    (out,) = bind(eqn, xs)
    size = scopes.without_tangent(jnp.maximum(*map(abs, xs)))
    size = jnp.where(size == 0, 1, size)
    y, x = lax.optimization_barrier([v / size for v in xs])  # Or XLA merges the divisions again.
    square = (x * x + y * y) * size
    return [out], _total([t * (v / square) for t, v in zip(ts, (x, -y), strict=True) if t is not None], out)


def _extremum(eqn: Equation, xs: Arrays, ts: list[Any]) -> tuple[Arrays, Arrays]:
    """Has JAX's slopes. JAX finds a tie with `==`, which a nearby run would take for a guard."""
    (out,) = bind(eqn, xs)
    x, y = xs if eqn.primitive.name == "max" else xs[::-1]
    shares = [
        (lax.gt(a, b).astype(out.dtype) + lax.ge(a, b).astype(out.dtype)) / 2 for a, b in ((x, y), (y, x))
    ]
    return [out], _total(
        [lax.mul(t, share) for t, share in zip(ts, shares, strict=True) if t is not None], out
    )


def _adjoint(x: jax.Array) -> jax.Array:
    return x.mT.conj()


def _svd(eqn: Equation, xs: Arrays, ts: list[Any]) -> tuple[Arrays, Arrays]:
    """Splits the rotation of U and V into the part they share and the part that turns one against the other.

    Only the first is singular at repeated values. JAX's formula mixes the two, and so loses the
    derivative of `U @ Vh`, which exists there.
    """
    (a,), (da,) = xs, ts
    s, u, vh = bind(eqn, xs)
    v, values = _adjoint(vh), s.astype(a.dtype)
    row, column = values[..., None, :], values[..., :, None]
    diagonal = jnp.broadcast_to(jnp.eye(s.shape[-1], dtype=bool), (*s.shape, s.shape[-1]))
    change = _matmul(_matmul(_adjoint(u), da), v)
    shared = (change + _adjoint(change)) * jnp.where(diagonal, 0, 0.5 / jnp.where(diagonal, 1, row - column))
    opposed = (change - _adjoint(change)) * (0.5 / (row + column))
    phase = jnp.where(diagonal, opposed, 0)  # JAX gives U the whole change of phase.
    du, dv = _matmul(u, shared + opposed + phase), _matmul(v, shared - opposed + phase)
    if a.shape[-2] > a.shape[-1]:
        du += _outside(u, _matmul(da, v)) * (1 / row)
    elif a.shape[-2] < a.shape[-1]:
        dv += _outside(v, _matmul(_adjoint(da), u)) * (1 / row)
    return [s, u, vh], [jnp.diagonal(change, axis1=-2, axis2=-1).real, du, _adjoint(dv)]


def _outside(basis: jax.Array, x: jax.Array) -> jax.Array:
    return x - _matmul(basis, _matmul(_adjoint(basis), x))


def _qr(eqn: Equation, xs: Arrays, ts: list[Any]) -> tuple[Arrays, Arrays]:
    """Holds still the columns of Q that a zero pivot leaves free, and keeps `dQ R + Q dR = dA`."""
    (da,), (q, r) = ts, bind(eqn, xs)
    k = q.shape[-1]
    eye = jnp.broadcast_to(jnp.eye(k, dtype=bool), r[..., :k].shape)
    free = (jnp.diagonal(r, axis1=-2, axis2=-1) == 0)[..., None, :]
    pivoted = jnp.where(free | free.mT, eye.astype(r.dtype), r[..., :k])
    moved = jnp.where(free, 0, lax.linalg.triangular_solve(pivoted, da[..., :k]))
    inner = _matmul(_adjoint(q), moved)
    lower = jnp.tril(inner, -1)
    turn = lower - _adjoint(lower) + jnp.where(eye, inner - inner.real.astype(inner.dtype), 0)
    return [q, r], [_matmul(q, turn) + _outside(q, moved), _matmul(_adjoint(q), da) - _matmul(turn, r)]


def formula(eqn: Equation) -> Formula | None:
    name, params = eqn.primitive.name, eqn.params
    if name == "div" and not isinstance(eqn.invars[1], core.Literal):
        return _divide
    if name in ("atan2", "max", "min") and jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.floating):
        return _arctan2 if name == "atan2" else _extremum
    if name in ("svd", "qr"):
        rows, columns = eqn.invars[0].aval.shape[-2:]
        if name == "svd" and params["compute_uv"] and params["subset_by_index"] is None:
            return _svd if rows == columns or not params["full_matrices"] else None
        if name == "qr" and not params["pivoting"]:
            return _qr if rows <= columns or not params["full_matrices"] else None
    return None
