"""Clipping by a global norm that neither overflows nor divides by zero."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.typing import ArrayLike

from stablenum._ops import safe_divide
from stablenum._optax.options import check_number
from stablenum._optax.sizes import as_arrays, scaled_norm, working
from stablenum._tree import inexact_leaves, is_inexact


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
    check_number("max_norm", max_norm, lambda x: x >= 0, "a number that is 0 or more")

    def update(
        updates: optax.Updates, state: optax.OptState, params: optax.Params | None = None, **extra_args: Any
    ) -> tuple[optax.Updates, optax.OptState]:
        updates = as_arrays(updates)
        scale, norm = scaled_norm(inexact_leaves(updates))
        limit = jnp.asarray(max_norm).astype(norm.dtype)
        is_within, factor = lax.optimization_barrier((norm / scale <= limit, safe_divide(limit, norm)))

        def clip(x: jax.Array) -> jax.Array:
            wide = working(x)
            dtype = lax.complex(scale, scale).dtype if jnp.iscomplexobj(x) else scale.dtype
            # `scale * factor` can underflow. The select between them stops XLA from multiplying those first.
            scaled = jnp.where(is_within, 0, wide.astype(dtype) * scale.astype(dtype))
            return jnp.where(is_within, x, (scaled * factor.astype(dtype)).astype(x.dtype))

        return jax.tree.map(lambda x: clip(x) if is_inexact(x) else x, updates), state

    return optax.GradientTransformationExtraArgs(lambda params: optax.EmptyState(), update)
