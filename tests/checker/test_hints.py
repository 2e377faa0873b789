"""Each hint is followed literally here, and what that gives is compared with the truth."""

import importlib
import pkgutil
import re

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import optax
import pytest
from flax.training.dynamic_scale import DynamicScale
from jax import lax
from scipy import special

import stablenum as sn
from stablenum._primitives import OPS
from stablenum._report import causes, hints
from stablenum._report.facts import Facts
from tests.support import assert_close, failure

ZERO, MASKED, BIG = jnp.zeros(2), jnp.full(2, -jnp.inf), jnp.array([1.0, 1e25])
ABOVE_ONE, IDS = ZERO + np.nextafter(np.float32(1), 2), jnp.array([1, 1])
LOWEST, FLOOR = float(np.finfo(np.float32).min), -149 * np.log(2)


def origin_of(fn, *args):
    report = failure(fn, *args).report
    assert not report.notes, str(report)
    return report.origin


def _segment_mean(x):
    return jax.ops.segment_sum(x + 1, IDS, 2) / jax.ops.segment_sum(jnp.ones_like(x), IDS, 2)


# By safe function: the cause, the plain code, its argument, the code as the hint has it, and its true value.
REPLACEMENTS = {
    "safe_sqrt": ("sqrt of a negative", jnp.sqrt, ZERO - 1e-9, sn.safe_sqrt, 0),
    "safe_rsqrt": ("rsqrt of 0", lax.rsqrt, ZERO, sn.safe_rsqrt, 0),
    "safe_log": ("log of 0", jnp.log, ZERO, sn.safe_log, FLOOR),
    "safe_divide": ("0/0", lambda x: x / x, ZERO, lambda x: sn.safe_divide(x, x), 0),
    "safe_power": ("fractional power", lambda x: x**0.5, ZERO - 1e-9, lambda x: sn.safe_power(x, 0.5), 0),
    "safe_arccos": ("arccos of a number outside", jnp.arccos, -ABOVE_ONE, sn.safe_arccos, np.pi),
    "safe_arcsin": ("arcsin of a number outside", jnp.arcsin, ABOVE_ONE, sn.safe_arcsin, np.pi / 2),
    "safe_arctanh": ("arctanh of 1", jnp.arctanh, ZERO + 1, sn.safe_arctanh, np.arctanh(1 - 2.0**-24)),
    "safe_var": ("var", lambda x: jnp.var(x, ddof=2), ZERO, lambda x: sn.safe_var(x, ddof=2), 0),
    "safe_std": ("std", lambda x: jnp.std(x, ddof=2), ZERO, lambda x: sn.safe_std(x, ddof=2), 0),
    "safe_mean": ("0/0", lambda x: jnp.average(x, weights=x), ZERO, lambda x: sn.safe_mean(x, weights=x), 0),
    "safe_cosine_similarity": (
        "0/0",
        lambda x: optax.cosine_similarity(x, x),
        ZERO,
        lambda x: sn.safe_cosine_similarity(x, x),
        0,
    ),
    "safe_xlogy": (
        "log of 0",
        lambda x: jax.scipy.special.xlogy(1.0, x),
        ZERO,
        lambda x: sn.safe_xlogy(1.0, x),
        FLOOR,
    ),
    "safe_softmax": (
        "every entry",
        lambda x: jax.nn.softmax(x + MASKED),
        ZERO,
        lambda x: sn.safe_softmax(x + MASKED),
        0,
    ),
    "safe_log_softmax": (
        "every entry",
        lambda x: jax.nn.log_softmax(x + MASKED),
        ZERO,
        lambda x: sn.safe_log_softmax(x + MASKED),
        LOWEST,
    ),
    "safe_logsumexp": (
        "every entry",
        lambda x: jax.nn.logsumexp(x + MASKED),
        ZERO,
        lambda x: sn.safe_logsumexp(x + MASKED),
        LOWEST,
    ),
    "safe_logaddexp": (
        "every entry",
        jax.grad(lambda x: jnp.logaddexp(*(x + MASKED))),
        ZERO,
        lambda x: sn.safe_logaddexp(*(x + MASKED)),
        LOWEST,
    ),
    "safe_cast": (
        "in a cast",
        lambda x: x.astype("float16"),
        ZERO + 7e4,
        lambda x: sn.safe_cast(x, "float16"),
        65504,
    ),
    "safe_segment_max": (
        "empty segment",
        lambda x: 2 * jax.ops.segment_max(x, IDS, 2),
        ZERO + 1,
        lambda x: sn.safe_segment_max(x, IDS, 2),
        0,
    ),
    "safe_segment_min": (
        "empty segment",
        lambda x: 2 * jax.ops.segment_min(x, IDS, 2),
        ZERO + 1,
        lambda x: sn.safe_segment_min(x, IDS, 2),
        0,
    ),
    "safe_segment_mean": ("0/0", _segment_mean, ZERO, lambda x: sn.safe_segment_mean(x + 1, IDS, 2), 0),
}
# These are for a slope that does not exist.
SLOPES = {
    "safe_sqrt": ("sqrt at 0", jnp.sqrt, ZERO, sn.safe_sqrt),
    "safe_norm": ("sqrt at 0", jnp.linalg.norm, ZERO, sn.safe_norm),
    "safe_std": ("sqrt at 0", jnp.std, ZERO, sn.safe_std),
    "safe_arccos": ("arccos at 1", jnp.arccos, ZERO + 1, sn.safe_arccos),
    "safe_arctan2": ("at the origin", lambda x: jnp.arctan2(*x), ZERO, lambda x: sn.safe_arctan2(*x)),
}


