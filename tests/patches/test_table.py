"""Each row of the table cures one program, by the measure of NumPy and SciPy, and is refused for another."""

import types

import numpy as np
import pytest
import scipy.special
import scipy.stats

from stablenum._patch import candidates, writing
from stablenum._patch.table import TABLE
from tests.patches.support import assert_true, cured, refused, write

pytestmark = pytest.mark.slow
IMPORTS = """import jax
import optax
from jax.nn import log_softmax, logsumexp, sigmoid, softmax
from jax.numpy import *
from jax.numpy.linalg import det, norm
from jax.lax import rsqrt
from jax.scipy import stats
from jax.scipy.special import erf, erfc, factorial, gamma, i0, ndtr, xlogy


"""
IN_FLOAT64 = {
    **vars(np),
    **{name: getattr(scipy.special, name) for name in ("softmax", "erf", "erfc", "gamma", "i0", "ndtr")},
    **{"sigmoid": scipy.special.expit, "factorial": lambda x: scipy.special.gamma(x + 1)},
    **{"det": np.linalg.det, "norm": np.linalg.norm, "stats": scipy.stats, "rsqrt": lambda x: x**-0.5},
    "optax": types.SimpleNamespace(),
}
INF = np.inf

# An expression, an x at which it fails in float32 alone, and one at which float64 is no evidence either.
OF_SIZE = {
    "log(softmax(x, **k))": ("log(softmax(x, axis=0))", [120, 1], [900, 1]),
    "log(exp(x) / sum(exp(x), **k))": ("log(exp(x) / sum(exp(x)))", [120, 1], [900, 1]),
    "log(pick(softmax(x, **k)))": ("log(take(softmax(x), array([1, 1, 0]), axis=0))", [120, 1], [900, 1]),
    "log(pick(exp(x)) / sum(exp(x), **k))": ("log(exp(x + 1)[1] / exp(x + 1).sum())", [120, 1], [900, 1]),
    "log(exp(y) / sum(exp(x), **k))": ("log(exp(x[1]) / exp(x).sum())", [120, 1], [900, 1]),
    "log(exp(y) / (exp(y) + sum(exp(x), **k)))": (
        "log(exp(x[1]) / (exp(x[1]) + exp(x).sum()))",
        [120, 1],
        [900, 1],
    ),
    "log(sum(b * (exp(x) / c), **k))": ("log(sum(0.5 * (exp(x) / 3)))", [-120, -121], [-900, -901]),
    "log(sum(b * pdf(x, *rest), **k))": ("log(sum(0.5 * stats.laplace.pdf(x, 1)))", [120, 121], [900, 901]),
    "log(sum(b * softmax(x, **k), **k))": ("log(sum(softmax(x) * arange(2), 0))", [120, 1], [900, 1]),
    "exp(x) / sum(exp(x), **k)": ("exp(x) / exp(x).sum(0)", [100, 99], [900, 899]),
    "log(sum(exp(x), **k))": ("log(sum(exp(x), 0))", [100, 99], [900, 899]),
    "log(sum(b * exp(x), **k))": ("log(sum(exp(x) * arange(2)))", [100, 99], [900, 899]),
    "log(mean(exp(x), **k))": ("log(mean(exp(x)))", [100, 99], [900, 899]),
    "log(1 + exp(x))": ("log1p(exp(x))", [100, 1], [900, 1]),
    "log(exp(x) + exp(y))": ("log(exp(x) + exp(x - 1))", [100, 1], [900, 1]),
    "log(a * exp(x) + b * exp(y))": ("log(0.3 * exp(x) + 0.7 * exp(2 * x))", [-120, 1], [-900, 1]),
    "log(sigmoid(x))": ("log(sigmoid(x))", [-120, 1], [-900, 1]),
    "log(1 - sigmoid(x))": ("log(1 - sigmoid(x))", [20, 1], [900, 1]),
    "log(1 / (1 + exp(x)))": ("log(1 / (1 + exp(-x)))", [-120, 1], [-900, 1]),
    "log(1 - 1 / (1 + exp(x)))": ("log(1 - 1 / (1 + exp(-x)))", [20, 1], [900, 1]),
    "1 / (1 + exp(x))": ("slope(lambda x: 1 / (1 + exp(-x)))", [-100, 1], [-900, 1]),
    "exp(x) / (1 + exp(x))": ("exp(x) / (1 + exp(x))", [100, 1], [900, 1]),
    "exp(x) / (exp(x) + exp(y))": ("exp(x) / (exp(x) + exp(x - 1))", [100, 1], [900, 1]),
    "(exp(x) - exp(-x)) / (exp(x) + exp(-x))": (
        "(exp(x) - exp(-x)) / (exp(x) + exp(-x))",
        [100, 1],
        [900, 1],
    ),
    "(exp(x) - 1) / (exp(x) + 1)": ("(exp(2 * x) - 1) / (exp(2 * x) + 1)", [100, 1], [900, 1]),
    "a / (1 + exp(x))": ("slope(lambda x: x / (1 + exp(-x)))", [-100, 1], [-900, 1]),
    "sinh(x) / cosh(x)": ("sinh(x) / cosh(x)", [100, 1], [900, 1]),
    "log(cosh(x))": ("log(cosh(x))", [-100, 1], [900, 1]),
    "log(sinh(x))": ("log(sinh(x))", [100, 1], [900, 1]),
    "log(1 - tanh(x) ** 2)": ("log(1 - square(tanh(x)))", [11, 1], [900, 1]),
    "log(exp(x) - 1)": ("log(expm1(x))", [100, 0.1], [900, 1]),
    "log(exp(x) - exp(y))": ("log(exp(x) - exp(x - 2))", [100, 1], [900, 1]),
    "log(det(x))": ("log(det(diag(tile(x, 2))))", [1e-30, 1e-20], [1e-30, 0]),
    "log(abs(det(x)))": ("log(abs(det(diag(tile(x, 2)))))", [1e-30, -1e-20], [1e-30, 0]),
    "log(cdf(x, *rest, **k))": ("log(stats.norm.cdf(x, 1, scale=2))", [-40, 1], [-900, 1]),
    "log(1 - cdf(x, *rest, **k))": ("log(1 - stats.norm.cdf(x))", [6, 1], [900, 1]),
    "log(sf(x, *rest, **k))": ("log(stats.norm.sf(x))", [20, 1], [900, 1]),
    "log(pdf(x, *rest, **k))": ("log(stats.laplace.pdf(x))", [120, 1], [900, 1]),
    "log(pmf(x, *rest, **k))": ("log(stats.poisson.pmf(2, x))", [150, 1], [900, 1]),
    "pdf(x) / cdf(x)": ("stats.norm.pdf(x) / stats.norm.cdf(x)", [-16, 1], [-900, 1]),
    "log(ndtr(x))": ("log(ndtr(x))", [-20, 1], [-900, 1]),
    "log(a * (1 + erf(x)))": ("log(0.5 * (1 + erf(x)))", [-4.5, 1], [-900, 1]),
    "log(erfc(x))": ("log(erfc(x))", [12, 1], [900, 1]),
    "log(gamma(x))": ("log(gamma(x))", [50, 3], [900, 1]),
    "log(factorial(x))": ("log(factorial(x))", [50, 3], [900, 1]),
    "log(i0(x))": ("log(i0(x))", [100, 1], [900, 1]),
    "log(prod(x, **k))": ("log(x.prod())", [1e-30, 1e-20], [1e-30, 0]),
    "prod(x, **k) ** a": ("prod(x) ** (1 / 3)", [1e30, 1e20], [1e30, -1e20]),
    "log(exp(x))": ("log(exp(x))", [100, 1], [900, 1]),
    "log(a * exp(x))": ("log(3 * exp(x))", [-120, 1], [-900, 1]),
    "log(exp(x) / a)": ("log(exp(x) / 3)", [-120, 1], [-900, 1]),
    "exp(x) / exp(y)": ("exp(x) / exp(x - 1)", [100, 1], [900, 1]),
    "exp(x) * exp(y)": ("exp(x) * exp(1 - x)", [120, 1], [900, 1]),
    "sqrt(sum(x ** 2, **k))": ("sqrt(sum(x * x))", [3e30, 4e30], [3e38, 3e38]),
    "sqrt(x ** 2 + y ** 2)": ("(x[0] ** 2 + x[1] ** 2) ** 0.5", [3e30, 4e30], [3e38, 3e38]),
    "mean(x ** 2, **k) - mean(x, **k) ** 2": ("rsqrt(mean(x**2) - mean(x) ** 2)", [4096, 4096.25], [5, 5]),
    "exp(x) - 1": ("1 / (exp(x) - 1)", [1e-9, 1], [0, 1]),
    "1 - exp(x)": ("log(1 - exp(x))", [-1e-9, -1], [0, -1]),
    "log(1 + x)": ("1 / log(1 + x)", [1e-9, 1], [0, 1]),
    "1 - cos(x)": ("log(1 - cos(x))", [1e-4, 1], [0, 1]),
    "1 - sigmoid(x)": ("1 / (1 - sigmoid(x))", [20, 1], [900, 1]),
}
# An expression, the x at which it is singular, the true result, and an expression in which the edit is wrong.
AT_POINT = {
    "x / norm(x, **k)": ("x / norm(x)", [0, 0], [0, 0], "cos(x / norm(x))"),
    "norm(x, **k)": (
        "slope(norm)",
        [0, 0],
        [0, 0],
        "slope(lambda x: x * sin(norm(x)) / where(x @ x > 0, norm(x), 1))",
    ),
    "cosine_similarity(x, y, **k)": (
        "optax.cosine_similarity(x, x + 1)",
        [0, 0],
        0,
        "exp(optax.cosine_similarity(x, x + 1))",
    ),
    "std(x, **k)": ("slope(lambda x: x.std())", [3, 3], [0, 0], "exp(std(x[:1], ddof=1))"),
    "a * log(x)": ("x * log(x)", [0, 2], [0, 2 * np.log(2)], "(x + 1) * log(x)"),
    "x / y": ("x / x.sum()", [0, 0], [0, 0], "(x + 1) / x.sum()"),
    "sqrt(x)": ("slope(lambda x: x * sqrt(x))", [0, 4], [0, 3], "slope(lambda x: cos(sqrt(x)))"),
    "rsqrt(x)": ("x * rsqrt(x)", [0, 4], [0, 2], "rsqrt(x)"),
    "x ** a": ("slope(lambda x: (x * x) ** 0.75)", [0, 4], [0, 3], "x**-1.5"),
    "xlogy(a, x)": ("slope(lambda x: xlogy(arange(2.0), x))", [0, 4], [0, 0.25], "xlogy(1.0, x)"),
    "log(x)": ("x * (log(x) - 1)", [0, 1], [0, -1], "log(x)"),
    "arccos(x)": ("arccos(x)", [1.0000001, 0], [0, np.pi / 2], "1 / arccos(x)"),
    "arcsin(x)": ("arcsin(x)", [1.0000001, 0], [np.pi / 2, 0], "arcsin(x) + arcsin(2 * x)"),
    "arctan2(y, x)": (
        "slope(lambda x: x[0] * x[1] * arctan2(x[0], x[1]))",
        [0, 0],
        [0, 0],
        "slope(lambda x: arctan2(x[0], x[1])) + log(x)",
    ),
    "var(x, **k)": ("var(x[:1], ddof=1) + x", [3, 4], [3, 4], "exp(var(x[:1], ddof=1))"),
    "mean(x, **k)": ("mean(x, where=x > 9) + x", [3, 4], [3, 4], "exp(mean(x, where=x > 9))"),
    "average(x, **k)": ("average(x, weights=x)", [0, 0], 0, "exp(average(x + arange(2), weights=x))"),
    "softmax(x, **k)": (
        "softmax(where(x > 9, x, -inf))",
        [3, 4],
        [0, 0],
        "cos(softmax(where(x > 9, x, -inf)))",
    ),
    "log_softmax(x, **k)": (
        "sum(0 * x * log_softmax(x + where(x > 9, 0, -inf)))",
        [3, 4],
        0,
        "log_softmax(where(x > 9, x, -inf))",
    ),
    "logsumexp(x, **k)": (
        "slope(lambda x: exp(logsumexp(where(x > 9, 0, -inf) + x)))",
        [3, 4],
        [0, 0],
        "logsumexp(where(x > 9, x, -inf)) + inf",
    ),
    "logaddexp(x, y)": (
        "slope(lambda x: exp(logaddexp(x - inf, x - inf)))",
        [3, 4],
        [0, 0],
        "slope(lambda x: exp(logaddexp(x - inf, x - inf))) + log(x - 3)",
    ),
    "a * x": ("x * where(x > 0, x, -inf)", [0, 4], [0, 16], "x * where(x > 0, x, -inf) + log(x)"),
}


