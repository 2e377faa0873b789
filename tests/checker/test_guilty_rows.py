"""`report.examples`."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import stablenum as sn
from tests.support import compilations, failure, four_devices, mesh

GOOD = np.random.default_rng(1).uniform(1, 2, (12, 3)).astype(np.float32)
W = np.ones(3, np.float32)


def with_zeros(*rows):
    x = GOOD.copy()
    x[list(rows)] = 0
    return x


def descend(loss):
    return lambda params, x: params - 1e-3 * jax.grad(loss)(params, x)


lengths = descend(lambda w, x: jnp.linalg.norm((x * w).reshape(3, 4, 3), axis=-1).sum())


@descend
def distances(w, x):
    z = x * w
    return (
        jnp.sqrt(jnp.square(z[:, None] - z).sum(-1) + jnp.eye(len(z))).sum()
        + jnp.linalg.norm(z, axis=1).sum()
    )


def after_a_healthy_call(step, bad, healthy=(W, GOOD), **options):
    guarded = sn.guard(step, **options)
    guarded(*healthy)
    with pytest.raises(AssertionError) as caught, guarded:
        guarded(*bad)
    return caught.value.report


@pytest.mark.parametrize("rows", [(0,), (11,), (2, 9), (0, 1, 2, 3, 4, 5, 6, 8, 9, 10, 11)])
def test_each_guilty_row_is_named_with_or_without_an_earlier_batch(rows):
    args = W, with_zeros(*rows)
    for report in (
        after_a_healthy_call(lengths, args),
        failure(lengths, *args).report,
        sn.diagnose(lengths, *args),
    ):
        assert report.examples == rows
        assert f"{', '.join(map(str, rows))} of x" in str(report)
        assert sn.Report.from_dict(report.to_dict()).examples == rows


def test_the_state_is_blamed_only_with_proof():
    report = after_a_healthy_call(lengths, (0 * W, GOOD + 1))
    assert report.examples == () and "the batch that passed at step 0 now fails too" in report.examples_note
    assert "the state or the batch" in sn.diagnose(lengths, 0 * W, GOOD).examples_note
    assert "`params` was not finite when it came in" in sn.diagnose(lengths, np.nan * W, GOOD).examples_note


def test_a_fault_of_the_whole_batch_or_of_a_pair_blames_no_row():
    twins = GOOD + 1
    twins[9] = twins[2]
    empty = descend(lambda w, x: (x * w).sum() / x.sum())
    for step, x in ((distances, twins), (empty, 0 * GOOD)):
        report = after_a_healthy_call(step, (W, x))
        assert report.examples == () and "no single row" in report.examples_note


def test_repeated_rows_never_get_the_blame_for_their_own_fault():
    assert after_a_healthy_call(distances, (W, with_zeros(5))).examples == (5,)
    assert sn.diagnose(distances, W, with_zeros(5)).examples == ()


@pytest.mark.parametrize("lag", [0, 2])
def test_a_buffer_that_the_loader_refills_is_not_taken_for_the_healthy_batch(lag):
    guarded, buffer = sn.guard(lengths, lag=lag), GOOD.copy()
    guarded(W, buffer)
    buffer[7] = 0
    with pytest.raises(sn.NonFiniteError) as caught, guarded:
        guarded(W, buffer)
    assert caught.value.report.examples == (7,)


@pytest.mark.slow
@four_devices
@pytest.mark.parametrize("donate", [(), (0, 1)])
@pytest.mark.parametrize("place", [jnp.asarray, np.asarray, "sharded"])
def test_the_search_compiles_nothing_and_keeps_the_inputs(place, donate, monkeypatch):
    if place == "sharded":
        place = functools.partial(jax.device_put, device=NamedSharding(mesh(), P("data")))
    step = jax.jit(lambda params, x: (lengths(params, x), x + 1), donate_argnums=donate)
    errors = []
    guarded = sn.guard(step, on_error=errors.append)
    guarded(jnp.ones(3), place(GOOD))
    with monkeypatch.context() as patch:  # The replay compiles what it needs.
        patch.setattr("stablenum._guard.examples.find", lambda *_: None)
        guarded(jnp.ones(3), place(with_zeros(10)))
    args = jnp.ones(3), place(with_zeros(10))
    with compilations() as compiled:
        guarded(*args)
    assert not compiled and [error.report.examples for error in errors] == [(), (10,)]
    np.testing.assert_array_equal(args[1], with_zeros(10))


def test_nnx_objects_stay_as_they_were():
    @nnx.jit
    def step(model, batch):
        return jnp.log(model(batch["x"]) ** 2 * batch["weights"][:, None]).mean()

    model = nnx.BatchNorm(3, rngs=nnx.Rngs(0))
    report = failure(step, model, {"x": GOOD, "weights": 1.0 * (jnp.arange(12) != 4)}).report
    assert report.examples == (4,) and not model.mean[...].any()


def test_a_step_with_side_effects_does_not_run_again():
    calls = []

    def step(params, x):
        jax.debug.callback(lambda: calls.append(1))
        return lengths(params, x)

    report = failure(step, W, with_zeros(3)).report
    jax.effects_barrier()
    assert calls == [1] and report.examples == () and "side effects" in report.examples_note


def test_a_failed_assertion_names_its_row():
    def step(params, x):
        chex.assert_tree_all_finite(jnp.log(x))
        return params + x.sum()

    assert after_a_healthy_call(step, (W, with_zeros(6))).examples == (6,)


def test_a_search_that_is_cut_short_says_so(monkeypatch):
    monkeypatch.setattr("stablenum._guard.examples._MOST_RUNS", 6)
    report = after_a_healthy_call(lengths, (W, with_zeros(0, 11)))
    assert report.examples == (0,) and "and perhaps others" in report.examples_note
