"""`sn.keras.Guard`. The oracle is Keras's own `fit`, on all the batches or on the healthy ones."""

import contextlib
import threading

import jax
import keras
import numpy as np
import pytest
from keras import layers, ops

import stablenum as sn
from stablenum._guard import backlog
from tests.support import all_finite, assert_close, finish, four_devices, start_python

KERAS = tuple(map(int, keras.__version__.split(".")[:2]))
BATCH, BAD = 4, 5
X, Y = (np.random.default_rng(0).normal(size=(36, width)).astype(np.float32) for width in (3, 1))
PADDED = np.where(np.arange(36)[:, None] == BAD * BATCH + 1, 0, X)
HEALTHY = np.arange(36) // BATCH != BAD


class Length(layers.Layer):
    def call(self, x):
        return ops.sqrt(ops.sum(x * x, -1, keepdims=True))  # guilty


def build(*more, kind=keras.Sequential, optimizer="sgd", **options):
    """A row of zeros gives this model a finite loss and a NaN gradient."""
    keras.utils.clear_session(free_memory=False)
    keras.utils.set_random_seed(0)
    first = [keras.Input((3,)), layers.Dense(4, use_bias=False, name="embed"), Length(name="length")]
    model = kind([*first, *(make() for make in more), layers.Dense(1, name="head")], name="net")
    model.compile(optimizer, "mse", **options)
    return model


def fit(model, x, y, *callbacks, **options):
    options = {"batch_size": BATCH, "shuffle": False, "verbose": 0, **options}
    return model.fit(x, y, callbacks=list(callbacks), **options).history


def fail(model, x, y, *callbacks, **options):
    with pytest.raises(sn.NonFiniteError) as caught:
        fit(model, x, y, *callbacks, **options)
    return caught.value


def state(model):
    return [np.asarray(variable) for variable in (*model.variables, *model.optimizer.variables)]


def assert_same(got, want):
    for x, y in zip(state(got), state(want), strict=True):
        np.testing.assert_array_equal(x, y)


def trained_on(rows, **options):
    model = build(**options)
    fit(model, X[rows], Y[rows])
    return model


@contextlib.contextmanager
def data_parallel():
    keras.distribution.set_distribution(keras.distribution.DataParallel(auto_shard_dataset=False))
    try:
        yield
    finally:
        keras.distribution.set_distribution(None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compiled", "guarded"),
    [({}, {}), ({"steps_per_execution": 4}, {"lag": 2}), ({"jit_compile": False}, {"skip": True})],
    ids=["plain", "steps_per_execution", "eager"],
)
def test_a_healthy_fit_is_the_same_bit_for_bit(compiled, guarded):
    def run(*callbacks):
        more = lambda: layers.Dense(8, "gelu"), layers.BatchNormalization, lambda: layers.Dropout(0.3)
        model = build(*more, optimizer="adam", metrics=["mae"], **compiled)
        options = {"sample_weight": abs(Y[:, 0]), "validation_data": (X[:8], Y[:8]), "shuffle": True}
        return model, [fit(model, X, Y, *callbacks, epochs=2, **options) for _ in range(2)]

    (plain, history), (model, guarded_history) = run(), run(sn.keras.Guard(**guarded))
    assert guarded_history == history
    assert_same(model, plain)


