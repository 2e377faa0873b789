"""Linear operations in which zero times anything is zero.

They are primitives because the rule must survive transposition: `where(t == 0, 0, t * c)` is not
linear in JAX's eyes, and reverse mode needs the same test on the cotangent.

Each has `zeros`, a pair of flags that tell whether a zero in that operand absorbs a NaN or an
infinity in the other. A tangent's zero does. A coefficient's does not, so that a cotangent that has
overflowed stays visible to dynamic loss scaling.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from stablenum._finite import surely_finite, widen
from stablenum._mesh import spread_like, vary_alike

Zeros = tuple[bool, bool]
Bilinear = Callable[[Any, Any], Any]


def _primitive(name: str, impl: Callable[..., Any], abstract: Callable[..., Any]) -> core.Primitive:
    primitive = core.Primitive(f"stablenum_{name}")
    primitive.def_impl(impl)
    primitive.def_abstract_eval(abstract)
    mlir.register_lowering(primitive, mlir.lower_fun(impl, multiple_results=False))
    return primitive


def _is_zero(x: Any) -> bool:
    return type(x) is ad.Zero


def _batch_elementwise(
    primitive: core.Primitive, xs: Sequence[Any], dims: Sequence[Any], **params: Any
) -> Any:
    moved = [x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(xs, dims, strict=True)]
    like = next(x for x, dim in zip(moved, dims, strict=True) if dim is not None)
    return primitive.bind(*(spread_like(x, like) for x in moved), **params), 0


# Elementwise products and quotients.


def scale(t: Any, c: Any, like: Any, *, divide: bool = False, zeros: Zeros = (True, False)) -> jax.Array:
    """Returns `t * c` or `t / c`, in the shape of `like`."""
    return scale_p.bind(*vary_alike(spread_like(t, like), spread_like(c, like)), divide=divide, zeros=zeros)


def _scale(t: Any, c: Any, *, divide: bool, zeros: Zeros) -> jax.Array:
    out = lax.div(t, c) if divide else lax.mul(t, c)
    absorbed = [widen(x) == 0 for x, absorbs in zip((t, c), zeros, strict=True) if absorbs]
    return lax.select(functools.reduce(jnp.logical_or, absorbed), jnp.zeros_like(out), out)


def _scale_jvp(primals: Any, tangents: Any, *, divide: bool, zeros: Zeros) -> Any:
    (t, c), (dt, dc) = primals, tangents
    out = scale_p.bind(t, c, divide=divide, zeros=zeros)
    terms = []
    if not _is_zero(dt):  # Where a zero absorbed a singular coefficient, the slope is singular too.
        singular = (widen(t) == 0) & ~jnp.isfinite(1 / widen(c) if divide else widen(c))
        terms.append(
            scale(
                dt,
                lax.select(singular, jnp.full_like(c, jnp.inf if divide else 0), c),
                out,
                divide=divide,
                zeros=(True, zeros[1]),
            )
        )
    if not _is_zero(dc):
        slope = -scale(out, c, out, divide=True) if divide else t
        terms.append(scale(dc, slope, out, zeros=(True, zeros[0])))
    return out, functools.reduce(lax.add, terms)


def _scale_transpose(ct: Any, t: Any, c: Any, *, divide: bool, zeros: Zeros) -> list[Any]:
    if _is_zero(ct):
        return [None, None]
    if ad.is_undefined_primal(t):
        return [scale(ct, c, ct, divide=divide, zeros=(True, zeros[1])), None]
    return [None, scale(ct, t, ct, zeros=(True, zeros[0]))]


scale_p = _primitive("scale", _scale, lambda t, c, **_: t.update(weak_type=t.weak_type and c.weak_type))
ad.primitive_jvps[scale_p] = _scale_jvp
ad.primitive_transposes[scale_p] = _scale_transpose
batching.primitive_batchers[scale_p] = functools.partial(_batch_elementwise, scale_p)


# What forward mode alone needs.


def forward_only(t: Any, where: Any, *, spoil: bool) -> jax.Array:
    """Where `where` holds, makes a tangent NaN (`spoil`) or drops it if it is not finite.

    The transpose is the identity, so reverse mode pays nothing.
    """
    return forward_only_p.bind(*vary_alike(t, spread_like(where, t)), spoil=spoil)


def _forward_only(t: Any, where: Any, *, spoil: bool) -> jax.Array:
    if spoil:
        return lax.select(where, jnp.full_like(t, jnp.nan), t)
    return lax.select(where & ~jnp.isfinite(widen(t)), jnp.zeros_like(t), t)


forward_only_p = _primitive("forward_only", _forward_only, lambda t, where, **_: t)
ad.defjvp(forward_only_p, lambda dt, t, where, spoil: forward_only(dt, where, spoil=spoil), None)
ad.primitive_transposes[forward_only_p] = lambda ct, t, where, **_: [ct, None]
batching.primitive_batchers[forward_only_p] = functools.partial(_batch_elementwise, forward_only_p)


# Matrix products and convolutions.


def contract(t: Any, c: Any, fn: Bilinear, zeros: Zeros = (True, False)) -> jax.Array:
    """Returns `fn(t, c)`, where `fn` is a sum of products of their elements."""
    return contract_p.bind(t, c, fn=fn, zeros=zeros)


def _contract(t: Any, c: Any, *, fn: Bilinear, zeros: Zeros) -> jax.Array:
    def careful(out: jax.Array) -> jax.Array:
        operands = t, c
        finite = [jnp.isfinite(widen(x)) for x in operands]
        clean = fn(*(lax.select(ok, x, jnp.zeros_like(x)) for ok, x in zip(finite, operands, strict=True)))
        counted = [(widen(x) != 0) | (not absorbs) for x, absorbs in zip(operands, zeros, strict=True)]

        def meet(left: Any, right: Any) -> jax.Array:
            return fn(left.astype(t.dtype), right.astype(c.dtype)) != 0

        spoilt = meet(counted[0], ~finite[1]) | meet(~finite[0], counted[1])
        return lax.select(spoilt, out, clean)

    # A leak shows in the result and in the coefficient alike, so a healthy step reads the smaller.
    out = fn(t, c)
    suspects = [c, t] if zeros[1] else [c]
    healthy = surely_finite([out] if out.size <= sum(x.size for x in suspects) else suspects)
    return lax.cond(healthy, lambda out: out, careful, out)


def _result_type(t: Any, c: Any, *, fn: Bilinear, zeros: Zeros) -> Any:
    return jax.make_jaxpr(fn)(t, c).out_avals[0]


def _swapped(fn: Bilinear) -> Bilinear:
    return lambda c, t: fn(t, c)


def _contract_jvp(primals: Any, tangents: Any, *, fn: Bilinear, zeros: Zeros) -> Any:
    (t, c), (dt, dc) = primals, tangents
    terms = [] if _is_zero(dt) else [contract(dt, c, fn, (True, zeros[1]))]
    terms += [] if _is_zero(dc) else [contract(dc, t, _swapped(fn), (True, zeros[0]))]
    return contract(t, c, fn, zeros), functools.reduce(lax.add, terms)


def _contract_transpose(ct: Any, t: Any, c: Any, *, fn: Bilinear, zeros: Zeros) -> list[Any]:
    if not ad.is_undefined_primal(t):
        return _contract_transpose(ct, c, t, fn=_swapped(fn), zeros=zeros[::-1])[::-1]
    if _is_zero(ct):
        return [None, None]
    aval = t.aval

    def transposed(ct: Any, c: Any) -> Any:
        return jax.linear_transpose(lambda t: fn(t, c), aval)(ct)[0]

    return [contract(ct, c, transposed, (True, zeros[1])), None]


def _contract_batch(xs: Sequence[Any], dims: Sequence[Any], *, fn: Bilinear, zeros: Zeros) -> Any:
    return contract(xs[0], xs[1], jax.vmap(fn, tuple(dims)), zeros), 0


contract_p = _primitive("contract", _contract, _result_type)
ad.primitive_jvps[contract_p] = _contract_jvp
ad.primitive_transposes[contract_p] = _contract_transpose
batching.primitive_batchers[contract_p] = _contract_batch