@pytest.mark.parametrize("name", REPLACEMENTS)
def test_a_replacement_gives_what_its_hint_says(name):
    cause, plain, x, rewritten, true = REPLACEMENTS[name]
    origin = origin_of(plain, x)
    said = re.search(
        rf"sn\.{name} gives (?:its first argument times )?(the dtype's lowest|[-\d.e]+\d|\d)", origin.hint
    )
    assert cause in origin.cause and said, origin.hint
    assert_close(
        [LOWEST if "lowest" in said[1] else float(said[1]), jnp.ravel(rewritten(x))[0]], [true] * 2, 1e-3
    )


@pytest.mark.parametrize("name", SLOPES)
def test_a_replacement_has_the_zero_slope_that_its_hint_warns_of(name):
    cause, plain, x, rewritten = SLOPES[name]
    origin = origin_of(jax.grad(lambda x: plain(x).sum()), x)
    assert (
        cause in origin.cause
        and f"sn.{name} gives a zero slope here. That is right for padding" in origin.hint
    )
    assert jax.grad(lambda x: rewritten(x).sum())(x).tolist() == [0, 0]
    assert_close(rewritten(x), plain(x))


def test_every_replacement_in_the_tables_is_tried_above():
    named = {*hints.BY_FUNCTION.values(), *(op.domain.safe for op in OPS.values() if op.domain)} - {None}
    assert named <= {*REPLACEMENTS, *SLOPES}


@pytest.mark.parametrize(
    ("primitive", "operands", "value"),
    [
        ("sqrt", (-3.0,), np.nan),
        ("sqrt", (-0.001,), np.nan),
        ("log", (-0.1,), np.nan),
        ("acos", (1.2,), np.nan),
        ("pow", (-2.0, 0.5), np.nan),
        ("div", (3.0, 0.0), np.inf),
        ("convert_element_type", (1e25,), np.inf),
    ],
)
def test_no_safe_function_is_offered_for_an_operand_that_is_plainly_wrong(primitive, operands, value):
    dtype = np.dtype("float16" if primitive.startswith("convert") else "float32")
    (fix,) = causes.explain(Facts("operation", primitive, dtype, value, operands)).fixes
    assert fix.action != "use a safe function" and "sn.safe" not in fix.text


def test_a_difference_of_large_numbers_is_rounding_where_a_small_one_is_not():
    def spread(squares, square):
        return jnp.sqrt(squares - square)

    assert "safe_sqrt" in origin_of(spread, 1e8, 1e8 + 8).hint
    origin = origin_of(spread, 1.0, 9.0)
    assert "safe_sqrt" not in origin.hint and origin.details["Source"].startswith(
        "the operand is `sub` of 1 and 9"
    )


def _weighted(batch):
    return (batch["losses"] * batch["weights"]).sum(-1) / batch["weights"].sum(-1)


