"""Time each safe function, value and gradient, as a ratio to the plain formula.

    python -m benchmarks.functions [-k NAME] [--shape 1024 1024] [--dtype float32]

The two take turns, and the median ratio is shown. On a CPU the clock is the process's CPU time, which other
programs disturb less than they do wall time.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import stablenum as sn
from benchmarks import timing
from benchmarks.timing import Table

SHAPE = 1024, 1024
TURN_SECONDS = 0.015
ROWS_PER_SEGMENT = 16

Formula = Callable[..., jax.Array]


class Pair(NamedTuple):
    """Two spellings of a function of `arity` matrices, and perhaps of one segment id for each row."""

    name: str
    safe: Formula
    plain: Formula
    arity: int = 1
    segmented: bool = False


def _rows(fn: Formula) -> Formula:
    return functools.partial(fn, axis=-1)


def _unit(x: jax.Array) -> jax.Array:
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)


def _cosine(a: jax.Array, b: jax.Array) -> jax.Array:
    return (a * b).sum(-1) / (jnp.linalg.norm(a, axis=-1) * jnp.linalg.norm(b, axis=-1))


def _on_short_rows(fn: Formula) -> Formula:
    return lambda a, b: fn(a[:256, :64], b[:256, :64])


def _kl_divergence(p: jax.Array, q: jax.Array) -> jax.Array:
    return (jax.nn.softmax(p) * (jax.nn.log_softmax(p) - jax.nn.log_softmax(q))).sum(-1)


def _segment_mean(x: jax.Array, ids: jax.Array, count: int) -> jax.Array:
    sizes = jax.ops.segment_sum(jnp.ones_like(x[:, :1]), ids, count)
    return jax.ops.segment_sum(x, ids, count) / sizes


def _segment_softmax(x: jax.Array, ids: jax.Array, count: int) -> jax.Array:
    terms = jnp.exp(x - jax.ops.segment_max(jax.lax.stop_gradient(x), ids, count)[ids])
    return terms / jax.ops.segment_sum(terms, ids, count)[ids]


def _batch_norm(x: jax.Array) -> jax.Array:
    return (x - x.mean(0)) * jax.lax.rsqrt(x.var(0) + 1e-5)


# fmt: off
PAIRS = (
    Pair("safe_sqrt", sn.safe_sqrt, jnp.sqrt),
    Pair("safe_rsqrt", sn.safe_rsqrt, jax.lax.rsqrt),
    Pair("safe_divide", sn.safe_divide, jnp.divide, 2),
    Pair("safe_exp", sn.safe_exp, jnp.exp),
    Pair("safe_log", sn.safe_log, jnp.log),
    Pair("safe_xlogy", sn.safe_xlogy, jax.scipy.special.xlogy, 2),
    Pair("safe_power", sn.safe_power, jnp.power, 2),
    Pair("safe_arcsin", sn.safe_arcsin, jnp.arcsin),
    Pair("safe_arccos", sn.safe_arccos, jnp.arccos),
    Pair("safe_arctanh", sn.safe_arctanh, jnp.arctanh),
    Pair("safe_arctan2", sn.safe_arctan2, jnp.arctan2, 2),
    Pair("safe_cast", lambda x: sn.safe_cast(x, jnp.float16), lambda x: x.astype(jnp.float16)),
    Pair("safe_norm", _rows(sn.safe_norm), _rows(jnp.linalg.norm)),
    Pair("safe_normalize", sn.safe_normalize, _unit),
    Pair("safe_cosine_similarity", sn.safe_cosine_similarity, _cosine, 2),
    Pair("safe_angle", sn.safe_angle, lambda a, b: jnp.arccos(_cosine(a, b)), 2),
    Pair("safe_cdist", _on_short_rows(sn.safe_cdist),
         _on_short_rows(lambda a, b: jnp.linalg.norm(a[:, None] - b, axis=-1)), 2),
    Pair("safe_mean", _rows(sn.safe_mean), _rows(jnp.mean)),
    Pair("safe_mean, weighted", lambda x, w: sn.safe_mean(x, -1, weights=w),
         lambda x, w: jnp.average(x, -1, w), 2),
    Pair("safe_var", _rows(sn.safe_var), _rows(jnp.var)),
    Pair("safe_std", _rows(sn.safe_std), _rows(jnp.std)),
    Pair("safe_softmax", sn.safe_softmax, jax.nn.softmax),
    Pair("safe_log_softmax", sn.safe_log_softmax, jax.nn.log_softmax),
    Pair("safe_logsumexp", _rows(sn.safe_logsumexp), _rows(jax.nn.logsumexp)),
    Pair("safe_logsumexp, with b", lambda x, b: sn.safe_logsumexp(x, -1, b=b),
         lambda x, b: jax.nn.logsumexp(x, -1, b), 2),
    Pair("safe_logaddexp", sn.safe_logaddexp, jnp.logaddexp, 2),
    Pair("safe_kl_divergence", sn.safe_kl_divergence, _kl_divergence, 2),
    Pair("safe_segment_mean", sn.safe_segment_mean, _segment_mean, segmented=True),
    Pair("safe_segment_max", sn.safe_segment_max, jax.ops.segment_max, segmented=True),
    Pair("safe_segment_min", sn.safe_segment_min, jax.ops.segment_min, segmented=True),
    Pair("safe_segment_softmax", sn.safe_segment_softmax, _segment_softmax, segmented=True),
    Pair("batch_norm", lambda x: sn.batch_norm(x, sn.init_batch_stats(x.shape[-1]))[0], _batch_norm),
)
# fmt: on


def _seconds(call: Callable[[], Any], count: int) -> float:
    clock = time.process_time if jax.default_backend() == "cpu" else time.perf_counter
    start = clock()
    for _ in range(count):
        jax.block_until_ready(call())
    return (clock() - start) / count


def compare(plain: Callable[[], Any], safe: Callable[[], Any]) -> tuple[float, float]:
    """Return the seconds that `plain` takes, and how many times as long `safe` does."""
    for call in (plain, safe):
        _seconds(call, 2)
    count = max(2, round(TURN_SECONDS / max(_seconds(plain, 3), 1e-5)))
    turns = [(_seconds(plain, count), _seconds(safe, count)) for _ in range(timing.TURNS)]
    return statistics.median(a for a, _ in turns), statistics.median(b / a for a, b in turns)


def measure(pair: Pair, shape: tuple[int, int], dtype: str) -> list[tuple[float, float]]:
    """Compare the values, and then the values together with the gradients of all operands."""
    rng = np.random.default_rng(0)
    operands = [jnp.asarray(rng.uniform(0.1, 0.9, shape), dtype) for _ in range(pair.arity)]
    segments = max(1, shape[0] // ROWS_PER_SEGMENT)
    ids = jnp.asarray(rng.permutation(shape[0]) % segments)

    def value(fn: Formula, ids: jax.Array, *operands: jax.Array) -> jax.Array:
        return fn(*operands, ids, segments) if pair.segmented else fn(*operands)

    def gradient(fn: Formula, cotangent: jax.Array, ids: jax.Array, *operands: jax.Array) -> Any:
        out, pull_back = jax.vjp(functools.partial(value, fn, ids), *operands)
        return out, pull_back(cotangent)

    def calls(run: Callable[..., Any], *args: jax.Array) -> list[Callable[[], Any]]:
        return [
            functools.partial(jax.jit(functools.partial(run, fn)), *args) for fn in (pair.plain, pair.safe)
        ]

    out = jax.eval_shape(functools.partial(value, pair.plain), ids, *operands)
    cotangent = jnp.asarray(rng.standard_normal(out.shape), out.dtype)
    return [compare(*calls(value, ids, *operands)), compare(*calls(gradient, cotangent, ids, *operands))]


def speed(words: Sequence[str] = ("",), shape: tuple[int, int] = SHAPE, dtype: str = "float32") -> Table:
    """Time as a ratio to the plain formula's"""
    rows = [["", "value", "value and gradient", "the plain formula, ms"]]
    for pair in PAIRS:
        if any(word in pair.name for word in words):
            timing.announce(f"the speed of {pair.name}")
            times, ratios = zip(*measure(pair, shape, dtype), strict=True)
            cells = [f"{ratio:.2f}" for ratio in ratios] + [" / ".join(f"{t * 1e3:.2f}" for t in times)]
            rows.append([timing.as_code(pair.name), *cells])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "-k", nargs="+", default=[""], help="only the functions whose name holds one of these"
    )
    parser.add_argument("--shape", type=int, nargs=2, default=SHAPE, help="of each operand")
    parser.add_argument("--dtype", default="float32", choices=["float16", "bfloat16", "float32", "float64"])
    options = parser.parse_args()
    print(f"Time over the plain formula's: {options.dtype}, JAX {jax.__version__}, {jax.default_backend()}\n")
    with jax.enable_x64(options.dtype == "float64"):
        print(timing.markdown(speed(options.k, tuple(options.shape), options.dtype)))


if __name__ == "__main__":
    main()
