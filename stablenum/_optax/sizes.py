"""Norms and counts over many arrays, which do not overflow."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.typing import ArrayLike

from stablenum._dtypes import upcast, working_dtype
from stablenum._finite import saturating_add
from stablenum._ops import safe_sqrt


def as_arrays(tree: optax.Updates) -> optax.Updates:
    """Outside `jit` a gradient may hold Python numbers, which must be checked like the rest."""
    return jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, (float, complex)) else x, tree)


def working(x: ArrayLike) -> jax.Array:
    """Returns `x` in at least float32, with the subnormals of a float16 gradient intact."""
    x = jnp.asarray(x)
    return upcast(x, working_dtype(x.dtype))


def real_parts(leaves: Sequence[ArrayLike]) -> list[jax.Array]:
    """Returns at least one array. They have one real dtype of at least 32 bits, and the norm of `leaves`."""
    wide = [working(x) for x in leaves]
    parts = [part for x in wide for part in ((x.real, x.imag) if jnp.iscomplexobj(x) else (x,))]
    real = jnp.float64 if any(x.dtype == jnp.float64 for x in parts) else jnp.float32
    return [x.astype(real) for x in parts] or [jnp.zeros((), real)]


def sum_of_squares(parts: Sequence[jax.Array], scale: jax.Array) -> jax.Array:
    return jnp.stack([jnp.sum(jnp.square(x * scale)) for x in parts]).sum()


def scaled_norm(leaves: Sequence[ArrayLike]) -> tuple[jax.Array, jax.Array]:
    """Returns a scale, and the joint norm of `leaves` times that scale. The norm itself may overflow."""
    parts = real_parts(leaves)
    scale = scale_for(jnp.stack([jnp.max(abs(x), initial=0) for x in parts]).max())
    return scale, safe_sqrt(sum_of_squares(parts, scale))


def scale_for(largest: jax.Array) -> jax.Array:
    """Returns about `1 / largest`. It is a normal number, since a CPU and a TPU flush the others to zero."""
    tiny = jnp.finfo(largest.dtype).tiny
    # Without the barrier, XLA:CPU (JAX 0.12.1) may repeat the maximum over all leaves in each leaf's kernel.
    return lax.optimization_barrier(1 / jnp.clip(lax.stop_gradient(largest), tiny * 4, 0.25 / tiny))


def total_count(counts: Sequence[jax.Array]) -> jax.Array:
    """Adds int32 arrays of one shape, and stops at the largest int32."""
    return lax.associative_scan(saturating_add, jnp.stack(counts))[-1] if counts else jnp.zeros((), jnp.int32)
