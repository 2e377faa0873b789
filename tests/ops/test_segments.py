"""The segment functions, against a loop over the segments in float64."""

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
REDUCTIONS = {sn.safe_segment_mean: np.mean, sn.safe_segment_max: np.max, sn.safe_segment_min: np.min}
each_reduction = pytest.mark.parametrize("fn", REDUCTIONS, ids=lambda fn: fn.__name__)


def with_gradient(fn, x, ids, count, **options):
    @quick_jit
    def run(x, ids):
        out, pull_back = jax.vjp(lambda x: fn(x, ids, count, **options), x)
        return out, pull_back(1 + jnp.arange(out.size, dtype=out.dtype).reshape(out.shape))[0]

    return jax.device_get(run(np.float32(x), ids))


@each_reduction
def test_empty_segments_excluded_rows_and_nans(fn):
    ids = np.array([3, -1, 0, 4, 0, 3, -4, 2])
    out, gradient = with_gradient(fn, [1, NAN, 2, INF, 2, NAN, -INF, -7], ids, 4, fill=9.0)
    np.testing.assert_array_equal(out, [2, 9, -7, NAN])
    np.testing.assert_array_equal(gradient, [NAN, 0, 0.5, 0, 0.5, NAN, 0, 3])


@each_reduction
@pytest.mark.parametrize("dtype", ["int8", "uint32"])
def test_trailing_axes_narrow_ids_and_a_fill_for_each_column(fn, dtype):
    rng = np.random.default_rng(0)
    x, ids = rng.standard_normal((20, 2, 3)).astype(np.float32), rng.integers(-1, 4, 20)
    fill = np.float32([1, 2, 3])
    want = [REDUCTIONS[fn](x[ids == k], 0) if k < 4 else np.tile(fill, (2, 1)) for k in range(200)]
    assert_matches(quick_jit(lambda x, ids: fn(x, ids, 200, fill=fill))(x, ids.astype(dtype)), np.array(want))


def test_an_infinity_is_a_value_and_not_an_empty_segment():
    ids = np.array([0, 0, 1])
    out, gradient = with_gradient(sn.safe_segment_max, [-INF, -INF, INF], ids, 2)
    assert (out.tolist(), gradient.tolist()) == ([-INF, INF], [0.5, 0.5, 2])


def test_no_segments():
    for fn in (*REDUCTIONS, sn.safe_segment_softmax):
        out, gradient = with_gradient(fn, [1, NAN], np.arange(2), 0)
        assert not out.any() and not gradient.any()


def test_a_mean_whose_sum_overflows_beside_one_that_is_tiny():
    out, _ = with_gradient(sn.safe_segment_mean, [3e38, 2e-38, 3e38, 4e-38], np.array([0, 1, 0, 1]), 2)
    np.testing.assert_allclose(out, [3e38, 3e-38], 1e-6)


def test_long_segments_keep_their_digits():
    ids = np.arange(300_000) // 100_000
    x = np.where(ids == 0, 0.1, np.random.default_rng(0).uniform(1, 3, ids.size)).astype(np.float32)
    run = jax.jit(lambda x, ids: (sn.safe_segment_mean(x, ids, 3), sn.safe_segment_softmax(x, ids, 3)))
    means, probabilities = run(x, ids)
    rows = x.astype(float).reshape(3, -1)
    np.testing.assert_allclose(means, rows.mean(1), 2e-6)
    np.testing.assert_allclose(probabilities, scipy.special.softmax(rows, 1).ravel(), 2e-6)


def test_softmax_of_excluded_huge_and_spoilt_logits():
    ids = np.array([0, 0, 0, 1, 1, 2, 2, 3, 3, 3, 9, -1])
    x = [1000, -INF, 1000, -INF, -INF, 3e38, -3e38, NAN, 1, -INF, NAN, INF]
    out, gradient = with_gradient(sn.safe_segment_softmax, x, ids, 5)
    np.testing.assert_array_equal(out, [0.5, 0, 0.5, 0, 0, 1, 0, NAN, NAN, 0, 0, 0])
    np.testing.assert_array_equal(gradient, [-0.5, 0, 0.5, 0, 0, 0, 0, NAN, NAN, 0, 0, 0])


def test_ids_that_differ_under_vmap():
    x, ids = np.float32([1, 2, 6]), np.array([[0, 0, 1], [1, 5, 1]])
    mapped = jax.vmap(functools.partial(sn.safe_segment_mean, x, num_segments=2))
    assert quick_jit(mapped)(ids).tolist() == [[1.5, 6], [0, 3.5]]
