"""Which dtype a function computes in, and which it returns."""

from __future__ import annotations

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike


class ResultType(NamedTuple):
    """The type that `jax.numpy` would give to a result."""

    dtype: np.dtype
    weak: bool

    @property
    def strong(self) -> ResultType:
        """The type of a reduction, which is never weak."""
        return self._replace(weak=False)

    def cast(self, x: jax.Array) -> jax.Array:
        """Round `x` to this type. A real `x` stays real."""
        dtype = self.dtype if jnp.iscomplexobj(x) else np.dtype(jnp.finfo(self.dtype).dtype)
        if self.weak:
            # `astype` has no way to ask for a weak type.
            return lax.convert_element_type_p.bind(x, new_dtype=dtype, weak_type=True, sharding=None)
        return x.astype(dtype)


def as_array(name: str, x: Any) -> jax.Array:
    """Convert an array or a scalar, and refuse anything else as `jax.numpy` does."""
    if not isinstance(x, jax.Array | np.ndarray | np.generic | int | float | complex) and not hasattr(
        x, "__jax_array__"
    ):
        raise TypeError(f"`{name}` must be an array or a scalar, got a {type(x).__name__}.")
    return jnp.asarray(x)


def inexact_dtype(dtype: DTypeLike) -> np.dtype:
    """Return `dtype`, or the float that integers of that dtype become."""
    dtype = np.dtype(dtype)
    if jnp.issubdtype(dtype, jnp.inexact):
        return dtype
    return np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)


def working_dtype(*dtypes: DTypeLike) -> np.dtype:
    """Return the narrowest dtype of at least 32 bits that holds all of `dtypes`."""
    inexact = map(inexact_dtype, dtypes)
    return np.result_type(np.float32, *(dtype for dtype in inexact if dtype.itemsize >= 4))


def upcast(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Convert `x` to a `dtype` that is at least as wide.

    A GPU drops a cast to float16 that a cast back follows. A divisor that has rounded to zero would then
    not be seen as zero. Rounding in float16 itself stops that, and keeps the subnormals.
    """
    if x.dtype == np.float16 and dtype != np.float16:
        x = lax.reduce_precision(x, exponent_bits=5, mantissa_bits=10)
    return lax.convert_element_type(x, dtype)


def check_real(name: str, x: jax.Array) -> None:
    """Refuse a complex operand."""
    chex.assert_type(
        jax.ShapeDtypeStruct(x.shape, inexact_dtype(x.dtype)),
        float,
        custom_message=f"`{name}` must be a real float or an integer, got {x.dtype}",
        include_default_message=False,
    )


def promote(*, allow_complex: bool = False, **operands: ArrayLike) -> tuple[list[jax.Array], ResultType]:
    """Return the named operands in their common working dtype, and the type of the result."""
    arrays = [as_array(name, x) for name, x in operands.items()]
    if not allow_complex:
        for name, x in zip(operands, arrays, strict=True):
            check_real(name, x)
    common, weak = jax.dtypes.result_type(*arrays, return_weak_type_flag=True)
    result = ResultType(inexact_dtype(common), weak)
    return [upcast(x, working_dtype(common)) for x in arrays], result
