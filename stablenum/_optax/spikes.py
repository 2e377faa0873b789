"""Skips an update whose gradient is far larger than the recent ones.

The rule is a robust z-score of the logarithm of the gradient's norm. The median stands in for the mean, and
the median absolute deviation for the standard deviation. Neither moves when a few norms are huge, so skipped
norms can enter the window too, and that is how a lasting change comes to be accepted.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from stablenum._mesh import largest, manual_axes
from stablenum._optax.attempt import Attempt
from stablenum._optax.options import as_transformation, check_number, check_patience
from stablenum._optax.sizes import as_arrays, real_parts, scale_for, sum_of_squares
from stablenum._optax.skipping import SkipNonfiniteState, apply_or_skip, initial_skips
from stablenum._tree import inexact_leaves

# For normal samples, the standard deviation is this many times the median absolute deviation.
_NORMAL_CONSISTENCY = 1.4826
# A full-batch gradient, or one that is already clipped, has almost the same norm in every step. With this
# floor under the deviation, a spike is at least exp(6 * 0.1) = 1.8 times the median at the default threshold.
_LEAST_DEVIATION = 0.1
# Six deviations estimated from 8 normal samples are exceeded by 1 in 200 others, and from 16 by 1 in 2,000.
_FEWEST_NORMS = 16
# The median follows a lasting change after half a window. A longer window waits no more than the default one
# does, or a window of 2,000 would stop a run from learning for 1,000 steps.
_LONGEST_WAIT = 64


class SkipSpikesState(NamedTuple):
    """The state of `skip_spikes`.

    Attributes:
      inner_state: the state of the wrapped transformation.
      total_skips: how many updates were skipped, as spikes or because they were not finite.
      consecutive_skips: how many of the latest updates in a row were.
      stalled: whether that is more than `patience`, and the latest was not finite.
      total_spikes: how many of the skipped updates were finite spikes.
      deviations: by how many the latest norm was above the median, or 0 if it was not compared.
      log_norms: the logarithms of the latest norms, the newest first.
      norms_seen: how many entries of `log_norms` are filled.
    """

    inner_state: optax.OptState
    total_skips: jax.Array
    consecutive_skips: jax.Array
    stalled: jax.Array
    total_spikes: jax.Array
    deviations: jax.Array
    log_norms: jax.Array
    norms_seen: jax.Array


def _log_norm(gradient: optax.Updates, usual: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the logarithm of the largest norm among the replicas, and whether that norm is above zero.

    The gradient is read once, in units of the usual norm, whose logarithm is `usual`. A sum of squares that
    overflows even so is a spike whatever its size, so the largest float stands in for it.
    """
    parts = real_parts(lax.stop_gradient(inexact_leaves(gradient)))
    dtype = parts[0].dtype
    scale = scale_for(jnp.exp(jnp.minimum(usual.astype(dtype), math.log(jnp.finfo(dtype).max) - 1)))
    total = sum_of_squares(parts, scale)
    total = largest(jnp.where(jnp.isfinite(total), total, jnp.finfo(dtype).max), manual_axes())
    log_norm = jnp.log(jnp.where(total > 0, total, 1)) / 2 - jnp.log(scale)
    return log_norm.astype(usual.dtype), total > 0


