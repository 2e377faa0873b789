"""Large programs try the plain derivative first. Here small ones do."""

import jax
import jax.numpy as jnp
import pytest

import stablenum as sn
from stablenum._stabilize import transform
from tests.stabilize import test_stabilize as direct
from tests.support import assert_close, failure

W = jnp.array([[2.0, 0.5], [0.5, 1.0]])
HEALTHY, SINGULAR = jnp.ones((3, 2)), jnp.ones((3, 2)).at[1].set(0)


def loss(w, x):
    return jnp.sqrt(x @ w).sum() + ((x @ w) ** 1.5).sum()


def closing_over(f):
    return lambda w, x: jax.grad(lambda w: f(lambda: (loss(w, x), x.argmax()))()[0])(w)


TRANSFORMS = {
    "grad": lambda f: jax.value_and_grad(f(loss)),
    "forward": lambda f: jax.jacfwd(f(loss)),
    "hessian": lambda f: jax.hessian(f(loss)),
    "reverse twice": lambda f: jax.jacrev(jax.grad(f(loss))),
    "reverse over forward": lambda f: jax.jacrev(jax.jacfwd(f(loss))),
    "per example": lambda f: jax.vmap(jax.grad(f(loss)), (None, 0)),
    "grad of vmap": lambda f: jax.grad(lambda w, x: jax.vmap(f(loss), (None, 0))(w, x).sum()),
    "grad of scan": lambda f: jax.grad(lambda w, x: jax.lax.map(lambda row: f(loss)(w, row), x).sum()),
    "closure": closing_over,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_it_equals_the_plain_derivative_on_the_rows_that_are_not_singular(name, monkeypatch):
    monkeypatch.setattr(transform, "SHORTCUT_SIZE", 0)
    ours, plain = jax.jit(TRANSFORMS[name](sn.stabilize)), jax.jit(TRANSFORMS[name](lambda f: f))
    assert "cond" in str(ours.trace(W, HEALTHY).lower().as_text(debug_info=True))
    assert_close(ours(W, HEALTHY), plain(W, HEALTHY), 1e-4)
    if name == "per example":
        assert_close(ours(W, SINGULAR), plain(W, HEALTHY).at[1].set(0), 1e-4)
    else:
        assert_close(ours(W, SINGULAR), plain(W, HEALTHY[:2]), 1e-4)


def test_eager_nested_and_under_guard(monkeypatch):
    monkeypatch.setattr(transform, "SHORTCUT_SIZE", 0)
    direct.test_vmap_outside_and_eager()
    direct.test_a_dropped_branch_leaks_nothing("twice")
    direct.test_static_arguments_auxiliary_results_and_nnx_modules()
    report = failure(jax.grad(sn.stabilize(loss)), W, SINGULAR.at[2].set(-1)).report
    assert (report.origin.primitive, report.origin.operands) == ("sqrt", (-2.5,)) and not report.notes
