"""Every kind of step, what stays untouched, and what is refused."""

import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from jax.experimental import io_callback, pallas
from jax.sharding import AxisType

import stablenum as sn
from tests.precision.support import HALF, blamed, distance, in_float64, normal, one_pass_variance, sound
from tests.support import four_devices, mesh

READINGS = 4000 + normal(0, 4, 32, 8)


@jax.custom_jvp
def with_own_rule(x):
    return x[0]


with_own_rule.defjvp(lambda xs, ts: (xs[0][0], ts[0][0] * one_pass_variance(xs[0])))
WRAPPERS = {
    "scan": lambda x: lax.map(one_pass_variance, x),
    "while": lambda x: lax.while_loop(
        lambda c: c[0] < 2, lambda c: (c[0] + 1, one_pass_variance(x[c[0]])), (0, x[0, 0])
    )[1],
    "cond": lambda x: lax.cond(x.sum() > 0, one_pass_variance, lambda x: x[0], x[0]),
    "remat": jax.grad(lambda x: jax.checkpoint(lambda x: jnp.sum(one_pass_variance(x) ** 2))(x[0])),
    "custom rule": jax.grad(lambda x: with_own_rule(x[0]).sum()),
    "guard": sn.guard(jax.jit(lambda x: one_pass_variance(x[0]))),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_inside(name):
    blamed(WRAPPERS[name], READINGS)


@four_devices
def test_on_a_mesh():
    blamed(jax.pmap(lambda x: lax.pmean(one_pass_variance(x), "i"), "i"), READINGS)
    with jax.set_mesh(mesh(kind=AxisType.Explicit)):
        x = jax.device_put(READINGS[0], jax.P("data"))
        blamed(jax.jit(one_pass_variance), x)
        blamed(jax.shard_map(one_pass_variance, out_specs=jax.P("data")), x)


def test_nnx_objects_and_donated_arrays_stay_as_they_are():
    model = nnx.Sequential(
        nnx.Linear(8, 4, param_dtype=HALF, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(1))
    )
    optimizer, x = nnx.Optimizer(model, optax.sgd(1e-4), wrt=nnx.Param), normal(0, 16, 8)

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: jnp.mean(model(x) ** 2))(model))  # rounds

    before = jax.tree.leaves(nnx.state((model, optimizer)))
    assert "model/layers/0/kernel" in blamed(step, model, optimizer, x).state
    after = jax.tree.leaves(nnx.state((model, optimizer)))
    assert all(a is b and not a.is_deleted() for a, b in zip(before, after, strict=True))


def test_a_ref_is_checked_and_not_written():
    @jax.jit
    def add(total, x):
        total[...] += x  # rounds

    total = jax.new_ref(jnp.full(4, 512, HALF))
    assert blamed(add, total, jnp.ones(4, HALF)).errors == {"total": 1} and total[0] == 512


def test_side_effects_happen_once_and_their_results_are_kept():
    seen = []

    def draw():
        seen.append("draw")
        return np.float32(1e-8 * len(seen))

    def step(x):
        jax.debug.callback(lambda: seen.append("print"))
        rates = lax.map(lambda _: io_callback(draw, jax.ShapeDtypeStruct((), jnp.float32)), x)
        return jnp.log(1 + rates) / rates, rates  # rounds

    assert blamed(step, jnp.ones(2)).errors["out/1"] == 0
    jax.effects_barrier()
    assert sorted(seen) == ["draw", "draw", "print"]


def test_a_side_effect_whose_results_cannot_be_kept_is_refused_before_it_happens():
    def step(x):
        return lax.while_loop(lambda x: x < 1, lambda x: x + io_callback(pytest.fail, x), x)

    with pytest.raises(ValueError, match="repeating its side effect"):
        sn.precision(step, jnp.float32(0))


def test_what_cannot_be_widened_is_named():
    def double(x, out):
        out[...] = 2 * x[...]

    def step(x):
        return jax.pure_callback(
            lambda x: np.sin(np.float64(x)), x, pallas.pallas_call(double, x, interpret=True)(x)
        )

    (note,) = sound(step, normal(0, 8)).notes
    assert "pallas_call at" in note and "pure_callback at" in note


def test_integers_keys_and_masks():
    def step(key, count, x):
        key, use = jax.random.split(key)
        noisy = x + jax.random.normal(use, x.shape, HALF)
        return key, count + 1, jnp.where(jnp.arange(64) < 9, -jnp.inf, noisy)

    found = sound(step, jax.random.key(0), 3, normal(0, 64, dtype=HALF))
    assert (
        found.errors["out/1"] == 0 < found.errors["out/2"] < 0.01 and "infinities in out/2" in found.notes[0]
    )


def test_the_users_strict_settings_do_not_stop_it():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"), jax.debug_nans(True):
        blamed(one_pass_variance, READINGS[0])


@pytest.mark.parametrize("fn", [lambda x: jnp.log(x - 9), lambda x: jnp.exp(99 * x), lambda x: 1 / (x - x)])
def test_a_step_that_is_not_finite_is_sent_to_diagnose(fn):
    with pytest.raises(ValueError, match=r"not finite in out.*sn\.diagnose"):
        sn.precision(fn, jnp.arange(3.0))


def test_bad_arguments():
    with jax.enable_x64(), pytest.raises(ValueError, match="in float64 already"):
        sn.precision(jnp.exp, jnp.ones(3))
    for options in ({"platform": "TPU"}, {"tolerance": 0}, {"tolerance": "1%"}, {"tolerance": np.nan}):
        with pytest.raises(ValueError, match=next(iter(options))):
            sn.precision(jnp.exp, jnp.ones(3), **options)
    with pytest.raises(TypeError, match="Put it outermost"):
        jax.jit(lambda x: sn.precision(jnp.exp, x))(1.0)


def test_the_result_as_text_html_and_data():
    hostile = "<b>\x1b[2J"

    def model(x):
        with jax.named_scope("first"):
            x = x * 2
        with jax.named_scope(hostile):
            return {hostile: one_pass_variance(x)}

    found = blamed(model, READINGS[0])
    error = distance(jax.jit(model)(READINGS[0])[hostile], 4 * in_float64(READINGS[0]).var(0))
    assert found.errors == {f"out/{hostile}": pytest.approx(error)}
    assert found.layers["first"] == 0 and found.layers[hostile] > 0.1
    html = found._repr_html_()
    assert ">first<" in html and "<b>" not in html and "\x1b" not in html + str(found)
    with pytest.raises(AssertionError, match="With this line in float64, the error falls from"):
        found.throw()
    data = json.loads(json.dumps(found.to_dict(), allow_nan=False))
    assert not data["ok"] and data["origins"][0]["line"] == found.origin.line
    assert pickle.loads(pickle.dumps(found)) == found
    loose = sound(model, READINGS[0], tolerance=1000)
    assert loose.throw() is None and "digits" in str(loose)