@pytest.mark.parametrize(
    ("compiled", "guarded"),
    [({}, {}), ({}, {"lag": 3}), ({"steps_per_execution": 4}, {}), ({"run_eagerly": True}, {})],
    ids=["plain", "lag", "steps_per_execution", "eager"],
)
def test_a_failure_names_the_layer_and_leaves_the_weights_from_before(compiled, guarded):
    model = build(**compiled)
    error = fail(model, PADDED, Y, sn.keras.Guard(**guarded))
    origin = error.report.origin
    assert (error.step, origin.cause, origin.scope) == (BAD, "derivative of sqrt at 0", "length")
    assert origin.source.endswith("# guilty") and not origin.via and "keras" not in origin.hint
    assert error.report.outputs == ("out/variables/net/embed/kernel",)
    is_scanned = "steps_per_execution" in compiled and KERAS >= (3, 16)
    assert error.report.history.steps == ((3, 4) if is_scanned else (0, 1, 2, 3, 4))
    assert "out/variables/net/head/bias" in error.report.history.magnitudes and error.report.examples == (1,)
    assert "batch 6 of epoch 1" in error.__notes__[0] and "repair=True" in error.__notes__[1]
    assert_same(model, trained_on(slice(BAD * BATCH), **compiled))
    assert not {"train_step", "compute_loss_and_updates"} & set(vars(model))
    assert np.isnan(fit(model, PADDED, Y)["loss"])  # The guard has gone.


@pytest.mark.slow
def test_steps_per_execution_rounds_as_keras_s_scan_does():
    def run(*callbacks):
        keras.utils.set_random_seed(0)
        stack = layers.Conv1D(16, 3, activation="swish"), layers.BatchNormalization(), layers.Flatten()
        model = keras.Sequential([keras.Input((8, 6)), *stack, layers.Dense(1)])
        model.compile(keras.optimizers.AdamW(1e-2, global_clipnorm=1.0), "mse", steps_per_execution=5)
        fit(model, x, x[:, 0, 0], *callbacks, batch_size=8)
        return model

    x = np.random.default_rng(0).normal(size=(400, 8, 6)).astype(np.float32)
    assert_same(run(sn.keras.Guard()), run())


@pytest.mark.parametrize("in_validation", [False, True])
def test_a_failure_does_not_put_the_averages_in_place_of_the_weights(in_validation):
    model = build(optimizer=keras.optimizers.SGD(use_ema=True))
    if in_validation:
        want = trained_on(slice(None)).get_weights()
        fail(model, X, Y, sn.keras.Guard(), validation_data=(np.nan * X, Y))
    else:
        want = model.get_weights()
        fail(model, 0 * X, Y, sn.keras.Guard())
    assert_close(model.get_weights(), want)
    assert "finalize_variable_values" not in vars(model.optimizer)


def test_the_model_can_be_used_and_saved_after_a_failure(tmp_path):
    model, plain = build(), trained_on(slice(BAD * BATCH))
    fail(model, PADDED, Y, sn.keras.Guard())
    model.save(tmp_path / "net.keras")
    for each in (model, keras.saving.load_model(tmp_path / "net.keras", {"Length": Length})):
        np.testing.assert_array_equal(each.predict(X[:4], verbose=0), plain.predict(X[:4], verbose=0))


def test_a_fault_in_keras_s_own_layer_is_on_that_layer_s_line():
    model = build(lambda: layers.LayerNormalization(epsilon=0.0, name="norm"))
    origin = fail(model, X, Y, sn.keras.Guard()).report.origin
    assert origin.scope == "norm" and origin.file.endswith("layer_normalization.py")
    assert "trainer" not in "".join(frame.file for frame in origin.stack)


@pytest.mark.parametrize("compiled", [{}, {"steps_per_execution": 4}], ids=["plain", "steps_per_execution"])
def test_skip_trains_as_if_the_batch_were_not_there(compiled, capsys):
    model, plain, guard = build(**compiled), build(), sn.keras.Guard(skip=True, lag=2)
    assert fit(model, PADDED, Y, guard, epochs=2) == fit(plain, X[HEALTHY], Y[HEALTHY], epochs=2)
    assert_same(model, plain)
    printed = capsys.readouterr().err
    assert guard.skipped == (BAD, BAD + 9) and printed.count("sqrt at 0") == 1 and "1 of 9" in printed


