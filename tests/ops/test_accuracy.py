"""Values and gradients against mpmath, over each dtype's whole range."""

import jax
import jax.numpy as jnp
import pytest

from benchmarks.accuracy import SUBJECTS, measure
from stablenum._ops import shortcut
from tests.support import quick_jit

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


@pytest.mark.slow
def test_worst_error_of_the_formulas_that_an_accelerator_runs(monkeypatch):
    asked = []
    monkeypatch.setattr(shortcut, "on_cpu", lambda: asked.append(1) or jnp.array(False))
    jax.clear_caches()
    try:
        errors = {s.name: measure(s, [s.safe], "float32", points=32)[0] for s in SUBJECTS}
    finally:
        jax.clear_caches()
    value, gradient = (ulps * SLACK for ulps in ULPS["float32"])
    assert asked
    assert {name: e for name, e in errors.items() if e.value > value or e.gradient > gradient} == {}


def test_the_measure_sees_overflow_and_bias():
    (norm,) = (subject for subject in SUBJECTS if subject.name == "safe_norm")
    overflowing, biased = measure(norm, [norm.plain, lambda x: norm.safe(x) * 1.0001], "float32", points=32)
    assert overflowing.value == float("inf")
    assert 800 < biased.value < 1700
