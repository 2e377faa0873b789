"""A cast that saturates."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from stablenum._ops.arguments import operands
from stablenum._ops.slopes import Factors, SafeOp


def safe_cast(x: ArrayLike, dtype: DTypeLike) -> jax.Array:
    """Cast to a float dtype, turning a finite value that is too large into the largest one of its sign.

    `astype` makes an infinity of such a value, or a NaN in a float8 dtype that has no infinity. An
    infinity or a NaN in `x` is cast as `astype` casts it. The gradient is zero where the cast saturates.

    Args:
      x: A real array.
      dtype: A float dtype that can hold a NaN, float8 included.

    Returns:
      `x` in `dtype`.

    Examples:
      >>> import jax.numpy as jnp, stablenum as sn
      >>> sn.safe_cast(jnp.array([1.0, -1e6, jnp.inf]), jnp.float16).tolist()
      [1.0, -65504.0, inf]
    """
    if not jnp.issubdtype(dtype, jnp.floating) or not np.isnan(np.array(np.nan).astype(dtype)):
        raise ValueError(f"`dtype` must be a float dtype that can hold a NaN, got {np.dtype(dtype)}.")
    limit = float(jnp.finfo(jax.dtypes.canonicalize_dtype(dtype)).max)
    (x,), _ = operands(x=_saturate_on_host(x, limit))
    return _saturate(x, limit=min(limit, float(jnp.finfo(x.dtype).max))).astype(dtype)


def _saturate_on_host(x: Any, limit: float) -> Any:
    """Without 64-bit types, JAX would round a Python or NumPy double to infinity on the way in."""
    if isinstance(x, float) or (isinstance(x, np.ndarray) and x.dtype == np.float64):
        return np.where(np.isinf(x), x, np.clip(x, -limit, limit))
    return x


@SafeOp
def _saturate(x: jax.Array, *, limit: float) -> jax.Array:
    return jnp.where(jnp.isfinite(x), jnp.clip(x, -limit, limit), x)


@_saturate.defslopes
def _saturate_slopes(out: jax.Array, x: jax.Array, *, limit: float) -> list[Factors]:
    return [(jnp.where(abs(out) < abs(x), 0, jnp.ones_like(x)),)]
