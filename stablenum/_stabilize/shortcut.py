"""Runs the plain derivative first, and the repaired one only if that is not finite.

The two agree wherever the plain one is finite, and the repairs cost a large model a fifth of its step.
Two linear primitives stand around the plain derivative. `leave` makes the choice in forward mode, and
`enter` makes it when transposed, where it gets the output's cotangent through a side channel.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from stablenum._finite import surely_finite
from stablenum._stabilize.rules import differentiable, float_jvp
from stablenum._tree import is_inexact

Flat = Callable[..., list[Any]]


@jax.custom_batching.custom_vmap
def _in_every_lane(flag: jax.Array) -> jax.Array:
    """Keeps a `cond` one under `vmap`, which would otherwise run both branches."""
    return flag


_in_every_lane.def_vmap(lambda size, batched, flag: (_in_every_lane(flag.all()), False))


def _derivative_of(exact: Flat, args: Sequence[Any], tangents: Sequence[Any], outs: list[Any]) -> list[Any]:
    moving = {
        i: t for i, t in enumerate(tangents) if type(t) not in (SymbolicZero, ad.Zero) and is_inexact(t)
    }
    return float_jvp(exact, args, moving) if moving else [jnp.zeros_like(x) for x in outs]


def _standing_for(exact: Flat, cheap: list[Any], args: Sequence[Any], check: bool) -> list[Any]:
    """Returns `cheap` with the derivatives of `exact(*args)`. With `check`, only if it is finite."""

    @jax.custom_jvp
    def choose(cheap: list[Any], args: list[Any]) -> list[Any]:
        if not check:
            return cheap
        healthy = surely_finite(cheap)
        if not isinstance(healthy, jax.core.Tracer):
            return cheap if healthy else exact(*args)
        return lax.cond(_in_every_lane(healthy), lambda: cheap, lambda: exact(*args))

    def rule(primals: Any, tangents: Any) -> Any:
        outs = choose(*primals)
        return outs, _derivative_of(exact, primals[1], tangents[1], outs)

    choose.defjvp(rule, symbolic_zeros=True)
    return choose(cheap, list(args))


@dataclasses.dataclass(frozen=True, eq=False)
class _Linear:
    """The repaired derivative: a function of `primals` operands and then of their tangents."""

    fn: Flat
    primals: int
    results: tuple[Any, ...]

    def batched(self, dims: Sequence[Any], size: int) -> _Linear:
        fn = jax.vmap(self.fn, tuple(dims), axis_size=size)
        return _Linear(fn, self.primals, tuple(core.unmapped_aval(size, 0, aval) for aval in self.results))


def _enter(*args: Any, linear: _Linear) -> list[Any]:
    return [*args[linear.primals :], *map(ad.zeros_like_aval, linear.results)]


def _enter_transpose(cotangents: list[Any], *args: Any, linear: _Linear) -> list[Any]:
    count, cotangents = linear.primals, list(map(ad.instantiate_zeros, cotangents))
    avals = [x.aval if ad.is_undefined_primal(x) else jax.typeof(x) for x in args[count:]]

    def exact(*given: Any) -> list[Any]:
        return list(
            jax.linear_transpose(functools.partial(linear.fn, *given[:count]), *avals)(list(given[count:]))
        )

    chosen = _standing_for(
        exact, cotangents[: len(avals)], [*args[:count], *cotangents[len(avals) :]], check=True
    )
    return [None] * count + [
        ct if ad.is_undefined_primal(x) else None for ct, x in zip(chosen, args[count:], strict=True)
    ]


def _enter_jvp(args: Any, tangents: Any, *, linear: _Linear) -> Any:
    outs = enter_p.bind(*args, linear=linear)  # `leave` ignores the tangents of what passes between them.
    return outs, [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in outs]


def _size(args: Sequence[Any], dims: Sequence[Any]) -> int:
    return next(x.shape[dim] for x, dim in zip(args, dims, strict=True) if dim is not None)


def _enter_batch(args: Any, dims: Any, *, linear: _Linear) -> Any:
    outs = enter_p.bind(*args, linear=linear.batched(dims, _size(args, dims)))
    return outs, [*dims[linear.primals :], *[0] * len(linear.results)]


def _leave(*args: Any, linear: _Linear) -> list[Any]:
    count = len(linear.results)
    return _standing_for(linear.fn, list(args[:count]), args[2 * count :], check=True)


def _leave_transpose(cotangents: list[Any], *args: Any, linear: _Linear) -> list[Any]:
    padded = [*cotangents, *cotangents, *[None] * (len(args) - 2 * len(cotangents))]
    return [ct if ad.is_undefined_primal(x) else None for ct, x in zip(padded, args, strict=True)]


def _leave_jvp(args: Any, tangents: Any, *, linear: _Linear) -> Any:
    outs, skip = leave_p.bind(*args, linear=linear), 2 * len(linear.results)
    return outs, _derivative_of(linear.fn, args[skip:], tangents[skip:], outs)


def _leave_batch(args: Any, dims: Any, *, linear: _Linear) -> Any:
    skip, size = 2 * len(linear.results), _size(args, dims)
    fronted = [batching.bdim_at_front(x, dim, size) for x, dim in zip(args[:skip], dims, strict=False)]
    outs = leave_p.bind(*fronted, *args[skip:], linear=linear.batched(dims[skip:], size))
    return outs, [0] * len(outs)


def _primitive(name: str, impl: Flat, abstract: Flat, jvp: Any, transpose: Any, batch: Any) -> core.Primitive:
    primitive = core.Primitive(f"stablenum_{name}")
    primitive.multiple_results = True
    primitive.def_impl(impl)
    primitive.def_abstract_eval(abstract)
    mlir.register_lowering(primitive, mlir.lower_fun(impl, multiple_results=True))
    ad.primitive_jvps[primitive], ad.primitive_transposes[primitive] = jvp, transpose
    batching.primitive_batchers[primitive] = batch
    return primitive


enter_p = _primitive(
    "enter",
    _enter,
    lambda *xs, linear: [*xs[linear.primals :], *linear.results],
    _enter_jvp,
    _enter_transpose,
    _enter_batch,
)
leave_p = _primitive(
    "leave", _leave, lambda *xs, linear: list(linear.results), _leave_jvp, _leave_transpose, _leave_batch
)


def with_shortcut(plain: Flat, repaired: Flat) -> Flat:
    """Returns a function with the values and derivatives of `repaired`, which runs `plain` where it can."""

    def rule(xs: Sequence[Any], moving: dict[int, Any]) -> tuple[list[Any], list[Any]]:
        def exact(*args: Any) -> list[Any]:
            return float_jvp(repaired, args[: len(xs)], dict(zip(moving, args[len(xs) :], strict=True)))

        results = [
            aval.to_tangent_aval() for aval in jax.make_jaxpr(plain)(*xs).out_avals if is_inexact(aval)
        ]
        linear, args = _Linear(exact, len(xs), tuple(results)), [*xs, *moving.values()]
        entered = enter_p.bind(*args, linear=linear)
        outs, cheap = float_jvp(plain, xs, dict(zip(moving, entered, strict=False)), with_results=True)
        floats = iter(_standing_for(repaired, [x for x in outs if is_inexact(x)], xs, check=False))
        tangents = leave_p.bind(*cheap, *entered[len(moving) :], *args, linear=linear)
        return [next(floats) if is_inexact(x) else x for x in outs], tangents

    return differentiable(plain, rule)
