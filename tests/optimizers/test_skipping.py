import functools

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import stablenum as sn
from tests.support import all_finite, assert_close, failure, four_devices, mesh

PARAMS = {"w": jnp.ones((4, 2)), "b": jnp.zeros(2)}
GOOD = jax.tree.map(lambda x: x + 0.5, PARAMS)
BAD = GOOD | {"b": jnp.array([1.0, jnp.nan])}


def train(tx, gradients):
    def step(carry, gradient):
        updates, state = tx.update(gradient, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.jit(lambda gs: lax.scan(step, (PARAMS, tx.init(PARAMS)), gs)[0])(gradients)


@pytest.mark.parametrize(
    "inner",
    [optax.adam(1e-2), optax.adagrad(1e-2), optax.MultiSteps(optax.adam(1e-2), 4)],
    ids=["adam", "adagrad", "multisteps"],
)
def test_a_run_with_bad_batches_equals_one_that_never_saw_them(inner):
    rng = np.random.default_rng(0)
    gradients = jax.tree.map(lambda x: rng.standard_normal((2000, *x.shape)).astype(np.float32), PARAMS)
    bad = rng.choice(2000, 100, replace=False)
    gradients["w"][bad, rng.integers(4, size=100), 0] = rng.choice(
        [np.nan, np.inf, -np.inf, 1e25, -3e38], 100
    )
    params, state = train(sn.skip_nonfinite(inner), gradients)
    assert state.total_skips == 100
    assert_close(
        (params, state.inner_state),
        train(inner, jax.tree.map(lambda x: np.delete(x, bad, 0), gradients)),
        1e-5,
        1e-6,
    )


def test_a_huge_gradient_that_the_optimizer_can_take_is_applied():
    for inner in (optax.sgd(1e-3), optax.MultiSteps(optax.sgd(1e-3), 3)):
        tx, huge = sn.skip_nonfinite(inner), jnp.full(4, 3e38)
        assert jax.jit(tx.update)(huge, tx.init(huge))[1].total_skips == 0


def everything(rate=0.1, max_norm=1.0, patience=3):
    inner = optax.chain(sn.safe_clip_by_global_norm(max_norm), optax.adam(rate))
    return optax.chain(
        sn.record_health("raw"), sn.skip_nonfinite(inner, patience=patience), sn.zero_nonfinite()
    )


COMPOSITIONS = {
    "chain": everything,
    "multi_steps": lambda: optax.MultiSteps(everything(), 1),
    "multi_transform": lambda: optax.multi_transform(
        {"x": optax.set_to_zero(), "y": everything()}, {"w": "x", "b": "y"}
    ),
    "masked": lambda: optax.masked(everything(), {"w": False, "b": True}),
    "inject_hyperparams": lambda: optax.inject_hyperparams(everything)(rate=0.1, max_norm=1.0, patience=3),
}


@pytest.mark.parametrize("name", COMPOSITIONS)
def test_compositions_and_checkpoints(name, tmp_path):
    tx = COMPOSITIONS[name]()
    start = tx.init(PARAMS)
    update = jax.jit(tx.update)
    first, state = update(GOOD, start, PARAMS)
    second, state = update(BAD, state, PARAMS)
    assert_close((first["b"], second["b"]), (jnp.full(2, -0.1), jnp.zeros(2)), 1e-4)
    metrics = jax.jit(sn.health)(state)
    assert all(x.shape == () for x in metrics.values())
    assert (
        metrics["skip_nonfinite/total_skips"],
        metrics["raw/first_bad_step"],
        metrics["raw/b/first_bad"],
    ) == (1, 1, True)

    assert_close(flax.serialization.from_bytes(start, flax.serialization.to_bytes(state)), state, 0, 0)
    with ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        restore_args = ocp.checkpoint_utils.construct_restore_args(start)
        assert_close(
            checkpointer.restore(tmp_path / "state", item=start, restore_args=restore_args), state, 0, 0
        )


def test_optax_utilities():
    tx = everything()
    state = tx.init(PARAMS)
    assert jax.tree.structure(tx.init(jax.eval_shape(lambda: PARAMS))) == jax.tree.structure(state)
    assert optax.tree.get(state, "count") == 0
    mapped = optax.tree.map_params(tx, lambda x: x + 7, state)
    assert optax.tree.get(mapped, "mu")["b"].tolist() == [7, 7]
    assert_close(sn.health(mapped), sn.health(state))


@pytest.mark.slow
def test_train_state_and_nnx_optimizer():
    state = TrainState.create(apply_fn=None, params=PARAMS, tx=everything()).apply_gradients(grads=BAD)
    assert_close(state.params, PARAMS)
    assert sn.health(state)["skip_nonfinite/consecutive_skips"] == 1

    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, everything(), wrt=nnx.Param)
    step = sn.guard(nnx.jit(lambda m, o, x: o.update(m, nnx.grad(lambda m: m(x).sum())(m))))
    for x in (BAD["b"], GOOD["b"]):
        step(model, optimizer, x)
    metrics = sn.health(optimizer)
    assert all_finite(nnx.state(model)) and model.bias[...].tolist() != [0, 0]
    assert (metrics["skip_nonfinite/total_skips"], metrics["raw/kernel/first_bad"]) == (1, True)


