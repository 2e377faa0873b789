"""The rewrites that are worth trying, the plainest first.

In a pattern, a letter stands for any expression, `**k` for a call's options and `*rest` for its other
arguments. In a replacement, `{k}` passes those options on, and `{axis}` and `{ord}` only that one. `{x:neg}`
is minus `x`, and `{owner}` is what comes before the dot in the pattern's innermost call.

`pick` is any choice of elements, such as `p[rows, labels]`, and is spelt again as `{before}...{after}`.
"""

from __future__ import annotations

import enum
from typing import NamedTuple


class Use(enum.Enum):
    """When a row is tried."""

    IDENTITY = "the fault is one of the pattern's operations"
    UPSTREAM = "the pattern loses the digits of an operand of the fault"
    AT_POINT = "the fault is one of the pattern's operations, and is no overflow or underflow"


class Rewrite(NamedTuple):
    pattern: str
    replacement: str
    use: Use


def _rows(use: Use, rows: dict[str, str]) -> list[Rewrite]:
    return [Rewrite(pattern, replacement, use) for pattern, replacement in rows.items()]


_IDENTITIES = {
    "log(softmax(x, **k))": "{jax}.nn.log_softmax({x}{k})",
    "log(exp(x) / sum(exp(x), **k))": "{jax}.nn.log_softmax({x}{axis})",
    "log(pick(softmax(x, **k)))": "{before}{jax}.nn.log_softmax({x}{k}){after}",
    "log(pick(exp(x)) / sum(exp(x), **k))": "{before}{x}{after} - {jax}.nn.logsumexp({x}{k})",
    "log(exp(y) / sum(exp(x), **k))": "{y} - {jax}.nn.logsumexp({x}{k})",
    "log(exp(y) / (exp(y) + sum(exp(x), **k)))": "{jax}.nn.log_sigmoid({y} - {jax}.nn.logsumexp({x}{k}))",
    "exp(x) / sum(exp(x), **k)": "{jax}.nn.softmax({x}{axis})",
    "log(sum(exp(x), **k))": "{jax}.nn.logsumexp({x}{k})",
    "log(sum(b * exp(x), **k))": "{jax}.nn.logsumexp({x}, b={b}{k})",
    "log(sum(b * (exp(x) / c), **k))": "{jax}.nn.logsumexp({x}, b={b} / {c}{k})",
    "log(sum(b * pdf(x, *rest), **k))": "{jax}.nn.logsumexp({owner}.logpdf({x}{rest}), b={b}{k})",
    "log(sum(b * softmax(x, **k), **k))": "{jax}.nn.logsumexp({jax}.nn.log_softmax({x}), b={b}{k})",
    "log(mean(exp(x), **k))": "{jax}.nn.logmeanexp({x}{k})",
    "log(1 + exp(x))": "{jax}.nn.softplus({x})",
    "log(exp(x) + exp(y))": "{jnp}.logaddexp({x}, {y})",
    "log(a * exp(x) + b * exp(y))": "{jnp}.logaddexp({x} + {jnp}.log({a}), {y} + {jnp}.log({b}))",
    "log(sigmoid(x))": "{jax}.nn.log_sigmoid({x})",
    "log(1 - sigmoid(x))": "{jax}.nn.log_sigmoid({x:neg})",
    "log(1 / (1 + exp(x)))": "{jax}.nn.log_sigmoid({x:neg})",
    "log(1 - 1 / (1 + exp(x)))": "{jax}.nn.log_sigmoid({x})",
    "1 / (1 + exp(x))": "{jax}.nn.sigmoid({x:neg})",
    "exp(x) / (1 + exp(x))": "{jax}.nn.sigmoid({x})",
    "exp(x) / (exp(x) + exp(y))": "{jax}.nn.sigmoid({x} - {y})",
    "(exp(x) - exp(-x)) / (exp(x) + exp(-x))": "{jnp}.tanh({x})",
    "(exp(x) - 1) / (exp(x) + 1)": "{jnp}.tanh({x} / 2)",
    "a / (1 + exp(x))": "{a} * {jax}.nn.sigmoid({x:neg})",
    "sinh(x) / cosh(x)": "{jnp}.tanh({x})",
    "log(cosh(x))": "{jnp}.logaddexp({x}, {x:neg}) - {jnp}.log(2)",
    "log(sinh(x))": "{x} + {jnp}.log(-{jnp}.expm1(-2 * {x}) / 2)",
    "log(1 - tanh(x) ** 2)": "2 * ({jnp}.log(2) - {jnp}.logaddexp({x}, {x:neg}))",
    "log(exp(x) - 1)": "{x} + {jnp}.log(-{jnp}.expm1({x:neg}))",
    "log(exp(x) - exp(y))": "{x} + {jnp}.log(-{jnp}.expm1({y} - {x}))",
    "log(det(x))": "{jnp}.linalg.slogdet({x})[1]",
    "log(abs(det(x)))": "{jnp}.linalg.slogdet({x})[1]",
    "log(cdf(x, *rest, **k))": "{owner}.logcdf({x}{rest}{k})",
    "log(1 - cdf(x, *rest, **k))": "{owner}.logsf({x}{rest}{k})",
    "log(sf(x, *rest, **k))": "{owner}.logsf({x}{rest}{k})",
    "log(pdf(x, *rest, **k))": "{owner}.logpdf({x}{rest}{k})",
    "log(pmf(x, *rest, **k))": "{owner}.logpmf({x}{rest}{k})",
    "pdf(x) / cdf(x)": "{jnp}.exp({owner}.logpdf({x}) - {owner}.logcdf({x}))",
    "log(ndtr(x))": "{jax}.scipy.special.log_ndtr({x})",
    "log(a * (1 + erf(x)))": "{jax}.scipy.special.log_ndtr(2**0.5 * {x}) + {jnp}.log(2 * {a})",
    "log(erfc(x))": "{jax}.scipy.special.log_ndtr(-(2**0.5) * {x}) + {jnp}.log(2)",
    "log(gamma(x))": "{jax}.scipy.special.gammaln({x})",
    "log(factorial(x))": "{jax}.scipy.special.gammaln({x} + 1)",
    "log(i0(x))": "{jnp}.log({jax}.scipy.special.i0e({x})) + abs({x})",
    "log(prod(x, **k))": "{jnp}.sum({jnp}.log({x}){k})",
    "prod(x, **k) ** a": "{jnp}.exp({a} * {jnp}.sum({jnp}.log({x}){k}))",
    "log(exp(x))": "{x}",
    "log(a * exp(x))": "{x} + {jnp}.log({a})",
    "log(exp(x) / a)": "{x} - {jnp}.log({a})",
    "exp(x) / exp(y)": "{jnp}.exp({x} - {y})",
    "exp(x) * exp(y)": "{jnp}.exp({x} + {y})",
    # These give a number at a singular point too, and rescale so that no square leaves the dtype.
    "x / norm(x, **k)": "{sn}.safe_normalize({x}{ord}{axis})",
    "norm(x, **k)": "{sn}.safe_norm({x}{k})",
    "sqrt(sum(x ** 2, **k))": "{sn}.safe_norm({x}{k})",
    "sqrt(x ** 2 + y ** 2)": "{jnp}.hypot({x}, {y})",
    "cosine_similarity(x, y, **k)": "{sn}.safe_cosine_similarity({x}, {y}{k})",
    "std(x, **k)": "{sn}.safe_std({x}{k})",
    "a * log(x)": "{sn}.safe_xlogy({a}, {x})",
}
_UPSTREAM = {
    "mean(x ** 2, **k) - mean(x, **k) ** 2": "{jnp}.var({x}{k})",
    "exp(x) - 1": "{jnp}.expm1({x})",
    "1 - exp(x)": "-{jnp}.expm1({x})",
    "log(1 + x)": "{jnp}.log1p({x})",
    "1 - cos(x)": "2 * {jnp}.sin({x} / 2) ** 2",
    "1 - sigmoid(x)": "{jax}.nn.sigmoid({x:neg})",
}
# `{fill}` is the quotient's limit, where `quotients.py` can work one out.
_AT_POINT = {
    "x / y": "{sn}.safe_divide({x}, {y}{fill})",
    "sqrt(x)": "{sn}.safe_sqrt({x})",
    "rsqrt(x)": "{sn}.safe_rsqrt({x})",
    "x ** a": "{sn}.safe_power({x}, {a})",
    "xlogy(a, x)": "{sn}.safe_xlogy({a}, {x})",
    "log(x)": "{sn}.safe_log({x})",
    "arccos(x)": "{sn}.safe_arccos({x})",
    "arcsin(x)": "{sn}.safe_arcsin({x})",
    "arctan2(y, x)": "{sn}.safe_arctan2({y}, {x})",
    "var(x, **k)": "{sn}.safe_var({x}{k})",
    "mean(x, **k)": "{sn}.safe_mean({x}{k})",
    "average(x, **k)": "{sn}.safe_mean({x}{k})",
    "softmax(x, **k)": "{sn}.safe_softmax({x}{k})",
    "log_softmax(x, **k)": "{sn}.safe_log_softmax({x}{k})",
    "logsumexp(x, **k)": "{sn}.safe_logsumexp({x}{k})",
    "logaddexp(x, y)": "{sn}.safe_logaddexp({x}, {y})",
    "a * x": "{a} * {jnp}.where({a} == 0, 0, {x})",
}
TABLE = (*_rows(Use.IDENTITY, _IDENTITIES), *_rows(Use.UPSTREAM, _UPSTREAM), *_rows(Use.AT_POINT, _AT_POINT))
