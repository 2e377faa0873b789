"""`report.steered` and `strict`. A NaN steers if another number in its place could change a result."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.dynamic_scale import DynamicScale
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import stablenum as sn
from tests.support import failure, four_devices, mesh

BAD, GOOD = np.float32([3, -1, 2, 5]), np.float32([3, 1, 2, 5])
TABLE = np.arange(24, dtype=np.float32).reshape(8, 3)


def root(x):
    return jnp.sqrt(x)  # guilty


def halve_until_small(y):
    return lax.while_loop(lambda s: s[0] > 0.1, lambda s: (s[0] / 2, s[1] + 1), (y, 0))[1]


STEERED = {
    "a select": lambda x, y: jnp.where(y > 1.5, 1.0, 0.0),
    "a relu that swallows it": lambda x, y: jnp.where(y > 0, y, 0.0).sum(),
    "a boolean result": lambda x, y: (y < 9).all(),
    "argmin": lambda x, y: jnp.argmin(y),
    "an accuracy that another guess would not change": lambda x, y: jnp.mean(jnp.argmax(y) == 3),
    "a sort": lambda x, y: jnp.sort(y)[:2],
    "argsort": lambda x, y: x[jnp.argsort(y)],
    "top_k": lambda x, y: lax.top_k(y, 2)[1],
    "a cast": lambda x, y: jnp.asarray(TABLE)[y.astype(jnp.int32)],
    "a histogram": lambda x, y: jnp.zeros(4).at[y.astype(jnp.int32)].add(1.0),
    "searchsorted": lambda x, y: jnp.searchsorted(jnp.arange(3.0), y),
    "a sample": lambda x, y: jax.random.categorical(jax.random.key(0), y),
    "a slice": lambda x, y: lax.dynamic_slice(x, (jnp.argmax(y),), (1,)),
    "a branch": lambda x, y: lax.cond(y.sum() > 0, jnp.sin, jnp.cos, x),
    "a loop's test": lambda x, y: halve_until_small(y.sum()),
    "one lane's test": lambda x, y: jax.vmap(halve_until_small)(y),
    "late in a scan": lambda x, y: lax.scan(
        lambda c, i: (c + (jnp.where(i == 70, y[1], 1) > 0), None), 0, np.arange(99)
    )[0],
    "a product": lambda x, y: jnp.ones((2, 4)) @ (y > 0),
    "a gradient": lambda x, y: jax.grad(lambda w: jnp.where(y > 0, w, 0).sum())(x),
    "a watched value": lambda x, y: (sn.watch(1.0 * (y > 0), "sign"), x)[1],
}
HARMLESS = {
    "a mask": lambda x, y: jnp.where(x > 0, jnp.where(y > 1.5, 1.0, 0.0), 0.0),
    "a mask that multiplies": lambda x, y: ((y > 1.5) * (x > 0).astype(jnp.float32)).sum(),
    "a mask in a product": lambda x, y: (x > 0).astype(jnp.float32) @ (y > 1.5),
    "a masked lookup": lambda x, y: jnp.where(x[:, None] > 0, jnp.asarray(TABLE)[y.astype(jnp.int32)], 0),
    "a masked histogram": lambda x, y: jnp.zeros(4).at[y.astype(jnp.int32)].add(1.0 * (x > 0)),
    "a masked row": lambda x, y: jnp.argmax(y.reshape(2, 2), 1)[1],
    "a masked lane": lambda x, y: jax.vmap(halve_until_small)(y)[2:],
    "a test and a comparison": lambda x, y: jnp.isfinite(y) & (y > 1.5),
    "a test or a comparison": lambda x, y: (y != y) | (y > 1.5),
    "a function that keeps the NaN": lambda x, y: jnp.nan_to_num(jax.nn.elu(y)),
    "a masked slope": lambda x, y: jax.grad(lambda w: jnp.where(x > 0, jax.nn.relu(y + w), 0).sum())(x),
    "the nan functions": lambda x, y: (jnp.nanmedian(y), jnp.nanargmax(y), jnp.fmax(y, 0), jnp.fmin(y, 1)),
    "a safe function": lambda x, y: (sn.safe_mean(y, where=x > 0), sn.safe_softmax(y, where=x > 0)),
    "an infinity that loses": lambda x, y: jnp.argmin(1 / (x + 1)),
    "a mask that wins": lambda x, y: jnp.argmax(jnp.where(x > 9, x, -jnp.inf)),
    "what a sort carries along": lambda x, y: lax.sort((x, y), num_keys=1)[1][1:],
}


@pytest.mark.parametrize("case", STEERED)
def test_a_nan_that_decides_a_finite_result_is_found(case):
    def step(x):
        return STEERED[case](x, root(x))

    report = sn.diagnose(step, BAD)
    assert report.ok and not report.notes, str(report)
    assert [(o.source[-6:], o.index, o.operands) for o in report.steered] == [("guilty", (1,), (-1,))]
    guarded = sn.guard(step, strict=True)
    np.testing.assert_allclose(guarded(GOOD), step(jnp.asarray(GOOD)), 1e-6)
    with pytest.raises(sn.NonFiniteError) as caught:
        guarded(BAD)
    assert caught.value.step == 1 and caught.value.report.examples == (1,)
    assert caught.value.report.origin.line == report.steered[0].line


@pytest.mark.parametrize("case", HARMLESS)
def test_a_nan_that_is_dropped_or_tested_for_is_not(case):
    def step(x):
        return HARMLESS[case](x, root(x))

    report = sn.diagnose(step, BAD)
    assert report.ok and report.masked and not report.steered and not report.notes, str(report)
    sn.guard(step, strict=True)(BAD)


def test_the_report_names_the_decision_and_what_it_changed():
    def step(x):
        return {"calm": x + 1, "trips": halve_until_small(root(x).sum())}

    line = halve_until_small.__code__.co_firstlineno + 1
    for report in (sn.diagnose(step, BAD), failure(step, BAD, strict=True).report):
        words = report.steered[0].details["Decided"]
        assert words.startswith("the test of a loop at") and words.endswith(f":{line}, and so out/trips")
        assert "a NaN decided" in str(report) and "Masked" not in str(report)
        assert sn.Report.from_dict(report.to_dict()).steered[0].details == report.steered[0].details
    sn.guard(step, strict=False)(BAD)
    sn.guard(step, strict=True, ignore="trips")(BAD)


def test_of_two_nans_only_the_one_that_steers_is_listed():
    def step(x):
        dropped, failing = jnp.where(x > 0, jnp.log(x) > 1, False), jnp.log1p(x - 1)
        return dropped, failing, failing > 0, root(x) > 1

    report = failure(step, BAD).report
    assert [o.primitive for o in report.origins] == ["log1p"]
    assert [o.primitive for o in report.steered] == ["sqrt"]


def train(tx, params, opt_state, x):
    grads = jax.grad(lambda w: jax.nn.relu(root(x) * w).sum())(params) + root(x)
    updates, opt_state = tx.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state


@pytest.mark.parametrize("skip", [sn.skip_nonfinite, lambda tx: optax.apply_if_finite(tx, 5)])
def test_a_skipped_update_steers_nothing(skip):
    tx = skip(optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1)))
    args = jnp.ones(4), tx.init(jnp.ones(4)), BAD
    params, _ = sn.guard(lambda *args: train(tx, *args), strict=True)(*args)
    assert params.tolist() == [1] * 4 and not sn.diagnose(lambda *args: train(tx, *args), *args).steered


def test_loss_scaling_steers_nothing():
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1))

    def step(w, scale, x):
        def loss(w):
            return jnp.sum(jax.nn.relu(w.astype(jnp.float16) * x) * x).astype(jnp.float32)

        scale, is_finite, _, grads = scale.value_and_grad(loss)(w)
        updates, _ = tx.update(grads, tx.init(w))
        return jnp.where(is_finite, w + updates, w), scale

    args = jnp.ones(3), DynamicScale(scale=jnp.float32(2**20), fin_steps=jnp.int32(0)), jnp.float16([0, 1, 2])
    assert sn.guard(step, strict=True)(*args)[1].scale == 2**19
    assert not sn.diagnose(step, *args).steered


@pytest.mark.slow
def test_a_solver_that_rejects_a_nan_step_is_not_steered():
    def solve(y0):
        term = diffrax.ODETerm(lambda t, y, _: -(jnp.sqrt(y) ** 2) * 30)
        controller = diffrax.PIDController(1e-4, 1e-7)
        return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 0.2, 0.2, y0, stepsize_controller=controller).ys

    np.testing.assert_allclose(sn.guard(solve, strict=True)(jnp.ones(1)), [[np.exp(-6)]], 1e-3)
    report = sn.diagnose(solve, jnp.ones(1))
    assert any(o.primitive == "sqrt" for o in report.masked) and not report.steered, str(report)


@pytest.mark.slow
@four_devices
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_shards(kind):
    grid = mesh(kind=kind)

    @jax.jit
    def step(x, counted):
        trips = jax.shard_map(
            lambda x: halve_until_small(root(x)[0])[None], in_specs=P("data"), out_specs=P("data")
        )
        return jnp.where(counted, trips(x), 0).sum()

    with jax.set_mesh(grid):
        x = jax.device_put(BAD, NamedSharding(grid, P("data")))
        sn.guard(step, strict=True)(x, x > 0)
        report = failure(step, x, x < 9, strict=True).report
    assert report.origin.shard == {"data": 1} and report.examples == (1,)


def test_a_strict_failure_keeps_the_state_and_is_dumped(tmp_path):
    @nnx.jit
    def step(model, x):
        model.bias[...] += root(x) > 0

    model = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    error = failure(step, model, BAD, strict=True, dump=tmp_path)
    assert not model.bias[...].any() and sn.load_dump(tmp_path).report == error.report


def test_strict_says_so_when_it_cannot_tell():
    step = jax.jit(lambda x: jnp.where(x > 0, 1.0 * (root(x) > 1), x), donate_argnums=0)
    report = failure(step, jnp.asarray(BAD), strict=True, keep_inputs=False).report
    assert report.origin is None and "is not known, as its inputs are gone" in report.notes[0]
