"""`stablenum run`, on programs that do not import stablenum."""

import textwrap

import pytest

import stablenum as sn
from tests.support import start_python

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path):
    """Runs a program under `stablenum run`, and checks its output and status against `python`."""

    def outcome(*command):
        with start_python(*command, cwd=tmp_path) as process:
            return (*process.communicate(timeout=300), process.returncode)

    def run(source, *arguments, options=(), status=None):
        (tmp_path / "job.py").write_text(textwrap.dedent(source).lstrip())
        target = ["-m", "job"] if "-m" in options else ["job.py"]
        out, err, code = outcome(
            "-m", "stablenum", "run", *(x for x in options if x != "-m"), *target, *arguments
        )
        if status is None:
            want, run.plain_errors, want_code = outcome(*target, *arguments)
            assert (out, code) == (want, want_code), err
        else:
            assert code == status, err
        return err

    return run


def test_a_healthy_program_of_many_kinds_of_call(run):
    errors = run(
        """
        import os, sys
        os.environ["JAX_NUM_CPU_DEVICES"] = "2"
        import jax, jax.numpy as jnp
        from jax import lax

        @jax.jit(static_argnames="power", donate_argnums=0)
        def step(x, power):
            print("traced")
            return jnp.cos(x) ** power

        x = step(step(jnp.ones(2), power=2), power=2)
        compiled = step.lower(x, power=3).compile()
        print(compiled(x + 1), compiled.as_text()[:9], jax.pmap(jnp.sin)(x))
        traced = step.trace(x, power=4)
        print(traced.lower().compile()(x + 1), len(traced.jaxpr.eqns))
        print(jax.export.export(jax.jit(jnp.sin))(x).fun_name)
        print(lax.fori_loop(0, 9, lambda i, x: x * i + 1, 1.0), lax.while_loop(lambda x: x < 9, jnp.exp, 0.1))
        print(jax.grad(lambda x: jnp.where(x > 0, 0, lax.map(jnp.log, x[None])[0] * 0 + x))(1.0))
        print(jax.jit(lambda x: jnp.where(x > 0, x, -jnp.inf))(x - 9))
        print(sys.argv, __name__, __file__, sys.path[0])
        """,
        "--stop",
        "-m",
    )
    assert errors.splitlines() == ["stablenum: guarded 8 calls; found no failure."]


FAILING = """
import jax, jax.numpy as jnp

@jax.jit
def step(w, x, y):
    w = w + jnp.sqrt(x)
    return w + jnp.log(y)

w = 0.0
for x, y, fresh in [(1, 1, 0), (-1, 1, 0), (1, 1, 0), (-2, 1, 1), (1, -1, 1)]:
    w = step(jnp.float32(0) if fresh else w, float(x), float(y))
    print(w)
"""


@pytest.mark.parametrize("options", [(), ("-m",)])
def test_each_line_is_reported_once(run, options):
    errors = run(FAILING, options=options)
    assert [line for line in errors.splitlines() if "(forward" in line] == [
        "sqrt of a negative number (forward, step 1)",
        "log of a negative number (forward, step 4)",
    ]
    assert "job.py:5" in errors and "reported 2 failures" in errors.splitlines()[-1]


def test_stop_ends_even_a_program_that_catches_everything(run, tmp_path):
    source = FAILING.replace(
        "    w = step(", "    with __import__('contextlib').suppress(BaseException): w = step("
    )
    errors = run(source, options=["--stop", "--dump", "saved"], status=1)
    assert "step 4" not in errors and sn.load_dump(tmp_path / "saved").inputs[0][1] == -1


def test_an_nnx_model_goes_bad_as_it_would_and_bad_data_and_spikes_are_told(run):
    errors = run(
        """
        import numpy as np, optax
        from flax import nnx

        model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.adam(0.02), wrt=nnx.Param)

        @nnx.jit
        def update(model, optimizer, x):
            loss, grads = nnx.value_and_grad(lambda model: ((model(x) - 1) ** 2).mean())(model)
            optimizer.update(model, grads)
            return loss

        for step in range(60):
            update(model, optimizer, np.float32([[1, 2], [{40: 1e4, 50: np.nan}.get(step, 3), 1]]))
        print(model.kernel[...], optimizer.step[...])
        """
    )
    assert (
        "job.py:14: SpikeWarning" in errors and errors.count("NaN in the argument `x` (input, step 50)") == 1
    )


def test_an_error_has_the_programs_own_traceback(run):
    errors = run("import jax\n\ndef main():\n    jax.jit(lambda x: x @ x)(1.0)\n\nmain()\n")
    assert errors.splitlines()[:-1] == run.plain_errors.splitlines()
    assert "nothing was checked" in errors.splitlines()[-1]


def test_libraries_that_use_nans_and_infinities_on_purpose(run):
    errors = run(
        """
        import diffrax, jax, jax.numpy as jnp, numpyro, numpyro.distributions as dist, optax
        from numpyro.infer import MCMC, NUTS

        term, save = diffrax.ODETerm(lambda t, y, _: -jnp.sqrt(y)), diffrax.SaveAt(steps=True)
        print(diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, 0.5, 4.0, saveat=save, max_steps=4).ys)

        def model():
            x = numpyro.sample("x", dist.Normal(3, 2))
            numpyro.factor("edge", jnp.log(x + 2))

        (mcmc := MCMC(NUTS(model), num_warmup=20, num_samples=20, progress_bar=False)).run(jax.random.key(0))
        print(mcmc.get_samples()["x"].mean())
        """
    )
    assert "failed" not in errors and "MCMC sampler" in errors.splitlines()[-1]


@pytest.mark.parametrize("program", [["absent.py"], ["-m", "absent"], [], ["--budget", "-1", "x.py"]])
def test_a_program_that_cannot_be_run_gets_one_line(program, tmp_path):
    with start_python("-m", "stablenum", "run", *program, cwd=tmp_path) as process:
        out, err = process.communicate()
    assert (process.returncode, out, len(err.splitlines())) == (2, "", 1)
