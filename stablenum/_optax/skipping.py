"""Transformations that keep a NaN out of the parameters."""

from __future__ import annotations

import collections
import functools
import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from stablenum._finite import count_nonfinite, saturating_add, widen
from stablenum._marks import mark
from stablenum._mesh import largest, manual_axes, vary
from stablenum._tree import inexact_leaves, is_inexact

STALL_MARK = "skip_nonfinite/stalled"
_LONGEST_WINDOW = 4096


class SkipNonfiniteState(NamedTuple):
    """The state of `skip_nonfinite`.

    Attributes:
      inner_state: the state of the wrapped transformation.
      total_skips: how many updates were skipped.
      consecutive_skips: how many of the latest updates in a row were.
      stalled: whether that is more than `patience`.
    """

    inner_state: Any
    total_skips: jax.Array
    consecutive_skips: jax.Array
    stalled: jax.Array


class ZeroNonfiniteState(NamedTuple):
    """The state of `zero_nonfinite`.

    Attributes:
      last_zeroed: how many elements the latest update lost.
      total_zeroed: how many all updates did. It stops at the largest int32.
    """

    last_zeroed: jax.Array
    total_zeroed: jax.Array


def _all(flags: list[jax.Array]) -> jax.Array:
    return functools.reduce(jnp.logical_and, flags, jnp.array(True))


def _accumulators(state: Any) -> list[optax.MultiStepsState]:
    def is_one(x: Any) -> bool:
        return isinstance(x, optax.MultiStepsState)

    return list(filter(is_one, jax.tree.leaves(state, is_leaf=is_one)))


class _Attempt:
    """One call of the inner transformation, and whether its results may be used."""

    def __init__(
        self, inner: Any, gradient: Any, state: Any, params: Any, extra_args: dict[str, Any]
    ) -> None:
        self._inner, self._gradient, self._old = inner, gradient, state
        self._params, self._extra_args = params, extra_args
        self.updates, self.state = inner.update(gradient, state, params, **extra_args)
        self.arrays = inexact_leaves((gradient, self.updates, self.state))

    def is_sound(self) -> jax.Array:
        """An infinity in the state is on purpose if it stood there at the start."""
        flags = [jnp.isfinite(widen(x)) for x in inexact_leaves((self._gradient, self.updates))]
        start = self._inner.init(self._gradient if self._params is None else self._params)
        initial = dict(jax.tree.leaves_with_path(start))
        for path, leaf in jax.tree.leaves_with_path(self.state):
            if is_inexact(leaf):
                x = widen(leaf)
                flags.append(jnp.isfinite(x))
                if path in initial and jnp.shape(initial[path]) == x.shape:
                    flags[-1] |= x == jnp.asarray(initial[path]).astype(x.dtype)
        # Flags of one shape are joined first, so that only booleans reach memory.
        groups = collections.defaultdict(list)
        for flag in flags:
            groups[flag.shape, jax.typeof(flag).sharding].append(flag)
        return _all([_all(group).all() for group in groups.values()])

    def window_closes_soundly(self, stalls: jax.Array | None) -> jax.Array:
        """Tells whether `optax.MultiSteps` can finish its window with what it has now accumulated.

        It hides the inner update until the window ends, too late to take a huge gradient out again,
        and every later attempt would then be skipped. So this plays the window out with zeros.
        """
        before = _accumulators(self._old)
        sums = inexact_leaves([window.acc_grads for window in _accumulators(self.state)])
        modest = _all([(abs(widen(x)) < float(jnp.finfo(x.dtype).max) ** 0.25).all() for x in sums])
        zeros, params = lax.stop_gradient((optax.tree.zeros_like(self._gradient), self._params))

        def is_open(carry: Any) -> jax.Array:
            sound, rounds, state = carry
            pairs = zip(before, _accumulators(state), strict=True)
            closed = _all([(old.gradient_step != new.gradient_step).all() for old, new in pairs])
            return _agreed(sound) & ~_agreed(modest | closed) & (rounds < _LONGEST_WINDOW)

        def advance(carry: Any) -> Any:
            _, rounds, state = carry
            attempt = _Attempt(self._inner, zeros, state, params, self._extra_args)
            sound = attempt.is_sound()
            attempt.explain(~sound, stalls)
            return vary(sound), rounds + 1, vary(optax.tree.cast_like(attempt.state, state))

        return lax.while_loop(
            is_open, advance, (vary(jnp.array(True)), 0, vary(lax.stop_gradient(self.state)))
        )[0]

    def explain(self, skipped: jax.Array, stalls: jax.Array | None) -> None:
        """Points the checker at the arrays behind a skip. This compiles to nothing."""
        mark("skip", "skip_nonfinite/skipped", [skipped, *self.arrays])
        if stalls is not None:
            mark("stall", STALL_MARK, [skipped & stalls, *self.arrays])


