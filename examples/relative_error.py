"""A run that dies after thousands of good steps, when one row fits exactly and its norm has no derivative.

There are two cures: `safe_norm` in the loss, or `stabilize` around it. Neither changes its value.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import stablenum as sn

STEPS = 10_000
MODEL = nn.Sequential([nn.Dense(4), nn.relu, nn.Dense(1)])
TX = optax.adam(0.1)


def relative_error(params, x, y, norm=jnp.linalg.norm):
    pred = x + 2e-3 * MODEL.apply(params, y - x)
    return jnp.mean(norm(pred - y, axis=1) / jnp.maximum(norm(y, axis=1), 1e-6))


def with_safe_norm(params, x, y):
    return relative_error(params, x, y, sn.safe_norm)


def make_step(loss_fn):
    @jax.jit
    def step(params, opt_state, x, y):
        loss, grads = jax.value_and_grad(loss_fn)(params, x, y)
        updates, opt_state = TX.update(grads, opt_state)
        return optax.apply_updates(params, updates), opt_state, loss

    return step


def first_arguments():
    y = jax.random.uniform(jax.random.key(0), (128, 1), minval=-1, maxval=1)
    params = jax.jit(MODEL.init)(jax.random.key(1), y)
    return params, TX.init(params), jnp.zeros_like(y), y


def train(loss_fn):
    """Returns the loss at each step, and the error if one ended the run."""
    step, losses = sn.guard(make_step(loss_fn)), []
    params, opt_state, x, y = first_arguments()
    try:
        for _ in range(STEPS):
            params, opt_state, loss = step(params, opt_state, x, y)
            losses.append(float(loss))
    except sn.NonFiniteError as error:
        return losses, error
    return losses, None


def main():
    """Returns the losses and the error of the plain run, then of each cured one."""
    runs = [train(relative_error)]
    print(f"NonFiniteError: {runs[0][1]}\n")
    for name, loss_fn in (("sn.safe_norm", with_safe_norm), ("sn.stabilize", sn.stabilize(relative_error))):
        runs.append(train(loss_fn))
        losses = runs[-1][0]
        print(
            f"With {name}: {len(losses)} steps, and the loss went from {losses[0]:.3f} to {losses[-1]:.2g}."
        )
    return runs


if __name__ == "__main__":
    main()
