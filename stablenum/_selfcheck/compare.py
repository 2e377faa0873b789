"""Comparisons that say what differs. They do not use `assert`, which `python -O` removes."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


class Mismatch(Exception):
    """A promise does not hold."""


def same(what: str, got: object, want: object) -> None:
    if got != want:
        raise Mismatch(f"{what} is {got!r}, and should be {want!r}")


def close(what: str, got: Any, want: Any, tolerance: float | None = None) -> None:
    """Compares an array with true values, relative to the largest. A true NaN must be a NaN."""
    if tolerance is None:  # A TPU's logarithms and exponentials keep about five digits.
        tolerance = max(1e-4, 4 * float(jnp.finfo(got.dtype).eps))
    got = np.asarray(got, np.float64)
    want = np.broadcast_to(np.asarray(want, np.float64), got.shape)
    slack = tolerance * np.max(abs(want), initial=0, where=np.isfinite(want))
    if not np.allclose(got, want, rtol=0, atol=slack, equal_nan=True):
        raise Mismatch(f"{what} is {_brief(got)}, and should be {_brief(want)}")


def close_trees(what: str, got: Any, want: Any, tolerance: float | None = None) -> None:
    for (path, x), y in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
        close(what + jax.tree_util.keystr(path), x, y, tolerance)


def _brief(x: np.ndarray) -> str:
    return np.array2string(x.ravel(), max_line_width=1000, precision=6, threshold=12)
