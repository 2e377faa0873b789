"""Each hint that names a replacement is followed here, and must cure the fault."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

import stablenum as sn
from stablenum._report import causes
from tests.support import all_finite, failure

ZERO, MASKED, BIG = jnp.zeros(2), jnp.full(2, -jnp.inf), jnp.array([1.0, 1e25])


def _adam(tx):
    return lambda g: tx.update(g, tx.init(ZERO))


# cause, the plain function, its argument, and the rewritten function by the name in the hint
CASES = [
    ("derivative of sqrt at 0", jnp.sqrt, ZERO, {"safe_sqrt": sn.safe_sqrt}),
    ("sqrt of a negative number", jnp.sqrt, ZERO - 1, {"safe_sqrt": sn.safe_sqrt}),
    ("rsqrt of 0", lax.rsqrt, ZERO, {"safe_rsqrt": sn.safe_rsqrt}),
    ("log of 0", jnp.log, ZERO, {"safe_log": sn.safe_log}),
    ("log1p of -1", jnp.log1p, ZERO - 1, {"safe_log": lambda x: sn.safe_log(1 + x)}),
    ("0/0", lambda x: x / x, ZERO, {"safe_divide": lambda x: sn.safe_divide(x, x)}),
    ("fractional power", lambda x: x**0.5, ZERO - 1, {"safe_power": lambda x: sn.safe_power(x, 0.5)}),
    ("0 to a negative power", lambda x: x**-2, ZERO, {"safe_power": lambda x: sn.safe_power(x, -2)}),
    ("derivative of arccos", jnp.arccos, ZERO + 1, {"safe_arccos": sn.safe_arccos}),
    ("arcsin of a number outside", jnp.arcsin, ZERO + 2, {"safe_arcsin": sn.safe_arcsin}),
    ("arctanh of 1", jnp.arctanh, ZERO + 1, {"safe_arctanh": sn.safe_arctanh}),
    (
        "arctan2 at the origin",
        lambda x: jnp.arctan2(*x),
        ZERO,
        {"safe_arctan2": lambda x: sn.safe_arctan2(*x)},
    ),
    ("derivative of sqrt at 0", jnp.linalg.norm, ZERO, {"safe_norm": sn.safe_norm}),
    ("float32 overflow", jnp.linalg.norm, BIG, {"safe_norm": sn.safe_norm}),
    ("derivative of sqrt at 0", jnp.std, ZERO, {"safe_std": sn.safe_std}),
    ("var", lambda x: jnp.var(x, ddof=2), ZERO, {"safe_var": lambda x: sn.safe_var(x, ddof=2)}),
    ("0/0", lambda x: jnp.mean(x, where=x > 0), ZERO, {"safe_mean": lambda x: sn.safe_mean(x, where=x > 0)}),
    ("0/0", lambda x: jnp.average(x, weights=x), ZERO, {"safe_mean": lambda x: sn.safe_mean(x, weights=x)}),
    (
        "0/0",
        lambda x: optax.cosine_similarity(x, x),
        ZERO,
        {"safe_cosine_similarity": lambda x: sn.safe_cosine_similarity(x, x)},
    ),
    (
        "log of 0",
        lambda x: jax.scipy.special.xlogy(1.0, x),
        ZERO,
        {"safe_xlogy": lambda x: sn.safe_xlogy(1.0, x)},
    ),
    (
        "softmax with every entry masked",
        lambda x: jax.nn.softmax(x + MASKED),
        ZERO,
        {"safe_softmax": lambda x: sn.safe_softmax(x + MASKED)},
    ),
    (
        "log_softmax with every",
        lambda x: jax.nn.log_softmax(x + MASKED)[0],
        ZERO,
        {"safe_log_softmax": lambda x: sn.safe_log_softmax(x + MASKED)[0]},
    ),
    (
        "logsumexp with every",
        lambda x: jnp.exp(jax.nn.logsumexp(x + MASKED)),
        ZERO,
        {"safe_logsumexp": lambda x: jnp.exp(sn.safe_logsumexp(x + MASKED))},
    ),
    (
        "logaddexp with every",
        lambda x: jnp.exp(jnp.logaddexp(*(x + MASKED))),
        ZERO,
        {"safe_logaddexp": lambda x: jnp.exp(sn.safe_logaddexp(*(x + MASKED)))},
    ),
    (
        "float32 overflow",
        lambda x: jnp.exp(x) / jnp.exp(x).sum(),
        BIG,
        {"safe_softmax": sn.safe_softmax, "safe_logsumexp": sn.safe_logsumexp},
    ),
    (
        "float16 overflow in a cast",
        lambda x: x.astype("float16"),
        BIG,
        {"safe_cast": lambda x: sn.safe_cast(x, "float16")},
    ),
]


def _with_gradient(f):
    def run(x):
        out, pull_back = jax.vjp(f, x)
        return out, pull_back(jnp.ones_like(out))

    return run


@pytest.mark.parametrize(
    ("cause", "plain", "x", "cures"), CASES, ids=[f"{c[0]}, {next(iter(c[3]))}" for c in CASES]
)
def test_the_hint_cures_the_fault(cause, plain, x, cures):
    origin = failure(_with_gradient(plain), x).report.origin
    assert cause in origin.cause
    assert set(re.findall(r"sn\.(safe_\w+)", origin.hint)) == set(cures)
    for cure in cures.values():
        assert all_finite(jax.jit(_with_gradient(cure))(x))
    assert ("sn.stabilize" in origin.hint) == all_finite(jax.jit(_with_gradient(sn.stabilize(plain)))(x))


def test_every_replacement_in_the_table_is_tried_above():
    named = {*causes._BY_FUNCTION.values(), *(row[-1] for row in causes._FUNCTIONS.values())} - {None}
    assert named <= {name for case in CASES for name in case[3]}


def test_a_hint_for_an_operation_inside_a_library_names_the_function_that_was_called():
    hint = failure(lambda s: jax.scipy.stats.norm.logpdf(1.0, 0.0, s), ZERO).report.origin.hint
    assert hint.startswith("keep the arguments of jax.scipy.stats.norm.logpdf away")
    assert failure(lambda x: jnp.linalg.norm(x), BIG).report.origin.hint == "use sn.safe_norm."


def test_a_gradient_that_overflows_adam():
    hint = failure(_adam(optax.adam(0.1)), BIG).report.origin.hint
    assert "sn.safe_clip_by_global_norm" in hint and "sn.skip_nonfinite" in hint
    assert all_finite(_adam(optax.chain(sn.safe_clip_by_global_norm(1.0), optax.adam(0.1)))(BIG))
    assert all_finite(_adam(sn.skip_nonfinite(optax.adam(0.1)))(BIG))


@pytest.mark.parametrize(
    ("f", "cause"),
    [
        (jnp.linalg.cholesky, "not positive definite"),
        (jnp.linalg.inv, "singular"),
        (lambda a: jnp.linalg.slogdet(a)[1], "singular"),
    ],
)
def test_a_factorization_says_what_is_wrong_with_the_matrix(f, cause):
    origin = failure(f, jnp.ones((2, 2))).report.origin
    assert cause in origin.cause and "identity" in origin.hint
    assert all_finite(f(jnp.ones((2, 2)) + 1e-3 * jnp.eye(2)))


def test_an_index_out_of_range():
    origin = failure(
        lambda table, ids: jnp.take(table, ids, axis=0), jnp.ones((3, 2)), jnp.array([1, 7])
    ).report.origin
    assert "out of range" in origin.cause and origin.details["Operands"].endswith(
        "to 7, into an axis of size 3"
    )


DATA = jnp.array([[1.0, 2.0], [jnp.nan, 0.0]])
LOSSES = {
    "dropped branch": (lambda x: jnp.where(x > 0, jnp.sqrt(x - 1), x).sum(), True),
    "kept branch": (lambda x: jnp.where(x >= 0, jnp.sqrt(x - 1), x).sum(), False),
    "dropped pole": (lambda x: jnp.where(x > 0, jnp.log(x), x).sum(), True),
    "kept pole": (lambda x: jnp.log(x).sum(), False),
    "masked row": (lambda x: (DATA @ x)[0], True),
    "kept row": (lambda x: (DATA @ x).sum(), False),
    "slope overflows": (lambda x: lax.rsqrt(x + 1e-30).sum(), False),
    "singular, then a worse fault": (lambda x: jnp.sqrt(x).sum() + lax.rsqrt(x + 1e-30).sum(), False),
    "repeated eigenvalues": (lambda x: jnp.linalg.eigh(jnp.diag(x))[1].sum(), True),
}


@pytest.mark.parametrize("name", LOSSES)
def test_stabilize_is_suggested_exactly_when_it_cures(name):
    loss, cures = LOSSES[name]
    assert all_finite(jax.jit(jax.grad(sn.stabilize(loss)))(ZERO)) == cures
    assert ("sn.stabilize" in failure(jax.grad(loss), ZERO).report.origin.hint) == cures
