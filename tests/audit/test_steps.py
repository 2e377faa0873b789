"""The kinds of step that `guard` takes, and what an audit leaves untouched."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from jax.experimental import io_callback
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import stablenum as sn
from tests.audit.support import WEIGHTED, assert_clean, audited, normal, proven, weighted_mean
from tests.support import all_finite, compilations, four_devices, mesh

X, Y, W = normal(8, 3), normal(8, 2), normal(3, 2)


def distance(w, x, y):
    return jnp.linalg.norm(x @ w + 0.3 - y, axis=-1).sum()  # guilty


def _scanned(w, x, y):
    return lax.scan(lambda total, row: (total + distance(w, *row), None), 0.0, (x, y))[0]


def _branched(w, x, y):
    return lax.cond(w[0, 0] < 1e3, jax.checkpoint(distance), lambda *_: 0.0, w, x, y)


@pytest.mark.parametrize("loss", [_scanned, _branched], ids=["scan", "cond and remat"])
def test_an_exact_fit_inside_control_flow(loss):
    assert "moves" in proven(jax.jit(jax.grad(loss)), W, X, Y).trigger


def test_a_while_loop_is_searched_and_says_what_was_not_steered():
    def step(params, x, weights):
        def body(carry):
            spread = jnp.log(abs(x @ params["w"] - 0.37))
            return carry[0] + 1, weighted_mean(spread[:, 0], weights)

        return lax.while_loop(lambda carry: carry[0] < 2, body, (0, 0.0))[1]

    result = audited(step, {"w": W}, X, 2 + X[:, 0] ** 2)
    assert [finding.trigger for finding in result.findings] == ["weights is all zeros"]
    assert "inside a `while` loop" in result.notes[0]


@four_devices
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
def test_sharded_inputs_stay_sharded(kind):
    devices = mesh(kind=AxisType.Explicit if kind == "explicit" else AxisType.Auto)
    rows, loss = NamedSharding(devices, P("data")), distance
    if kind == "shard_map":
        specs = {"in_specs": (P(), P("data"), P("data")), "out_specs": P()}
        loss = jax.shard_map(lambda *args: lax.psum(distance(*args), "data"), mesh=devices, **specs)
    with jax.set_mesh(devices):
        args = jax.device_put(W, NamedSharding(devices, P())), *jax.device_put((X, Y), rows)
        finding = proven(jax.jit(jax.grad(loss)), *args, budget=1e4)
    assert [x.sharding for x in finding.inputs[0]] == [x.sharding for x in args]


def test_donated_arguments_survive_the_audit_and_the_use_of_a_finding():
    @functools.partial(jax.jit, donate_argnums=(0, 1), static_argnums=2)
    def step(x, weights, mode):
        return x - weighted_mean(x, weights) if mode == "centre" else x, weights

    args = jax.tree.map(jnp.copy, WEIGHTED)
    assert proven(step, *args, "centre").inputs[0][2] == "centre"
    np.testing.assert_array_equal(args, WEIGHTED)
    assert_clean(step, *args, "keep")


def test_an_nnx_step_leaves_its_objects_as_they_were():
    @nnx.jit
    def step(model, optimizer, x, weights):
        optimizer.update(model, nnx.grad(lambda model: weighted_mean(model(x)[:, 0], weights))(model))

    model = nnx.Linear(3, 1, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    before = jax.tree.map(np.array, nnx.state((model, optimizer)))
    (finding,) = audited(step, model, optimizer, X, 2 + X[:, 0] ** 2).findings
    step(*finding.inputs[0])
    assert not all_finite(nnx.state(finding.inputs[0][0]))
    jax.tree.map(np.testing.assert_array_equal, nnx.state((model, optimizer)), before)


def test_an_equinox_step():
    @eqx.filter_jit
    def step(model, x, weights):
        return weighted_mean(jax.vmap(model)(x)[:, 0], weights)

    model = eqx.nn.MLP(3, 1, 4, 1, key=jax.random.key(0))
    (finding,) = audited(step, model, X, 2 + X[:, 0] ** 2).findings
    assert np.isnan(step(*finding.inputs[0]))


def test_an_epsilon_that_half_precision_loses():
    def unit(x):
        return x / (abs(x).max(1, keepdims=True) + 1e-8)  # guilty

    assert proven(unit, X.astype(jnp.float16)).inputs[0][0].dtype == jnp.float16
    assert_clean(unit, X.astype(jnp.bfloat16))


def test_a_guarded_step_keeps_its_options_and_its_count():
    def step(x, weights):
        return {"loss": x.sum(), "metric": weighted_mean(x, weights)}

    errors = []
    assert not audited(sn.guard(step, on_error=errors.append), *WEIGHTED).ok and not errors
    assert_clean(sn.guard(step, ignore="*metric"), *WEIGHTED)


def test_side_effects_happen_once_a_run_and_are_announced(capsys):
    calls = []

    def step(x, weights):
        io_callback(calls.append, None, x[0])
        return weighted_mean(x, weights)

    result = audited(jax.jit(step), *WEIGHTED)
    jax.effects_barrier()
    assert not result.ok and len(calls) == result.runs
    assert "side effects" in capsys.readouterr().err and "side effects" in result.notes[-1]


def test_inputs_that_the_step_refuses_are_no_finding():
    def step(x, weights):
        return weighted_mean(x, eqx.error_if(weights, weights.sum() == 0, "no weight"))

    assert "an error of its own" in str(assert_clean(eqx.filter_jit(step), *WEIGHTED))


def test_the_step_is_compiled_once_however_often_it_runs():
    @jax.jit
    def doubled(x, scale):
        return 2 * x * scale

    with compilations() as seen:
        assert assert_clean(doubled, jnp.asarray(X), jnp.full(3, 2.0)[None]).runs > 3
    assert sum("doubled" in name for name in seen) == 1
