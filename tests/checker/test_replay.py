"""What the replay costs: executables, memory, and operations in a long loop."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import stablenum as sn
from stablenum._replay import search, tags
from stablenum._replay.host import control, kernels, operations
from stablenum._replay.host.operations import HostOperations
from stablenum._replay.replay import Options
from tests.support import blamed, compilations, failure, four_devices, mesh


def root(x):
    return jnp.sqrt(x)  # guilty


@pytest.fixture
def runs(monkeypatch):
    made, go = [], HostOperations.go
    monkeypatch.setattr(HostOperations, "go", lambda self: made.append(self) or go(self))
    return made


@pytest.fixture
def host_only(monkeypatch):
    monkeypatch.setattr(search.OriginSearch, "_compiled", lambda self: pytest.fail("It was compiled whole."))


def deep_loss(gates, x):
    for i, gate in enumerate(gates):
        with jax.named_scope(f"layer_{i}"):
            x = jnp.tanh(x + root(gate))
    return x.sum()


@pytest.mark.slow
@pytest.mark.parametrize("mapped", [False, pytest.param(True, marks=four_devices)])
def test_a_deeper_model_compiles_no_more(mapped, host_only):
    counts, step = [], jax.grad(deep_loss)
    if mapped:
        step = jax.shard_map(step, mesh=mesh(), in_specs=P("data"), out_specs=P("data"))
    for depth in (3, 12):
        kernels._shared.cache_clear()
        gates = [np.float32([1, 1, i != 1, 1] * 2) for i in range(depth)]
        with compilations() as compiled:
            origin = blamed(step, gates, np.zeros(8, np.float32))
        assert (origin.scope, origin.cause[:23]) == ("layer_1", "derivative of sqrt at 0")
        counts.append(compiled.count("jit(kernel)"))
    assert 0 < counts[1] <= counts[0]


def _peak_bytes(monkeypatch, step, *args):
    before, peaks, record = sum(x.nbytes for x in jax.live_arrays()), [], HostOperations._record

    def measured(*given):
        peaks.append(sum(x.nbytes for x in jax.live_arrays()) - before)
        return record(*given)

    monkeypatch.setattr(HostOperations, "_record", measured)
    return failure(step, *args).report, max(peaks)


@pytest.mark.parametrize(("coarse", "most"), [(False, 3), (True, 2)])
def test_the_replay_holds_only_the_arrays_in_use(coarse, most, monkeypatch, host_only):
    def step(x):
        outs = [root(x)]
        for _ in range(10):
            outs.append(jnp.sin(outs[-1]))
        return outs

    monkeypatch.setattr(search, "Options", functools.partial(Options, coarse=coarse))
    x = jnp.ones(1 << 16).at[5].set(-1)
    report, peak = _peak_bytes(monkeypatch, step, x)
    assert report.origin.index == (5,) and len(report.outputs) == 11
    assert peak < (most + 0.1) * x.nbytes  # An operand, its tags and a result. The real outputs have gone.


def test_what_a_bad_loss_spoils_whole_is_not_computed(monkeypatch, host_only):
    def step(w, count):
        return jnp.cos(w * root(count)) @ w.T

    applied, apply = [], HostOperations.apply
    monkeypatch.setattr(HostOperations, "apply", lambda *args: applied.append(args[1].name) or apply(*args))
    blamed(step, jnp.ones((3, 2)), jnp.float32(-1))
    assert "sqrt" in applied and not {"mul", "cos", "dot_general"} & set(applied)


def test_an_earlier_fault_outranks_one_that_spoils_everything():
    def step(x, scale):
        early = root(x)
        return (early * jnp.log(scale))[1]

    blamed(step, jnp.array([1.0, -1.0]), jnp.float32(-1))


def test_an_array_too_large_to_number_at_first_still_gives_its_element(monkeypatch, host_only):
    monkeypatch.setattr(operations, "_MOST_NUMBERED", 2)
    assert blamed(lambda x: root(x)[2:], jnp.array([-1.0, -2.0, 4.0, -7.0])).index == (3,)


def _count_down(x, trips):
    return lax.fori_loop(0, trips, lambda i, total: 0.5 * total + root(x - i), 0.0)


@pytest.mark.parametrize("static", [False, True], ids=["while", "scan"])
def test_a_loop_runs_compiled_up_to_the_iteration_that_goes_bad(static, runs, host_only):
    step = jax.jit(_count_down, static_argnums=(1,) if static else ())
    assert blamed(step, 9_999_997.0, 10_000_000).iteration == (9_999_998,)
    assert max(len(run.events) for run in runs) < 100


@pytest.mark.parametrize("short", [True, False])
def test_a_fault_that_stays_in_a_long_loop(short, runs, monkeypatch):
    """A short step is compiled whole, which is exact. A long one skips ahead, and says so."""
    monkeypatch.setattr(control, "LONG_RUN", 10**9)
    if not short:
        monkeypatch.setattr(control, "SHORT_STEP", 0)
        monkeypatch.setattr(search, "SHORT_STEP", 0)
    report = failure(functools.partial(_count_down, trips=1_000_000), 40.0).report
    assert (report.origin.primitive, report.origin.iteration) == ("sqrt", (41,))
    assert ["skipped iterations" in note for note in report.notes] == [True] * (not short)
    assert max(len(run.events) for run in runs) < 3000


def test_skipped_iterations_keep_the_tags_of_what_they_stack(monkeypatch, host_only):
    monkeypatch.setattr(control, "SHORT_STEP", 0)
    monkeypatch.setattr(search, "SHORT_STEP", 0)

    def step(xs):
        return lax.scan(lambda total, x: (total + root(x), 2 * total), jnp.zeros(2), xs)[1][150]

    origin = failure(step, jnp.ones((200, 2)).at[20, 1].set(-1)).report.origin
    assert (origin.iteration, origin.index) == ((20,), (1,))


def test_a_late_masked_fault_and_a_late_watch_are_found_in_a_long_loop(host_only):
    def step(xs):
        def body(total, x):
            safe = jnp.where(x > 0, jnp.log(x), 0.0)
            return total + safe + (sn.watch(1 / (x - 3), "pole") > 0), None

        return lax.scan(body, 0.0, xs)[0]

    report = sn.diagnose(step, jnp.ones(50_000).at[30_000].set(-1).at[40_000].set(3))
    assert [(o.primitive, o.iteration) for o in (*report.masked, *report.origins)] == [
        ("log", (30_000,)),
        ("div", (40_000,)),
    ]


def test_a_loop_too_long_for_the_tags_still_gives_the_line_and_says_so(monkeypatch):
    def unsuited(self):
        raise operations.Unsuited

    monkeypatch.setattr(search.OriginSearch, "_from_host", unsuited)
    monkeypatch.setattr(tags, "LAST", 62)
    jax.clear_caches()
    try:
        xs = jnp.ones(60).at[50].set(-1)
        report = failure(lambda xs: lax.scan(lambda c, x: (c * 0.5 + root(x), None), 0.0, xs)[0], xs).report
    finally:
        jax.clear_caches()
    assert (report.origin.primitive, report.origin.iteration) == ("sqrt", (50,))
    assert "too long" in report.notes[0]


@four_devices
def test_shards_that_take_different_branches():
    @functools.partial(jax.shard_map, mesh=mesh(), in_specs=P("data"), out_specs=P("data"))
    def f(x):
        return lax.cond(x[0] < -1, root, jnp.sin, x)

    assert blamed(f, jnp.array([1.0, -0.5, -2.0, 4.0])).shard == {"data": 2}


def test_an_infinity_that_stands_in_for_a_nan_stays_an_infinity(driver):
    def step(x):
        y = jnp.sqrt(x)
        return jnp.log(1 / jnp.where(jnp.isnan(y), jnp.inf, y) + x + 1)  # guilty

    assert blamed(step, -jnp.ones(2)).cause == "log of 0"


def test_a_long_loop_does_not_compile_what_nothing_reads(monkeypatch):
    def step(xs):
        def body(carry, x):
            total, relay, _ = carry
            return (total + relay, root(x), jnp.cosh(total)), jnp.sinh(x)

        return lax.scan(body, (0.0, 0.0, 0.0), xs)[0][0]

    loops, skip = [], control.HostReplay._skip
    monkeypatch.setattr(control.HostReplay, "_skip", lambda *args: loops.append(args[1]) or skip(*args))
    assert blamed(step, jnp.ones(50).at[48].set(-1)).iteration == (48,)
    assert loops[0].needed == (True, True, False, False)
