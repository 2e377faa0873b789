"""Random programs for the property tests. Each step maps a 4 x 4 array in [1, 3] to another."""

import jax
import jax.numpy as jnp
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from jax import lax

quick = settings(
    max_examples=20, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


def _squash(x):
    return 2 + jnp.sin(x)


# Each keeps a NaN that enters it.
STEPS = {
    "mix_rows": lambda x: _squash(jnp.matmul(x, jnp.tri(4), precision="highest")),
    "transpose": lambda x: x.T,
    "roll": lambda x: jnp.roll(x, 3),
    "cumsum": lambda x: _squash(x.cumsum(0)),
    "softmax": lambda x: (
        1 + 2 * jax.nn.softmax(jnp.where(jnp.eye(4, k=1) * jnp.isfinite(x) > 0, -jnp.inf, x))
    ),
    "dropped_log": lambda x: _squash(jnp.where(x > 2.2, jnp.log(abs(x - 2.2) * jnp.sign(x - 2.2) + 0.1), x)),
    "dropped_root": lambda x: _squash(jnp.where(x < 0, jnp.sqrt(-x), x)),
    "dropped_overflow": lambda x: _squash(x + 1 / (1 + jnp.exp(100 * x))),
    "norm_of_zero": lambda x: x + jnp.linalg.norm(jnp.maximum(-x, 0)),
}
WRAPPERS = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "vmap": lambda f: lambda x: jax.vmap(f)(jnp.stack([jnp.ones((4, 4)), x]))[1],
    "scan": lambda f: lambda x: lax.scan(lambda c, _: (c, f(c)), x, length=2)[1][1],
    "cond": lambda f: lambda x: lax.cond(jnp.isinf(x).all(), jnp.cos, f, x),
}
wrappers = st.lists(st.sampled_from(sorted(WRAPPERS)), max_size=2)
stages = st.lists(st.tuples(st.sampled_from(sorted(STEPS)), wrappers), min_size=1, max_size=3)
inputs = st.integers(0, 99).map(
    lambda seed: jax.random.uniform(jax.random.key(seed), (4, 4), jnp.float32, 1, 3)
)


def wrapped(f, names):
    for name in names:
        f = WRAPPERS[name](f)
    return f


def run(stages, x):
    for name, names in stages:
        x = wrapped(STEPS[name], names)(x)
    return x
