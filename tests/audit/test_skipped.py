"""Steps that drop a bad gradient, and so never give a NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType

import stablenum as sn
from tests.audit.support import assert_clean, audited, normal
from tests.support import all_finite, four_devices, mesh

X, W, SGD = normal(4, 3), 2 + normal(3) ** 2, optax.sgd(0.1)
BY_HAND = optax.stateless(lambda g, _: jnp.where(jnp.isfinite(optax.tree.norm(g)), -g, 0))


def length(w, x):
    return jnp.linalg.norm(x * w, axis=1).mean()  # guilty


def training(loss, tx):
    def step(w, opt_state, x):
        updates, opt_state = tx.update(jax.grad(loss)(w, x), opt_state, w)
        return w + updates, opt_state

    return jax.jit(step), W, tx.init(W)


@pytest.mark.parametrize(
    "tx",
    [sn.skip_spikes(SGD), optax.apply_if_finite(SGD, 5), optax.zero_nans(), BY_HAND],
    ids=["skip_spikes", "apply_if_finite", "zero_nans", "by hand"],
)
def test_a_nan_gradient_that_is_dropped_is_a_finding(tx):
    step, *state = training(length, tx)
    (finding,) = audited(step, *state, X).findings
    w, _, x = finding.inputs[0]
    assert finding.origin.source.endswith("# guilty") and finding.trigger.endswith("of x is all zeros")
    assert np.isnan(jax.grad(length)(w, x)).any() and all_finite(step(*finding.inputs[0]))


@four_devices
@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_under_set_mesh(kind):
    with jax.set_mesh(mesh(kind=kind)):
        step, *state = training(length, sn.skip_nonfinite(SGD))
        (finding,) = audited(step, *jax.device_put(state, jax.P()), jax.device_put(X, jax.P("data"))).findings
    assert finding.origin.source.endswith("# guilty") and finding.inputs[0][2].sharding.spec[0] == "data"


def test_with_nnx_objects():
    @nnx.jit
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: length(1, model(x)))(model))

    model = nnx.Linear(3, 2, use_bias=False, rngs=nnx.Rngs(0))
    (finding,) = audited(step, model, nnx.Optimizer(model, sn.skip_nonfinite(SGD), wrt=nnx.Param), X).findings
    assert finding.origin.source.endswith("# guilty") and isinstance(finding.inputs[0][0], nnx.Linear)


@pytest.mark.parametrize("scale", [2e3, 1e6], ids=["after growth", "in the example"])
def test_a_scaled_gradient_may_overflow(scale):
    def loss(w, x):
        return scale * (x.astype(jnp.float16) * w.astype(jnp.float16)).astype(jnp.float32).sum()

    step, *state = training(loss, sn.skip_nonfinite(SGD))
    assert not all_finite(jax.grad(loss)(W, 30 * X))
    assert bool(assert_clean(step, *state, X).notes) == (scale == 1e6)


def test_an_example_whose_gradient_is_dropped_is_a_finding_and_the_search_goes_on():
    step, *state = training(length, sn.skip_nonfinite(SGD))
    result = audited(step, *state, X * np.float32([[0], [1], [1], [1]]))
    assert "example itself" in result.findings[0].trigger and result.complete and result.runs > 1
