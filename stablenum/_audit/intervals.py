"""The least and the greatest value that an operation can give.

It only spares the search work. No finding rests on it, so rounding is followed no further than to the dtype.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from stablenum._audit.options import Interval
from stablenum._jaxpr.nodes import Node
from stablenum._primitives import Kind

ANY: Interval = -math.inf, math.inf

# Each is monotone on either side of 0, so its extremes lie at the ends of its operands' ranges or at 0.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": np.abs,
    "add": np.add,
    "convert_element_type": np.positive,
    "div": np.divide,
    "erf": math.erf,
    "exp": np.exp,
    "expm1": np.expm1,
    "integer_pow": np.power,
    "log": np.log,
    "log1p": np.log1p,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "mul": lambda x, y: x * y if x and y else 0.0,
    "neg": np.negative,
    "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sqrt": np.sqrt,
    "square": np.square,
    "sub": np.subtract,
    "tanh": np.tanh,
}


def hull(ranges: Sequence[Interval]) -> Interval:
    return (min(low for low, _ in ranges), max(high for _, high in ranges)) if ranges else ANY


def of_value(value: Any) -> Interval:
    x = np.asarray(value)
    if not x.size or np.iscomplexobj(x):
        return ANY
    ends = float(x.min()), float(x.max())
    return ANY if math.isnan(sum(map(abs, ends))) else ends


def in_dtype(ends: Interval, dtype: Any) -> Interval:
    """An epsilon can be 0 in half precision, and `1 - epsilon` can be 1."""
    if dtype == np.bool_:
        return max(ends[0], 0), min(ends[1], 1)
    if not _is_real(dtype):
        return ends if jnp.issubdtype(dtype, jnp.integer) else ANY
    return _rounded(ends[0], dtype), _rounded(ends[1], dtype)


@functools.cache
def _is_real(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


@functools.lru_cache(maxsize=1024)
def _rounded(x: float, dtype: Any) -> float:
    info = jnp.finfo(dtype)
    if abs(x) > float(info.max):
        return math.copysign(math.inf, x)
    return 0.0 if abs(x) < float(jnp.finfo(np.float32).tiny) else float(np.array(x, dtype))


def of_result(node: Node, operands: Sequence[Interval]) -> Interval:
    """Returns a range that holds the node's first result."""
    op, atoms = node.op, node.eqn.invars
    alike = [
        ends
        for ends, atom in zip(operands, atoms, strict=True)
        if atom.aval.dtype == node.eqn.outvars[0].aval.dtype
    ]
    if op.extremum and op.flow == "elementwise":
        pick = max if op.extremum > 0 else min
        return pick(low for low, _ in alike), pick(high for _, high in alike)
    if op.flow == "clamp":
        floor, x, ceiling = operands
        return min(max(x[0], floor[0]), ceiling[0]), min(max(x[1], floor[1]), ceiling[1])
    if op.kind in (Kind.IDENTITY, Kind.MOVE, Kind.CHOICE):
        return hull(alike)
    if op.sums or op.kind is Kind.PRODUCT or (op.kind is Kind.REDUCTION and op.keeps_zero):
        if any(low < 0 for low, _ in alike):
            return ANY
        return operands[0][0] if op.sums and op.flow == "reduce" else 0, math.inf
    if node.name in ("sin", "cos"):
        return -1, 1
    if node.name == "mul" and atoms[0] is atoms[1]:
        return _extremes(np.square, operands[:1])
    if node.name == "integer_pow":
        operands = [operands[0], (node.eqn.params["y"],) * 2]
    if node.name == "div" or (node.name == "integer_pow" and operands[1][0] < 0):
        divisor = operands[1 if node.name == "div" else 0]
        if divisor[0] <= 0 <= divisor[1]:
            return (0, math.inf) if all(low >= 0 for low, _ in operands) else ANY
    return _extremes(_FUNCTIONS[node.name], operands) if node.name in _FUNCTIONS else ANY


def _extremes(function: Callable[..., Any], operands: Sequence[Interval]) -> Interval:
    points = [{low, high, min(max(0, low), high)} for low, high in operands]
    with np.errstate(all="ignore"):
        found = [float(function(*map(np.float64, corner))) for corner in itertools.product(*points)]
    numbers = [x for x in found if not math.isnan(x)]  # `inf / inf` lies between the other corners.
    return (min(numbers), max(numbers)) if numbers else ANY
