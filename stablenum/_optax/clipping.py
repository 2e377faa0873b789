"""Clipping by a global norm that neither overflows nor divides by zero."""

from __future__ import annotations

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from stablenum._dtypes import upcast, working_dtype
from stablenum._ops import safe_divide, safe_sqrt
from stablenum._tree import inexact_leaves, is_inexact


def working(x: Any) -> jax.Array:
    """Returns `x` in at least float32, with the subnormals of a float16 gradient intact."""
    x = jnp.asarray(x)
    return upcast(x, working_dtype(x.dtype))


def scaled_norm(leaves: list[Any]) -> tuple[jax.Array, jax.Array]:
    """Returns a unit and the joint norm of `leaves` in that unit. Their product may overflow."""
    wide = [working(x) for x in leaves]
    real = jnp.float64 if any(jnp.finfo(x.dtype).bits > 32 for x in wide) else jnp.float32
    largest = jnp.zeros((), real)
    for x in wide:
        for part in (x.real, x.imag) if jnp.iscomplexobj(x) else (x,):
            largest = jnp.maximum(largest, jnp.max(abs(part), initial=0).astype(real))
    # XLA may multiply by the reciprocal instead, which therefore has to be a normal number too.
    info = jnp.finfo(real)
    unit = jax.lax.stop_gradient(jnp.clip(largest, info.tiny * 4, 0.25 / info.tiny))
    squares = [jnp.sum((y * y.conj()).real) for y in (_in_units(x, unit) for x in wide)]
    return unit, safe_sqrt(sum(squares, jnp.zeros((), real)))


def _in_units(x: jax.Array, unit: jax.Array) -> jax.Array:
    dtype = jax.lax.complex(unit, unit).dtype if jnp.iscomplexobj(x) else unit.dtype
    return x.astype(dtype) / unit.astype(dtype)


def safe_clip_by_global_norm(max_norm: ArrayLike) -> optax.GradientTransformationExtraArgs:
    """Scales the updates down so that their joint norm is at most `max_norm`.

    `optax.clip_by_global_norm` squares the gradients, so above about 2e19 (256 in float16) it sees an
    infinite norm and returns zeros. This one keeps their direction. A NaN or an infinity still comes
    through, for `skip_nonfinite` or `guard` to see. The state is Optax's, so checkpoints carry over.

    Examples:
      >>> import jax.numpy as jnp, stablenum as sn
      >>> clip, gradient = sn.safe_clip_by_global_norm(5.0), jnp.array([3e30, 4e30])
      >>> [round(float(x), 3) for x in clip.update(gradient, clip.init(gradient))[0]]
      [3.0, 4.0]
    """
    if not isinstance(max_norm, jax.core.Tracer):
        scalar = isinstance(max_norm, numbers.Real) or getattr(max_norm, "shape", None) == ()
        if not scalar or not max_norm >= 0:  # type: ignore[operator]
            raise ValueError(
                f"`max_norm` must be a number that is 0 or more, not {max_norm!r}. "
                "For a schedule, use optax.inject_hyperparams."
            )

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        unit, norm = scaled_norm(inexact_leaves(updates))
        limit = jnp.asarray(max_norm).astype(norm.dtype)
        within, factor = norm * unit <= limit, safe_divide(limit, norm)

        def clip(x: Any) -> Any:
            if not is_inexact(x):
                return x
            # The barrier stops XLA from merging the two factors.
            scaled = jax.lax.optimization_barrier(_in_units(working(x), unit))
            return jnp.where(within, x, (scaled * factor.astype(scaled.dtype)).astype(x.dtype))

        return jax.tree.map(clip, updates), state

    return optax.GradientTransformationExtraArgs(lambda params: optax.EmptyState(), update)
