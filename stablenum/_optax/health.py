"""Gradient statistics that live in the optimizer's state, and a flat view of them for a logger."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from stablenum._finite import count_nonfinite
from stablenum._optax.sizes import scale_for, scaled_norm, total_count, working
from stablenum._optax.skipping import SkipNonfiniteState, ZeroNonfiniteState
from stablenum._optax.spikes import SkipSpikesState
from stablenum._tree import is_inexact, named_leaves


class HealthState(NamedTuple):
    """The state of `record_health`. It holds only arrays, so the name and the paths are dictionary keys.

    Attributes:
      records: one entry, from the name to the counters `steps`, `first_bad_step` and `first_bad_leaf`.
      leaves: from each leaf's path to its `norm`, `max_abs` and `nonfinite`.
    """

    records: dict[str, dict[str, jax.Array]]
    leaves: Any


def _by_path(tree: optax.Updates) -> dict[str, list[Any]]:
    """Leaves can share a path, as those of `{"a/b": x, "a": {"b": y}}` do. They are measured together."""
    groups = collections.defaultdict(list)
    for path, x in named_leaves(tree, "."):
        groups["value" if path == "." else path.removeprefix("./")].append(x)
    return groups


def _float32(x: jax.Array) -> jax.Array:
    return jnp.minimum(x, float(jnp.finfo(jnp.float32).max)).astype(jnp.float32)


@jax.jit  # Leaves of one shape then share a trace.
def _measure(leaves: list[jax.Array]) -> dict[str, jax.Array]:
    """Sizes are those of the finite elements, so that this state never makes `guard` raise by itself."""
    arrays = [working(x if is_inexact(x) else jnp.zeros(())) for x in leaves]
    finite = [jnp.where(jnp.isfinite(x), x, 0) for x in arrays]
    scale, norm = scaled_norm(finite)
    return {
        "norm": _float32(norm / scale),
        "max_abs": jnp.stack([_float32(jnp.max(abs(x), initial=0)) for x in finite]).max(),
        "nonfinite": total_count([count_nonfinite(x) for x in arrays]),
    }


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

    def init(params: optax.Params) -> HealthState:
        counters = {"steps": 0, "first_bad_step": -1, "first_bad_leaf": -1}
        # `optax.tree_map_params` passes a placeholder with no leaves, and takes the resulting state for a
        # prefix of the real one. Nothing here has a parameter's shape, so one leaf must stand for it all.
        leaves = {path: _blank() for path in _by_path(params)} or _blank()["norm"]
        return HealthState({name: {key: jnp.full((), x, jnp.int32) for key, x in counters.items()}}, leaves)

    def update(
        updates: optax.Updates, state: HealthState, params: optax.Params | None = None, **extra_args: Any
    ) -> tuple[optax.Updates, HealthState]:
        # The gradient of an integer has the dtype float0, which `jit` does not take.
        leaves = {
            path: _measure([x for x in group if jnp.result_type(x) != jax.dtypes.float0] or [0.0])
            for path, group in _by_path(updates).items()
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


_PREFIXES = {
    SkipNonfiniteState: "skip_nonfinite",
    SkipSpikesState: "skip_spikes",
    ZeroNonfiniteState: "zero_nonfinite",
}
_NOT_METRICS = ("inner_state", "log_norms", "norms_seen")


def _our_states(tree: object) -> Iterator[Any]:
    kinds = (HealthState, *_PREFIXES)
    for node in jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, kinds)):
        if isinstance(node, kinds):
            yield node
            yield from _our_states(getattr(node, "inner_state", None))


def _unwrapped(x: Any) -> jax.Array:
    """NNX wraps each array of an optimizer's state in a variable."""
    return jnp.asarray(jax.tree.leaves(x)[0])


def _metrics(state: Any, with_leaves: bool) -> tuple[str, dict[str, jax.Array]]:
    """After `pmap` or `vmap` each array of a state has leading axes, and so has each metric."""
    if not isinstance(state, HealthState):
        fields = state._asdict()
        return _PREFIXES[type(state)], {
            key: _unwrapped(fields[key]) for key in fields if key not in _NOT_METRICS
        }
    ((name, counters),) = state.records.items()
    metrics = {key: _unwrapped(x) for key, x in counters.items()}
    paths = sorted(state.leaves) if isinstance(state.leaves, dict) else []
    leaves = [{key: _unwrapped(x) for key, x in state.leaves[path].items()} for path in paths]
    if leaves:
        norms = jnp.stack([leaf["norm"] for leaf in leaves], -1)
        scale = scale_for(norms.max(-1))
        metrics["norm"] = _float32(jnp.linalg.norm(norms * scale[..., None], axis=-1) / scale)
        metrics["max_abs"] = jnp.stack([leaf["max_abs"] for leaf in leaves]).max(0)
        metrics["nonfinite"] = total_count([leaf["nonfinite"] for leaf in leaves])
    if with_leaves:
        for number, (path, leaf) in enumerate(zip(paths, leaves, strict=True)):
            leaf["first_bad"] = metrics["first_bad_leaf"] == number
            metrics.update({f"{path}/{key}": x for key, x in leaf.items()})
    return name, metrics


def health(opt_state: optax.OptState, leaves: bool = True) -> dict[str, jax.Array]:
    """Returns what stablenum's transformations have recorded, as flat scalars for a metrics logger.

    It finds them at any depth, and works inside `jax.jit`. Keys start with the name given to
    `record_health`, or with `skip_nonfinite`, `skip_spikes` or `zero_nonfinite`. A repeated name gets `_2`,
    `_3` and so on.

    Args:
      opt_state: an optimizer's state, or anything that holds one: a `TrainState`, an `nnx.Optimizer`.
      leaves: whether to include the keys that `record_health` has for each leaf. False gives only totals.

    Examples:
      >>> import jax.numpy as jnp, optax, stablenum as sn
      >>> state = optax.chain(sn.zero_nonfinite(), optax.sgd(0.1)).init(jnp.ones(2))
      >>> sorted(sn.health(state))
      ['zero_nonfinite/last_zeroed', 'zero_nonfinite/total_zeroed']
    """
    if isinstance(opt_state, (optax.GradientTransformation, optax.MultiSteps)):
        raise TypeError(
            "`health` reads an optimizer's state, not the optimizer. Pass what tx.init or tx.update returned."
        )
    if not isinstance(leaves, bool):
        raise TypeError(f"`leaves` must be True or False, not {leaves!r}.")
    flat: dict[str, jax.Array] = {}
    for state in _our_states(opt_state):
        name, metrics = _metrics(state, leaves)
        prefixes = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
        prefix = next(p for p in prefixes if not any(f"{p}/{key}" in flat for key in metrics))
        flat.update({f"{prefix}/{key}": x for key, x in metrics.items()})
    return flat
