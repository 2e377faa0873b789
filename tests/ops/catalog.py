"""Every public function as a call on two matrices, beside the plain formula that it must equal."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stablenum as sn

SHAPE = (4, 3)
COLUMNS = np.array([True, True, False])
SEGMENTS = 3


class Case(NamedTuple):
    name: str
    safe: Callable
    plain: Callable


def unary(name, plain, **options):
    return Case(name, lambda x, y: getattr(sn, name)(x, **options), lambda x, y: plain(x, **options))


def binary(name, plain):
    return Case(name, getattr(sn, name), plain)


def unit(x):
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)


def safe_batch_norm(x, y):
    return sn.batch_norm(x, sn.init_batch_stats(x.shape[-1]), scale=y.max(0), epsilon=0.0)[0]


def plain_batch_norm(x, y):
    return (x - x.mean(0)) / x.std(0) * y.max(0)


def segmented(name, plain):
    """The rows alternate between the first and the last segment, and the middle one is empty."""

    def ids(x):
        return jnp.arange(x.shape[0]) % 2 * 2

    def dense(x, y):
        return plain(jnp.broadcast_to(x, (SEGMENTS, *x.shape)), ids(x)[:, None] == np.c_[:SEGMENTS][:, None])

    return Case(name, lambda x, y: getattr(sn, name)(x, ids(x), SEGMENTS), dense)


def plain_mean(x, member):
    return jnp.where(member, x, 0).sum(1) / jnp.maximum(member.sum(1), 1)


def plain_max(x, member):
    return jnp.where(member.any(1), x.max(1, where=member, initial=-1), 0)


def plain_softmax(x, member):
    terms = jnp.where(member, jnp.exp(x), 0)
    return (terms / jnp.where(member, terms.sum(1, keepdims=True), 1)).sum(0)


def plain_divergence(p, q):
    return (jax.nn.softmax(p) * (jax.nn.log_softmax(p) - jax.nn.log_softmax(q))).sum(-1)


CASES = (
    unary("safe_sqrt", jnp.sqrt),
    unary("safe_rsqrt", jax.lax.rsqrt),
    unary("safe_exp", jnp.exp),
    unary("safe_log", jnp.log),
    unary("safe_arcsin", jnp.arcsin),
    unary("safe_arccos", jnp.arccos),
    unary("safe_arctanh", jnp.arctanh),
    binary("safe_divide", jnp.divide),
    binary("safe_xlogy", jax.scipy.special.xlogy),
    binary("safe_power", jnp.power),
    binary("safe_arctan2", jnp.arctan2),
    binary("safe_logaddexp", jnp.logaddexp),
    Case("safe_cast", lambda x, y: sn.safe_cast(x, x.dtype), lambda x, y: x),
    unary("safe_norm", jnp.linalg.norm, axis=0),
    unary("safe_normalize", unit),
    binary("safe_cosine_similarity", lambda a, b: (unit(a) * unit(b)).sum(-1)),
    binary("safe_angle", lambda a, b: jnp.arccos((unit(a) * unit(b)).sum(-1))),
    binary("safe_cdist", lambda a, b: jnp.linalg.norm(a[:, None] - b, axis=-1)),
    unary("safe_mean", jnp.mean, where=COLUMNS),
    Case("safe_mean", lambda x, w: sn.safe_mean(x, 0, weights=w), lambda x, w: jnp.average(x, 0, w)),
    unary("safe_var", jnp.var, where=COLUMNS, ddof=1),
    unary("safe_std", jnp.std, axis=0),
    unary("safe_softmax", jax.nn.softmax, where=COLUMNS),
    unary("safe_log_softmax", jax.nn.log_softmax, axis=0),
    unary("safe_logsumexp", jax.nn.logsumexp),
    Case(
        "safe_logsumexp",
        lambda x, b: sn.safe_logsumexp(x, 0, b=abs(b)),
        lambda x, b: jax.nn.logsumexp(x, 0, b),
    ),
    binary("safe_kl_divergence", plain_divergence),
    segmented("safe_segment_mean", plain_mean),
    segmented("safe_segment_max", plain_max),
    segmented("safe_segment_min", lambda x, member: -plain_max(-x, member)),
    segmented("safe_segment_softmax", plain_softmax),
    Case("batch_norm", safe_batch_norm, plain_batch_norm),
)

each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


def ordinary(seed=0, shape=SHAPE, dtype=np.float32):
    """Two operands inside every function's domain."""
    return tuple(np.random.default_rng(seed).uniform(0.1, 0.9, (2, *shape)).astype(dtype))


def assert_matches(got, want, tolerance=1e-5):
    """Compare two pytrees, relative to the larger of each element and 1.

    Unlike `assert_close`, it refuses NaNs and shapes that only broadcast, and is as strict on an accelerator.
    """

    def compare(path, a, b):
        a, b = (np.asarray(x, np.complex128 if np.iscomplexobj(x) else np.float64) for x in (a, b))
        assert a.shape == b.shape
        where = jax.tree_util.keystr(path)
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=False, err_msg=where)

    jax.tree.map_with_path(compare, got, want)


def assert_lowers_everywhere(fn, *shapes):
    """Export `fn` for each platform, with its operands' first axis split over four devices."""
    mesh = jax.sharding.AbstractMesh((4,), ("rows",), (jax.sharding.AxisType.Auto,))
    split = jax.NamedSharding(mesh, jax.P("rows"))
    operands = [jax.ShapeDtypeStruct(shape, jnp.float32, sharding=split) for shape in shapes]
    exported = jax.export.export(jax.jit(fn), platforms=("cpu", "cuda", "tpu"))(*operands)
    assert exported.nr_devices == 4
    assert "callback" not in exported.mlir_module()
