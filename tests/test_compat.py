"""Each private name and error text of a library that stablenum relies on, against the installed library."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from stablenum import _compat
from stablenum._jaxpr import effects, source
from stablenum._jaxpr.nodes import Body


def nodes(fn, *args):
    return list(Body(jax.make_jaxpr(fn)(*args)).walk())


def frames(fn, *args):
    return [
        (source.module_of(f.file), f.function) for node in nodes(fn, *args) for f in source.own_frames(node)
    ]


def raised(fn, *args):
    with pytest.raises(Exception) as caught:
        fn(*args)
    return caught.value


def test_kinds_of_step():
    jits = [jit(lambda x, n: x, static_argnums=1) for jit in (jax.jit, nnx.jit)]
    assert [tuple(map(list, _compat.static_arguments(step))) for step in jits] == [([1], ["n"])] * 2
    steps = [*jits, eqx.filter_jit(abs), abs]
    assert list(map(_compat.is_jit, steps)) == [True, False, False, False]
    assert list(map(_compat.is_filter_jit, steps)) == [False, False, True, False]
    assert _compat.cached_partial_parts(nnx.cached_partial(jits[1], 3)) == (jits[1], (3,))


def test_what_a_trace_holds():
    def outer(w):
        traced = jax.jit(lambda x: x * w, donate_argnums=0).trace(1.0)
        assert _compat.captured_tracers(traced)[0] is w
        assert _compat.jit_params(traced)["donated_invars"] == (False, True)

    jax.jit(outer)(1.0)


def test_name_stacks():
    names = {
        pair for n in nodes(jax.grad(jax.checkpoint(jnp.sin)), 1.0) for pair in _compat.name_stack(n.eqn)
    }
    assert {("transpose", True), (_compat.RECOMPUTED_SCOPE, False)} <= names
    (mapped,) = [node for node in nodes(jax.pmap(jnp.sin), jnp.ones(1)) if node.name == "shard_map"]
    assert _compat.PMAP_AXIS in str(mapped.eqn.params["mesh"].axis_names[0])


def test_frames():
    builtin, custom = (frames(jax.jacfwd(fn), 1.0) for fn in (jax.lax.sqrt, jax.nn.relu))
    for found, is_builtin in ((builtin, True), (custom, False)):
        callers = [
            name for module, name in found if _compat.calls_derivative_rule(module, name.rpartition(".")[2])
        ]
        assert callers and any(map(_compat.calls_builtin_rule, callers)) == is_builtin
    modules = {
        module
        for module, _ in frames(lambda x: jnp.where(x > 0, x, 0).sum() + x.astype("float16"), jnp.ones(2))
    }
    assert modules & set(_compat.PLUMBING) and any(
        module and _compat.is_tracing_module(module) for module in modules
    )
    assert not _compat.is_tracing_module("jax._src.numpy.reductions")
    assert any(_compat.passes_constants_on(m or "", name) for m, name in frames(lambda: jnp.full(2, jnp.inf)))
    rule = jax.custom_vjp(jnp.sin)
    rule.defvjp(lambda x: (jnp.sin(x), x), lambda x, ct: (ct / x,))
    assert any(_compat.is_custom_vjp_frame(name) for _, name in frames(jax.grad(rule), 1.0))
    assert any(map(effects.quiet_branch, nodes(lambda x: eqx.error_if(x, x < 0, "negative"), 1.0)))


@pytest.mark.parametrize("differentiate", [jax.grad, jax.value_and_grad, jax.jacfwd])
def test_derivatives(differentiate):
    seen = []
    differentiate(lambda x: seen.append(_compat.is_being_differentiated(x)) or x)(1.0)
    assert seen == [True] and not _compat.is_being_differentiated(jnp.ones(()))
    assert any(_compat.takes_derivative(name) for _, name in frames(differentiate(jax.lax.sin), 1.0))


def test_error_texts():
    variable = nnx.Variable(jnp.zeros(()))
    errors = [
        raised(jax.jit(chex.assert_tree_all_finite), 1.0),
        raised(jax.jit(variable.set_value), 1.0),
        raised(lambda: jax.block_until_ready(jax.jit(lambda x: jnp.full((1 << 25, 1 << 25), x))(1.0))),
    ]
    assert list(map(_compat.wants_chexify, errors)) == [True, False, False]
    assert list(map(_compat.is_closed_over_nnx_change, errors)) == [False, True, False]
    assert [_compat.is_out_of_memory(str(error)) for error in errors] == [False, False, True]
