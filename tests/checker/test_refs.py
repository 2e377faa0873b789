"""A `jax.Ref` is checked, replayed and put back like an NNX variable."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import stablenum as sn
from tests.support import blamed, failure

GOOD, BAD = jnp.array([1.0, 4.0, 9.0]), jnp.array([1.0, -4.0, 9.0])


def add_roots(total, x):
    def add(i, _):
        total[i] += jnp.sqrt(x[i])  # guilty

    lax.fori_loop(0, 3, add, None)


@pytest.mark.parametrize("wrap", [jax.jit, lambda step: step], ids=["jitted", "plain"])
@pytest.mark.parametrize("closed_over", [False, True])
def test_a_step_that_only_writes_a_ref(closed_over, wrap):
    total = jax.new_ref(jnp.zeros(3))
    step, held = (wrap(lambda x: add_roots(total, x)), ()) if closed_over else (wrap(add_roots), (total,))
    guarded = sn.guard(step)
    guarded(*held, GOOD), guarded(*held, GOOD)
    with pytest.raises(sn.NonFiniteError) as caught:
        guarded(*held, BAD)
    report = caught.value.report
    assert total[...].tolist() == [2, 4, 6]
    assert report.origin.source.endswith("# guilty") and report.origin.iteration == (1,)
    assert report.outputs[0].startswith("ref/0" if closed_over else "total") and not report.notes
    assert sn.diagnose(step, *caught.value.inputs[0]).origin.index == report.origin.index
    assert total[...].tolist() == [2, 4, 6]


def test_under_lag_the_ref_goes_back_to_before_the_first_bad_call():
    total = jax.new_ref(jnp.zeros(3))
    with pytest.raises(sn.NonFiniteError) as caught, sn.guard(jax.jit(add_roots), lag=3) as guarded:
        for x in (GOOD, BAD, GOOD, GOOD):
            guarded(total, x)
    assert caught.value.step == 1 and total[...].tolist() == [1, 2, 3]


def test_a_dump_holds_the_value_from_before_the_call(tmp_path):
    failure(add_roots, jax.new_ref(jnp.ones(3)), BAD, dump=tmp_path)
    assert sn.load_dump(tmp_path).arrays["total"].tolist() == [1, 1, 1]


def test_a_fault_is_followed_through_a_ref_that_the_step_makes():
    def step(x):
        scratch = jax.new_ref(jnp.zeros(3))
        add_roots(scratch, x)
        return scratch[...]

    assert blamed(step, BAD).operands == (-4,)


def test_a_ref_that_is_only_read_is_an_input_and_no_output():
    table = jax.new_ref(jnp.array([1.0, np.nan]))
    assert sn.guard(lambda table, i: table[i])(table, 0) == 1
    assert failure(lambda table, i: table[i], table, 1).report.origin.argument == "table"


def test_checked_sees_what_is_written():
    total = jax.new_ref(jnp.zeros(3))
    run = jax.jit(sn.checked(add_roots))
    assert run(total, GOOD)[0].ok and total[...].tolist() == [1, 2, 3]
    assert run(total, BAD)[0].report().outputs == ("total",)
