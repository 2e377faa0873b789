"""Laws that hold for any finite input, on inputs that Hypothesis looks for."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import stablenum as sn
from tests.ops.catalog import CASES, SHAPE
from tests.support import quick_jit

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
finite = st.floats(width=32, allow_nan=False, allow_infinity=False, allow_subnormal=False)
matrices = arrays(np.float32, SHAPE, elements=finite)


@quick_jit
def with_zero_cotangents(x, y):
    def run(case):
        out, pull_back = jax.vjp(case.safe, x, y)
        return out, pull_back(jax.numpy.zeros_like(out))

    return [run(case) for case in CASES]


@jax.jit
def statistics(x, y):
    return {
        "cosine": sn.safe_cosine_similarity(x, y),
        "unit": sn.safe_normalize(x),
        "distances": sn.safe_cdist(x, x),
        "mean": sn.safe_mean(x, -1),
        "std": sn.safe_std(x, -1),
        "softmax": sn.safe_softmax(x),
    }


@seeded
@given(matrices, matrices)
@pytest.mark.slow
def test_finite_operands_give_no_nan_and_a_zero_cotangent_leaks_nothing(x, y):
    for case, (out, gradients) in zip(CASES, jax.device_get(with_zero_cotangents(x, y)), strict=True):
        assert not np.isnan(out).any(), case.name
        if np.isfinite(out).all():
            assert not np.any(gradients), case.name


@pytest.mark.slow
@seeded
@given(matrices, matrices)
def test_bounds_and_symmetries(x, y):
    got = jax.device_get(statistics(x, y))
    wide = x.astype(np.float64)
    assert (abs(got["cosine"]) <= 1).all()
    np.testing.assert_allclose(np.linalg.norm(got["unit"], axis=-1), x.any(-1), rtol=1e-6)
    np.testing.assert_array_equal(got["distances"], got["distances"].T)
    np.testing.assert_array_equal(np.diag(got["distances"]), 0)
    assert (abs(got["mean"] - wide.mean(-1)) <= 1e-6 * abs(wide).max(-1) + 1e-37).all()
    np.testing.assert_allclose(got["std"], (wide - wide[:, :1]).std(-1), rtol=1e-6, atol=1e-37)
    np.testing.assert_allclose(got["softmax"].sum(-1), 1, rtol=1e-6)
