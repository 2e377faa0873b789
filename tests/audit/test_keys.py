"""Steps that fail on a rare draw."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

from tests.audit.support import assert_clean, audited, normal
from tests.support import all_finite, four_devices, mesh

X = normal(8, 3)


def rare_time(x, key):
    return x / jax.random.randint(key, (8, 1), 0, 1999)  # guilty


def gumbel_by_hand(x, key):
    return x - jnp.log(jax.random.uniform(jax.random.fold_in(key, 1), (64, 8, 3)))  # guilty


def dropout_of_a_whole_row(x, key):
    return x / (jax.random.bernoulli(key, 0.85, x.shape) * (1 + x * x)).sum(1, keepdims=True)  # guilty


def assert_found(step, *args):
    result = audited(step, *args)
    (finding,) = result.findings
    assert finding.origin.source.endswith("# guilty") and "rare draw" in finding.trigger, str(result)
    assert result.complete and not all_finite(step(*finding.inputs[0]))
    return finding.inputs[0]


@pytest.mark.parametrize("step", [rare_time, gumbel_by_hand, dropout_of_a_whole_row])
@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_a_rare_draw_is_found_with_the_data_as_it_was(step, make_key):
    x, key = assert_found(jax.jit(step), X, make_key(0))
    np.testing.assert_array_equal(x, X)
    assert jax.typeof(key) == jax.typeof(make_key(0))


def test_the_key_of_an_nnx_object():
    step = nnx.jit(lambda rngs, x: rare_time(x, rngs()))
    assert_found(step, nnx.Rngs(0), X)


@four_devices
@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_under_set_mesh(kind):
    with jax.set_mesh(mesh(kind=kind)):
        args = jax.device_put(X, jax.P("data")), jax.device_put(jax.random.key(0), jax.P())
        assert [x.sharding for x in assert_found(jax.jit(gumbel_by_hand), *args)] == [
            x.sharding for x in args
        ]


def test_draws_that_are_handled_well_are_no_finding():
    def step(x, key):
        u = jax.random.uniform(key, x.shape, jnp.bfloat16)
        return jnp.where(u > 0, jnp.log(u), 0), x + jax.random.normal(key, x.shape) + jax.random.gumbel(key)

    assert assert_clean(jax.jit(step), X, jax.random.key(0)).tried["random keys"] > 1000


def test_a_key_that_is_fixed_or_no_input_is_mentioned():
    assert assert_clean(rare_time, X, jax.random.key(0), fixed="key").fixed == ("key",)
    assert "key that is no input" in assert_clean(lambda x: rare_time(x, jax.random.key(0)), X).notes[0]
