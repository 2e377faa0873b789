"""Traces the user's function, and hands it to the shortcut as a pure function of flat arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import source_info_util

from stablenum import _compat
from stablenum._jaxpr.evaluate import Evaluator
from stablenum._jaxpr.nodes import STABILIZE, Body, Node
from stablenum._primitives import NEED_LINEARIZE
from stablenum._stabilize import effects, inner, misuse, prepare, shortcut
from stablenum._stabilize.program import Evaluation, Program
from stablenum._stabilize.rules import Arrays, Flat, placed
from stablenum._step import flatten

P = ParamSpec("P")
R = TypeVar("R")


class _Plain(Evaluator):
    def enters(self, node: Node) -> bool:
        return False


class _Closure:
    """A jaxpr whose tracers and references are all operands, the closed-over ones too."""

    def __init__(self, jaxpr: Any, args: Sequence[jax.Array]) -> None:
        self._jaxpr = jaxpr
        given = [*Body(jaxpr).consts, *args]
        self._open = [i for i, x in enumerate(given) if isinstance(x, jax.core.Tracer) or effects.is_ref(x)]
        self._fixed = placed(given, self._open, [None] * len(self._open))
        self.operands = [given[i] for i in self._open]

    def body(self, operands: Sequence[jax.Array]) -> tuple[Body, Arrays]:
        """Returns the jaxpr's body with `operands` among its constants, and its arguments."""
        given, body = placed(self._fixed, self._open, operands), Body(self._jaxpr)
        count = len(body.consts)
        body.consts = given[:count]
        return body, given[count:]

    def plain(self, *operands: jax.Array) -> Arrays:
        return [jnp.asarray(x) for x in _Plain().run(*self.body(operands))]

    def careful(self, *operands: jax.Array) -> Evaluation:
        body, args = self.body(operands)
        return (inner if inner.holds_derivative(body) else prepare).careful(body, args)


def _evaluate(jaxpr: Any, args: Sequence[jax.Array]) -> Arrays:
    closure = _Closure(jaxpr, args)
    operands = closure.operands
    # A repair runs the function again, so what it reads from outside is read once, beforehand.
    if refs := [i for i, x in enumerate(operands) if effects.is_ref(x)]:
        contents = placed(operands, refs, [operands[i][...] for i in refs])
        outs = _trace_and_evaluate(effects.with_own_refs(closure.plain, refs), contents)
        for i, content in zip(refs, outs[-len(refs) :], strict=True):
            operands[i][...] = lax.stop_gradient(content)
        return outs[: -len(refs)]
    body, given = closure.body(operands)
    if effects.needs_tape(body):
        tracks = effects.record(*closure.body(lax.stop_gradient(operands)))
        return _trace_and_evaluate(lambda *xs: effects.play(body, tracks, xs), given)
    program = Program(
        closure.plain,
        closure.careful,
        len(operands),
        can_fail=inner.holds_derivative(body),
        has_refs=any(effects.is_ref_type(var.aval) for node in body.walk() for var in node.eqn.outvars),
        linearize=any(node.name in NEED_LINEARIZE for node in body.walk()),
        avals=tuple(jaxpr.out_avals),
    )
    return shortcut.call(program, operands)


def _trace_and_evaluate(fn: Flat, args: Sequence[jax.Array]) -> Arrays:
    return _evaluate(jax.make_jaxpr(fn)(*args), args)


def stabilize(fn: Callable[P, R]) -> Callable[P, R]:
    """Returns a function with the values of `fn` and with its singular and leaking derivatives repaired.

    Differentiate the result: `jax.grad(sn.stabilize(loss))`. Where JAX's derivative is finite, it stays as it
    is. Elsewhere it becomes the true derivative, which is found as a limit at nearby arguments. An operation
    that has no derivative, such as a norm at 0, gets a zero slope, and a branch that `where` discards adds
    nothing. Where `stabilize` cannot tell, the NaN stays. So do the derivative of a value that is not
    finite, and a gradient that truly overflows.

    Args:
      fn: any function that JAX can trace. It may take pytrees, non-arrays and NNX modules.

    Raises:
      TypeError: in a call, if `fn` is itself a derivative or a NumPyro model, returns nothing, or returns
        arrays inside an object that is not a pytree.

    Examples:
      >>> import jax, jax.numpy as jnp, stablenum as sn
      >>> def loss(x):
      ...     return jnp.where(x > 0, jnp.sqrt(x), x).sum()
      >>> x = jnp.array([-1.0, 4.0])
      >>> jax.grad(loss)(x).tolist(), jax.grad(sn.stabilize(loss))(x).tolist()
      ([nan, 0.25], [1.0, 0.25])
      >>> round(float(jax.grad(sn.stabilize(lambda x: jnp.cos(jnp.sqrt(x))))(0.0)), 4)
      -0.5
    """
    if not callable(fn):
        raise TypeError(
            f"Expected a function, and got {type(fn).__name__}. Write jax.grad(sn.stabilize(loss))."
        )

    @functools.wraps(fn, updated=())
    def stabilized(*args: P.args, **kwargs: P.kwargs) -> R:
        arguments, objects = flatten.gather(args, kwargs)
        # Only tracers need to be inputs. All else stays as concrete as `fn` may need it to be.
        layout, arrays = flatten.partition(arguments, lambda x: isinstance(x, jax.core.Tracer))
        recorded = _compat.recorded_numpyro_sites()
        jaxpr, (_, results) = jax.make_jaxpr(
            functools.partial(flatten.call_flat, fn, layout), return_shape=True
        )(arrays)
        misuse.check_results(results.layout, layout, _compat.recorded_numpyro_sites() > recorded)
        misuse.check_order(Body(jaxpr), arrays)
        with source_info_util.transform_name_stack(STABILIZE):
            return results.deliver(_evaluate(jaxpr, arrays), objects)

    return stabilized