@pytest.mark.parametrize(
    ("weights", "source"),
    [
        (jnp.zeros((2, 2)), "the divisor is the sum of `batch/weights`, which is all zeros"),
        (jnp.zeros((2, 2), bool), "the divisor is the sum of `batch/weights`, which is all False"),
        (jnp.array([[1, 0], [0, 0]]), "the divisor is the sum of `batch/weights`, which is 0 at [1,0]"),
        (jnp.array([[1.0, 1.0], [2.0, -2.0]]), "the divisor is `reduce_sum` at"),
    ],
)
def test_a_divisor_is_followed_to_its_birth(weights, source):
    origin = origin_of(_weighted, {"losses": jnp.ones((2, 2)), "weights": weights})
    assert origin.details["Source"].startswith(source)


def test_a_wrapped_count():
    def mean_square(total, count):
        return jnp.sqrt(total / (count + 100))

    origin = origin_of(mean_square, 2.0**33, jnp.int32(2**31 - 50))
    assert "wrapped around in int32" in origin.details["Source"] and "Count in a float" in origin.hint
    assert_close(mean_square(2.0**33, jnp.float32(2**31 - 50)), np.sqrt(2**33 / (2**31 + 50)))


def test_a_probability_that_underflows():
    logits = jnp.array([0.0, -200.0])
    hint = origin_of(lambda x: jnp.log(jax.nn.softmax(x)), logits).hint
    assert "jax.nn.log_softmax" in hint and "safe_log" not in hint
    assert_close(jax.nn.log_softmax(logits), special.log_softmax(np.float64(logits)))


def test_a_probability_that_rounds_to_one():
    assert "log_sigmoid" in origin_of(lambda x: jnp.log1p(-jax.nn.sigmoid(x)), 30.0).hint
    assert_close(jax.nn.log_sigmoid(-30.0), float(-mpmath.log(1 + mpmath.exp(30))))


def test_overflows_whose_result_would_fit():
    x = jnp.array([1.0, 100.0])
    assert "jax.nn.logsumexp" in origin_of(lambda x: jnp.log(jnp.exp(x).sum()), x).hint
    assert_close(jax.nn.logsumexp(x), float(mpmath.log(mpmath.e + mpmath.exp(100))))
    assert "sn.safe_norm gives the norm" in origin_of(jnp.linalg.norm, BIG).hint
    assert_close(sn.safe_norm(BIG), np.linalg.norm(np.float64(BIG)))
    half = jnp.full(2, 300, jnp.float16)
    assert "float32" in origin_of(lambda x: x @ x, half).hint
    assert half.astype("float32") @ half.astype("float32") == 2 * 300**2


def test_masks_that_are_added():
    first, second = jnp.array([True, False, True]), jnp.array([True, False, False])
    origin = origin_of(lambda a, b: jnp.where(a, 0, LOWEST) + jnp.where(b, 0, LOWEST), first, second)
    assert "two masks" in origin.cause and "&" in origin.hint
    assert jax.nn.softmax(jnp.where(first & second, 0, LOWEST)).tolist() == [1, 0, 0]


def test_a_nan_reduction_with_nothing_left():
    x = jnp.array([[1.0, jnp.nan, 4.0], [jnp.nan] * 3])
    origin = origin_of(lambda x: jnp.nanmean(x, 1), x)
    assert (
        origin.cause.startswith("nanmean of a slice")
        and "sn.safe_mean with where=~jnp.isnan(x) gives 0" in origin.hint
    )
    assert sn.safe_mean(x, 1, where=~jnp.isnan(x)).tolist() == [2.5, 0]


def test_a_negative_base_is_not_at_zero():
    assert (
        origin_of(jax.grad(lambda p: jnp.power(-2.0, p)), 2.0).cause
        == "derivative of a power at a negative base"
    )


@pytest.mark.parametrize("kind", ["custom_jvp", "custom_vjp"])
@pytest.mark.parametrize("differentiate", [jax.grad, jax.jacfwd])
def test_a_rule_of_the_users_own(kind, differentiate):
    def slope(x):
        return 2 * x * x / x

    f = getattr(jax, kind)(jnp.square)
    if kind == "custom_jvp":
        f.defjvp(lambda xs, ts: (f(*xs), slope(*xs) * ts[0]))
    else:
        f.defvjp(lambda x: (f(x), x), lambda x, ct: (slope(x) * ct,))
        differentiate = jax.grad
    origin = origin_of(differentiate(lambda x: f(x)), 0.0)
    assert (origin.cause, origin.phase) == ("0/0 in your derivative rule", "backward")


