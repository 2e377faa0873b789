"""What the replay runs in NumPy, against XLA, bit for bit."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from stablenum._jaxpr.nodes import Body
from stablenum._replay.numpy_kernels import NumpyKernel
from stablenum._replay.numpy_ops import ARITHMETIC, MOVES
from tests.support import compilations, failure

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU's replay uses NumPy")

EDGES = {
    "f": np.float32([0, -0.0, 1, -1.5, 1 / 3, 7e-4, 3e19, -2e30, np.inf, -np.inf, np.nan]),
    "i": np.int32([0, 1, -1, 7, -8, 2**24 + 1, 2**31 - 1, -(2**31)]),
    "u": np.uint32([0, 1, 5, 31, 32, 2**31, 2**32 - 1]),
    "b": np.array([False, True]),
}
ALONE = {
    "abs": lax.abs,
    "convert_element_type": lambda x: [
        x.astype(t) for t in ("f4", "i1", "u4", "?")[: 1 if x.dtype.kind == "f" else 4]
    ],
    "cummax": lambda x: (lax.cummax(x, 0), lax.cummax(x, 1, reverse=True)),
    "is_finite": lax.is_finite,
    "neg": lax.neg,
    "not": lax.bitwise_not,
    "sqrt": lax.sqrt,
    "square": lax.square,
    **{
        name: lambda x, name=name: getattr(lax, name)(x[1:, 1:], (1,))
        for name in ARITHMETIC
        if "reduce" in name
    },
}
PAIRED = {
    "add_any": lambda x, y: jax.vjp(lambda z: (z, z), x)[1]((x, y)),
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
    "xor": lax.bitwise_xor,
}
CUBE, INDICES = np.arange(60, dtype=np.float32).reshape(3, 4, 5), np.int32([[2, -1], [7, 0], [-9, 3]])


def assert_same_bits(fn, *args):
    with compilations() as compiled:
        got = NumpyKernel(jax.jit(fn))(*args)
    assert not compiled
    for ours, theirs in zip(*map(jax.tree.leaves, (got, jax.jit(fn)(*args))), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
        np.testing.assert_array_equal(np.signbit(ours) & (ours == 0), np.signbit(theirs) & (ours == 0))


@pytest.mark.parametrize(
    ("name", "kind"), [(name, k) for name, (kinds, _) in ARITHMETIC.items() for k in kinds]
)
def test_arithmetic(name, kind):
    x, y = np.meshgrid(EDGES[kind], EDGES[kind])
    if name in ALONE:
        assert_same_bits(ALONE[name], x)
    else:
        assert_same_bits(PAIRED.get(name) or getattr(lax, name), x, y)


def moves(x, indices):
    lookups = [
        (x.at[indices].get(mode=mode), x.at[:, indices[:, 0], indices[:, 1]].get(mode=mode))
        for mode in ("fill", "clip")
    ]
    return (
        lookups,
        jax.vmap(lambda row, i: row.at[:, i].get(mode="fill", fill_value=-1))(x, indices),
        jax.vmap(lambda i: lax.dynamic_slice(x, (i[0], i[1], 1), (2, 2, 3)))(indices),
        lax.dynamic_update_slice(x, lax.dynamic_slice(x, (*indices[1], 9), (2, 1, 2)), (*indices[2], 1)),
        lax.select_n(lax.broadcasted_iota(jnp.int32, x.shape, 0), x, x[::-1], lax.stop_gradient(x).copy()),
        (
            lax.reshape(x, (6, 10), (2, 0, 1)),
            x[1, ::2, 1:],
            x[:0],
            x.transpose(1, 2, 0),
            jnp.tile(x, (2, 1, 3)),
        ),
        (
            jnp.stack([x, x[:, ::-1]], 2),
            jnp.unstack(x, axis=1),
            jnp.split(x, [1, 4], 2),
            jnp.hstack([x, x[:, :1]]),
        ),
        lax.broadcast_in_dim(x[:, :1, 0], (3, 2, 4), (0, 2)),
    )


def test_moves():
    assert_same_bits(moves, CUBE, INDICES)
    used = {node.name for node in Body(jax.make_jaxpr(moves)(CUBE, INDICES)).walk()}
    assert set(MOVES) - used <= {"stack", "unstack", "tile"}  # JAX 0.10 writes these with others.


def test_what_numpy_would_compute_otherwise_is_compiled():
    subnormal, nan = np.float32([1e-40, 1e-20]), np.float32([np.nan])
    cases = [
        (lambda x: x > 0, subnormal),
        (lax.square, subnormal[1:]),
        (lambda x: x.astype(jnp.int32), nan),
        (lambda x: x * (x == 0).astype(jnp.float32), nan),
        (lambda x: x + x, np.ones(1 << 16, np.float32)),
    ]
    for fn, x in cases:
        assert isinstance(NumpyKernel(jax.jit(fn))(x), jax.Array)


def test_a_step_of_many_small_shapes_compiles_few_kernels():
    def step(x):
        parts = [(x[:i, :j] * 2).T - 1 for i, j in itertools.product(range(1, 6), repeat=2)]
        return jnp.sqrt(jnp.concatenate([part.ravel() for part in parts]))

    with compilations() as compiled:
        assert failure(step, np.zeros((5, 5), np.float32)).report.origin.primitive == "sqrt"
    assert len(compiled) < 15
