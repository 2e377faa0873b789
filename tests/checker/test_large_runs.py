"""What meshes, threads and full devices need."""

import contextlib
import gc
import io
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.sharding import AxisType

import stablenum as sn
from stablenum._guard.trials import Trials
from stablenum._replay.host.kernels import Kernels
from tests.support import failure, four_devices, mesh

BAD = np.float32([1, 4, -9, 16])


@four_devices
@pytest.mark.parametrize("budget", [None, 600])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_train_step_under_set_mesh(kind, budget):
    def step(w, x):
        return w - jax.grad(lambda w: jnp.linalg.norm(x * w, axis=1).mean())(w)

    with jax.set_mesh(mesh(kind=kind)):
        guarded, x = sn.guard(jax.jit(step), budget=budget), np.ones((8, 3), np.float32)
        guarded(jnp.ones(3), jax.device_put(x, jax.P("data")))
        with pytest.raises(sn.NonFiniteError) as caught:
            guarded(jnp.ones(3), jax.device_put(x * (np.arange(8) != 5)[:, None], jax.P("data")))
    report = caught.value.report
    assert (report.origin.index, report.origin.shard, report.examples) == ((5,), {"data": 2}, (5,))
    assert not report.notes


@four_devices
def test_masks_and_cotangents_are_sharded_like_the_batch(monkeypatch):
    def loss(w, x):
        causal = jnp.broadcast_to(jnp.tri(6, dtype=bool), (64, 6, 6))
        return jnp.sqrt(jnp.where(causal, w * x[:, None], 1.0)).mean()

    rows, apply = [], Kernels.apply

    def spy(*args):
        outs = apply(*args)
        rows.extend(x.sharding.shard_shape(x.shape)[0] for x in outs if x.shape[:1] == (64,))
        return outs

    monkeypatch.setattr(Kernels, "apply", spy)
    x = jax.device_put(np.zeros((64, 6), np.float32), jax.NamedSharding(mesh(), jax.P("data")))
    assert failure(jax.grad(loss), 1.0, x).report.origin.cause == "derivative of sqrt at 0"
    assert set(rows) == {16}


@four_devices
@pytest.mark.parametrize(
    "tool", [sn.guard, lambda step: lambda *args: jax.jit(sn.checked(step))(*args)[0].throw()]
)
def test_an_unreduced_gradient_is_checked(tool):
    with jax.set_mesh(mesh(kind=AxisType.Explicit)):
        w = jax.device_put(np.ones((1, 2), np.float32), jax.P(reduced={"data"}))
        run = tool(jax.jit(jax.grad(lambda w, x: (x @ w).sum())))
        run(w, jax.device_put(BAD[:, None], jax.P("data")))
        with pytest.raises(sn.NonFiniteError):
            run(w, jax.device_put(BAD[:, None] * np.float32([[1], [1], [np.nan], [1]]), jax.P("data")))


@four_devices
@pytest.mark.parametrize("lag", [0, 1])
@pytest.mark.parametrize(("fn", "primitive"), [(jnp.sqrt, "sqrt"), (lambda x: jnp.exp(-20 * x), "exp")])
def test_a_fault_in_one_replica(fn, primitive, lag):
    step = jax.shard_map(fn, mesh=mesh(), in_specs=jax.P("data"), out_specs=jax.P(), check_vma=False)
    with pytest.raises(sn.NonFiniteError) as caught, sn.guard(jax.jit(step), lag=lag) as guarded:
        guarded(BAD)
    assert (caught.value.report.origin.primitive, caught.value.report.origin.shard) == (
        primitive,
        {"data": 2},
    )


