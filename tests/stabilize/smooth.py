"""Random functions that are smooth at a point where their formula is singular, and their true gradients.

Each takes two coordinates and two ordinary parameters. It is written for `jax.numpy` and mpmath alike.
"""

import random
import types

import jax.numpy as jnp
import mpmath
import numpy as np

# In mpmath a guard is far smaller than the step of the differences, so that they see the formula without it.
EXACT = types.SimpleNamespace(
    **{name: getattr(mpmath, name) for name in ["sqrt", "sin", "cos", "tanh", "sinh", "cosh", "exp", "expm1", "log", "log1p"]},
    **{f"arc{name}": getattr(mpmath, f"a{name}") for name in ("cos", "sin", "tan", "tan2", "sinh", "cosh")},
    where=lambda flag, x, y: x if flag else y,
    maximum=max,
    minimum=min,
    tiny=mpmath.mpf("1e-200"),
)
JAX = types.SimpleNamespace(**{name: getattr(jnp, name, 1e-12) for name in vars(EXACT)})

GUARDS = [
    lambda xp, r: xp.where(r > 0, r, 1),
    lambda xp, r: xp.where(r == 0, 1, r),
    lambda xp, r: xp.maximum(r, xp.tiny),
    lambda xp, r: r + xp.tiny,
]
ODD = [
    lambda xp, r: xp.sin(r),
    lambda xp, r: xp.tanh(r),
    lambda xp, r: xp.arcsinh(r),
    lambda xp, r: xp.log1p(r),
    lambda xp, r: 1 - xp.exp(-r),
    lambda xp, r: xp.arctan2(r, 1.5),
    lambda xp, r: xp.minimum(r, 0.7),
]
EVEN = [
    lambda xp, r: xp.cos(r),
    lambda xp, r: 1 / xp.cosh(r),
    lambda xp, r: (1 + r + r * r / 3) * xp.exp(-r),
    lambda xp, r: r * xp.sinh(r),
    lambda xp, r: xp.log1p(r) - r,
]
# From a coordinate and its value at the point to a number that is 0 there, and grows with the coordinate.
ZEROS = [
    lambda xp, x, at: x - at,
    lambda xp, x, at: xp.sin(x - at),
    lambda xp, x, at: xp.expm1(x - at),
    lambda xp, x, at: (x - at) * (1 + x * x) / (1 + at * at),
    lambda xp, x, at: (x * x * x + x - (at**3 + at)) / (1 + 3 * at * at) if abs(at) <= 1 else x / 2 - at / 2,
]


def _norm(xp, u, v):
    return xp.sqrt(u * u + v * v)


def _family(draw):
    odd, even, guard, k = *map(draw.choice, (ODD, EVEN, GUARDS)), draw.choice([0.25, 1, 3])
    return draw.choice(
        [
            lambda xp, u, v: odd(xp, _norm(xp, k * u, k * v)) * (u - 2 * v) / guard(xp, _norm(xp, u, v)),
            lambda xp, u, v: even(xp, k * xp.sqrt(u + v)),
            lambda xp, u, v: even(xp, _norm(xp, u, k * v)) * (1 + u),
            lambda xp, u, v: odd(xp, xp.sqrt(u)) * xp.sqrt(k * u) + v,
            lambda xp, u, v: even(xp, xp.arccos(1 - u)) + xp.arccosh(1 + k * v) ** 2,
            lambda xp, u, v: (1 - xp.cos(k * _norm(xp, u, v))) * v / guard(xp, _norm(xp, u, v) ** 2),
            lambda xp, u, v: xp.where(u == 0, 1, xp.log1p(u) / xp.where(u == 0, 1, u)) * xp.sqrt(u) ** 2 + v,
            lambda xp, u, v: _norm(xp, u, v) * xp.sin(xp.arctan2(v, u) + k),
            lambda xp, u, v: (u**1.25 + v**1.5) ** 2 + (k * u**3) ** (1 / 3),
        ]
    )


def generate(seed):
    """Returns a function of a namespace and four numbers, and its singular point."""
    draw = random.Random(seed)
    family, zeros, scale = _family(draw), draw.choices(ZEROS, k=2), draw.choice([2.0**-8, 1, 1, 32])
    at = draw.choices([0.0, 0.0, 1.0, -37.0, 1024.0, 3e5], k=2)
    ordinary = draw.uniform(-2, 2), draw.choice([1e-3, 0.7, 400.0])

    def function(xp, p):
        u, v = (scale * zero(xp, x, x0) for zero, x, x0 in zip(zeros, p, at, strict=False))
        return xp.tanh(family(xp, u, v) / 4 + p[2] / 3) * xp.maximum(p[3], 0)

    return function, np.float32([*at, *ordinary])


def true_gradient(function, point):
    with mpmath.workdps(150):
        point, step = [mpmath.mpf(float(x)) for x in point], mpmath.mpf("1e-40")
        moved = [[x + step * (i == j) for j, x in enumerate(point)] for i in range(len(point))]
        return np.array([float((function(EXACT, p) - function(EXACT, point)) / step) for p in moved])
