"""Factorizations at repeated and zero values, against central differences of NumPy in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stablenum as sn
from tests.support import all_finite, assert_close, quick_jit

WEIGHTS = np.random.default_rng(0).standard_normal((4, 4))


def weigh(x):
    return (x * WEIGHTS[: x.shape[0], : x.shape[1]]).sum()


def polar(xp, a):
    u, _, vh = xp.linalg.svd(a, full_matrices=False)
    return weigh(u @ vh)


def best_rank_one(xp, a):
    u, s, vh = xp.linalg.svd(a, full_matrices=False)
    return weigh(s[0] * u[:, :1] @ vh[:1])


def gram(xp, a):
    r = xp.linalg.qr(a)[1]
    return weigh(r.T @ r)


def first_column(xp, a):
    q = xp.linalg.qr(a)[0][:, :1]
    return weigh(q @ q.T)


def matrix_root(xp, a):
    values, vectors = xp.linalg.eigh((a + a.T) / 2)
    return weigh((vectors * xp.sqrt(values)) @ vectors.T)


def shrinkage(xp, a):
    u, s, vh = xp.linalg.svd(a, full_matrices=False)
    return weigh((u * xp.tanh(s)) @ vh)


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


CASES = [
    (matrix_root, np.eye(3)),
    slow(matrix_root, np.diag([4.0, 4.0, 1.0])),
    slow(shrinkage, np.eye(4, 3) * [1, 1, 0]),
    slow(polar, 2 * np.eye(4, 2)),
    slow(best_rank_one, np.diag([2.0, 0.0, 0.0])[:2]),
    slow(gram, np.array([[1.0, 2.0, 0.0], [0.0, 1.0, 0.0], [3.0, 1.0, 0.0]])),
    slow(first_column, np.array([[1.0, 0.0], [2.0, 0.0], [3.0, 0.0]])),
]


@pytest.mark.parametrize(("loss", "a"), CASES)
def test_a_loss_that_ignores_the_basis_gets_its_true_gradient(loss, a):
    steps = 1e-6 * np.eye(a.size).reshape(-1, *a.shape)
    want = np.reshape([(loss(np, a + h) - loss(np, a - h)) / 2e-6 for h in steps], a.shape)
    assert not all_finite(quick_jit(jax.grad(lambda a: loss(jnp, a)))(a))
    assert_close(quick_jit(jax.grad(sn.stabilize(lambda a: loss(jnp, a))))(a), want, 2e-3, 1e-3)


@pytest.mark.slow
def test_the_second_derivative_of_a_matrix_function_at_the_identity():
    def along(xp, t):
        return matrix_root(xp, xp.eye(2) + t * (1 - xp.eye(2)))

    want = (along(np, 1e-4) - 2 * along(np, 0) + along(np, -1e-4)) / 1e-8
    assert_close(quick_jit(jax.grad(jax.grad(sn.stabilize(lambda t: along(jnp, t)))))(0.0), want, 2e-2)


@pytest.mark.slow
def test_a_repair_elsewhere_keeps_the_derivatives_of_regular_matrices():
    def factors(a):
        return jnp.linalg.svd(a, full_matrices=False), jnp.linalg.qr(a)

    def leaking(a):
        return factors(a + 0 * jnp.linalg.norm(0 * a))

    a, da = jax.random.normal(jax.random.key(0), (2, 3, 2), "complex64")
    ours, theirs = quick_jit(lambda: [jax.jvp(f, (a,), (da,)) for f in (sn.stabilize(leaking), factors)])()
    assert_close(ours, theirs, 1e-3, 1e-4)
