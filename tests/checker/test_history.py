import json
import pickle
import tracemalloc
import types
import xml.etree.ElementTree

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import stablenum as sn
from stablenum._guard.recorder import Recorder
from stablenum._step.traced import Check


def report_of(run, step, **options):
    with pytest.raises(sn.NonFiniteError) as caught, sn.guard(step, **options) as guarded:
        run(guarded)
    return caught.value.report


def recorded(sizes):
    """Feeds a recorder without a step. `sizes` gives each output's magnitude at each call."""
    recorder, checks = Recorder(), [Check(path, "output", 0) for path in sizes]
    call = types.SimpleNamespace(plan=None, checks=checks)
    for number, magnitudes in enumerate(np.float64(list(sizes.values())).T):
        recorder.record(number, call, magnitudes)
    return recorder


@pytest.mark.parametrize("lag", [0, 3])
def test_magnitudes_are_root_mean_squares_also_where_squares_overflow(lag):
    guarded = sn.guard(lambda x, k: {"x": x * k, "z": x * 1j, "n": 1}, first_step=40, lag=lag)
    x, factors = np.float32([[3, 4], [0, -5]]), [1.0, 1e10, 1e30]
    with guarded:
        for k in factors:
            guarded(x, k)
    history, size = guarded.history, np.sqrt(np.mean(np.float64(x) ** 2))
    assert history.steps == (40, 41, 42) and list(history.magnitudes) == ["out/x", "out/z"]
    np.testing.assert_allclose(history.magnitudes["out/x"], size * np.array(factors), 1e-6)
    np.testing.assert_allclose(history.magnitudes["out/z"], size, 1e-6)


def test_outputs_that_come_and_go_and_history_turned_off():
    guarded = sn.guard(lambda x, name: {name: x})
    for x, name in ((1.0, "a"), (2.0, "b"), (3.0, "a")):
        guarded(x, name)
    np.testing.assert_array_equal(
        list(guarded.history.magnitudes.values()), [[1, np.nan, 3], [np.nan, 2, np.nan]]
    )
    assert sn.guard(jnp.sqrt).history.steps == () and sn.guard(jnp.sqrt, history=False).history is None
    assert report_of(lambda step: step(-1.0), jnp.sqrt, history=False).history is None
    with pytest.raises(TypeError, match="`history` must be True or False"):
        sn.guard(jnp.sqrt, history=100)


def test_a_long_run_is_thinned_out_and_takes_no_more_memory():
    def memory(calls):
        sizes = {"t": np.arange(calls)}
        tracemalloc.start()
        recorder = recorded(sizes)
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        return held, recorder.history()

    (short, _), (long, history) = memory(1000), memory(50_000)
    assert long < 1.2 * short and len(history.steps) <= 256
    assert history.magnitudes["t"] == history.steps and history.steps[0] == 0
    assert history.steps[-8:] == tuple(range(49_992, 50_000)) and min(np.diff(history.steps)) > 0
    assert max(np.diff(history.steps)) < 2500


def test_what_grew_first_comes_first_and_healthy_growth_is_left_out():
    t, noise = np.arange(3000.0), np.random.default_rng(0).lognormal(0, 0.15, 3000)
    history = recorded(
        {
            "late": noise * 1.1 ** np.maximum(t - 2900, 0),
            "early": 0.1 * 1.01 ** np.maximum(t - 2000, 0),
            "moment": (1 - 0.999 ** (t + 1)) * 1.1 ** np.maximum(t - 2800, 0),
            "bias": 1e-3 * (t + 1),
            "bias under warm-up": 1e-3 * t**2,
            "a bias that starts late": 1e-9 * (t + 1) * 1.1 ** np.maximum(t - 2950, 0),
            "falling": 5 * noise / (t + 1),
            "settling": 50 - 49 * 0.99**t,
            "zero": 0 * t,
        }
    ).history(counts_drift=True)
    assert history.grew == ("early", "moment", "late")
    for path, start in {"early": 2000, "moment": 2800, "late": 2900}.items():
        assert -40 < history.began[path] - start < 80


def test_weights_that_grow_a_few_times_count_if_they_outrun_steady_updates():
    """Attention's logits are a product of two kernels, so they overflow long before either has grown much."""
    t = np.linspace(0, 1, 200)
    sizes = {"under a rising rate": 0.15 + 0.6 * t**2, "steady": 0.15 + 0.6 * t, "random walk": 0.15 + t**0.5}
    assert recorded(sizes).history(counts_drift=True).grew == ("under a rising rate",)
    assert recorded(sizes).history().grew == ()


def training(tx, dtype=jnp.float32):
    model = nn.Sequential([nn.Dense(16, dtype=dtype), nn.relu, nn.Dense(1, dtype=dtype)])
    random = np.random.default_rng(0)

    def step(params, opt_state, x):
        def loss(params):
            return jnp.mean(jnp.square(model.apply(params, x)[:, 0] - jnp.sqrt(x[:, 0] + 9)))

        value, grads = jax.value_and_grad(loss)(params)
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, value

    def run(guarded, bad_step=None):
        params = model.init(jax.random.key(0), np.ones((8, 4)))
        opt_state = tx.init(params)
        for number in range(2000):
            x = random.normal(size=(8, 4)).astype(np.float32)
            x[3, 0] = -20 if number == bad_step else x[3, 0]
            params, opt_state, _ = guarded(params, opt_state, x)

    return step, run


