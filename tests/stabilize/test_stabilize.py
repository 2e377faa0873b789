import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

import stablenum as sn
from tests.stabilize.support import gradient, slow_except
from tests.support import all_finite, assert_close, quick_jit

X = jnp.array([-1.0, 0.0, 4.0])


def dropped(x):
    return jnp.where(x > 0, jnp.log(x) * jnp.sqrt(x), x * x)


# d/dx sqrt(x) log(x) = (log(x) + 2) / (2 sqrt(x))
DROPPED_SLOPE = jnp.array([-2.0, 0.0, (np.log(4) + 2) / 4])
WRAPPERS = {
    "plain": lambda f: f,
    "scan": lambda f: lambda x: lax.scan(lambda c, x: (c + f(x), None), 0.0, x, reverse=True)[0],
    "cond": lambda f: lambda x: lax.cond(x[0] < 0, f, jnp.sin, x),
    "custom_jvp": lambda f: _with_jvp(f),
}


def _with_jvp(f):
    g = jax.custom_jvp(f)
    g.defjvp(functools.partial(jax.jvp, f))
    return g


@pytest.mark.parametrize("name", slow_except(WRAPPERS, "plain"))
def test_a_discarded_branch_leaks_nothing(name):
    f = WRAPPERS[name](dropped)
    assert_close(gradient(lambda x: f(x).sum(), X), DROPPED_SLOPE)
    assert_close(sn.stabilize(f)(X), f(X), rtol=0, atol=0)


def test_while_loop_in_forward_mode():
    def f(x):
        return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] + jnp.sqrt(x)), (0, 0 * x))[1]

    assert jax.jvp(sn.stabilize(f), (X[1:],), (jnp.ones(2),))[1].tolist() == [0, 0.5]


@pytest.mark.slow
def test_vmap_outside_and_eager():
    assert_close(jax.vmap(jax.grad(sn.stabilize(dropped)))(X), DROPPED_SLOPE)


PRODUCTS = {
    "convolution": lambda w, x: lax.conv(x[:, None], w.T[:, None], (1,), "VALID")[..., 0],
    "einsum": lambda w, x: jnp.einsum("jkb,ibj->ik", jnp.stack([w, 2 * w], -1), jnp.stack([x, x], 1)),
    "ragged": lambda w, x: lax.ragged_dot(x, jnp.stack([w, 2 * w]), jnp.array([len(x) - 1, 1])),
    "solve": lambda w, x: jax.vmap(lambda row: jnp.linalg.solve(w + jnp.diag(row), row))(x),
    "cholesky": lambda w, x: jax.vmap(lambda row: jnp.linalg.cholesky(w + jnp.diag(row))[1])(x),
    "softmax": lambda w, x: (
        jax.nn.log_softmax(x * w[0]) + jax.nn.softmax(x * w[1]) + (x * w[0]).max(1)[:, None]
    ),
}


@pytest.mark.parametrize("name", slow_except(PRODUCTS, "einsum", "convolution"))
def test_masked_rows_give_the_gradient_of_the_other_rows(name):
    w, x = jnp.array([[2.0, 0.5], [0.5, 1.0]]), jnp.array([[1.0, 2.0], [jnp.nan, jnp.inf], [0.5, 0.1]])

    def loss(w, x):
        return jnp.where(jnp.isnan(x[:, :1]), 0, jnp.sin(PRODUCTS[name](w, x))).sum()

    assert not all_finite(quick_jit(jax.grad(loss))(w, x))
    assert_close(gradient(loss, w, x), quick_jit(jax.grad(loss))(w, x[::2]), rtol=1e-4)


def test_a_singular_matrix_that_is_masked_leaks_nothing():
    def loss(scale, matrices):
        solved = jnp.linalg.solve(scale * matrices, jnp.ones((2, 2, 1)))
        return jnp.where(jnp.array([True, False])[:, None, None], solved, 0).sum()

    assert_close(gradient(loss, 2.0, jnp.stack([jnp.eye(2), jnp.ones((2, 2))])), jnp.array(-0.5))


BAD = [
    (jnp.sqrt, -1.0),
    (jnp.log, 0.0),
    (jnp.exp, 100.0),
    (lambda x: x * jnp.nan, 1.0),
    (lambda x: jnp.ones(2) @ (x * jnp.array([jnp.nan, 1.0])), 1.0),
    (lambda x: jax.nn.logsumexp(x * jnp.array([jnp.nan, 1.0])), 1.0),
    (lambda x: jnp.linalg.cholesky(x * jnp.eye(2)).sum(), -1.0),
    (lax.rsqrt, 1e-30),
    (lambda x: 1 / x, 1e-25),
    (lambda x: x**-1.0, 1e-25),
    (sn.safe_rsqrt, 1e-30),
    (lambda x: 1e30 * jnp.sqrt(x), 1e-30),
    (jnp.sqrt, 0.0),  # The only one to repair.
]


@pytest.mark.slow
@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
def test_a_bad_value_and_a_true_overflow_stay_visible(mode):
    def each(xs):
        return jnp.stack([f(x) for (f, _), x in zip(BAD, xs, strict=True)])

    slopes = quick_jit(mode(sn.stabilize(each)))(jnp.array([x for _, x in BAD])).diagonal()
    assert not np.isfinite(slopes[:-1]).any() and slopes[-1] == 0


