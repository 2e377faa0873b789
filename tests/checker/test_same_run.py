"""A guarded step cannot be told from the bare one until it fails."""

import copy
import dataclasses
import functools
import itertools
import pickle
import random

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental.layout import Format, Layout
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import stablenum as sn
from tests.support import blamed, mesh

ROWS, WHOLE = (NamedSharding(mesh((jax.device_count(),)), spec) for spec in (P("data"), P()))
ON_HOST = ROWS.with_memory_kind("pinned_host")
BY_COLUMN = Format(Layout((1, 0)), WHOLE)
SHAPE = (jax.device_count(), 3)
untraced = functools.partial(pytest.warns, UserWarning, match="cannot be traced")


def update(state, x, watch):
    hidden = jnp.sqrt(jax.device_put(x, jax.memory.Space.Device))  # guilty
    hidden = sn.watch(hidden, "hidden") if watch else hidden
    return {"w": 0.5 * jax.device_put(state["w"], jax.memory.Space.Device) + hidden, "unread": hidden}


class Counter(nnx.Module):
    def __init__(self):
        self.total, self.calls = nnx.Variable(jnp.zeros(SHAPE)), 0


def count(counter, x, watch):
    counter.total[...] = update({"w": counter.total[...]}, x, watch)["w"] + counter.calls
    counter.calls = min(counter.calls + 1, 2)
    if counter.calls == 2:
        counter.latest = nnx.Variable(x + 1)
    return counter


def fresh(place=None):
    state = {"w": jnp.ones(SHAPE), "unread": jnp.ones(SHAPE)}
    return jax.device_put(state, place) if place else state


def _jit(fn, donates, **options):
    return jax.jit(fn, donate_argnums=(0,) if donates else (), **options)


# Each takes a function of (state, x) and whether to donate. It returns the step and its first state.
KINDS = {
    "jit": lambda f, d: (_jit(f, d), fresh()),
    "keep_unused": lambda f, d: (_jit(f, d, keep_unused=True), fresh()),
    "other_device": lambda f, d: (_jit(f, d), fresh(jax.devices()[-1])),
    "sharded": lambda f, d: (_jit(f, d, in_shardings=ROWS, out_shardings=ROWS), fresh()),
    "offloaded": lambda f, d: (_jit(f, d, out_shardings=ON_HOST), fresh(ON_HOST)),
    "layout": lambda f, d: (
        _jit(f, d, in_shardings=(BY_COLUMN, None), out_shardings=BY_COLUMN),
        fresh(BY_COLUMN),
    ),
    "options": lambda f, d: (_jit(f, d, compiler_options={"xla_embed_ir_in_executable": True}), fresh()),
    "partial": lambda f, d: (
        functools.partial(_jit(lambda s, x, k: f(s, x * k), d, static_argnames="k"), k=2),
        fresh(),
    ),
    "pmap": lambda f, d: (jax.pmap(f, donate_argnums=(0,) if d else ()), fresh(ROWS)),
    "filter_jit": lambda f, d: (eqx.filter_jit(f, donate="all" if d else "none"), fresh()),
    "nnx": lambda f, d: (nnx.jit(f, donate_argnums=(0,) if d else ()), Counter()),
}


def build(kind, donates, watch):
    traces = []

    def fn(state, x):
        traces.append(1)
        return (count if kind == "nnx" else update)(state, x, watch)

    return *KINDS[kind](fn, donates), traces


def observe(kind, donates, watch, wrap, seed):
    """Runs four calls, and returns all that a program could notice."""
    step, state, traces = build(kind, donates, watch)
    step, rng, given, seen = wrap(step), np.random.default_rng(seed), [], []
    for _ in range(4):
        x = rng.uniform(1, 2, SHAPE).astype(np.float32)
        given += jax.tree.leaves(state)
        new = step(state, x if rng.random() < 0.5 else jnp.asarray(x))
        leaves, treedef = jax.tree.flatten(new)
        # A view of an array would keep it from being donated.
        values = [jax.jit(jnp.copy)(x).tolist() for x in leaves]
        seen.append((new is state, treedef, values, [(x.format, x.committed, x.weak_type) for x in leaves]))
        state = new
    getattr(step, "flush", int)()
    return seen, [x.is_deleted() for x in given], len(traces)


