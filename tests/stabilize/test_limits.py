"""Singular points of a formula, against a twin that JAX can differentiate there."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special, stats

import stablenum as sn
from tests.stabilize import support
from tests.stabilize.support import AXIS, flat_norm, guarded, norm, slow_except, third
from tests.support import assert_close, quick_jit

gradient = functools.partial(support.gradient, jit=jax.jit)  # A limit depends on how the compiler rounds.
POINT, TARGET = np.float32([0.5, -1, 2]), np.float32([1, 0.25, -0.5])


def rotated(turn):
    point, target, angle = POINT.astype(turn.dtype), TARGET.astype(turn.dtype), norm(turn)
    axis = turn / jnp.where(angle > 0, angle, 1)
    across = jnp.cross(axis, point)
    return (point + jnp.sin(angle) * across + (1 - jnp.cos(angle)) * jnp.cross(axis, across)) @ target


def rotated_series(turn):
    return (POINT + jnp.cross(turn, POINT)) @ TARGET


@jax.custom_vjp
def own_root(x):
    return jnp.sqrt(x)


own_root.defvjp(lambda x: (jnp.sqrt(x), x), lambda x, ct: (ct / (2 * jnp.sqrt(x)),))

straight_through = jax.custom_jvp(lambda x: jnp.round(x))
straight_through.defjvps(lambda t, out, x: t)

# function, singular point, and the slope there from its series
ELEMENTWISE = [
    (lambda x: jnp.cos(jnp.sqrt(x)), 0, -0.5),
    (lambda x: jnp.cbrt(x) ** 3, 0, 1),
    (lambda x: (x**0.25) ** 4 + x**1.5, 0, 1),
    (lambda x: jnp.exp(jnp.logaddexp(jnp.log(x), 2 * jnp.log(x))), 0, 1),
    (lambda x: jnp.cos(3 * jnp.arccos(x)), -1, 9),
    (lambda x: jnp.arccosh(x) ** 2, 1, 2),
    (lambda x: jnp.arctan(1 / x), 0, -1),
    (lambda x: stats.bernoulli.pmf(1, x), 0, 1),
    (lambda x: special.gammainc(1.0, x), 0, 1),
    (lambda x: jnp.cbrt(x**3), 0, 1),
    (lambda x: jnp.arccos(jnp.clip(1 - x, -1, 1)) ** 2, 0, 2),
    (lambda x: (1 + jnp.sqrt(x)) * jnp.exp(-jnp.sqrt(x)), 0, -0.5),
    (lambda x: jnp.sqrt(1 - x) ** 2, 1, -1),
    (lambda x: jnp.cos(jnp.sqrt(x + 0j)).real, 0, -0.5),
    (lambda x: 1 / (1 + jnp.exp(-x)), -200, 0),
]
# These have no derivative.
NO_DERIVATIVE = [
    (jnp.sqrt, 0, 0),
    (lambda x: (jnp.sqrt(x) - 1) ** 2, 0, 0),
    (lambda x: jnp.exp(x**0.3), 0, 0),
    (jnp.arccos, 1, 0),
    (special.entr, 0, 0),
    (lambda x: jnp.stack([x, -x]).std(), 0, 0),
    (lambda x: (-2.0) ** x, 2, 0),
]


@pytest.mark.slow
def test_a_limit_is_true_and_a_point_with_no_derivative_is_flat():
    functions, points, slopes = zip(*ELEMENTWISE, *NO_DERIVATIVE, strict=True)

    def total(xs):
        return sum(f(x) for f, x in zip(functions, xs, strict=True))

    got = gradient(total, np.float32(points))
    assert_close(got, np.float32(slopes), 1e-3, 0)


def masked_pairs(x, mask=None):
    """Each point is at distance zero from itself, wherever it moves."""
    gaps = x[:, None] - x[None]
    distances = norm(gaps if mask is None else gaps + ~mask[..., None], axis=-1)
    return jnp.where(distances > 0 if mask is None else mask, jnp.exp(-distances) * x[:, 0], 0).sum()


def network(first, x):
    weights = np.random.default_rng(0).standard_normal((5, 64)).astype("float32")
    hidden = jnp.stack([first, x[0], x[1]]) @ weights[:3] + weights[3] / 100
    return (jax.nn.relu(hidden) + jnp.sin(hidden)) @ weights[4]


# function, point, twin, order
CASES = {
    "a norm beside its square": (lambda x: norm(x) ** 2 + norm(x), np.zeros(2), lambda x: x @ x, 2),
    "an epsilon in a divisor": (
        lambda x: (jnp.tanh(norm(x)) * x / jnp.maximum(norm(x), 1e-12)).sum(),
        np.zeros(2),
        jnp.sum,
        1,
    ),
    "a constant at the singular point": (
        lambda p: ((jnp.sqrt(p) - jnp.sqrt(jnp.zeros(2))) ** 2).sum(),
        np.zeros(2),
        jnp.sum,
        1,
    ),
    "a masked diagonal": (masked_pairs, np.eye(2), lambda x: masked_pairs(x, ~np.eye(2, dtype=bool)), 1),
    "branches near by": (lambda x: network(norm(x), x), np.zeros(2), lambda x: network(0.0, x), 1),
    "wrapped twice": (
        lambda x: sn.stabilize(lambda v: jnp.cos(jnp.sqrt(v[0])) + norm(v))(x) + jnp.sqrt(x[1]),
        np.zeros(2),
        lambda x: -x[0] / 2,
        1,
    ),
    "a clipped cosine": (
        lambda x: (
            jnp.arccos(jnp.clip(jnp.cos(x), -1, 1)) ** 2 + jnp.arccos(lax.clamp(-1.0, jnp.cos(x), 1.0)) ** 2
        ),
        0.0,
        lambda x: 2 * x * x,
        2,
    ),
    "far from 0": (
        lambda v: third(v - 1e6) @ AXIS + norm(v - 1e6),
        np.full(3, 1e6),
        lambda v: v @ AXIS / 3,
        1,
    ),
    "a numerator that cancels": (
        lambda v: (1 - jnp.cos(norm(v))) / guarded(norm(v) ** 2) * v @ AXIS,
        np.zeros(3),
        lambda v: v @ AXIS / 2,
        1,
    ),
    "operands that have a tangent and keep their value": (
        lambda v: third(v - lax.stop_gradient(v)) @ AXIS + third(straight_through(v))[0],
        np.full(3, 0.25),
        lambda v: (v @ AXIS + v[0]) / 3,
        1,
    ),
    "a saturated loss": (
        lambda v: jnp.tanh(third(v) @ AXIS + 1e9 * v @ v),
        np.zeros(3),
        lambda v: v @ AXIS / 3,
        1,
    ),
    "a branch on one side only": (lambda x: x**1.5 / jnp.where(x > 0, jnp.sqrt(x), 1), 0.0, lambda x: x, 1),
    "an epsilon that is part of the function": (
        lambda x: jnp.cos(jnp.sqrt(x)) + x * jnp.log(x + 1e-10),
        0.0,
        lambda x: x * (np.log(1e-10) - 0.5),
        1,
    ),
    "cond": (
        lambda v: lax.cond(norm(v) > 0, lambda: jnp.sin(norm(v)) * v @ AXIS / norm(v), lambda: 0 * norm(v)),
        np.zeros(3),
        lambda v: v @ AXIS,
        1,
    ),
    "custom_vjp": (lambda x: jnp.cos(own_root(x)), 0.0, lambda x: -x / 2, 1),
    "scan": (
        lambda t: lax.scan(
            lambda c, k: (c + jax.checkpoint(lambda t: jnp.cos(jnp.sqrt(t)))(k * t), None),
            0.0,
            jnp.arange(3.0),
        )[0],
        0.0,
        lambda t: -3 * t / 2,
        1,
    ),
}


@pytest.mark.parametrize("name", slow_except(CASES, "far from 0", "a masked diagonal"))
def test_it_has_the_derivative_of_the_twin(name):
    f, point, twin, order = CASES[name]
    derivative, point = jax.grad if order == 1 else jax.hessian, np.float32(point)
    assert_close(jax.jit(derivative(sn.stabilize(f)))(point), jax.jit(derivative(twin))(point), 2e-3, 1e-5)


@pytest.mark.slow
def test_a_limit_that_rounding_drowns_is_not_replaced_by_zero():
    def f(x):
        r = jnp.sqrt(x * x)
        return jnp.where(r > 0, (1 - jnp.cos(r)) / r**2, 0.5)

    got = float(jax.jit(jax.grad(jax.grad(sn.stabilize(f))))(0.0))
    assert np.isnan(got) or got == pytest.approx(-1 / 12, rel=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("length", [lambda v: norm(v, axis=1), lambda v: (v * v).sum(1) ** 0.5])
def test_an_exact_fit_among_rows_that_are_nearly_exact(length):
    draw = np.random.default_rng(0)
    x, w, misses = (draw.standard_normal(shape, "float32") for shape in ((128, 8), (8, 1), (128, 1)))
    misses *= 1e-5 * (np.arange(128) != 5)[:, None]

    def loss(w, length):
        guess = jnp.tanh(x @ w) / 500 + 1
        return length(guess - (lax.stop_gradient(guess) + misses)).mean()

    true = jax.jit(jax.grad(lambda w: loss(w, flat_norm)))(w)
    assert_close(gradient(lambda w: loss(w, length), w), true, 1e-3, 1e-8)


def errors_beside_an_exact_fit(term, sizes):
    """Yields the gradient's relative errors where row 5 fits, and the others miss by each size."""
    draw = np.random.default_rng(3)
    shapes = (8, 32), (32, 3), (128, 8), (128, 3)
    first, last, x, misses = (draw.standard_normal(shape, "float32") for shape in shapes)
    misses[5] = 0

    def loss(w, size, root=lambda u: u**0.5):
        guess = jax.nn.relu(x @ w[0]) @ w[1]
        return term(guess - (lax.stop_gradient(guess) + size * misses), root).mean() + w[1].sum() / 100

    ours = jax.jit(jax.grad(sn.stabilize(loss)))
    true = jax.jit(jax.grad(lambda w, size: loss(w, size, lambda u: jnp.where(u > 0, guarded(u) ** 0.5, 0))))
    for size in sizes:
        args = (first / 3, last / 5), size
        yield from (
            abs(got - want) / abs(want).max() for got, want in zip(ours(*args), true(*args), strict=True)
        )


