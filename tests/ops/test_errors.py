"""A mistake raises while tracing, and names the argument, its value and what is allowed."""

import re

import jax
import jax.numpy as jnp
import pytest

import stablenum as sn

STATS = sn.init_batch_stats(3)
IDS = jnp.arange(2)

MISTAKES = [
    (lambda x: sn.safe_sqrt([1.0]), TypeError, "`x` must be an array or a scalar, got a list"),
    (lambda x: sn.safe_log(x * 1j), AssertionError, "`x` must be a real float or an integer, got complex64"),
    (
        lambda x: sn.safe_divide(x, x.T),
        AssertionError,
        "`y` must broadcast to shape (2, 3), got shape (3, 2)",
    ),
    (lambda x: sn.safe_rsqrt(x, fill=1j), AssertionError, "`fill` must be a real float"),
    (lambda x: sn.safe_mean(x, 2), ValueError, "`axis` must lie in [-2, 2) for an array of rank 2, got 2"),
    (lambda x: sn.safe_mean(x, (0, -2)), ValueError, "`axis` must name each axis once, got (0, -2)"),
    (
        lambda x: sn.safe_softmax(x, 0.5),
        TypeError,
        "`axis` must be a static integer or a tuple of them, got 0.5",
    ),
    (lambda x: sn.safe_mean(x, where=x), AssertionError, "`where` must be boolean, got float32"),
    (lambda x: sn.safe_mean(x, weights=x[:, 0]), AssertionError, "`weights` must broadcast to shape (2, 3)"),
    (lambda x: sn.safe_std(x[0], where=x > 0), AssertionError, "`where` must broadcast to shape (3,)"),
    (lambda x: sn.safe_var(x, ddof=x), AssertionError, "`ddof` must have shape () (a scalar), got (2, 3)"),
    (lambda x: sn.safe_norm(x, ord=3), ValueError, "`ord` of a matrix norm must be one of (None, 'fro'"),
    (lambda x: sn.safe_norm(x[0], ord="nuc"), ValueError, "must be a static number or None, got 'nuc'"),
    (
        lambda x: sn.safe_norm(x[None], ord=2),
        ValueError,
        "`axis` must select one or two axes when `ord` is 2",
    ),
    (lambda x: sn.safe_norm(x, min_norm=-1), ValueError, "`min_norm` must lie in [0, inf], got -1"),
    (
        lambda x: sn.safe_cdist(x[0], x),
        AssertionError,
        "`a` must have shape (..., points, coordinates), got (3,)",
    ),
    (
        lambda x: sn.safe_cdist(x, x.T),
        AssertionError,
        "`b` must have shape (3, 3) (as many coordinates as `a`)",
    ),
    (
        lambda x: sn.safe_cast(x, jnp.int8),
        ValueError,
        "`dtype` must be a float dtype that can hold a NaN, got int8",
    ),
    (lambda x: sn.safe_cast(x, jnp.float4_e2m1fn), ValueError, "can hold a NaN, got float4_e2m1fn"),
    (lambda x: sn.safe_logsumexp(x, b=x.T), AssertionError, "`b` must broadcast to shape (2, 3)"),
    (lambda x: sn.safe_kl_divergence(x, x.T), AssertionError, "`q_logits` must broadcast to shape (2, 3)"),
    (lambda x: sn.safe_segment_mean(x, x[:, 0], 2), AssertionError, "`segment_ids` must hold integers"),
    (lambda x: sn.safe_segment_max(x, IDS[:1], 2), AssertionError, "`segment_ids` must have shape (2,)"),
    (lambda x: sn.safe_segment_min(x[0, 0], IDS, 2), AssertionError, "`data` must have one row for each"),
    (lambda x: sn.safe_segment_softmax(x, IDS, -1), ValueError, "`num_segments` must be 0 or more, got -1"),
    (
        lambda x: sn.safe_segment_mean(x, IDS, x.argmax()),
        TypeError,
        "`num_segments` must be a static integer",
    ),
    (lambda x: sn.init_batch_stats(-1), ValueError, "`features` must be a non-negative integer"),
    (
        lambda x: sn.batch_norm(x, STATS, axis=0),
        AssertionError,
        "`stats.mean` must have shape (2,) (axes (0,)",
    ),
    (lambda x: sn.batch_norm(x, STATS, axis=None), TypeError, "`axis` must be a static integer"),
    (lambda x: sn.batch_norm(x, STATS, scale=x), AssertionError, "`scale` must have shape (3,)"),
    (
        lambda x: sn.batch_norm(x, STATS, mask=x[:, 0]),
        AssertionError,
        "`mask` must broadcast to shape (2, 3)",
    ),
    (lambda x: sn.batch_norm(x, STATS, momentum=99), ValueError, "`momentum` must lie in [0, 1], got 99"),
    (
        lambda x: sn.batch_norm(x, STATS, epsilon=-1e-5),
        ValueError,
        "`epsilon` must lie in [0, inf], got -1e-05",
    ),
    (lambda x: sn.batch_norm(x, STATS, x[0, 0] > 0), TypeError, "`training` must be a static bool"),
    (
        lambda x: sn.batch_norm(x, {}),
        TypeError,
        "`stats` must be a BatchStats from init_batch_stats, got a dict",
    ),
    (
        lambda x: sn.batch_norm(x, STATS._replace(var=jnp.ones(3, int))),
        AssertionError,
        "`stats` must hold floats",
    ),
]


@pytest.mark.parametrize(("mistake", "error", "message"), MISTAKES, ids=[row[2][:40] for row in MISTAKES])
def test_mistake(mistake, error, message):
    with pytest.raises(error, match=re.escape(message)):
        jax.eval_shape(mistake, jax.ShapeDtypeStruct((2, 3), jnp.float32))
