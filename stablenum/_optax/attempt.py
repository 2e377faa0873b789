"""Runs the wrapped optimizer once, and finds out whether its results are finite."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from stablenum._finite import widen
from stablenum._mesh import largest, manual_axes, spread_like, vary
from stablenum._tree import inexact_leaves, is_inexact

# Ends the look-ahead if a `should_skip_update_fn` keeps the window of `optax.MultiSteps` from ever closing.
_LONGEST_WINDOW = 4096

# Is told of each check: whether it failed, and the arrays that it looked at.
OnCheck = Callable[[jax.Array, list[jax.Array]], None]


class Attempt:
    """One call of the inner transformation.

    Attributes:
      updates: what it returned for the gradient.
      state: its new state.
    """

    def __init__(
        self,
        inner: optax.GradientTransformationExtraArgs,
        gradient: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None,
        extra_args: dict[str, Any],
    ) -> None:
        self._inner, self._gradient, self._old_state = inner, gradient, state
        self._params, self._extra_args = params, extra_args
        self.updates, self.state = inner.update(
            jax.tree.map(_without_nonfinite, gradient), state, params, **extra_args
        )

    def is_usable(self, on_check: OnCheck) -> jax.Array:
        """Tells whether the results are finite on this replica, and leave the optimizer able to go on."""
        is_finite = self._is_finite(on_check)
        return is_finite & self._window_can_close(on_check) if _accumulators(self.state) else is_finite

    def _is_finite(self, on_check: OnCheck) -> jax.Array:
        gradient, new_params = inexact_leaves(self._gradient), list(self._new_params())
        arrays = [*gradient, *inexact_leaves(self.updates), *new_params]
        flags = [*(jnp.isfinite(widen(x)) for x in arrays), *self._state_flags()]
        is_finite = _all_elements(flags, gradient)
        on_check(~is_finite, [*arrays, *inexact_leaves(self.state)])
        return is_finite

    def _new_params(self) -> Iterator[jax.Array]:
        """Yields what `optax.apply_updates` will give, with 0 where a parameter is already not finite."""
        params = dict(jax.tree.leaves_with_path(self._params))
        for path, update in jax.tree.leaves_with_path(self.updates):
            if _are_alike(param := params.get(path), update):
                yield _add(param, update)

    def _state_flags(self) -> Iterator[jax.Array]:
        """An infinity passes if the initial state has it too, like the best loss of `reduce_on_plateau`."""
        start = self._inner.init(self._gradient if self._params is None else self._params)
        initial = dict(jax.tree.leaves_with_path(start))
        for path, leaf in jax.tree.leaves_with_path(self.state):
            if is_inexact(leaf):
                x = widen(leaf)
                if path in initial and jnp.shape(initial[path]) == x.shape:
                    yield jnp.isfinite(x) | (x == jnp.asarray(initial[path]).astype(x.dtype))
                else:
                    yield jnp.isfinite(x)

    def _window_can_close(self, on_check: OnCheck) -> jax.Array:
        """Tells whether `optax.MultiSteps` can finish its window with what it has now accumulated.

        It hides the inner update until the window ends. That is too late to take a huge gradient out again,
        and every later update would be skipped. So this runs the rest of the window on gradients of zero.
        """
        before = _accumulators(self._old_state)
        sums = inexact_leaves([window.acc_grads for window in _accumulators(self.state)])
        # Most steps need no look-ahead: the square of a sum under this bound is still far from overflow.
        dtypes = {x.dtype for x in (*sums, *inexact_leaves(self._params))}
        bound = min((float(jnp.finfo(dtype).max) for dtype in dtypes), default=0) ** 0.25
        is_small = _all_elements([abs(widen(x)) < bound for x in sums], sums)
        zeros, params = lax.stop_gradient((optax.tree.zeros_like(self._gradient), self._params))

        def is_open(carry: tuple[jax.Array, int, optax.OptState]) -> jax.Array:
            is_finite, rounds, state = carry
            pairs = zip(before, _accumulators(state), strict=True)
            is_closed = _all((old.gradient_step != new.gradient_step).all() for old, new in pairs)
            is_done = on_all_replicas(is_small | is_closed) | (rounds >= _LONGEST_WINDOW)
            return on_all_replicas(is_finite) & ~is_done

        def advance(carry: tuple[jax.Array, int, optax.OptState]) -> tuple[jax.Array, int, optax.OptState]:
            _, rounds, state = carry
            attempt = Attempt(self._inner, zeros, state, params, self._extra_args)
            # The sort in this also stops XLA:CPU (JAX 0.12.1) from compiling the loop as one huge kernel.
            is_finite = computed_once(attempt._is_finite(on_check))
            return vary(is_finite), rounds + 1, vary(optax.tree.cast_like(attempt.state, state))

        start = vary(jnp.array(True)), 0, vary(lax.stop_gradient(self.state))
        return lax.while_loop(is_open, advance, start)[0]


def on_all_replicas(flag: jax.Array) -> jax.Array:
    return largest((~flag).astype(jnp.int32), manual_axes()) == 0


def computed_once(flag: jax.Array) -> jax.Array:
    """Returns `flag`, and stops XLA:CPU from copying its computation into the kernel of every leaf.

    Those copies took 20 s to compile for 100 leaves. JAX 0.10.2 removes an `optimization_barrier` before it
    fuses operations, but it never fuses a sort.
    """
    return jnp.sort(jnp.stack([flag, flag]))[0]


def _without_nonfinite(x: Any) -> Any:
    """Gives the optimizer a finite stand-in for an element that will have the update skipped anyway.

    Otherwise the derivative of the run with respect to its learning rate would hold 0 * NaN. The stand-in is
    1 because Adam takes a square root of it, which has no derivative at 0.
    """
    return jnp.where(jnp.isfinite(widen(x)), x, jnp.ones_like(x)) if is_inexact(x) else x


@jax.jit  # Leaves of one shape then share a trace.
def _add(param: jax.Array, update: jax.Array) -> jax.Array:
    old, change = widen(param), widen(update)
    dtype = np.promote_types(old.dtype, change.dtype)
    new = old.astype(dtype) + spread_like(change.astype(dtype), old)
    return jnp.where(jnp.isfinite(old), new, 0).astype(param.dtype)


def _are_alike(x: Any, y: Any) -> bool:
    return (
        is_inexact(x) and is_inexact(y) and (x.shape, jnp.iscomplexobj(x)) == (y.shape, jnp.iscomplexobj(y))
    )


def _all(flags: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(jnp.logical_and, flags, jnp.array(True))


def _all_elements(flags: list[jax.Array], leaves: list[jax.Array]) -> jax.Array:
    """Tells whether every element of `flags` is true. Most of them come from trees shaped like `leaves`.

    The flags of one parameter are joined before they are reduced. XLA then checks its gradient, update and
    moments in one kernel, and reuses that kernel for each parameter of the same shape.
    """
    by_type = collections.defaultdict(list)
    for flag in flags:
        by_type[flag.shape, jax.typeof(flag).sharding].append(flag)
    counts = collections.Counter(x.shape for x in leaves)
    reduced = []
    for (shape, _), alike in by_type.items():
        stride = min(counts[shape] or len(alike), len(alike))
        reduced += [functools.reduce(jnp.logical_and, alike[i::stride]).all() for i in range(stride)]
    return jnp.stack([*reduced, jnp.array(True)]).all()


def _accumulators(state: optax.OptState) -> list[optax.MultiStepsState]:
    def is_one(x: object) -> bool:
        return isinstance(x, optax.MultiStepsState)

    return list(filter(is_one, jax.tree.leaves(state, is_leaf=is_one)))
