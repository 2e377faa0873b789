"""The Kullback-Leibler divergence, and `safe_logsumexp` with factors."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import stablenum as sn
from tests.ops.catalog import assert_matches
from tests.support import quick_jit

INF, NAN = np.inf, np.nan
LARGEST = float(np.finfo(np.float32).max)


def by_rows(fn, *operands):
    run = quick_jit(jax.vmap(jax.value_and_grad(fn, (0, 1))))
    return jax.device_get(run(*(np.float32(x) for x in operands)))


def test_divergence_with_excluded_entries():
    rows = [
        ([0, 0, -INF], [0, 0, 0], np.log(1.5), [0, 0, 0], [-1 / 6, -1 / 6, 1 / 3]),
        ([0, 0, -INF], [7, 7, -INF], 0, [0, 0, 0], [0, 0, 0]),
        ([-INF] * 3, [1, 2, 3], 0, [0, 0, 0], [0, 0, 0]),
        ([-INF] * 3, [-INF] * 3, 0, [0, 0, 0], [0, 0, 0]),
        ([0, 1, -200], [0, 1, -INF], LARGEST, [0, 0, 0], [0, 0, 0]),
        ([0, 0, -INF], [3e38, -3e38, 0], 3e38, [-1.5e38, 1.5e38, 0], [0.5, -0.5, 0]),
        ([NAN, 0, -INF], [0, 0, -INF], NAN, [NAN, NAN, 0], [NAN, NAN, 0]),
        ([-INF] * 3, [NAN, 0, 0], NAN, [0, 0, 0], [NAN] * 3),
    ]
    p, q, *want = zip(*rows, strict=True)
    values, gradients = by_rows(sn.safe_kl_divergence, p, q)
    for got, expected in zip((values, *gradients), want, strict=True):
        np.testing.assert_allclose(got, expected, 1e-6, 1e-7)


def test_divergence_of_equal_and_of_close_logits():
    p, noise = np.random.default_rng(0).standard_normal((2, 3, 1000)).astype(np.float32)
    q = p + np.float32([[0], [1e-3], [1e-1]]) * noise
    values, gradients = by_rows(sn.safe_kl_divergence, p, q)
    wide = (scipy.special.softmax(x.astype(float), -1) for x in (p, q))
    np.testing.assert_allclose(values, scipy.special.rel_entr(*wide).sum(-1), 2e-6)
    np.testing.assert_array_equal(np.array(gradients)[:, 0], 0)


def test_where_excludes_an_entry_from_both_distributions():
    where = np.array([True, False, True])
    masked = by_rows(functools.partial(sn.safe_kl_divergence, where=where), [[1, NAN, 2]], [[3, INF, 1]])
    p, q = scipy.special.softmax([[1.0, 2.0], [3.0, 1.0]], -1)
    value = scipy.special.rel_entr(p, q).sum()
    by_p, by_q = (np.insert(g, 1, 0)[None] for g in (p * (np.log(p / q) - value), q - p))
    assert_matches(masked, (np.array([value]), (by_p, by_q)))


def test_factors_and_signs_agree_with_scipy():
    x, b = np.random.default_rng(0).standard_normal((2, 5, 6)).astype(np.float32)
    b = b[0] * [1, 1, 0, 1, 1, 1]
    options = {"axis": -1, "keepdims": True, "return_sign": True}
    got = quick_jit(lambda x, b: sn.safe_logsumexp(x, b=b, **options))(x, b)
    want = scipy.special.logsumexp(x.astype(float), b=b, **options)
    assert set(want[1].flat) == {-1, 1}
    assert_matches(got, tuple(want))


def test_factors_that_exclude_cancel_or_leave_the_range():
    rows = [
        ([1, NAN, INF], [2, 0, 0], 1 + np.log(2), [1, 0, 0], [0.5, 0, 0]),
        ([1, -INF, -INF], [2, INF, 1], 1 + np.log(2), [1, 0, 0], [0.5, 0, 0]),
        ([1, 2, 3], [0, 0, 0], -LARGEST, [0, 0, 0], [0, 0, 0]),
        ([5, 5, 5], [2, -1, -1], -LARGEST, [0, 0, 0], [0, 0, 0]),
        ([0, 0, 0], [3e38, 3e38, 0], np.log(6e38), [0.5, 0.5, 0], [0, 0, 0]),
        ([0, -100, 0], [1e-30, 1e30, 0], np.log(1e30) - 100, [0, 1, 0], [np.exp(100) / 1e30, 1e-30, 0]),
        ([0, 0, 0], [1, -2, 0], NAN, [NAN, NAN, 0], [NAN, NAN, 0]),
        ([0, 0, 0], [1, NAN, 0], NAN, [NAN, NAN, 0], [NAN, NAN, 0]),
    ]
    x, b, *want = zip(*rows, strict=True)
    values, gradients = by_rows(lambda x, b: sn.safe_logsumexp(x, b=b), x, b)
    for got, expected in zip((values, *gradients), want, strict=True):
        np.testing.assert_allclose(got, expected, 1e-6, 1e-15)


@pytest.mark.parametrize("b", [None, 1.0])
def test_the_sign_is_zero_when_nothing_is_left(b):
    x = jnp.array([[1, 2], [-INF, -INF], [NAN, 1], [INF, 1]])
    out, sign = quick_jit(lambda x: sn.safe_logsumexp(x, -1, b=b, return_sign=True))(x)
    np.testing.assert_array_equal(sign, [1, 0, NAN, 1])
    np.testing.assert_allclose(out, [np.logaddexp(1, 2), -LARGEST, NAN, INF], 1e-6)


def test_a_small_logsumexp_keeps_its_digits():
    assert sn.safe_logsumexp(jnp.array([0.0, -50])) == pytest.approx(np.exp(-50), rel=1e-5, abs=0)
