"""Every size here is 4, so that no shape gives a role away."""

import fnmatch

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from flax.training import train_state

from stablenum._step.policy import Policy
from stablenum._step.roles import guess_roles
from stablenum._step.step import Step
from tests.support import compilations

SQUARE, VECTOR = jnp.ones((4, 4)), jnp.ones(4)
LAYER, TX = {"m": SQUARE, "v": VECTOR}, optax.adam(0.1)


def check(fn, args, batched, **expected):
    """Each input must match a pattern of the role that it gets."""
    step = Step(fn, Policy())
    layout, arrays, *_ = step.flatten(step.bind(args, {}))
    traced = step.trace(layout, arrays)
    with compilations() as compiled:
        roles = guess_roles(traced)
    assert not compiled
    for path, role in zip(traced.input_paths, roles.of, strict=True):
        patterns = expected.get(role.name.lower(), "").split()
        assert any(fnmatch.fnmatch(path, pattern) for pattern in patterns), (path, role)
    assert [traced.input_paths[i] for i in roles.batched] == batched.split()
    return roles


def loss(p, d):
    return jnp.mean((d["u"] @ p["m"] + p["v"] - d["t"][:, None]) ** 2)


def update(p, o, d):
    value, grads = jax.value_and_grad(loss)(p, d)
    updates, o = TX.update(grads, o)
    return optax.apply_updates(p, updates), o, value


BATCH = {"u": SQUARE, "t": VECTOR}


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f])
def test_an_optax_step_whose_names_say_nothing(wrap):
    roles = check(
        wrap(update), (LAYER, TX.init(LAYER), BATCH), "d/t d/u", parameter="p/*", optimizer="o/*", data="d/*"
    )
    assert roles.batch_size == 4


def test_the_order_of_the_arguments_does_not_matter():
    def step(d, o, p):
        return update(p, o, d)

    check(step, (BATCH, TX.init(LAYER), LAYER), "d/t d/u", parameter="p/*", optimizer="o/*", data="d/*")


def test_several_updates_in_a_loop():
    def step(p, o, d):
        return jax.lax.fori_loop(0, 3, lambda _, state: update(*state, d)[:2], (p, o))

    check(step, (LAYER, TX.init(LAYER), BATCH), "d/t d/u", parameter="p/*", optimizer="o/*", data="d/*")


def test_a_train_state_with_statistics_a_key_and_a_scalar():
    class State(train_state.TrainState):
        stats: dict

    model = nn.Sequential([nn.Dense(4), nn.BatchNorm(use_running_average=False)])
    variables = jax.tree.map(jnp.zeros_like, jax.eval_shape(model.init, jax.random.key(0), SQUARE))
    state = State.create(
        apply_fn=model.apply, params=variables["params"], tx=TX, stats=variables["batch_stats"]
    )

    @jax.jit
    def step(state, u, key, old_key, heat):
        def objective(params):
            noisy = u + jax.random.normal(key, u.shape) + jax.random.normal(old_key, u.shape)
            out, new = model.apply({"params": params, "batch_stats": state.stats}, noisy, mutable=True)
            return out.sum() / heat, new["batch_stats"]

        grads, stats = jax.grad(objective, has_aux=True)(state.params)
        return state.apply_gradients(grads=grads, stats=stats), optax.tree.norm(grads)

    check(
        step,
        (state, SQUARE, jax.random.key(0), jax.random.PRNGKey(0), 0.5),
        "u",
        parameter="state/params/*",
        optimizer="state/opt_state/*",
        state="state/stats/*",
        fixed="state/step *key heat",
        data="u",
    )


def test_nnx():
    rngs = nnx.Rngs(0)
    net = nnx.Sequential(
        nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    )

    @nnx.jit
    def step(a, b, u):
        value, grads = nnx.value_and_grad(lambda a: a(u).sum())(a)
        b.update(a, grads)
        return value

    check(
        step,
        (net, nnx.Optimizer(net, TX, wrt=nnx.Param), SQUARE),
        "u",
        parameter="a/*/kernel a/*/bias a/*/scale",
        state="a/*/mean a/*/var",
        optimizer="b/opt_state/*",
        fixed="b/step a/*/rngs/*",
        data="u",
    )


def test_equinox():
    eqx = pytest.importorskip("equinox")
    net = eqx.nn.MLP(4, 4, 4, 1, key=jax.random.key(0))

    @eqx.filter_jit
    def step(a, b, u):
        updates, b = TX.update(eqx.filter_grad(lambda a: jax.vmap(a)(u).sum())(a), b)
        return eqx.apply_updates(a, updates), b

    args = net, TX.init(eqx.filter(net, eqx.is_array)), SQUARE
    check(step, args, "u", parameter="a/*", optimizer="b/*", data="u")


@pytest.mark.parametrize("fn", [jax.grad(loss), jax.jit(jax.value_and_grad(loss)), loss])
def test_a_gradient_and_a_bare_loss(fn):
    check(fn, (LAYER, BATCH), "d/t d/u", parameter="p/*", data="d/*")


def test_the_gradient_of_one_array():
    check(jax.grad(lambda a, b: (b @ a).sum() ** 2), (SQUARE, SQUARE), "b", parameter="a", data="b")


def test_functions_of_data_alone():
    check(lambda a: jnp.log(a), (SQUARE,), "a", data="a")
    check(jax.grad(lambda a: jnp.log(a).sum()), (SQUARE,), "a", data="a")
    check(lambda logits, b: logits * b, (SQUARE, VECTOR), "logits b", data="*")


def test_a_returned_carry_is_state_and_a_reconstruction_is_not():
    def recurrent(p, z, u):
        def objective(p):
            new = jnp.tanh(z @ p["m"] + u + p["v"])
            return new.sum(), new

        grads, new = jax.grad(objective, has_aux=True)(p)
        return jax.tree.map(jnp.subtract, p, grads), new

    check(recurrent, (LAYER, SQUARE, SQUARE), "u", parameter="p/*", state="z", data="u")
    check(lambda p, u: recurrent(p, u, u), (LAYER, SQUARE), "u", parameter="p/*", data="u")


def test_a_target_network_and_a_table_are_no_data():
    def step(p, q, d, spread):
        return jax.grad(lambda p: (loss(p, d) - loss(q, d)) * spread.sum())(p)

    args = LAYER, LAYER, BATCH, jnp.ones(3)
    check(step, args, "d/t d/u", parameter="p/* q/*", data="d/*", fixed="spread")


def test_data_with_another_leading_axis_is_not_batched():
    def step(p, graph):
        return jax.grad(lambda p: loss(p, graph) * graph["edges"].sum())(p)

    args = LAYER, BATCH | {"edges": jnp.ones((7, 2))}
    check(step, args, "graph/t graph/u", parameter="p/*", data="graph/*")
