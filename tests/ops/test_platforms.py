"""What XLA does otherwise on a GPU or a TPU, or to constants, as far as a CPU can show it."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stablenum as sn
from tests.ops.catalog import CASES, SHAPE, each_case, ordinary
from tests.ops.platforms import eliding_jit, without_flushing
from tests.support import quick_jit

TINY, LARGEST = 2.0**-126, float(np.finfo(np.float32).max)
SUBNORMAL = 1e-40


def value_and_gradients(fn, x, y):
    out, pull_back = jax.vjp(fn, x, y)
    return out, *pull_back(np.cos(np.arange(out.size)).reshape(out.shape).astype(out.dtype))


def flat(fn, x, y):
    return jnp.concatenate([v.ravel() for v in value_and_gradients(fn, x, y)])


def with_rows(*sizes):
    """Ordinary operands, with each row scaled."""
    return np.stack(ordinary()) * np.float32(sizes)[:, None]


@pytest.mark.slow
@each_case
def test_constants_give_what_arguments_give(case):
    """XLA folds constants, and regroups the products in which they stand."""
    rows = with_rows(0, 1e-30, 1, LARGEST)
    rows[:, 2] = [[1, -1, 0], [1, 0, -1]]
    rows[1, :, 0] = rows[1, ::-1, 0]
    points = [rows, 0 * rows, with_rows(*[3e38] * 4)]
    run = functools.partial(flat, case.safe)
    compiled = quick_jit(run)
    want = [compiled(x, y) for x, y in points]

    def closed_over(x, y):
        return run(points[0][0], y), run(x, points[0][1]), *(run(*point) for point in points)

    for got, expected in zip(quick_jit(closed_over)(*points[0]), want[:1] * 2 + want, strict=True):
        finite = np.isfinite(expected)
        # The gradients of these two cancel, which leaves rounding error.
        noise = 1e-6 if case.name in ("safe_kl_divergence", "batch_norm") else 64 * TINY
        np.testing.assert_allclose(np.asarray(got)[finite], np.asarray(expected)[finite], 1e-3, noise)


def test_the_norm_and_the_direction_of_a_constant_zero_row():
    grid = jnp.array([[0.0, 0.0], [0.0, 4.0]])
    norms, directions = jax.jit(lambda: (sn.safe_norm(grid, axis=-1), sn.safe_normalize(grid)))()
    assert (norms.tolist(), directions.tolist()) == ([0, 4], [[0, 0], [0, 1]])


@pytest.mark.slow
@each_case
def test_subnormals_that_are_kept_give_finite_results(case):
    """Either they count as zero, or the result is the true one, which float64 gives.

    The program is a GPU's, so the last point compares its careful formulas with a CPU's plain ones.
    """
    x, y = ordinary()
    small_x, small_y = x * np.float32(SUBNORMAL), y * np.float32(SUBNORMAL)
    run = functools.partial(flat, case.safe)
    compiled = quick_jit(run)
    points = [(small_x, small_y), (small_x, y), (x, small_y), (x, y)]
    for point, got in zip(points, without_flushing(run, points), strict=True):
        flushed = compiled(*(np.where(v < TINY, 0, v) for v in point))
        right = np.isclose(got, flushed, rtol=1e-3, atol=TINY)
        if not right.all():
            with jax.enable_x64(True):
                right |= np.isclose(got, compiled(*np.float64(point)), rtol=1e-2, atol=TINY)
        assert np.isfinite(got).all() and right.all(), (got, flushed)


@pytest.mark.slow
def test_a_float16_operand_is_judged_as_it_was_rounded():
    """The operands round to zero. Unrounded, their reciprocals would overflow float16."""
    x, y = with_rows(*[1e-10] * 4)

    def run(x, y):
        return [value_and_gradients(case.safe, x.astype("float16"), y.astype("float16")) for case in CASES]

    compiled = eliding_jit(run)
    for case, got, want in zip(CASES, compiled(x, y), compiled(0 * x, 0 * y), strict=True):
        for a, b in zip(got, want, strict=True):
            np.testing.assert_array_equal(a, b, err_msg=case.name)


def test_float16_subnormals_are_exact():
    x = np.float16([2.0**-24, 2.0**-16])
    assert jax.jit(sn.safe_sqrt)(x).tolist() == [2.0**-12, 2.0**-8]


@pytest.mark.slow
def test_no_float64_is_bitcast_for_a_tpu():
    def everything(x, y):
        norms = [sn.safe_norm(x, ord=2), sn.safe_normalize(x, ord=1), sn.safe_norm(x[0], ord=3)]
        return [value_and_gradients(case.safe, x, y) for case in CASES], norms

    with jax.enable_x64(True):
        x = jax.ShapeDtypeStruct(SHAPE, jnp.float64)
        text = jax.export.export(jax.jit(everything), platforms=["tpu"])(x, x).mlir_module()
    assert "f64" in text
    assert not re.findall(r"bitcast_convert.*f64", text)
