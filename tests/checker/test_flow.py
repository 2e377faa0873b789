"""Each rule must follow single elements: a harmless NaN, made first, shares its array with the guilty one."""

import pathlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas

import stablenum as sn
from stablenum import _primitives
from stablenum._jaxpr.nodes import Body
from stablenum._replay import flow
from tests.support import failure, finish, start_python

ROWS = jnp.array([3, 0, 3, 1])
SIZES = jnp.array([1, 3])
KERNEL = jnp.ones((2, 1, 2))


def _pool(x, start, op):
    return lax.reduce_window(x, start, op, (2, 2), (2, 2), "VALID")


OPERATIONS = {
    "transpose": lambda x: x.T.reshape(-1)[::-1],
    "pad_and_concatenate": lambda x: jnp.concatenate([jnp.pad(x, 1), jnp.tile(x[:, :3], 2)]),
    "dynamic_update": lambda x: lax.dynamic_update_slice(jnp.zeros((6, 6)), x, (ROWS[3], ROWS[3])),
    "gather": lambda x: jnp.take(x, ROWS, axis=0),
    "scatter": lambda x: jnp.zeros((5, 4)).at[jnp.array([4, 2, 1, 0])].set(x),
    "scatter_add": lambda x: jax.ops.segment_sum(x, jnp.array([2, 2, 0, 0]), 3),
    "scatter_max": lambda x: jnp.zeros((2, 4)).at[jnp.array([1, 1, 0, 0])].max(x),
    "sort": jnp.sort,
    "sum": lambda x: x.sum(0),
    "max": lambda x: x.max(1),
    "cumsum": lambda x: lax.cumsum(x, 1, reverse=True),
    "left_product": lambda x: x @ jnp.ones((4, 2)),
    "right_product": lambda x: jnp.ones((2, 4)) @ x,
    "batched_product": lambda x: jnp.einsum("ib,bj->jb", x, jnp.ones((4, 3))),
    "convolution": lambda x: lax.conv(x.reshape(1, 1, 16), KERNEL, (2,), "SAME"),
    "dilated_convolution": lambda x: lax.conv_general_dilated(
        x.reshape(1, 1, 16), KERNEL, (1,), [(2, 1)], (2,), (2,)
    ),
    "depthwise_convolution": lambda x: lax.conv_general_dilated(
        x[None], jnp.ones((8, 1, 4)), (1,), "VALID", feature_group_count=4
    ),
    "kernel": lambda x: lax.conv(jnp.ones((1, 1, 5)), x[:, None], (1,), "VALID"),
    "average_pool": lambda x: _pool(x, 0.0, lax.add),
    "fft": lambda x: abs(jnp.fft.rfft(x)),
    "cholesky": lambda x: jnp.linalg.cholesky(x.reshape(4, 2, 2) + 9 * jnp.eye(2)),
    "solve": lambda x: jnp.linalg.solve(jnp.eye(4) + 1, x),
    "clamp": lambda x: lax.clamp(0.0, x, 9.0),
    "top_k": lambda x: lax.top_k(x, 4)[0],
    "complex_maximum": lambda x: lax.max(x[0, :1] + 0j, x[3, 2:3] + 0j).real,
    "complex_minimum": lambda x: lax.min(x[0, :1] + 0j, x[3, 2:3] + 0j).real,
    "complex_cummin": lambda x: lax.cummin(x.ravel() + 0j).real,
    "complex_pool": lambda x: lax.reduce_window(x + 0j, -np.inf + 0j, lax.max, (4, 3), (1, 1), "VALID").real,
    "cholesky_of_one_triangle": lambda x: lax.linalg.cholesky(
        x[::-1, ::-1].T + 9 * jnp.eye(4), symmetrize_input=False
    ),
    "max_pool_tangent": lambda x: jax.jvp(
        lambda y: lax.reduce_window(y, -np.inf, lax.max, (4, 4), (1, 1), "VALID"),
        (jnp.zeros((4, 4)).at[3, 2].set(1),),
        (x,),
    )[1],
    "approx_top_k": lambda x: lax.approx_max_k(x, 4)[0],
    "cummax": lambda x: lax.cummax(x, 1),
    "max_pool": lambda x: _pool(x, -np.inf, lax.max),
    "max_pool_gradient": lambda x: jax.vjp(
        lambda y: lax.reduce_window(y, -np.inf, lax.max, (1, 2), (1, 2), "VALID"), jnp.ones((4, 8))
    )[1](x)[0],
    "scatter_apply": lambda x: x.at[ROWS[:2]].apply(jnp.sin),
    "gamma": lambda x: jax.random.gamma(jax.random.key(0), x),
    "two_sums": lambda x: lax.reduce(
        (x[:2], x[2:]), (0.0, 0.0), lambda a, b: (a[0] + b[0], a[1] + b[1]), (0, 1)
    )[1],
    "two_pools": lambda x: lax.reduce_window(
        (x, x.T), (0.0, 0.0), lambda a, b: (a[0] + b[0], a[1] * b[1]), (2, 2), (2, 2), "VALID"
    )[0],
    "upper_solve": lambda x: lax.linalg.triangular_solve(
        jnp.tri(4).T, x.sum(1)[:, None], left_side=True, lower=False
    ),
    "right_solve": lambda x: lax.linalg.triangular_solve(jnp.tri(4), x.sum(0)[None], lower=True),
    "transposed_solve": lambda x: lax.linalg.triangular_solve(
        jnp.tri(4), x.sum(1)[:, None], left_side=True, lower=True, transpose_a=True
    ),
    "tridiagonal_solve": lambda x: lax.linalg.tridiagonal_solve(
        jnp.ones(4), jnp.full(4, 4.0), jnp.ones(4), x
    ),
    "ragged_rows": lambda x: lax.ragged_dot(x, jnp.ones((2, 4, 3)), SIZES),
    "ragged_weights": lambda x: lax.ragged_dot(jnp.ones((4, 2)), x.reshape(2, 2, 4), SIZES),
    "ragged_contraction": lambda x: jax.vjp(lambda w: lax.ragged_dot(x, w, SIZES), jnp.ones((2, 4, 3)))[1](
        jnp.ones((4, 3))
    )[0],
    "scaled_dot": lambda x: lax.scaled_dot(x.astype("bfloat16"), jnp.ones((4, 2), "bfloat16")).astype(
        "float32"
    ),
}


