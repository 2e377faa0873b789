"""One operation on operands that are held in float64: exact, or rounded as its own dtypes would."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stablenum._jaxpr.evaluate import bind
from stablenum._jaxpr.nodes import Aval, Node, Value
from stablenum._jaxpr.sites import holds_floats
from stablenum._primitives import Kind

# How an operation computes: with at least this many bits. So 0 leaves it in its own dtype.
OWN, SINGLE, DOUBLE = 0, 32, 64
# The mantissa bits that a float32 operand of a product keeps, by the precision that was asked for. A TPU
# multiplies in one pass of bfloat16 or in three, and an NVIDIA GPU since Ampere in TensorFloat-32.
PRODUCT_BITS = {"gpu": {"DEFAULT": 10, "HIGH": 10}, "tpu": {"DEFAULT": 7, "HIGH": 15}}
_ALGORITHM_BITS = {"BF16_BF16_F32": 7, "BF16_BF16_F32_X3": 15, "TF32_TF32_F32": 10, "F16_F16_F32": 10}
_STEPS = ("floor", "ceil", "round", "sign")


def wide_dtype(dtype: Any) -> Any:
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return np.dtype(np.complex128)
    return np.dtype(np.float64) if jnp.issubdtype(dtype, jnp.floating) else dtype


def as_dtype(x: Value, dtype: Any) -> Value:
    if getattr(x, "dtype", None) == dtype:
        return x
    return x.astype(dtype) if isinstance(x, jax.Array) else np.asarray(x).astype(dtype)


def widened(values: Sequence[Value], atoms: Sequence[Any]) -> list[Value]:
    """Gives each value the wide form of its variable's dtype. A token has none."""
    pairs = zip(values, (getattr(atom.aval, "dtype", None) for atom in atoms), strict=True)
    return [x if dtype is None else as_dtype(x, wide_dtype(dtype)) for x, dtype in pairs]


def floats(atoms: Sequence[Any]) -> list[Aval]:
    return [atom.aval for atom in atoms if holds_floats(atom.aval)]


def width(node: Node) -> int:
    """Returns the bits of the node's narrowest float result."""
    return min((jnp.finfo(aval.dtype).bits for aval in floats(node.eqn.outvars)), default=DOUBLE)


def can_round(node: Node) -> bool:
    given, made = floats(node.eqn.invars), floats(node.eqn.outvars)
    if (
        node.bodies
        or width(node) == DOUBLE
        or node.name in (*_STEPS, "neg", "conj", "real", "imag", "complex")
    ):
        return False
    if node.name == "convert_element_type":
        return (
            not given
            or jnp.finfo(given[0].dtype).nmant > jnp.finfo(made[0].dtype).nmant
            or _loses_range(node)
        )
    return node.name == "iota" or node.op.kind in (
        Kind.ELEMENTWISE,
        Kind.REDUCTION,
        Kind.PRODUCT,
        Kind.MATRIX,
    )


def _loses_range(cast: Node) -> bool:
    return jnp.finfo(cast.eqn.invars[0].aval.dtype).nexp > jnp.finfo(cast.eqn.outvars[0].aval.dtype).nexp


def is_choice(node: Node) -> bool:
    """Tells whether the node turns floats into something discrete, so that rounding can flip its result."""
    has_discrete_result = len(floats(node.eqn.outvars)) < len(node.eqn.outvars)
    decides = node.op.orders or node.name in ("eq", "ne", "convert_element_type")
    jumps = node.name in (*_STEPS, "select_and_scatter_add") or (decides and has_discrete_result)
    return jumps and bool(floats(node.eqn.invars))


def product_bits(node: Node, platform: str) -> int | None:
    """Returns the mantissa bits to which the platform cuts a product's float32 operands, if it does."""
    if node.op.kind is not Kind.PRODUCT or all(
        jnp.finfo(a.dtype).bits != 32 for a in floats(node.eqn.invars)
    ):
        return None
    asked = node.eqn.params.get("precision") or lax.Precision.DEFAULT
    name = getattr(asked[0] if isinstance(asked, tuple) else asked, "name", "")
    return (_ALGORITHM_BITS | PRODUCT_BITS.get(platform, {})).get(name)