def test_what_only_a_tangent_needs_is_backward():
    origin = origin_of(
        lambda x, t: jax.jvp(lambda x: jnp.sum(x @ x), (x,), (t,)),
        jnp.full((2, 2), 1e10),
        jnp.full((2, 2), 1e30),
    )
    assert (origin.cause, origin.phase) == ("float32 overflow", "backward")


def test_an_overflow_under_loss_scaling():
    def step(w, scale):
        scale, fits, _, grad = scale.value_and_grad(
            lambda w: (3 * w.astype("float16")).astype("float32").sum()
        )(w)
        return jnp.where(fits, w - grad, w), scale, {"norm": jnp.linalg.norm(grad)}

    assert "ignore=" in origin_of(step, ZERO, DynamicScale()).hint
    guarded, state = sn.guard(step, ignore="norm"), (ZERO, DynamicScale())
    for _ in range(3):  # The scale fits once it is down to 2**14.
        state = guarded(*state)[:2]
    assert state[0].tolist() == [-3, -3]


def _sgd(w):
    return optax.apply_updates(w, optax.sgd(0.1).update(w * w, optax.sgd(0.1).init(w))[0])


def test_a_learning_rate_is_named_only_where_there_is_an_optimizer():
    assert ["learning rate" in origin_of(f, BIG).hint for f in (_sgd, lambda w: w * w)] == [True, False]


def test_a_gradient_that_overflows_adam():
    def first_update(tx):
        return lambda g: tx.update(g, tx.init(ZERO))

    hint = origin_of(first_update(optax.adam(0.1)), BIG).hint
    assert "sn.safe_clip_by_global_norm" in hint and "sn.skip_nonfinite" in hint
    clipped = np.float64(BIG) / 1e25
    update, _ = first_update(optax.chain(sn.safe_clip_by_global_norm(1.0), optax.adam(0.1)))(BIG)
    assert_close(update, -0.1 * clipped / (clipped + 1e-8), 1e-4)
    assert first_update(sn.skip_nonfinite(optax.adam(0.1)))(BIG)[0].tolist() == [0, 0]