def test_a_first_batch_that_is_dropped_has_no_loss_and_does_not_spoil_the_epoch():
    seen, rows = [], slice(BAD * BATCH, None)
    log = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: seen.append(float(logs["loss"])))
    history = fit(build(), PADDED[rows], Y[rows], sn.keras.Guard(skip=True), log, epochs=2)
    assert history == fit(build(), X[rows][BATCH:], Y[rows][BATCH:], epochs=2)
    # In a later epoch the logs are the latest real ones, or else `TerminateOnNaN` would end the run.
    assert np.isnan(seen[0]) and seen[4] == seen[3] and min(seen[1:]) > 0


@pytest.mark.parametrize("options", [{"skip": True}, {"on_error": id}], ids=["skip", "on_error"])
@pytest.mark.parametrize("steps", [1, 2])
def test_the_metrics_of_no_batch_are_nan(options, steps):
    model, bad = build(metrics=["mae"], steps_per_execution=steps), (np.nan * X[:8], Y[:8])
    guard, seen = sn.keras.Guard(budget=0, **options), []
    earlier = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: seen.append(dict(logs)))
    fit(model, *bad, earlier, guard, validation_data=bad)
    assert list(seen[0]) == ["loss", "mae", "val_loss", "val_mae"] and np.isnan(list(seen[0].values())).all()
    assert np.isnan(model.evaluate(*bad, verbose=0, callbacks=[guard])).all()
    assert all_finite([variable.value for variable in model.metrics_variables])


