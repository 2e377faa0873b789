"""By default, a NaN that decides a result fails wherever no checked float could show it."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

import stablenum as sn
from tests.support import compilations, failure

KEY, LOGITS = jax.random.key(0), jnp.array([[2.0, -1.0, 5.0, 0.5]])

SAMPLERS = {
    "categorical": lambda logits: jax.random.categorical(KEY, logits),
    "greedy, beside a cache": lambda logits: (logits.argmax(-1), jnp.ones(3)),
    "top_k": lambda logits: lax.top_k(logits, 2)[1],
    "a cast": lambda logits: logits.astype(int),
    "in a loop": lambda logits: lax.map(jnp.argmax, logits),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_temperature_of_zero_is_a_failure(name):
    guarded = sn.guard(jax.jit(lambda logits, temperature: SAMPLERS[name](logits / temperature)))
    guarded(LOGITS, 0.7)
    with pytest.raises(sn.NonFiniteError, match="division by zero"):
        guarded(LOGITS, 0.0)
    with pytest.raises(sn.NonFiniteError, match="NaN in the argument `logits`"):
        guarded(LOGITS.at[0, 1].set(jnp.nan), 0.7)


def test_strict_false_lets_it_pass_and_other_values_are_refused():
    assert sn.guard(jnp.argmax, strict=False)(jnp.array([1.0, jnp.nan])) == 1
    with pytest.raises(TypeError, match="True, False or None"):
        sn.guard(jnp.argmax, strict="yes")


def test_masks_and_zero_probabilities_are_no_failure_and_cost_one_replay_at_most(replays):
    def draw(p, allowed):
        return jax.random.categorical(KEY, jnp.where(allowed, jnp.log(p), -jnp.inf) / 0.7)

    guarded, p = sn.guard(draw), jnp.array([[0.0, 1.0, 0.0], [0.2, 0.3, 0.5]])
    assert guarded(p, jnp.array([[1, 1, 0], [0, 0, 1]], bool)).tolist() == [1, 2] and not replays
    for _ in range(3):  # A row of padding has nothing but the mask.
        guarded(p, jnp.array([[1, 1, 0], [0, 0, 0]], bool))
    assert len(replays) == 1


def test_a_train_step_runs_its_own_executable():
    model = nn.Sequential([nn.Dense(8), nn.relu, nn.Dropout(0.1, deterministic=False), nn.Dense(3)])
    schedule = optax.warmup_cosine_decay_schedule(0, 1e-2, 5, 50)
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))
    x, labels = jnp.ones((4, 5)), jnp.arange(4) % 3

    @jax.jit
    def step(params, opt_state, x):
        def loss(params):
            logits = model.apply(params, x, rngs=KEY)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), logits

        (value, logits), grads = jax.value_and_grad(loss, has_aux=True)(params)
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, value, (logits.argmax(1) == labels).mean()

    params = model.init(KEY, x)
    step(params, opt_state := tx.init(params), x)
    with compilations() as compiled:
        sn.guard(step)(params, opt_state, x)
    assert not any("step" in name for name in compiled), compiled


def test_an_ignored_output_shows_nothing():
    def step(x):
        return {"score": (score := jnp.sqrt(x)), "best": score.argmax()}

    assert failure(step, jnp.array([4.0, -1.0]), ignore="score").report.origin.primitive == "sqrt"
