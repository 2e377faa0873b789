"""The primitives that NumPy computes bit for bit as XLA's CPU does, for numbers that are not subnormal.

Each function takes the abstract value of the first result, the equation's parameters, and its operands.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jax import lax

Params = Mapping[str, Any]
Function = Callable[..., Any]


def _plain(function: Function) -> Function:
    return lambda out, params, *operands: function(*operands)


def _reduction(ufunc: Any, initial: int) -> Function:
    return lambda out, params, x: ufunc.reduce(x, tuple(params["axes"]), out.dtype, initial=initial)


def _running_maximum(out: Any, params: Params, x: np.ndarray) -> np.ndarray:
    flipped = params["axis"] if params["reverse"] else ()
    return np.flip(np.maximum.accumulate(np.flip(x, flipped), params["axis"]), flipped)


def _broadcast(out: Any, params: Params, x: np.ndarray) -> np.ndarray:
    shape = [1] * out.ndim
    for axis, size in zip(params["broadcast_dimensions"], x.shape, strict=True):
        shape[axis] = size
    result = np.empty(out.shape, out.dtype)
    result[...] = x.reshape(shape)
    return result


def _iota(out: Any, params: Params) -> np.ndarray:
    return np.indices(out.shape, out.dtype)[params["dimension"]]


def _reshape(out: Any, params: Params, x: np.ndarray) -> np.ndarray:
    order = params.get("dimensions") if "new_sizes" in params else None
    return (x if order is None else x.transpose(order)).reshape(out.shape)


def _slice(out: Any, params: Params, x: np.ndarray) -> np.ndarray:
    strides = params["strides"] or (1,) * x.ndim
    return x[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]


def _window(x: np.ndarray, sizes: tuple[int, ...], starts: tuple[np.ndarray, ...]) -> tuple[slice, ...]:
    """A window that sticks out is moved back inside."""
    inside = (
        max(0, min(int(start), n - size)) for start, n, size in zip(starts, x.shape, sizes, strict=True)
    )
    return tuple(slice(start, start + size) for start, size in zip(inside, sizes, strict=True))


def _update(out: Any, params: Params, x: np.ndarray, new: np.ndarray, *starts: np.ndarray) -> np.ndarray:
    x = np.array(x)
    x[_window(x, new.shape, starts)] = new
    return x


def _select(out: Any, params: Params, which: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    result = cases[0]
    for i, case in enumerate(cases[1:], 1):
        result = np.where(which >= i, case, result)
    return result


def _gather(out: Any, params: Params, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    if not out.size:
        return np.empty(out.shape, out.dtype)
    numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
    grid, indices = np.indices(out.shape, sparse=True), np.expand_dims(indices, numbers.offset_dims)
    batch_grid = [grid[axis] for axis in range(out.ndim) if axis not in numbers.offset_dims]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    places: dict[int, Any] = dict.fromkeys(range(x.ndim), 0)
    places.update(
        zip(
            (a for a in range(x.ndim) if a not in dropped),
            (grid[a] for a in numbers.offset_dims),
            strict=True,
        )
    )
    places.update(
        zip(
            numbers.operand_batching_dims,
            (batch_grid[a] for a in numbers.start_indices_batching_dims),
            strict=True,
        )
    )
    fits = np.True_
    for k, axis in enumerate(numbers.start_index_map):
        start = np.clip(indices[..., k].astype(np.int64), 0, x.shape[axis] - sizes[axis])
        places[axis], fits = places[axis] + start, fits & (start == indices[..., k])
    result = np.broadcast_to(x[tuple(places.values())], out.shape)
    if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        return np.where(fits, result, np.asarray(params["fill_value"], out.dtype))
    return result


def _maximum(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """To XLA, 0 is greater than -0."""
    return np.where((x == 0) & (y == 0), x + y, np.maximum(x, y)) if x.dtype.kind == "f" else np.maximum(x, y)


# These only move elements, of any dtype.
MOVES: dict[str, Function] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda out, params, *xs: np.concatenate(xs, params["dimension"]),
    "copy": _plain(np.asarray),
    "dynamic_slice": lambda out, params, x, *starts: x[_window(x, out.shape, starts)],
    "dynamic_update_slice": _update,
    "gather": _gather,
    "iota": _iota,
    "reshape": _reshape,
    "rev": lambda out, params, x: np.flip(x, params["dimensions"]),
    "select_n": _select,
    "slice": _slice,
    "split": lambda out, params, x: np.split(x, np.cumsum(params["sizes"])[:-1], params["axis"]),
    "squeeze": _reshape,
    "stack": lambda out, params, *xs: np.stack(xs, params["axis"]),
    "stop_gradient": _plain(np.asarray),
    "tile": lambda out, params, x: np.tile(x, params["reps"]),
    "transpose": lambda out, params, x: x.transpose(params["permutation"]),
    "unstack": lambda out, params, x: list(np.moveaxis(x, params["axis"], 0)),
}

# These compute. Each has the kinds of first operand, as in `dtype.kind`, for which it is exact.
ARITHMETIC: dict[str, tuple[str, Function]] = {
    "abs": ("if", _plain(np.abs)),
    "add": ("iuf", _plain(np.add)),
    "add_any": ("f", _plain(np.add)),
    "and": ("biu", _plain(np.bitwise_and)),
    "convert_element_type": ("biuf", lambda out, params, x: x.astype(out.dtype)),
    "cummax": ("iu", _running_maximum),
    "div": ("f", _plain(np.divide)),
    "eq": ("biuf", _plain(np.equal)),
    "ge": ("biuf", _plain(np.greater_equal)),
    "gt": ("biuf", _plain(np.greater)),
    "is_finite": ("f", _plain(np.isfinite)),
    "le": ("biuf", _plain(np.less_equal)),
    "lt": ("biuf", _plain(np.less)),
    "max": ("biuf", _plain(_maximum)),
    "min": ("biuf", _plain(lambda x, y: -_maximum(-x, -y) if x.dtype.kind == "f" else np.minimum(x, y))),
    "mul": ("iuf", _plain(np.multiply)),
    "ne": ("biuf", _plain(np.not_equal)),
    "neg": ("if", _plain(np.negative)),
    "not": ("biu", _plain(np.invert)),
    "or": ("biu", _plain(np.bitwise_or)),
    "reduce_and": ("b", _reduction(np.logical_and, True)),
    "reduce_max": ("bu", _reduction(np.maximum, 0)),
    "reduce_or": ("b", _reduction(np.logical_or, False)),
    "reduce_sum": ("iu", _reduction(np.add, 0)),
    "rem": ("iu", _plain(lambda x, y: np.where(y == 0, x, np.fmod(x, y)))),
    "shift_right_logical": ("u", _plain(np.right_shift)),
    "sqrt": ("f", _plain(np.sqrt)),
    "square": ("iuf", _plain(np.square)),
    "sub": ("iuf", _plain(np.subtract)),
    "xor": ("biu", _plain(np.bitwise_xor)),
}