def test_skip_raises_once_it_is_out_of_patience():
    x = np.where(np.isin(np.arange(36) // BATCH, [0, 1, 3, 4, 5])[:, None], np.nan, X)
    error = fail(build(), x, Y, guard := sn.keras.Guard(skip=True, patience=2, budget=0))
    assert (error.step, guard.skipped) == (5, (0, 1, 3, 4)) and "stopped learning" in error.__notes__[-1]


@pytest.mark.parametrize("method", ["fit", "evaluate", "predict"])
def test_two_guards_are_refused(method):
    model = build(optimizer=keras.optimizers.SGD(use_ema=True))
    before, args = model.get_weights(), (X,) if method == "predict" else (X, Y)
    with pytest.raises(ValueError, match="holds two"):
        getattr(model, method)(*args, verbose=0, callbacks=[sn.keras.Guard(), sn.keras.Guard(skip=True)])
    assert_close(model.get_weights(), before, 0, 0)
    getattr(model, method)(*args, verbose=0, callbacks=[sn.keras.Guard()])


@pytest.mark.parametrize(
    ("compiled", "guarded"),
    [({}, {"skip": True}), ({}, {"lag": 9}), ({"steps_per_execution": 4}, {}), ({"run_eagerly": True}, {})],
    ids=["skip", "lag", "steps_per_execution", "eager"],
)
def test_predict(compiled, guarded):
    def predict(x, *callbacks):
        return model.predict(x[:-1], BATCH, verbose=0, callbacks=list(callbacks))

    model = build(lambda: layers.Lambda(lambda x: x / x, name="ratio"), layers.BatchNormalization, **compiled)
    guard = sn.keras.Guard(ignore="*/learning_rate", **guarded)
    want = predict(X)
    np.testing.assert_array_equal(predict(X, guard), want)
    with pytest.raises(sn.NonFiniteError) as caught:
        predict(PADDED, guard)
    report = caught.value.report
    assert (report.step, report.outputs, report.origin.scope) == (BAD, ("out/outputs",), "ratio")
    assert "batch 6 of the prediction" in caught.value.__notes__[0]
    np.testing.assert_array_equal(predict(X), want)


def test_predict_with_on_error_several_outputs_and_no_compile():
    x, errors = keras.Input((3,)), []
    model = keras.Model(x, {"log": ops.log(ops.abs(x)), "dense": layers.Dense(2)(x)})
    got = model.predict(PADDED, BATCH, verbose=0, callbacks=[sn.keras.Guard(on_error=errors.append)])
    jax.tree.map(np.testing.assert_array_equal, got, model.predict(PADDED, BATCH, verbose=0))
    assert [(error.step, error.report.outputs) for error in errors] == [(BAD, ("out/outputs/log",))]


def test_under_lag_no_checkpoint_gets_unchecked_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(backlog, "_is_ready", lambda call: False)  # As on a device that is far behind.
    model, path = build(), tmp_path / "last.weights.h5"
    save = keras.callbacks.ModelCheckpoint(path, save_weights_only=True, save_freq=2)
    assert fail(model, PADDED, Y, save, sn.keras.Guard(lag=5)).step == BAD
    assert not {"state_sync", "jax_state_sync"} & set(vars(model))
    model.load_weights(path)
    assert_same(model, trained_on(slice(4 * BATCH)))


def test_an_evaluation_after_a_failed_fit_counts_from_zero():
    model, guard, x = build(), sn.keras.Guard(budget=0), np.where(PADDED == 0, np.nan, X)
    fail(model, X, Y, guard, validation_data=(x, Y))
    with pytest.raises(sn.NonFiniteError) as caught:
        model.evaluate(x, Y, BATCH, verbose=0, callbacks=[guard])
    assert caught.value.step == BAD


def test_a_side_effect_happens_once_for_each_batch_under_steps_per_execution():
    def tap(x):
        jax.debug.callback(fired.append, x[0, 0])
        return x

    fired, model = [], build(lambda: layers.Lambda(tap, output_shape=(1,)), steps_per_execution=3)
    fit(model, X, Y)
    jax.effects_barrier()
    fired.clear()
    fit(model, PADDED, Y, sn.keras.Guard(skip=True))
    jax.effects_barrier()
    assert len(fired) == 9


@pytest.mark.parametrize("ending", ["all are dropped", "the handler stops", "the handler raises later"])
def test_averages_replace_the_weights_only_after_a_fit_that_has_learnt(ending):
    def handle(error):
        model.stop_training = True
        if "raises" in ending:
            raise KeyError

    model = build(optimizer=keras.optimizers.SGD(use_ema=True))
    want = (trained_on(slice(BAD * BATCH)) if "later" in ending else model).get_weights()
    guard = sn.keras.Guard(budget=0, **({"skip": True} if "dropped" in ending else {"on_error": handle}))
    with contextlib.suppress(KeyError):
        fit(model, PADDED if "later" in ending else 0 * X, Y, guard)
    assert_close(model.get_weights(), want)


def test_a_healthy_fit_ends_with_the_averages_also_in_an_except_clause():
    model, plain = (build(optimizer=keras.optimizers.SGD(use_ema=True)) for _ in range(2))
    try:
        fit(model, 0 * X, Y, sn.keras.Guard(budget=0))
    except sn.NonFiniteError:
        fit(model, X, Y, sn.keras.Guard(), epochs=2)
    fit(plain, X, Y, epochs=2)
    assert_same(model, plain)


def test_on_error_may_set_the_weights_and_stop_the_run():
    model = build()

    def handle(error):
        model.set_weights([0 * w + error.step for w in model.get_weights()])
        model.stop_training = True

    fit(model, PADDED, Y, sn.keras.Guard(on_error=handle))
    assert all((w == BAD).all() for w in model.get_weights())


@pytest.mark.slow
def test_repair_gives_the_padding_a_zero_gradient():
    class Safe(layers.Layer):
        def call(self, x):
            return sn.safe_norm(x, axis=-1, keepdims=True)

    model = build()
    embed, head = layers.Dense(4, use_bias=False), layers.Dense(1)
    written_out = keras.Sequential([keras.Input((3,)), embed, Safe(), head])
    written_out.set_weights(model.get_weights())
    written_out.compile("sgd", "mse")
    assert_close(fit(model, PADDED, Y, sn.keras.Guard(repair=True)), fit(written_out, PADDED, Y))
    assert_close(model.get_weights(), written_out.get_weights())
    assert "compute_loss_and_updates" not in vars(model)


def test_validation_is_guarded_and_patterns_need_not_match_in_it(tmp_path):
    model, guard = build(), sn.keras.Guard(ignore="*/learning_rate", dump=tmp_path)
    x = np.where(PADDED == 0, np.nan, X)
    error = fail(model, X, Y, guard, validation_data=(x, Y))
    assert (error.step, error.report.origin.argument) == (BAD, "batch/x")
    assert error.dump.parent == tmp_path / "evaluation"
    np.testing.assert_array_equal(sn.load_dump(error.dump).arrays["batch/x"], x[~HEALTHY])
    assert_close(model.get_weights(), trained_on(slice(None)).get_weights(), 0, 0)
    evaluate = lambda x, y, *callbacks: model.evaluate(x, y, BATCH, 0, callbacks=list(callbacks))  # noqa: E731
    assert evaluate(x, Y, sn.keras.Guard(skip=True)) == evaluate(X[HEALTHY], Y[HEALTHY])


def test_ignore_goes_by_keras_s_paths():
    model, rows = build(), slice((BAD + 1) * BATCH)
    fit(model, PADDED[rows], Y[rows], sn.keras.Guard(ignore="net/embed/kernel"))
    assert np.isnan(model.get_weights()[0]).all()


@pytest.mark.slow
@pytest.mark.parametrize("lag", [0, 3])
def test_other_callbacks_read_and_set_the_weights(lag, tmp_path):
    class Shrink(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if batch % 2:
                self.model.set_weights([0.9 * w for w in self.model.get_weights()])

    def run(*guards):
        model = build()
        stop = keras.callbacks.EarlyStopping("loss", min_delta=10, restore_best_weights=True)
        rate = keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2)
        return model, fit(model, X, Y, Shrink(), *guards, stop, rate, epochs=5)

    (plain, history), (model, guarded_history) = run(), run(sn.keras.Guard(lag=lag))
    assert guarded_history == history and len(history["loss"]) == 2
    assert_same(model, plain)

    # The last batch of the epoch fails, and the callback that saves comes first.
    save = keras.callbacks.ModelCheckpoint(tmp_path / "last.weights.h5", save_weights_only=True)
    rows = slice((BAD + 1) * BATCH)
    assert fail(model, PADDED[rows], Y[rows], save, sn.keras.Guard(lag=lag)).step == BAD
    assert not list(tmp_path.iterdir()) and all_finite(state(model))


def test_asynchronous_callbacks_stay_asynchronous():
    class Note(keras.callbacks.Callback):
        async_safe = True

        def on_train_batch_end(self, batch, logs=None):
            threads.append(threading.current_thread())

    threads = []
    fit(build(), X, Y, Note(), sn.keras.Guard())
    assert len(threads) == 9 and threading.current_thread() not in threads


@pytest.mark.parametrize("hook", ["on_train_batch_begin", "on_train_batch_end", "on_epoch_end"])
def test_the_guard_has_gone_after_another_callback_s_error(hook):
    model = build()
    with pytest.raises(ZeroDivisionError):
        fit(model, X, Y, sn.keras.Guard(), keras.callbacks.LambdaCallback(**{hook: lambda *_, **__: 1 / 0}))
    assert np.isnan(fit(model, 0 * X, Y)["loss"])
    assert model.train_function.__module__.startswith("keras.")


def test_a_generator_of_unknown_length_and_a_layer_frozen_between_fits():
    model, guard = build(), sn.keras.Guard(lag=4)
    batches = ((PADDED[i : i + BATCH], Y[i : i + BATCH]) for i in range(0, (BAD + 1) * BATCH, BATCH))
    assert fail(model, batches, None, guard).step == BAD
    model.layers[0].trainable = False
    model.compile("sgd", "mse")
    assert all_finite(fit(model, PADDED, Y, guard))


@pytest.mark.slow
def test_loss_scaling_may_overflow_but_not_for_ever():
    def half():
        keras.utils.set_random_seed(0)
        stack = layers.Dense(4, use_bias=False, dtype="mixed_float16"), Length(dtype="mixed_float16")
        model = keras.Sequential([keras.Input((3,)), *stack])
        model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), 2.0**20), "mse")
        return model

    model, plain = half(), half()
    assert fit(model, X, Y, sn.keras.Guard(), epochs=2) == fit(plain, X, Y, epochs=2)
    assert_same(model, plain)
    assert float(model.optimizer.dynamic_scale) < 2**20 and "check_finite" not in vars(model.optimizer)
    error = fail(half(), 0 * X, Y, sn.keras.Guard(), epochs=5)
    assert (error.step, error.report.origin.cause) == (30, "derivative of sqrt at 0")