@pytest.mark.parametrize(
    ("params", "gradients"), [("bfloat16", "float32"), ("float32", "float16"), ("bfloat16", "bfloat16")]
)
def test_mixed_precision(params, gradients):
    params, good, bad = (
        optax.tree.cast(PARAMS, params),
        optax.tree.cast(GOOD, gradients),
        optax.tree.cast(BAD, gradients),
    )
    plain = optax.adam(0.1)
    tx = sn.skip_nonfinite(plain)
    updates, state = jax.jit(tx.update)(good, tx.init(params))
    want = jax.jit(plain.update)(good, plain.init(params))
    assert_close((updates, state.inner_state), want, 1e-2)
    assert jax.tree.map(jax.typeof, (updates, state.inner_state)) == jax.tree.map(jax.typeof, want)
    assert_close(jax.jit(tx.update)(bad, state)[1].inner_state, state.inner_state, 0, 0)


@four_devices
@pytest.mark.parametrize("style", ["pmap", "shard_map", "explicit"])
def test_replicas_agree(style):
    tx = sn.skip_nonfinite(optax.adam(0.1))

    def step(g):
        updates, state = tx.update(g, tx.init(g))
        return updates + state.total_skips

    g = jnp.ones((4, 2)).at[2, 0].set(jnp.nan)
    if style == "pmap":
        out = jax.pmap(step)(g)
    else:
        with jax.set_mesh(mesh(kind=AxisType.Explicit)):
            run = (
                jax.shard_map(step, in_specs=P("data"), out_specs=P("data")) if style == "shard_map" else step
            )
            out = jax.jit(run)(jax.device_put(g, P("data")))
    np.testing.assert_array_equal(out, np.ones((4, 2)))


@four_devices
def test_clipping_and_health_on_sharded_parameters():
    tx = everything()
    with jax.set_mesh(mesh(kind=AxisType.Explicit)):
        params = jax.device_put(GOOD, {"w": P("data"), "b": P()})
        updates, state = jax.jit(tx.update)(params, tx.init(params))
    assert updates["w"].sharding.spec[0] == "data"
    assert_close(sn.health(state)["raw/norm"], optax.tree.norm(GOOD))


def _step(tx, w, state, x):
    updates, state = tx.update(jax.grad(lambda w: jnp.linalg.norm(w * x))(w), state)
    return w + updates, state


def test_diagnose_names_the_origin_of_a_skip_and_guard_raises_once_stalled():
    tx, w = sn.skip_nonfinite(optax.sgd(0.1, momentum=0.9), patience=2), jnp.ones(2)
    step, state = functools.partial(_step, tx), tx.init(w)
    report = sn.diagnose(step, w, state, 0 * w)
    assert (report.outputs, report.origin.cause) == ((), "derivative of sqrt at 0")
    assert sn.diagnose(step, w, state, w).ok

    guarded = sn.guard(step)
    for x in (0, 0, 1, 0, 0):
        w, state = guarded(w, state, jnp.full(2, x, jnp.float32))
    report = failure(step, w, state, 0 * w).report
    assert (report.outputs, report.origin.cause) == (("skip_nonfinite/stalled",), "derivative of sqrt at 0")
    status, (after, state) = jax.jit(sn.checked(step))(w, state, 0 * w)
    assert state.stalled and not status.ok and after.tolist() == w.tolist()


def test_bad_arguments_say_what_to_write():
    with pytest.raises(TypeError, match=r"sn.skip_nonfinite\(adam\("):
        sn.skip_nonfinite(optax.adam)
    with pytest.raises(ValueError, match="patience"):
        sn.skip_nonfinite(optax.sgd(1.0), patience=-1)
    with pytest.raises(ValueError, match="max_norm"):
        sn.safe_clip_by_global_norm(-1.0)
    with pytest.raises(TypeError, match="name"):
        sn.record_health(optax.sgd(1.0))
    with pytest.raises(TypeError, match="not the optimizer"):
        sn.health(everything())