def _median(values: jax.Array, count: jax.Array) -> jax.Array:
    """Returns the median of the first `count` values."""
    is_filled = jnp.arange(values.size, dtype=count.dtype) < count
    ordered = jnp.sort(jnp.where(is_filled, values, values.max()))
    return (ordered[jnp.maximum(count - 1, 0) // 2] + ordered[count // 2]) / 2


def _deviations(log_norm: jax.Array, recent: jax.Array, count: jax.Array, median: jax.Array) -> jax.Array:
    deviation = jnp.maximum(_NORMAL_CONSISTENCY * _median(abs(recent - median), count), _LEAST_DEVIATION)
    # If even the least of the latest norms is above the median, the level has risen.
    level = jnp.where(count > _LONGEST_WAIT, jnp.maximum(median, recent[:_LONGEST_WAIT].min()), median)
    return (log_norm - level) / deviation


def skip_spikes(
    inner: optax.GradientTransformation | optax.MultiSteps,
    *,
    threshold: float = 6.0,
    window: int = 128,
    patience: int | None = 100,
) -> optax.GradientTransformationExtraArgs:
    """Wraps an optimizer so that an update changes nothing if its gradient is a spike or is not finite.

    It does all that `skip_nonfinite` does. It also skips an update whose gradient norm is over `threshold`
    deviations above those of the last `window` steps. The statistics are medians of the norm's logarithm, so
    a huge norm does not hide the next spike. A lasting change is accepted after half a window, and after 64
    steps at most. The first 16 updates are never spikes. Under `shard_map` and `pmap` the largest norm among
    the replicas counts, so they all decide alike.

    Args:
      inner: any Optax transformation, or an `optax.MultiSteps`. Clip inside it, since a norm that is already
        clipped shows no spike.
      threshold: how many deviations make a spike. For normal samples they are standard deviations.
      window: how many norms to compare with. It sets the size of the state.
      patience: after more than this many skips in a row, an update that is not finite makes the state
        `stalled`, and `guard` and `checked` report a failure. Spikes alone never do, since a run of them ends
        by being accepted. With None it never stalls.

    Examples:
      >>> import jax, jax.numpy as jnp, optax, stablenum as sn
      >>> tx = sn.skip_spikes(optax.sgd(1.0))
      >>> update, state = jax.jit(tx.update), tx.init(jnp.zeros(2))
      >>> for size in [1.0, 1.2, 0.9] * 10 + [500.0]:
      ...     updates, state = update(jnp.full(2, size), state)
      >>> updates.tolist(), int(sn.health(state)["skip_spikes/total_skips"])
      ([0.0, 0.0], 1)
    """
    tx = as_transformation(inner, "skip_spikes")
    check_number("threshold", threshold, lambda x: 0 < x < math.inf, "a finite number above 0")
    check_number("window", window, lambda n: n >= 2, "a whole number that is 2 or more", whole=True)
    check_patience(patience)

    def init(params: optax.Params) -> SkipSpikesState:
        if isinstance(window, jax.core.Tracer):
            raise TypeError(
                "`window` sets the size of the state, so it cannot be traced. "
                "Pass static_args='window' to optax.inject_hyperparams."
            )
        return SkipSpikesState(
            *initial_skips(tx.init(params)),
            total_spikes=jnp.zeros((), jnp.int32),
            deviations=jnp.zeros((), jnp.float32),
            log_norms=jnp.zeros(int(window), jnp.float32),
            norms_seen=jnp.zeros((), jnp.int32),
        )

    def update(
        updates: optax.Updates, state: SkipSpikesState, params: optax.Params | None = None, **extra_args: Any
    ) -> tuple[optax.Updates, SkipSpikesState]:
        recent, seen = jnp.asarray(state.log_norms), jnp.asarray(state.norms_seen)
        updates, median = as_arrays(updates), _median(recent, seen)
        log_norm, is_nonzero = _log_norm(updates, median)
        is_compared = is_nonzero & (seen >= min(_FEWEST_NORMS, recent.size))
        deviations = jnp.where(is_compared, _deviations(log_norm, recent, seen, median), 0)
        is_spike = deviations > jnp.asarray(threshold, deviations.dtype)
        attempt = Attempt(tx, updates, state.inner_state, params, extra_args)
        updates, skips, is_finite = apply_or_skip(
            "skip_spikes", attempt, SkipNonfiniteState(*state[:4]), patience, is_spike
        )
        # If zeros were recorded, a run whose gradient is mostly zero would skip all the other steps.
        records = is_finite & is_nonzero
        return updates, SkipSpikesState(
            *skips,
            total_spikes=jnp.where(
                is_spike & is_finite, optax.safe_increment(state.total_spikes), state.total_spikes
            ),
            deviations=jnp.where(is_finite, deviations, 0),
            log_norms=jnp.where(records, jnp.append(log_norm, recent[:-1]), recent),
            norms_seen=jnp.where(records, jnp.minimum(seen + 1, recent.size), seen),
        )

    return optax.GradientTransformationExtraArgs(init, update)
