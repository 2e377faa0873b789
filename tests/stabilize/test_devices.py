"""A repair on a mesh: one shard holds a limit, one a point with no derivative, one a discarded NaN."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import stablenum as sn
from tests.stabilize.support import AXIS, flat_norm, gradient, norm, third
from tests.support import assert_close, four_devices, mesh, quick_jit

W = np.float32([1, -2, 3])
ROWS = np.float32([W, W + 1, [np.nan, 0, 0], [0.5, 1, 4]])


def local(w, rows, turn=third, size=norm):
    is_kept = ~jnp.isnan(rows[:, :1])
    terms = turn(w - rows) * AXIS + size(w + 1 - rows, axis=-1)[:, None]
    return jnp.where(is_kept, terms, 0).sum()


def expected():
    def turn(v):
        return jnp.concatenate([v[:1] / 3, third(v[1:])])

    return jax.grad(local)(W, np.delete(ROWS, 2, 0), turn, flat_norm)


@pytest.mark.slow
@four_devices
@pytest.mark.parametrize("style", ["shard_map", "inside shard_map", "explicit"])
def test_sharded(style):
    def mapped(w, x):
        return lax.psum(local(w, x), "data")

    over = functools.partial(jax.shard_map, in_specs=(P(), P("data")), out_specs=P())
    want = expected()
    with jax.set_mesh(mesh(kind=AxisType.Explicit)):
        styles = {
            "shard_map": jax.grad(sn.stabilize(over(mapped))),
            "inside shard_map": over(jax.grad(sn.stabilize(mapped))),
        }
        got = quick_jit(styles.get(style, jax.grad(sn.stabilize(local))))(W, jax.device_put(ROWS, P("data")))
    assert_close(got, want, 1e-3)


@pytest.mark.slow
@four_devices
@pytest.mark.parametrize("term", [third, lambda y: jnp.where(y >= 0, y / 3, jnp.exp(y + 100))])
def test_an_unreduced_gradient_stays_unreduced(term):
    x = np.arange(24, dtype=np.float32).reshape(8, 3)
    with jax.set_mesh(mesh(kind=AxisType.Explicit)):
        w = jax.device_put(np.zeros((3, 2), np.float32), P(reduced={"data"}))
        got = gradient(lambda w, x: term(x @ (2 * w)).sum(), w, jax.device_put(x, P("data")))
        assert jax.typeof(got).sharding.spec.unreduced == {"data"}
        assert_close(jax.reshard(got, P()), np.repeat(x.sum(0)[:, None], 2, 1) * 2 / 3, 1e-3)


@pytest.mark.slow
@four_devices
def test_each_shard_moves_its_own_way():
    """Were all to move alike, the differences from the mean would stay 0."""

    def loss(x):
        return lax.psum((third(x - lax.pmean(x, "data")) * lax.axis_index("data")).sum(), "data")

    with jax.set_mesh(mesh(kind=AxisType.Explicit)):
        step = jax.shard_map(jax.grad(sn.stabilize(loss)), in_specs=P("data"), out_specs=P("data"))
        got = quick_jit(step)(jax.device_put(np.ones((4, 2), np.float32), P("data")))
    assert_close(got, np.repeat((np.arange(4.0)[:, None] - 1.5) / 3, 2, 1), 1e-3)