@pytest.mark.slow
def test_rows_that_nearly_fit_keep_their_slopes_although_those_fade_far_away():
    sizes = [1e-7, 1e-5, 1e-4, 1e-3, 1e-2]
    for errors in errors_beside_an_exact_fit(lambda miss, root: jnp.log1p(root(abs(miss))), sizes):
        assert np.max(errors) < 0.02


@pytest.mark.slow
def test_rows_that_nearly_fit_are_not_taken_for_corners_beside_a_limit():
    def term(miss, root):
        return root((miss * miss).sum(1)) + jnp.cos(root((miss * miss).sum(1)))

    *close, far_first, far_last = errors_beside_an_exact_fit(term, [1e-7, 2e-6, 1e-2])
    # Rows this close can hide every trend, and the NaN then stays.
    assert not any((errors > 0.02).any() for errors in close)
    assert (far_first < 0.02).all() and (far_last < 0.02).all()


@pytest.mark.slow
def test_steps_that_move_nothing_are_no_evidence_for_a_zero_slope():
    got = gradient(lambda v: jnp.sin(norm(v * 1e-20)) * v[0] / guarded(norm(v * 1e-20)), jnp.zeros(2))
    assert np.isnan(got[0]) or got[0] == pytest.approx(1, rel=1e-2)


