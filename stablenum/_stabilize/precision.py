"""Runs half-precision operations in float32, since a limit cannot be read from three digits."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from stablenum._dtypes import upcast
from stablenum._jaxpr.evaluate import bind
from stablenum._jaxpr.nodes import Node
from stablenum._primitives import READ_BITS
from stablenum._stabilize.rules import Arrays


def is_half(aval: Any) -> bool:
    return isinstance(aval, jax.core.ShapedArray) and _is_half_dtype(aval.dtype)


def promoted(x: jax.Array) -> jax.Array:
    return lax.convert_element_type(x, jnp.float32) if is_half(jax.typeof(x)) else x


def rounded(x: jax.Array, aval: Any) -> jax.Array:
    """Rounds a `promoted` array as the plain derivative does, whose type for it is `aval`."""
    return upcast(x.astype(aval.dtype), x.dtype) if is_half(aval) else x


def bind_promoted(node: Node, operands: Arrays) -> Arrays:
    """Applies the node's primitive to `promoted` operands, and returns `promoted` results."""
    eqn = node.eqn
    if node.name == "io_callback":  # One that no tape holds. A repair has no place in the order of effects.
        eqn = eqn.replace(params={**eqn.params, "ordered": False})
    avals = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    if not any(map(is_half, avals)):
        return bind(eqn, operands)
    if node.name == "scatter-add":  # The transpose of indexing, whose sum is a jaxpr of the old dtype.
        options = {key: eqn.params[key] for key in ("indices_are_sorted", "unique_indices", "mode")}
        return [
            lax.scatter_add(operands[0], operands[1], operands[2], eqn.params["dimension_numbers"], **options)
        ]
    plain_arrays = all(isinstance(aval, jax.core.ShapedArray) for aval in avals)
    if plain_arrays and node.name not in READ_BITS and not any(map(_is_typed, eqn.params.values())):
        dtypes = {key: np.dtype(np.float32) for key, x in eqn.params.items() if _is_half_dtype(x)}
        return bind(eqn, operands, **dtypes)
    pairs = zip(operands, eqn.invars, strict=True)
    narrow = [x.astype(atom.aval.dtype) if is_half(atom.aval) else x for x, atom in pairs]
    return [promoted(x) for x in bind(eqn, narrow)]


def _is_half_dtype(param: object) -> bool:
    return isinstance(param, np.dtype) and jnp.issubdtype(param, jnp.floating) and param.itemsize < 4


def _is_typed(param: object) -> bool:
    """Tells whether a parameter was made for the operands' own dtypes."""
    if isinstance(param, (tuple, list)):
        return any(map(_is_typed, param))
    return isinstance(
        param, (core.Jaxpr, core.ClosedJaxpr, jax.core.ShapedArray, lax.DotAlgorithmPreset)
    ) or callable(param)
