import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import stablenum as sn
from tests.support import all_finite, assert_close

TREE = {"a": np.array([3.0, -4.0]), "b": np.array([[12.0]]), "empty": np.zeros(0)}  # Its norm is 13.


def apply(tx, tree):
    return jax.jit(tx.update)(tree, tx.init(tree))


@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        ("float32", 0),
        ("float32", 1e-30),
        ("float32", 0.1),
        ("float32", 1),
        ("float32", 1e25),
        ("float32", 2.8e37),
        ("float16", 5e3),
        ("bfloat16", 1e30),
        ("complex64", 1e25j),
    ],
)
def test_clipping_against_float64(dtype, size):
    with jax.numpy_dtype_promotion("strict"):
        clipped, _ = apply(
            sn.safe_clip_by_global_norm(2.0), jax.tree.map(lambda x: jnp.asarray(x * size, dtype), TREE)
        )
    factor = size / max(1, 13 * abs(size) / 2)
    assert {x.dtype.name for x in clipped.values()} == {dtype}
    assert_close(clipped, jax.tree.map(lambda x: x * factor, TREE), 4 * float(jnp.finfo(dtype).eps), 0)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_clipping_hides_nothing(bad):
    assert not all_finite(apply(sn.safe_clip_by_global_norm(1.0), jnp.array([1.0, bad]))[0])


def test_zero_nonfinite_counts_and_never_wraps_around():
    tx, tree = sn.zero_nonfinite(), {"x": jnp.array([jnp.nan, 2, -jnp.inf], jnp.bfloat16), "n": jnp.arange(2)}
    updates, state = apply(tx, tree)
    assert (updates["x"].tolist(), updates["x"].dtype, state) == ([0, 2, 0], jnp.bfloat16, (2, 2))
    assert tx.update(tree, state._replace(total_zeroed=jnp.int32(2**31 - 2)))[1].total_zeroed == 2**31 - 1


def test_record_health_keeps_the_first_bad_step_and_leaf():
    tx = optax.chain(sn.record_health("g"), optax.scale(1e-25), sn.record_health("g"))
    huge = jax.tree.map(lambda x: jnp.asarray(x * 1e25, jnp.float32), TREE)
    _, state = apply(tx, huge)
    metrics = sn.health(state)
    assert_close(
        [metrics[key] for key in ("g/norm", "g/a/norm", "g/a/max_abs", "g_2/norm")], [13e25, 5e25, 4e25, 13]
    )
    assert metrics["g/first_bad_step"] == -1
    for path in ("b", "a"):
        _, state = jax.jit(tx.update)(huge | {path: huge[path] * jnp.inf}, state)
    metrics = sn.health(state)
    assert all_finite(metrics)
    assert [
        int(metrics[f"g/{key}"]) for key in ("first_bad_step", "b/first_bad", "a/first_bad", "nonfinite")
    ] == [1, 1, 0, 2]


@pytest.mark.parametrize(
    ("tx", "gradient", "want"),
    [
        (sn.skip_nonfinite(optax.identity()), np.nan, 0),
        (sn.skip_spikes(optax.identity()), np.nan, 0),
        (sn.zero_nonfinite(), np.inf, 0),
        (sn.safe_clip_by_global_norm(2.0), 8.0, 2),
    ],
)
def test_a_python_number_is_a_gradient_like_any_other(tx, gradient, want):
    assert_close(tx.update({"w": gradient}, tx.init({"w": 1.0}))[0], {"w": want})


def test_each_lane_of_a_mapped_state_has_its_own_metrics():
    tx = sn.record_health("g")
    lanes = {"a": jnp.array([[3.0, 4.0], [3e30, jnp.nan], [0, 0]]), "b": jnp.array([12.0, 4e30, 0])}
    metrics = sn.health(jax.vmap(lambda tree: tx.update(tree, tx.init(tree))[1])(lanes))
    assert {x.shape for x in metrics.values()} == {(3,)}
    assert_close(metrics["g/norm"], jnp.array([13, 5e30, 0]))
    assert metrics["g/nonfinite"].tolist() == [0, 1, 0]


@pytest.mark.parametrize("order", [1, -1])
def test_leaves_with_one_path_are_measured_together(order):
    first, second = [jnp.array([3.0, jnp.inf]), jnp.array([4.0])][::order]
    metrics = sn.health(apply(sn.record_health("g"), {"x/0": first, "x": [second]})[1])
    assert_close([metrics[f"g/x/0/{key}"] for key in ("norm", "max_abs", "nonfinite")], [5, 4, 1])


def test_no_record_overwrites_the_keys_of_another():
    tx = optax.chain(*map(sn.record_health, ["g", "g_2", "g", "g/a"]))
    metrics = sn.health(apply(tx, {"a": jnp.ones(2)})[1])
    assert len(metrics) == 4 * len(sn.health(sn.record_health("g").init({"a": jnp.ones(2)})))


def test_health_without_leaves_has_only_the_totals():
    _, state = apply(sn.record_health("g"), {"a": jnp.array([3.0]), "b": jnp.array([4.0])})
    totals, everything = sn.health(state, leaves=False), sn.health(state)
    assert totals == {key: x for key, x in everything.items() if key.count("/") == 1}
    assert_close(totals["g/norm"], 5)
    with pytest.raises(TypeError, match="True or False"):
        sn.health(state, leaves="a")
