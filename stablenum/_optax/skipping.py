"""Transformations that keep a NaN out of the parameters."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from stablenum._finite import count_nonfinite, saturating_add, widen
from stablenum._marks import mark
from stablenum._optax.attempt import Attempt, computed_once, on_all_replicas
from stablenum._optax.options import as_transformation, check_patience
from stablenum._optax.sizes import as_arrays, total_count
from stablenum._tree import inexact_leaves, is_inexact


class SkipNonfiniteState(NamedTuple):
    """The state of `skip_nonfinite`.

    Attributes:
      inner_state: the state of the wrapped transformation.
      total_skips: how many updates were skipped.
      consecutive_skips: how many of the latest updates in a row were.
      stalled: whether that is more than `patience`.
    """

    inner_state: optax.OptState
    total_skips: jax.Array
    consecutive_skips: jax.Array
    stalled: jax.Array


class ZeroNonfiniteState(NamedTuple):
    """The state of `zero_nonfinite`.

    Attributes:
      last_zeroed: how many elements of the latest update were set to zero.
      total_zeroed: how many were in all updates. It stops at the largest int32.
    """

    last_zeroed: jax.Array
    total_zeroed: jax.Array


def initial_skips(inner_state: optax.OptState) -> SkipNonfiniteState:
    return SkipNonfiniteState(
        inner_state, jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32), jnp.array(False)
    )


def apply_or_skip(
    name: str, attempt: Attempt, state: SkipNonfiniteState, patience: int | None, is_spike: jax.Array | bool
) -> tuple[optax.Updates, SkipNonfiniteState, jax.Array]:
    """Returns the results of `attempt`, or zeros and the old state, and whether those results were finite.

    `name` is the prefix under which reports list a stall.
    """
    if isinstance(patience, int):
        patience = min(patience, jnp.iinfo(jnp.int32).max)  # Where the count stops.
    is_out_of_patience = False if patience is None else state.consecutive_skips >= patience

    def leave_marks(has_failed: jax.Array, arrays: list[jax.Array]) -> None:
        mark("skip", f"{name}/skipped", [has_failed, *arrays])
        if patience is not None:
            mark("stall", f"{name}/stalled", [has_failed & is_out_of_patience, *arrays])

    is_finite = on_all_replicas(attempt.is_usable(leave_marks))
    skips = computed_once(~is_finite | is_spike)

    def choose(new: jax.Array, old: jax.Array) -> jax.Array:
        return jnp.where(skips, old.astype(new.dtype) if is_inexact(new) and is_inexact(old) else old, new)

    new_state = SkipNonfiniteState(
        inner_state=jax.tree.map(choose, attempt.state, state.inner_state),
        total_skips=jnp.where(skips, optax.safe_increment(state.total_skips), state.total_skips),
        consecutive_skips=jnp.where(skips, optax.safe_increment(state.consecutive_skips), 0),
        stalled=~is_finite & is_out_of_patience,
    )
    return jax.tree.map(lambda x: choose(x, jnp.zeros_like(x)), attempt.updates), new_state, is_finite


def skip_nonfinite(
    inner: optax.GradientTransformation | optax.MultiSteps, *, patience: int | None = 100
) -> optax.GradientTransformationExtraArgs:
    """Wraps an optimizer so that an update which is not finite changes nothing.

    It checks the gradient, the update and the new state of `inner`, and the new parameters if `update` is
    given the old ones. If any is not finite, the update is zero and the inner state stays as it was. Unlike
    `optax.apply_if_finite` it catches a finite gradient that overflows Adam's second moment, and it never
    applies a bad update. Under `shard_map` and `pmap`, all replicas skip if one does.

    Wrap the whole optimizer, including `optax.MultiSteps`, whose accumulator would keep a NaN for ever.

    Args:
      inner: any Optax transformation, or an `optax.MultiSteps`.
      patience: after more than this many skips in a row the state is `stalled`, and `guard` and `checked`
        report a failure with its origin. With None it never stalls.

    Examples:
      >>> import jax.numpy as jnp, optax, stablenum as sn
      >>> tx, params = sn.skip_nonfinite(optax.adam(0.1)), jnp.ones(2)
      >>> updates, state = tx.update(jnp.array([1.0, jnp.nan]), tx.init(params), params)
      >>> updates.tolist(), int(sn.health(state)["skip_nonfinite/total_skips"])
      ([0.0, 0.0], 1)
    """
    tx = as_transformation(inner, "skip_nonfinite")
    check_patience(patience)

    def update(
        updates: optax.Updates,
        state: SkipNonfiniteState,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, SkipNonfiniteState]:
        attempt = Attempt(tx, as_arrays(updates), state.inner_state, params, extra_args)
        return apply_or_skip("skip_nonfinite", attempt, state, patience, is_spike=False)[:2]

    return optax.GradientTransformationExtraArgs(lambda params: initial_skips(tx.init(params)), update)


def zero_nonfinite() -> optax.GradientTransformationExtraArgs:
    """Sets the NaN and infinite elements of the updates to zero, and counts them.

    `optax.zero_nans` lets infinities through. Neither repairs a gradient: see `stabilize` for that.

    Examples:
      >>> import jax.numpy as jnp, stablenum as sn
      >>> tx, gradient = sn.zero_nonfinite(), jnp.array([1.0, jnp.nan, -jnp.inf])
      >>> updates, state = tx.update(gradient, tx.init(gradient))
      >>> updates.tolist(), int(state.last_zeroed)
      ([1.0, 0.0, 0.0], 2)
    """

    def init(params: optax.Params) -> ZeroNonfiniteState:
        return ZeroNonfiniteState(jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32))

    def update(
        updates: optax.Updates,
        state: ZeroNonfiniteState,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, ZeroNonfiniteState]:
        def clean(x: Any) -> Any:
            return jnp.where(jnp.isfinite(widen(x)), x, jnp.zeros_like(x)) if is_inexact(x) else x

        updates = as_arrays(updates)
        zeroed = total_count([count_nonfinite(x) for x in inexact_leaves(updates)])
        return jax.tree.map(clean, updates), ZeroNonfiniteState(
            zeroed, saturating_add(state.total_zeroed, zeroed)
        )

    return optax.GradientTransformationExtraArgs(init, update)