def test_a_cotangent_that_overflows_stays_visible_to_loss_scaling():
    def loss(x):
        return 1e6 * jnp.sqrt(x.astype(jnp.float16)).astype(jnp.float32).sum()

    assert not np.isfinite(gradient(loss, X[1:])[1])


def test_a_slope_that_the_plain_formula_overflows_on_the_way_to():
    slopes = gradient(lambda y: 1e-25 / y[0] + jnp.arctan2(y[1], 1e-25), jnp.full(2, 1e-25))
    assert_close(slopes, jnp.array([-1e25, 0.5e25]))


def test_a_users_own_rules_keep_their_meaning():
    rounded = jax.custom_jvp(lambda x: jnp.round(x))
    rounded.defjvps(lambda t, out, x: t)
    clipped = jax.custom_vjp(jnp.log)
    clipped.defvjp(lambda x: (jnp.log(x), x), lambda x, ct: (jnp.clip(ct / x, -0.5, 0.5),))
    assert gradient(lambda x: (3 * rounded(x)).sum(), X).tolist() == [3, 3, 3]
    assert gradient(lambda x: jnp.where(x > 0, 8 * clipped(x), 0).sum(), X).tolist() == [0, 0, 0.5]


@pytest.mark.slow
def test_static_arguments_auxiliary_results_and_nnx_modules():
    model = nnx.Sequential(
        nnx.Linear(3, 2, rngs=nnx.Rngs(0)), nnx.BatchNorm(2, momentum=0.5, rngs=nnx.Rngs(0))
    )

    def loss(model, x, power, name):
        return sum(jnp.linalg.norm(model(x)) for _ in range(power)), name

    (value, name), grads = nnx.value_and_grad(sn.stabilize(loss), has_aux=True)(
        model, jnp.zeros((4, 3)), 2, "n"
    )
    assert (value, name) == (0, "n") and all_finite(grads)
    assert model.layers[1].var[...].tolist() == [0.25, 0.25]


def test_an_overflowed_loss_gets_no_finite_gradient():
    loss = sn.stabilize(lambda x: jnp.log(jnp.exp(x).sum()))
    value, slopes = quick_jit(jax.value_and_grad(loss))(jnp.array([100.0, 1.0]))
    assert np.isinf(value) and np.isnan(slopes[0])


def test_a_rule_that_multiplies_by_nan_is_not_hidden():
    broken = jax.custom_vjp(lambda x, m: x)
    broken.defvjp(lambda x, m: (x, m), lambda m, ct: (ct @ m, None))
    assert np.isnan(gradient(lambda x, m: broken(x, m).sum(), X, jnp.full((3, 3), jnp.nan))).all()


def test_outside_grad_it_says_what_to_write():
    with pytest.raises(TypeError, match=r"jax.grad\(sn.stabilize\(loss\)\)"):
        sn.stabilize(jax.jit(jax.grad(jnp.linalg.norm)))(X)


def test_forward_mode_at_a_masked_class():
    logits, labels = jnp.array([1, -jnp.inf, 0]), np.float32([1, 0, 0])
    slopes = quick_jit(jax.jacfwd(sn.stabilize(lambda x: optax.safe_softmax_cross_entropy(x, labels))))(
        logits
    )
    assert_close(slopes, np.array([-1, 0, 1]) / (1 + np.e))


@pytest.mark.slow
def test_a_tangent_that_reaches_a_carry_in_the_second_trip():
    def f(x):
        def step(carry, _):
            return (x, carry[0], jnp.cos(jnp.sqrt(carry[1]))), None

        return lax.scan(step, (1.0, 1.0, 1.0), length=3)[0][2]

    assert_close(gradient(f, 0.0), -0.5, 1e-3)


@pytest.mark.slow
def test_an_epsilon_that_float16_loses_guards_nothing():
    def f(x):
        return jnp.sqrt((x * x + 1e-10).astype(jnp.float16)).astype(jnp.float32) + x

    assert gradient(f, 0.0) == 1


def test_a_result_that_would_hold_a_tracer_is_refused():
    @dataclasses.dataclass
    class Metrics:
        values: object

    with pytest.raises(TypeError, match="a Metrics that holds arrays and is not a pytree"):
        sn.stabilize(lambda x: (x.sum(), Metrics({"loss": x.sum()})))(X)
    assert sn.stabilize(lambda x: (x.sum(), Metrics("name")))(X)[1] == Metrics("name")


@pytest.mark.parametrize("returns", [False, True])
def test_a_numpyro_model_is_told_what_to_wrap(returns):
    numpyro = pytest.importorskip("numpyro")

    def model():
        value = numpyro.sample("value", numpyro.distributions.Normal())
        return value if returns else None

    with pytest.raises(TypeError, match=r"NumPyro model.*ELBO.*potential_fn"):
        numpyro.handlers.trace(numpyro.handlers.seed(sn.stabilize(model), 0)).get_trace()


def test_a_function_that_returns_nothing_is_refused():
    with pytest.raises(TypeError, match="returns nothing"):
        sn.stabilize(lambda x: None)(X)
