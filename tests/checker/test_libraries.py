"""Steps that are written with Flax and with third-party libraries."""

import functools
import importlib.util
import linecache

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import stablenum as sn
from tests.support import assert_close, blamed, failure

GOOD, BAD = jnp.ones((2, 3)), jnp.zeros((2, 3))


def length(x):
    return jnp.linalg.norm(x, axis=-1, keepdims=True)  # guilty


def test_linen_module_path_and_train_state():
    class Head(nn.Module):
        @nn.compact
        def __call__(self, x):
            return length(nn.Dense(2)(x))

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return Head(name="shifted")(x + 1) + Head(name="raw")(x)

    @jax.jit
    def step(state, x):
        return state.apply_gradients(grads=jax.grad(lambda p: state.apply_fn(p, x).sum())(state.params))

    state = TrainState.create(
        apply_fn=Net().apply, params=Net().init(jax.random.key(0), GOOD), tx=optax.sgd(0.1)
    )
    assert_close(sn.guard(step)(state, GOOD), step(state, GOOD))
    assert blamed(step, state, BAD).scope == "Net/raw"


class Block(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(3, 3, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        return length(self.linear(self.dropout(x)))


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.blocks = nnx.List([Block(rngs), Block(rngs)])

    def __call__(self, x):
        return self.blocks[0](x + 1) + self.blocks[1](x)


def nnx_step(model, optimizer, x):
    optimizer.update(model, nnx.grad(lambda model: model(x).sum())(model))


def nnx_objects():
    model = Net()
    return model, nnx.Optimizer(model, optax.sgd(0.1, momentum=0.5), wrt=nnx.Param)


def snapshot(objects):
    leaves = jax.tree.leaves(nnx.state(objects))
    return [jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x + 0 for x in leaves]


@pytest.mark.slow
@pytest.mark.parametrize("style", ["jit", "donating", "partial", "cached", "lagging"])
def test_nnx_steps_change_their_objects_unless_they_fail(style):
    ours, theirs = nnx_objects(), nnx_objects()
    step = nnx.jit(nnx_step, donate_argnums=(0, 1) if style == "donating" else ())
    if style in ("partial", "cached"):
        call = guarded = sn.guard(
            (functools.partial if style == "partial" else nnx.cached_partial)(step, *ours)
        )
    else:
        guarded = sn.guard(step, lag=2 * (style == "lagging"))
        call = functools.partial(guarded, *ours)
    assert call(GOOD) is None
    step(*theirs, GOOD)
    assert_close(snapshot(ours), snapshot(theirs))
    with pytest.raises(sn.NonFiniteError) as caught:
        call(GOOD.at[1].set(jnp.nan))
        guarded.flush()
    assert_close(snapshot(ours), snapshot(theirs))
    assert "model/blocks/1/linear/kernel" in caught.value.report.outputs


class Trainer:
    def __init__(self, objects):
        self.objects = objects

    def step(self, x):
        return nnx.jit(nnx_step)(*self.objects, x)


@pytest.mark.parametrize("holder", ["closure", "method", "argument"])
def test_nnx_objects_that_a_step_holds_survive_the_attempt_to_trace_it(holder):
    ours, theirs = nnx_objects(), nnx_objects()
    step, *args = {
        "closure": [lambda x: nnx.jit(nnx_step)(*ours, x)],
        "method": [Trainer(ours).step],
        "argument": [Trainer.step, Trainer(ours)],
    }[holder]
    with pytest.warns(UserWarning, match="Pass its NNX objects as arguments"):
        sn.guard(step)(*args, GOOD)
    nnx_step(*theirs, GOOD)
    assert_close(snapshot(ours), snapshot(theirs))


def test_nnx_module_path():
    assert blamed(nnx.jit(nnx_step), *nnx_objects(), BAD).scope == "model/blocks/1"


def test_nnx_under_checked_and_diagnose():
    ours, theirs = nnx_objects(), nnx_objects()
    assert sn.diagnose(nnx_step, *ours, GOOD).ok
    assert nnx.jit(sn.checked(nnx_step))(*ours, GOOD)[0].ok
    nnx.jit(nnx_step)(*theirs, GOOD)
    assert_close(snapshot(ours), snapshot(theirs))


def test_an_nnx_step_may_add_variables_and_return_its_model():
    def step(model, x):
        model.seen = nnx.Intermediate(x * 2)
        return model

    model = Net()
    assert sn.guard(step)(model, GOOD) is model
    assert_close(model.seen.get_value(), 2 * GOOD)


SOURCE = "import jax.numpy as jnp\ndef step(x):\n    return jnp.linalg.cholesky(x)  # guilty\n"


def test_user_code_in_an_installed_package(tmp_path):
    file = tmp_path / "site-packages" / "lab" / "train.py"
    file.parent.mkdir(parents=True)
    file.write_text(SOURCE)
    spec = importlib.util.spec_from_file_location("lab.train", file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    assert blamed(jax.jit(module.step), -jnp.eye(2)).file == str(file)


def test_user_code_in_a_notebook_cell(monkeypatch):
    name, cell = "<ipython-input-3-5f1c>", {}
    monkeypatch.setitem(linecache.cache, name, (len(SOURCE), None, SOURCE.splitlines(True), name))
    exec(compile(SOURCE, name, "exec"), cell)
    assert blamed(cell["step"], -jnp.eye(2)).line == 3


def test_equinox_filter_jit():
    eqx = pytest.importorskip("equinox")
    model = eqx.nn.Sequential(
        [eqx.nn.Linear(3, 2, False, key=jax.random.key(0)), eqx.nn.Dropout(0.25, inference=True)]
    )

    @eqx.filter_jit
    def step(model, x, repeats):
        grads = eqx.filter_grad(lambda model: sum(length(model(x)).sum() for _ in range(repeats)))(model)
        return eqx.apply_updates(model, grads)

    assert eqx.tree_equal(sn.guard(step)(model, GOOD[0], 2), step(model, GOOD[0], 2), rtol=1e-5)
    assert blamed(step, model, BAD[0], 2).phase == "backward"


@pytest.mark.slow
def test_diffrax_raises_its_own_error_with_a_note():
    diffrax, eqx = pytest.importorskip("diffrax"), pytest.importorskip("equinox")

    def drain(t, level, _):
        return -jnp.sqrt(level)

    @eqx.filter_jit
    def solve(level):
        controller = diffrax.PIDController(1e-3, 1e-3)
        term = diffrax.ODETerm(drain)
        return diffrax.diffeqsolve(
            term, diffrax.Heun(), 0, 1, 0.1, level, stepsize_controller=controller, max_steps=32
        ).ys

    guarded = sn.guard(solve)
    assert_close(guarded(jnp.array(4.0)), jnp.array([2.25]), rtol=1e-2)
    with pytest.raises(eqx.EquinoxRuntimeError, match="max_steps") as caught:
        guarded(jnp.array(-1.0))
    assert "return -jnp.sqrt(level)" in caught.value.__notes__[-1]


def test_lineax_raises_its_own_error_with_a_note():
    lineax = pytest.importorskip("lineax")

    @jax.jit
    def solve(b):
        b = jnp.log(b)
        return lineax.linear_solve(lineax.MatrixLinearOperator(jnp.eye(2) + 1), b).value

    with pytest.raises(Exception, match="non-finite") as caught:
        sn.guard(solve)(jnp.array([1.0, -1.0]))
    assert not isinstance(caught.value, sn.NonFiniteError)
    assert "b = jnp.log(b)" in caught.value.__notes__[-1]


@pytest.mark.slow
def test_numpyro_gives_the_path_into_the_library():
    numpyro = pytest.importorskip("numpyro")

    def model(rates):
        a = numpyro.param("a", 2.0)
        numpyro.sample("rates", numpyro.distributions.Beta(a, 2.0, validate_args=False), obs=rates)

    svi = numpyro.infer.SVI(model, lambda rates: None, optax.sgd(0.1), numpyro.infer.Trace_ELBO())
    state = svi.init(jax.random.key(0), jnp.array([0.3, 0.5]))
    origin = failure(
        jax.jit(lambda state, x: svi.update(state, x)), state, jnp.array([0.3, 0.0])
    ).report.origin
    assert origin.file == __file__
    assert "SVI.update" in origin.via[0] and any("Beta.log_prob" in name for name in origin.via)