# Each is `x - 3` near 3, the last on its domain.
SIGNED_NORMS = {
    "copysign": lambda x: jnp.copysign(norm(x - 3), x - 3),
    "where": lambda x: jnp.where(x >= 3, 1, -1) * norm(x - 3),
    "cond": lambda x: lax.cond(x >= 3, lambda: norm(x - 3), lambda: -norm(x - 3)),
    "floor": lambda x: (2 * jnp.floor(x) - 5) * norm(x - 3),
    "argmax": lambda x: (1 - 2 * jnp.stack([x, 3]).argmax()) * norm(x - 3),
    "domain": lambda x: norm(x - 3) + (x - 3) ** 2.5,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SIGNED_NORMS)
def test_a_norm_that_is_given_a_sign_has_a_derivative(name):
    assert_close(gradient(SIGNED_NORMS[name], 3.0, jit=quick_jit), 1.0, 1e-3)


@pytest.mark.slow
def test_a_step_that_one_term_loses_and_another_keeps_shows_no_limit():
    def deviance_residual(count):
        return jnp.sign(count - 2) * jnp.sqrt(2 * (count * jnp.log(count / 2) - (count - 2)))

    assert_close(gradient(deviance_residual, 2.0), 0.5**0.5, 3e-3)


@pytest.mark.slow
def test_any_length_scale():
    def matern(x, length):
        r = 3**0.5 * norm(x) / length
        return (1 + r) * jnp.exp(-r)

    curvature = jax.jit(jax.hessian(sn.stabilize(matern)))
    lengths = np.geomspace(1e-9, 1e7, 40, dtype="float32")
    errors = np.array([curvature(jnp.zeros(2), length) * length**2 for length in lengths]) + 3 * np.eye(2)
    # Now and then it cannot tell an element, and leaves the NaN.
    assert np.nanmax(abs(errors)) < 0.015 and np.isnan(errors).mean() < 0.05


@pytest.mark.parametrize("dtype", slow_except(["float16", "bfloat16", "float64"], "float16"))
def test_every_dtype(dtype):
    with jax.enable_x64(dtype == "float64"):
        got = gradient(lambda x: jnp.cos(jnp.sqrt(x)[np.arange(2)]).sum(), jnp.zeros(2, dtype))
    assert got.dtype == dtype
    assert_close(got, np.full(2, -0.5), max(1e-10, 2 * float(jnp.finfo(dtype).eps)))


