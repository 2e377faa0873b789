"""Training runs that are one loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import stablenum as sn
from stablenum._replay import clock
from stablenum._replay.host.loop_log import LoopLog
from stablenum._replay.host.operations import HostOperations
from tests.support import blamed, failure


def chaotic_run(x, updates=400):
    """The logistic map forgets its start in 40 steps, so any other rounding fails elsewhere."""

    def act(x, _):
        x = 3.99 * x - 3.99 * x * x
        return x, jnp.log(abs(x - 0.5) - 2e-4)  # guilty

    def update(x, _):
        x, rewards = lax.scan(act, x, length=50)
        return x, rewards.mean()

    return lax.scan(update, x, length=updates)[1]


@pytest.fixture
def operations(monkeypatch):
    seen, operate = [], HostOperations.operate
    monkeypatch.setattr(HostOperations, "operate", lambda *args: seen.append(1) or operate(*args))
    return seen


@pytest.mark.parametrize(
    "find", [lambda *args: failure(*args).report, sn.diagnose], ids=["guard", "diagnose"]
)
def test_the_first_bad_update_and_its_lane(find, operations):
    run, starts = jax.jit(jax.vmap(chaotic_run)), jnp.array([0.11, 0.23, 0.37])
    update, lane = np.argwhere(np.isnan(run(starts)).T)[0].tolist()
    report = find(run, starts)
    assert report.origin.source.endswith("# guilty") and report.origin.iteration[0] == update > 0
    assert f"iteration {update})" in str(report).splitlines()[0] and not report.notes
    assert report.origin.details["Lane"].startswith(f"{lane} of")
    assert len(operations) < 200


def test_a_harmless_nan_in_an_earlier_iteration_does_not_end_the_search():
    def run(xs):
        def update(carry, x):
            harmless = jnp.log(x)
            return (harmless, carry[1] + jnp.sqrt(x + 5)), None  # guilty

        last, total = lax.scan(update, (0.0, 0.0), xs)[0]
        return last + total

    assert blamed(run, jnp.ones(30_000).at[100].set(-1).at[20_000].set(-9)).iteration == (20_000,)


def test_a_nan_that_a_mask_drops_does_not_end_it_either():
    def run(xs):
        def update(total, x):
            total += jnp.log(x) * (x > 0)
            return total + jnp.sqrt(x + 5), None  # guilty

        return lax.scan(update, 0.0, xs)[0]

    xs = jnp.ones(30_000).at[100].set(-1)
    if not np.isfinite(jax.jit(run)(xs)):
        pytest.skip("this compiler multiplies by the mask")
    assert blamed(run, xs.at[20_000].set(-9)).iteration == (20_000,)


def test_a_run_that_carries_a_key_is_not_run_again_to_blame_a_row():
    def fit(key, data):
        def update(carry, _):
            key, draw = jax.random.split(carry[0])
            slope = jax.grad(lambda v: jnp.sqrt(v) * (data**2).mean() + 1e-3 * v * jax.random.normal(draw))
            return (key, carry[1] - 0.01 * slope(carry[1])), None

        return lax.scan(update, (key, 1.0), length=300)[0][1]

    report = failure(fit, jax.random.key(0), jnp.ones((8, 2))).report
    assert report.origin.iteration[0] > 100 and (report.examples_note, report.notes) == ("", ())


def test_the_iterations_are_the_history():
    def train(params):
        def update(params, rate):
            loss, grads = jax.value_and_grad(
                lambda p: (p["steep"] ** 2).sum() + 0.01 * (p["flat"] ** 2).sum()
            )(params)
            return jax.tree.map(lambda p, g: p - rate * g, params, grads), loss

        return lax.scan(update, params, jnp.where(jnp.arange(900) < 500, 1e-3, 1.2))

    report = failure(train, {"steep": jnp.ones(3), "flat": jnp.ones(3)}).report
    history, losses = (
        report.history,
        np.asarray(jax.jit(train)({"steep": jnp.ones(3), "flat": jnp.ones(3)})[1]),
    )
    assert history.unit == "iteration" and history.steps[-1] + 1 == report.origin.iteration[0]
    assert set(history.grew) == {"out/0/steep", "out/1"} and 480 < history.began["out/0/steep"] < 520
    np.testing.assert_allclose(history.magnitudes["out/1"][-1], losses[history.steps[-1]], 1e-4)
    assert "learning rate" in report.origin.hint and "from iteration" in str(report)
    assert sn.Report.from_dict(report.to_dict()).history == history


@pytest.mark.parametrize("method", ["note_healthy", "note_new_fault"])
def test_a_search_that_its_budget_ends_says_how_far_it_came(method, monkeypatch):
    noted = getattr(LoopLog, method)

    def then_out_of_time(log, *args):
        noted(log, *args)
        if log.done >= 50:
            raise clock.OutOfTime

    monkeypatch.setattr(LoopLog, method, then_out_of_time)
    report = failure(
        lambda x: lax.scan(lambda x, _: (x - 1, jnp.sqrt(x)), x, length=999)[1], 700.5, budget=600
    ).report
    assert report.origin is None and "out[701]" in str(report)
    assert (
        "goes bad in iteration 701" if method == "note_new_fault" else "finite for at least"
    ) in report.notes[0]