@pytest.mark.parametrize("lag", [0, 2])
def test_each_thread_gets_its_own_failure(lag):
    guarded, start, results = sn.guard(jax.jit(jnp.sqrt), lag=lag), threading.Barrier(3), {}

    def work(name, last):
        start.wait()
        try:
            for x in [1.0] * 40 + [last] + [1.0] * 3:
                guarded(x)
        except sn.NonFiniteError as error:
            results[name] = error.report.origin.operands

    threads = [threading.Thread(target=work, args=job) for job in (("a", -1.0), ("b", 1.0), ("c", -3.0))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    guarded.flush()
    assert results == {"a": (-1,), "c": (-3,)}
    assert len(set(guarded.history.steps)) == len(guarded.history.steps) >= 124


def test_on_error_under_lag_hears_of_each_bad_call_of_an_nnx_step():
    @nnx.jit
    def step(total, x):
        total[...] += jnp.sqrt(x)

    total, errors = nnx.Variable(jnp.float32(0)), []
    with sn.guard(step, lag=3, on_error=errors.append) as guarded:
        for x in (1.0, -1.0, -1.0, 4.0, 9.0):
            guarded(total, x)
    assert [error.step for error in errors] == [1, 2] and total[...] == 6


def test_the_search_for_rows_has_the_room_of_the_results_that_on_error_still_returns(monkeypatch):
    held, dispatch = [], Trials.dispatch

    def spy(*args):
        held.append(sum(x.shape == (777,) for x in jax.live_arrays()))
        return dispatch(*args)

    monkeypatch.setattr(Trials, "dispatch", spy)
    guarded = sn.guard(jax.jit(lambda params, x: params + jnp.sqrt(x).sum()), on_error=lambda _: None)
    params = guarded(jnp.zeros(777), abs(BAD))
    gc.collect()
    assert np.isnan(guarded(params, BAD)).all() and set(held) == {1}


@pytest.mark.parametrize("options", [{}, {"lag": 1}, {"budget": 600}])
def test_the_inputs_are_freed_with_the_error_and_need_no_garbage_collection(options):
    guarded, x = sn.guard(jax.jit(jnp.sqrt), **options), jnp.asarray(BAD)
    alive = weakref.ref(x)
    gc.disable()
    try:
        with contextlib.suppress(sn.NonFiniteError):
            guarded(x), guarded.flush()
        del x
        assert alive() is None
    finally:
        gc.enable()


def test_a_closed_log_and_a_refilled_buffer_lose_nothing(tmp_path):
    log, buffer = io.StringIO(), BAD.copy()
    log.close()
    with contextlib.redirect_stderr(log):
        error = failure(jnp.sqrt, buffer, dump=tmp_path)
    buffer[:] = 0
    assert error.inputs[0][0].tolist() == sn.load_dump(tmp_path).inputs[0][0].tolist() == BAD.tolist()


def test_a_cast_that_the_compiler_drops_is_not_the_origin():
    def step(x):
        return jax.jit(lambda x: x.astype("float16"))(1e6 * x).astype("float32").sum() + jnp.sqrt(x).sum()

    options = {"xla_cpu_experimental_onednn_custom_call": True} if jax.default_backend() == "cpu" else None
    step = jax.jit(step, compiler_options=options)
    if not np.isfinite(step(abs(BAD))):
        pytest.skip("this compiler keeps the casts")
    assert [origin.primitive for origin in failure(step, BAD).report.origins] == ["sqrt"]


@pytest.mark.parametrize("where", ["in the body", "in a call", "in a branch", "traced before"])
def test_a_watch_that_nothing_reads_outlasts_a_gradient_of_a_scan(where):
    def look(x):
        sn.watch(jnp.sqrt(x), "root")

    ways = {"in a call": jax.jit(look), "in a branch": lambda x: lax.cond(x < 0, look, lambda _: None, x)}

    def loss(w, xs):
        return lax.scan(lambda total, x: (total + w * x, ways.get(where, look)(w * x)), 0.0, xs)[0]

    step = jax.jit(jax.grad(loss))
    if where == "traced before":
        step(1.0, BAD)
    assert failure(step, 1.0, BAD).report.outputs == ("watch/root",)


def test_a_watch_in_the_test_of_a_loop():
    def step(x):
        return lax.while_loop(lambda x: (sn.watch(jnp.sqrt(x), "root"), x > -2)[1], lambda x: x - 1, x)

    assert failure(step, 1.5).report.origin.iteration == (2,)
