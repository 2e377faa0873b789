"""The count of an array's exponents, against `math.frexp`."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from stablenum._ranges import tally


def expected_counts(x, length):
    counts = np.zeros(length)
    for size in abs(x.astype(np.float64)).ravel().tolist():
        mantissa, exponent = math.frexp(size)
        place = tally.FIRST_EXPONENT + exponent - (mantissa == 0.5) - tally.lowest_exponent(x.dtype)
        counts[place if size else tally.ZERO] += 1
    return counts


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64])
def test_each_element_is_counted_at_its_exponent(dtype):
    info, rng = jnp.finfo(dtype), np.random.default_rng(0)
    powers = np.exp2(rng.uniform(info.minexp + 1, info.maxexp - 1, 200)) * rng.choice([-1, 1], 200)
    x = (
        np.array([*powers, 0.0, -0.0, 1.0, -2.0, 3.0, -float(info.max), info.tiny, 0.5])
        .astype(dtype)
        .reshape(2, -1)
    )
    before = x.copy()
    with jax.enable_x64(True):
        found = jax.tree.map(np.asarray, tally.of_array(x))
    np.testing.assert_array_equal(found.counts, expected_counts(before, len(found.counts)))
    assert tally.as_float(found.largest) == float(info.max) and x.tobytes() == before.tobytes()
