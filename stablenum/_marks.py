"""A primitive that flags arrays for the checker and compiles to nothing."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval

from stablenum import _compat
from stablenum._tree import is_array, is_inexact, path_name

# A "watch" has one operand. The others have a boolean, then the arrays that explain it:
# a "stall" is a failure when the boolean holds, and a "skip" is of interest to `diagnose` alone.
Kind = Literal["watch", "stall", "skip"]

_is_checking = contextvars.ContextVar("is_checking", default=False)

mark_p = core.Primitive("stablenum_mark")
mark_p.multiple_results = True
mark_p.def_impl(lambda *xs, **_: xs)
mark_p.def_effectful_abstract_eval(
    lambda *xs, pinned, **_: (xs, _compat.harmless_effects() if pinned else set())
)
mlir.register_lowering(mark_p, lambda ctx, *xs, **_: xs)
ad.primitive_jvps[mark_p] = lambda xs, ts, **params: (mark_p.bind(*xs, **params), ts)
ad.primitive_transposes[mark_p] = lambda cts, *xs, **_: [
    ct if ad.is_undefined_primal(x) else None for ct, x in zip(cts, xs, strict=True)
]
batching.primitive_batchers[mark_p] = lambda xs, dims, **params: (mark_p.bind(*xs, **params), dims)
# Differentiation prunes equations whose results are unused. A mark has to outlive that.
partial_eval.dce_rules[mark_p] = lambda used, *rest: ([True] * len(used), _compat.pruned_equation(rest))


def _partial_eval_mark(trace: Any, *tracers: Any, **params: Any) -> list[Any]:
    """When JAX differentiates a `scan` it traces the body again, and keeps only what a result needs."""
    outs = trace.default_process_primitive(mark_p, tracers, params)
    _compat.keep_unused(trace, outs[0])
    return outs


partial_eval.custom_partial_eval_rules[mark_p] = _partial_eval_mark


def mark(kind: Kind, name: str, arrays: Sequence[Any]) -> list[Any]:
    return mark_p.bind(*arrays, kind=kind, name=name, pinned=kind == "watch" and _is_checking.get())


@contextlib.contextmanager
def pinning_watches() -> Iterator[None]:
    """Gives each watch that is traced meanwhile an effect, so that JAX keeps the calls and loops around it.

    An effect takes a jitted function off JAX's fast dispatch, so a watch has none in other traces.
    """
    token = _is_checking.set(True)
    try:
        yield
    finally:
        _is_checking.reset(token)


def watch(tree: Any, name: str) -> Any:
    """Returns `tree`, and has `guard`, `checked` and `diagnose` check it like an output.

    Anywhere else it does nothing and costs nothing.

    Args:
      tree: any pytree. Its float and complex arrays are checked.
      name: what reports call it. Its paths are `watch/<name>/...`.

    Examples:
      >>> import jax.numpy as jnp, stablenum as sn
      >>> def predict(x):
      ...     return jnp.argmax(sn.watch(jnp.log(x), "logits"))
      >>> sn.diagnose(predict, jnp.array([1.0, -1.0])).outputs
      ('watch/logits',)
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f"`name` must be a non-empty string, not {name!r}. Write sn.watch(tree, 'name').")

    def watched(path: Any, x: Any) -> Any:
        if not (is_array(x) and is_inexact(x)):
            return x
        (marked,) = mark("watch", path_name(f"watch/{name}", path), [x])
        return marked if isinstance(marked, jax.core.Tracer) else x

    return jax.tree.map_with_path(watched, tree)
