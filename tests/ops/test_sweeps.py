"""Every public function under every transformation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stablenum as sn
from tests.ops.catalog import CASES, SHAPE, assert_lowers_everywhere, assert_matches, each_case, ordinary
from tests.support import four_devices, quick_jit


def loss(fn):
    """A scalar that weighs the outputs unequally, as plain sums of softmax and batch norm are constant."""

    def total(operands):
        out = fn(*operands)
        return (out * np.cos(np.arange(out.size)).reshape(out.shape).astype(out.dtype)).sum()

    return total


def derivatives(fn, operands, direction):
    """Return the value, and the derivatives to second order in both modes."""

    def forward(f):
        return lambda at: jax.jvp(f, (at,), (direction,))[1]

    def reverse(f):
        return lambda at: sum((g * d).sum() for g, d in zip(jax.grad(f)(at), direction, strict=True))

    f = loss(fn)
    return {
        "value": fn(*operands),
        "gradient": jax.grad(f)(operands),
        "forward": forward(f)(operands),
        "second": [outer(inner(f))(operands) for outer, inner in ((forward, forward), (reverse, reverse))],
    }


def all_values_and_gradients(x, y, spelling="safe", cases=CASES):
    return [jax.value_and_grad(loss(getattr(case, spelling)))((x, y)) for case in cases]


@functools.cache
def plain_values_and_gradients():
    return quick_jit(functools.partial(all_values_and_gradients, spelling="plain"))(*ordinary())


def test_the_catalog_holds_every_function():
    functions = {name for name in sn.__all__ if getattr(sn, name).__module__.startswith("stablenum._ops")}
    assert {case.name for case in CASES} == functions | {"batch_norm"}


@each_case
@pytest.mark.slow
def test_derivatives_to_second_order_under_vmap_and_strict_promotion(case):
    """One batch holds an ordinary point, the singular point at zero, and NaNs."""
    point, direction = ordinary(), ordinary(1)
    batch = tuple(np.stack([x, 0 * x, np.nan * x]) for x in point)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        got = quick_jit(jax.vmap(lambda at: derivatives(case.safe, at, direction)))(batch)
    at_point, at_zero, at_nan = (jax.tree.map(lambda x, i=i: np.asarray(x)[i], got) for i in range(3))

    assert_matches(at_point, quick_jit(lambda at: derivatives(case.plain, at, direction))(point), 2e-4)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(at_zero))
    assert np.isnan(at_nan["value"]).any()
    assert np.isnan(at_nan["gradient"][0]).any()
    assert np.isnan(at_nan["forward"])


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.slow
def test_dtypes_are_kept_with_64_bit_types_on(dtype):
    x = jax.ShapeDtypeStruct(SHAPE, jnp.dtype(dtype))
    with jax.enable_x64(True), jax.numpy_dtype_promotion("strict"):
        results = jax.eval_shape(all_values_and_gradients, x, x)
    assert {leaf.dtype for leaf in jax.tree.leaves(results)} == {x.dtype}


@pytest.mark.slow
@each_case
def test_types_and_shapes_follow_jax_numpy(case):
    typed = jax.eval_shape
    half, whole = (jax.ShapeDtypeStruct(SHAPE, dtype) for dtype in (jnp.float16, jnp.int32))
    weak = jax.ShapeDtypeStruct(SHAPE, jnp.float32, weak_type=True)
    assert typed(case.safe, half, weak).dtype == jnp.float16
    if case.name != "safe_cast":
        with jax.numpy_dtype_promotion("strict"):
            assert typed(case.safe, whole, whole).dtype == jnp.float32
        assert typed(case.safe, weak, weak).weak_type == typed(case.plain, weak, weak).weak_type
    if case.name != "batch_norm":
        empty = jax.ShapeDtypeStruct((0, 3), jnp.float32)
        assert typed(jax.grad(loss(case.safe)), (empty, empty))[0].shape == (0, 3)


@four_devices
@pytest.mark.slow
def test_explicit_sharding():
    mesh = jax.make_mesh((4,), ("rows",), (jax.sharding.AxisType.Explicit,))
    want = plain_values_and_gradients()
    x, y = ordinary()
    with jax.set_mesh(mesh):
        x, y, whole = (
            jax.device_put(v, spec) for v, spec in ((x, jax.P("rows")), (y, jax.P("rows")), (y, jax.P()))
        )
        assert_matches(quick_jit(all_values_and_gradients)(x, y), want)
        binary = [case for case in CASES if case.safe is getattr(sn, case.name)]
        for operands in ((x, whole), (whole, x)):
            for _, gradients in jax.eval_shape(
                functools.partial(all_values_and_gradients, cases=binary), *operands
            ):
                assert [g.sharding.spec for g in gradients] == [jax.typeof(v).sharding.spec for v in operands]


@four_devices
@pytest.mark.slow
def test_shard_map_with_a_varying_and_a_shared_operand():
    mesh = jax.make_mesh((4,), ("shards",), (jax.sharding.AxisType.Auto,))
    split, shared = jax.P("shards"), jax.P()

    def shard(x, y):
        results = all_values_and_gradients(x, y)
        return [(value[None], by_x) for value, (by_x, _) in results], [by_y for _, (_, by_y) in results]

    x, y = ordinary()
    mapped = jax.shard_map(shard, mesh=mesh, in_specs=(split, shared), out_specs=(split, shared))
    local, summed = quick_jit(mapped)(np.tile(x, (4, 1)), y)
    want = jax.device_get(plain_values_and_gradients())
    assert_matches(local, [(np.tile(value, 4), np.tile(by_x, (4, 1))) for value, (by_x, _) in want])
    assert_matches(summed, [4 * by_y for _, (_, by_y) in want])


@pytest.mark.slow
def test_lowering_for_cpu_cuda_and_tpu():
    def everything(x, y):
        orders = [(0.5, 0), (3, 0), (-np.inf, 0), (1, None), (2, None), ("nuc", None)]
        norms = [
            jax.grad(functools.partial(sn.safe_norm, ord=o, axis=a))(x if a is None else x[0])
            for o, a in orders
        ]
        complex_ops = sn.safe_norm(sn.safe_divide(jax.lax.complex(x, y), jax.lax.complex(y, x)))
        return all_values_and_gradients(x, y), norms, complex_ops, sn.safe_cast(x, jnp.float8_e4m3fn)

    assert_lowers_everywhere(everything, SHAPE, SHAPE)


def test_a_symbolic_batch_size():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3"), jnp.float32)
    shapes = [jax.eval_shape(case.safe, x, x).shape for case in CASES]
    assert shapes == [jax.eval_shape(case.plain, x, x).shape for case in CASES]
