import jax
import jax.numpy as jnp
import numpy as np
import optax

import stablenum as sn

HALF = jnp.bfloat16


def normal(seed, *shape, dtype=np.float32):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape), dtype)


def in_float64(tree):
    return jax.tree.map(
        lambda x: np.asarray(x, np.float64 if jnp.issubdtype(x.dtype, jnp.floating) else None), tree
    )


def distance(got, true):
    return np.linalg.norm(in_float64(got) - true) / np.linalg.norm(true)


def blamed(fn, *args, **options):
    """Returns the result, all of whose origins must be on marked lines, and must have helped."""
    found = sn.precision(fn, *args, **options)
    assert not found.ok and found.origins, str(found)
    for origin in found.origins:
        assert origin.source.endswith("# rounds") and origin.wider_error < origin.error / 2, str(found)
    return found


def sound(fn, *args, **options):
    found = sn.precision(fn, *args, **options)
    assert found.ok and not found.origins, str(found)
    return found


def one_pass_variance(x):
    return jnp.mean(x * x, 0) - jnp.mean(x, 0) ** 2  # rounds


def training(loss, params, tx, *batch, steps=0):
    """Returns a train step and its arguments."""

    @jax.jit
    def step(params, opt_state, *batch):
        value, grads = jax.value_and_grad(loss)(params, *batch)
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, value  # rounds

    opt_state = tx.init(params)
    for _ in range(steps):
        params, opt_state, _ = step(params, opt_state, *batch)
    return step, params, opt_state, *batch
