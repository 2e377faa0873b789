"""Runs JAX's own derivative, and the repair only if that is not finite.

Two linear primitives stand around the plain derivative. `leave` makes the choice in forward mode, and
`enter` makes it when transposed, where it gets the results' cotangents through a side channel.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval

from stablenum import _compat
from stablenum._finite import surely_finite
from stablenum._jaxpr.nodes import REPAIR_SCOPE
from stablenum._mesh import on_any_shard, reduced, unreduced_like
from stablenum._stabilize.program import Program
from stablenum._stabilize.rules import Arrays, differentiable, float_jvp, floats, with_floats
from stablenum._stabilize.search import repair
from stablenum._tree import is_inexact

Dims = Sequence[int | None]


def call(program: Program, args: Sequence[jax.Array]) -> Arrays:
    """Returns the program's results, with each of their derivatives repaired."""
    if program.has_refs:
        return _standing_for(program, program.plain(*map(lax.stop_gradient, args)), args)

    def value(*xs: jax.Array) -> Arrays:
        return _checked(program, program.plain(*xs), xs)

    return differentiable(value, functools.partial(_jvp, program))(*args)


def _jvp(program: Program, args: Sequence[jax.Array], moving: dict[int, jax.Array]) -> tuple[Arrays, Arrays]:
    avals = [aval.to_tangent_aval() for aval in program.result_types(args) if is_inexact(aval)]
    derivative = _Derivative(program, tuple(moving), tuple(range(len(avals))), tuple(avals))
    operands = [*args, *moving.values()]
    entered = enter_p.bind(*operands, derivative=derivative)
    outs, plain = float_jvp(program.plain, args, dict(zip(moving, entered, strict=False)), program.linearize)
    tangents = leave_p.bind(*plain, *entered[len(moving) :], *operands, derivative=derivative)
    return _standing_for(program, outs, args), tangents


def _standing_for(program: Program, plain: Arrays, args: Sequence[jax.Array]) -> Arrays:
    """Does the work of `call`, where the plain results are at hand."""
    count = len(plain)
    if program.has_refs:  # JAX cannot lower a `custom_jvp` that holds one.
        plain = _checked(program, plain, args)

    def value(*xs: jax.Array) -> Arrays:
        return list(xs[:count]) if program.has_refs else _checked(program, list(xs[:count]), xs[count:])

    def rule(xs: Sequence[jax.Array], moving: dict[int, jax.Array]) -> tuple[Arrays, Arrays]:
        return _jvp(program, xs[count:], {i - count: t for i, t in moving.items() if i >= count})

    return differentiable(value, rule)(*plain, *args)


@jax.custom_batching.custom_vmap
def _in_any_lane(flag: jax.Array) -> jax.Array:
    """Keeps a `cond` one under `vmap`, which would otherwise run both branches."""
    return flag


_in_any_lane.def_vmap(lambda size, batched, flag: (_in_any_lane(flag.any()), False))


def _checked(program: Program, outs: Arrays, args: Sequence[jax.Array]) -> Arrays:
    # JAX 0.12 cannot lower a `cond` that passes on an unreduced sum.
    plain = list(map(reduced, floats(outs)))
    if not (program.can_fail and plain):
        return outs
    failed = on_any_shard(~surely_finite(plain))
    if not isinstance(failed, jax.core.Tracer):
        chosen = repair(program, args, plain) if failed else plain
    else:
        with jax.named_scope(REPAIR_SCOPE):
            chosen = lax.cond(_in_any_lane(failed), lambda: repair(program, args, plain), lambda: plain)
    return with_floats(outs, map(unreduced_like, chosen, floats(outs)))


@dataclasses.dataclass(frozen=True, eq=False)
class _Derivative:
    """The parameter of both primitives, whose last operands are the program's and then their tangents.

    Attributes:
      moving: the arguments that have a tangent.
      kept: the float results whose tangents are wanted.
      avals: the types of those tangents.
    """

    program: Program
    moving: tuple[int, ...]
    kept: tuple[int, ...]
    avals: tuple[Any, ...]

    def forward(self) -> Program:
        return self.program.jvp(self.moving).only(self.kept)

    def batched(
        self, operands: Sequence[jax.Array], dims: Dims, size: int
    ) -> tuple[_Derivative, Arrays, Dims]:
        """Maps the program, with each argument and its tangent batched alike."""
        count, operands, dims = self.program.arity, list(operands), list(dims)
        for tangent, primal in enumerate(self.moving, count):
            if dims[primal] != dims[tangent]:
                for i in (primal, tangent):
                    operands[i], dims[i] = batching.bdim_at_front(operands[i], dims[i], size), 0
        avals = tuple(core.unmapped_aval(size, 0, aval) for aval in self.avals)
        program = self.program.vmap(dims[:count], size)
        return dataclasses.replace(self, program=program, avals=avals), operands, dims


def _size(args: Sequence[jax.Array], dims: Dims) -> int:
    return next(x.shape[dim] for x, dim in zip(args, dims, strict=True) if dim is not None)


