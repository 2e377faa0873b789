"""Steps as people write them, and the options of `guard`."""

import collections
import functools
import gc
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.dynamic_scale import DynamicScale
from jax.experimental import io_callback

import stablenum as sn
from stablenum._replay.compiled.programs import FollowFaults
from stablenum._replay.host.operations import HostOperations
from tests.support import assert_close, blamed, compilations, failure

GOOD, BAD = jnp.array([1.0, 4.0]), jnp.array([1.0, -4.0])


def test_the_error():
    step = sn.guard(jax.jit(lambda x, *, shift: jnp.sqrt(x + shift), donate_argnums=0), first_step=100)
    assert step(GOOD + 0, shift=0.0).tolist() == [1, 2]
    with pytest.raises(FloatingPointError) as caught:
        step(BAD + 0, shift=1.0)
    error = caught.value
    assert isinstance(error, AssertionError) and error.step == 101 and "step 101" in str(error)
    (x,), kwargs = error.inputs
    assert (x.tolist(), kwargs) == ([1, -4], {"shift": 1.0})
    assert pickle.loads(pickle.dumps(error)).report == error.report


@pytest.mark.parametrize("jitted", [True, False])
def test_static_arguments_stay_static_and_numbers_do_not_recompile(jitted):
    traces = []

    def step(x, shape, mode, rate, key, *, flip):
        traces.append(shape)
        noise = jax.random.normal(key, shape) if mode == "noisy" else 0
        return {"y": rate * (x[::-1] if flip else x) + noise, "key": jax.random.split(key)[0]}

    bare = jax.jit(step, static_argnums=(1, 2), static_argnames="flip")
    guarded = sn.guard(bare if jitted else step)
    call = lambda f, rate: f(GOOD, (3, 2), "noisy", rate, jax.random.key(0), flip=True)["y"]  # noqa: E731
    call(guarded, 0.5)
    first = len(traces)
    got = [call(guarded, rate) for rate in (0.25, 0.125)]
    assert len(traces) == first and (first == 1 or not jitted)
    assert_close(got, [call(bare, rate) for rate in (0.25, 0.125)])


@pytest.mark.parametrize("jit", [jax.jit, lambda f: f])
def test_a_guard_that_goes_on_traces_and_compiles_each_shape_once(jit):
    traces, errors, worse = [], [], BAD * 2
    step = sn.guard(jit(lambda x, rate: traces.append(1) or jnp.log(x) * rate), on_error=errors.append)
    outs = [step(x, 0.5) for x in (GOOD, BAD)]
    with compilations() as later:
        outs += [step(x, 0.5) for x in (GOOD, worse, BAD)]
    assert [error.step for error in errors] == [1, 3, 4]
    assert [error.report.origin.operands for error in errors] == [(-4,), (-8,), (-4,)]
    assert (len(traces), later) == (1, [])
    assert np.isnan(outs[1][1])


@pytest.mark.parametrize("out", [None, 3, "text", (), jnp.arange(2), {"empty": jnp.zeros(0), "name": "a"}])
def test_outputs_that_cannot_be_nan(out):
    assert str(sn.guard(lambda x: out)(BAD)) == str(out)
    assert sn.diagnose(lambda x: out, BAD).ok
    assert sn.checked(lambda x: out)(BAD)[0].ok


def test_a_python_nan_is_an_output_too():
    assert failure(lambda: {"loss": float("nan")}).report.outputs == ("out/loss",)


def test_huge_finite_outputs_are_no_failure(replays):
    huge = jnp.full(4, jnp.finfo(jnp.float32).max)
    assert_close(sn.guard(lambda x: (x, x))(huge), (huge, huge))
    assert sn.checked(lambda x: (x, x))(huge)[0].ok and not replays


@pytest.mark.parametrize("lag", [0, 2])
def test_the_donated_buffers_of_a_failing_call_stay_alive(lag):
    step = sn.guard(jax.jit(lambda w, x: w + jnp.sqrt(x), donate_argnums=0), lag=lag)
    states = [jnp.zeros(1 << 16)]
    step(states[0], 1.0)  # The same state twice, as in a warm-up.
    with pytest.raises(sn.NonFiniteError) as caught, step:
        for x in (1.0, 1.0, 1.0, 1.0, -1.0, 1.0):
            states.append(step(states[-1], x).block_until_ready())
    assert (caught.value.inputs[0][0] == 4).all()


def test_as_a_method():
    class Trainer:
        @sn.guard
        def step(self, x):
            """Takes roots."""
            return jnp.sqrt(x)

    assert Trainer().step(GOOD).tolist() == [1, 2] and Trainer.step.__doc__ == "Takes roots."


def _metrics(x):
    return x, {"ratio": 1 / (x - 1), "root": jnp.sqrt(x)}