# The two replays share the rules, so the compiled one gets only a sample.
COMPILED = (
    "scatter",
    "sort",
    "max",
    "convolution",
    "fft",
    "cholesky",
    "solve",
    "max_pool_gradient",
    "ragged_rows",
)


@pytest.mark.parametrize(
    ("name", "driver"),
    [
        *((name, "host") for name in OPERATIONS),
        *(pytest.param(name, "compiled", marks=pytest.mark.slow) for name in COMPILED),
    ],
    indirect=["driver"],
)
def test_rule(name, driver):
    operation = OPERATIONS[name]
    ones = jnp.ones((4, 4))
    harmless, guilty = ones.at[0, 0].set(-1), ones.at[3, 2].set(-1)
    # Plain JAX says which results the second NaN alone spoils.
    only_guilty = np.isnan(operation(jnp.sqrt(guilty))) & ~np.isnan(operation(jnp.sqrt(harmless)))
    assert only_guilty.any()

    def f(a, b):
        return jnp.where(only_guilty, operation(jnp.log(a) + jnp.sqrt(b)), 0)

    report = failure(f, harmless, guilty).report
    assert [(o.primitive, o.index) for o in report.origins] == [("sqrt", (3, 2))]
    assert not report.notes


def test_every_rule_has_a_case():
    programs = [jax.make_jaxpr(operation)(jnp.ones((4, 4))) for operation in OPERATIONS.values()]
    tried = {node.op.flow for program in programs for node in Body(program).walk()}
    in_test_sharding = {"collective", "reduce_scatter"}
    assert set(flow.RULES) == {op.flow for op in _primitives.OPS.values()} - {""} <= tried | in_test_sharding


def test_a_rule_that_fails_is_in_the_report(monkeypatch):
    monkeypatch.setitem(flow.RULES, "cumulative", lambda op: 1 / 0)
    report = failure(lambda x: lax.cumprod(jnp.log(x)), jnp.array([2.0, 3.0, 2.0, -1.0, 5.0])).report
    assert report.origin.primitive == "log" and "ZeroDivisionError" in report.notes[0]


