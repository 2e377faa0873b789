"""The run in float64, against NumPy and against JAX's own run with float64 turned on."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType

from stablenum._guard.guard import step_of
from stablenum._step.single import trace_call
from stablenum._wide import WideProgram, WideStep
from stablenum._wide.operations import OWN, SINGLE
from stablenum._wide.run import line_of
from tests.precision.support import HALF, distance, in_float64, normal
from tests.support import four_devices, mesh


def prepared(fn, *args, **options):
    step, call = trace_call("test", step_of(fn), (args, {}))
    return WideStep(step, **options), call.arrays


def run_in_float64(wide, arrays, recorded=()):
    return WideProgram(wide, recorded=recorded)(wide.inputs(arrays))


def run_with_wider_line(wide, arrays, lines):
    chosen = {node: SINGLE if line_of(node) in lines else OWN for node in wide.rounding}
    return WideProgram(wide, wide.rounding)(wide.inputs(arrays), chosen)


def assert_as_with_x64(fn, *args):
    run = run_in_float64(*prepared(fn, *args))
    assert not jax.config.jax_enable_x64 and not run.not_widened
    with jax.enable_x64():
        true = jax.tree.leaves(jax.jit(fn)(*in_float64(args)))
    for got, want in zip(run.outputs, true, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-11, atol=1e-13)


def control_flow(x):
    @jax.checkpoint
    def layer(h, row):
        return lax.cond(row[0] > 0, jnp.sin, jnp.tanh, h * row), h.sum()

    grown = lax.while_loop(lambda h: abs(h).sum() < 50, lambda h: h * 1.25, x[0])
    return grown, jax.grad(lambda x: lax.scan(layer, x[0], x, reverse=True)[1].sum())(x)


def linear_algebra(x):
    gram = x @ x.T + jnp.eye(4, dtype=x.dtype)
    return jnp.linalg.solve(gram, x), jnp.linalg.cholesky(gram), jnp.linalg.eigvalsh(gram), jnp.fft.fft(x)


def inner_jaxprs(x):
    pooled = jax.grad(lambda x: lax.reduce_window(x, -np.inf, lax.max, (2, 2), (2, 2), "VALID").sum())(x)
    product = lax.reduce(x, np.ones((), x.dtype), lambda a, b: a * b, (0,))
    return pooled, product, x.at[jnp.array([0, 0])].add(x[1]), x.at[1].apply(jnp.exp), jnp.sort(x)


@pytest.mark.parametrize("fn", [control_flow, linear_algebra, inner_jaxprs])
def test_it_is_the_step_with_float64_turned_on(fn):
    assert_as_with_x64(fn, normal(0, 4, 4))


COLLECTIVES = {
    "psum": lambda x: lax.psum(x, ("b", "a")),
    "pmax": lambda x: lax.pmax(x, "b"),
    "all_gather": lambda x: lax.all_gather(x, ("a", "b"), axis=1, tiled=True) + lax.all_gather(x, "b").sum(),
    "psum_scatter": lambda x: lax.psum_scatter(x, "a", scatter_dimension=1, tiled=True),
    "all_to_all": lambda x: lax.all_to_all(x, "b", 0, 1, tiled=True),
    "partial ppermute": lambda x: lax.ppermute(x, "a", [(0, 1)]),
    "axis_index": lambda x: x * lax.axis_index(("b", "a")),
    "loop of its own length": lambda x: lax.fori_loop(0, lax.axis_index("a") + 1, lambda _, x: x / 3, x),
}


@four_devices
def test_shards_and_collectives_on_one_device():
    def each(x):
        return [fn(x / 3) * x[0, 0] for fn in COLLECTIVES.values()]

    spec = jax.P("a", "b")
    assert_as_with_x64(
        jax.shard_map(each, mesh=mesh((2, 2), ("a", "b")), in_specs=spec, out_specs=spec), normal(0, 4, 8)
    )


@four_devices
def test_groups_under_pmap():
    mapped = jax.pmap(lambda x: lax.psum(x / 3, "i", axis_index_groups=[[0, 3], [2, 1]]), "i")
    x = in_float64(normal(0, 4, 3))
    (got,) = run_in_float64(*prepared(mapped, x.astype(np.float32))).outputs
    np.testing.assert_allclose(got, (x + x[::-1]) / 3, rtol=1e-14)


@four_devices
def test_a_gradient_on_an_explicit_mesh():
    with jax.set_mesh(mesh(kind=AxisType.Explicit)):
        x = jax.device_put(normal(0, 8, 4), jax.P("data"))
        (got,) = run_in_float64(
            *prepared(jax.grad(lambda w, x: jnp.sum((x @ w) ** 2)), normal(1, 4), x)
        ).outputs
    x, w = in_float64((x, normal(1, 4)))
    np.testing.assert_allclose(got, 2 * x.T @ x @ w, rtol=1e-13)


@pytest.mark.parametrize("key", [jax.random.key(3), jax.random.PRNGKey(3), jax.random.key(3, impl="rbg")])
def test_the_draws_are_those_of_the_step(key):
    def draws(key):
        return jax.random.normal(key, (64,), HALF), jax.random.bernoulli(key, 0.3, (64,))

    for got, want in zip(run_in_float64(*prepared(draws, key)).outputs, draws(key), strict=True):
        np.testing.assert_allclose(got.astype(float), np.asarray(want, float), rtol=2**-7)


def test_a_constant_that_tracing_has_rounded_is_read_from_the_source():
    (got,) = run_in_float64(*prepared(lambda x: 0.999 * x, jnp.ones(2, HALF))).outputs
    assert got.tolist() == [0.999, 0.999]


def test_chosen_nodes_come_back_by_iteration():
    wide, arrays = prepared(
        lambda xs: lax.scan(lambda c, x: (c + jnp.exp(x), None), 0.0, xs)[0], normal(0, 5)
    )
    (node,) = (node for node in wide.nodes if node.name == "exp")
    (record,) = run_in_float64(wide, arrays, [node]).records[node]
    np.testing.assert_allclose(record, np.exp(in_float64(arrays[0])), rtol=1e-14)


def test_a_loop_that_does_not_end_is_cut_off():
    wide, arrays = prepared(lambda x: lax.while_loop(lambda x: x + 1 != x, lambda x: x + 1, x), HALF(0))
    run = WideProgram(wide)(wide.inputs(arrays), most_trips=1000)
    assert run.is_cut_off and run.outputs == [1000]


def test_a_wider_line_gives_what_the_edited_source_does():
    def total(xs, dtype=HALF):
        squares = xs * xs
        return lax.scan(lambda total, x: (total + x, None), jnp.zeros((), dtype), squares)[0]

    xs = normal(0, 2000, dtype=HALF)
    wide, arrays = prepared(total, xs)
    first, second = dict.fromkeys(map(line_of, wide.rounding))
    assert run_with_wider_line(wide, arrays, []).outputs == [in_float64(total(xs))]
    assert run_with_wider_line(wide, arrays, [second]).outputs == [in_float64(total(xs, jnp.float32))]
    assert distance(run_with_wider_line(wide, arrays, [first]).outputs[0], np.sum(in_float64(xs) ** 2)) > 0.2


@pytest.mark.parametrize(
    "platform, precision, bits",
    [
        ("tpu", None, 7),
        ("tpu", "high", 15),
        ("tpu", "highest", 23),
        ("gpu", None, 10),
        ("gpu", "BF16_BF16_F32", 7),
    ],
)
def test_a_platform_cuts_the_operands_of_a_product(platform, precision, bits):
    x = np.float32([[1 + 2.0**-k] for k in range(1, 24)])
    wide, arrays = prepared(lambda x: jnp.dot(x, jnp.ones(1), precision=precision), x, platform=platform)
    assert np.sum(run_with_wider_line(wide, arrays, []).outputs[0] > 1) == bits