@pytest.mark.slow
@pytest.mark.parametrize("tx", [optax.adam(1e-2), optax.adamw(optax.linear_schedule(0, 1e-2, 100))])
def test_a_sudden_fault_in_healthy_training_has_no_growth(tx):
    step, run = training(tx)
    step = jax.jit(step)
    for bad_step in (1, 2, 3, 6, 20, 300):
        report = report_of(lambda guarded, at=bad_step: run(guarded, at), step)
        assert (report.step, report.examples, report.history.grew) == (bad_step, (3,), ())
        assert "diverges" not in str(report)


@pytest.mark.filterwarnings("ignore::stablenum.SpikeWarning")
def test_a_divergence_in_float16_blames_the_rate_and_not_the_dtype(tmp_path):
    step, run = training(optax.adam(optax.linear_schedule(0, 30, 1000, 60)), jnp.float16)
    report = report_of(run, step, dump=tmp_path)
    assert "float16 overflow" in report.origin.cause and report.examples == () and report.step > 50
    assert "lower the learning rate" in report.origin.hint and "bfloat16" not in str(report)
    assert f"from step {report.history.began[report.history.grew[0]]}" in str(report)
    assert (
        sn.load_dump(tmp_path).report.history == pickle.loads(pickle.dumps(report)).history == report.history
    )


def test_slow_growth_counts_once_it_overflows_and_no_rate_is_blamed_without_training():
    def run(guarded):
        w = jnp.float32(10)
        while True:
            w, _ = guarded(w)

    report = report_of(run, lambda w: (w + 0.5, jnp.float16(w) ** 2 * 0))
    assert report.step > 400 and report.history.grew == ("out/0",) and report.history.began["out/0"] < 25
    assert "diverges" in report.origin.hint and "learning rate" not in str(report)


def test_the_chart_draws_what_grew_and_a_path_stays_text():
    history = recorded({"<b>&\x1b": 2.0 ** np.arange(30), "calm": np.ones(30)}).history()
    page = sn.Report(outputs=("out",), history=history)._repr_html_()
    lines = {
        line[0].text: line.get("points").split()
        for line in xml.etree.ElementTree.fromstring(page).iter("polyline")
    }
    heights = [float(point.split(",")[1]) for point in lines["<b>&\\x1b"]]
    assert len(heights) == 30 and heights == sorted(heights, reverse=True) and "calm" in lines
    assert "\x1b" not in page + str(history)


def test_thinning_keeps_a_peak_and_does_not_alias_with_a_periodic_output():
    t = np.arange(2000)
    history = recorded(
        {"loss": np.where(t == 333, 7e4, 2.0), "sum": t % 4 * 1.1 ** np.maximum(t - 1900, 0)}
    ).history()
    assert max(history.magnitudes["loss"]) == 7e4
    assert 0 <= history.steps[history.magnitudes["loss"].index(7e4)] - 333 < 64
    assert history.grew == ("sum",) and abs(history.began["sum"] - 1900) < 30


@pytest.mark.parametrize("size", [1e-26, 1e-10, 1e15, 1e35])
@pytest.mark.parametrize("repeats", [1, 10_000])
def test_the_magnitude_of_an_output_of_any_size(size, repeats):
    guarded, sizes = sn.guard(lambda x: -x), np.float32([1, size, size, 1])
    for each in sizes:
        guarded(np.tile(np.float32([3, 4, 0, 0]), repeats) * each)
    np.testing.assert_allclose(guarded.history.magnitudes["out"], 2.5 * sizes, 1e-4)


def test_the_loss_leads_the_history_and_the_report_and_state_has_its_own_names():
    step, run = training(optax.adam(1e-2))
    report = report_of(lambda guarded: run(guarded, 3), jax.jit(step))
    assert next(iter(report.history.magnitudes)) == "out/2"
    assert "Outputs   loss (out/2), params/params/layers_0/bias (out/0/" in str(report)
    assert report.names["out/1/0/nu/params/layers_2/kernel"] == "opt_state/0/nu/params/layers_2/kernel"
    (first, scalars), *_ = report.history.rows()
    assert (first, scalars["loss"]) == (0, report.history.magnitudes["out/2"][0])
    assert json.loads(json.dumps(report.history.to_dict(), allow_nan=False))["steps"] == [0, 1, 2]


def _drifting_regression(outlier):
    """The weight creeps up, healthily, and the exponential overflows on one large feature."""

    def run(guarded):
        w, x = jnp.float32(1), np.linspace(0.5, 1, 8, dtype=np.float32)
        for _ in range(300):
            w, _ = guarded(w, x)
        guarded(w, np.where(np.arange(8) == 6, np.float32(outlier), x))

    return report_of(run, lambda w, x: (w + 0.2, jnp.exp(w * x).mean() * 0))


def test_after_growth_an_outlier_is_blamed_and_an_ordinary_row_is_not():
    assert _drifting_regression(6.0).examples == (6,)
    assert "the state had grown" in _drifting_regression(1.5).examples_note


def test_a_loss_scale_that_grew_is_no_divergence():
    def overflowing(w, scale):
        grad = jax.grad(lambda w: scale * (3 * w).astype("float32"))(w)
        return 1.3 * scale, jnp.isfinite(grad), grad

    def run(guarded):
        scale = jnp.float32(1)
        while True:
            scale = guarded(jnp.float16(1), scale)[0]

    report = report_of(run, overflowing)
    assert report.history.grew and "loss scale" in report.origin.hint and "diverges" not in report.origin.hint
