"""A report on a stabilized step names the line that is still at fault, and not one that was repaired."""

import jax
import jax.numpy as jnp
import pytest

import stablenum as sn
from tests.stabilize.support import guarded, norm
from tests.support import failure, quick_jit

pytestmark = pytest.mark.slow


def origin_of(second_term):
    def loss(x):
        return norm(0 * x) + second_term(x)

    error = failure(quick_jit(jax.value_and_grad(sn.stabilize(loss))), jnp.zeros(3))
    text = " ".join(str(error).split())
    assert "stablenum_" not in text and "try differentiating" not in text
    return error.report.origin, text


def test_it_says_where_stabilize_could_not_tell():
    def jumps(x):
        r = norm(x)
        return jnp.sin(r) / guarded(r)

    origin, text = origin_of(jumps)
    assert origin.source == "r = norm(x)"
    assert "sn.stabilize could not tell" in text


@pytest.mark.parametrize(
    ("term", "cause"),
    [
        (lambda x: (jnp.tanh(x * 1e30) * 1e30).sum(), "float32 overflow"),
        (lambda x: jnp.log(x - 1).sum(), "log of a negative number"),
    ],
)
def test_a_fault_beside_a_repaired_slope_comes_first(term, cause):
    origin, text = origin_of(term)
    assert (origin.cause, origin.line) == (cause, term.__code__.co_firstlineno)
    assert "could not tell" not in text
