"""The rule table that gives each nonlinear primitive a mended derivative."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend import source_info_util

from stablenum import _calls
from stablenum._jaxpr.evaluate import Evaluator, bind
from stablenum._jaxpr.nodes import Body, Node
from stablenum._jaxpr.primitives import IDENTITIES, LINEAR, MOVES
from stablenum._mesh import manual_axes
from stablenum._stabilize import misuse, products
from stablenum._stabilize.formulas import formula
from stablenum._stabilize.rules import differentiable, float_jvp, replaced
from stablenum._stabilize.shortcut import with_shortcut
from stablenum._stabilize.tangents import CONTRACTIONS, Mender, Term, contraction, finite
from stablenum._tree import inexact_leaves, is_inexact

P = ParamSpec("P")
R = TypeVar("R")

# From this many computed elements on, a faster step is worth compiling the derivative twice.
SHORTCUT_SIZE = 1 << 19
_OURS = ("stablenum_scale", "stablenum_contract", "stablenum_enter", "stablenum_leave")
_LEFT_ALONE = (
    MOVES | IDENTITIES | LINEAR | {*_OURS, "sort", "top_k", "sign", "floor", "ceil", "round", "pure_callback"}
)
_OWN_RULE = ("custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "custom_linear_solve", "composite")


_NO_SHORTCUT = ("custom_vjp_call", "shard_map")  # The shortcut differentiates in forward mode.


class _Plain(Evaluator):
    def enters(self, node: Node) -> bool:
        return False


class _Stabilizer(Evaluator):
    def enters(self, node: Node) -> bool:
        return node.name not in _OWN_RULE

    def call(self, node: Node, boxes: list[Any]) -> list[Any]:
        params = node.eqn.params
        if node.name == "remat2":
            run = functools.partial(self.run, node.bodies[0])
            with self.apart():
                return jax.checkpoint(
                    run, prevent_cse=bool(np.any(params["prevent_cse"])), policy=params["policy"]
                )(boxes)
        if node.name != "jit":
            return super().call(node, boxes)
        outs = _stabilized_jit(params["jaxpr"])(*self.constrain(boxes, params["in_shardings"]))
        return self.constrain(outs, params["out_shardings"])

    def primitive(self, node: Node, boxes: list[Any]) -> list[Any]:
        eqn = node.eqn
        varies = any(isinstance(x, jax.core.Tracer) and is_inexact(x) for x in boxes)
        simple = all(isinstance(atom.aval, jax.core.ShapedArray) for atom in (*eqn.invars, *eqn.outvars))
        if node.name in _LEFT_ALONE or not (
            varies and simple and any(is_inexact(v.aval) for v in eqn.outvars)
        ):
            return bind(eqn, boxes)
        # Only what can have a tangent is an argument, so that a literal stays one.
        floats = [i for i, x in enumerate(boxes) if isinstance(x, jax.core.Tracer)]
        fixed = [None if i in floats else x for i, x in enumerate(boxes)]
        wrap = _with_vjp if node.name == "custom_vjp_call" else _with_jvp
        return wrap(node, fixed, floats)(*(boxes[i] for i in floats))


_JITS: weakref.WeakKeyDictionary[Any, Callable[..., Any]] = weakref.WeakKeyDictionary()


def _stabilized_jit(jaxpr: Any) -> Callable[..., list[Any]]:
    """Keeps a `jit` one, and shared by all its callers, so that nothing is traced or compiled anew."""
    if jaxpr not in _JITS:
        weak = weakref.ref(jaxpr)
        _JITS[jaxpr] = jax.jit(lambda *xs: _Stabilizer().run(Body(weak()), xs))
    return _JITS[jaxpr]


def _placed(fixed: Sequence[Any], positions: Sequence[int], values: Sequence[Any]) -> list[Any]:
    return replaced(fixed, dict(zip(positions, values, strict=True)))


def _with_jvp(node: Node, fixed: list[Any], positions: list[int]) -> Callable[..., list[Any]]:
    def rule(xs: Sequence[Any], moving: dict[int, Any]) -> tuple[list[Any], list[Any]]:
        outs, operands = apply(*xs), _placed(fixed, positions, xs)
        return outs, _tangents(
            node, operands, {positions[i]: t for i, t in moving.items()}, inexact_leaves(outs)
        )

    apply = differentiable(lambda *xs: bind(node.eqn, _placed(fixed, positions, xs)), rule)
    return apply


def _tangents(node: Node, operands: list[Any], moving: dict[int, Any], outs: list[Any]) -> list[Any]:
    """Returns the mended tangents of the float results `outs`, given those of the operands `moving`."""
    if node.name in CONTRACTIONS:
        terms = [contraction(node, _placed(operands, [i], [t]), linear=i) for i, t in moving.items()]
        return [functools.reduce(jnp.add, terms)]

    def plain(xs: list[Any], ts: list[Any]) -> list[Any]:
        xs = _placed(operands, traced, xs)
        if own := formula(node.eqn):
            return own(node.eqn, xs, _placed([None] * len(xs), list(moving), ts))[1]
        return float_jvp(lambda *vs: bind(node.eqn, vs), xs, dict(zip(moving, ts, strict=True)))

    traced = [
        i for i, x in enumerate(operands) if isinstance(x, jax.core.Tracer) or i in moving or np.ndim(x)
    ]
    xs = [operands[i] for i in traced]
    elementwise = len(outs) == 1 and all(
        np.ndim(x) in (0, outs[0].ndim) and np.size(x) <= outs[0].size for x in operands
    )
    elementwise = elementwise and not node.bodies and node.name not in ("cholesky", "triangular_solve")
    # A result that is finite although its operand is not has no use for that operand's tangent.
    ts = [
        products.forward_only(
            t,
            ~finite(operands[i]) & (finite(outs[0]) if elementwise and t.shape == outs[0].shape else True),
            spoil=False,
        )
        for i, t in moving.items()
    ]
    mender = Mender(_Stabilizer().equation, outs if elementwise else [])
    rule = Body(jax.make_jaxpr(plain)(xs, ts))
    terms = mender.run(rule, [*map(Term, xs), *(Term(t, linear=True) for t in ts)])
    # What was zeroed or dropped across elements may have served a result that is not finite.
    zeroed: Any = functools.reduce(operator.or_, mender.zeroed, jnp.array(False))
    dropped = [
        (~finite(operands[i])).any()
        for i, t in moving.items()
        if not (elementwise and t.shape == outs[0].shape)
    ]

    def unhidden(term: Term, out: Any) -> Any:
        tangent = term.value
        if term.linear and mender.zeroed:
            tangent = products.scale(
                tangent, jnp.where(zeroed & ~finite(out), jnp.nan, 1).astype(out.dtype), out
            )
        if term.linear and (mender.zeroed or dropped):
            hidden = functools.reduce(operator.or_, dropped, zeroed)
            tangent = products.forward_only(tangent, hidden & ~finite(out), spoil=True)
        return tangent

    return list(map(unhidden, terms, outs))


def _with_vjp(node: Node, fixed: list[Any], positions: list[int]) -> Callable[..., list[Any]]:
    """Keeps a `custom_vjp` as it is, except that a zero cotangent leaks nothing through its arithmetic."""

    @jax.custom_vjp
    def apply(*xs: Any) -> list[Any]:
        return bind(node.eqn, _placed(fixed, positions, xs))

    def forward(*primals: Any) -> Any:
        operands = _placed(fixed, positions, [x.value for x in primals])
        moving = {n: x.value for n, x in enumerate(primals) if x.perturbed}

        def call(given: dict[int, Any]) -> list[Any]:
            return bind(node.eqn, _placed(operands, [positions[n] for n in given], list(given.values())))

        return jax.vjp(call, moving)

    def backward(pull_back: Any, cotangents: list[Any]) -> tuple[Any, ...]:
        cotangents = [_dense(ct) for ct in cotangents]
        floats = [i for i, ct in enumerate(cotangents) if is_inexact(ct)]
        given = [cotangents[i] for i in floats]
        jaxpr, shapes = jax.make_jaxpr(
            lambda *cts: pull_back(_placed(cotangents, floats, cts))[0], return_shape=True
        )(*given)
        terms = Mender(lambda each, xs: bind(each.eqn, xs), None).run(
            Body(jaxpr), [Term(ct, linear=True) for ct in given]
        )
        gradients = dict(zip(sorted(shapes), (term.value for term in terms), strict=True))
        return tuple(gradients.get(n) for n in range(len(positions)))

    apply.defvjp(forward, backward, symbolic_zeros=True)
    return apply


def _dense(cotangent: Any) -> Any:
    if not isinstance(cotangent, SymbolicZero):
        return cotangent
    aval: Any = cotangent.aval
    return (
        jax.interpreters.ad.zeros_like_aval(aval)
        if is_inexact(aval)
        else np.zeros(aval.shape, jax.dtypes.float0)
    )


def _evaluate(jaxpr: Any, body: Body, arrays: list[Any]) -> list[Any]:
    nodes = list(body.walk())
    size = sum(getattr(var.aval, "size", 0) for node in nodes for var in node.eqn.outvars)
    # A second run would repeat effects, and collectives must not depend on one shard's data.
    runs_once = jaxpr.effects or manual_axes() or any(node.name in _NO_SHORTCUT for node in nodes)
    if size < SHORTCUT_SIZE or runs_once:
        return _Stabilizer().run(body, arrays)
    given = [*body.consts, *arrays]
    traced = [i for i, x in enumerate(given) if isinstance(x, jax.core.Tracer)]
    fixed = replaced(given, dict.fromkeys(traced))

    def run(evaluator: Evaluator, *xs: Any) -> list[Any]:
        values, fresh = _placed(fixed, traced, xs), Body(jaxpr)
        fresh.consts = values[: len(fresh.consts)]
        return [jnp.asarray(x) for x in evaluator.run(fresh, values[len(fresh.consts) :])]

    plain, repaired = (functools.partial(run, evaluator) for evaluator in (_Plain(), _Stabilizer()))
    return with_shortcut(plain, repaired)(*(given[i] for i in traced))


def stabilize(fn: Callable[P, R]) -> Callable[P, R]:
    """Returns a function with the values of `fn` and with its singular and leaking derivatives repaired.

    Differentiate the result: `jax.grad(sn.stabilize(loss))`. A derivative that is infinite or undefined
    at a finite value becomes zero, and a zero cotangent gives a zero gradient, so a branch that `where`
    drops leaks nothing. A value that is not finite, and a gradient that truly overflows, stay visible.

    Args:
      fn: any function that JAX can trace. It may take pytrees, non-arrays and NNX modules.

    Examples:
      >>> import jax, jax.numpy as jnp, stablenum as sn
      >>> def loss(x):
      ...     return jnp.where(x > 0, jnp.sqrt(x), x).sum()
      >>> x = jnp.array([-1.0, 4.0])
      >>> jax.grad(loss)(x).tolist(), jax.grad(sn.stabilize(loss))(x).tolist()
      ([nan, 0.25], [1.0, 0.25])
    """
    if not callable(fn):
        raise TypeError(
            f"Expected a function, and got {type(fn).__name__}. Write jax.grad(sn.stabilize(loss))."
        )

    @functools.wraps(fn, updated=())
    def stabilized(*args: P.args, **kwargs: P.kwargs) -> R:
        arguments, objects = _calls.gather(args, kwargs)
        # Only tracers need to be inputs. All else stays as concrete as `fn` may need it to be.
        layout, arrays = _calls.partition(arguments, lambda x: isinstance(x, jax.core.Tracer))
        jaxpr, (_, results) = jax.make_jaxpr(
            functools.partial(_calls.call_flat, fn, layout), return_shape=True
        )(arrays)
        body = Body(jaxpr)
        misuse.check_order(body, arrays)
        with source_info_util.transform_name_stack(misuse.TRANSFORM):
            return results.deliver(_evaluate(jaxpr, body, arrays), objects)

    return stabilized
