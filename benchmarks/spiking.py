"""`skip_spikes` beside other protections on the same spiky runs, and what it costs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import stablenum as sn
from benchmarks import timing
from benchmarks.models import INPUTS, Workload
from benchmarks.timing import Table

STEPS, SEEDS, ROWS, TOKENS, WIDTH = 600, 5, 64, 32, 64


class Task(NamedTuple):
    """Data for a network with one hidden layer, and the loss of each row."""

    features: int
    outputs: int
    batch: Callable[[jax.Array, int], tuple[jax.Array, jax.Array]]
    losses: Callable[[jax.Array, jax.Array], jax.Array]


def _curve(key: jax.Array, rows: int) -> tuple[jax.Array, jax.Array]:
    x = jax.random.normal(key, (rows, 7))
    return x[:, :6], jnp.sin(2 * x[:, 0]) * x[:, 1] + 0.1 * x[:, 6]


def _text(key: jax.Array, rows: int) -> tuple[jax.Array, jax.Array]:
    """Two tokens, and the next one of a random language."""
    tables, (first, second) = (
        2 * jax.random.normal(jax.random.key(0), (2, TOKENS, TOKENS)),
        jax.random.split(key),
    )
    context = jax.random.randint(first, (rows, 2), 0, TOKENS)
    following = jax.random.categorical(second, tables[0, context[:, 0]] + tables[1, context[:, 1]])
    return jax.nn.one_hot(context, TOKENS).reshape(rows, -1), following


TASKS = {
    "regression": Task(6, 1, _curve, lambda out, y: (out[:, 0] - y) ** 2),
    "next token": Task(2 * TOKENS, TOKENS, _text, optax.softmax_cross_entropy_with_integer_labels),
}
# The weight of the first row in some steps, and the weight of all rows in the second half of the run.
RUNS: dict[str, tuple[dict[int, float], float]] = {
    "clean": ({}, 1),
    "one spike": ({100: 1e6}, 1),
    "an early spike": ({30: 1e6}, 1),
    "a huge spike, then smaller ones": ({100: 1e12, 120: 1e5, 160: 1e5}, 1),
    "a NaN, then a spike": ({100: np.nan, 300: 1e6}, 1),
    "a spike in every 20 steps": (dict.fromkeys(range(100, STEPS, 20), 1e5), 1),
    "a lasting rise by 30 times": ({}, 30),
}


def _mean_plus_six_deviations(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """The usual rule: from step 64 on, compare the norm with those of the last 128 steps."""

    def update(gradient: Any, state: Any, params: Any) -> Any:
        old, norms, count = state
        norm, is_filled = optax.tree.norm(gradient), jnp.arange(128) < count
        applies = (count < 64) | (norm <= norms.mean(where=is_filled) + 6 * norms.std(where=is_filled))
        results = inner.update(gradient, old, params)
        updates, new = optax.tree.where(applies, results, (optax.tree.zeros_like(gradient), old))
        return updates, (new, norms.at[count % 128].set(norm), count + 1)

    return optax.GradientTransformation(lambda params: (inner.init(params), jnp.zeros(128), 0), update)


def _clipped(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    return optax.chain(optax.clip_by_global_norm(1.0), inner)


PROTECTIONS: dict[str, Callable[[Any], Any]] = {
    "none": lambda inner: inner,
    "clipping at 1": _clipped,
    "mean + 6 deviations": _mean_plus_six_deviations,
    "`skip_spikes`": sn.skip_spikes,
    "`skip_spikes` around clipping": lambda inner: sn.skip_spikes(_clipped(inner)),
}


def _train(task: Task, tx: Any, weights: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the final loss on fresh, clean data, and for each step whether it changed nothing."""

    def loss(params: Any, batch: Any, weights: Any) -> jax.Array:
        (first, bias, last), (x, y) = params, batch
        return (weights * task.losses(jax.nn.gelu(x @ first + bias) @ last, y)).mean()

    def step(carry: Any, inputs: Any) -> Any:
        (params, state), (key, weights) = carry, inputs
        updates, state = tx.update(jax.grad(loss)(params, task.batch(key, ROWS), weights), state, params)
        return (optax.apply_updates(params, updates), state), optax.tree.norm(updates) == 0

    keys, draw = jax.random.split(key, 4), jax.nn.initializers.lecun_normal()
    start = draw(keys[0], (task.features, WIDTH)), jnp.zeros(WIDTH), draw(keys[1], (WIDTH, task.outputs))
    (params, _), skipped = jax.lax.scan(
        step, (start, tx.init(start)), (jax.random.split(keys[2], STEPS), weights)
    )
    return loss(params, task.batch(keys[3], 8192), 1), skipped


def _cell(train: Callable[..., Any], spikes: dict[int, float], later_weight: float) -> str:
    weights = np.ones((STEPS, ROWS), np.float32)
    weights[STEPS // 2 :] = later_weight
    weights[list(spikes), 0] = list(spikes.values())
    losses, skipped = train(weights, jax.random.split(jax.random.key(1), SEEDS))
    return f"{np.median(losses):.3g} ({np.delete(skipped, list(spikes), 1).sum(1).mean():.3g})"


def spikes() -> Table:
    """Median final loss of 5 runs of 600 Adam steps, and in brackets the mean count of good steps lost"""
    table = [["", *PROTECTIONS]]
    for name, task in TASKS.items():
        timing.announce(name)
        trainers = [
            jax.jit(jax.vmap(functools.partial(_train, task, protect(optax.adam(1e-2))), (None, 0)))
            for protect in PROTECTIONS.values()
        ]
        table += [[f"{name}, {run}", *(_cell(train, *RUNS[run]) for train in trainers)] for run in RUNS]
    return table


def spike_cost() -> Table:
    """Time of a donating step with `skip_spikes`, as a ratio to the same step with `skip_nonfinite`"""

    def loop(kind: str, optimizer: Callable[[Any], Any]) -> timing.Loop:
        step, *arguments = Workload(kind, optimizer=optimizer).make()
        return timing.train(jax.jit(step, donate_argnums=0), *arguments)

    ratios = [timing.ratio(loop(kind, sn.skip_nonfinite), loop(kind, sn.skip_spikes)) for kind in INPUTS]
    return [["", *INPUTS], ["`skip_spikes`", *(f"{ratio:.2f}" for ratio in ratios)]]
