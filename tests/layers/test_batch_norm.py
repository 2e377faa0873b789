"""The pure function `batch_norm`."""

import functools
import os
import pathlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stablenum as sn
from tests.layers.reference import input_gradient, normal, normalize
from tests.ops.catalog import assert_matches
from tests.ops.platforms import eliding_jit
from tests.support import four_devices, quick_jit

OLD = sn.BatchStats(np.array([1, 2, 3, 4], np.float32), np.array([5, 6, 7, 8], np.float32))


def train(x, cotangent, mask=None, **options):
    """Return `y`, the batch's own statistics and the gradient of `x`."""
    call = functools.partial(sn.batch_norm, stats=OLD, mask=mask, **({"momentum": 0.0} | options))
    y, pull_back, stats = jax.vjp(call, x, has_aux=True)
    return y, stats, pull_back(cotangent.astype(y.dtype))[0]


def expected(x, cotangent, mask=True):
    z, mean, var = normalize(x, 0, mask=mask)
    return z, sn.BatchStats(mean[0], var[0]), input_gradient(z, var, cotangent, 0, mask=mask)


def check_sequences(axis):
    """Compare everything for sequences of shape (40, 10, 1), in training and in inference."""
    x, cotangent = normal(2, 40, 10, 1)
    others = tuple(a for a in range(3) if a != axis % 3)
    scale, bias, mean, var = abs(normal(4, x.shape[axis], seed=1)) + 0.5

    def run(training, x, scale, bias):
        call = functools.partial(sn.batch_norm, stats=sn.BatchStats(mean, var), training=training, axis=axis)
        y, pull_back, stats = jax.vjp(lambda x, s, b: call(x, scale=s, bias=b), x, scale, bias, has_aux=True)
        return y, tuple(stats), pull_back(cotangent)

    trained, inferred = jax.jit(lambda *args: (run(True, *args), run(False, *args)))(x, scale, bias)
    s, b, m, v = (np.expand_dims(p, others).astype(np.float64) for p in (scale, bias, mean, var))

    z, batch_mean, batch_var = normalize(x, others)
    stats = (0.99 * mean + 0.01 * batch_mean.ravel(), 0.99 * var + 0.01 * batch_var.ravel())
    by_x = input_gradient(z, batch_var, cotangent * s, others)
    assert_matches(
        trained, (z * s + b, stats, (by_x, (cotangent * z).sum(others), cotangent.sum(others))), 1e-4
    )

    z, by_x = (x - m) / np.sqrt(v + 1e-5), cotangent * s / np.sqrt(v + 1e-5)
    want = z * s + b, (mean, var), (by_x, (cotangent * z).sum(others), cotangent.sum(others))
    assert_matches(inferred, want, 1e-4)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_sequences_on_every_axis(axis):
    check_sequences(axis)


FRESH_PROCESS = """
import sys
from tests.layers.test_batch_norm import check_sequences

for axis in (0, 1, -1):
    check_sequences(axis)
assert "flax" not in sys.modules
"""


@pytest.mark.slow
def test_sequences_on_every_axis_with_fast_math_and_without_importing_flax():
    environment = os.environ | {"XLA_FLAGS": "--xla_cpu_enable_fast_math=true", "JAX_PLATFORMS": "cpu"}
    root = pathlib.Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", FRESH_PROCESS], check=True, cwd=root, env=environment)


def test_a_large_mean_an_outlier_and_squares_that_sum_past_the_range():
    x, cotangent = normal(2, 4096, 4)
    x = x * np.float32([1, 1, 1, 1e19]) + np.float32([1e4, 1e6, 1e4, 0])
    x[0, 2] = 0
    assert_matches(jax.jit(train)(x, cotangent), expected(x, cotangent))


def test_a_constant_feature_gives_the_bias_and_no_variance():
    x = np.tile(np.float32([0.1, -7e6, 3e38, 0]), (37, 1))
    run = quick_jit(lambda x, epsilon: train(x, normal(37, 4), epsilon=epsilon, bias=OLD.mean))
    for epsilon, slope in ((0.0, 0), (0.25, 2)):
        y, stats, gradient = run(x, epsilon)
        np.testing.assert_array_equal(y, np.tile(OLD.mean, (37, 1)))
        np.testing.assert_array_equal(stats, [x[0], np.zeros(4)])
        assert_matches(gradient, slope * (normal(37, 4) - normal(37, 4).mean(0)))


def test_features_with_too_few_elements_keep_their_statistics():
    mask = np.arange(8)[:, None] < np.array([0, 1, 2, 8])
    x = np.where(mask, normal(8, 4), np.nan)
    y, stats, gradient = quick_jit(functools.partial(train, unbiased=True))(x, normal(8, 4, seed=1), mask)
    assert_matches(stats.mean, np.array([1, x[0, 1], x[:2, 2].mean(), x[:, 3].mean()]))
    assert_matches(stats.var, np.array([5, 6, x[:2, 2].var(ddof=1), x[:, 3].var(ddof=1)]))
    assert np.isfinite(y).all()
    np.testing.assert_array_equal(np.asarray(gradient)[~mask], 0)
    np.testing.assert_array_equal(quick_jit(train)(x[:0], x[:0])[1], OLD)


