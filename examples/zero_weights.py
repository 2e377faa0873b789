"""A weighted loss in which a zero weight does not count as zero.

A ReLU convolution gives exactly 0 for an all-zero padding example, whose Poisson loss is then infinite.
Its weight is 0, but 0 * inf is NaN. A batch of nothing but padding divides by a zero sum too.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import stablenum as sn

MODEL = nn.Sequential([nn.Conv(4, (3,), use_bias=False), nn.relu, lambda x: x.mean((1, 2))])
TX = optax.adagrad(0.1)


def plain(rates, counts, weights):
    losses = rates - counts * jnp.log(rates)
    return jnp.sum(weights * losses) / jnp.sum(weights)


def cured(rates, counts, weights):
    return sn.safe_mean(rates - sn.safe_xlogy(counts, rates), weights=weights)


def step(loss_fn, params, opt_state, x, counts, weights):
    loss, grads = jax.value_and_grad(lambda p: loss_fn(MODEL.apply(p, x), counts, weights))(params)
    updates, opt_state = TX.update(grads, opt_state)
    return optax.apply_updates(params, updates), opt_state, loss


def first_arguments():
    """A healthy call, whose batch has no padding."""
    x = jax.random.normal(jax.random.key(0), (4, 8, 2))
    params = jax.jit(MODEL.init)(jax.random.key(1), x)
    return params, TX.init(params), x, jnp.array([1.0, 2.0, 1.0, 1.0]), jnp.array([1.0, 2.0, 1.0, 0.5])


def main():
    """Returns the report, and the cured loss with some and with only padding, and the loss without it."""
    params, opt_state, x, counts, weights = first_arguments()
    state, x, weights = (params, opt_state), x.at[3].set(0.0), weights.at[3].set(0.0)
    report = sn.diagnose(step, plain, *state, x, counts, weights)
    print(report)

    guarded = sn.guard(step)
    some, only = (guarded(cured, *state, x, counts, w)[2] for w in (weights, 0 * weights))
    without = plain(MODEL.apply(params, x[:3]), counts[:3], weights[:3])
    print(f"\nWith sn.safe_mean the loss is {some:.4f}, as without the padding ({without:.4f}).")
    print(f"A batch of nothing but padding gives {only}.")
    return report, some, only, without


if __name__ == "__main__":
    main()