def _enter(*operands: jax.Array, derivative: _Derivative) -> Arrays:
    return [*operands[derivative.program.arity :], *map(ad.zeros_like_aval, derivative.avals)]


def _enter_type(*operands: Any, derivative: _Derivative) -> list[Any]:
    return [*operands[derivative.program.arity :], *derivative.avals]


def _enter_transpose(cotangents: list[Any], *operands: Any, derivative: _Derivative) -> list[Any]:
    program, count = derivative.program, len(derivative.moving)
    seeds = {
        i: ct for i, ct in zip(derivative.kept, cotangents[count:], strict=True) if type(ct) is not ad.Zero
    }
    if not seeds:
        return [None] * len(operands)
    args, tangents = operands[: program.arity], operands[program.arity :]
    wanted = [n for n, t in enumerate(tangents) if ad.is_undefined_primal(t)]
    backward = program.vjp([derivative.moving[n] for n in wanted], list(seeds))
    plain = [ad.instantiate_zeros(cotangents[n]) for n in wanted]
    gradients = dict(zip(wanted, _standing_for(backward, plain, [*args, *seeds.values()]), strict=True))
    return [None] * len(args) + [gradients.get(n) for n in range(count)]


def _enter_jvp(operands: Arrays, tangents: list[Any], *, derivative: _Derivative) -> tuple[Arrays, list[Any]]:
    outs = enter_p.bind(*operands, derivative=derivative)
    # `leave` ignores the tangents of what passes between the two.
    return outs, [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in outs]


def _enter_batch(operands: Arrays, dims: Dims, *, derivative: _Derivative) -> tuple[Arrays, Dims]:
    batched, operands, dims = derivative.batched(operands, dims, _size(operands, dims))
    outs = enter_p.bind(*operands, derivative=batched)
    return outs, [*dims[derivative.program.arity :], *[0] * len(derivative.avals)]


def _leave(*args: jax.Array, derivative: _Derivative) -> Arrays:
    count = len(derivative.kept)
    return _checked(derivative.forward(), list(args[:count]), args[2 * count :])


def _leave_type(*args: Any, derivative: _Derivative) -> list[Any]:
    return list(derivative.avals)


def _leave_transpose(cotangents: list[Any], *args: Any, derivative: _Derivative) -> list[Any]:
    padded = [*cotangents, *cotangents, *[None] * (len(args) - 2 * len(cotangents))]
    return [ct if ad.is_undefined_primal(x) else None for ct, x in zip(padded, args, strict=True)]


def _leave_jvp(args: Arrays, tangents: list[Any], *, derivative: _Derivative) -> tuple[Arrays, list[Any]]:
    outs, skip = leave_p.bind(*args, derivative=derivative), 2 * len(derivative.kept)
    moving = {i: t for i, t in enumerate(tangents[skip:]) if type(t) is not ad.Zero and is_inexact(t)}
    if not moving:
        return outs, [ad.Zero(aval) for aval in derivative.avals]
    return outs, _jvp(derivative.forward(), args[skip:], moving)[1]


def _leave_batch(args: Arrays, dims: Dims, *, derivative: _Derivative) -> tuple[Arrays, Dims]:
    skip, size = 2 * len(derivative.kept), _size(args, dims)
    fronted = [batching.bdim_at_front(x, dim, size) for x, dim in zip(args[:skip], dims, strict=False)]
    batched, operands, _ = derivative.batched(args[skip:], dims[skip:], size)
    outs = leave_p.bind(*fronted, *operands, derivative=batched)
    return outs, [0] * len(outs)


def _leave_pruned(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    """Drops the tangent of an auxiliary result, which may come from a loop that has no transpose."""
    eqn = _compat.pruned_equation(rest)
    if not any(used):
        return [False] * len(eqn.invars), None

    def needed(items: Sequence[Any], flags: list[bool] = used) -> list[Any]:
        return [x for x, flag in zip(items, flags, strict=True) if flag]

    old = eqn.params["derivative"]
    new = dataclasses.replace(old, kept=tuple(needed(old.kept)), avals=tuple(needed(old.avals)))
    inputs = [*used, *used, *[True] * (len(eqn.invars) - 2 * len(used))]
    return inputs, eqn.replace(
        invars=needed(eqn.invars, inputs), outvars=needed(eqn.outvars), params={"derivative": new}
    )


def _primitive(name: str, *rules: Callable[..., Any]) -> core.Primitive:
    impl, abstract, jvp, transpose, batch = rules
    primitive = core.Primitive(f"stablenum_{name}")
    primitive.multiple_results = True
    primitive.def_impl(impl)
    primitive.def_abstract_eval(abstract)
    mlir.register_lowering(primitive, mlir.lower_fun(impl, multiple_results=True))
    ad.primitive_jvps[primitive], ad.primitive_transposes[primitive] = jvp, transpose
    batching.primitive_batchers[primitive] = batch
    return primitive


enter_p = _primitive("enter", _enter, _enter_type, _enter_jvp, _enter_transpose, _enter_batch)
leave_p = _primitive("leave", _leave, _leave_type, _leave_jvp, _leave_transpose, _leave_batch)
partial_eval.dce_rules[leave_p] = _leave_pruned