CASES = [*itertools.product(KINDS, (False, True), (False, True))]


@pytest.mark.filterwarnings("ignore:Some donated buffers")
@pytest.mark.parametrize(("kind", "donates", "watch"), CASES)
def test_results_placement_live_buffers_and_python_state(kind, donates, watch):
    seed = CASES.index((kind, donates, watch))
    options = random.Random(seed).choice([{}, {"lag": 2}, {"keep_inputs": False}])
    seen, deleted, traces = observe(kind, donates, watch, lambda f: f, seed)
    # A guard that keeps the inputs does not let the step have them.
    want = seen, [gone and "keep_inputs" in options for gone in deleted], traces
    assert observe(kind, donates, watch, functools.partial(sn.guard, **options), seed) == want


@pytest.mark.filterwarnings("ignore:Some donated buffers")
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_gets_an_origin_and_keeps_its_inputs(kind):
    step, state, _ = build(kind, donates=True, watch=False)
    before = jax.tree.structure(state)
    blamed(step, state, -np.ones(SHAPE, np.float32))
    assert jax.tree.structure(state) == before and all(np.isfinite(x).all() for x in jax.tree.leaves(state))


@pytest.mark.parametrize("watch", [False, True])
@pytest.mark.parametrize("kind", ["offloaded", "layout", "options", "nnx"])
def test_checked_is_the_same_run_too(kind, watch):
    def wrap(step):
        return lambda *args: sn.checked(step)(*args)[1]

    assert observe(kind, False, watch, wrap, 0)[0] == observe(kind, False, watch, lambda f: f, 0)[0]


@pytest.mark.parametrize("kind", ["offloaded", "layout", "options"])
def test_checked_locates_in_each(kind):
    step, state, _ = build(kind, donates=True, watch=False)
    status, _ = sn.checked(step, locate=True)(state, -jnp.ones(SHAPE))
    assert status.report().origin.source.endswith("# guilty")


@pytest.mark.parametrize("watch", [False, True])
@pytest.mark.parametrize("kind", ["sharded", "offloaded", "partial", "filter_jit", "pmap"])
def test_ahead_of_time(kind, watch):
    (step, state, _), (bare, same, _) = (build(kind, kind != "filter_jit", watch) for _ in range(2))
    x = np.ones(SHAPE, np.float32)
    compiled = sn.guard(step).lower(state, x).compile()
    jax.tree.map(np.testing.assert_array_equal, out := compiled(state, x), want := bare(same, x))
    assert out["w"].sharding.is_equivalent_to(want["w"].sharding, 2)
    assert not state["w"].is_deleted()
    with pytest.raises(sn.NonFiniteError, match="guilty"):
        compiled(build(kind, False, False)[1], -x)


def test_the_stages_have_the_attributes_of_jax():
    guarded, x = (
        sn.guard(jax.jit(lambda n, x: jnp.log(x)[:n], static_argnums=0)),
        jax.ShapeDtypeStruct((3,), "float32"),
    )
    assert guarded.eval_shape(2, x).shape == (2,) and "log" in str(guarded.trace(2, x).jaxpr)
    compiled = guarded.trace(2, x).lower().compile()
    assert compiled.cost_analysis() and compiled(np.ones(3, np.float32)).tolist() == [0, 0]
    with pytest.raises(sn.NonFiniteError, match="log of 0"):
        compiled(np.zeros(3, np.float32))
    with pytest.raises(TypeError, match="compiled"):
        compiled(np.ones(4, np.float32))


def test_an_executable_with_no_trace_is_checked_and_says_how_to_get_the_origin():
    x = jnp.ones(3)
    compiled = jax.jit(jnp.log, donate_argnums=0).lower(x).compile()
    guarded, bad = sn.guard(compiled), -x
    with untraced():
        guarded(x)
    with pytest.raises(sn.NonFiniteError, match=r"lower\(...\).compile"):
        guarded(bad)
    assert not x.is_deleted() and not bad.is_deleted()
    assert not sn.checked(compiled)(bad)[0].ok


@dataclasses.dataclass
class Settings:
    rate: float


class Holder:
    def __init__(self, held):
        self.held = held

    def step(self, x):
        return x + READERS[type(self.held)](self.held)


@dataclasses.dataclass(frozen=True)
class Frozen:
    held: object