def test_ignore_and_allow_inf():
    sn.guard(_metrics, ignore=["ratio", "out/1/r*t"])(BAD)
    sn.guard(_metrics, allow_inf=True)(GOOD)
    assert failure(_metrics, BAD, allow_inf="*ratio").report.outputs == ("out/1/root",)
    assert failure(_metrics, BAD, allow_inf=True).report.outputs == ("out/1/root",)
    assert [o.primitive for o in failure(_metrics, BAD, ignore="root").report.origins] == ["div"]


def test_a_pattern_that_matches_nothing_lists_the_paths():
    with pytest.raises(ValueError, match=r"(?s)'rat' matches no output.*out/1/ratio"):
        sn.guard(_metrics, ignore="rat")(GOOD)


@pytest.mark.parametrize(
    "options",
    [
        {"ignore": 3},
        {"allow_inf": [1]},
        {"on_error": "warn"},
        {"dump": True},
        {"keep_inputs": 0},
        {"lag": -1},
        {"first_step": 0.5},
    ],
)
def test_bad_options_name_themselves(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        sn.guard(jnp.sqrt, **options)


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.grad, lambda f: jax.jit(lambda _: f(GOOD))])
def test_inside_a_transformation_it_shows_the_checked_spelling(transform):
    with pytest.raises(TypeError, match=r"jax.jit\(sn.checked\(step\)\)"):
        transform(sn.guard(jnp.sum))(GOOD)


def test_arithmetic_on_an_infinite_argument_is_a_failure():
    assert failure(lambda x: x + 0.0 * 2 + 1, jnp.array([jnp.inf])).report.origin.argument == "x"


def _bowl(w):
    return jnp.sum((w - 3) ** 2)


@pytest.mark.parametrize(
    "tx", [optax.lbfgs(), optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau(accumulation_size=3))]
)
@pytest.mark.parametrize("skip", [False, True])
def test_optimizers_that_keep_infinities_raise_no_alarm(tx, skip):
    tx = sn.skip_nonfinite(tx, patience=0) if skip else tx

    @sn.guard
    def step(w, state):
        value, grad = jax.value_and_grad(_bowl)(w)
        updates, state = tx.update(grad, state, w, value=value, grad=grad, value_fn=_bowl)
        return w + updates, state

    w, state = GOOD, tx.init(GOOD)
    for _ in range(8):
        w, state = step(w, state)
    assert _bowl(w) < 0.2


def test_dynamic_loss_scaling_raises_no_alarm():
    @sn.guard
    def step(w, scale):
        scale, fits, loss, grad = scale.value_and_grad(
            lambda w: _bowl(w.astype(jnp.float16)).astype(jnp.float32)
        )(w)
        return jnp.where(fits, w - 0.1 * grad, w), scale, loss

    w, scale = GOOD, DynamicScale()
    for _ in range(6):
        w, scale, _ = step(w, scale)
    assert scale.scale < 65536 and _bowl(w) < _bowl(GOOD)


def test_side_effects_happen_once_and_the_replay_sees_their_results(capsys):
    batches = collections.deque([GOOD, BAD])

    def step(total):
        def body(total, _):
            batch = io_callback(batches.popleft, GOOD, ordered=True)
            jax.debug.print("fetched {}", batch[1])
            return total + jnp.sqrt(batch), None  # guilty

        return jax.lax.scan(body, total, length=2)[0]

    origin = blamed(jax.jit(step), GOOD)
    jax.effects_barrier()
    assert (origin.iteration, origin.operands) == ((1,), (-4,))
    assert capsys.readouterr().out.count("fetched") == 2


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint])
def test_a_watch_survives_grad_and_scan(wrap):
    def loss(w, xs):
        def body(total, x):
            root = sn.watch({"root": jnp.sqrt(w * x)}, "hidden")["root"]
            return total + w * x * (root != 7), None

        return jax.lax.scan(wrap(body), 0.0, xs)[0]

    step = jax.jit(jax.grad(loss))
    assert step(1.0, BAD) == -3 and sn.guard(step)(1.0, GOOD) == 5
    report = failure(step, 1.0, BAD).report
    assert (report.outputs, report.origin.iteration) == (("watch/hidden/root",), (1,))
    assert sn.guard(step, ignore="hidden")(1.0, BAD) == -3


def test_a_watch_whose_result_is_unused():
    def loss(x):
        sn.watch(jnp.log(x), "logs")
        return x.sum()

    assert failure(jax.grad(jax.jit(loss)), BAD).report.outputs == ("watch/logs",)


