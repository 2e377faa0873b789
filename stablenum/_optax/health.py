"""Gradient statistics that live in the optimizer's state, and a flat view of them for a logger."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from stablenum._finite import count_nonfinite, saturating_add
from stablenum._optax.clipping import scaled_norm, working
from stablenum._optax.skipping import SkipNonfiniteState, ZeroNonfiniteState
from stablenum._tree import named_leaves


class HealthState(NamedTuple):
    """The state of `record_health`. It holds only arrays, so the name and the paths are dictionary keys.

    Attributes:
      records: one entry, from the name to the counters `steps`, `first_bad_step` and `first_bad_leaf`.
      leaves: from each leaf's path to its `norm`, `max_abs` and `nonfinite`.
    """

    records: dict[str, dict[str, jax.Array]]
    leaves: Any


def _paths(tree: Any) -> dict[str, Any]:
    return {path.removeprefix("./") if path != "." else "value": x for path, x in named_leaves(tree, ".")}


def _float32(x: jax.Array) -> jax.Array:
    return jnp.minimum(x, float(jnp.finfo(jnp.float32).max)).astype(jnp.float32)


def _measure(x: Any) -> dict[str, jax.Array]:
    """Sizes are those of the finite elements, so that this state never sets off `guard` by itself."""
    x = working(x if jnp.issubdtype(x.dtype, jnp.inexact) else jnp.zeros(()))
    finite = jnp.where(jnp.isfinite(x), x, 0)
    unit, norm = scaled_norm([finite])
    largest = jnp.max(abs(finite), initial=0)
    return {"norm": _float32(unit * norm), "max_abs": _float32(largest), "nonfinite": count_nonfinite(x)}


def record_health(name: str) -> optax.GradientTransformationExtraArgs:
    """Passes the updates through, and records their sizes at this place in the chain.

    For each leaf it keeps the norm and the largest magnitude of the finite elements, and the count of the
    others. It also keeps the first step and leaf that were not finite. Read them with `health`. Put it
    before `skip_nonfinite`, not inside, where a skip would undo the record.

    Args:
      name: the prefix of its keys in `health`.

    Examples:
      >>> import jax.numpy as jnp, stablenum as sn
      >>> tx, gradient = sn.record_health("grads"), {"w": jnp.array([3.0, 4.0, jnp.nan])}
      >>> metrics = sn.health(tx.update(gradient, tx.init(gradient))[1])
      >>> round(float(metrics["grads/w/norm"]), 3), int(metrics["grads/first_bad_step"])
      (5.0, 0)
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f"`name` must be a non-empty string, not {name!r}. Write sn.record_health('grads').")

    def init(params: Any) -> HealthState:
        counters = {"steps": 0, "first_bad_step": -1, "first_bad_leaf": -1}
        # `optax.tree_map_params` passes a placeholder with no leaves, and takes the resulting state for a
        # prefix of the real one. Nothing here has a parameter's shape, so one leaf must stand for it all.
        leaves = {path: _blank() for path in _paths(params)} or _blank()["norm"]
        return HealthState({name: {key: jnp.full((), x, jnp.int32) for key, x in counters.items()}}, leaves)

    def update(updates: Any, state: HealthState, params: Any = None, **extra_args: Any) -> Any:
        leaves = {
            path: _measure(jnp.asarray(x) if not hasattr(x, "dtype") else x)
            for path, x in _paths(updates).items()
        }
        old = state.records[name]
        bad = jnp.stack([*(leaves[path]["nonfinite"] > 0 for path in sorted(leaves)), jnp.array(False)])
        first = bad.any() & (old["first_bad_step"] < 0)
        counters = {
            "steps": optax.safe_increment(old["steps"]),
            "first_bad_step": jnp.where(first, old["steps"], old["first_bad_step"]),
            "first_bad_leaf": jnp.where(first, jnp.argmax(bad).astype(jnp.int32), old["first_bad_leaf"]),
        }
        return updates, HealthState({name: counters}, leaves or state.leaves)

    return optax.GradientTransformationExtraArgs(init, update)


def _blank() -> dict[str, jax.Array]:
    zero = {"norm": jnp.float32, "max_abs": jnp.float32, "nonfinite": jnp.int32}
    return {key: jnp.zeros((), dtype) for key, dtype in zero.items()}


def _ours(tree: Any) -> Iterator[Any]:
    kinds = (HealthState, SkipNonfiniteState, ZeroNonfiniteState)
    for node in jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, kinds)):
        if isinstance(node, kinds):
            yield node
        if isinstance(node, SkipNonfiniteState):
            yield from _ours(node.inner_state)


def _unwrapped(x: Any) -> jax.Array:
    """NNX wraps each array of an optimizer's state in a variable."""
    return jnp.asarray(jax.tree.leaves(x)[0])


def _metrics(state: Any) -> tuple[str, dict[str, jax.Array]]:
    if not isinstance(state, HealthState):
        name = "skip_nonfinite" if isinstance(state, SkipNonfiniteState) else "zero_nonfinite"
        return name, {key: _unwrapped(x) for key, x in state._asdict().items() if key != "inner_state"}
    ((name, counters),) = state.records.items()
    metrics = {key: _unwrapped(x) for key, x in counters.items()}
    paths = state.leaves if isinstance(state.leaves, dict) else {}
    leaves = [(path, {key: _unwrapped(x) for key, x in state.leaves[path].items()}) for path in sorted(paths)]
    if leaves:
        metrics["norm"] = _float32(jnp.multiply(*scaled_norm([leaf["norm"] for _, leaf in leaves])))
        metrics["max_abs"] = jnp.stack([leaf["max_abs"] for _, leaf in leaves]).max(0)
        metrics["nonfinite"] = functools.reduce(saturating_add, [leaf["nonfinite"] for _, leaf in leaves])
    for number, (path, leaf) in enumerate(leaves):
        leaf["first_bad"] = metrics["first_bad_leaf"] == number
        metrics.update({f"{path}/{key}": x for key, x in leaf.items()})
    return name, metrics


def health(opt_state: Any) -> dict[str, jax.Array]:
    """Returns what stablenum's transformations have recorded, as flat scalars for a metrics logger.

    It finds them at any depth, and works inside `jax.jit`. Keys start with the name given to
    `record_health`, or with `skip_nonfinite` or `zero_nonfinite`. A repeated name gets `_2`, `_3` and so on.

    Args:
      opt_state: an optimizer's state, or anything that holds one: a `TrainState`, an `nnx.Optimizer`.

    Examples:
      >>> import jax.numpy as jnp, optax, stablenum as sn
      >>> state = optax.chain(sn.zero_nonfinite(), optax.sgd(0.1)).init(jnp.ones(2))
      >>> sorted(sn.health(state))
      ['zero_nonfinite/last_zeroed', 'zero_nonfinite/total_zeroed']
    """
    if isinstance(opt_state, optax.GradientTransformation):
        raise TypeError(
            "`health` reads an optimizer's state, not the optimizer. Pass what tx.init or tx.update returned."
        )
    flat: dict[str, jax.Array] = {}
    seen: collections.Counter[str] = collections.Counter()
    for name, metrics in map(_metrics, _ours(opt_state)):
        seen[name] += 1
        prefix = name if seen[name] == 1 else f"{name}_{seen[name]}"
        flat.update({f"{prefix}/{key}": x for key, x in metrics.items()})
    return flat
