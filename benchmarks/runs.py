"""Small training runs of unlike kinds. Each is a loss of the parameters, a key and the number of the step."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax, random

from examples import diverging_lm

Loss = Callable[[Any, jax.Array, jax.Array], jax.Array]


class Task(NamedTuple):
    """`losses` has one for each player. Each player trains the entry of `params` with its own number."""

    params: Sequence[Any]
    losses: Sequence[Loss]


def network(*widths: int, seed: int = 0) -> list[tuple[jax.Array, jax.Array]]:
    keys = random.split(random.key(seed), len(widths))
    shapes = zip(keys, widths, widths[1:], strict=False)
    return [(random.normal(key, (m, n)) / m**0.5, jnp.zeros(n)) for key, m, n in shapes]


def apply(layers: Any, x: jax.Array, activation: Callable[..., Any] = jax.nn.relu) -> jax.Array:
    for w, b in layers[:-1]:
        x = activation(x @ w + b)
    return x @ layers[-1][0] + layers[-1][1]


def classification(weight_at: Callable[[Any], Any] = lambda step: 1.0) -> Task:
    def loss(params: Any, key: jax.Array, step: jax.Array) -> jax.Array:
        x = random.normal(key, (32, 8))
        labels = apply(network(8, 16, 5, seed=1), x).argmax(1)
        labels = labels.at[0].set((labels[0] + 1) % 5)
        each = optax.softmax_cross_entropy_with_integer_labels(apply(params[0], x), labels)
        return each.at[0].multiply(weight_at(step)).mean()

    return Task([network(8, 64, 64, 5)], [loss])


def regression(noise: Callable[[jax.Array, Any], Any], rows: int = 32) -> Task:
    def loss(params: Any, key: jax.Array, step: jax.Array) -> jax.Array:
        x = random.normal(key, (rows, 4))
        target = x[:, 0] * x[:, 1] + x[:, 2] + noise(random.fold_in(key, 1), step)
        return jnp.mean((apply(params[0], x)[:, 0] - target) ** 2)

    return Task([network(4, 64, 64, 1)], [loss])


def exact_fit() -> Task:
    x = random.normal(random.key(2), (8, 4))
    return Task(
        [network(4, 64, 1)], [lambda params, *_: jnp.mean((apply(params[0], x)[:, 0] - x[:, 0]) ** 2)]
    )


def language_model(weight_at: Callable[[Any], Any] = lambda step: 1.0) -> Task:
    model, text, length = diverging_lm.LanguageModel(jnp.float32), jnp.asarray(diverging_lm.TEXT, int), 24

    def loss(params: Any, key: jax.Array, step: jax.Array) -> jax.Array:
        tokens = text[random.randint(key, (8, 1), 0, len(text) - length) + jnp.arange(length + 1)]
        logits = model.apply(params[0], tokens[:, :-1])
        each = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean(1)
        return each.at[0].multiply(weight_at(step)).mean()

    return Task([jax.jit(model.init)(random.key(0), jnp.zeros((8, length), int))], [loss])


def _episodes(policy: Any, key: jax.Array, reward: Callable[..., Any]) -> tuple[jax.Array, ...]:
    """A point on a line is pushed left or right for 20 steps. Returns states, log-chances and rewards."""

    def act(state: jax.Array, key: jax.Array) -> Any:
        logits = jax.nn.log_softmax(apply(policy, state, jnp.tanh))
        action = random.categorical(key, logits)
        speed = 0.8 * state[:, 1] + 0.1 * (2 * action - 1)
        after = jnp.stack([state[:, 0] + 0.3 * speed, speed], 1)
        return after, (state, jnp.take_along_axis(logits, action[:, None], 1)[:, 0], reward(after[:, 0]))

    return lax.scan(act, jnp.zeros((16, 2)), random.split(key, 20))[1]


def actor_critic(reward: Callable[..., Any], is_normalized: bool) -> Task:
    def advantages(params: Any, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        states, chances, rewards = _episodes(params[0], key, reward)
        return chances, lax.cumsum(rewards, reverse=True) - apply(params[1], states, jnp.tanh)[..., 0]

    def actor(params: Any, key: jax.Array, _: jax.Array) -> jax.Array:
        chances, advantage = advantages(params, key)
        advantage = jax.nn.standardize(advantage, (0, 1)) if is_normalized else advantage
        return -jnp.mean(chances * lax.stop_gradient(advantage))

    def critic(params: Any, key: jax.Array, _: jax.Array) -> jax.Array:
        return jnp.mean(advantages(params, key)[1] ** 2)

    return Task([network(2, 32, 2), network(2, 32, 1, seed=1)], [actor, critic])


def q_learning() -> Task:
    def loss(params: Any, key: jax.Array, _: jax.Array) -> jax.Array:
        state = random.randint(key, (32,), 0, 10)
        values = functools.partial(apply, params[0])
        after = jnp.clip(state[:, None] + jnp.array([-1, 1]), 0, 9)
        target = 10.0 * (after == 9) + 0.99 * values(jax.nn.one_hot(after, 10)).max(-1)
        return jnp.mean((values(jax.nn.one_hot(state, 10)) - lax.stop_gradient(target)) ** 2)

    return Task([network(10, 32, 2)], [loss])


def gan(is_wasserstein: bool) -> Task:
    def scores(params: Any, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        noise, angles = random.normal(key, (2, 64, 2)), random.randint(key, (64,), 0, 8) * np.pi / 4
        real = 3 * jnp.stack([jnp.cos(angles), jnp.sin(angles)], 1) + 0.1 * noise[0]
        return apply(params[1], real), apply(params[1], apply(params[0], noise[1]))

    def generator(params: Any, key: jax.Array, _: jax.Array) -> jax.Array:
        fake = scores(params, key)[1]
        return jnp.mean(-fake if is_wasserstein else jax.nn.softplus(-fake))

    def discriminator(params: Any, key: jax.Array, _: jax.Array) -> jax.Array:
        real, fake = scores(params, key)
        if is_wasserstein:
            return jnp.mean(fake - real) + 0.05 * optax.tree.norm(params[1], squared=True)
        return jnp.mean(jax.nn.softplus(-real) + jax.nn.softplus(fake))

    return Task([network(2, 32, 32, 2), network(2, 32, 32, 1, seed=1)], [generator, discriminator])


def variational_inference(is_funnel: bool) -> Task:
    """One sample for each step, so the estimate has heavy tails."""
    counts = np.random.default_rng(0).poisson(20, 50)

    def loss(params: Any, key: jax.Array, _: jax.Array) -> jax.Array:
        mean, log_scale = params[0]
        z = mean + jnp.exp(log_scale) * random.normal(key, (5,))
        funnel = z[0] ** 2 / 18 + jnp.sum(z[1:] ** 2 * jnp.exp(-z[0]) + z[0]) / 2
        poisson = jnp.sum(jnp.exp(z[0]) - counts * z[0]) + jnp.sum(z**2) / 2
        return (funnel if is_funnel else poisson) - log_scale.sum()

    return Task([(jnp.zeros(5), jnp.full(5, -1.0))], [loss])


def autoencoder() -> Task:
    """Variational, with the weight of its divergence raised from 0."""

    def loss(params: Any, key: jax.Array, step: jax.Array) -> jax.Array:
        (encoder, decoder), noise = params[0], random.normal(key, (2, 32, 2))
        x = apply(network(2, 8, 12, seed=5), noise[0])
        mean, log_scale = jnp.split(apply(encoder, x), 2, 1)
        error = jnp.sum((apply(decoder, mean + jnp.exp(log_scale) * noise[1]) - x) ** 2, 1)
        divergence = jnp.sum(mean**2 + jnp.exp(2 * log_scale) - 2 * log_scale - 1, 1) / 2
        return jnp.mean(error + jnp.minimum(step / 500, 4) * divergence)

    return Task([(network(12, 32, 4), network(2, 32, 12, seed=1))], [loss])


def physics(frequency: float) -> Task:
    """A network whose second derivative must obey an oscillator's equation."""

    def loss(params: Any, key: jax.Array, _: jax.Array) -> jax.Array:
        def u(t: jax.Array) -> jax.Array:
            return apply(params[0], t[None], jnp.tanh)[0]

        t, start = random.uniform(key, (32,)), jnp.float32(0)
        residual = jax.vmap(jax.grad(jax.grad(u)))(t) + frequency**2 * jax.vmap(u)(t)
        return jnp.mean(residual**2) + 100 * ((u(start) - 1) ** 2 + jax.grad(u)(start) ** 2)

    return Task([network(1, 32, 32, 1)], [loss])


def diffusion() -> Task:
    def loss(params: Any, key: jax.Array, _: jax.Array) -> jax.Array:
        data, noise = random.normal(key, (2, 32, 2))
        level = jnp.exp(random.normal(random.fold_in(key, 1), (32, 1)) - 1)
        denoised = apply(params[0], jnp.concatenate([jnp.sign(data) + level * noise, jnp.log(level)], 1))
        return jnp.mean((1 + level**-2) * (denoised - jnp.sign(data)) ** 2)

    return Task([network(3, 64, 64, 2)], [loss])