def apply(node: Node, values: Sequence[Value], **changes: Any) -> list[Value]:
    """Binds the node's primitive with no sharding, and with the random bits that it was traced for."""
    eqn = node.eqn
    unsharded = {name: None for name in ("sharding", "out_sharding") if name in eqn.params}
    with eqn.ctx.manager:  # It holds the step's mesh too.
        is_partitionable = jax.config.jax_threefry_partitionable
    with jax.threefry_partitionable(is_partitionable):
        return bind(eqn, values, **unsharded | changes)


def in_own_dtypes(node: Node, values: Sequence[Value]) -> list[Value]:
    """Runs the operation itself. Only this shows the rounding inside a sum or a factorization."""
    pairs = zip(values, node.eqn.invars, strict=True)
    own = [as_dtype(x, atom.aval.dtype) if holds_floats(atom.aval) else x for x, atom in pairs]
    if node.name == "pure_callback":
        return widened(_call_back(node, own), node.eqn.outvars)
    # Not every platform has every algorithm for a product, and the caller has cut the operands already.
    changes = {"precision": (lax.Precision.HIGHEST,) * 2} if "precision" in node.eqn.params else {}
    return widened(apply(node, own, **changes), node.eqn.outvars)


def _call_back(node: Node, values: Sequence[Value]) -> list[Value]:
    """With float64 on, JAX would no longer cast a callback's float64 results to their declared dtype."""
    types = [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in node.eqn.outvars]

    def callback(*args: np.ndarray) -> list[np.ndarray]:
        results = node.eqn.params["callback"](*args)
        return [np.asarray(x, each.dtype) for x, each in zip(results, types, strict=True)]

    return jax.pure_callback(callback, types, *values, vmap_method="sequential")


def in_float64(node: Node, values: Sequence[Value], **changes: Any) -> list[Value]:
    params = node.eqn.params
    if (
        node.name == "reduce_precision"
        and params["mantissa_bits"] >= jnp.finfo(node.eqn.outvars[0].aval.dtype).nmant
    ):
        return list(values)  # `jax.checkpoint` rounds what it saves to its own dtype.
    changes |= {name: wide_dtype(x) for name, x in params.items() if isinstance(x, np.dtype)}
    changes |= {"precision": None} if "precision" in params else {}
    return widened(apply(node, values, **changes), node.eqn.outvars)


def rounds_inside(node: Node) -> bool:
    """A product of half-precision operands is summed in float32, so only its result is rounded much."""
    if node.op.kind is Kind.PRODUCT:
        return width(node) == SINGLE
    return node.op.kind in (Kind.REDUCTION, Kind.MATRIX)


def _cut(x: jax.Array, exponent: int, mantissa: int) -> jax.Array:
    if jnp.iscomplexobj(x):
        return lax.complex(_cut(x.real, exponent, mantissa), _cut(x.imag, exponent, mantissa))
    return lax.reduce_precision(x, exponent, mantissa)


@functools.partial(jax.jit, static_argnums=2)
def cut_operand(x: jax.Array, bits: jax.Array, mantissa: int) -> jax.Array:
    return lax.select(bits == OWN, _cut(x, 8, mantissa), x)


@functools.partial(jax.jit, static_argnums=2)
def rounded(x: jax.Array, bits: jax.Array, dtype: np.dtype) -> jax.Array:
    """Rounds a float64 array to `dtype`, or to float32 or not at all if `bits` says so."""
    info = jnp.finfo(dtype)
    wider = lax.select(bits == DOUBLE, x, _cut(x, 8, 23))
    if info.bits == SINGLE:
        return wider
    # `reduce_precision` flushes subnormals. That matters for float16 and float8, which have little range.
    own = _cut(x, 8, info.nmant) if info.nexp == 8 else x.astype(dtype).astype(x.dtype)
    return lax.select(bits == OWN, own, wider)
