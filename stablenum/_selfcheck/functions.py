"""Checks of the safe functions and batch norm."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy import inf, log, nan, pi

from stablenum import _ops as ops
from stablenum._normalization import batch_norm, init_batch_stats
from stablenum._selfcheck.compare import close


class Case(NamedTuple):
    """A function of one vector, with its true value at a point and the true gradient of that value's sum."""

    function: Callable[[jax.Array], jax.Array]
    point: Sequence[float]
    value: Any
    gradient: Any


def _in_first_of_two_segments(function: Callable[..., jax.Array]) -> Callable[[jax.Array], jax.Array]:
    return lambda x: function(x, jnp.zeros(len(x), int), 2)


def _singular(dtype: Any) -> dict[str, Case]:
    info = jnp.finfo(dtype)
    lowest, floor, last = float(info.min), log(float(info.smallest_subnormal)), 1 - float(info.epsneg)
    return {
        "safe_sqrt": Case(ops.safe_sqrt, [0, -1, 4], [0, 0, 2], [0, 0, 1 / 4]),
        "safe_rsqrt": Case(ops.safe_rsqrt, [0, 4], [0, 1 / 2], [0, -1 / 16]),
        "safe_divide": Case(lambda x: ops.safe_divide(3, x), [0, 2], [0, 3 / 2], [0, -3 / 4]),
        "safe_exp": Case(ops.safe_exp, [100], -lowest, 0),
        "safe_log": Case(ops.safe_log, [0, 2], [floor, log(2)], [0, 1 / 2]),
        "safe_xlogy": Case(lambda x: ops.safe_xlogy(0, x), [0], 0, 0),
        "safe_power": Case(lambda x: ops.safe_power(x, 1 / 4), [0, 16], [0, 2], [0, 1 / 32]),
        "safe_arccos": Case(ops.safe_arccos, [1, -2, 0], [0, pi, pi / 2], [0, 0, -1]),
        "safe_arcsin": Case(ops.safe_arcsin, [1, 0], [pi / 2, 0], [0, 1]),
        "safe_arctanh": Case(ops.safe_arctanh, [1, 0], [np.arctanh(last), 0], [0, 1]),
        "safe_arctan2": Case(lambda x: ops.safe_arctan2(*x), [0, 0], 0, 0),
        "safe_cast": Case(
            lambda x: ops.safe_cast(x, "float8_e4m3fn").astype(dtype), [1e3, 2], [448, 2], [0, 1]
        ),
        "safe_norm": Case(ops.safe_norm, [0, 0], 0, 0),
        "safe_normalize": Case(ops.safe_normalize, [0, 0], 0, 0),
        "safe_cosine_similarity": Case(lambda x: ops.safe_cosine_similarity(x, x + 1), [0, 0], 0, 0),
        "safe_angle": Case(lambda x: ops.safe_angle(x, -x), [3, 4], pi, 0),
        "safe_cdist": Case(lambda x: ops.safe_cdist(x[None], x[None]), [3, 4], 0, 0),
        "safe_mean": Case(lambda x: ops.safe_mean(x, where=x < 0), [1, nan], 0, 0),
        "safe_var": Case(lambda x: ops.safe_var(x, ddof=1), [3], 0, 0),
        "safe_std": Case(ops.safe_std, [0.1, 0.1, 0.1], 0, 0),
        "safe_softmax": Case(ops.safe_softmax, [-inf, -inf], 0, 0),
        "safe_log_softmax": Case(ops.safe_log_softmax, [-inf], lowest, 0),
        "safe_logsumexp": Case(ops.safe_logsumexp, [-inf, -inf], lowest, 0),
        "safe_logaddexp": Case(lambda x: ops.safe_logaddexp(*x), [-inf, -inf], lowest, 0),
        "safe_kl_divergence": Case(
            lambda x: ops.safe_kl_divergence(x, jnp.zeros_like(x)), [0, -inf], log(2), 0
        ),
        "safe_segment_mean": Case(_in_first_of_two_segments(ops.safe_segment_mean), [1, 3], [2, 0], 1 / 2),
        "safe_segment_max": Case(_in_first_of_two_segments(ops.safe_segment_max), [1, 3], [3, 0], [0, 1]),
        "safe_segment_min": Case(_in_first_of_two_segments(ops.safe_segment_min), [1, 3], [1, 0], [1, 0]),
        "safe_segment_softmax": Case(_in_first_of_two_segments(ops.safe_segment_softmax), [-inf, -inf], 0, 0),
    }


