"""Every kind of step, against values that NumPy computes."""

import functools
import socket

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from jax.sharding import AxisType

import stablenum as sn
from stablenum._ranges import host, tally
from tests.support import ROOT, assert_close, compilations, finish, four_devices, mesh, start_python

X = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)


@pytest.fixture(params=["from the host", "compiled", "begun from the host"])
def loops(request, monkeypatch):
    monkeypatch.setattr(host, "MOST_TRIPS", {"from the host": 100, "compiled": 0}.get(request.param, 2))


def row_of(found, primitive):
    (row,) = [row for row in found.rows if row.primitive == primitive]
    return row


def assert_describes(row, values):
    values = abs(np.asarray(values, float)).ravel()
    exponents, counts = np.unique(np.ceil(np.log2(values[values > 0])), return_counts=True)
    assert row.largest == pytest.approx(values.max(), rel=1e-5)
    assert row.histogram == dict(zip(exponents, counts, strict=True))


def test_rows_name_their_line_scope_and_phase():
    def loss(w):
        with jax.named_scope("root"):
            return jnp.sqrt(w).sum()

    rows = sn.ranges(jax.grad(loss), np.float32([4, 1e-6])).rows
    assert {(row.file, row.line, row.scope) for row in rows} == {
        (__file__, loss.__code__.co_firstlineno + 2, "root")
    }
    assert [row.primitive for row in rows if row.phase == "forward"] == ["sqrt", "reduce_sum"]
    assert (rows[-1].phase, rows[-1].largest) == ("backward", pytest.approx(500))


@pytest.mark.parametrize("reverse", [False, True])
def test_nested_scans(loops, reverse):
    def fn(x):
        def outer(total, row):
            total, squares = lax.scan(lambda total, x: (total + x, jnp.square(x)), total, row)
            return total, squares

        return -(lax.scan(outer, 0.0, x, reverse=reverse)[1] * np.arange(8.0)[:, None])

    found = sn.ranges(fn, X)
    assert_describes(row_of(found, "square"), X * X)
    assert row_of(found, "square").iteration == np.unravel_index(abs(X).argmax(), X.shape)
    assert_describes(row_of(found, "neg"), X * X * np.arange(8.0)[:, None])
    assert_describes(row_of(found, "add"), X[:: -1 if reverse else 1].cumsum())


def test_a_while_with_a_branch(loops):
    def fn(x):
        def step(x):
            return lax.cond(x < 1e6, lambda: x * 3, lambda: jnp.sin(x))

        return -lax.while_loop(lambda x: x < 100, step, x)

    found = sn.ranges(fn, np.float32(1))
    assert_describes(row_of(found, "mul"), [3, 9, 27, 81, 243])
    assert (row_of(found, "mul").iteration, row_of(found, "neg").largest) == ((4,), 243)
    assert "sin" not in [row.primitive for row in found.rows] and "did not run" in found.notes[0]


def test_an_overflow_in_a_loop(loops):
    found = sn.ranges(lambda x: lax.scan(lambda x, _: (x * 16, None), x, length=6), np.float16([1]))
    assert [(row.largest, row.iteration, row.peak) for row in found.overflows()] == [(4096, (2,), 65536)]


def test_a_long_loop_an_empty_one_and_one_with_lanes():
    def grow(x, length):
        return lax.scan(lambda x, _: (x + 1, x), x, length=length)

    row = row_of(sn.ranges(grow, np.float32(0), length=100_000), "add")
    assert (row.largest, row.iteration) == (100_000, (99_999,))
    assert not sn.ranges(grow, np.float32(0), length=0).rows
    lanes = jax.vmap(lambda x: -lax.while_loop(lambda x: x < 10, lambda x: x * 3, x))
    assert_describes(row_of(sn.ranges(lanes, np.float32([1, 5])), "neg"), [27, 15])


@four_devices
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [jax.P("a"), jax.P("b", "a"), jax.P()])
def test_sharded_arrays(kind, spec):
    x = jax.device_put(np.float16(200 * X), jax.NamedSharding(mesh((2, 2), ("a", "b"), kind), spec))
    found = sn.ranges(lambda x: (-x, x * x), x)
    assert_describes(row_of(found, "neg"), x)
    assert [row.peak for row in found.overflows()] == [np.square(np.asarray(x, np.float32)).max()]


@four_devices
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("is_set", [False, True], ids=["no mesh set", "set_mesh"])
def test_a_data_parallel_gradient(kind, is_set):
    devices = mesh((4,), ("data",), kind)
    w, x = jax.device_put((X[0], X), tuple(jax.NamedSharding(devices, s) for s in (jax.P(), jax.P("data"))))
    with jax.set_mesh(devices if is_set else None):
        found = sn.ranges(lambda w, x: -jax.grad(lambda w: jnp.sin(x * w).sum())(w), w, x)
    assert_describes(row_of(found, "neg"), (X * np.cos(X * X[0].astype(float))).sum(0))


@four_devices
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_no_device_gets_another_s_shard(kind):
    sharding = jax.NamedSharding(mesh((2, 2), ("a", "b"), kind), jax.P("b", "a"))
    program = tally.of_array.lower(jax.device_put(X, sharding)).compile().as_text()
    assert "all-reduce" in program and "all-gather" not in program and "all-to-all" not in program


