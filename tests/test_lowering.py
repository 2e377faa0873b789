"""The checker, `stabilize` and the optimizers lower for every platform with no host callback."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

import stablenum as sn
from stablenum._guard.measure import check_outputs

TX = optax.chain(
    sn.record_health("grads"),
    sn.skip_nonfinite(
        optax.MultiSteps(optax.chain(sn.safe_clip_by_global_norm(1.0), optax.adam(0.1)), 2), patience=1
    ),
    sn.skip_spikes(optax.identity()),
    sn.zero_nonfinite(),
)


def loss(w, x):
    def layer(h, _):
        return jnp.sqrt(sn.watch(h @ w, "hidden")), None

    return jax.lax.scan(layer, x, length=2)[0].mean()


def train(w, x):
    updates, state = TX.update(jax.grad(sn.stabilize(loss))(w, x), TX.init(w))
    return w + updates, sn.health(state)


FUNCTIONS = {
    "optimizers and stabilize": train,
    "guard's check": lambda w, x: check_outputs((0, 1), [w, x]),
    "checked, with both passes of the replay": sn.checked(jax.grad(loss), locate=True),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("devices", [1, 8])
def test_lowering(name, devices):
    rows = (
        NamedSharding(AbstractMesh((devices,), ("data",), (AxisType.Auto,)), PartitionSpec("data"))
        if devices > 1
        else None
    )
    shapes = jax.ShapeDtypeStruct((4, 4), "float32"), jax.ShapeDtypeStruct((16, 4), "float32", sharding=rows)
    flat = jax.jit(lambda *args: jax.tree.leaves(FUNCTIONS[name](*args)))
    exported = jax.export.export(flat, platforms=["cpu", "cuda", "tpu"])(*shapes)
    assert exported.nr_devices == devices and not re.search(
        r"custom_call @\w*callback", exported.mlir_module()
    )
    assert not exported.ordered_effects and not exported.unordered_effects
