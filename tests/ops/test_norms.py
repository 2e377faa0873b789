"""`safe_norm` of every order."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stablenum as sn
from tests.ops.catalog import assert_matches
from tests.support import quick_jit

INF = np.inf
MAGNITUDES = np.array([1, 1e35, -1e-35])


def numerical_gradient(f, x, step=1e-6):
    """A central difference in float64, in JAX's convention for complex arguments."""
    basis = np.eye(x.size).reshape(x.size, *x.shape)

    def along(unit):
        return np.array([f(x + step * unit * e) - f(x - step * unit * e) for e in basis]) / (2 * step)

    slopes = along(1) - 1j * along(1j) if np.iscomplexobj(x) else along(1)
    return slopes.reshape(*x.shape, *slopes.shape[1:])


@pytest.mark.parametrize(
    ("shape", "order", "dtype"),
    [
        *(((4,), order, np.float32) for order in (0, 0.5, 1, 1.5, 3, 4, 100, INF, -0.5, -2, -INF)),
        *(((3, 2), order, np.float32) for order in ("fro", "nuc", 1, 2, -2, -INF)),
        ((4,), 2, np.complex64),
        ((4,), 1, np.complex64),
        ((2, 3), "nuc", np.complex64),
    ],
)
def test_every_order_against_numpy_at_any_magnitude(shape, order, dtype):
    real, imaginary = np.random.default_rng(0).standard_normal((2, *shape))
    x = real + 1j * imaginary if dtype == np.complex64 else real
    spoilt = x.copy()
    spoilt.flat[1] = np.nan
    batch = np.stack([*(x * m for m in MAGNITUDES), 0 * x, spoilt]).astype(dtype)
    norm = functools.partial(sn.safe_norm, ord=order)
    values, gradients = jax.device_get(quick_jit(jax.vmap(jax.value_and_grad(norm)))(batch))

    plain = functools.partial(np.linalg.norm, ord=order)
    assert_matches(values[:3] / (abs(MAGNITUDES) if order else 1), np.full(3, plain(x)))
    assert_matches(gradients[:3], np.multiply.outer(np.sign(MAGNITUDES), numerical_gradient(plain, x)), 1e-4)
    assert values[3] == 0
    np.testing.assert_array_equal(gradients[3], 0)
    assert np.isnan(values[4])
    assert np.isnan(gradients[4]).all()


@pytest.mark.parametrize(("order", "smooth"), [("nuc", np.eye(3, 2)), (2, np.diag([2.0, 1.0, 1.0]))])
def test_hessians_of_matrix_norms_where_singular_values_tie(order, smooth):
    batch = np.stack([smooth, 0 * smooth, np.ones_like(smooth)]).astype(np.float32)
    hessians = quick_jit(jax.vmap(jax.hessian(functools.partial(sn.safe_norm, ord=order))))(batch)
    gradient = functools.partial(numerical_gradient, functools.partial(np.linalg.norm, ord=order), step=1e-4)
    assert_matches(hessians[0], numerical_gradient(gradient, smooth, 1e-4), 1e-4)
    np.testing.assert_array_equal(hessians[1], 0)
    assert np.isfinite(hessians[2]).all()


@pytest.mark.parametrize("order", [0.5, 1, INF, -1])
def test_normalize_of_other_orders(order):
    x = np.array([[3, -1, 0.5], [3e38, 3e38, 1e38], [0, 0, 0]], np.float32)
    want = x[:2] / np.linalg.norm(x[:2].astype(float), order, -1, keepdims=True)
    assert_matches(quick_jit(functools.partial(sn.safe_normalize, ord=order))(x), np.vstack([want, x[2]]))


def test_ties_share_the_gradient():
    vector, matrix = quick_jit(
        jax.grad(lambda v, m: sn.safe_norm(v, ord=INF) + sn.safe_norm(m, ord=2), (0, 1))
    )(jnp.array([2.0, -2.0, 1.0]), jnp.eye(2))
    assert_matches([vector, matrix], [np.array([0.5, -0.5, 0]), np.eye(2) / 2])


def test_min_norm_is_a_floor_with_no_gradient():
    norm = jax.vmap(jax.value_and_grad(functools.partial(sn.safe_norm, min_norm=2.0)))
    values, gradients = quick_jit(norm)(np.array([[0, 1], [0, 2], [0, 4]], np.float32))
    assert_matches([values, gradients], [np.array([2, 2, 4]), np.array([[0, 0], [0, 0], [0, 1]])])


def test_axes_keep_their_order_and_an_infinity_shows():
    x = np.random.default_rng(0).standard_normal((2, 3, 4)).astype(np.float32)
    options = [
        (1, (2, 0), True),
        (INF, (-1, 1), False),
        (2, (2, 0), True),
        (None, None, True),
        (3, (1,), False),
    ]
    run = quick_jit(lambda x: [sn.safe_norm(x, ord=o, axis=a, keepdims=k) for o, a, k in options])
    assert_matches(run(x), [np.linalg.norm(x, *option) for option in options])
    x[0, 0, 0] = -INF
    assert [float(np.ravel(norm)[0]) for norm in run(x)] == [INF] * len(options)


def test_the_gradient_survives_a_norm_that_overflows():
    value, gradient = quick_jit(jax.value_and_grad(sn.safe_norm))(np.full(4, 3e38, np.float32))
    assert value == INF
    assert_matches(gradient, np.full(4, 0.5))
