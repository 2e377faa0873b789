"""Values and gradients against mpmath, over each dtype's whole range."""

import jax
import pytest

from benchmarks.accuracy import SUBJECTS, measure
from tests.ops.catalog import quick_jit

# Accelerators evaluate exp, log and pow to a few more ulps than a CPU does.
SLACK = 1 if jax.default_backend() == "cpu" else 4
ULPS = {"float16": (1, 1), "bfloat16": (1, 1), "float32": (6, 12), "float64": (6, 12)}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ULPS)
@pytest.mark.parametrize("subject", SUBJECTS, ids=lambda subject: subject.name)
def test_worst_error(subject, dtype):
    if dtype == "float64" and jax.default_backend() == "tpu":
        pytest.skip("a TPU has no float64")
    jit = jax.jit if dtype == "float32" else quick_jit
    (errors,) = measure(subject, [subject.safe], dtype, points=8 if dtype == "float64" else 32, jit=jit)
    assert errors.value <= ULPS[dtype][0] * SLACK
    assert errors.gradient <= ULPS[dtype][1] * SLACK


def test_the_measure_sees_overflow_and_bias():
    (norm,) = (subject for subject in SUBJECTS if subject.name == "safe_norm")
    overflowing, biased = measure(norm, [norm.plain, lambda x: norm.safe(x) * 1.0001], "float32", points=32)
    assert overflowing.value == float("inf")
    assert 800 < biased.value < 1700