@four_devices
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning:keras")
@pytest.mark.parametrize("steps", [1, 4])
def test_data_parallelism(steps):
    def spread():
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((3,)), layers.Dense(4, use_bias=False), Length()])
        model.compile("adam", "mse", steps_per_execution=steps)
        return model

    with data_parallel():
        model, plain = spread(), spread()
        error = fail(model, PADDED, Y, sn.keras.Guard())
        fit(plain, X[: BAD * BATCH], Y[: BAD * BATCH])
        assert (error.step, error.report.origin.shard) == (BAD, {"batch": 1})
        assert fit(model, X, Y, sn.keras.Guard()) == fit(plain, X, Y)
    assert_same(model, plain)
    assert len(model.weights[0].value.sharding.device_set) == jax.device_count()


class OwnStep(keras.Sequential):
    def train_step(self, state, data):
        weights, *rest = state

        def loss_fn(weights):
            return ops.mean((self.stateless_call(weights, rest[0], data[0])[0] - data[1]) ** 2)

        loss, grads = jax.value_and_grad(loss_fn)(weights)
        return {"own": loss}, ([w - 0.01 * g for w, g in zip(weights, grads, strict=True)], *rest)


def test_a_train_step_of_the_user_s_own():
    model, plain = build(kind=OwnStep), build(kind=OwnStep)
    assert fit(model, PADDED, Y, sn.keras.Guard(skip=True)) == fit(plain, X[HEALTHY], Y[HEALTHY])
    with pytest.raises(TypeError, match=r"differentiate sn\.stabilize"):
        fit(model, X, Y, sn.keras.Guard(repair=True))
    assert_same(model, plain)


