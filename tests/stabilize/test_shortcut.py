"""JAX's own derivative runs first, under every transformation, and the repair only where that fails."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import xla_metadata

import stablenum as sn
from tests.stabilize.support import gradient, slow_except
from tests.support import assert_close, compilations, quick_jit

W = jnp.array([[2.0, 0.5], [0.5, 1.0]])
HEALTHY, SINGULAR = jnp.ones((3, 2)), jnp.ones((3, 2)).at[1].set(0)


def loss(w, x):
    return jnp.cos(jnp.linalg.norm(x + w - W[0], axis=-1)).sum()


def twin(w, x):
    """Has the same first two derivatives: a row at the origin gets the series of the cosine."""
    square = jnp.sum((x + w - W[0]) ** 2, -1)
    return jnp.where(square > 0, jnp.cos(jnp.sqrt(jnp.where(square > 0, square, 1))), 1 - square / 2).sum()


TRANSFORMS = {
    "grad": lambda wrap, f: jax.value_and_grad(wrap(f)),
    "forward": lambda wrap, f: jax.jacfwd(wrap(f)),
    "forward twice": lambda wrap, f: jax.jacfwd(jax.jacfwd(wrap(f))),
    "reverse over forward": lambda wrap, f: jax.jacrev(jax.jacfwd(wrap(f))),
    "per example": lambda wrap, f: jax.vmap(jax.grad(wrap(f)), (None, 0)),
    "grad of vmap": lambda wrap, f: jax.grad(lambda w, x: jax.vmap(wrap(f), (None, 0))(w, x).sum()),
    "grad of scan": lambda wrap, f: jax.grad(lambda w, x: lax.map(lambda row: wrap(f)(w, row), x).sum()),
    "closure": lambda wrap, f: jax.grad(lambda w, x: wrap(lambda: (f(w, x), x.argmax()))()[0]),
}


@pytest.mark.parametrize("name", slow_except(TRANSFORMS, "grad", "forward"))
def test_it_has_the_derivative_of_a_smooth_twin(name):
    ours, true = (
        quick_jit(TRANSFORMS[name](sn.stabilize, loss)),
        quick_jit(TRANSFORMS[name](lambda f: f, twin)),
    )
    for x in (HEALTHY, SINGULAR):
        assert_close(ours(W[0], x), true(W[0], x), 1e-3, 1e-4)


def test_only_a_failing_step_runs_the_function_again():
    calls = []

    def counted(x):
        def host(x):
            calls.append(1)
            return np.ones_like(x)

        return jnp.sqrt(x) * jax.pure_callback(host, jax.ShapeDtypeStruct((), x.dtype), lax.stop_gradient(x))

    step = quick_jit(jax.grad(sn.stabilize(counted)))
    assert (float(step(4.0)), len(calls)) == (0.25, 1)
    assert float(step(0.0)) == 0 and len(calls) > 2


def test_outside_jit_a_norm_at_zero_compiles_nothing_again():
    slopes, x = jax.grad(sn.stabilize(lambda x: jnp.linalg.norm(x) + x[0])), jnp.zeros(2)
    slopes(x)
    with compilations() as compiled:
        got = slopes(x)
    assert (got.tolist(), compiled) == ([1, 0], [])


def test_a_finite_element_keeps_its_bits_beside_a_repaired_one():
    def f(x):
        return jnp.sum(jnp.sqrt(x) ** 2 / (3 + x))

    x = jnp.linspace(0, 7, 50, dtype=jnp.bfloat16)
    ours, plain = gradient(f, x), quick_jit(jax.grad(f))(x)
    assert ours[1:].tolist() == plain[1:].tolist()
    assert np.isnan(float(plain[0])) and float(ours[0]) == pytest.approx(1 / 3, rel=1e-2)


def test_an_auxiliary_result_may_come_from_a_while_loop():
    def f(x):
        return jnp.sqrt(x).sum(), lax.while_loop(lambda c: c < 10, lambda c: c * 2, x[0])

    slopes, aux = quick_jit(jax.grad(sn.stabilize(f), has_aux=True))(jnp.full(4, 4.0).at[1].set(0))
    assert (slopes[:3].tolist(), aux) == ([0.25, 0, 0.25], 16)


def test_a_call_that_carries_metadata_can_be_differentiated():
    if not hasattr(xla_metadata, "xla_metadata_call"):
        pytest.skip("this JAX has no xla_metadata_call")
    assert_close(gradient(xla_metadata.xla_metadata_call(group="a")(jnp.sin), 1.0), np.cos(1))


def test_a_network_without_a_singular_operand_compiles_no_search():
    def network(x, epsilon):
        x = x * lax.rsqrt(jnp.mean(x**2) + epsilon)
        return jax.nn.softmax(x)[0] + jax.nn.logsumexp(x)

    def loops(epsilon):
        return "while" in str(jax.make_jaxpr(jax.grad(sn.stabilize(lambda x: network(x, epsilon))))(W[0]))

    assert (loops(1e-6), loops(0.0)) == (False, True)


@pytest.mark.parametrize("are_last_real", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_singular_point_that_stands_is_masked_or_is_a_plain_norm_needs_no_search(are_last_real):
    """The diagonal never moves. The last two points do, and their distance is discarded or has a corner."""
    calls, is_real = [], np.array([True, True, are_last_real, are_last_real])

    def energy(x):
        one = jax.pure_callback(
            lambda x: calls.append(1) or np.float32(1),
            jax.ShapeDtypeStruct((), "float32"),
            lax.stop_gradient(x),
        )
        squares = ((x[:, None] - x) ** 2).sum(-1)
        distances = jnp.sqrt(squares) if are_last_real else squares**0.5
        return (distances * (is_real[:, None] & is_real)).sum() * one

    slopes = gradient(energy, jnp.array([[1.0], [3.0], [0.0], [0.0]])).ravel().tolist()
    assert slopes == ([2, 6, -4, -4] if are_last_real else [-2, 2, 0, 0])
    assert len(calls) < 10  # A search takes hundreds.
