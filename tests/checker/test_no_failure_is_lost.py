"""Nor is one invented."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import stablenum as sn
from stablenum._replay.search import OriginSearch
from tests.support import failure

SMALL, NEGATIVE, HUGE = (jnp.full(2, x, jnp.float32) for x in (1, -1, 100))
consume = jax.jit(lambda x: x + 1, donate_argnums=0)


@pytest.fixture
def never_ready(monkeypatch):
    """As on a busy device, a call with `lag` is judged as late as it may be."""
    monkeypatch.setattr("stablenum._guard.backlog._is_ready", lambda call: False)


def _in_a_loop(x):
    return lax.fori_loop(0, 2, lambda i, y: jnp.where(x < 0, y, jnp.exp(x)), jnp.full(2, jnp.inf))


# Each gives a meant infinity for a negative `x`, and overflows at the same elements for a huge one.
MASKS = {
    "where": lambda x: jnp.where(x < 0, jnp.inf, jnp.exp(x)),
    "cast": lambda x: jnp.where(x < 0, jnp.inf, x * 1e3).astype(jnp.float16),
    "maximum": lambda x: jnp.maximum(jnp.where(x < 0, jnp.inf * jnp.ones(2), 0), jnp.exp(x)),
    "cond": lambda x: lax.cond(x[0] < 0, lambda: jnp.full(2, jnp.inf), lambda: jnp.exp(x)),
    "loop": _in_a_loop,
    "watch": lambda x: sn.watch(jnp.where(x < 0, jnp.inf, jnp.exp(x)), "scores") > 0,
}


@pytest.mark.parametrize("options", [{}, {"lag": 1}, {"keep_inputs": False}], ids=str)
@pytest.mark.parametrize("name", MASKS)
def test_a_meant_infinity_costs_one_replay_at_most_and_excuses_no_overflow(name, options, replays):
    with sn.guard(jax.jit(MASKS[name]), **options) as guarded:
        for x in (NEGATIVE, SMALL, NEGATIVE.at[1].set(1), NEGATIVE):
            np.testing.assert_array_equal(guarded(x), jax.jit(MASKS[name])(x))
    assert len(replays) <= 1
    with pytest.raises(sn.NonFiniteError, match="overflow"), guarded:
        guarded(HUGE)


def test_a_pure_copy_needs_no_replay_and_a_nan_in_it_still_fails(replays):
    guarded = sn.guard(lambda best: best[::-1])
    guarded(jnp.full(2, jnp.inf))
    assert not replays
    with pytest.raises(sn.NonFiniteError):
        guarded(jnp.full(2, jnp.nan))


def test_what_is_meant_under_one_static_argument_is_not_under_another():
    guarded = sn.guard(jax.jit(lambda x, copies: x if copies else x * x, static_argnums=1))
    guarded(jnp.float32(jnp.inf), True)
    with pytest.raises(sn.NonFiniteError):
        guarded(jnp.float32(1e30), False)


def test_outputs_that_share_a_path():
    def step(x):
        return {"a": {"b": jnp.exp(x)}, "a/b": jnp.full(2, jnp.inf)}

    sn.guard(step)(SMALL)
    assert failure(step, HUGE).report.outputs == ("out/a/b",)


@pytest.mark.parametrize(("value", "fails"), [(1e30, False), (np.inf, True), (np.nan, True)])
def test_lag_and_an_output_that_another_function_donates(value, fails, never_ready):
    errors = []
    with sn.guard(lambda x: x * 2, lag=2, on_error=errors.append) as guarded:
        consume(guarded(jnp.full(2, value)))
    assert [error.report.origin.argument for error in errors] == ["x"] * fails


@pytest.mark.parametrize("bad_step", [0, 2])
def test_lag_and_an_input_that_another_function_donates(bad_step, never_ready):
    """Once the guard has seen that happen it takes copies. Before, it says why there is no origin."""
    w, best = jnp.ones(2), jnp.float32(jnp.inf)
    step = sn.guard(lambda w, x, best: (w * jnp.log(x), jnp.where(w[0] > 9, w[0] * 2, best)), lag=2)
    with pytest.raises(sn.NonFiniteError) as caught, step:
        for i in range(4):
            step(w, NEGATIVE if i == bad_step else SMALL, best)
            w = consume(w)
    error = caught.value
    assert (error.step, error.report.outputs) == (bad_step, ("out/0",))
    assert error.inputs[0][0].tolist() == [3, 3] if bad_step else "has donated" in error.report.notes[0]


def test_without_keep_inputs_a_failure_says_how_to_get_its_origin():
    x = NEGATIVE + 0
    error = failure(jax.jit(jnp.log, donate_argnums=0), x, keep_inputs=False)
    assert x.is_deleted() and (error.inputs, error.report.outputs) == (None, ("out",))
    assert "keep_inputs=True" in error.report.notes[0]


@pytest.mark.parametrize("lag", [0, 2])
@pytest.mark.parametrize("resume", ["flush", "call"])
def test_an_interrupted_replay_is_taken_up_again(lag, resume, monkeypatch):
    def interrupt(self):
        raise KeyboardInterrupt

    def step(total, x):
        total[...] += jnp.log(x)

    guarded, total = sn.guard(step, lag=lag), nnx.Variable(jnp.zeros(2))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt), guarded:
        patch.setattr(OriginSearch, "run", interrupt)
        guarded(total, NEGATIVE)
    assert total[...].tolist() == [0, 0]
    with pytest.raises(sn.NonFiniteError, match=r"log of a negative number .*step 0"):
        guarded.flush() if resume == "flush" else guarded(total, SMALL)


def test_an_error_prints_with_no_working_directory(monkeypatch):
    def gone():
        raise FileNotFoundError

    error = failure(lambda x: jnp.log(x), NEGATIVE)
    with monkeypatch.context() as patch:
        patch.setattr(os, "getcwd", gone)
        text = str(error) + error.report._repr_html_()
    assert __file__ in text


# XLA:GPU drops a narrowing cast that a widening one follows. This option has XLA:CPU do the same.
ELIDING = {"xla_cpu_experimental_onednn_custom_call": True} if jax.default_backend() == "cpu" else {}


def _half(x):
    return (x * 1e4).astype(jnp.float16)  # guilty


@pytest.fixture
def eliding_jit():
    def jit(fn):
        return jax.jit(fn, compiler_options=ELIDING)

    if np.isinf(jit(lambda x: _half(x).astype(jnp.float32))(HUGE)).any():
        pytest.skip("this XLA keeps the casts")
    return jit


def test_an_elided_cast_hides_no_overflow(eliding_jit):
    assert eliding_jit(sn.checked(_half, locate=True))(HUGE)[0].report().origin.source.endswith("# guilty")
    assert eliding_jit(sn.checked(_half))(SMALL)[0].ok
    watched = eliding_jit(lambda x: sn.watch(_half(x), "half") > 0)
    assert failure(watched, HUGE).report.origin.cause == "float16 overflow in a cast"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e5m2", "float8_e4m3fn"])
def test_the_edge_of_a_narrow_dtype_is_where_numpy_has_it(dtype, eliding_jit):
    info = jnp.finfo(dtype)
    tie = np.float32(float(info.max) + 2.0 ** (info.maxexp - info.nmant - 2))
    xs = np.array([np.nextafter(tie, 0), tie, np.nextafter(tie, np.inf)], np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        want = np.isfinite(xs.astype(jnp.dtype(dtype))).tolist()
    assert eliding_jit(jax.vmap(sn.checked(lambda x: x.astype(dtype))))(xs)[0].ok.tolist() == want
