import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stablenum as sn
from tests.support import quick_jit

AXIS = np.float32([2, -1, 0.5])
norm = jnp.linalg.norm


def gradient(f, *args, jit=quick_jit):
    return jit(jax.grad(sn.stabilize(f)))(*args)


def slow_except(names, *quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


def guarded(r):
    return jnp.where(r > 0, r, 1)


def third(v):
    """Near 0 this is `v / 3`. Its two norms vanish at different rates."""
    return jnp.sin(norm(v / 3, axis=-1, keepdims=True)) * v / guarded(norm(v, axis=-1, keepdims=True))


def flat_norm(v, axis=-1):
    """The norm with a zero slope at 0, by the double `where`."""
    square = jnp.sum(v * v, axis)
    return jnp.where(square > 0, jnp.sqrt(guarded(square)), 0)
