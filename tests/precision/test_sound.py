"""Sound steps that have outputs far beyond the tolerance, each for its own reason."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from stablenum._precision.excuses import Excuse
from tests.precision.support import HALF, blamed, normal, sound, training


def attention_loss(dtype):
    model, x = nn.MultiHeadAttention(2, dtype=dtype), normal(0, 4, 16, 16)

    def loss(params, x):
        return jnp.mean((model.apply(params, x).astype(jnp.float32) - x[::-1]) ** 2)

    return loss, model.init(jax.random.key(0), x), x


@pytest.mark.parametrize("dtype, steps", [(jnp.float32, 3), (HALF, 0)])
def test_adam_on_a_key_bias_whose_gradient_is_zero(dtype, steps):
    loss, params, x = attention_loss(dtype)
    found = sound(*training(loss, params, optax.adam(1e-3), x, steps=steps))
    assert (
        found.errors["out/0/params/key/bias"] > 0.1 and found.excused["out/0/params/key/bias"] == Excuse.ZERO
    )
    assert (Excuse.OPTIMIZER in found.excused.values()) == (steps == 0)
    assert set(found.layers) == {f"params/params/{name}" for name in ("query", "key", "value", "out")}


def test_residuals_are_zero_but_for_rounding():
    def residuals(a, b, w):
        gradient = jax.grad(lambda w: jnp.mean((a @ w - b) ** 2))(w)
        return (b - b.mean()).sum(), a[:8] @ jnp.linalg.solve(a[:8], b[:8]) - b[:8], gradient

    a, b = normal(0, 64, 8), normal(1, 64)
    found = sound(residuals, a, b, np.linalg.lstsq(np.float64(a), np.float64(b))[0].astype(np.float32))
    assert found.excused == dict.fromkeys(["out/0", "out/1", "out/2"], Excuse.ZERO)


def test_a_result_that_its_inputs_last_bits_decide_still_counts_if_it_is_not_small():
    def wave(t):
        return jnp.sin(t * 1.7)  # rounds

    blamed(wave, 1e8 + 8 * jnp.arange(32.0))


def test_a_compensated_sum_loses_nothing():
    def step(w, carry, x):
        update = carry - 1e-3 * jax.grad(lambda w: jnp.mean((x @ w) ** 2))(w)
        new = w + update
        return new, update - (new - w)

    found = sound(step, normal(0, 16, 16, dtype=HALF), jnp.zeros((16, 16), HALF), normal(1, 32, 16))
    assert found.excused["out/0"] == Excuse.COMPENSATED


def test_a_few_flips_are_normal_in_training_and_are_named():
    def loss(w, x):
        scores = x.astype(HALF) @ w["router"].astype(HALF) + 4
        return jnp.mean((w["experts"][lax.top_k(scores, 1)[1][:, 0]] - 3 * x) ** 2)

    w = {"router": normal(0, 16, 8) / 8, "experts": 0.1 * normal(1, 8, 16)}
    found = sound(jax.value_and_grad(loss), w, normal(2, 512, 16), tolerance=0.04)
    assert found.excused == {"out/1/experts": Excuse.FLIPS} and "choices of top_k" in found.notes[0]


def test_a_metric_near_zero_that_the_weights_rounding_moves():
    def step(w, x, old):
        def loss(w):
            scores = (x.astype(HALF) @ w.astype(HALF)).astype(jnp.float32)
            return jnp.mean(scores**2), jnp.mean(scores - old)

        return jax.grad(loss, has_aux=True)(w)

    w, x = normal(0, 16, 16), normal(1, 32, 16)
    old = (x.astype(HALF) @ w.astype(HALF)).astype(jnp.float32)
    assert sound(step, w, x, old).excused == {"out/1": Excuse.SENSITIVE}


@pytest.mark.parametrize(
    "fn, args",
    [
        (lambda h: h - h * h / 2, (jnp.float32(1e-8),)),
        (lambda x, w: x + x @ w, (normal(0, 8, 16, dtype=HALF), 1e-3 * normal(1, 16, 16, dtype=HALF))),
    ],
    ids=["a series", "a residual layer"],
)
def test_what_is_near_its_input_need_not_be_state(fn, args):
    assert not sound(fn, *args).state


def test_the_residual_and_the_iterations_of_a_solver():
    def solve(a):
        def going(state):
            return abs(state[0] ** 3 - a).max() > 2e-6

        def improve(state):
            return state[0] - 0.7 * (state[0] - a / state[0] ** 2) / 3, state[1] + 1

        x, count = lax.while_loop(going, improve, (a, 0))
        return x, count, x**3 - a

    assert sound(solve, 2 + abs(normal(0, 64))).excused["out/2"] == Excuse.ZERO
