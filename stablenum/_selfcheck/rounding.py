"""A check of `precision`, whose float64 run takes place on the host while the step runs on the device."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from stablenum._precision import precision
from stablenum._selfcheck.compare import close, same


def lost_digits() -> None:
    def step(key: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        noise = jax.random.normal(key, x.shape)
        with jax.named_scope("faulty"):
            total = jax.lax.scan(lambda total, row: (total + row, None), jnp.zeros_like(x[0]), x)[0]
        return total, noise

    def product(x: jax.Array) -> jax.Array:
        return x @ x

    # A sum of ones stops at 256 in bfloat16.
    found = precision(jax.jit(step), jax.random.key(0), jnp.ones((1024, 8), jnp.bfloat16))
    close("the errors of a stalled sum and of a draw", list(found.errors.values()), [0.75, 0], tolerance=1e-3)
    same("the scopes of the origins", [origin.scope for origin in found.origins], ["faulty"])
    # What this device does to a product by default must be what the trials imitate, or no line is named.
    x = np.random.default_rng(0).standard_normal((256, 256), np.float32)
    found = precision(jax.jit(product), x, tolerance=1e-5)
    same("whether a default product is exact or explained", found.ok or found.origin is not None, True)
