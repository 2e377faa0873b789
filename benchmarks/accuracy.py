"""Measure each safe function's worst error against mpmath, beside the plain formula.

    python -m benchmarks.accuracy [--dtype float32] [--points 2000] [--seed 0]

Operands cover the dtype's whole range. A point counts wherever the exact result is a normal number.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np

import stablenum as sn
from benchmarks import timing
from benchmarks.timing import Table

POINTS = 2000
WIDTH = 4

Formula = Callable[..., jax.Array]
Arrays = tuple[np.ndarray, ...]


class Draw:
    """Random operands for one dtype, with one row for each point."""

    def __init__(self, dtype: str, points: int, seed: int) -> None:
        self.info, self.points, self.rng = jnp.finfo(dtype), points, np.random.default_rng(seed)

    def uniform(self, low: float, high: float, *shape: int) -> np.ndarray:
        return self.rng.uniform(low, high, (self.points, *shape))

    def signs(self, *shape: int) -> np.ndarray:
        return np.sign(self.uniform(-1, 1, *shape))

    def positive(self, margin: int = 0) -> np.ndarray:
        """Every exponent from `margin` above the lowest, with a tenth of the points at either end."""
        low, high = self.info.minexp + margin, self.info.maxexp - 1
        overshoot = (high - low) / 8
        exponents = np.clip(np.floor(self.uniform(low - overshoot, high + overshoot)), low, high)
        return np.exp2(exponents) * self.uniform(1, 1.98)

    def signed(self) -> np.ndarray:
        return self.positive() * self.signs()

    def sine(self) -> np.ndarray:
        """Inside (-1, 1): half of the points near the ends, and half near 0."""
        near_one = 1 - np.exp2(-self.uniform(1, self.info.nmant))
        near_zero = np.exp2(self.uniform(self.info.minexp, -1))
        return np.where(self.signs() > 0, near_one, near_zero) * self.signs()

    def vector(self) -> np.ndarray:
        return self.positive(2)[:, None] * self.uniform(0.25, 1, WIDTH)

    def data(self) -> np.ndarray:
        """Vectors whose spread runs from their mean down to its last digits, which are not subnormal."""
        spread = np.exp2(-self.uniform(0, self.info.nmant - 4, 1))
        return self.positive(self.info.nmant + 2)[:, None] * (1 - spread * self.uniform(0, 0.75, WIDTH))

    def logits(self) -> np.ndarray:
        """Rows of a moderate spread, around an offset of any size."""
        offset = np.where(self.signs() > 0, self.signed() / 2, self.uniform(-200, 200))
        return offset[:, None] + self.uniform(-3, 3, WIDTH)

    def in_line(self) -> Arrays:
        """Pairs of vectors of any lengths, from wide angles down to the last digits of 0 and of pi."""
        a = self.uniform(0.25, 1, WIDTH) * self.signs(WIDTH)
        b = a + np.exp2(-self.uniform(-1, self.info.nmant - 4, 1)) * self.uniform(-0.2, 0.2, WIDTH)
        return self.positive(4)[:, None] * a, (self.positive(4) * self.signs())[:, None] * b / 2

    def close_logits(self) -> Arrays:
        """Pairs of rows that differ by between 0.01 and 4."""
        p = self.uniform(-20, 20, 1) + self.uniform(-3, 3, WIDTH)
        return p, p + np.exp2(self.uniform(-6, 2, 1)) * self.uniform(0.5, 1, WIDTH) * [1, -1, 1, -1]


class Subject(NamedTuple):
    """A scalar function of one row of operands, spelled in several ways.

    The floors are the sizes of the terms that cancel in the value and in the gradient. An error is measured
    against its floor when the result is smaller. A `narrow` function's terms span few powers of two, so its
    oracle needs few bits.
    """

    name: str
    draw: Callable[[Draw], Arrays]
    exact: Callable[..., Any]
    safe: Formula
    plain: Formula
    floor: float = 0.0
    gradient_floor: float = 0.0
    narrow: bool = False


class Errors(NamedTuple):
    """Worst errors in units in the last place. A result that is not finite has an infinite error."""

    value: float
    gradient: float


def _length(x: Sequence[Any]) -> Any:
    return mp.sqrt(mp.fdot(x, x))


def _variance(x: Sequence[Any]) -> Any:
    mean = mp.fsum(x) / len(x)
    return mp.fsum((v - mean) ** 2 for v in x) / len(x)


def _log_softmax(x: Sequence[Any]) -> Any:
    top = max(x)
    return x[0] - top - mp.log(mp.fsum(mp.exp(v - top) for v in x))


def _angle(a: Sequence[Any], b: Sequence[Any]) -> Any:
    return mp.acos(mp.fdot(a, b) / _length(a) / _length(b))


def _divergence(p: Sequence[Any], q: Sequence[Any]) -> Any:
    p_terms, q_terms = ([mp.exp(v) for v in x] for x in (p, q))
    gaps = [u - v for u, v in zip(p, q, strict=True)]
    return mp.fdot(p_terms, gaps) / mp.fsum(p_terms) + mp.log(mp.fsum(q_terms) / mp.fsum(p_terms))


def _plain_divergence(p: jax.Array, q: jax.Array) -> jax.Array:
    return jax.nn.softmax(p) @ (jax.nn.log_softmax(p) - jax.nn.log_softmax(q))


def _in_one_segment(fn: Formula) -> Formula:
    return lambda x: fn(x, jnp.zeros(WIDTH, jnp.int32), 1)[0]


norm = jnp.linalg.norm

# fmt: off
SUBJECTS = (
    Subject("safe_sqrt", lambda d: (d.positive(),), mp.sqrt, sn.safe_sqrt, jnp.sqrt),
    Subject("safe_rsqrt", lambda d: (d.positive(),), lambda x: 1 / mp.sqrt(x), sn.safe_rsqrt, jax.lax.rsqrt),
    Subject("safe_divide", lambda d: (d.signed(), d.positive()), mp.fdiv, sn.safe_divide, jnp.divide),
    Subject("safe_exp", lambda d: (d.uniform(d.info.minexp, d.info.maxexp) * math.log(2),), mp.exp,
            sn.safe_exp, jnp.exp, narrow=True),
    Subject("safe_log", lambda d: (d.positive(),), mp.log, sn.safe_log, jnp.log),
    Subject("safe_xlogy", lambda d: (d.signed(), d.positive()), lambda x, y: x * mp.log(y), sn.safe_xlogy,
            jax.scipy.special.xlogy),
    Subject("safe_power", lambda d: (d.positive(), d.uniform(0.01, 2) * d.signs()), mp.power, sn.safe_power,
            jnp.power),
    Subject("safe_arcsin", lambda d: (d.sine(),), mp.asin, sn.safe_arcsin, jnp.arcsin),
    Subject("safe_arccos", lambda d: (d.sine(),), mp.acos, sn.safe_arccos, jnp.arccos),
    Subject("safe_arctanh", lambda d: (d.sine(),), mp.atanh, sn.safe_arctanh, jnp.arctanh),
    Subject("safe_arctan2", lambda d: (d.signed(), d.signed()), mp.atan2, sn.safe_arctan2, jnp.arctan2),
    Subject("safe_norm", lambda d: (d.vector(),), _length, sn.safe_norm, norm),
    Subject("safe_normalize", lambda d: (d.vector(),), lambda x: x[0] / _length(x),
            lambda x: sn.safe_normalize(x)[0], lambda x: x[0] / norm(x)),
    Subject("safe_cosine_similarity", lambda d: (d.vector() * [1, -1, 1, -1], d.vector()),
            lambda a, b: mp.fdot(a, b) / _length(a) / _length(b), sn.safe_cosine_similarity,
            lambda a, b: a @ b / norm(a) / norm(b), floor=1.0),
    Subject("safe_angle", Draw.in_line, _angle, sn.safe_angle,
            lambda a, b: jnp.arccos(a @ b / norm(a) / norm(b))),
    Subject("safe_cdist", lambda d: tuple(np.split(d.data(), 2, axis=1)),
            lambda a, b: _length([u - v for u, v in zip(a, b, strict=True)]),
            lambda a, b: sn.safe_cdist(a[None], b[None])[0, 0], lambda a, b: norm(a - b)),
    Subject("safe_mean", lambda d: (d.vector(),), lambda x: mp.fsum(x) / len(x), sn.safe_mean, jnp.mean),
    Subject("safe_mean, weighted", lambda d: (d.vector() * [1, 0.125, 1, 0.125], d.vector()),
            lambda x, w: mp.fdot(x, w) / mp.fsum(w), lambda x, w: sn.safe_mean(x, weights=w),
            lambda x, w: jnp.average(x, weights=w)),
    Subject("safe_var", lambda d: (d.data(),), _variance, sn.safe_var, jnp.var),
    Subject("safe_std", lambda d: (d.data(),), lambda x: mp.sqrt(_variance(x)), sn.safe_std, jnp.std),
    Subject("safe_softmax", lambda d: (d.logits(),), lambda x: mp.exp(_log_softmax(x)),
            lambda x: sn.safe_softmax(x)[0], lambda x: jax.nn.softmax(x)[0], gradient_floor=0.25),
    Subject("safe_log_softmax", lambda d: (d.logits(),), _log_softmax, lambda x: sn.safe_log_softmax(x)[0],
            lambda x: jax.nn.log_softmax(x)[0],
            gradient_floor=1.0),
    Subject("safe_logsumexp", lambda d: (d.logits(),), lambda x: x[0] - _log_softmax(x), sn.safe_logsumexp,
            jax.nn.logsumexp, floor=1.0),
    Subject("safe_logaddexp", lambda d: tuple(d.logits().T[:2]), lambda a, b: a - _log_softmax([a, b]),
            sn.safe_logaddexp, jnp.logaddexp, floor=1.0),
    Subject("safe_logsumexp, with b", lambda d: (d.logits(), d.vector()),
            lambda x, b: max(x) + mp.log(mp.fdot(b, [mp.exp(v - max(x)) for v in x])),
            lambda x, b: sn.safe_logsumexp(x, b=b), lambda x, b: jax.nn.logsumexp(x, b=b), floor=64.0),
    Subject("safe_kl_divergence", Draw.close_logits, _divergence, sn.safe_kl_divergence, _plain_divergence,
            gradient_floor=0.25, narrow=True),
    Subject("safe_segment_mean", lambda d: (d.vector(),), lambda x: mp.fsum(x) / len(x),
            _in_one_segment(sn.safe_segment_mean), jnp.mean),
    Subject("safe_segment_softmax", lambda d: (d.logits(),), lambda x: mp.exp(_log_softmax(x)),
            _in_one_segment(sn.safe_segment_softmax), lambda x: jax.nn.softmax(x)[0], gradient_floor=0.25),
)
# fmt: on


def _truth(subject: Subject, row: Sequence[np.ndarray]) -> tuple[Any, list[list[Any]]]:
    """Return the exact value at one point, and each operand's gradient as a central difference."""
    point = [[mp.mpf(float(v)) for v in x.flat] for x in row]

    def at(i: int, j: int, step: Any) -> Any:
        moved = [[v + step * ((i, j) == (a, b)) for b, v in enumerate(x)] for a, x in enumerate(point)]
        return subject.exact(*(m if x.ndim else m[0] for m, x in zip(moved, row, strict=True)))

    def slope(i: int, j: int) -> Any:
        # Logits of any size vary on a scale of 1.
        step = mp.ldexp(min(abs(point[i][j]) or max(map(abs, point[i])) or 1, 1), -100)
        return (at(i, j, step) - at(i, j, -step)) / (2 * step)

    return at(0, 0, 0), [[slope(i, j) for j in range(len(x))] for i, x in enumerate(point)]


