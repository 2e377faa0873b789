"""The transformations under what XLA does on a GPU or a TPU, as far as a CPU can show it."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import stablenum as sn
from tests.ops.platforms import eliding_jit, without_flushing

TOO_BIG_FOR_FLOAT16 = np.float32([1e6, 1])


def first_update(tx, gradient):
    updates, state = tx.update(gradient, tx.init(gradient), gradient)
    return updates, sn.health(state)


@pytest.mark.parametrize(
    ("tx", "key", "want"),
    [
        (sn.skip_nonfinite(optax.identity()), "skip_nonfinite/total_skips", [0, 0]),
        (sn.zero_nonfinite(), "zero_nonfinite/last_zeroed", [0, 1]),
        (sn.record_health("grads"), "grads/nonfinite", [np.inf, 1]),
    ],
    ids=["skip_nonfinite", "zero_nonfinite", "record_health"],
)
def test_a_float16_overflow_is_seen_when_casts_are_elided(tx, key, want):
    updates, metrics = eliding_jit(lambda x: first_update(tx, x.astype("float16")))(TOO_BIG_FOR_FLOAT16)
    assert (updates.tolist(), metrics[key]) == (want, 1)


def test_a_float16_state_that_overflows_is_skipped_when_casts_are_elided():
    tx = sn.skip_nonfinite(optax.scale_by_adam(mu_dtype=jnp.float16))
    _, metrics = eliding_jit(lambda x: first_update(tx, x))(TOO_BIG_FOR_FLOAT16)
    assert metrics["skip_nonfinite/total_skips"] == 1


def test_clipping_does_not_hide_a_float16_overflow_when_casts_are_elided():
    tx = sn.safe_clip_by_global_norm(1.0)
    updates, _ = eliding_jit(lambda x: first_update(tx, x.astype("float16")))(TOO_BIG_FOR_FLOAT16)
    assert not np.isfinite(updates).all()


def test_float16_subnormals_are_clipped_and_measured_exactly():
    tx = optax.chain(sn.record_health("grads"), sn.safe_clip_by_global_norm(5 * 2.0**-24))
    updates, metrics = jax.jit(lambda x: first_update(tx, x))(np.float16([6, 8]) * np.float16(2.0**-24))
    assert updates.tolist() == [3 * 2.0**-24, 4 * 2.0**-24]
    assert metrics["grads/norm"] == pytest.approx(10 * 2.0**-24, rel=1e-6)


def test_subnormals_that_are_kept_pass_the_clip():
    tx = optax.chain(sn.record_health("grads"), sn.safe_clip_by_global_norm(1.0))

    def run(x):
        updates, metrics = first_update(tx, x)
        return jnp.append(updates, metrics["grads/norm"])

    (got,) = without_flushing(run, [(np.float32([3e-40, 4e-40]),)])
    np.testing.assert_allclose(got, [3e-40, 4e-40, 5e-40], rtol=1e-4)


def test_no_float64_is_bitcast_for_a_tpu():
    inner = optax.chain(sn.safe_clip_by_global_norm(1.0), optax.sgd(0.1))
    tx = optax.chain(sn.record_health("grads"), sn.skip_spikes(inner), sn.zero_nonfinite())
    with jax.enable_x64(True):
        run = jax.jit(lambda x: first_update(tx, x))
        text = jax.export.export(run, platforms=["tpu"])(np.ones(2)).mlir_module()
    assert "f64" in text
    assert not re.findall(r"bitcast_convert.*f64", text)