@four_devices
@pytest.mark.parametrize("check_vma", [True, False])
def test_shards_that_branch_and_loop_on_their_own(loops, check_vma):
    @functools.partial(
        jax.shard_map, mesh=mesh(), in_specs=jax.P("data"), out_specs=jax.P("data"), check_vma=check_vma
    )
    def fn(x):
        squares = lax.scan(lambda _, row: (None, jnp.square(row)), None, x)[1]
        return lax.cond(lax.axis_index("data") == 2, jnp.sin, jnp.tanh, squares)

    twice = sn.ranges(lambda x: lax.scan(lambda _, x: (None, -fn(x)), None, jnp.stack([x, 2 * x])), X)
    both = np.stack([X * X, 4 * X * X])
    assert_describes(row_of(twice, "square"), both)
    assert row_of(twice, "square").iteration == (1, abs(X).max(1).argmax() % 2)
    assert_describes(row_of(twice, "sin"), np.sin(both[:, 4:6]))


@four_devices
def test_pmap_and_nested_shard_maps():
    found = sn.ranges(jax.pmap(lambda x: jnp.sin(lax.psum(x, "i")), "i"), X[:4])
    assert row_of(found, "sin").largest == pytest.approx(abs(np.sin(X[:4].sum(0))).max())
    with jax.set_mesh(mesh((2, 2), ("a", "b"))):
        inner = jax.shard_map(
            jnp.sin, in_specs=jax.P(None, "b"), out_specs=jax.P(None, "b"), axis_names={"b"}
        )
        outer = jax.shard_map(inner, in_specs=jax.P("a"), out_specs=jax.P("a"), axis_names={"a"})
        assert_describes(row_of(sn.ranges(outer, X), "sin"), np.sin(X))


@pytest.mark.slow
def test_two_processes_get_the_same_rows():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    processes = [start_python(ROOT / "tests/ranges/two_hosts.py", port, i, devices=2) for i in range(2)]
    try:
        printed = list(map(finish, processes))
    finally:
        for process in processes:
            process.kill()
    rows = [("neg", 2.0, 1), ("mul", 14.0, 7), ("reduce_sum", 56.0, 1), ("sub", 58.0, 1)]
    assert all(f"rows {rows}" in text for text in printed)


def test_donation_static_arguments_and_guards():
    step = jax.jit(lambda x, power: x**power, donate_argnums=0, static_argnames="power")
    x = jnp.asarray(X)
    for fn in (step, sn.guard(step), functools.partial(step)):
        assert_describes(sn.ranges(fn, x, power=3).rows[0], X**3)
    assert_close(x, X)


def test_nnx_objects_stay_as_they_are_and_name_the_rows():
    model = nnx.Sequential(nnx.Linear(4, 2, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(1)))
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: model(x).sum())(model))

    before = jax.tree.leaves((model, optimizer))
    found = sn.ranges(step, model, optimizer, X)
    assert all(a is b for a, b in zip(before, jax.tree.leaves((model, optimizer)), strict=True))
    product = next(row for row in found.rows if row.primitive == "dot_general")
    assert product.scope == "model/layers/0" and found.rows[-1].after_gradient
    assert_close(product.largest, abs(X @ np.asarray(model.layers[0].kernel[...])).max())


def test_refs_stay_as_they_are():
    given, closed_over = jax.new_ref(jnp.ones(2)), jax.new_ref(jnp.ones(2))

    def fn(ref):
        ref[...] *= 3
        closed_over[...] += ref[...]
        return -closed_over[...]

    assert row_of(sn.ranges(fn, given), "neg").largest == 4
    assert given[...].tolist() == closed_over[...].tolist() == [1, 1]


def test_side_effects_happen_once_and_assertions_not_at_all():
    calls = []

    def fn(x):
        chex.assert_tree_all_finite(x)
        jax.debug.callback(calls.append, x, ordered=True)
        return -jax.pure_callback(lambda x: calls.append(x) or 2 * x, jax.typeof(x), x)

    found = sn.ranges(fn, X)
    jax.effects_barrier()
    assert len(calls) == 2 and "pure_callback" in found.notes[-1]
    assert_describes(row_of(found, "neg"), 2 * X)


def test_it_runs_under_debug_nans():
    with jax.debug_nans(True):
        assert "NaN" in sn.ranges(jnp.log, X).notes[0]


def test_layers_share_their_executables():
    def count(depth, width):
        x = np.ones((width, width), np.float32) / 8
        with compilations() as seen:
            found = sn.ranges(lambda x: functools.reduce(lambda h, _: jnp.tanh(h @ x), range(depth), x), x)
        assert len(found.rows) == 2 * depth
        return len(seen)

    assert count(30, 11) == count(2, 13) > 0


def test_what_cannot_be_measured_is_refused():
    with pytest.raises(TypeError, match="Pass it uncalled"):
        sn.ranges(X)
    with pytest.raises(TypeError, match=r"needs a trace.*TracerBoolConversionError"):
        sn.ranges(lambda x: x if x.sum() > 0 else -x, X)
    with pytest.raises(TypeError, match="Pass real arrays"):
        sn.ranges(jnp.sin, jax.ShapeDtypeStruct((2,), np.float32))
    for inside in (lambda x: sn.ranges(jnp.sin, x), lambda x: sn.ranges(lambda: jnp.sin(x))):
        with pytest.raises(TypeError, match="Put it outermost"):
            jax.jit(inside)(X)
