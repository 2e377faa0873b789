"""The values and derivatives where the plain formula breaks down."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stablenum as sn
from tests.ops.catalog import assert_matches
from tests.support import quick_jit

INF, NAN = math.inf, math.nan
TINY, LARGEST = 2.0**-126, float(np.finfo(np.float32).max)
FLOOR = -149 * math.log(2)
EDGE = math.atanh(1 - 2.0**-24)

# For each function, rows of (operands, value, slope along each operand). None is a slope that overflows.
POINTS = {
    "safe_sqrt": [((0,), 0, (0,)), ((-INF,), 0, (0,)), ((INF,), INF, (0,))],
    "safe_rsqrt": [((0,), 0, (0,)), ((-1,), 0, (0,)), ((INF,), 0, (0,)), ((TINY,), 2.0**63, (None,))],
    "safe_exp": [
        ((88.72283,), math.exp(np.float32(88.72283)), (math.exp(np.float32(88.72283)),)),
        ((88.72284,), LARGEST, (0,)),
        ((LARGEST,), LARGEST, (0,)),
        ((INF,), INF, (None,)),
        ((-INF,), 0, (0,)),
    ],
    "safe_log": [((0,), FLOOR, (0,)), ((-1,), FLOOR, (0,)), ((INF,), INF, (0,))],
    "safe_arcsin": [((1,), math.pi / 2, (0,)), ((-INF,), -math.pi / 2, (0,))],
    "safe_arccos": [((1,), 0, (0,)), ((-1.5,), math.pi, (0,))],
    "safe_arctanh": [((1,), EDGE, (0,)), ((-INF,), -EDGE, (0,)), ((0,), 0, (1,))],
    "safe_divide": [
        ((0, 0), 0, (0, 0)),
        ((INF, 0), 0, (0, 0)),
        ((1, INF), 0, (0, 0)),
        ((0, 2), 0, (0.5, 0)),
        ((1, TINY), 1 / TINY, (1 / TINY, None)),
        ((NAN, 0), NAN, (NAN, NAN)),
    ],
    "safe_xlogy": [((0, 0), 0, (FLOOR, 0)), ((2, -1), 2 * FLOOR, (FLOOR, 0)), ((NAN, 0), NAN, (NAN, NAN))],
    "safe_power": [
        ((0, 0), 1, (0, 0)),
        ((0, 1), 0, (1, 0)),
        ((0, -1), 0, (0, 0)),
        ((-2, 0.5), 0, (0, 0)),
        ((-2, 3), -8, (12, 0)),
        ((-1, 2**24 + 2), 1, (-(2**24) - 2, 0)),
        ((0.5, INF), 0, (0, 0)),
        ((INF, -1), 0, (0, 0)),
        ((TINY, -1), 1 / TINY, (None, None)),
        ((NAN, 0), NAN, (NAN, NAN)),
        ((1, NAN), NAN, (NAN, NAN)),
    ],
    "safe_arctan2": [((0, -0.0), 0, (0, 0)), ((INF, 1), math.pi / 2, (0, 0)), ((0, NAN), NAN, (NAN, NAN))],
    "safe_logaddexp": [
        ((-INF, -INF), -LARGEST, (0, 0)),
        ((3, -INF), 3, (1, 0)),
        ((1, 1), 1 + math.log(2), (0.5, 0.5)),
        ((LARGEST, -LARGEST), LARGEST, (1, 0)),
        ((NAN, -INF), NAN, (NAN, 0)),
        ((-INF, NAN), NAN, (0, NAN)),
    ],
}


def pull_back(fn, cotangent, *operands):
    out, transposed = jax.vjp(fn, *operands)
    return out, transposed(jnp.full_like(out, cotangent))


@pytest.mark.parametrize("name", POINTS)
def test_elementwise_functions(name):
    points, values, slopes = zip(*POINTS[name], strict=True)
    operands = np.array(points, np.float32).T
    run = jax.jit(functools.partial(pull_back, getattr(sn, name)))
    out, gradients = run(1.0, *operands)
    np.testing.assert_allclose(out, values, rtol=1e-6)
    want = np.array([[INF if slope is None else slope for slope in row] for row in slopes]).T
    np.testing.assert_allclose(np.where(np.isinf(want), np.abs(gradients), gradients), want, rtol=1e-6)
    np.testing.assert_array_equal(np.array(run(0.0, *operands)[1])[:, np.isfinite(values)], 0)


def test_a_slope_out_of_range_gives_the_gradient_of_a_small_cotangent():
    _, (gradient,) = jax.jit(functools.partial(pull_back, sn.safe_rsqrt))(2.0**-100, TINY)
    assert gradient == pytest.approx(-(2.0**88))


def test_higher_derivatives_of_a_power_at_zero():
    def nth(n):
        return functools.reduce(lambda f, _: jax.grad(f), range(n), sn.safe_power)

    exponents = np.array([0.5, 1, 2, 2.5, 3], np.float32)
    got = quick_jit(jax.vmap(lambda p: [nth(2)(0.0, p), nth(3)(0.0, p), jax.grad(nth(1), 1)(0.0, p)]))(
        exponents
    )
    np.testing.assert_array_equal(got, [[0, 0, 2, 0, 0], [0, 0, 0, 0, 6], [0, 0, 0, 0, 0]])


def test_fill_takes_the_gradient_and_leaves_the_dtype():
    y = jnp.array([0, 2], jnp.float16)
    assert sn.safe_divide(1, y, fill=jnp.float32(7)).dtype == jnp.float16
    assert sn.safe_divide(1, y, fill=INF).tolist() == [INF, 0.5]
    assert jax.grad(lambda fill: sn.safe_rsqrt(y, fill=fill).sum())(3.0) == 1


def test_a_huge_divisor_that_is_shared_or_constant():
    x = np.array([1e38, 3e38], np.float32)
    for quotient in (jax.jit(sn.safe_divide)(x, 2e38), jax.jit(lambda x: sn.safe_divide(x, 2e38))(x)):
        assert_matches(quotient, np.array([0.5, 1.5]))


def test_complex_division_at_both_ends_of_the_range():
    x = np.array([3e38 + 3e38j, 2e-38 - 3e-38j, 1 + 2j, 1j], np.complex64)
    y = np.array([3e38 - 2e38j, 3e-38 + 2e-38j, 3 - 1j, 0], np.complex64)
    out, (by_x, by_y) = jax.jit(functools.partial(pull_back, sn.safe_divide, 1))(x, y)
    assert_matches(out, np.append(x[:3].astype(complex) / y[:3], 0))
    assert_matches(
        [by_x[2:], by_y[2:]], [np.array([1 / (3 - 1j), 0]), np.array([-(1 + 2j) / (3 - 1j) ** 2, 0])]
    )


def test_complex_roots_at_zero_on_the_cut_and_at_both_ends_of_the_range():
    x = np.array([0, -4, 3 - 4j, 3e38 + 3e38j, -3e38 + 1j, 2e-38 - 3e-38j, complex(NAN, 0)], np.complex64)
    run = jax.jit(functools.partial(pull_back, sn.safe_sqrt))
    out, (gradient,) = run(1, x)
    want = np.sqrt(x.astype(complex))
    np.testing.assert_allclose(out, want, rtol=5e-7)
    np.testing.assert_allclose(gradient[:-1], np.append(0, 0.5 / want[1:-1]), rtol=1e-6)
    assert np.isnan(gradient[-1])
    np.testing.assert_array_equal(run(0, x)[1][0][:-1], 0)
    second = jax.grad(jax.grad(sn.safe_sqrt, holomorphic=True), holomorphic=True)
    assert_matches(quick_jit(jax.vmap(second))(x[:3]), np.append(0, -0.25 / want[1:3] ** 3))


@pytest.mark.parametrize(("dtype", "fits"), [("float16", 11.086), ("bfloat16", 88.5)])
def test_exp_saturates_in_the_dtype_of_its_result(dtype, fits):
    x = jnp.array([fits, fits * 1.006], dtype)
    out, (gradient,) = quick_jit(functools.partial(pull_back, sn.safe_exp, 1))(x)
    want = math.exp(float(x[0]))
    np.testing.assert_allclose(np.float64([out, gradient]), [[want, jnp.finfo(dtype).max], [want, 0]], 4e-3)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"])
def test_cast_saturates_only_what_is_finite(dtype):
    limit = float(jnp.finfo(dtype).max)
    x = np.array([1.5, limit, LARGEST, -LARGEST, NAN, INF], np.float32)
    out, (gradient,) = quick_jit(lambda x: pull_back(lambda x: sn.safe_cast(x, dtype), 1, x))(x)
    assert out.dtype == jnp.dtype(dtype)
    np.testing.assert_array_equal(np.asarray(out, np.float32)[:5], [1.5, limit, limit, -limit, NAN])
    np.testing.assert_array_equal(gradient[:5], [1, 1, 0, 0, NAN])
    assert not np.isfinite(np.asarray(out, np.float32)[5])


def test_cast_of_integers_and_of_doubles_on_the_host():
    assert sn.safe_cast(np.array([2**30], np.int32), jnp.float16).tolist() == [65504]
    assert sn.safe_cast(np.array([-1e300, INF]), jnp.float32).tolist() == [-LARGEST, INF]


@pytest.mark.parametrize(
    ("name", "nothing_left"),
    [
        ("safe_mean", 0),
        ("safe_var", 0),
        ("safe_std", 0),
        ("safe_softmax", 0),
        ("safe_log_softmax", -LARGEST),
        ("safe_logsumexp", -LARGEST),
    ],
)
def test_where_excludes_whatever_an_element_holds(name, nothing_left):
    x = np.array([[1, 3, NAN, INF], [1, 3, 0, 0], [NAN, INF, -INF, 1], [1, NAN, 2, 2]], np.float32)
    where = np.array([[1, 1, 0, 0], [1, 1, 0, 0], [0, 0, 0, 0], [1, 1, 0, 0]], bool)
    run = quick_jit(lambda x, where: pull_back(lambda x: getattr(sn, name)(x, -1, where=where), 1, x))
    out, (gradient,) = jax.device_get(run(x, where))
    assert np.isfinite(out[0]).all()
    np.testing.assert_array_equal(out[0], out[1])
    np.testing.assert_array_equal(gradient[0], gradient[1])
    np.testing.assert_array_equal(out[2], nothing_left)
    np.testing.assert_array_equal(gradient[~where], 0)
    assert np.isnan(out[3]).any()
    assert np.isnan(gradient[3, :2]).all()


def test_zero_weights():
    x = np.array([[1, 3, INF], [1, 3, 8], [NAN, 1, 2], [1, 2, 4], [NAN, 1, 2]], np.float32)
    weights = np.array([[1, 1, 0], [1, 1, 0], [0, 0, 0], [1, 1, -2], [1, 1, 0]], np.float32)
    run = quick_jit(functools.partial(pull_back, lambda x, w: sn.safe_mean(x, -1, weights=w), 1))
    out, (by_x, by_weight) = run(x, weights)
    np.testing.assert_array_equal(out, [2, 2, 0, 0, NAN])
    np.testing.assert_array_equal(by_x, [[0.5, 0.5, 0], [0.5, 0.5, 0], [0, 0, 0], [0, 0, 0], [NAN, NAN, 0]])
    np.testing.assert_array_equal(
        by_weight, [[-0.5, 0.5, 0], [-0.5, 0.5, 3], [0, 0, 0], [0, 0, 0], [NAN, NAN, 0]]
    )


def test_sums_that_leave_the_range_on_the_way():
    run = quick_jit(lambda x, w: (sn.safe_mean(x, -1), sn.safe_std(x, -1), sn.safe_mean(x, -1, weights=w)))
    x = np.array([[LARGEST] * 3, [LARGEST, -LARGEST, -LARGEST], [0, 1e38, 0], [0, 3e38, 3e38]], np.float32)
    weights = np.array([[LARGEST] * 3, [1, 2, 3], [1e30, 1e-20, 0], [TINY] * 3], np.float32)
    wide = x.astype(float)
    np.testing.assert_allclose(
        run(x, weights), [wide.mean(-1), wide.std(-1), np.average(wide, -1, weights)], 1e-6
    )


def test_log_softmax_of_a_near_certainty_keeps_its_digits():
    assert sn.safe_log_softmax(jnp.array([0.0, -50]))[0] == pytest.approx(-math.exp(-50), rel=1e-5, abs=0)


def test_an_infinite_logit_is_not_hidden():
    x = jnp.array([1, INF, 2])
    assert sn.safe_logsumexp(x) == INF
    assert sn.safe_logaddexp(x, INF).tolist() == [INF] * 3
    assert jnp.isnan(sn.safe_softmax(x)).any()


def test_a_zero_cotangent_leaks_nothing_from_constant_operands():
    def gradients(cotangent):
        steep = [(sn.safe_rsqrt, TINY), (sn.safe_divide, 1.0, TINY), (sn.safe_power, TINY, -1.0)]
        return [pull_back(fn, cotangent, *operands)[1] for fn, *operands in steep]

    assert not np.any(jax.tree.leaves(jax.jit(gradients)(0.0)))


def test_second_derivatives_through_a_scan():
    def body(x, _):
        zero = x - 1
        singular = sn.safe_sqrt(zero) + sn.safe_norm(zero) + sn.safe_arctan2(zero, zero) + sn.safe_arccos(x)
        return x * 1, singular**2 + sn.safe_power(zero, 2) + sn.safe_mean(
            jnp.stack([zero, 8.0]), weights=3.0
        ) ** 2

    def loss(x):
        return jax.lax.scan(body, x, length=1)[1][0]

    assert quick_jit(jax.hessian(loss))(1.0) == pytest.approx(2 + 0.5)
