import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings

import stablenum as sn
from tests import programs
from tests.stabilize import smooth
from tests.support import all_finite, assert_close


@pytest.mark.slow
@settings(programs.quick, max_examples=2)
@given(programs.stages, programs.stages, programs.inputs)
def test_values_and_finite_gradients_stay_and_repaired_ones_are_true(first, second, x):
    def loss(x):
        return jnp.sum(programs.run(first + second, x) * jnp.arange(16).reshape(4, 4))

    with jax.enable_x64(True):
        x = x.astype(jnp.float64)
        value, plain = jax.jit(jax.value_and_grad(loss))(x)
        same, repaired = jax.jit(jax.value_and_grad(sn.stabilize(loss)))(x)
        steps = 1e-7 * jnp.eye(16).reshape(16, 4, 4)
        ahead, behind = jax.jit(jax.vmap(loss))(x + jnp.concatenate([steps, -steps])).reshape(2, 4, 4)
        assert_close(same, value, 1e-13, 0)
        assert_close(jnp.where(np.isfinite(plain), plain, repaired), repaired, 1e-12, 1e-13)
        assert_close(repaired, (ahead - behind) / 2e-7, 1e-4, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 3, 26, 29])
def test_a_smooth_function_gets_its_true_gradient(seed):
    function, point = smooth.generate(seed)
    f, true = functools.partial(function, smooth.JAX), smooth.true_gradient(function, point)
    derivative = jax.jacfwd if seed % 4 == 3 else jax.grad
    own, repaired = jax.jit(lambda p: (derivative(f)(p), derivative(sn.stabilize(f))(p)))(point)
    assert not all_finite(own)
    assert_close(repaired, np.where(np.isfinite(own), own, true), 2e-3, 1e-3 * abs(true).max())