def test_an_eager_step_that_cannot_be_traced_is_still_checked():
    class Concrete(keras.Sequential):
        def train_step(self, state, data):
            logs, state = super().train_step(state, data)
            return {"loss": float(logs["loss"])}, state

    model = build(kind=Concrete, run_eagerly=True)
    with pytest.warns(UserWarning, match="cannot be traced"):
        error = fail(model, PADDED, Y, sn.keras.Guard())
    assert (error.step, error.report.origin) == (BAD, None) and all_finite(state(model))


def test_what_it_cannot_do_is_refused(monkeypatch):
    class OwnFunction(keras.Sequential):
        def make_train_function(self, force=False):
            super().make_train_function(force)

    with pytest.raises(TypeError, match="Override train_step instead"):
        fit(build(kind=OwnFunction), X, Y, sn.keras.Guard())
    for options, text in [({"skip": 3}, "True or False"), ({"lagg": 1}, "lagg"), ({"lag": "1"}, "integer")]:
        with pytest.raises(TypeError, match=text):
            sn.keras.Guard(**options)
    with pytest.raises(ValueError, match="no weights after a failure"):
        sn.keras.Guard(keep_inputs=False)
    monkeypatch.setattr(keras.config, "backend", lambda: "torch")
    with pytest.raises(RuntimeError, match="JAX backend, not torch"):
        sn.keras.Guard()


@pytest.mark.slow
def test_keras_is_optional():
    code = """import sys, stablenum as sn
assert "keras" not in sys.modules
sys.modules["keras"] = None
try:
    sn.keras
except ImportError as error:
    print(error)"""
    assert "stablenum[keras]" in finish(start_python("-c", code))
