"""Each way to fail is found with the least change, and well-written steps have no finding."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import stablenum as sn
from examples import relative_error, zero_weights
from tests.audit.support import assert_clean, audited, layers, normal, predict, proven, training
from tests.support import all_finite

X, LABELS = normal(8, 3), np.arange(8, dtype=np.int32) % 3
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def changed_rows(old, new):
    return np.flatnonzero((np.asarray(old) != np.asarray(new)).reshape(len(old), -1).any(1)).tolist()


def test_one_empty_row_of_a_mask_is_enough():
    def pool(x, mask):
        return (x * mask).sum(1) / mask.sum(1)  # guilty

    mask = np.arange(3) < 1 + LABELS[:, None]
    finding = proven(pool, X, mask)
    x, new = finding.inputs[0]
    (row,) = changed_rows(mask, new)
    assert not new[row].any() and not changed_rows(X, x)
    assert finding.trigger == f"row {row} of mask is all zeros"


def test_one_duplicate_is_enough():
    def repulsion(x):
        return 1 / (jnp.square(x[:, None] - x).sum(-1) + jnp.eye(8))  # guilty

    finding = proven(repulsion, X)
    (x,) = finding.inputs[0]
    assert len(changed_rows(X, x)) == 1 and len(np.unique(x, axis=0)) == 7
    assert finding.trigger.endswith("of x are equal")


def test_a_constant_feature():
    def rescale(x):
        return (x - x.min(0)) / jnp.ptp(x, 0)  # guilty

    (x,) = proven(rescale, X).inputs[0]
    assert len(changed_rows(X.T, x.T)) == 1


def test_an_absent_class():
    def centres(x, labels):
        return jax.ops.segment_sum(x, labels, 3) / jnp.bincount(labels, length=3)[:, None]  # guilty

    finding = proven(centres, X, LABELS)
    (absent,) = {0, 1, 2} - set(finding.inputs[0][1].tolist())
    assert finding.trigger == f"{absent} does not occur in labels"


def test_an_exact_fit_is_reached_by_moving_one_row():
    def loss(params, x, y):
        return jnp.linalg.norm(predict(params, x) - y, axis=1).mean()  # guilty

    params, y = layers(3, 2), normal(8, 2)
    finding = proven(jax.jit(jax.grad(loss)), params, X, y)
    _, new_x, new_y = finding.inputs[0]
    (row,) = changed_rows(np.c_[X, y], np.c_[new_x, new_y])
    np.testing.assert_allclose(predict(params, new_x)[row], new_y[row], atol=1e-6)
    assert finding.trigger.startswith(f"row {row} of ") and finding.origin.phase == "backward"


def test_an_exact_fit_that_fails_in_a_rule_of_the_user():
    @jax.custom_vjp
    def length(x):
        return jnp.sqrt(jnp.square(x).sum(1))

    def backward(x, g):
        return (g[:, None] * x / length(x)[:, None],)

    length.defvjp(lambda x: (length(x), x), backward)
    step = jax.jit(jax.grad(lambda params, x, y: length(predict(params, x) - y).sum()))  # guilty
    assert "moves" in proven(step, layers(3, 2), X, normal(8, 2)).trigger


def test_dead_units():
    def loss(params, x):
        hidden = jax.nn.relu(x @ params["w"] + params["b"])
        return jnp.log(hidden.sum())  # guilty

    assert "dead" in proven(loss, layers(3, 8)[0], X).trigger


def test_growth_stays_within_the_drift():
    def loss(params, x):
        return jnp.log(1 - jax.nn.sigmoid(x @ params["w"]))  # guilty

    # The sigmoid rounds to 1 from a logit of 17, and the largest one here is 2.
    params, x = {"w": np.ones((2, 1), np.float32)}, np.array([[1.5, 0.5], [-0.3, 0.2], [0.1, 0.4]], "f")
    finding = proven(loss, params, x, fixed="x")
    assert finding.trigger == "params/w is 15 times as large"
    np.testing.assert_array_equal(finding.inputs[0][0]["w"], 15 * params["w"])
    assert_clean(loss, params, x, fixed="x", drift=4)


def test_each_faulty_line_has_its_own_finding():
    def two(x, weights):
        mean = (x[:, 0] * weights).sum() / weights.sum()
        return mean, x / abs(x).max(1, keepdims=True)

    result = audited(two, X, 2 + X[:, 0] ** 2)
    assert sorted(f.origin.line - two.__code__.co_firstlineno for f in result.findings) == [1, 2]


def _deep(params, x, labels):
    return cross_entropy(predict(params, x), labels).mean()


def _weight_norm(params, x, labels):
    unit = [{**layer, "w": layer["w"] / jnp.linalg.norm(layer["w"], axis=0)} for layer in params]
    return _deep(unit, x, labels)


def _learned_temperature(params, x, labels):
    return cross_entropy(jnp.exp(params["log_scale"]) * predict(params["layers"], x), labels).mean()


def _epsilons(params, x, labels):
    z = predict(params, x)
    z = z / jnp.sqrt(jnp.square(z).sum(1, keepdims=True) + 1e-6)
    return -jnp.log(jax.nn.softmax(10 * z)[jnp.arange(8), labels] + 1e-8).mean()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "params"),
    [
        (_deep, layers(3, *[4] * 13, 3)),
        (_weight_norm, layers(3, 8, 3)),
        (_learned_temperature, {"layers": layers(3, 3), "log_scale": np.float32(2.6)}),
        (_epsilons, layers(3, 8, 3)),
    ],
    ids=["deep", "weight norm", "learned temperature", "epsilons"],
)
def test_well_written_steps(loss, params):
    assert_clean(*training(loss, params, x=X, labels=LABELS))


def test_log_probabilities_drift_as_probabilities():
    def ratio(params, x, old):
        return jnp.exp(jax.nn.log_softmax(predict(params, x))[:, 0] - old).mean()  # guilty

    args = layers(3, 3), X, -3 - abs(X[:, 0])
    assert_clean(jax.jit(ratio), *args)
    proven(jax.jit(ratio), *args, bounds={"old": (-200, 0)})


def test_a_table_inside_the_batch_is_left_alone():
    def loss(params, x, labels, scales):
        return _deep(params, x / scales, labels)

    result = assert_clean(*training(loss, layers(3, 4), x=X, labels=LABELS, scales=2 + X[0] ** 2))
    assert result.data == ("batch/labels", "batch/x")


def test_data_keeps_its_sign_its_order_and_its_sums():
    def features(counts, start, end, shares):
        return jnp.sqrt(counts), jnp.sqrt(end - start), jnp.sqrt(1.01 - shares.sum(1))

    start = 3 * X[:, 0]
    assert_clean(features, 5 * abs(X), start, start + abs(X[:, 1]), np.asarray(jax.nn.softmax(X)))


def test_data_that_leaves_the_domain_of_its_own_function_gets_a_note_only():
    def growth(params, x):
        return params * jnp.log1p(x)  # guilty

    returns = np.array([-0.4, 1.5, 0.2, -0.1], np.float32)
    assert "Give it `bounds`" in assert_clean(growth, X[0, :1], returns).notes[0]
    proven(growth, X[0, :1], returns, bounds={"x": (-1, None)})


def _with_intercept(params, x):
    return jnp.log(jnp.square(x).sum(1)) + 1 / (1e-3 * x[:, 0] + x[:, 0]) + x @ params  # guilty


def test_entries_that_never_vary_are_left_alone_and_mentioned():
    ones = np.ones((8, 1), np.float32)
    result = assert_clean(jax.jit(_with_intercept), X[0], np.c_[ones, X[:, 1:]])
    assert "entries of x are the same in every row" in result.notes[0]
    proven(jax.jit(_with_intercept), X[0], np.c_[ones + 0.01 * X[:, :1], X[:, 1:]])


def test_the_other_entries_of_such_a_leaf_still_change():
    def project(points):
        return points[..., :2] / points[..., 2:3] / points[..., 3:]  # guilty

    points = np.concatenate([normal(2, 5, 3), np.ones((2, 5, 1), np.float32)], -1)
    finding = proven(project, points)
    assert (
        finding.inputs[0][0][..., 3] == 1
    ).all() and "but for the entries that never vary" in finding.trigger


def test_a_nan_that_only_decides_an_integer():
    def choose(x, weights):
        return jnp.argmax(x * weights / weights.sum())

    (finding,) = audited(choose, X[:, 0], 2 + X[:, 1] ** 2).findings
    assert (finding.origin.cause, finding.trigger) == ("0/0", "weights is all zeros") and "argmax" in str(
        finding
    )


def test_an_infinity_that_is_intended_is_no_finding():
    assert_clean(lambda x, mask: jnp.where(mask, x, -jnp.inf), X, np.ones((8, 3), bool))


@pytest.mark.slow
def test_the_relative_error_example_and_its_cures():
    def audit(loss):
        return audited(relative_error.make_step(loss), *relative_error.first_arguments())

    step = relative_error.make_step(relative_error.relative_error)
    (finding,) = audit(relative_error.relative_error).findings
    assert "norm(pred - y, axis=1)" in finding.origin.source
    assert not all_finite(step(*finding.inputs[0]))
    assert audit(relative_error.with_safe_norm).ok
    assert audit(sn.stabilize(relative_error.relative_error)).ok


@pytest.mark.slow
def test_the_zero_weights_example_and_its_cure():
    args = zero_weights.first_arguments()
    result = audited(functools.partial(zero_weights.step, zero_weights.plain), *args)
    assert {finding.origin.cause for finding in result.findings} == {"log of 0", "0/0"}
    assert_clean(functools.partial(zero_weights.step, zero_weights.cured), *args)