def _extreme(dtype: Any) -> dict[str, Case]:
    """The squares of these operands overflow or underflow, and the results do not. Each is a power of two."""
    huge, tiny = (2.0**12, 2.0**-13) if dtype == "float16" else (2.0**100, 2.0**-100)
    return {
        "safe_norm of huge numbers": Case(ops.safe_norm, [3 * huge, 4 * huge], 5 * huge, [3 / 5, 4 / 5]),
        "safe_norm of tiny numbers": Case(ops.safe_norm, [3 * tiny, 4 * tiny], 5 * tiny, [3 / 5, 4 / 5]),
        "safe_normalize": Case(ops.safe_normalize, [0, tiny], [0, 1], [1 / tiny, 0]),
        "safe_divide": Case(lambda x: ops.safe_divide(*x), [tiny, tiny], 1, [1 / tiny, -1 / tiny]),
        "safe_arctan2": Case(lambda x: ops.safe_arctan2(*x), [huge, huge], pi / 4, [0.5 / huge, -0.5 / huge]),
        "safe_std": Case(ops.safe_std, [huge, 3 * huge], huge, [-1 / 2, 1 / 2]),
        "safe_cdist": Case(lambda x: ops.safe_cdist(*x.reshape(2, 1, 1)), [huge, -huge], 2 * huge, [1, -1]),
        "safe_logsumexp": Case(ops.safe_logsumexp, [huge, 0], huge, [1, 0]),
    }


def _compare(cases: Mapping[str, Case], dtype: Any, *, as_constants: bool = False) -> None:
    def evaluate(points: dict[str, Any]) -> dict[str, Any]:
        pairs = {name: jax.vjp(case.function, points[name]) for name, case in cases.items()}
        return {name: (value, *pull(jnp.ones_like(value))) for name, (value, pull) in pairs.items()}

    points = {name: np.array(case.point, jnp.dtype(dtype)) for name, case in cases.items()}
    results = jax.jit(functools.partial(evaluate, points))() if as_constants else jax.jit(evaluate)(points)
    for name, case in cases.items():
        value, gradient = results[name]
        close(f"{name} at {dtype}{list(case.point)}", value, case.value)
        close(f"the gradient of {name} at {dtype}{list(case.point)}", gradient, case.gradient)


def singular_points() -> None:
    for dtype in ("float32", "bfloat16", "float16"):
        _compare(_singular(dtype), dtype)
    # The compiler folds constants by other code than it runs.
    _compare(_singular("float32"), "float32", as_constants=True)


def limits() -> None:
    for dtype in ("float32", "bfloat16", "float16"):
        _compare(_extreme(dtype), dtype)


def nans_stay() -> None:
    cases = {
        name: Case(case.function, [nan] * len(case.point), nan, nan)
        for name, case in _singular("float32").items()
        if name != "safe_mean"
        and "segment" not in name  # These exclude an element, or have an empty segment.
    }
    _compare(cases, "float32")


def batch_statistics() -> None:
    normalize = jax.jit(lambda x: batch_norm(x, init_batch_stats(2), momentum=0, epsilon=0, unbiased=True))
    x = np.array([[1e4 + row / 8, 0.1] for row in range(16)], np.float32)
    far = x[:, 0].astype(np.float64)
    y, stats = normalize(x)
    close("a feature with a large mean", y[:, 0], (far - far.mean()) / far.std())
    close("a constant feature", y[:, 1], 0)
    close("the variance", stats.var, [far.var(ddof=1), 0])
    close("the variance after a batch of one", normalize(x[:1])[1].var, 1)
