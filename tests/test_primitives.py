"""The table of primitives, against those that JAX has."""

import gc
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import compute_on, xla_metadata
from jax.extend.core import Primitive

import stablenum as sn
from stablenum._primitives import OPS
from tests.support import blamed, finish, start_python

# These never have a float among their operands and results, or never outlive tracing.
NO_FLOATS = """
after_all axis_index clz create_token dim_as_value dimension_size from_edtype iota_2x32_shape
lu_pivots_to_permutation mulhi philox2x32 philox4x32 platform_index population_count pxor random_bits
random_clone random_fold_in random_seed random_split random_unwrap random_wrap raw_bits reduce_xor
rng_bit_generator shape_assertion shift_left shift_right_arithmetic shift_right_logical threefry2x32
threefry4x32 to_edtype xor box_get box_set new_box log_extend log_read new_log call_hi_primitive
call_hi_primitive_linearized custom_jvp_call_jaxpr custom_lin
"""
LIBRARIES = "numpy scipy.special scipy.linalg lax.linalg nn random ffi export experimental.checkify"


def primitives_of_jax():
    for name in LIBRARIES.split():
        importlib.import_module(f"jax.{name}")
    return {x.name for x in gc.get_objects() if isinstance(x, Primitive) and "stablenum" not in x.name}


@pytest.mark.slow
def test_every_float_primitive_of_jax_has_a_row():
    """In a process of its own, where no other library has added any."""
    code = "from tests.test_primitives import primitives_of_jax; print(*primitives_of_jax())"
    names = set(finish(start_python("-c", code)).split())
    assert len(names) > 200
    assert sorted(names - set(OPS) - set(NO_FLOATS.split())) == []


@pytest.mark.parametrize("name", [name for name, op in OPS.items() if op.domain and op.domain.low > -np.inf])
def test_each_domain_ends_where_its_function_does(name):
    domain = OPS[name].domain
    if not hasattr(lax, name):
        pytest.skip("this JAX lacks it")
    fn = (lambda x: lax.pow(x, 0.5)) if name == "pow" else getattr(lax, name)
    ends = [(domain.low, 0.01), *([(domain.high, -0.01)] if domain.high < np.inf else [])]
    for end, inwards in ends:
        assert np.isfinite(fn(end + inwards)) and np.isnan(fn(end - inwards))
        assert np.isinf(fn(float(end))) == OPS[name].pole


def root(x):
    return jnp.sqrt(x)  # guilty


def _on_the_host(fn):
    wrap = getattr(compute_on, "compute_on2", compute_on.compute_on)
    return wrap(fn, compute_type="device_host", out_memory_spaces=jax.memory.Space.Device)


def _with_metadata(fn):
    if not hasattr(xla_metadata, "xla_metadata_call"):
        pytest.skip("this JAX lacks it")
    return xla_metadata.xla_metadata_call(group="g")(fn)


def _as_coefficient(fn):
    def scaled(r, t):
        return fn(r) * t

    return lambda x: jax.custom_derivatives.linear_call(scaled, scaled, x, jnp.ones_like(x))


def _as_forward_rule(fn):
    f = jax.custom_vjp(fn)
    f.defvjp(lambda x: (fn(x), x), lambda x, ct: (ct,), optimize_remat=True)
    return lambda x: jax.vjp(f, x)[0]


@pytest.mark.parametrize("wrap", [_on_the_host, _with_metadata, _as_coefficient, _as_forward_rule])
def test_the_replay_looks_inside_every_call(wrap):
    assert blamed(lambda x: wrap(root)(x) + 1, jnp.array([4.0, -1.0])).index == (1,)


@pytest.mark.parametrize("wrap", [_on_the_host, _with_metadata])
def test_stabilize_looks_inside_a_call_with_no_rule_of_its_own(wrap):
    loss = wrap(lambda x: jnp.where(x > 1, jnp.log(x - 1), 3 * x).sum())
    assert jax.jit(jax.grad(sn.stabilize(loss)))(jnp.array([1.0, 3.0])).tolist() == [3, 0.5]


def test_an_overflow_in_a_ragged_product_has_its_true_size():
    def f(x, w):
        return lax.ragged_dot(x, w, jnp.array([1, 2]))  # guilty

    origin = blamed(f, jnp.full((3, 4), 200, jnp.float16), jnp.full((2, 4, 5), 250, jnp.float16))
    assert origin.cause == "float16 overflow" and "2e5" in origin.details["True size"]


def test_stabilize_keeps_the_transpose_of_a_linear_call():
    def loss(x):
        return jax.custom_derivatives.linear_call(lambda _, t: 2 * t, lambda _, t: 7 * t, (), x).sum()

    assert jax.grad(sn.stabilize(loss))(jnp.ones(2)).tolist() == [7, 7]
