"""Each rule must follow single elements: a harmless NaN, made first, shares its array with the guilty one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from stablenum._tracer import flow

import stablenum as sn
from tests.support import failure

ROWS = jnp.array([3, 0, 3, 1])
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
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_rule(name):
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


def test_a_maximum_inherits_from_the_winner_alone():
    def f(x):
        return jnp.concatenate([jnp.log(x), 1 / x]).max()

    assert failure(f, jnp.zeros(1)).report.origin.primitive == "div"


def _primitive():
    flip = jax.extend.core.Primitive("flip_and_root")
    flip.def_abstract_eval(lambda x: x)
    jax.interpreters.mlir.register_lowering(
        flip, jax.interpreters.mlir.lower_fun(lambda x: jnp.sqrt(x[::-1]), False)
    )
    assert flip.name not in flow.ELEMENTWISE
    return flip.bind


def test_an_unknown_primitive_is_blamed_for_what_it_makes():
    origin = failure(_primitive(), jnp.array([1.0, -1.0])).report.origin
    assert (origin.primitive, origin.index) == ("flip_and_root", (0,))


def test_an_unknown_primitive_passes_a_fault_on_and_the_report_says_so():
    flip = _primitive()
    report = sn.diagnose(lambda x: flip(jnp.log(x)), jnp.array([2.0, -1.0]))
    assert report.origin.primitive == "log"
    assert "flip_and_root" in report.notes[0]
