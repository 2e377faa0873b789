"""A primitive that flags arrays for the checker and compiles to nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval

from stablenum import _compat
from stablenum._tree import is_array, is_inexact, path_name

# A "watch" has one operand. The others have a boolean, then the arrays that explain it:
# a "stall" is a failure when the boolean holds, and a "skip" is of interest to `diagnose` alone.
Kind = Literal["watch", "stall", "skip"]

mark_p = core.Primitive("stablenum_mark")
mark_p.multiple_results = True
mark_p.def_impl(lambda *xs, **_: xs)
mark_p.def_abstract_eval(lambda *xs, **_: xs)
mlir.register_lowering(mark_p, lambda ctx, *xs, **_: xs)
ad.primitive_jvps[mark_p] = lambda xs, ts, **params: (mark_p.bind(*xs, **params), ts)
ad.primitive_transposes[mark_p] = lambda cts, *xs, **_: [
    ct if ad.is_undefined_primal(x) else None for ct, x in zip(cts, xs, strict=True)
]
batching.primitive_batchers[mark_p] = lambda xs, dims, **params: (mark_p.bind(*xs, **params), dims)
# Differentiation prunes equations whose results are unused. A mark has to outlive that.
partial_eval.dce_rules[mark_p] = lambda used, *rest: ([True] * len(used), _compat.pruned_equation(rest))


def mark(kind: Kind, name: str, arrays: Sequence[Any]) -> list[Any]:
    return mark_p.bind(*arrays, kind=kind, name=name)


def watch(tree: Any, name: str) -> Any:
    """Returns `tree`, and has `guard`, `checked` and `diagnose` check it like an output.

    Anywhere else it does nothing and costs nothing. Use what it returns: when JAX differentiates a `scan`, it
    drops code whose result is unused, and the watch with it.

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
