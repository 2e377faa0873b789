import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import scipy.stats
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import stablenum as sn
from tests.support import ROOT, assert_close, failure, four_devices, mesh

SGD = optax.sgd(1.0)


def noisy(count, spread=0.3):
    return np.exp(np.random.default_rng(0).normal(0, spread, count)).astype(np.float32)


def run(tx, norms):
    """Returns the last state, and each step's update and metrics."""

    def step(state, norm):
        updates, state = tx.update(norm * jnp.array([0.6, 0.8], norm.dtype), state)
        return state, (updates, sn.health(state))

    return jax.lax.scan(step, tx.init(jnp.zeros(2, norms.dtype)), norms)


def skipped(norms, inner=SGD, **options):
    _, (_, metrics) = run(sn.skip_spikes(inner, **options), np.asarray(norms, np.float32))
    return np.flatnonzero(metrics["skip_spikes/consecutive_skips"]).tolist()


def test_the_score_is_the_robust_z_score_of_the_recent_logarithms():
    norms = noisy(100)
    norms[[20, 50, 51]] = 1e9, 40, 3
    _, (_, metrics) = run(sn.skip_spikes(SGD, window=31, threshold=3), norms)
    logs = np.log(norms.astype(np.float64))
    windows = [logs[max(0, i - 31) : i] for i in range(16, 100)]
    spreads = [scipy.stats.median_abs_deviation(window, scale="normal") for window in windows]
    want = np.append(np.zeros(16), (logs[16:] - list(map(np.median, windows))) / spreads)
    assert_close(metrics["skip_spikes/deviations"], want, 1e-3, 1e-3)
    assert metrics["skip_spikes/total_spikes"].tolist() == np.cumsum(want > 3).tolist()


@pytest.mark.parametrize("inner", [optax.adam(0.1), optax.MultiSteps(optax.adam(0.1), 4)])
def test_a_run_with_spikes_equals_one_that_never_saw_them(inner):
    norms, bad = noisy(400), [17, 100, 101, 102, 103, 110, 399]
    norms[bad] = 50, 3e38, np.nan, np.inf, 1e12, 30, 1e3
    state, (updates, _) = run(sn.skip_spikes(inner), norms)
    want, (plain_updates, _) = run(inner, np.delete(norms, bad))
    assert_close((state.inner_state, updates.sum(0)), (want, plain_updates.sum(0)))
    assert (state.total_skips, state.total_spikes) == (7, 4)


@pytest.mark.parametrize("size", [1e-15, 1e-6, 1e8, 1e30])
def test_the_size_of_the_usual_gradient_does_not_matter(size):
    norms = noisy(60) * size
    norms[40] *= 1e3
    assert skipped(norms) == [40]


@pytest.mark.parametrize(("window", "wait"), [(20, 10), (128, 64), (2000, 64)])
def test_a_lasting_rise_is_accepted(window, wait):
    norms = noisy(2400, 0.15)
    norms[2100:] *= 1e4
    norms[2380] *= 1e4
    *rise, later = skipped(norms, window=window)
    assert rise[0] == 2100 and wait - 2 <= len(rise) <= wait + 2 and later == 2380


def test_a_long_run_of_infinities_leaves_the_statistics_as_they_were():
    assert skipped([1] * 20 + [np.inf] * 90 + [1, 100, 1]) == [*range(20, 110), 111]


@pytest.mark.parametrize(
    "norms",
    [
        pytest.param([1.0] * 50 + [1.5] * 50, id="constant"),
        pytest.param(noisy(400) * (np.arange(400) % 5 == 0), id="mostly zero"),
        pytest.param(noisy(400) * 0.95 ** np.arange(400), id="decaying"),
        pytest.param(noisy(400) * 1.02 ** np.arange(400), id="growing"),
        pytest.param(np.random.default_rng(0).pareto(3, 400), id="heavy tails"),
    ],
)
def test_healthy_gradients_are_all_applied(norms):
    assert skipped(norms) == []


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "complex64", "float64"])
def test_dtypes(dtype):
    with jax.enable_x64(dtype == "float64"), jax.numpy_dtype_promotion("strict"):
        state, (updates, _) = run(sn.skip_spikes(SGD), jnp.array([300] * 20 + [6e4], dtype))
        assert (updates.dtype, state.total_spikes) == (dtype, 1)
        assert updates[-2].all() and not updates[-1].any()