def test_chex_assertions_fire_as_under_chexify():
    def step(x):
        chex.assert_shape(x, (2,))
        chex.assert_tree_all_finite(jnp.log(x))
        return 2 * x

    guarded = sn.guard(jax.jit(step))
    assert guarded(GOOD).tolist() == [2, 8]
    with pytest.raises(AssertionError, match="assert_shape"):
        guarded(jnp.ones(3))
    with pytest.raises(AssertionError) as ours:
        guarded(BAD)
    with pytest.raises(AssertionError) as theirs:
        chex.chexify(jax.jit(step), async_check=False)(BAD)
    assert type(ours.value) is type(theirs.value)
    assert str(ours.value).split("[failed at")[0] == str(theirs.value).split("[failed at")[0]
    assert "log of a negative number" in ours.value.__notes__[0]


def test_a_step_that_cannot_be_traced_is_still_checked_and_the_report_says_why():
    step = sn.guard(lambda x: {"loss": float(jnp.log(x).sum())})
    with pytest.warns(UserWarning, match="cannot be traced"):
        assert step(GOOD) == {"loss": pytest.approx(np.log(4))}
    with pytest.raises(sn.NonFiniteError, match="Concretization") as caught:
        step(BAD)
    assert (caught.value.report.outputs, caught.value.report.origin) == (("out/loss",), None)


def test_a_broken_step_raises_its_own_error():
    with pytest.raises(TypeError, match="incompatible shapes"):
        sn.guard(jax.jit(lambda x: x + jnp.ones(3)))(GOOD)


def test_a_fault_that_the_replay_does_not_reproduce_is_raised_with_no_origin():
    answers = iter([BAD])

    def step(x):
        return jnp.sqrt(jax.pure_callback(lambda x: next(answers, GOOD), x, x))

    report = failure(step, GOOD).report
    assert (report.outputs, report.origin) == (("out",), None)
    assert "did not reproduce" in report.notes[0]


@pytest.mark.parametrize("coarse_works", [True, False])
def test_a_replay_that_runs_out_of_memory_falls_back_and_never_hides_the_failure(coarse_works, monkeypatch):
    def go(self, go=HostOperations.go):
        if not (coarse_works and self.options.coarse):
            raise MemoryError("RESOURCE_EXHAUSTED")
        return go(self)

    monkeypatch.setattr(HostOperations, "go", go)
    monkeypatch.setattr(
        FollowFaults, "start", lambda *_: pytest.fail("The compiled replay needs more still.")
    )
    report = failure(lambda x: jnp.log(x)[::-1].sum(), BAD).report
    assert report.outputs == ("out",) and "RESOURCE_EXHAUSTED" in report.notes[0]
    assert ("whole arrays" in report.notes[-1]) == coarse_works
    assert (report.origin and report.origin.primitive) == ("log" if coarse_works else None)


@pytest.mark.parametrize("steps", [4, 12])
def test_lag_reports_the_first_failure_with_its_own_inputs(steps):
    total, batch = jnp.zeros(2), np.ones(2, np.float32)
    step = jax.jit(lambda total, x: total + jnp.sqrt(x), donate_argnums=0)
    with pytest.raises(sn.NonFiniteError) as caught, sn.guard(step, lag=3) as guarded:
        for i in range(steps):
            batch[:] = -7 if i == 3 else 1
            total = guarded(total, batch).block_until_ready()
    assert caught.value.step == 3
    assert [x.tolist() for x in caught.value.inputs[0]] == [[3, 3], [-7, -7]]


def test_a_lagging_guard_that_is_never_flushed_warns(monkeypatch):
    monkeypatch.setattr("stablenum._guard.backlog._is_ready", lambda call: False)
    guarded = sn.guard(functools.partial(jnp.sqrt), lag=2)
    guarded(BAD)
    with pytest.warns(UserWarning, match="flush"):
        del guarded
        gc.collect()


@pytest.mark.parametrize(
    ("setting", "value"), [(jax.debug_nans, True), (jax.debug_infs, True), (jax.transfer_guard, "disallow")]
)
def test_the_debugging_settings_of_jax_do_not_disturb_the_report(setting, value):
    x = jnp.array([0.0, 1.0])
    with setting(value):
        report = failure(lambda x: jnp.log(x) * x + jnp.where(x < 1, jnp.sqrt(-x), x), x).report
        assert report.origin.cause == "log of 0" and not report.notes
        assert [origin.primitive for origin in report.masked] == ["sqrt"]


def test_a_failed_chex_assertion_is_a_failure_like_any_other(tmp_path):
    def step(x):
        chex.assert_tree_all_finite(jnp.log(x))
        return x

    errors = []
    sn.guard(step, on_error=errors.append, dump=tmp_path, first_step=4)(BAD)
    (error,) = errors
    assert not isinstance(error, sn.NonFiniteError) and isinstance(error, AssertionError)
    assert (error.step, error.report.origin.operands, error.inputs[0][0].tolist()) == (4, (-4,), [1, -4])
    assert sn.load_dump(error.dump).report == error.report