def program(folder, expression):
    if expression.startswith("slope(") and expression.count("slope(") == 1:
        expression = expression.replace("slope(norm)", "slope(lambda x: norm(x))")
    source = f"""
        def step(x):
            def slope(f):
                return jax.grad(lambda x: f(x).sum())(x)

            return {expression}
    """
    return write(folder, source, header=IMPORTS)


def in_float64(expression, x):
    x = np.float64(np.float32(x))
    names = {"x": x, "slope": lambda f: (f(x + 1e-6) - f(x - 1e-6)) / 2e-6}
    return eval(expression, IN_FLOAT64 | names)


@pytest.fixture
def proposed(monkeypatch):
    """The replacements that were written into a draft, in order."""
    seen, rewritten = [], writing.rewritten
    monkeypatch.setattr(writing, "rewritten", lambda *args: seen.append(args[2]) or rewritten(*args))
    return seen


def test_every_row_has_its_cases():
    assert sorted([*OF_SIZE, *AT_POINT]) == sorted(row.pattern for row in TABLE)


@pytest.mark.parametrize("row", TABLE, ids=lambda row: row.pattern)
def test_cure(row, tmp_path, proposed):
    expression, x, true = (OF_SIZE | AT_POINT)[row.pattern][:3]
    _, result = cured(program(tmp_path, expression), np.float32(x))
    assert proposed[-1] == row.replacement
    assert_true(result, in_float64(expression, x) if row.pattern in OF_SIZE else np.float64(true), 1e-3)


@pytest.mark.parametrize("row", TABLE, ids=lambda row: row.pattern)
def test_refusal(row, tmp_path, proposed, monkeypatch):
    if row.pattern in OF_SIZE:
        expression, _, x = OF_SIZE[row.pattern]
    else:
        _, x, _, expression = AT_POINT[row.pattern]
    monkeypatch.setattr(candidates.Candidates, "stabilized", lambda _: ())  # It would cure some.
    refused(program(tmp_path, expression), np.float32(x))
    assert row.replacement in proposed
