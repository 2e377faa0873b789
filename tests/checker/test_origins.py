"""What counts as an origin."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend import source_info_util
from jax.scipy.special import ndtri

import stablenum as sn
from tests.support import blamed, failure

X = jnp.array([4.0, -1.0, 0.0, 9.0])


def test_operands_come_from_an_element_that_reached_an_output():
    def f(x):
        roots = jnp.sqrt(x)  # guilty
        return roots[2:]

    origin = blamed(f, jnp.array([-1.0, -2.0, 4.0, -7.0]))
    assert (origin.index, origin.operands, origin.count) == ((3,), (-7.0,), 3)
    assert (origin.phase, origin.primitive, origin.dtype, origin.file) == (
        "forward",
        "sqrt",
        "float32",
        __file__,
    )


def test_a_dropped_nan_is_masked_and_no_origin():
    def f(x):
        logs = jnp.where(x > 0, jnp.log(x), 1.0)
        return logs / x  # guilty

    report = failure(f, X).report
    assert [o.primitive for o in report.origins] == ["div"]
    assert [(o.primitive, o.count) for o in report.masked] == [("log", 2)]
    assert report == sn.Report.from_dict(sn.diagnose(f, X).to_dict() | {"step": 0})


def test_a_fault_behind_an_earlier_one_is_not_called_masked():
    report = sn.diagnose(lambda x: jnp.log(x) + jnp.maximum(jnp.sqrt(x), 0), -jnp.ones(2))
    assert [o.primitive for o in report.origins] == ["log"]
    assert report.masked == ()


def test_a_librarys_spare_nan_literal_is_not_listed():
    assert sn.diagnose(jnp.std, X).masked == ()


def test_each_output_has_its_own_origin_earliest_first():
    report = failure(lambda x: {"b": jnp.sqrt(x), "a": jnp.arccos(x), "fine": x}, X).report
    assert report.outputs == ("out/a", "out/b")
    assert [o.primitive for o in report.origins] == ["sqrt", "acos"]


def test_an_overflow_that_becomes_nan_is_the_origin():
    def f(x):
        big = jnp.exp(20 * x)  # guilty
        return big - big.mean()

    origin = blamed(f, X)
    assert origin.details["Spread"].endswith(f":{origin.line + 1}")
    assert f"{np.exp(180.0):.3g}".replace("+", "") in origin.details["True size"]


def test_a_nan_operand_outranks_an_earlier_infinite_one():
    def f(x):
        big = jnp.exp(x + 200)
        return big + jnp.log(x)  # guilty

    assert blamed(f, -jnp.ones(1)).primitive == "log"


@pytest.mark.parametrize("closed_over", [False, True])
def test_a_written_infinity_is_blameless(closed_over):
    mask = np.array([0, -np.inf, 0, 0], np.float32)

    def f(x):
        scores = x + mask if closed_over else jnp.where(x < 0, -jnp.inf, x)
        return scores * (x > 0).astype(x.dtype).cumprod()  # guilty

    assert blamed(f, X).cause == "0 * inf"


def test_arithmetic_that_carries_a_written_infinity_to_the_loss_fails():
    def loss(x):
        scores = jnp.where(x < 0, -jnp.inf, x)  # guilty
        return -jax.nn.log_softmax(scores)[1]

    assert "infinite constant" in blamed(loss, X).cause


def test_an_infinity_that_a_library_returns_is_blamed_on_the_call():
    def f(p):
        z = ndtri(p)  # guilty
        return z

    origin = blamed(f, jnp.array([0.5, 0.0]))
    assert origin.index == (1,) and "ndtri" in origin.cause


def test_a_library_that_answers_nan_with_nan_is_not_blamed():
    def f(x):
        y = jnp.sqrt(x)  # guilty
        return jnp.median(y), jnp.hypot(y, 1.0)

    blamed(f, X)


def test_a_bad_argument_is_named_with_its_path_count_and_first_index():
    batch = {"images": jnp.ones((2, 3)).at[1, 1:].set(jnp.nan)}
    origin = failure(lambda w, batch: w * batch["images"].sum(), 2.0, batch).report.origin
    assert (origin.phase, origin.argument, origin.count, origin.index) == ("input", "batch/images", 2, (1, 1))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_closed_over_array_is_blamed_where_it_is_first_read(bad):
    table = jnp.array([1.0, bad, 2.0, 3.0])

    def f(x):
        x = x + 1
        y = jnp.where(x < 100, table, x)  # guilty
        return y * x

    assert blamed(jax.jit(f), X).phase == "input"


def test_two_calls_that_share_a_cached_trace_are_told_apart():
    root = jax.jit(jnp.sqrt)

    def f(x):
        first = root(abs(x))
        return first + root(x)  # guilty

    blamed(f, X)


def test_a_fault_that_only_fusion_makes():
    def f(a, b):
        return jnp.sqrt(a * a - b * b)  # guilty

    a = jnp.linspace(0.1, 0.7, 32)
    compiled_fails = bool(jnp.isnan(jax.jit(f)(a, a + 0)).any())
    report = sn.diagnose(f, a, a + 0)
    assert report.ok != compiled_fails
    if compiled_fails and jax.default_backend() == "cpu":
        assert (report.origin.primitive, report.notes) == ("sqrt", ())


def test_a_fault_that_fusion_removes_is_not_blamed(driver):
    def f(x, mask):
        dropped = jnp.log(x) * mask  # XLA makes this a select.
        return dropped + jnp.sqrt(x + 2)

    x, mask = jnp.array([-1.0, -3.0]), jnp.array([False, False])
    origin = failure(f, x, mask).report.origin
    removed = np.isfinite(jax.jit(f)(x, mask)[0])
    assert (origin.primitive, origin.index) == (("sqrt", (1,)) if removed else ("log", (0,)))


def _rmse(x):
    logs = jnp.log(x)
    return jnp.sqrt(jnp.mean(logs**2))


@pytest.mark.parametrize(
    ("fn", "x", "phase", "primitive"),
    [
        (jax.grad(_rmse), -1.0, "forward", "log"),
        (jax.grad(jax.checkpoint(_rmse)), -1.0, "forward", "log"),
        (jax.grad(_rmse), 1.0, "backward", "div"),
        (jax.grad(jax.checkpoint(_rmse)), 1.0, "backward", "div"),
        (jax.jacfwd(_rmse), 1.0, "backward", "div"),
        (jax.grad(lambda x: lax.acos(x).sum()), 1.0, "backward", "rsqrt"),
        (jax.hessian(lambda x: (x**1.5).sum()), 0.0, "backward", "pow"),
    ],
)
def test_phase(fn, x, phase, primitive):
    origin = failure(fn, jnp.full(2, x)).report.origin
    assert (origin.phase, origin.primitive) == (phase, primitive)


@pytest.mark.parametrize(
    "dtype", ["float16", "bfloat16", "float64", "complex64", "float8_e5m2", "float8_e4m3fn"]
)
def test_every_float_dtype(dtype):
    def f(x, y):
        return lax.div(x, y)  # guilty

    with (
        jax.enable_x64(dtype == "float64"),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
    ):
        origin = blamed(f, jnp.array([2, 0], dtype), jnp.array([1, 0], dtype))
    assert (origin.dtype, origin.index, origin.operands) == (dtype, (1,), (0, 0))


def test_a_half_precision_product_reports_its_true_peak():
    def f(a, b):
        return a @ b  # guilty

    origin = blamed(
        f, jnp.full((2, 8), 300.0, jnp.float16).at[0].set(1), jnp.full((8, 3), 100.0, jnp.float16)
    )
    assert (origin.count, origin.index, origin.operands) == (3, (1, 0), (300, 100))
    assert "2.4e5" in origin.details["True size"] and "65504" in origin.details["True size"]


@pytest.mark.parametrize(("x", "underflow"), [(-200.0, True), (-np.inf, False)])
def test_a_zero_that_is_an_underflow_is_called_one(x, underflow):
    def f(logits):
        weights = jnp.exp(logits)
        return weights / weights.sum()  # guilty

    origin = blamed(f, jnp.full(3, x))
    assert origin.cause.startswith("0/0")
    assert ("underflow" in origin.cause) == underflow
    assert origin.details.get("Underflow", "").endswith(f":{origin.line - 1}") == underflow


def test_safe_functions_pass_a_fault_on_and_add_nothing_to_the_masked():
    def f(x):
        y = jnp.sqrt(x)
        functions = sn.safe_log, sn.safe_norm, sn.safe_std, sn.safe_softmax, sn.safe_normalize
        return [g(y) for g in functions], sn.safe_divide(y, 0.0), sn.safe_norm(1e30 * abs(x))

    report = sn.diagnose(f, X)
    assert (len(report.outputs), [o.source for o in report.origins], report.masked) == (
        6,
        ["y = jnp.sqrt(x)"],
        (),
    )


def test_a_function_of_jax_that_was_first_traced_for_another_line():
    def elsewhere(x):
        return jnp.sin(x)

    x = jnp.ones((3, 7, 5))
    (eqn,) = jax.make_jaxpr(elsewhere)(x).eqns
    with source_info_util.user_context(eqn.source_info.traceback):  # As while a jaxpr is evaluated.
        jax.make_jaxpr(jnp.linalg.norm)(x)

    def f(x):
        return jnp.linalg.norm(x)  # guilty

    blamed(f, 1e30 * x)
