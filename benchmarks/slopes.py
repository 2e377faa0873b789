"""Compares the slopes that `stabilize` repairs with the true ones, at library functions' special points.

    python -m benchmarks.slopes [-k NAME]

Each function is differentiated in float32 in each argument, at every combination of special points. A slope
counts if the value is finite and JAX's own slope is not. The true one comes from differences of the value
in float64: it exists if the quotients settle on every side on which the function is defined and
continuous, and the sides agree. Where there is none, any finite slope is a convention.
It exits with 1 if a slope is finite and wrong.
"""

from __future__ import annotations

import argparse
import collections
import itertools
import sys
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy import special, stats

import stablenum as sn

Function = Callable[..., jax.Array]

POINTS = (0.0, 1.0, -1.0, 0.5, 2.0)
FAR_POINTS = (100.0, -100.0)
STEPS = 2.0 ** -np.array([12, 16, 20, 24])

# For each module, its functions of one, two, three and four scalars.
SCALAR = {
    jnp: (
        """abs arccos arccosh arcsin arcsinh arctan arctanh cbrt cos cosh exp exp2 expm1 i0 log log10 log1p
        log2 reciprocal sin sinc sinh sqrt square tan tanh angle""",
        "arctan2 copysign divide float_power fmod hypot logaddexp logaddexp2 power remainder",
    ),
    jax.nn: (
        """celu elu gelu hard_sigmoid hard_silu hard_tanh leaky_relu log_sigmoid log1mexp mish relu6 selu
        sigmoid silu soft_sign softplus sparse_plus sparse_sigmoid""",
        "squareplus",
    ),
    special: (
        """digamma entr erf erfc erfinv exp1 expi expit gamma gammaln i0 i0e i1 i1e log_ndtr logit ndtr ndtri
        spence""",
        "beta betaln gammainc gammaincc kl_div poch rel_entr xlog1py xlogy zeta",
        "betainc",
    ),
    optax.losses: (
        "",
        """hinge_loss huber_loss l2_loss log_cosh perceptron_loss sigmoid_binary_cross_entropy
        sigmoid_focal_loss sparsemax_loss squared_error""",
    ),
}
# Distributions, by the number of the arguments that are varied.
DISTRIBUTIONS = {
    1: "cauchy expon gumbel_l gumbel_r laplace logistic norm uniform",
    2: "bernoulli chi2 gamma gennorm geom pareto poisson t vonmises wrapcauchy",
    3: "beta binom nbinom truncnorm",
}
METHODS = ("pdf", "logpdf", "pmf", "logpmf", "cdf", "sf")
# Functions of one and of two vectors, each of two elements.
VECTOR = {
    jnp: ("std var prod cumprod nanstd", ""),
    jnp.linalg: ("norm vector_norm", ""),
    jax.nn: ("softmax log_softmax logsumexp standardize", ""),
    special: ("softmax logsumexp", ""),
    stats: ("sem", ""),
    optax.losses: (
        "",
        """cosine_distance cosine_similarity kl_divergence kl_divergence_with_log_targets
        poly_loss_cross_entropy safe_softmax_cross_entropy softmax_cross_entropy
        generalized_kl_divergence""",
    ),
}


def of_vectors(fn: Function) -> Function:
    return lambda *xs: jnp.ravel(fn(*jnp.stack(xs).reshape(-1, 2)))[-1]


def functions() -> Iterator[tuple[str, Function, int]]:
    """Yields each function's name, itself as a function of scalars, and their number."""
    for table, width in ((SCALAR, 1), (VECTOR, 2)):
        for module, rows in table.items():
            for count, names in enumerate(rows, 1):
                for name in filter(lambda name: hasattr(module, name), names.split()):
                    fn = getattr(module, name)
                    yield f"{module.__name__}.{name}", of_vectors(fn) if width == 2 else fn, count * width
    for count, names in DISTRIBUTIONS.items():
        for name, method in itertools.product(names.split(), METHODS):
            if fn := getattr(getattr(stats, name), method, None):
                yield f"jax.scipy.stats.{name}.{method}", fn, count


def true_slopes(fn: Function, points: np.ndarray, argument: int) -> np.ndarray:
    """Returns the derivative at each point, and NaN where there is none."""
    offsets = np.array([0, *STEPS, *-STEPS])
    grid = points + offsets[:, None, None] * np.eye(points.shape[1])[argument]
    with jax.enable_x64():
        values = np.asarray(jax.jit(jax.vmap(fn))(*grid.reshape(-1, points.shape[1]).T)).reshape(
            len(offsets), -1
        )
    changes = (values[1:] - values[0]).reshape(2, len(STEPS), -1)
    quotients = changes / offsets[1:].reshape(2, -1, 1)
    before, last = np.diff(quotients, axis=1)[:, -2:].swapaxes(0, 1)
    still = abs(last) <= 1e-4 * (1 + abs(quotients[:, -1]))
    ratio = np.where(still, 0, last / before)
    slopes = np.where(abs(ratio) < 0.6, quotients[:, -1] + last * ratio / (1 - ratio), np.nan)
    continuous = abs(changes[:, -1]) <= 0.9 * abs(changes[:, -2]) + 1e-12
    right, left = np.where(continuous, slopes, slopes[::-1])
    return np.where(continuous.any(0) & np.isclose(right, left, rtol=1e-2, atol=1e-3), right, np.nan)


def sweep(fn: Function, count: int) -> Iterator[tuple[str, str]]:
    """Yields the verdict on each slope that needs a repair, and its description."""
    points = np.array(list(itertools.product(POINTS + FAR_POINTS * (count < 3), repeat=count)))
    columns = points.T.astype(np.float32)
    for argument in range(count):
        try:
            values, plain = jax.jit(jax.vmap(jax.value_and_grad(fn, argument)))(*columns)
        except (NotImplementedError, TypeError, ValueError):  # JAX has no derivative in this argument.
            continue
        failing = points[np.isfinite(values) & ~np.isfinite(plain)]
        if not len(failing):
            continue
        gradient = jax.jit(jax.grad(sn.stabilize(fn), argument))
        for point, true in zip(failing, true_slopes(fn, failing, argument), strict=True):
            got = float(gradient(*point.astype(np.float32)))
            if not np.isfinite(got):
                verdict = "no derivative, not finite" if np.isnan(true) else "not repaired"
            elif np.isnan(true):
                verdict = "no derivative"
            else:
                verdict = "right" if abs(got - true) <= 1e-2 * abs(true) + 1e-3 else "wrong"
            yield verdict, f"argument {argument} at {point.tolist()}: {got:.4g} for {true:.4g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-k", default="", help="only the functions whose name contains this")
    pattern = parser.parse_args().k
    chosen = [row for row in functions() if pattern in row[0]]
    counts: collections.Counter[str] = collections.Counter()
    with np.errstate(all="ignore"):
        for name, fn, count in chosen:
            for verdict, text in sweep(fn, count):
                counts[verdict] += 1
                if verdict in ("wrong", "not repaired"):
                    print(f"{verdict}: {name}, {text}", flush=True)
    print(f"{len(chosen)} functions, {counts.total()} slopes:", dict(counts))
    sys.exit(counts["wrong"] > 0)


if __name__ == "__main__":
    main()