def test_a_bad_feature_shows_in_y_and_never_in_the_statistics():
    x = normal(8, 4)
    x[3, :3] = np.nan, np.inf, 1e30
    y, stats, gradient = jax.device_get(quick_jit(train)(x, np.ones_like(x)))
    assert np.isnan(y[:, :2]).all()
    assert np.isnan(gradient[:, :2]).all()
    assert_matches(
        stats, sn.BatchStats(np.r_[OLD.mean[:3], x[:, 3].mean()], np.r_[OLD.var[:3], x[:, 3].var()])
    )

    y, _, gradient = quick_jit(functools.partial(train, training=False))(x, np.ones_like(x))
    np.testing.assert_array_equal(np.isnan(y), np.isnan(x))
    np.testing.assert_array_equal(np.isnan(gradient), np.isnan(x))


def test_half_precision_accumulates_in_float32():
    x = (3e3 * normal(70_000, 4)).astype(np.float16)
    y, stats, _ = jax.jit(train)(x, x)
    assert (y.dtype, stats.var.dtype) == (jnp.float16, jnp.float32)
    z, want, _ = expected(x, 0 * x)
    assert_matches((y, stats), (z, want), 1e-3)


@pytest.mark.parametrize("wrapper", ["vmap", pytest.param("shard_map", marks=four_devices)])
def test_shards_weigh_as_much_as_they_have_elements(wrapper):
    x, cotangent = normal(2, 4, 6, 4)
    mask = np.arange(6)[:, None] < np.array([6, 0, 1, 3])[:, None, None]
    x = np.where(mask, x + 1e4 + np.arange(4, dtype=np.float32)[:, None, None], np.inf)
    call = functools.partial(sn.batch_norm, stats=OLD, momentum=0.0, axis_name="shards")
    if wrapper == "vmap":
        mapped = jax.vmap(lambda x, mask: call(x, mask=mask), out_axes=(0, None), axis_name="shards")
    else:
        mesh, split = jax.make_mesh((4,), ("shards",), (jax.sharding.AxisType.Auto,)), jax.P("shards")
        mapped = jax.shard_map(
            lambda x, m: call(x, mask=m), mesh=mesh, in_specs=split, out_specs=(split, jax.P())
        )

    def run(x):
        y, pull_back, stats = jax.vjp(lambda x: mapped(x, mask), x, has_aux=True)
        return y.reshape(24, 4), stats, pull_back(cotangent)[0].reshape(24, 4)

    assert_matches(
        quick_jit(run)(x), expected(x.reshape(24, 4), cotangent.reshape(24, 4), mask.reshape(24, 1))
    )


@four_devices
def test_a_feature_axis_that_is_split_over_devices():
    x, cotangent = normal(2, 8, 4)
    with jax.set_mesh(jax.make_mesh((2, 2), ("batch", "features"), (jax.sharding.AxisType.Explicit,) * 2)):
        got = quick_jit(train)(*jax.device_put((x, cotangent), jax.P("batch", "features")))
    assert_matches(got, expected(x, cotangent))


def test_a_float16_input_is_normalized_as_it_was_rounded_when_casts_are_elided():
    """The feature rounds to a constant, and the next one overflows."""
    x = np.float32([1, 1e6, 0, 0]) + np.float32([1e-5, 1, 1, 1]) * normal(8, 4)
    y, stats = eliding_jit(lambda x: sn.batch_norm(x.astype("float16"), OLD, epsilon=0.0))(x)
    np.testing.assert_array_equal(y[:, :2], [[0, np.nan]] * 8)
    assert (stats.mean[1], stats.var[1]) == (OLD.mean[1], OLD.var[1])


@pytest.mark.parametrize("masked", [False, True])
def test_every_derivative_of_the_rule_is_that_of_the_plain_formula(masked):
    """The output and both statistics, along the input, the scale, the bias and epsilon, to second order."""
    mask = np.arange(6)[:, None] < np.array([6, 5, 3, 2]) if masked else None
    point, direction = (
        (normal(6, 4, seed=i), normal(4, seed=i + 1), normal(4, seed=i + 2), np.float32(0.3)) for i in (0, 3)
    )

    def ours(x, scale, bias, epsilon):
        y, stats = sn.batch_norm(x, OLD, scale=scale, bias=bias, epsilon=epsilon, mask=mask, momentum=0.0)
        return y, *stats

    def plain(x, scale, bias, epsilon):
        mean, var = x.mean(0, where=mask), x.var(0, where=mask)
        y = (x - mean) / jnp.sqrt(var + epsilon) * scale + bias
        return jnp.where(mask, y, 0) if masked else y, mean, var

    def derivatives(fn):
        gradient = jax.grad(lambda at: sum(jnp.sin(v).sum() for v in fn(*at)))
        return jax.jvp(fn, point, direction), jax.jvp(gradient, (point,), (direction,))

    assert_matches(*(quick_jit(functools.partial(derivatives, fn))() for fn in (ours, plain)), 1e-4)


def test_one_rule_covers_the_whole_normalization():
    def outermost_rules(jaxpr):
        for eqn in jaxpr.eqns:
            if eqn.primitive.name == "custom_jvp_call":
                yield [v.aval.shape for v in eqn.outvars]
            elif "jaxpr" in eqn.params:
                yield from outermost_rules(eqn.params["jaxpr"])

    traced = jax.make_jaxpr(lambda x: sn.batch_norm(x, OLD))(normal(8, 4))
    assert list(outermost_rules(traced)) == [[(8, 4), (1, 4), (1, 4)]]
