"""A repair runs the function many times, and the outside world sees one run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

from tests.stabilize.support import gradient
from tests.support import assert_close


@pytest.mark.slow
def test_a_message_is_sent_once():
    seen = []

    def loss(x):
        jax.debug.callback(seen.append, x)
        return jnp.sqrt(x) ** 2

    assert_close(gradient(loss, 0.0), 1.0)
    jax.effects_barrier()
    assert seen == [0]


@pytest.mark.slow
def test_a_callback_is_asked_once_in_each_iteration():
    answers = iter(np.float32([2, 3, 100]))

    def step(total, x):
        weight = io_callback(lambda: next(answers), jax.ShapeDtypeStruct((), jnp.float32), ordered=True)
        return total + weight * jnp.sqrt(x) ** 2, None

    assert_close(gradient(lambda xs: lax.scan(step, 0.0, xs)[0], jnp.zeros(2)), np.array([2, 3]))
    assert next(answers) == 100


@pytest.mark.slow
def test_a_reference_is_changed_once():
    count = jax.new_ref(jnp.float32(2))

    def loss(x):
        count[...] += 1
        return count[...] * jnp.sqrt(x) ** 2

    assert_close(gradient(loss, 0.0), 3.0)
    assert count[...] == 3


@pytest.mark.slow
def test_a_nearby_run_trips_no_runtime_check():
    equinox = pytest.importorskip("equinox")

    def loss(x):
        root = jnp.sqrt(x)
        return jnp.cos(equinox.error_if(root, root != 0, "moved"))

    assert_close(gradient(loss, 0.0), -0.5, 1e-3)
