"""Decisions that all shards must take alike, since a repair may hold collectives."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import lax

from stablenum._mesh import largest, manual_axes, vary


def anywhere(flag: jax.Array) -> jax.Array:
    axes = manual_axes()
    return largest(flag.astype(jnp.int32), axes) > 0 if axes else flag


def total(x: jax.Array) -> jax.Array:
    axes = manual_axes()
    return lax.psum(vary(x), axes) if axes else x