READERS = {
    type(iter([])): next,
    np.random.Generator: lambda rng: rng.random(),
    random.Random: lambda rng: rng.random(),
    list: list.pop,
    Settings: lambda settings: settings.rate,
    np.ndarray: lambda x: x[0],
}
SOURCES = {
    "iterator": (lambda: iter([1.0, 2.0, 3.0]), None),
    "generator": (lambda: np.random.default_rng(0), None),
    "random": (lambda: random.Random(0), None),
    "queue": (lambda: [1.0, 2.0, 3.0], None),
    "settings": (lambda: Settings(1.0), lambda settings: setattr(settings, "rate", settings.rate + 1)),
    "buffer": (lambda: np.ones(2), lambda x: x.__iadd__(1)),
}


@pytest.mark.parametrize("holder", ["argument", "self", "frozen"])
@pytest.mark.parametrize("source", SOURCES)
def test_an_object_that_can_change_is_never_frozen(source, holder):
    def run(wrap):
        make, change = SOURCES[source]
        owner = (Frozen if holder == "frozen" else Holder)(make())
        step, args = (wrap(owner.step), ()) if holder == "self" else (wrap(Holder.step), (owner,))
        return [
            (float(step(*args, jnp.ones(()))), change and change(owner.held) is None)[0] for _ in range(3)
        ]

    with untraced():
        assert run(sn.guard) == run(lambda f: f)


def test_an_object_that_stays_as_it_is_keeps_the_origin():
    class Model:
        def __init__(self):
            self.shift, self.sizes = jnp.ones(2), {"width": [2]}

        def step(self, x):
            return jnp.log(x + self.shift)  # guilty

    blamed(Model().step, -jnp.ones(2))


def test_a_trace_that_fails_leaves_nothing_behind():
    total, log = jnp.zeros(()), []

    def step(x):
        nonlocal total
        total = total + x
        log.append(total)
        return float(total)

    with untraced():
        assert sn.guard(step)(2.0) == 2
    assert log == [2]


def test_a_result_that_is_no_pytree():
    guarded = sn.guard(lambda x: Settings({"loss": jnp.log(x)}))
    with untraced():
        assert guarded(1.0).rate["loss"] == 0
    with pytest.raises(sn.NonFiniteError) as caught:
        guarded(-1.0)
    assert caught.value.report.outputs == ("out/rate/loss",)


def test_a_partial_of_a_jitted_step_reads_what_it_holds_on_every_call():
    held = [jnp.float32(2)]
    guarded = sn.guard(functools.partial(jax.jit(lambda held, x: held[0] * x), held))
    assert guarded(1.0) == 2
    held[0] = jnp.float32(3)
    assert guarded(1.0) == 3


@sn.guard(first_step=3)
def decorated(x):
    return jnp.log(x)


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_guard_can_be_copied_and_pickled(clone):
    guarded = sn.guard(update, first_step=7, ignore="unread")
    guarded(fresh(), 1.0, False)
    with pytest.raises(sn.NonFiniteError, match="guilty") as caught:
        clone(guarded)(fresh(), -1.0, False)
    assert (caught.value.step, caught.value.report.outputs) == (8, ("out/w",))
    assert clone(decorated) is decorated


@pytest.mark.parametrize("cleared", ["nothing", "guard", "step", "all"])
@pytest.mark.parametrize("jit", [jax.jit, nnx.jit])
def test_the_report_is_of_the_trace_that_ran(cleared, jit):
    functions = [jnp.log]
    step = jit(lambda model, x: functions[0](x) * model.total[...])
    guarded, model = sn.guard(step), Counter()
    guarded(model, 1.0)
    functions[0] = jnp.sqrt
    clear = {"guard": guarded.clear_cache, "step": getattr(step, "clear_cache", int), "all": jax.clear_caches}
    clear.get(cleared, int)()
    with pytest.raises(sn.NonFiniteError) as caught:
        guarded(model, -1.0)
    ran = "log" if np.isnan(step(model, 0.0)).all() else "sqrt"
    assert caught.value.report.origin.primitive == ran


def test_checked_may_close_over_a_traced_value():
    def run(w):
        return sn.checked(lambda x: jnp.log(x * w), locate=True)(jnp.ones(2))[0]

    assert jax.jit(run)(-1.0).report().origin.cause == "log of a negative number"
