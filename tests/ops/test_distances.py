"""Angles between vectors, and distances between many points."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.spatial

import stablenum as sn
from tests.ops.catalog import assert_matches
from tests.support import four_devices, quick_jit

angle_and_gradients = jax.jit(jax.vmap(jax.value_and_grad(sn.safe_angle, (0, 1))))


@pytest.mark.slow
def test_vectors_in_line_or_zero_have_an_exact_angle_and_no_gradient():
    v = np.float32([3, -7, 11, 1234.5])
    a, b = np.float32([v, v, 5 * v, v, 0 * v, 0 * v]), np.float32([v, 3 * v, -7 * v, 0 * v, v, 0 * v])
    angles, gradients = angle_and_gradients(a, b)
    np.testing.assert_array_equal(angles, np.float32([0, 0, np.pi, 0, 0, 0]))
    np.testing.assert_array_equal(gradients, 0)
    np.testing.assert_array_equal(quick_jit(jax.vmap(jax.hessian(sn.safe_angle, (0, 1))))(a, b), 0)


def test_tiny_and_right_angles_and_a_nan_beside_a_zero_vector():
    a = np.float32([[1.1, 0, 0, 0]] * 3 + [[np.nan, 0, 0, 0], [0, 0, 0, 0], [1, 1, 1, 1]])
    b = np.float32([[3, 3e-30, 0, 0], [-3, 3e-30, 0, 0], [0, 2, 0, 0], [0] * 4, [np.nan] * 4, [np.inf] * 4])
    angles, (by_a, by_b) = angle_and_gradients(a, b)
    np.testing.assert_allclose(angles, [1e-30, np.pi, np.pi / 2, np.nan, np.nan, np.nan], 1e-6)
    assert_matches(by_a[:3, :2], np.array([[0, -1 / 1.1]] * 3))
    assert_matches(by_b[:3, :2], np.array([[0, 1 / 3], [0, -1 / 3], [-0.5, 0]]))
    assert np.isnan(by_a[3:5]).all() and np.isnan(by_b[3:5]).all()


def test_one_vector_against_many_along_two_axes():
    rng = np.random.default_rng(0)
    a = rng.standard_normal((4, 1, 50)).astype(np.float32)
    b = (a + np.c_[[1e-6, 1e-3, 1]] * rng.standard_normal((4, 3, 50))).astype(np.float32)
    u, v = (x / np.sqrt((x**2).sum((0, 2), keepdims=True)) for x in (a.astype(float), b.astype(float)))
    want = 2 * np.arcsin(np.sqrt(((u - v) ** 2).sum((0, 2))) / 2)
    np.testing.assert_allclose(quick_jit(lambda a, b: sn.safe_angle(a, b, axis=(0, -1)))(a, b), want, 1e-6)


def weighted_distances(a, b, weights):
    return (sn.safe_cdist(a, b) * weights).sum()


def test_cdist_needs_memory_in_proportion_to_its_result():
    points, result = (jax.ShapeDtypeStruct((4096, size), jnp.float32) for size in (128, 4096))
    gradient = jax.value_and_grad(weighted_distances, (0, 1))
    for fn, *args in ((sn.safe_cdist, points, points), (gradient, points, points, result)):
        memory = jax.jit(fn).lower(*args).compile().memory_analysis()
        assert memory.temp_size_in_bytes < 4 * 4 * result.size


def many_points():
    """Enough for several blocks and a remainder, with equal rows, and SciPy's distances and gradients."""
    rng = np.random.default_rng(0)
    a, b, weights = (rng.standard_normal(s).astype(np.float32) for s in ((256, 128), (76, 128), (256, 76)))
    b[[0, -1]] = a[:2]
    distances = scipy.spatial.distance.cdist(a, b)
    pull = weights / np.where(distances == 0, np.inf, distances)
    return (a, b, weights), (
        distances,
        (pull.sum(1)[:, None] * a - pull @ b, pull.sum(0)[:, None] * b - pull.T @ a),
    )


@quick_jit
def distances_and_gradients(a, b, weights):
    out, pull_back = jax.vjp(sn.safe_cdist, a, b)
    return out, pull_back(weights)


def test_cdist_in_blocks():
    (a, b, weights), want = many_points()
    got = distances_and_gradients(a, b, weights)
    assert_matches(got, want)
    assert got[0][0, 0] == got[0][1, -1] == 0
    batched = quick_jit(sn.safe_cdist)(np.stack([a, 2 * a])[:, None], np.stack([b, 2 * b]))
    assert_matches([batched[0, 0], batched[1, 1]], [want[0], 2 * want[0]])


@pytest.mark.slow
def test_second_derivatives_of_cdist_in_blocks():
    (a, b, weights), _ = many_points()
    b += 1

    def curvature(fn):
        gradient = jax.grad(lambda b: (fn(a, b) * weights).sum())
        return quick_jit(lambda b: (jax.jvp(gradient, (b,), (b,))[1], jax.vjp(gradient, b)[1](b)[0]))(b)

    assert_matches(curvature(sn.safe_cdist), curvature(lambda a, b: jnp.linalg.norm(a[:, None] - b, axis=-1)))


@pytest.mark.slow
@four_devices
@pytest.mark.parametrize("split", [("rows", "rows"), (None, "rows")])
def test_cdist_in_blocks_with_split_rows(split):
    (a, b, weights), want = many_points()
    with jax.set_mesh(jax.make_mesh((4,), ("rows",), (jax.sharding.AxisType.Explicit,))):
        a, b = (jax.device_put(x, jax.P(name)) for x, name in zip((a, b), split, strict=True))
        gradients = quick_jit(jax.grad(weighted_distances, (0, 1)))(a, b, weights)
    assert_matches(gradients, want[1])


@four_devices
def test_shards_that_need_different_formulas_for_their_angles():
    a, b = np.float32([[1, 1e-6], [1, 2], [0, 1], [-1, 3]]), np.float32([2, 0])
    mesh = jax.make_mesh((4,), ("rows",), (jax.sharding.AxisType.Auto,))
    mapped = jax.shard_map(
        sn.safe_angle, mesh=mesh, in_specs=(jax.P("rows"), jax.P()), out_specs=jax.P("rows")
    )
    got = quick_jit(jax.value_and_grad(lambda b: mapped(a, b).sum()))(b)
    assert_matches(got, (np.arctan2(a[:, 1], a[:, 0]).sum(), np.array([0, -2])))