def _ulps(got: np.ndarray, want: Sequence[Any], floor: float, info: Any) -> float | None:
    """Return the error in ulps of the largest element of `want`, or None if the dtype cannot hold that."""
    size = max(floor, *map(abs, want))
    # A subnormal element may be flushed, which only shows beside the smallest normal ones.
    if not float(info.tiny) * (2**info.nmant if len(want) > 1 else 1) <= size < float(info.max) * 0.99:
        return None
    if not np.isfinite(got).all():
        return math.inf
    unit = mp.ldexp(1, mp.frexp(size)[1] - 1 - info.nmant)
    return float(min(max(abs(float(g) - w) for g, w in zip(got.flat, want, strict=True)) / unit, 1e300))


def measure(
    subject: Subject,
    formulas: Sequence[Formula],
    dtype: str,
    points: int,
    seed: int = 0,
    jit: Callable[..., Any] = jax.jit,
) -> list[Errors]:
    """Return the worst errors of each of `formulas`, on the same random points."""
    info = jnp.finfo(dtype)
    drawn = subject.draw(Draw(dtype, points, seed))
    operands = [np.where(abs(x) < float(info.tiny), 0, x).astype(jnp.dtype(dtype)) for x in drawn]
    # Enough bits to see the smallest slope beside the largest value.
    with mp.workprec(400 if subject.narrow else 2 * (info.maxexp - info.minexp) + 300):
        truths = [
            _truth(subject, [np.asarray(x, np.float64) for x in row]) for row in zip(*operands, strict=True)
        ]

        def worst(formula: Formula) -> Errors:
            with jax.enable_x64(dtype == "float64"):
                both = jit(jax.vmap(jax.value_and_grad(formula, tuple(range(len(operands))))))
                values, gradients = jax.tree.map(lambda x: np.asarray(x, np.float64), both(*operands))
            of_values, of_gradients = [], []
            for k, (value, slopes) in enumerate(truths):
                if (error := _ulps(values[k], [value], subject.floor, info)) is not None:
                    of_values.append(error)
                    pairs = zip(gradients, slopes, strict=True)
                    of_gradients += [_ulps(g[k], s, subject.gradient_floor, info) for g, s in pairs]
            return Errors(max(of_values), max(error for error in of_gradients if error is not None))

        return [worst(formula) for formula in formulas]


def _cell(errors: Errors) -> str:
    def show(ulps: float) -> str:
        return "not finite" if math.isinf(ulps) else "> 1e6" if ulps > 1e6 else f"{ulps:.{int(ulps < 100)}f}"

    return " / ".join(map(show, errors))


def accuracy(dtype: str = "float32", points: int = POINTS, seed: int = 0) -> Table:
    """The worst error of the value / of the gradient, in ulps"""
    rows = [["", "stablenum", "the plain formula"]]
    for subject in SUBJECTS:
        timing.announce(f"the accuracy of {subject.name}")
        errors = measure(subject, [subject.safe, subject.plain], dtype, points, seed)
        rows.append([timing.as_code(subject.name), *map(_cell, errors)])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--dtype", default="float32", choices=["float16", "bfloat16", "float32", "float64"])
    parser.add_argument("--points", type=int, default=POINTS, help="for each function")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print(f"Worst ulps, value / gradient: {options.dtype}, JAX {jax.__version__}, {jax.default_backend()}\n")
    print(timing.markdown(accuracy(options.dtype, options.points, options.seed)))


if __name__ == "__main__":
    main()
