import functools
import socket

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import stablenum as sn
from stablenum._replay.host.operations import HostOperations
from tests.checker import killed_hosts
from tests.support import ROOT, assert_close, blamed, failure, finish, four_devices, mesh, start_python

X = jnp.ones((8, 4)).at[5, 3].set(-1)


def step(w, x):
    def loss(w):
        hidden = jnp.sqrt(x) * w  # guilty
        return jnp.mean(jnp.tanh(hidden) @ jnp.ones((4, 2)))

    return w - jax.grad(loss)(w)


@four_devices
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_jit(kind, driver):
    with jax.set_mesh(mesh(kind=kind)):
        w, x = jax.device_put((jnp.ones(4), X), (P(), P("data")))
        healthy = sn.guard(jax.jit(step))(w, abs(x))
        assert healthy.sharding == jax.jit(step)(w, abs(x)).sharding
        origin = blamed(jax.jit(step), w, x)
    assert (origin.index, origin.shard) == ((5, 3), {"data": 2})


@four_devices
def test_a_bad_argument_names_its_shard():
    x = jax.device_put(jnp.sqrt(X), NamedSharding(mesh((2, 2), ("data", "model")), P("data", "model")))
    assert failure(jnp.sum, x).report.origin.shard == {"data": 1, "model": 1}


@four_devices
def test_the_replay_keeps_the_batch_sharded(monkeypatch):
    shards, apply = [], HostOperations.apply

    def spy(self, node, values):
        outs = apply(self, node, values)
        shards.extend(x.sharding.shard_shape(x.shape) for x in outs if node.name in ("sqrt", "tanh"))
        return outs

    monkeypatch.setattr(HostOperations, "apply", spy)
    blamed(jax.jit(step, in_shardings=(None, NamedSharding(mesh(), P("data")))), jnp.ones(4), X)
    assert set(shards) == {(2, 4)}


COLLECTIVES = {
    "psum": lambda x: lax.psum(x, "data") + 0 * x,
    "pmax": lambda x: lax.pmax(jnp.where(jnp.isnan(x), 0, x), "data") + x,
    "ppermute": lambda x: lax.ppermute(x, "data", [(0, 1), (2, 3), (3, 0)]),
    "all_gather": lambda x: lax.all_gather(x, "data", tiled=True)[4:6],
    "all_to_all": lambda x: lax.all_to_all(x, "data", 1, 0, tiled=True),
    "psum_scatter": lambda x: lax.psum_scatter(x, "data", scatter_dimension=1, tiled=True),
}


@four_devices
@pytest.mark.parametrize("name", COLLECTIVES)
def test_collectives_under_shard_map(name, driver):
    @functools.partial(jax.shard_map, mesh=mesh(), in_specs=P("data"), out_specs=P("data"))
    def f(x):
        return COLLECTIVES[name](jnp.sqrt(x))  # guilty

    origin = blamed(f, X)
    assert (origin.shard, origin.index, origin.shape) == ({"data": 2}, (1, 3), (2, 4))


@four_devices
def test_shards_that_loop_for_different_lengths(driver):
    @functools.partial(jax.shard_map, mesh=mesh((2, 2), ("a", "b")), in_specs=P(("a", "b")), out_specs=P())
    def f(x):
        halved = lax.while_loop(lambda c: c[0] > 1, lambda c: c / 2, x)

        def add(total, y):
            return total + jnp.log(halved - y), None  # guilty

        sums = lax.scan(add, 0 * x, jnp.array([0.1, 0.6]))[0]
        return lax.pmean(sums, ("a", "b"))

    origin = blamed(f, jnp.array([1.0, 64.0, 17.0, 4.0]))
    assert (origin.shard, origin.iteration) == ({"a": 1, "b": 0}, (1,))


@four_devices
def test_pmap_with_a_static_argument_and_a_watch(driver):
    @functools.partial(jax.pmap, axis_name="replica", static_broadcasted_argnums=1)
    def f(x, copies):
        y = sn.watch(jnp.sqrt(x), "roots")  # guilty
        return lax.psum(jnp.tile(y > 0, copies), "replica")

    assert_close(sn.guard(f)(abs(X[4:]), 2), f(abs(X[4:]), 2))
    assert blamed(f, X[4:], 2).shard == {"replica": 1}


def start_two_hosts(script, folder):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return [start_python(ROOT / "tests/checker" / script, port, i, folder, devices=2) for i in range(2)]


@pytest.mark.slow
def test_a_run_on_two_processes_that_is_killed_in_the_search_leaves_its_inputs(tmp_path):
    first, second = start_two_hosts("killed_hosts.py", tmp_path)
    with first, second:
        try:
            assert all("searching\n" in iter(process.stdout.readline, "") for process in (first, second))
        finally:
            first.kill(), second.kill()
        assert "step 3 went bad in out" in first.stderr.read()
    shown = finish(start_python("-m", "stablenum", "show", tmp_path, devices=3))
    assert "never ended" in shown and "batch/x" in shown
    (w, batch), _ = sn.load_dump(tmp_path).inputs
    assert_close(w, jnp.full(8, 3.0))
    assert sn.diagnose(killed_hosts.step, w, batch).origin.index == (6,)


@pytest.mark.slow
def test_two_processes_fail_at_the_same_step_with_the_same_origin(tmp_path):
    processes = start_two_hosts("two_hosts.py", tmp_path)
    try:
        results = [[line for line in finish(p).splitlines() if line.startswith("lag")] for p in processes]
    finally:
        for process in processes:
            process.kill()
    assert results[0] == results[1] == [f"lag {lag}: step 3 log (6,) {{'data': 3}} (6,)" for lag in (0, 2)]
    assert sn.load_dump(tmp_path).arrays["args/1"].tolist() == [1, 1, 1, 1, 1, 1, -1, 1]