def test_a_maximum_inherits_from_the_winner_alone():
    def f(x):
        return jnp.concatenate([jnp.log(x), 1 / x]).max()

    assert failure(f, jnp.zeros(1)).report.origin.primitive == "div"


def _maximum_of_pairs(z):
    return lax.reduce((z, jnp.arange(2)), (np.complex64(3), 0), lambda x, y: tuple(map(lax.max, x, y)), (0,))[
        0
    ]


@pytest.mark.parametrize("maximum", [jnp.max, _maximum_of_pairs])
def test_a_complex_maximum_inherits_from_the_nan_that_won(maximum):
    def f(a, b):
        return maximum(lax.complex(jnp.log(a) + jnp.sqrt(b), jnp.arange(2.0)))

    a, b = jnp.array([-1.0, 1.0]), jnp.array([1.0, -1.0])
    assert failure(f, a, b).report.origin.primitive == ["log", "sqrt"][int(jax.jit(f)(a, b).imag)]


def _primitive():
    flip = jax.extend.core.Primitive("flip_and_root")
    flip.def_abstract_eval(lambda x: x)
    jax.interpreters.mlir.register_lowering(
        flip, jax.interpreters.mlir.lower_fun(lambda x: jnp.sqrt(x[::-1]), False)
    )
    return flip.bind


def test_an_unknown_primitive_is_blamed_for_what_it_makes():
    origin = failure(_primitive(), jnp.array([1.0, -1.0])).report.origin
    assert (origin.primitive, origin.index) == ("flip_and_root", (0,))


def test_an_unknown_primitive_passes_a_fault_on_and_the_report_says_so():
    flip = _primitive()
    report = sn.diagnose(lambda x: flip(jnp.log(x)), jnp.array([2.0, -1.0]))
    assert report.origin.primitive == "log"
    assert "flip_and_root" in report.notes[0]


def _kernel(fn, *arrays):
    def body(*refs):
        refs[-1][...] = fn(*(ref[...] for ref in refs[:-1]))

    return pallas.pallas_call(body, jax.ShapeDtypeStruct((3,), jnp.float32), interpret=True)(*arrays)


@pytest.mark.parametrize("sign", [1, -1])
def test_an_opaque_kernel_may_pass_on_a_mask_but_not_hide_an_overflow_behind_it(sign, driver):
    def f(x):
        return _kernel(lambda x, mask: sign * jnp.exp(x) + mask[::-1], x, jnp.where(x < 0, -jnp.inf, 0.0))

    assert sn.guard(f)(jnp.array([-1.0, 1.0, 2.0]))[2] == -np.inf
    origin = failure(f, jnp.array([-1.0, 99.0, 2.0])).report.origin
    assert (origin.primitive, origin.index) == ("pallas_call", (1,))


def test_a_reducer_that_only_chooses_passes_a_mask_on():
    def least(x):
        masked = jnp.where(x < 0, jnp.inf, x)
        return lax.reduce((masked, x), (np.inf, 0.0), lambda a, b: tuple(map(jnp.minimum, a, b)), (0,))

    assert sn.guard(least)(-jnp.ones(3))[0] == np.inf


def test_a_kernel_that_has_passed_a_mask_on_is_still_watched_for_an_overflow(replays):
    guarded = sn.guard(
        lambda x: _kernel(lambda x, mask: jnp.exp(x) + mask, x, jnp.where(x < 0, -jnp.inf, 0.0))
    )
    for x in ([-1.0, 1.0, 2.0], [1.0, -1.0, -2.0], [-1.0, 0.0, 0.0]):
        guarded(jnp.array(x))
    assert len(replays) == 1
    with pytest.raises(sn.NonFiniteError, match="pallas_call"):
        guarded(jnp.array([-1.0, 99.0, 2.0]))


@pytest.mark.slow
def test_a_solver_whose_kernel_spreads_a_nan_further_than_its_structure():
    """OpenBLAS picks its kernels when it loads, so this takes a process of its own."""
    if "avx2" not in pathlib.Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else True:
        pytest.skip("needs a processor with AVX2")
    code = (
        "import os; os.environ['OPENBLAS_CORETYPE'] = 'Haswell'\n"
        "from tests.checker.test_flow import test_rule; test_rule('right_solve', None)"
    )
    assert finish(start_python("-c", code)) == ""
