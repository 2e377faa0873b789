import functools
import re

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


def test_a_run_that_skips_every_update_raises_by_default():
    def stalls_at(tx):
        step, w = sn.guard(jax.jit(functools.partial(_step, tx))), jnp.ones(2)
        state = tx.init(w)
        try:
            for _ in range(120):
                w, state = step(w, state, np.zeros(2, np.float32))
        except sn.NonFiniteError as error:
            return error.step

    assert stalls_at(sn.skip_nonfinite(optax.sgd(0.1))) == 100
    assert stalls_at(sn.skip_nonfinite(optax.sgd(0.1), patience=None)) is None


@pytest.mark.parametrize("inner", [sn.skip_nonfinite(optax.sgd(0.1)), sn.zero_nonfinite()])
def test_guard_raises_at_once_for_a_nan_in_the_accumulator_of_an_outer_multi_steps(inner):
    tx, w = optax.MultiSteps(inner, 2), jnp.ones(2)
    assert "out/1/acc_grads" in failure(functools.partial(_step, tx), w, tx.init(w), 0 * w).report.outputs


@pytest.mark.parametrize("wrap", [sn.skip_nonfinite, sn.skip_spikes])
@pytest.mark.parametrize(
    ("dtype", "start", "gradient"),
    [
        ("float16", 65000, np.float16(-900)),
        ("float16", 0, np.float32(7e4)),
        ("float32", 3e38, np.float32(-1e38)),
    ],
)
def test_a_finite_update_that_overflows_a_parameter_is_skipped(wrap, dtype, start, gradient):
    tx, params = (
        wrap(optax.sgd(1.0)),
        {"w": jnp.array([start, 1], dtype), "mask": jnp.array([-jnp.inf], dtype)},
    )
    for factor, skips in ((1, 1), (-0.5, 0)):
        gradients = {"w": jnp.full(2, gradient * type(gradient)(factor)), "mask": jnp.zeros(1, dtype)}
        updates, state = jax.jit(tx.update)(gradients, tx.init(params), params)
        assert state.total_skips == skips and all_finite(optax.apply_updates(params, updates)["w"])


def test_a_micro_batch_that_will_overflow_a_parameter_is_dropped_before_it_blocks_the_window():
    tx, params = sn.skip_nonfinite(optax.MultiSteps(optax.sgd(1.0), 2)), jnp.zeros(1, jnp.float16)
    update, state = jax.jit(tx.update), tx.init(params.astype(jnp.float32))
    for gradient in (1e6, 1.0, 3.0):
        updates, state = update(np.float32([gradient]), state, params)
    assert (updates.tolist(), state.total_skips) == ([-2], 1)


def test_the_overflow_of_a_parameter_has_an_origin():
    tx, w = sn.skip_nonfinite(optax.sgd(1.0), patience=0), jnp.full(2, 6e4, jnp.float16)
    assert "overflow" in failure(lambda w, state: tx.update(-w, state, w), w, tx.init(w)).report.origin.cause


@pytest.mark.parametrize("wrap", [sn.skip_nonfinite, sn.skip_spikes])
@pytest.mark.parametrize("derivative", [jax.jacfwd, jax.jacrev])
def test_skipped_batches_add_nothing_to_the_derivative_of_a_run(wrap, derivative):
    def final(wrap, sizes, options):
        gradients = jax.tree.map(lambda x: jnp.stack([x * size for size in sizes]), GOOD)
        return train(wrap(optax.adam(*options)), gradients)[0]["w"].sum()

    options = jnp.array([0.1, 0.8, 0.9])
    got = derivative(functools.partial(final, wrap, [np.nan, 1.0, -np.inf, 3.0]))(options)
    assert_close(got, derivative(functools.partial(final, lambda tx: tx, [1.0, 3.0]))(options), 1e-3)


@pytest.mark.parametrize(
    "tx",
    [sn.skip_nonfinite(optax.adam(0.1)), sn.skip_spikes(optax.adam(0.1)), sn.safe_clip_by_global_norm(1.0)],
)
def test_no_leaf_gets_a_kernel_that_reads_all_the_others(tx):
    """Such kernels made the time to compile grow with the square of the number of leaves."""
    tree = [np.ones(8 + i % 2, np.float32) for i in range(24)]
    text = jax.jit(tx.update).lower(tree, tx.init(tree), tree).compile().as_text()
    operands = [found.count("%") for found in re.findall(r" fusion\((.*?)\), kind", text)]
    assert operands and sum(count > 20 for count in operands) < 12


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