@pytest.mark.slow
def test_a_loop_that_a_step_would_never_let_end():
    def f(x):
        root = jnp.sqrt(x)
        count = lax.while_loop(lambda c: (c < 1) | (root > 0), lambda c: c + 1, 0)
        return jnp.where(count > 0, jnp.cos(root), 0)

    assert_close(gradient(f, 0.0), -0.5, 1e-3)


@pytest.mark.slow
def test_a_loss_that_holds_a_derivative_is_wrapped_outside():
    def loss(p, square):
        return jnp.sum((jax.grad(lambda x: jnp.exp(-p[0] * square(x)))(p[1:]) - 1) ** 2)

    p = jnp.array([1.5, 0, 0])
    ours = quick_jit(jax.value_and_grad(sn.stabilize(lambda p: loss(p, lambda x: norm(x) ** 2))))(p)
    assert_close(ours, jax.jit(jax.value_and_grad(lambda p: loss(p, lambda x: x @ x)))(p), 2e-3)


@pytest.mark.slow
def test_an_inner_function_that_is_not_finite_keeps_its_bad_derivative():
    def loss(k, x):
        return k * jax.grad(lambda x: jnp.log(x) + jnp.sqrt(x - 1 + (x == 0)))(x)

    step = jax.jit(jax.value_and_grad(sn.stabilize(loss)))
    assert not np.isfinite(step(2.0, 0.0)).any()
    assert_close(step(2.0, 1.0), (2.0, 1.0))


@pytest.mark.slow
def test_a_derivative_in_the_data_is_repaired_too():
    """At the centre, the Laplacian of cos(k r) in three dimensions is -3 k**2."""

    def residual(k, x):
        return jnp.trace(jax.hessian(lambda x: jnp.cos(k * (x @ x) ** 0.5))(x)) + jax.grad(
            lambda t: jnp.cos(k * jnp.sqrt(t))
        )(0.0)

    assert_close(
        quick_jit(jax.value_and_grad(sn.stabilize(residual)))(2.0, jnp.zeros(3)), (-14.0, -14.0), 1e-3
    )


@pytest.mark.slow
def test_what_rounding_hides_stays_nan():
    """It is smooth within four floats of the point, and from further away looks like a direction."""

    def f(x):
        v = x * x - 1e6
        return jnp.tanh(norm(v)) * v @ AXIS / guarded(norm(v))

    assert np.isnan(gradient(f, jnp.full(3, 1e3))).all()


@pytest.mark.slow
def test_a_jump_gets_no_limit_and_spoils_no_other():
    def f(p):
        return jnp.sin(norm(p[:2])) / guarded(norm(p[:2])) * (1 + p[0])

    def beside(p):
        return p[0] / guarded(norm(p[:2])) + jnp.cbrt(p[2] ** 3)

    assert np.isnan(gradient(f, jnp.zeros(2))[0])
    assert_close(gradient(beside, jnp.zeros(3)), np.array([1, 0, 1]), 1e-3)


@pytest.mark.slow
def test_a_limit_a_norm_at_zero_and_padding_meet_in_a_network():
    draw = np.random.default_rng(0)
    x, first, last = (draw.standard_normal(shape, "float32") for shape in ((32, 20), (20, 24), (24, 4)))
    x[-3:] = 0
    params = {
        "first": first / 4,
        "bias": np.zeros(24, "float32"),
        "turn": np.zeros((24, 3), "float32"),
        "last": last,
    }

    def loss(p, turn=rotated, size=norm):
        hidden = jax.nn.relu(x @ p["first"] + p["bias"])
        fit = (jax.vmap(turn)(hidden @ p["turn"]) - x[:, 0]) ** 2
        return fit.mean() + size(hidden @ p["last"], axis=-1).mean() + size(p["turn"], axis=0).sum()

    assert_close(
        gradient(loss, params, jit=quick_jit),
        jax.jit(lambda p: jax.grad(loss)(p, rotated_series, flat_norm))(params),
        2e-3,
        1e-3,
    )


@pytest.mark.slow
def test_xla_compiles_a_long_formula_once_and_not_into_each_reader():
    def f(x):
        y = jnp.cos(jnp.sqrt(x))
        for _ in range(20):
            y = y * (0.5 + 0.5 * y)
        return y

    lowered = jax.jit(jax.grad(sn.stabilize(f))).lower(0.0)
    compiled = lowered.compile()
    assert_close(compiled(0.0), -0.5 * 1.5**20, 1e-3)
    assert compiled.as_text().count("\n") < 2 * lowered.as_text().count("\n")