@four_devices
@pytest.mark.parametrize("style", ["pmap", "shard_map", "explicit"])
@pytest.mark.parametrize("bad", [1e3, np.nan])
def test_replicas_decide_alike(style, bad):
    tx, gradients = sn.skip_spikes(SGD, window=4), np.ones((4, 6), np.float32)
    gradients[2, 4] = bad

    def train(gradients):
        state, total = tx.init(gradients[..., 0]), 0
        for i in range(6):
            updates, state = tx.update(gradients[..., i], state)
            total += updates
        return total, state.log_norms

    if style == "pmap":
        totals, logs = jax.pmap(train)(gradients)
        assert (logs == logs[0]).all()
    else:
        with jax.set_mesh(mesh(kind=AxisType.Explicit)):
            mapped = jax.shard_map(train, in_specs=P("data"), out_specs=(P("data"), P()))
            totals, _ = jax.jit(mapped if style == "shard_map" else train)(
                jax.device_put(gradients, P("data"))
            )
    np.testing.assert_array_equal(totals, np.full(4, -5))


def test_guard_raises_for_a_stall_and_not_for_a_spike():
    tx, w = sn.skip_spikes(SGD, window=8, patience=0), jnp.ones(2)
    state, _ = run(tx, np.ones(8, np.float32))

    def step(state, x):
        return tx.update(jnp.sqrt(x), state)

    report = failure(step, state, -w).report
    assert (report.outputs, report.origin.cause) == (("skip_spikes/stalled",), "sqrt of a negative number")
    _, after = sn.guard(step)(state, 1e6 * w)
    assert (after.total_spikes, after.stalled) == (1, False)
    assert sn.diagnose(step, state, w).ok


def test_injected_hyperparameters():
    tx = optax.inject_hyperparams(
        lambda threshold, window: sn.skip_spikes(SGD, threshold=threshold, window=window)
    )
    norms = np.float32([1] * 8 + [2])
    assert [run(tx(threshold, 8), norms)[0].inner_state.total_spikes for threshold in (6.0, 8.0)] == [1, 0]
    with pytest.raises(TypeError, match="static_args"):
        jax.jit(lambda window: sn.skip_spikes(SGD, window=window).init(norms))(8)


def test_nnx_optimizer():
    model = nnx.Linear(1, 1, use_bias=False, rngs=nnx.Rngs(0))
    optimizer, start = nnx.Optimizer(model, sn.skip_spikes(SGD, window=2), wrt=nnx.Param), model.kernel[...]
    step = nnx.jit(lambda m, o, x: o.update(m, nnx.grad(lambda m: m(x).sum())(m)))
    for x in (1, 1, 50, 1):
        step(model, optimizer, np.float32([x]))
    assert_close(model.kernel[...], start - 3)
    assert sn.health(optimizer)["skip_spikes/total_spikes"] == 1


@pytest.mark.parametrize("storage", ["orbax", "msgpack"])
def test_a_stored_state_restores_and_still_knows_the_usual_norm(storage):
    """It saw the norms 1, 1, 1, 1, 100 and NaN."""
    tx, folder = sn.skip_spikes(optax.trace(0.5), window=4), ROOT / "tests/fixtures/0.3"
    template = tx.init(jnp.zeros(2))
    if storage == "orbax":
        with ocp.PyTreeCheckpointer() as checkpointer:
            restore_args = ocp.checkpoint_utils.construct_restore_args(template)
            state = checkpointer.restore(folder / "skip_spikes", item=template, restore_args=restore_args)
    else:
        state = flax.serialization.from_bytes(template, (folder / "skip_spikes.msgpack").read_bytes())
    assert type(state) is sn.SkipSpikesState
    assert (state.total_skips, state.consecutive_skips, state.total_spikes) == (2, 2, 1)
    assert_close(state.log_norms, np.log([100, 1, 1, 1]))
    assert tx.update(jnp.full(2, 50.0), state)[0].tolist() == [0, 0]
    assert_close(tx.update(jnp.zeros(2), state)[0], 0.9375 * jnp.array([0.6, 0.8]))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("threshold", x) for x in (0, -1.0, np.nan, np.inf, "6", None, True, np.ones(2))),
        *(("window", x) for x in (1, -3, 12.5, None, jnp.array(0))),
        *(("patience", x) for x in (-1, 2.5, False, jnp.array(-1))),
    ],
)
def test_a_bad_option_is_named(name, value):
    with pytest.raises(ValueError, match=f"`{name}` must be"):
        sn.skip_spikes(SGD, **{name: value})


def test_an_optimizer_that_was_not_called_is_refused():
    with pytest.raises(TypeError, match=r"sn.skip_spikes\(adam\("):
        sn.skip_spikes(optax.adam)
