"""Checks of the Optax transformations and `stabilize`, and what `guard` costs."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from stablenum._guard.guard import guard
from stablenum._optax.clipping import safe_clip_by_global_norm
from stablenum._optax.skipping import skip_nonfinite
from stablenum._optax.spikes import skip_spikes
from stablenum._selfcheck.compare import close, same
from stablenum._stabilize import stabilize


def _train(tx: optax.GradientTransformation, gradients: np.ndarray) -> tuple[jax.Array, optax.OptState]:
    def step(state: Any, gradient: Any) -> Any:
        update, opt_state = tx.update(gradient, state[1])
        return (state[0] + update, opt_state), None

    start = jnp.ones(2, jnp.float32)
    return jax.lax.scan(step, (start, tx.init(start)), gradients)[0]


def skipping() -> None:
    # The last bad one is finite, but overflows Adam's second moment.
    gradients = np.array([[1, 2], [np.nan, 1], [-3, 1], [1, np.inf], [1e30, 1], [2, 2]], np.float32)
    params, state = _train(skip_nonfinite(optax.adam(0.1)), gradients)
    close("the parameters", params, _train(optax.adam(0.1), gradients[[0, 2, 5]])[0])
    same("the count of skips", int(state.total_skips), 3)
    clip, huge = safe_clip_by_global_norm(1.0), np.array([3e30, 4e30], np.float32)
    close("a clipped gradient", jax.jit(clip.update)(huge, clip.init(huge))[0], [3 / 5, 4 / 5])


def spikes() -> None:
    # A NaN and a huge spike come first, and must not hide the small spike after them.
    gradients, bad = np.random.default_rng(0).uniform(1, 2, (40, 2)).astype(np.float32), [20, 25, 30]
    gradients[bad, 0] = np.nan, 1e30, 100
    params, state = _train(skip_spikes(optax.sgd(0.1)), gradients)
    close("the parameters", params, 1 - 0.1 * np.delete(gradients, bad, 0).sum(0))
    same("the counts of skips and of spikes", (int(state.total_skips), int(state.total_spikes)), (3, 2))


def repairs() -> None:
    def rotated_y(axis: jax.Array) -> jax.Array:
        """To first order, the y of the point (1, 0, 0) after a rotation by `axis`."""
        angle = jnp.linalg.norm(axis)
        return jnp.sin(angle) * axis[2] / jnp.maximum(angle, 1e-30)

    def corner_of_root(matrix: jax.Array) -> jax.Array:
        values, vectors = jnp.linalg.eigh(matrix)
        return (vectors[0] * jnp.sqrt(values) * vectors[1]).sum()

    def leaking(x: jax.Array) -> jax.Array:
        return jnp.where(x > 0, jnp.sqrt(x), 0).sum()

    def half_turn(x: jax.Array) -> jax.Array:
        """Its norms vanish at different rates, far from 0, and beside a norm that has no derivative."""
        turn = x - 1000
        angle = jnp.linalg.norm(turn)
        along = jnp.sin(jnp.linalg.norm(turn / 2)) * turn[0] / jnp.where(angle > 0, angle, 1)
        return along + jnp.linalg.norm(turn)

    def cancelling(x: jax.Array) -> jax.Array:
        """At a small step this device may round the numerator to 0, which must not pass for a limit."""
        return jnp.where(x == 0, 1, (jnp.exp(x) - 1) / x)

    def distances(x: jax.Array) -> jax.Array:
        return jnp.linalg.norm(x[:, None] - x, axis=-1).sum()

    cases: dict[str, tuple[Callable[[jax.Array], jax.Array], Any, Any]] = {
        "a rotation at rest": (rotated_y, [0, 0, 0], [0, 0, 1]),
        "a matrix root at repeated eigenvalues": (corner_of_root, np.eye(2), [[0, 1 / 4], [1 / 4, 0]]),
        "half a turn beside a norm at zero": (half_turn, [1000, 1000], [1 / 2, 0]),
        "a quotient whose numerator cancels": (cancelling, 0, 1 / 2),
        "a distance matrix": (distances, [[0], [3]], [[-2], [2]]),
        "a root that `where` discards": (leaking, [-1, 4], [0, 1 / 4]),
    }
    for name, (function, point, gradient) in cases.items():
        with jax.default_matmul_precision("highest"):
            found = jax.jit(jax.grad(stabilize(function)))(np.array(point, np.float32))
        close(f"the gradient of {name}", found, gradient, tolerance=1e-2)


def cost() -> str:
    """Returns a measurement with no verdict, since another program on the machine can distort it."""
    width, rows = (256, 512) if jax.default_backend() == "cpu" else (2048, 8192)
    x, tx = jax.random.normal(jax.random.key(0), (rows, width), jnp.float32), optax.adam(1e-4)

    def loss(layers: list[jax.Array], x: jax.Array) -> jax.Array:
        for layer in layers:
            x = jnp.tanh(x @ layer)
        return x.var()

    @jax.jit
    def step(state: Any, x: jax.Array) -> Any:
        updates, opt_state = tx.update(jax.grad(loss)(state[0], x), state[1])
        return optax.apply_updates(state[0], updates), opt_state

    def seconds(run: Callable[..., Any], calls: int = 6) -> float:
        state, began = start, time.perf_counter()
        for _ in range(calls):
            state = run(state, x)
        jax.block_until_ready(state)
        return (time.perf_counter() - began) / calls

    layers = [jnp.eye(width, dtype=jnp.float32)] * 4
    start = layers, tx.init(layers)
    with guard(step, lag=2) as lagging:
        runs: list[Any] = [step, guard(step), lagging]
        turns = [list(map(seconds, runs)) for _ in range(16)][1:]  # The first turn compiles.
    bare = statistics.median(turn[0] for turn in turns)
    waiting, lagged = (statistics.median(turn[i] / turn[0] for turn in turns) for i in (1, 2))
    return f"{waiting:.2f} times an MLP's step of {1e3 * bare:.1f} ms, and {lagged:.2f} with lag=2"
