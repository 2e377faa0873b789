"""Patches for programs as people write them."""

import importlib
import json
import linecache
import pickle
import subprocess
import sys
import textwrap

import jax
import numpy as np
import pytest
import scipy.special

import stablenum as sn
from stablenum.__main__ import main
from stablenum._replay.clock import Clock
from tests.patches.support import added, apply, assert_true, cured, load, refused, write
from tests.support import failure

LOGITS = np.float32([[120, 1, -2], [0.5, 2, 1]])
LOG_SOFTMAX = scipy.special.log_softmax(np.float64(LOGITS), axis=1)
ROWS = np.float32([[3, 4], [0, 0]])
UNIT_ROWS = np.float64([[0.6, 0.8], [0, 0]])
LOG_OF_SOFTMAX = "def step(x):\n    return jnp.log(jax.nn.softmax(x))\n"

SPELLINGS = {
    "an alias of the import": (
        "from jax.numpy import log as ln\ndef step(x):\n    return ln(jax.nn.softmax(x))",
        LOG_SOFTMAX,
    ),
    "a function that is an argument": (
        "def step(x, f=jax.nn.softmax):\n    return jnp.log(f(x))",
        LOG_SOFTMAX,
    ),
    "a name that is used again": (
        "def step(x):\n    x = jax.nn.softmax(x, 1)\n    x = jnp.log(x)\n    return x",
        LOG_SOFTMAX,
    ),
    "names and methods": (
        "def step(x):\n    e = jnp.exp(x)\n    total = e.sum(1)[:, None]\n    return jnp.log(e / total)",
        LOG_SOFTMAX,
    ),
    "a helper of the user's": (
        "def softmax(x):\n    return jax.nn.softmax(x)\ndef step(x):\n    return jnp.log(softmax(x))",
        LOG_SOFTMAX,
    ),
    "an augmented assignment": (
        "def step(x):\n    x /= 5 * (x > 0).any(1)[:, None]\n    return x",
        UNIT_ROWS,
    ),
    "a power of a half": ("def step(x):\n    return x / (x**2).sum(1, keepdims=True) ** 0.5", UNIT_ROWS),
    "several on one line": (
        "def step(x):\n    é = x / 5; return é / 1 + 0 * (x / x.max(1)[:, None]) / 2",
        UNIT_ROWS,
    ),
    "several lines": (
        "def step(x):\n    return (\n        x\n        / (x * x)\n        .sum(1)[:, None]\n    ) * 5",
        UNIT_ROWS,
    ),
    "a lambda": ("step = jax.jit(jax.vmap(lambda v: v / jnp.linalg.norm(v)))", UNIT_ROWS),
    "a scan": (
        "def step(x):\n    return jax.lax.scan(lambda c, v: (c, v / jnp.linalg.norm(v)), 0, x)[1]",
        UNIT_ROWS,
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling(name, tmp_path):
    source, true = SPELLINGS[name]
    _, result = cured(write(tmp_path, source + "\n"), LOGITS if true is LOG_SOFTMAX else ROWS)
    assert_true(result, true)


def test_a_name_that_another_branch_sets_is_not_seen_through(tmp_path):
    """The edit would pass, and break the other branch."""
    source = """
        def step(x, is_sharp=False):
            if is_sharp:
                p = jax.nn.softmax(10 * x)
            else:
                p = jax.nn.softmax(x)
            return jnp.log(p)
    """
    refused(write(tmp_path, source), LOGITS)


def test_a_value_that_something_else_reads_stays(tmp_path):
    source = "def step(x):\n    p = jax.nn.softmax(x)\n    return jnp.log(p), p\n"
    _, result = cured(write(tmp_path, source), LOGITS)
    assert_true(result, (LOG_SOFTMAX, np.exp(LOG_SOFTMAX)))


STYLES = {
    "its own names": (
        b"import jax.numpy as np\nimport stablenum as safe\n\ndef step(x):\n"
        b"    return x / np.max(x, 1)[:, None]\n",
        b"import jax.numpy as np\nimport stablenum as safe\n\ndef step(x):\n"
        b"    return safe.safe_divide(x, np.max(x, 1)[:, None])\n",
    ),
    "Windows, tabs and no last line end": (
        b'"""Doc."""\r\n\r\ndef step(x):\r\n\treturn x / x.max(1)[:,None]  # why',
        b'"""Doc."""\r\nimport stablenum as sn\r\n\r\ndef step(x):\r\n'
        b"\treturn sn.safe_divide(x, x.max(1)[:,None])  # why",
    ),
    "a name that is taken": (
        b"import math as sn\ndef step(x):\n    return x / x.max(1)[:, None]\n",
        b"import math as sn\nimport stablenum\ndef step(x):\n"
        b"    return stablenum.safe_divide(x, x.max(1)[:, None])\n",
    ),
    "arguments with comments": (
        b"import jax.numpy as jnp\ndef step(x):\n"
        b"    return jnp.divide(\n        x,  # rows\n        x.max(1)[:, None],\n    )\n",
        b"import jax.numpy as jnp\nimport stablenum as sn\ndef step(x):\n"
        b"    return sn.safe_divide(\n        x,  # rows\n        x.max(1)[:, None],\n    )\n",
    ),
}


@pytest.mark.parametrize("name", STYLES)
def test_the_file_keeps_its_style(name, tmp_path):
    before, after = STYLES[name]
    (file := tmp_path / "my train.py").write_bytes(before)
    report, result = cured(file, ROWS)
    assert file.read_bytes() == after
    assert_true(result, np.float64([[0.75, 1], [0, 0]]))
    subprocess.run(["patch", "-p1", "-R", "--binary"], input=report.patch.encode(), cwd=tmp_path, check=True)
    assert file.read_bytes() == before


TRAINING = """
import optax

X = jax.random.normal(jax.random.key(0), (6, 4)).at[5].set(0)
tx = optax.adam(1e-2)
"""
FRAMEWORKS = {
    "linen": """
        import flax.linen as nn
        from flax.training.train_state import TrainState

        class Head(nn.Module):
            @nn.compact
            def __call__(self, x):
                h = nn.Dense(3)(x)
                return h / jnp.linalg.norm(h, axis=-1, keepdims=True)

        class Net(nn.Module):
            def setup(self):
                self.head = Head()

            def __call__(self, x):
                return self.head(x)

        @jax.jit
        def step(state, x):
            loss, grads = jax.value_and_grad(lambda p: state.apply_fn(p, x).sum())(state.params)
            return loss, state.apply_gradients(grads=grads)

        args = TrainState.create(apply_fn=Net().apply, params=Net().init(jax.random.key(1), X), tx=tx), X
    """,
    "nnx": """
        from flax import nnx

        class Net(nnx.Module):
            def __init__(self, rngs):
                super().__init__()
                self.dense = nnx.Linear(4, 3, rngs=rngs)

            def __call__(self, x):
                h = self.dense(x)
                return h / jnp.linalg.norm(h, axis=-1, keepdims=True)

        @nnx.jit
        def step(model, optimizer, x):
            loss, grads = nnx.value_and_grad(lambda model: model(x).sum())(model)
            optimizer.update(model, grads)
            return loss, nnx.state(model)

        model = Net(nnx.Rngs(0))
        args = model, nnx.Optimizer(model, tx, wrt=nnx.Param), X
    """,
    "equinox": """
        import equinox as eqx

        class Net(eqx.Module):
            dense: eqx.nn.Linear

            def __call__(self, x):
                h = self.dense(x)
                return h / jnp.linalg.norm(h)

        @eqx.filter_jit
        def step(model, x):
            loss, grads = eqx.filter_value_and_grad(lambda model: jax.vmap(model)(x).sum())(model)
            return loss, jax.tree.leaves(grads)

        args = Net(eqx.nn.Linear(4, 3, use_bias=False, key=jax.random.key(1))), X
    """,
    "a class, a partial and a checkpoint": """
        import functools

        class Trainer:
            def __init__(self):
                self.step = jax.jit(self._step, donate_argnums=0)

            @staticmethod
            def embed(w, x, axis):
                return x @ w / jnp.linalg.norm(x @ w, axis=axis, keepdims=True)

            def _step(self, w, x):
                embed = jax.checkpoint(functools.partial(self.embed, axis=1))
                return jax.value_and_grad(lambda w: embed(w, x).sum())(w)

        step, args = Trainer().step, (X[:4, :3] + 0, X)
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FRAMEWORKS)
def test_a_train_step_gives_what_it_does_without_the_padding(name, tmp_path):
    file = write(tmp_path, TRAINING + textwrap.dedent(FRAMEWORKS[name]))
    step, (*state, x) = load(file)
    true = jax.tree.map(np.float64, jax.tree.leaves(step(*state, x[:5])))
    report, result = cured(file)
    assert "safe_normalize" in report.patch
    assert_true(result, true)


def test_faults_in_two_files_are_patched_together(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "layers_of_mine").mkdir()
    write(
        tmp_path / "layers_of_mine",
        "def unit(x):\n    return x / jnp.linalg.norm(x, axis=1)[:, None]\n",
        "units.py",
    )
    source = """
        import layers_of_mine.units

        def step(x):
            return jnp.log(1 + jnp.exp(100 + x[0, 0])) + layers_of_mine.units.unit(x).sum()
    """
    file = write(tmp_path, source)
    report = sn.diagnose(load(file)[0], ROWS)
    apply(report.patch, tmp_path)
    importlib.reload(sys.modules["layers_of_mine.units"])
    assert_true(load(file)[0](ROWS), 103 + 1.4)


LIMITS = {
    "sin(x) / x": ("jnp.sin(3 * x) / x", 0, 3),
    "a rate of Hodgkin and Huxley": ("0.1 * (x + 40) / (1 - jnp.exp(-(x + 40) / 10))", -40, 1),
    "second order": ("(1 - jnp.cos(x)) / x**2", 0, 0.5),
    "a zero that no argument moves": ("jnp.sin(x - x.T) / (x - x.T)", 2, 1),
    "a zero among constants": ("jnp.tanh(x * jnp.arange(1)) / jnp.arange(1)", 2, 2),
}


@pytest.mark.parametrize("name", LIMITS)
def test_a_limit_that_is_not_zero(name, tmp_path):
    expression, x, limit = LIMITS[name]
    report, result = cured(write(tmp_path, f"def step(x):\n    return {expression}\n"), np.float32([x]))
    assert "its limit" in report.trial.words
    assert_true(result, np.float64([limit]))


WRONG = {
    "a limit that the table cannot write": ("(jnp.sqrt(1 + x) - 1) / x", [0, 1]),
    "such a limit where no argument moves the zero": ("(jnp.sqrt(1 + (x - x)) + -1) / (x - x)", [1, 2]),
    "a limit whose slope is not zero": ("jax.jvp(lambda x: jnp.expm1(x) / x, (x,), (x + 1,))", [0, 1]),
    "a limit of zero times infinity": ("jnp.sin(x) * (1 / x)", [0, 1]),
    "weights that underflow in float64 too": ("jnp.exp(-x) @ x / jnp.exp(-x).sum()", [900, 901]),
    "padding that would add to the loss": ("jnp.square(x / x.sum() - 1).sum()", [0, 0]),
    "the same, with only a gradient returned": (
        "jax.grad(lambda b: jnp.square(x / x.sum() - b).sum())(1.0)",
        [0, 0],
    ),
    "a sign that is wrong beside one that is rounding": ("jnp.sqrt(x).sum()", [-1e-9, -4]),
    "a divided difference": ("(jnp.exp(x[:, None]) - jnp.exp(x)) / (x[:, None] - x)", [1, 2]),
    "scalars, which are no padding": ("2 + (x > 1).astype(int) / x", 0),
    "a pole": ("(1 / x).sum()", [0, 1]),
}


@pytest.mark.parametrize("name", WRONG)
@pytest.mark.slow
def test_no_patch_without_evidence(name, tmp_path):
    expression, x = WRONG[name]
    report = refused(write(tmp_path, f"def step(x):\n    return {expression}\n"), np.float32(x))
    assert "has not been tried" in " ".join(str(report).split())


@pytest.mark.parametrize(
    ("x", "words"), [(-4, "No edit of this line is right"), (np.nan, "No edit is right")]
)
def test_a_fault_that_lies_elsewhere_is_called_so(x, words, tmp_path):
    report = refused(write(tmp_path, "def step(x):\n    return jnp.sqrt(x)\n"), np.float32(x))
    assert words in " ".join(str(report).split())


def test_a_divergence_gets_no_wider_dtype(tmp_path):
    step, _ = load(write(tmp_path, "def step(w):\n    return jnp.sqrt(2 * w * w)\n"))
    guarded, w = sn.guard(step), np.float16([0.01])
    with pytest.raises(sn.NonFiniteError) as caught:
        while True:
            w = guarded(w)
    assert caught.value.report.patch is None and "No edit of this line" in caught.value.report.trial.words
    assert "float32" in sn.diagnose(step, w).patch


def test_an_epsilon_that_float16_loses_gets_a_wider_dtype(tmp_path):
    source = "def step(x):\n    return x / (jnp.abs(x) + 1e-8)\n"
    report, result = cured(write(tmp_path, source), np.float16([0, -3]))
    assert "float32" in report.patch and result.dtype == np.float16
    assert_true(result, np.float64([0, -1]))


@pytest.mark.slow
def test_a_small_learning_rate_hides_no_wrong_gradient(tmp_path):
    """A safe root has the slope 0 here, and the true one is -1/2."""
    source = """
        def step(w):
            return w - 1e-3 * jax.grad(lambda w: jnp.cos(jnp.sqrt(w - 1)).sum())(w)
    """
    report, result = cured(write(tmp_path, source), np.float32([1]))
    assert "stabilize" in report.patch
    assert_true(result - 1, np.float64([5e-4]), 1e-2)


def test_the_search_changes_nothing_and_repeats_nothing(tmp_path, capsys):
    source = """
        calls = []

        def step(x):
            calls.append(print("traced"))
            return jnp.log(jax.nn.softmax(x))
    """
    file = write(tmp_path, source)
    (step, _), before = load(file), file.read_bytes()
    code, names = step.__code__, dict(step.__globals__)
    assert failure(step, LOGITS).report.patch
    assert (step.__code__, step.__globals__, file.read_bytes()) == (code, names, before)
    assert step.__globals__["calls"] == [None] and capsys.readouterr().out == "traced\n"
    assert not np.isfinite(step(LOGITS)).all()


def test_a_step_with_side_effects_gets_no_trial(tmp_path, capsys):
    source = "def step(x):\n    jax.debug.print('ran')\n    return jnp.log(jax.nn.softmax(x))\n"
    assert "side effects" in refused(write(tmp_path, source), LOGITS).trial.words
    assert capsys.readouterr().out == "ran\n"


def test_trials_keep_to_the_budget(tmp_path, monkeypatch):
    step, _ = load(write(tmp_path, LOG_OF_SOFTMAX))
    report = failure(step, LOGITS, budget=600).report
    monkeypatch.setattr(Clock, "seconds_left", lambda _: 0)
    assert report.origin and report.patch is None and "budget" in report.trial.words


@pytest.mark.parametrize("where", ["a file that has changed", "a notebook", "site-packages"])
def test_code_that_takes_no_diff_gets_the_replacement_as_text(where, tmp_path, monkeypatch):
    (folder := tmp_path / where).mkdir()
    file = write(folder, LOG_OF_SOFTMAX)
    step, _ = load(file)
    if where == "a notebook":
        monkeypatch.setitem(
            linecache.cache, str(file), (0, None, file.read_text().splitlines(True), str(file))
        )
        file.unlink()
    elif where == "a file that has changed":
        file.write_text("# A new line.\n" + file.read_text())
    report = sn.diagnose(step, LOGITS)
    assert report.patch is None and "+    return jax.nn.log_softmax(x)" in str(report)
    assert sn.Report.from_dict(report.to_dict()).trial == report.trial


def test_a_function_that_has_changed_gets_nothing(tmp_path):
    file = write(tmp_path, LOG_OF_SOFTMAX)
    step, _ = load(file)
    file.write_text(file.read_text().replace("softmax(x)", "softmax(x + 1)"))
    report = sn.diagnose(step, LOGITS)
    assert report.patch is None and not report.trial.replacement


def test_the_patch_is_in_every_form_of_the_report(tmp_path):
    file = write(tmp_path, LOG_OF_SOFTMAX.replace("(x))", "(x))  # <b>\x1b"))
    error = failure(load(file)[0], LOGITS, dump=tmp_path / "dumps")
    report, line = error.report, "return jax.nn.log_softmax(x)  # <b>\x1b"
    assert added(report.patch) == [line] and "tried: finite, and within" in str(report)
    assert "+    return jax.nn.log_softmax(x)  # <b>\\x1b" in str(report)
    assert "log_softmax(x)  # &lt;b&gt;" in report._repr_html_()
    assert json.loads(json.dumps(report.to_dict()))["patch"] == report.patch
    assert (
        pickle.loads(pickle.dumps(error)).report.patch
        == sn.load_dump(error.dump).report.patch
        == report.patch
    )
    shown = subprocess.run(
        [sys.executable, "-m", "stablenum", "show", error.dump, "--patch"], capture_output=True
    )
    assert shown.stdout.decode() == report.patch
    without = failure(lambda x: x + 1, np.float32(np.nan), dump=tmp_path / "other")
    assert main(["show", str(without.dump), "--patch"]) == 1


@pytest.mark.slow
def test_stablenum_run_prints_the_patch(tmp_path):
    source = """
        @jax.jit
        def unit(x):
            return x / jnp.linalg.norm(x)

        @jax.jit
        def step(x):
            return unit(x) + 1

        step(jnp.zeros(2))
    """
    write(tmp_path, source)
    command = [sys.executable, "-m", "stablenum", "run", "train.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "+    return sn.safe_normalize(x, axis=None)" in done.stderr
