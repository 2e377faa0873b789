"""The warning for a run that is ruined and stays finite."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import stablenum as sn
from stablenum._guard.spikes import LossWatch
from stablenum._step.losses import loss_positions
from stablenum._step.policy import Policy
from stablenum._step.step import Step

SLOPE = np.float32([1, -2, 3])


def squared_error(w, x):
    return jnp.mean((x @ w - x @ SLOPE - 0.1 * jnp.sin(9 * x[:, 0])) ** 2)


@jax.jit
def step(w, rate, x):
    loss, grad = jax.value_and_grad(squared_error)(w, x)
    return w - rate * grad / jnp.maximum(1, jnp.linalg.norm(grad) * (rate < 1)), {
        "norm": 1e3 * x.max(),
        "fit": loss,
    }


def batches(count, bad=()):
    random = np.random.default_rng(0)
    for number in range(count):
        x = random.normal(size=(16, 3)).astype(np.float32)
        x[11] *= 1e6 if number in bad else 1
        yield x


def heard(run):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run()
    assert {warning.filename for warning in caught} <= {__file__}
    return [warning.message for warning in caught]


def train(data, rate=lambda _: 0.05, **options):
    w = jnp.zeros(3)
    with sn.guard(step, **options) as guarded:
        for number, x in enumerate(data):
            w, _ = guarded(w, rate(number), x)
    return w


@pytest.mark.parametrize("lag", [0, 3])
def test_a_bad_row_is_named_and_dumped(lag, tmp_path):
    (warning,) = heard(lambda: train(batches(150, [90]), lag=lag, dump=tmp_path))
    report = warning.report
    assert (report.step, report.examples, report.spike.path, report.ok) == (90, (11,), "out/1/fit", False)
    assert report.spike.value > 1e3 > 1 > report.spike.usual and "sn.skip_spikes" in str(warning)
    assert sn.load_dump(warning.dump).report == report


def test_a_divergence_blames_the_state():
    (warning,) = heard(lambda: train(batches(112), lambda number: 0.05 if number < 100 else 3.0))
    assert 100 < warning.step < 110 and warning.report.examples == ()
    assert "not the data" in warning.report.examples_note and "learning rate" in str(warning)


def test_a_guard_issues_three_at_most_and_still_dumps_a_failure(tmp_path):
    def run():
        with pytest.raises(sn.NonFiniteError) as caught:
            train([*batches(400, range(50, 400, 60)), np.full((16, 3), np.nan, np.float32)], dump=tmp_path)
        assert sn.load_dump(caught.value.dump).report.step == 400

    assert [warning.step for warning in heard(run)] == [50, 110, 170]


def test_it_can_be_an_error_or_be_turned_off():
    with pytest.raises(sn.SpikeWarning):  # The tests' filter makes every warning an error.
        train(batches(100, [90]))
    assert not heard(lambda: train(batches(100, [90]), history=False))


def test_a_loss_that_only_a_running_total_holds():
    model = nnx.Linear(3, 1, rngs=nnx.Rngs(0))
    optimizer, mean = nnx.Optimizer(model, optax.adam(0.02), wrt=nnx.Param), nnx.metrics.Average()

    @sn.guard
    @nnx.jit
    def update(model, optimizer, mean, x):
        loss, grads = nnx.value_and_grad(lambda model: squared_error(model.kernel[...][:, 0], x))(model)
        optimizer.update(model, grads)
        mean.update(values=loss)

    def run():
        for number, x in enumerate(batches(200, [150])):
            update(model, optimizer, mean, x)
            if number == 99:
                mean.reset()

    assert [(warning.step, warning.report.examples) for warning in heard(run)] == [(150, (11,))]


def test_queries_and_keys_that_grew_get_their_own_advice():
    @jax.jit
    def attend(params, x):
        loss, grads = jax.value_and_grad(lambda p: 5 / p["out"] + jnp.mean(p["query"] * x))(params)
        return {"query": 1.1 * params["query"] + 0 * grads["query"], "out": params["out"] + 1}, loss

    def run():
        guarded, params = sn.guard(attend), {"query": jnp.float32(1e-3), "out": jnp.float32(1)}
        for _ in range(150):
            params, _ = guarded(params, np.ones(4, np.float32))

    (warning,) = heard(run)
    assert "params/query" in str(warning) and "Normalize queries" in str(warning)


def _with_aux(w, x):
    fit, size = squared_error(w, x), (w * w).sum()
    loss = fit + size
    return loss, (fit, size, jnp.exp(loss), (x @ w).max())


def _two_players(w, x):
    first, grad = jax.value_and_grad(squared_error)(w, x)
    second, grad = jax.value_and_grad(lambda w: jnp.tanh(x @ w).mean())(w - grad)
    return jnp.linalg.norm(grad), first, second


@pytest.mark.parametrize(
    ("fn", "positions"),
    [
        (jax.value_and_grad(_with_aux, has_aux=True), [0]),
        (jax.value_and_grad(jax.jit(_with_aux), has_aux=True), [0]),
        (jax.value_and_grad(jax.checkpoint(_with_aux), has_aux=True), [0]),
        (
            lambda w, x: jax.vmap(jax.value_and_grad(squared_error), (0, None))(jnp.stack([w, w]), x)[::-1],
            [1],
        ),
        (_two_players, [1, 2]),
        (jax.grad(squared_error), []),
        (squared_error, []),
    ],
)
def test_the_loss_is_what_the_step_differentiates(fn, positions):
    tracer = Step(fn, Policy())
    call = tracer.flatten(((SLOPE, next(batches(1))), {}))
    assert loss_positions(tracer.trace(call.layout, call.arrays).body, ()) == positions


T, NOISE = np.arange(3000), np.random.default_rng(0).normal(size=3000)
CURVES = {
    "a critic that finds sparse rewards late": (
        np.r_[np.geomspace(0.05, 1e-5, 300), np.linspace(0, 4.9, 370) ** 2, np.geomspace(24, 2700, 700)],
        None,
    ),
    "jitter after an exact fit": (np.exp(-T / 30) + 1e-3 * (T % 400 == 399), None),
    "a critic that learns of rewards": (0.01 * (1 + T) ** 0.8 * np.exp(0.3 * NOISE), None),
    "a policy's loss about zero": (0.02 * NOISE * (1 + T / 300), None),
    "sparse rewards": (np.where(T < 600, 0.02 * 0.99**T, 50 * 0.99 ** abs(T - 600)), None),
    "a constant": (0.0 * T, None),
    "a tiny loss that leaps": (1e-8 * np.where(T == 700, 1e6, np.exp(-T / 500)), 700),
    "a negative loss that leaps": (np.where(T == 700, 1e4, -5 - T / 100), 700),
    "a slow climb": (3 * np.exp(-T / 200) + 1.01 ** np.maximum(T - 1500, 0), 1970),
}


@pytest.mark.parametrize("name", CURVES)
def test_the_rule(name):
    (losses, step), watch = CURVES[name], LossWatch()
    alarms = [number for number, loss in enumerate(losses.tolist()) if watch.see(loss)]
    assert alarms == ([pytest.approx(step, abs=0.02 * step)] if step else [])