def _agreed(flag: jax.Array) -> jax.Array:
    """Returns whether `flag` holds on every replica."""
    return largest((~flag).astype(jnp.int32), manual_axes()) == 0


def skip_nonfinite(inner: Any, *, patience: int | None = None) -> optax.GradientTransformationExtraArgs:
    """Wraps an optimizer so that a step which would spoil it changes nothing.

    If the gradient, or the update or state that `inner` makes of it, is not finite, the update is zero
    and the inner state stays. Unlike `optax.apply_if_finite` it catches a finite gradient that overflows
    Adam's second moment, and it never applies a bad update. Under `shard_map` and `pmap`, all replicas
    skip if one does. Put it outside `optax.MultiSteps`, whose accumulator would otherwise keep the NaN.

    Args:
      inner: any Optax transformation, or an `optax.MultiSteps`.
      patience: after more than this many skips in a row the state is `stalled`, and `guard` and `checked`
        report a failure with its origin. None never stalls.

    Examples:
      >>> import jax.numpy as jnp, optax, stablenum as sn
      >>> tx, params = sn.skip_nonfinite(optax.adam(0.1)), jnp.ones(2)
      >>> updates, state = tx.update(jnp.array([1.0, jnp.nan]), tx.init(params), params)
      >>> updates.tolist(), int(sn.health(state)["skip_nonfinite/total_skips"])
      ([0.0, 0.0], 1)
    """
    if not (hasattr(inner, "init") and hasattr(inner, "update")):
        name = getattr(inner, "__name__", None)
        advice = (
            f"Call it first: sn.skip_nonfinite({name}(1e-3))."
            if name
            else "Pass one such as optax.adam(1e-3)."
        )
        raise TypeError(
            f"`inner` must be an Optax transformation, not {name or type(inner).__name__}. {advice}"
        )
    valid = isinstance(patience, (jax.Array, type(None))) or (
        isinstance(patience, numbers.Integral) and patience >= 0
    )
    if not valid:
        raise ValueError(f"`patience` must be None or a whole number that is 0 or more, not {patience!r}.")
    inner = inner.gradient_transformation() if isinstance(inner, optax.MultiSteps) else inner
    inner = optax.with_extra_args_support(inner)

    def init(params: Any) -> SkipNonfiniteState:
        return SkipNonfiniteState(
            inner.init(params), jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32), jnp.array(False)
        )

    def update(updates: Any, state: SkipNonfiniteState, params: Any = None, **extra_args: Any) -> Any:
        attempt = _Attempt(inner, updates, state.inner_state, params, extra_args)
        stalls = None if patience is None else state.consecutive_skips >= patience
        sound = attempt.is_sound()
        attempt.explain(~sound, stalls)
        if _accumulators(attempt.state):
            sound &= attempt.window_closes_soundly(stalls)
        sound = _agreed(sound)

        def choose(new: Any, old: Any) -> jax.Array:
            return jnp.where(
                sound, new, old.astype(new.dtype) if is_inexact(new) and is_inexact(old) else old
            )

        run = jnp.where(sound, 0, optax.safe_increment(state.consecutive_skips))
        return jax.tree.map(lambda x: choose(x, jnp.zeros_like(x)), attempt.updates), SkipNonfiniteState(
            inner_state=jax.tree.map(choose, attempt.state, state.inner_state),
            total_skips=jnp.where(sound, state.total_skips, optax.safe_increment(state.total_skips)),
            consecutive_skips=run,
            stalled=jnp.zeros_like(sound) if stalls is None else stalls & ~sound,
        )

    return optax.GradientTransformationExtraArgs(init, update)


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

    def init(params: Any) -> ZeroNonfiniteState:
        return ZeroNonfiniteState(jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32))

    def update(updates: Any, state: ZeroNonfiniteState, params: Any = None, **extra_args: Any) -> Any:
        def clean(x: Any) -> Any:
            return jnp.where(jnp.isfinite(widen(x)), x, jnp.zeros_like(x)) if is_inexact(x) else x

        zeroed = functools.reduce(saturating_add, map(count_nonfinite, inexact_leaves(updates)), jnp.int32(0))
        return jax.tree.map(clean, updates), ZeroNonfiniteState(
            zeroed, saturating_add(state.total_zeroed, zeroed)
        )

    return optax.GradientTransformationExtraArgs(init, update)
