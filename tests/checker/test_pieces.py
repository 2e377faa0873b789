"""The replay of a long step, which is compiled in pieces."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from stablenum._jaxpr.pieces import Piecewise

from stablenum._checker import inquiry
from stablenum._jaxpr import pieces
from tests.support import assert_close, blamed, four_devices, mesh

HERE = jnp.zeros(()).sharding
TABLE = np.arange(4, dtype=np.float32)


@pytest.fixture(autouse=True)
def short_pieces(monkeypatch):
    monkeypatch.setattr(inquiry, "_MOST_WHOLE", 0)
    monkeypatch.setattr(pieces, "_SHORTEST", 2)
    monkeypatch.setattr(pieces, "_LONGEST", 8)


@pytest.fixture
def plans(monkeypatch):
    made, plan = [], Piecewise._plan
    monkeypatch.setattr(Piecewise, "_plan", lambda *args: made.append(plan(*args)) or made[-1])
    return made


def layers(xp, depth, x, count):
    for i in range(depth):
        x, count = xp.tanh(x[::-1] * 1.5) + TABLE, (count * 3 + i) % 1001
    return {"x": x, "count": count, "constant": 2.0}


def test_a_deeper_function_compiles_no_more_pieces(plans):
    x, count = np.linspace(0, 1, 4, dtype=np.float32), np.int32(1)
    for depth in (10, 100):
        got = Piecewise(layers, (0, 1), HERE)(jnp, depth, x, count)
        assert_close(got, layers(np, depth, x, count))
    shallow, deep = ({piece.executable for piece in plan.pieces} for plan in plans)
    assert len(deep) == len(shallow) < len(plans[0].pieces)


@pytest.mark.parametrize(
    "layer",
    [
        lambda xp, x, y, i: (x * (1 + i / 8), y),
        lambda xp, x, y, i: (x - y if i % 3 else y - x, x),
        lambda xp, x, y, i: (xp.cumsum(x, int(i % 3 == 0)) / 2, y),
    ],
    ids=["literals", "wiring", "parameters"],
)
def test_pieces_that_look_alike_are_not_confused(layer):
    def run(xp, x, y):
        for i in range(24):
            x, y = layer(xp, x, y, i)
        return x

    x = np.arange(4, dtype=np.float32).reshape(2, 2)
    assert_close(Piecewise(run, (0,), HERE)(jnp, x, x.T + 1), run(np, x, x.T + 1))


def deep_loss(gates, x):
    for i, gate in enumerate(gates):
        with jax.named_scope(f"layer_{i}"):
            x = jnp.tanh(x + jnp.sqrt(gate))  # guilty
    return x.sum()


@pytest.mark.parametrize("layer", [3, 9])
def test_layers_that_share_an_executable_are_told_apart(layer, plans):
    gates = [jnp.ones(4).at[2].set(i != layer) for i in range(12)]
    origin = blamed(jax.grad(deep_loss), gates, jnp.zeros(4))
    assert (origin.scope, origin.index, origin.cause) == (f"layer_{layer}", (2,), "derivative of sqrt at 0")
    assert len({piece.executable for piece in plans[0].pieces}) < len(plans[0].pieces) / 2


@four_devices
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_step_is_replayed_whole(kind, plans):
    gate = jax.device_put(TABLE - 1, NamedSharding(mesh(kind=kind), PartitionSpec("data")))
    assert blamed(deep_loss, [gate], 0.0).shard == {"data": 0}
    assert not plans


@four_devices
def test_the_pieces_run_on_the_device_of_the_step(plans):
    gates, x = jax.device_put(([TABLE - 1] * 3, TABLE), jax.devices()[2])
    assert blamed(deep_loss, gates, x).index == (0,) and plans
