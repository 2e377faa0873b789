import functools

import chex
import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import stablenum as sn
from tests.support import assert_close, four_devices, mesh

XS = jnp.array([[1.0, 4.0], [9.0, 1.0], [4.0, -2.0], [-1.0, 1.0]])
both_modes = pytest.mark.parametrize("locate", [False, True])


def step(total, x):
    root = jnp.sqrt(x)
    return total + root, {"largest": x.max()}


def thrown(status, locate):
    with pytest.raises(sn.NonFiniteError) as caught:
        status.throw()
    origin = caught.value.report.origin
    assert (origin and (origin.source, origin.operands, origin.index)) == (
        ("root = jnp.sqrt(x)", (-2,), (1,)) if locate else None
    )
    return caught.value


@both_modes
def test_under_jit(locate):
    checked = jax.jit(sn.checked(step, locate=locate))
    status, out = checked(XS[0], XS[1])
    assert status.ok and status.throw() is None
    assert_close(out, step(XS[0], XS[1]))
    assert thrown(checked(XS[0], XS[2])[0], locate).report.outputs == ("out/0",)


@both_modes
def test_a_scan_says_which_step_failed(locate):
    def body(total, x):
        status, (total, _) = sn.checked(step, locate=locate)(total, x)
        return total, status

    _, status = jax.jit(lambda xs: lax.scan(body, jnp.zeros(2), xs))(XS)
    assert status.ok.tolist() == [True, True, False, False]
    assert thrown(status, locate).step == 2


@both_modes
def test_under_vmap(locate):
    status, _ = jax.jit(jax.vmap(sn.checked(step, locate=locate)))(abs(XS), XS)
    assert status.ok.tolist() == [True, True, False, False]
    thrown(status, locate)


@four_devices
@both_modes
def test_under_shard_map_with_a_collective(locate):
    @functools.partial(jax.shard_map, mesh=mesh(), in_specs=P("data"), out_specs=P("data"))
    def run(x):
        def shifted(x):
            return lax.ppermute(step(0.0, x)[0], "data", [(2, 1)])

        return jax.tree.map(lambda x: x[None], sn.checked(shifted, locate=locate)(x[0])[0])

    status = jax.jit(run)(XS)
    assert status.ok.tolist() == [True, False, True, True]
    assert not locate or thrown(status, locate).report.origin.shard == {"data": 2}


def test_it_can_be_differentiated_and_sees_watches():
    def loss(x):
        status, y = sn.checked(lambda x: (sn.watch(jnp.log(x), "logs"), x @ x)[1])(x)
        return y, status

    gradient, status = jax.grad(loss, has_aux=True)(XS[2])
    assert gradient.tolist() == [8, -4] and status.report().outputs == ("watch/logs",)


def test_an_intended_infinity_needs_allow_inf():
    best = jnp.float32(jnp.inf)
    assert "allow_inf" in str(sn.checked(lambda x: x, locate=True)(best)[0].report())
    assert sn.checked(lambda x: {"best": x}, allow_inf="best")(best)[0].ok
    assert not sn.checked(lambda x: x - x, allow_inf=True)(best)[0].ok


def test_throw_inside_jit_says_what_to_do():
    with pytest.raises(TypeError, match="on the host"):
        jax.jit(lambda x: sn.checked(jnp.log)(x)[0].throw())(XS)


def test_a_status_is_not_mistaken_for_its_flag():
    status, _ = sn.checked(jnp.log)(jnp.zeros(()))
    with pytest.raises(TypeError, match=r"status\.ok"):
        bool(status)


def countdown(x, _):
    status, (x, _) = sn.checked(lambda x: (x - 1, jnp.log(x)), locate=True)(x)
    return x, status


def test_each_lane_of_a_mapped_run_has_its_own_first_failure():
    status = jax.jit(jax.vmap(lambda x: lax.scan(countdown, x, length=8)[1]))(jnp.array([20, 5.5, 2.25]))
    report = status.report()
    assert report.step is None and report.origin.operands == (-0.75,)
    assert "2 of 3 lanes" in report.notes[0] and "at [2,3], [1,6]." in report.notes[0]
    assert status.report(step_axis=1).step == 3


def test_a_scan_of_many_lanes_names_its_axis_and_lists_a_few():
    run = jax.vmap(countdown, (0, None))
    status = lax.scan(run, jnp.full(500, 5.5).at[400].set(2.5), length=8)[1]
    with pytest.raises(sn.NonFiniteError, match=r"\[3,400\], \[6,0\]") as caught:
        status.throw(step_axis=0)
    assert caught.value.step == 3 and "488 more" in caught.value.report.notes[0]
    with pytest.raises(ValueError, match="step_axis"):
        status.report(step_axis=2)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, lambda f: jax.jit(jax.vmap(f))])
def test_check_is_a_chex_value_assertion(transform):
    def logs(x):
        status, y = sn.checked(jnp.log)(x)
        status.check()
        return y

    run = chex.chexify(transform(logs), async_check=False)
    assert_close(run(abs(XS)), jnp.log(abs(XS)))
    with pytest.raises(AssertionError, match="finite"):
        run(XS)
