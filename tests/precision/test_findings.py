"""Each kind of fault, with its line, its cause, and an error that NumPy confirms."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import stablenum as sn
from tests.precision.support import (
    HALF,
    blamed,
    distance,
    in_float64,
    normal,
    one_pass_variance,
    sound,
    training,
)

TINY = 1e-8 * (1 + abs(normal(0, 16)))


def test_cancellation_is_blamed_where_the_digits_are_lost_and_says_where_that_shows():
    def interest(rate):
        growth = jnp.exp(2 * rate)  # rounds
        return growth - 1

    found = blamed(interest, 4 * TINY)
    assert found.errors["out"] == pytest.approx(distance(interest(4 * TINY), np.expm1(8 * in_float64(TINY))))
    assert (found.origin.kind, found.origin.primitive, found.origin.wider_dtype) == (
        "cancellation",
        "exp",
        "float64",
    )
    assert "return growth - 1" in found.origin.details["Grows"] and "expm1" in found.origin.hint
    sound(lambda rate: jnp.expm1(2 * rate), TINY)


def logarithm(x):
    return jnp.log(1 + x)  # rounds


def phase(t):
    return jnp.exp(2.7j * t)  # rounds


def counts(x):
    return jax.ops.segment_sum(x, jnp.arange(len(x)) % 2, 2)  # rounds


def smoothing(y):
    kernel = jnp.exp(-((jnp.arange(40.0)[:, None] - jnp.arange(40.0)) ** 2) / 200)  # rounds
    return jnp.linalg.solve(kernel + 1e-6 * jnp.eye(40), y)  # rounds


def vanishing(x):
    return (x * 1e-4).astype(jnp.float16) * 1e4  # rounds


@pytest.mark.parametrize(
    "fn, x, kind, words",
    [
        (logarithm, TINY, "small term lost", "log1p"),
        (one_pass_variance, 4000 + normal(0, 64, 4), "cancellation", "two passes"),
        (phase, 1e7 + jnp.arange(32.0), "large argument", "a large angle"),
        (counts, jnp.ones(4000, HALF), "small term lost", "in float32"),
        (smoothing, normal(0, 40), "matrix", "ill-conditioned"),
        (vanishing, 1e-4 * normal(0, 32), "underflow", "loss scale"),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_causes(fn, x, kind, words):
    found = blamed(fn, x)
    assert found.origin.kind == kind and words in " ".join(str(found).split())


@pytest.mark.slow
def test_flaxs_layer_norm_is_told_its_option():
    x, layer = 3000 + normal(0, 32, 16), nn.LayerNorm(use_bias=False, use_scale=False)
    origin = sn.precision(jax.grad(lambda x: jnp.mean(layer.apply({}, x)[:, 0] ** 2)), x).origin
    assert origin.kind == "cancellation" and "use_fast_variance=False" in origin.hint


def test_the_figure_that_was_tried_is_that_of_the_edited_step():
    def rotated(x, dtype=HALF):
        angles = (jnp.arange(len(x)) * 0.37).astype(dtype)  # rounds
        return x * jnp.cos(angles).astype(x.dtype)

    x = normal(0, 2048, dtype=HALF)
    true, origin = in_float64(x) * np.cos(np.arange(2048) * 0.37), blamed(rotated, x).origin
    assert origin.error == pytest.approx(distance(rotated(x), true), rel=0.05)
    assert origin.wider_error == pytest.approx(distance(rotated(x, jnp.float32), true), rel=0.05)


def test_a_line_that_is_needed_with_another_is_named_with_it():
    def rotated(x):
        positions = jnp.arange(len(x)).astype(HALF)  # rounds
        angles = positions * 0.75  # rounds
        halved = x / 2
        return halved * jnp.cos(angles)

    assert len(blamed(rotated, normal(0, 2048, dtype=HALF)).origins) == 2


def test_several_faults_come_worst_first():
    def both(readings, x):
        return logarithm(x), jnp.tanh(x), one_pass_variance(readings)

    found = blamed(both, 20000 + normal(0, 64, 4), TINY)
    assert [origin.kind for origin in found.origins] == ["cancellation", "small term lost"]


def test_a_default_product_counts_only_on_its_platform():
    def curvature(x, precision=None):
        return lax.conv(x, jnp.array([[[1.0, -2, 1]]]), (1,), "VALID", precision=precision)  # rounds

    x = 300 + normal(0, 1, 1, 64)
    found = blamed(curvature, x, platform="tpu")
    true, cut = (np.diff(in_float64(each), 2) for each in (x, x.astype(HALF)))
    assert found.errors["out"] == pytest.approx(distance(cut, true), rel=1e-3)
    assert found.origin.kind == "default product" and 'precision="highest"' in found.origin.hint
    sound(curvature, x, platform="gpu")
    sound(lambda x: curvature(x, "highest"), x, platform="tpu")


def test_a_flipped_choice_is_told_from_lost_digits():
    def route(x, experts):
        scores = (x + 30).astype(HALF)  # rounds
        return experts[lax.top_k(scores, 1)[1][:, 0]]

    x = normal(0, 256, 8)
    origin = blamed(route, x, normal(1, 8, 4)).origin
    flipped = np.sum((x + 30).astype(HALF).argmax(1) != x.argmax(1))
    assert (
        origin.kind == "flipped choice" and f"{flipped} of 256 choices of top_k" in origin.details["Choice"]
    )


def test_one_leaf_that_never_moves_is_found_by_its_change():
    params = {"w": 0.01 * normal(0, 32, 8, dtype=HALF), "gain": jnp.ones(8, HALF)}

    def loss(params, x):
        return jnp.mean((x @ params["w"] * params["gain"] - 1) ** 2)

    found = blamed(*training(loss, params, optax.sgd(0.2), normal(1, 64, 32)))
    assert found.errors["out/0/gain"] == 1 and found.errors["out/0/w"] < 0.1
    assert found.origin.hint == "Keep params/gain in float32."


def test_one_small_leaf_whose_gradient_is_ruined_is_no_noise():
    def loss(params, x):
        gate = jax.nn.sigmoid(params["gate"].astype(HALF))  # rounds
        return jnp.mean((x @ params["w"] * gate - 1) ** 2)

    params = {"w": normal(0, 16, 16), "gate": jnp.float32(7)}
    assert blamed(*training(loss, params, optax.adam(1e-3), normal(1, 32, 16))).origin.primitive == "logistic"


def test_state_that_no_gradient_updates():
    def tick(t, x):
        return t + 1e-3, x * 0.5  # rounds

    def average(ema, x):
        return 0.999 * ema + 0.001 * x  # rounds

    assert blamed(tick, jnp.float32(1e6), normal(0, 4)).errors["out/0"] == 1
    blamed(average, normal(0, 16, dtype=HALF), normal(1, 16, dtype=HALF))


def test_an_error_that_no_few_lines_make_says_so(monkeypatch):
    def twice(x):
        first = x + 1000
        second = first - 1000 + 2000
        return second - 2000

    monkeypatch.setattr("stablenum._precision.search._MOST_LINES", 1)
    found = sn.precision(twice, normal(0, 64, dtype=HALF))
    assert not found.ok and not found.origins and "spread over many lines" in found.notes[0]
