"""How often `SpikeWarning` is wrong, and how early it comes."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import random

import stablenum as sn
from benchmarks import runs, timing
from benchmarks.timing import Table

STEPS, ONSET, SEEDS = 1500, 600, 3
Run = tuple[Callable[[], runs.Task], optax.GradientTransformation]
adam = optax.adam(1e-3)


def _noise(scale_at: Callable[[Any], Any], rows: int = 32) -> Callable[[], runs.Task]:
    return lambda: runs.regression(lambda key, step: scale_at(step) * random.normal(key, (rows,)), rows)


def _once(factor: float) -> Callable[[Any], Any]:
    return lambda step: jnp.where(step == ONSET, factor, 1.0)


def _jump(rate: float, factor: float) -> optax.Schedule:
    return optax.piecewise_constant_schedule(rate, {ONSET: factor})


def _ramp(rate: float, end: float) -> optax.Schedule:
    return optax.linear_schedule(rate, end, 600, ONSET)


_restarts = optax.sgdr_schedule([dict(init_value=0, peak_value=2e-2, warmup_steps=5, decay_steps=400)] * 5)
HEALTHY: dict[str, Run] = {
    "classification, Adam": (runs.classification, adam),
    "classification, momentum": (runs.classification, optax.sgd(0.1, 0.9)),
    "classification, restarts": (runs.classification, optax.adam(_restarts)),
    "classification, accumulation": (runs.classification, optax.MultiSteps(optax.adam(1e-2), 8)),
    "language model": (
        runs.language_model,
        optax.adamw(optax.warmup_cosine_decay_schedule(0, 5e-3, 200, STEPS)),
    ),
    "language model, restarts": (runs.language_model, optax.adam(_restarts)),
    "regression, batches of one": (_noise(lambda _: 0.3, rows=1), adam),
    "regression, Student's t noise": (
        lambda: runs.regression(lambda key, _: 0.3 * random.t(key, 4, (32,))),
        adam,
    ),
    "regression, a noisier second task": (_noise(lambda step: jnp.where(step < ONSET, 0.1, 2)), adam),
    "an exact fit": (runs.exact_fit, optax.adam(1e-2)),
    "actor and critic, dense rewards": (lambda: runs.actor_critic(lambda x: 10 * x, False), optax.adam(3e-3)),
    "actor and critic, sparse rewards": (lambda: runs.actor_critic(lambda x: 10.0 * (x > 1.4), True), adam),
    "actor and critic, costs": (lambda: runs.actor_critic(lambda x: -((x - 1) ** 2), True), optax.adam(1e-2)),
    "Q-learning": (runs.q_learning, optax.adam(1e-2)),
    "GAN": (lambda: runs.gan(False), optax.adam(2e-3, 0.5)),
    "Wasserstein GAN": (lambda: runs.gan(True), optax.rmsprop(1e-3)),
    "variational inference, Poisson": (lambda: runs.variational_inference(False), optax.adam(2e-2)),
    "variational inference, funnel": (lambda: runs.variational_inference(True), optax.adam(2e-2)),
    "variational autoencoder": (runs.autoencoder, adam),
    "PINN": (lambda: runs.physics(3), optax.adam(3e-3)),
    "PINN, stiff": (lambda: runs.physics(12), optax.adam(1e-2)),
    "diffusion": (runs.diffusion, adam),
}
RUINED: dict[str, Run] = {
    "language model, a row weighted 1e6": (lambda: runs.language_model(_once(1e6)), optax.adam(3e-3)),
    "language model, a row weighted 1e3": (lambda: runs.language_model(_once(1e3)), optax.adam(3e-3)),
    "language model, the rate rises to 1": (runs.language_model, optax.adam(_ramp(3e-3, 1.0))),
    "classification, a row weighted 1e5": (lambda: runs.classification(_once(1e5)), adam),
    "classification, the rate times 1,000": (runs.classification, optax.adam(_jump(1e-3, 1e3))),
    "classification, the rate rises to 3": (runs.classification, optax.adam(_ramp(1e-3, 3.0))),
    "regression, one batch in other units": (_noise(lambda step: 0.1 * _once(1e4)(step)), adam),
    "regression, SGD's rate times 30": (_noise(lambda _: 0.1), optax.sgd(_jump(1e-2, 30))),
    "PINN, the rate times 300": (lambda: runs.physics(3), optax.adam(_jump(3e-3, 300))),
    "Q-learning, the rate times 300": (runs.q_learning, optax.adam(_jump(1e-2, 300))),
    "GAN, the rate times 500": (lambda: runs.gan(False), optax.adam(_jump(2e-3, 500), 0.5)),
    "diffusion, the rate rises to 1": (runs.diffusion, optax.adam(_ramp(1e-3, 1.0))),
}


def train(run: Run) -> list[tuple[int | None, np.ndarray]]:
    """Returns, for each seed, the step of the first warning and the losses up to any NaN."""
    task, tx = run[0](), run[1]

    @jax.jit
    def step(params: Any, states: Any, key: jax.Array, number: Any) -> Any:
        params, states, losses = list(params), list(states), []
        for player, loss_of in enumerate(task.losses):
            loss, grads = jax.value_and_grad(loss_of)(params, random.fold_in(key, number), number)
            updates, states[player] = tx.update(grads[player], states[player], params[player])
            params[player] = optax.apply_updates(params[player], updates)
            losses.append(loss)
        return params, states, losses

    def with_seed(seed: int) -> tuple[int | None, np.ndarray]:
        guarded, key, curve = sn.guard(step, budget=0), random.key(seed), []
        params, states = list(task.params), list(map(tx.init, task.params))
        with warnings.catch_warnings(record=True) as caught, contextlib.suppress(sn.NonFiniteError):
            warnings.simplefilter("always", sn.SpikeWarning)
            for number in range(STEPS):
                params, states, losses = guarded(params, states, key, number)
                curve.append(losses)
        steps = [warning.message.step for warning in caught if isinstance(warning.message, sn.SpikeWarning)]
        return min(steps, default=None), np.array(jax.device_get(curve))

    return list(map(with_seed, range(SEEDS)))


def warnings_of_spikes() -> Table:
    """For each of three seeds, how many steps after the change the first warning came"""
    alarms = []
    for name, run in HEALTHY.items():
        timing.announce(name)
        alarms += [name for step, _ in train(run) if step is not None]
    table = [["", "steps", "the highest loss, over the first"]]
    table.append([f"{len(HEALTHY)} healthy runs", f"false alarms: {'; '.join(alarms) or 'none'}", ""])
    for name, run in RUINED.items():
        timing.announce(name)
        results = train(run)
        late = ("never" if step is None else str(step - ONSET) for step, _ in results)
        peaks = (
            f"{(losses / losses[0]).max():.0e}".replace("e+0", "e").replace("e+", "e")
            for _, losses in results
        )
        table.append([name, ", ".join(late), ", ".join(peaks)])
    return table