def test_a_fault_inside_a_library(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages" / "optics").mkdir(parents=True)
    (folder / "lenses.py").write_text(
        "def logged(f):\n    def call(*args, **kwargs):\n        return f(*args, **kwargs)\n    return call\n"
        "@logged\ndef power(x):\n    return x / x\n"
    )
    monkeypatch.syspath_prepend(folder.parent)
    lenses = importlib.import_module("optics.lenses")
    origin = origin_of(lambda x: lenses.power(x), ZERO)
    assert (origin.file, origin.details["Inside"]) == (__file__, "optics/lenses.py:7  return x / x")
    assert origin.hint.startswith("Keep the arguments of optics.lenses.power away")


@pytest.mark.parametrize(
    ("f", "cause"),
    [
        (jnp.linalg.cholesky, "not positive definite"),
        (jnp.linalg.inv, "singular"),
        (lambda a: jnp.linalg.slogdet(a)[1], "singular"),
    ],
)
def test_a_factorization_says_what_is_wrong_with_the_matrix(f, cause):
    origin = origin_of(f, jnp.ones((2, 2)))
    assert cause in origin.cause and "identity" in origin.hint
    shifted = np.ones((2, 2)) + 0.01 * np.eye(2)
    oracle = getattr(np.linalg, f.__name__, lambda a: np.linalg.slogdet(a)[1])
    assert_close(f(jnp.asarray(shifted)), oracle(shifted), 1e-3)


@pytest.mark.parametrize(("label", "advice"), [(7, "enlarge the table"), (-100, "replace it with 0")])
def test_an_index_out_of_range_is_shown_as_it_was_given(label, advice):
    origin = origin_of(
        lambda table, ids: jnp.take(table, ids, axis=0), jnp.ones((3, 2)), jnp.array([1, label])
    )
    assert "out of range" in origin.cause and advice in origin.hint
    assert origin.operands == tuple(sorted([1, label]))


@pytest.mark.parametrize("join", [jnp.concatenate, jnp.stack])
def test_a_zero_is_followed_through_the_one_operand_of_a_join_that_holds_it(join):
    parts = {name: jnp.ones((2, 3)) for name in "abcde"}
    parts["d"] = parts["d"].at[1, 0].set(0)
    report = sn.diagnose(lambda parts: jnp.log(join(list(parts.values()), axis=1)), parts)
    assert "`parts/d`, which is 0 at [1,0]" in report.origin.details["Source"]


@pytest.mark.parametrize("divide", [jnp.divide, jax.jit(lambda x, y: x / y)], ids=["inline", "in a call"])
@pytest.mark.parametrize(
    ("spread", "words"), [([2.0, 0.0, 1.0], "is 0 at [1]"), ([0.0, 0.0, 0.0], "is all zeros")]
)
@pytest.mark.parametrize("array", [np.array, jnp.array])
def test_a_zero_is_followed_to_a_closed_over_array(divide, spread, words, array):
    spread = array(spread, np.float32)
    origin = origin_of(lambda x: divide(x, spread), jnp.ones((2, 3)))
    assert origin.details["Source"] == f"the divisor is a closed-over float32[3], which {words}"


def test_a_zero_that_cannot_be_followed_is_not_blamed_on_a_broadcast():
    def step(x, spreads):
        return jax.lax.map(lambda spread: x / spread, spreads)

    origin = origin_of(step, jnp.ones((2, 3)), jnp.array([[2.0, 0.0, 1.0]]))
    assert origin.cause == "division by zero" and "broadcast" not in origin.details.get("Source", "")


def test_a_slope_at_an_underflow_gets_no_stand_in():
    x = np.float32(-200)
    hint = sn.diagnose(jax.grad(lambda x: jnp.log(jax.nn.sigmoid(x))), x).origin.hint
    assert "jax.nn.log_sigmoid" in hint and "sn.s" not in hint, hint
    assert jax.grad(jax.nn.log_sigmoid)(x) == pytest.approx(1 / (1 + np.exp(-200.0)))


@pytest.mark.parametrize("product", [jnp.prod, jnp.cumprod])
def test_a_product_with_a_zero_factor_has_not_underflowed(product):
    origin = origin_of(lambda x: jnp.log(product(x)), jnp.array([1, 0.5, 0]))
    assert origin.cause == "log of 0" and "`x`, which is 0 at [2]" in origin.details["Source"]


TENTHS = np.full(60, 0.1, np.float32)
# What the hint says, the plain code, the code as the hint has it, and the true value.
LOG_SPACE = {
    "slogdet": (
        lambda x: jnp.log(jnp.linalg.det(jnp.diag(x))),
        lambda x: jnp.linalg.slogdet(jnp.diag(x))[1],
        60 * np.log(0.1),
    ),
    "sum the logarithms": (lambda x: jnp.log(x.prod()), lambda x: jnp.log(x).sum(), 60 * np.log(0.1)),
    "gammaln": (
        lambda x: jnp.log(jax.scipy.special.gamma(500 * x[0])),
        lambda x: jax.scipy.special.gammaln(500 * x[0]),
        special.gammaln(50),
    ),
}


@pytest.mark.parametrize("words", LOG_SPACE)
def test_the_way_into_log_space_suits_the_function(words):
    plain, rewritten, true = LOG_SPACE[words]
    assert words in origin_of(plain, TENTHS).hint
    assert_close(rewritten(TENTHS), true)


@pytest.mark.parametrize("floor", [jnp.add, jnp.maximum])
def test_an_epsilon_that_float16_rounds_to_zero(floor):
    x = np.float16([0, 2])
    origin = origin_of(lambda x: x / floor(abs(x), 1e-8), x)
    assert "a constant that is 0 in float16" in origin.details["Source"]
    epsilon = float(re.search(r"raise it to ([\d.e-]+),", origin.hint)[1])
    assert_close(x / floor(abs(x), epsilon), np.float64([0, 1]), 1e-3)
    assert "epsilon" not in origin_of(lambda x: 1 / jax.nn.relu(x), x).hint


def test_a_mask_that_is_too_large_for_float16():
    x, kept = np.float16([1, 2, 3]), np.array([True, True, False])
    origin = origin_of(lambda x, kept: x + jnp.where(kept, 0.0, -1e9).astype(x.dtype), x, kept)
    assert "jnp.finfo(dtype).min with jnp.where" in origin.hint
    masked = jax.nn.softmax(jnp.where(kept, x, jnp.finfo(x.dtype).min))
    assert_close(masked, np.append(special.softmax([1, 2]), 0), 1e-3)


def test_a_cause_and_its_fixes_are_data_that_survive_json():
    report = sn.diagnose(jax.grad(jnp.linalg.norm), ZERO)
    data = report.to_dict()
    origin = sn.Report.from_dict(data).origin
    assert origin == report.origin and origin.kind == "singular derivative"
    assert [fix.action for fix in origin.fixes] == ["use a safe function", "stabilize"]
    assert {"kind", "fixes"}.isdisjoint(data["origins"][0]), "release 0.2 would refuse these"


def test_stabilize_is_offered_for_a_forward_fault_only_under_a_gradient_and_with_its_condition():
    def loss(x):
        return jnp.where(x > 0, x * jnp.log(x), 0).sum()

    assert "stabilize" not in origin_of(jnp.log, ZERO).hint
    assert "stabilize" not in origin_of(jax.value_and_grad(lambda x: jnp.log(x).sum()), ZERO).hint
    origins = sn.diagnose(jax.grad(loss), ZERO).origins
    assert "If the loss is finite" in next(origin for origin in origins if origin.phase == "forward").hint


def test_an_infinite_bound_over_a_scale_is_no_small_divisor():
    origin = origin_of(jax.grad(lambda scale: jax.nn.sigmoid(jnp.inf / scale)), 2.0)
    assert origin.cause == "derivative of a quotient with an infinite operand"


def test_a_cancellation_is_seen_behind_an_epsilon():
    def spread(squares, square):
        return lax.rsqrt(squares - square + 1e-6)

    origin = origin_of(spread, 4e6, 4e6 + 0.25)
    assert "`sub` of 4e6 and 4e6" in origin.details["Source"] and "jnp.var" in origin.hint


def test_a_step_of_a_solver_past_zero_is_told_from_a_wrong_sign():
    def burn(fuel):
        return lax.fori_loop(0, 40, lambda _, fuel: fuel - 0.3 * fuel**0.5, fuel)

    assert "clamp its state" in origin_of(burn, 2.0).hint
    assert "only hide" in origin_of(lambda x: jnp.sqrt(x - 3), 1.0).hint


@pytest.mark.parametrize(
    ("plain", "words", "rewritten", "true"),
    [
        (
            lambda x: jnp.log(jnp.cosh(9 * x)),
            "logaddexp",
            lambda x: jnp.logaddexp(9 * x, -9 * x) - np.log(2),
            180 - np.log(2),
        ),
        (
            lambda x: jnp.log(jax.scipy.special.ndtr(x)),
            "log_ndtr",
            jax.scipy.special.log_ndtr,
            special.log_ndtr(-20),
        ),
    ],
    ids=["cosh", "ndtr"],
)
def test_a_function_with_its_own_logarithm_is_sent_there(plain, words, rewritten, true):
    assert words in origin_of(plain, -20.0).hint
    assert_close(rewritten(-20.0), true)


def test_every_function_that_an_origin_names_can_be_imported():
    scale = optax.contrib.normalize()
    for step in (lambda x: scale.update(x, scale.init(x))[0], jax.scipy.stats.expon.logcdf, jnp.linalg.cond):
        for name in origin_of(step, jnp.zeros((2, 2))).via:
            assert callable(pkgutil.resolve_name(name)), name


def test_a_derivative_inside_a_function_with_its_own_rule_is_a_derivative():
    slope = jax.custom_jvp(lambda x: jax.jvp(lambda x: x**0.5, (x,), (1.0,))[1])
    slope.defjvp(lambda xs, ts: (slope(*xs), ts[0]))
    assert origin_of(lambda x: slope(x), 0.0).cause == "derivative of a power at 0"


def test_doubling_can_overflow():
    origin = origin_of(lambda x: 2 * x, 3e38)
    assert (origin.primitive, origin.kind) == ("mul", "overflow")
