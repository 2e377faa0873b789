"""A run in bfloat16 stops learning, with no NaN. `sn.precision` names the line, and its fix is then tried.

Bfloat16 has 8 significant bits, so a weight cannot take an update below about 1/256 of itself.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import stablenum as sn

STEPS = 1500
MODEL = nn.Sequential([nn.Dense(64, dtype=jnp.bfloat16), nn.gelu, nn.Dense(1, dtype=jnp.bfloat16)])
OPTIMIZER = optax.sgd(3e-3)


def loss(params, x, y):
    return jnp.mean((MODEL.apply(params, x)[:, 0].astype(jnp.float32) - y) ** 2)


@jax.jit
def step(params, opt_state, x, y):
    value, grads = jax.value_and_grad(loss)(params, x, y)
    updates, opt_state = OPTIMIZER.update(grads, opt_state)
    return optax.apply_updates(params, updates), opt_state, value


def train(weight_dtype):
    x = jax.random.normal(jax.random.key(0), (128, 8))
    y = jnp.sin(x[:, 0]) + x[:, 1] * x[:, 2]
    params = jax.tree.map(lambda p: p.astype(weight_dtype), MODEL.init(jax.random.key(1), x))
    opt_state = OPTIMIZER.init(params)
    found = sn.precision(step, params, opt_state, x, y)
    for _ in range(STEPS):
        params, opt_state, value = step(params, opt_state, x, y)
    print(f"With weights in {weight_dtype}:\n{found}\n\nThe loss ends at {value:.3f}.\n")
    return found, float(value)


def main():
    return train("bfloat16"), train("float32")


if __name__ == "__main__":
    main()
