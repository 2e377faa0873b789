"""Which operand elements each result element depends on, primitive by primitive.

A rule takes an equation, its operands, their keys and its results. It returns the inherited keys.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from stablenum._finite import widen
from stablenum._jaxpr.evaluate import bind
from stablenum._jaxpr.nodes import Equation
from stablenum._jaxpr.primitives import ELEMENTWISE, MOVES, TAME, names
from stablenum._mesh import largest, manual_axes, spread_like, vary
from stablenum._tracer import keys
from stablenum._tracer.keys import NONE, Key, Ranking
from stablenum._tree import is_inexact


class Operation(NamedTuple):
    eqn: Equation
    values: list[Any]
    keys: list[Any]  # None for an operand that is not a float.
    outs: list[Any]
    tangents: tuple[int, ...]  # The operands that may be tangents or cotangents. Empty in the forward phase.
    constants: list[str | None]  # The kind of each non-finite literal.
    ranking: Ranking = Ranking()


Rule = Callable[[Operation], list[Any]]


# These yield one of their operands' elements.
_CHOICES = names("""
    max min clamp reduce_max reduce_min cummax cummin reduce_window_max reduce_window_min pmax pmin
    scatter-max scatter-min sort top_k""")
# An infinite result of these is an operand, perhaps with another sign or type.
COPIES = _CHOICES | MOVES | names("abs real imag conj complex convert_element_type reduce_precision gather")
# These can lose an element, or make a finite one of one that is not.
DISCARDS = _CHOICES | names("""
    select_n slice dynamic_slice dynamic_update_slice gather scatter split unstack real imag sign exp exp2
    expm1 div rem rsqrt pow integer_pow tanh logistic erf erfc atan atan2 stablenum_scale""")
CAN_UNDERFLOW = names("exp exp2 mul div square integer_pow pow logistic erfc convert_element_type")
KEEPS_ZERO = CAN_UNDERFLOW | names("""
    add add_any sub neg abs sqrt max min reduce_sum reduce_max cumsum psum psum_invariant""")
MATRIX_FUNCTIONS = names("""
    cholesky cholesky_update eig eigh geqrf geqp3 hessenberg householder_product lu qr schur svd
    tridiagonal tridiagonal_solve symmetric_product""")


_PRODUCTS = ("dot_general", "conv_general_dilated")


def _floats(op: Operation) -> list[Key]:
    return [key for key in op.keys if key is not None]


def _top(key: Key, axes: Sequence[int] | None = None) -> Key:
    return jnp.max(key, None if axes is None else tuple(axes), initial=NONE)


def _onto(key: Key, kept: Sequence[int], out: Any, places: Sequence[int]) -> Key:
    """Reduces `key` to its axes `kept`, and broadcasts those to the axes `places` of `out`."""
    reduced = _top(key, [axis for axis in range(key.ndim) if axis not in kept])
    order = sorted(range(len(kept)), key=lambda i: places[i])
    reduced = reduced.transpose([sorted(kept).index(kept[i]) for i in order])
    return spread_like(reduced, out, tuple(sorted(places)))


def _move(op: Operation, **changes: Any) -> list[Any]:
    operands = [value if key is None else key for value, key in zip(op.values, op.keys, strict=True)]
    return bind(op.eqn, vary(operands), **changes)


def _gather(op: Operation) -> list[Any]:
    return _move(op, fill_value=0)


def _extremum(rule: Rule, sign: int) -> Rule:
    """Lets a maximum (sign 1) or a minimum (-1) ignore the infinities that lost."""

    def chosen(op: Operation) -> list[Any]:
        loser = -sign * jnp.inf
        winners = [
            None if key is None else jnp.where(widen(x) == loser, NONE, key)
            for x, key in zip(op.values, op.keys, strict=True)
        ]
        return [jnp.where(widen(op.outs[0]) == loser, rule(op)[0], rule(op._replace(keys=winners))[0])]

    return chosen


def _together(op: Operation) -> list[Any]:
    return [keys.merge([spread_like(key, op.outs[0]) for key in _floats(op)])]


def _clamp(op: Operation) -> list[Any]:
    out, pairs = widen(op.outs[0]), zip(map(widen, op.values), op.keys, strict=True)
    return [keys.merge([jnp.where((x == out) | jnp.isnan(x), key, NONE) for x, key in pairs])]


def _reduce(op: Operation) -> list[Any]:
    axes = op.eqn.params.get("axes", op.eqn.params.get("dimensions"))
    return [keys.merge([_top(key, axes) if key.ndim else key for key in _floats(op)])] * len(op.outs)


def _cumulative(op: Operation) -> list[Any]:
    return [lax.cummax(op.keys[0], op.eqn.params["axis"], op.eqn.params["reverse"])]


def _window(op: Operation) -> list[Any]:
    fields = ("window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation")
    window: list[Any] = [op.eqn.params.get(name) for name in fields]
    return [lax.reduce_window(op.keys[0], NONE, lax.max, *window)] * len(op.outs)


def _unpool(op: Operation) -> list[Any]:
    """The derivative of max pooling. It is exact for each example and channel, not for each window."""
    kept = [axis for axis, size in enumerate(op.eqn.params["window_dimensions"]) if size == 1]
    kept = [axis for axis in kept if op.keys[0].shape[axis] == op.outs[0].shape[axis]]
    return [_onto(op.keys[0], kept, op.outs[0], kept)]


def _scatter(op: Operation) -> list[Any]:
    params = op.eqn.params
    options = {name: params[name] for name in ("indices_are_sorted", "unique_indices", "mode")}
    return [lax.scatter_max(op.keys[0], op.values[1], op.keys[2], params["dimension_numbers"], **options)]


def _sort(op: Operation) -> list[Any]:
    moved = iter(bind(op.eqn, vary([*op.values, *_floats(op)]), is_stable=True)[len(op.values) :])
    return [None if key is None else next(moved) for key in op.keys]


def _top_k(op: Operation) -> list[Any]:
    return [jnp.take_along_axis(op.keys[0], op.outs[1], op.eqn.params.get("axis", -1)), None]


def _contracted(op: Operation, side: int, shared: Sequence[Sequence[int]]) -> Key:
    """Returns the keys of one factor of a product. `shared` lists the axes that the factors have in common.

    In a derivative, an element that meets nothing but zeros is a leak that `stabilize` stops.
    """
    key, other = op.keys[side], op.values[1 - side]
    if 1 - side not in op.tangents or any(
        key.shape[a] != other.shape[b] for a, b in zip(*shared[:: 1 - 2 * side], strict=True)
    ):
        return key
    live = _onto((widen(other) != 0).astype(jnp.uint32), shared[1 - side], key, shared[side])
    return keys.soften(key, live == 0, op.ranking)


def _dot(op: Operation) -> list[Any]:
    contracting, batch = op.eqn.params["dimension_numbers"]
    shared = [(*batch[side], *contracting[side]) for side in (0, 1)]
    parts, start = [], len(batch[0])
    for side in (0, 1):
        free = [axis for axis in range(jnp.ndim(op.values[side])) if axis not in shared[side]]
        places = [*range(len(batch[0])), *range(start, start + len(free))]
        if op.keys[side] is not None:
            parts.append(_onto(_contracted(op, side, shared), [*batch[side], *free], op.outs[0], places))
        start += len(free)
    return [keys.merge(parts)]


def _convolution(op: Operation) -> list[Any]:
    params, out = op.eqn.params, op.outs[0]
    image, kernel, result = params["dimension_numbers"]
    shared = [image[1:2], kernel[1:2]]
    by_kernel = (
        [] if op.keys[1] is None else [_onto(_contracted(op, 1, shared), kernel[:1], out, result[1:2])]
    )
    if op.keys[0] is None:
        return by_kernel
    key = _contracted(op, 0, shared).transpose(image)
    groups, batch_groups = params["feature_group_count"], params["batch_group_count"]
    batch, features, *space = key.shape
    key = key.reshape(batch_groups, batch // batch_groups, groups, features // groups, *space)
    key = jnp.moveaxis(_top(key, [3]), 0, 1).reshape(batch // batch_groups, batch_groups * groups, *space)
    edges = [
        (low, high, gap - 1)
        for (low, high), gap in zip(params["padding"], params["lhs_dilation"], strict=True)
    ]
    key = lax.reduce_window(
        lax.pad(key, NONE, [(0, 0, 0)] * 2 + edges),
        NONE,
        lax.max,
        (1, 1, *(op.values[1].shape[axis] for axis in kernel[2:])),
        (1, 1, *params["window_strides"]),
        "VALID",
        window_dilation=(1, 1, *params["rhs_dilation"]),
    )
    key = jnp.repeat(key, out.shape[result[1]] // key.shape[1], axis=1)
    by_image = key.transpose([result.index(axis) for axis in range(out.ndim)])
    return [keys.merge([spread_like(by_image, out), *by_kernel])]


def _batched(op: Operation, batch: int) -> list[Any]:
    """Mixes everything within an example, and nothing across the leading `batch` axes."""
    axes = range(batch)
    return [
        keys.merge([_onto(key, axes, out, axes) for key in _floats(op)]) if is_inexact(out) else None
        for out in op.outs
    ]


def _triangular_solve(op: Operation) -> list[Any]:
    (matrix, right), out, params = op.keys, op.outs[0], op.eqn.params
    batch = list(range(out.ndim - 2))
    vectors = [*batch, out.ndim - (1 if params["left_side"] else 2)]
    read = (jnp.tril if params["lower"] else jnp.triu)(
        matrix, (-1 if params["lower"] else 1) * params["unit_diagonal"]
    )
    return [jnp.maximum(_onto(read, batch, out, batch), _onto(right, vectors, out, vectors))]


def _collective(op: Operation) -> list[Any]:
    params = op.eqn.params
    local = [axis for axis in params["axes"] if isinstance(axis, int)]
    named = tuple(axis for axis in params["axes"] if not isinstance(axis, int))
    groups = params.get("axis_index_groups")
    return [
        None if key is None else lax.pmax(vary(_top(key, local)), named, axis_index_groups=groups)
        for key in op.keys
    ]


def _reduce_scatter(op: Operation) -> list[Any]:
    params, key = op.eqn.params, vary(op.keys[0])
    name, axis, groups = params["axis_name"], params["scatter_dimension"], params["axis_index_groups"]
    if params["tiled"]:
        key = key.reshape(*key.shape[:axis], params["axis_size"], -1, *key.shape[axis + 1 :])
    return [_top(lax.all_to_all(key, name, axis, axis, axis_index_groups=groups), [axis])]


def _default(op: Operation) -> list[Any]:
    """The rule for a primitive that has none: any result element may depend on any operand element.

    It never blames a primitive for a value that came in bad. An operand that is bad at the very same
    position is taken as the source, which is exact for elementwise primitives and for copies.
    """
    anywhere = keys.merge([jnp.asarray(NONE), *map(_top, _floats(op))])
    axes = jax.tree.leaves([op.eqn.params.get(name) for name in ("axis_name", "axes")])
    anywhere = largest(anywhere, tuple(name for name in axes if name in manual_axes()))

    def key_of(out: Any) -> Key:
        aligned = [spread_like(key, out) for key in _floats(op) if key.shape == jnp.shape(out)]
        here = keys.merge([keys.blank(out), *aligned])
        return jnp.where(here > 0, here, jnp.where(anywhere >= keys.FAULT, anywhere, NONE))

    return [key_of(out) if is_inexact(out) else None for out in op.outs]


_RULES: dict[str, Rule] = {
    **dict.fromkeys(MOVES, _move),
    "gather": _gather,
    "clamp": _clamp,
    "sort": _sort,
    "top_k": _top_k,
    "dot_general": _dot,
    "conv_general_dilated": _convolution,
    "select_and_scatter_add": _unpool,
    "triangular_solve": _triangular_solve,
    "reduce_scatter": _reduce_scatter,
    "fft": lambda op: _batched(op, op.outs[0].ndim - len(op.eqn.params["fft_lengths"])),
    **dict.fromkeys(MATRIX_FUNCTIONS, lambda op: _batched(op, op.values[0].ndim - 2)),
    "tridiagonal_solve": lambda op: _batched(op, op.values[0].ndim - 1),
    **dict.fromkeys(("reduce_sum", "reduce_prod", "reduce"), _reduce),
    **dict.fromkeys(("cumsum", "cumprod", "cumlogsumexp"), _cumulative),
    **dict.fromkeys(("reduce_window_sum", "reduce_window", "select_and_gather_add"), _window),
    **dict.fromkeys(("scatter-add", "scatter-sub", "scatter-mul"), _scatter),
    **dict.fromkeys(("psum", "psum_invariant"), _collective),
    **{
        prefix + suffix: _extremum(rule, sign)
        for suffix, sign in (("max", 1), ("min", -1))
        for prefix, rule in (
            ("", _together),
            ("reduce_", _reduce),
            ("cum", _cumulative),
            ("reduce_window_", _window),
            ("scatter-", _scatter),
            ("p", _collective),
        )
    },
}


def inherited(op: Operation, coarse: bool = False) -> tuple[list[Any], bool]:
    """Returns the key that each result inherits, or None for zeros, and whether a rule knew the primitive."""
    name = op.eqn.primitive.name
    if not _floats(op):
        return [None] * len(op.outs), True
    if name in ELEMENTWISE:
        return _together(op), True
    # XLA would take seconds to fold a reduction of blank keys, so products do without them.
    floats = [
        isinstance(atom.aval, jax.core.ShapedArray) and is_inexact(atom.aval) and name not in _PRODUCTS
        for atom in op.eqn.invars
    ]
    op = op._replace(
        keys=[
            keys.blank(x) if key is None and real else key
            for x, key, real in zip(op.values, op.keys, floats, strict=True)
        ]
    )
    if name in _RULES and not coarse:
        with contextlib.suppress(Exception):  # A layout that the rule does not know. The default is sound.
            pairs = zip(_RULES[name](op), op.outs, strict=True)
            return [spread_like(key, out) if is_inexact(out) else None for key, out in pairs], True
    return _default(op), False


def fills(eqn: Equation) -> bool:
    """Tells whether a gather answers an index that is out of range with a value that is not finite."""
    value = eqn.params["fill_value"]
    return eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP and (
        value is None or not np.isfinite(value)
    )


def keeps_keys(eqn: Equation) -> bool:
    """Tells whether each element of the result is finite, infinite or NaN exactly when the operand's is."""
    name = eqn.primitive.name
    if name not in ("neg", "abs", "floor", "ceil", "round", "conj", "convert_element_type"):
        return False
    old, new = (atom.aval.dtype for atom in (eqn.invars[0], eqn.outvars[0]))
    if not jnp.issubdtype(new, jnp.inexact) or jnp.issubdtype(old, jnp.complexfloating):
        return old == new
    if not jnp.issubdtype(old, jnp.inexact):
        return old.kind == "b" or new.itemsize >= 4
    return old == new or jnp.finfo(new).bits > max(jnp.finfo(old).bits, 16)


def harmless_literal(eqn: Equation) -> bool:
    """Tells whether this scales by or adds a small literal, which leaves each element as finite as before."""
    out: Any = eqn.outvars[0].aval
    if eqn.primitive.name not in ("mul", "add", "sub") or not jnp.issubdtype(out.dtype, jnp.floating):
        return False
    literals = [atom.val for atom in eqn.invars if isinstance(atom, core.Literal) and not np.ndim(atom.val)]
    return bool(
        out.dtype.itemsize > 1
        and len(literals) == 1
        and jnp.finfo(out.dtype).tiny <= abs(float(literals[0])) <= 1
    )


def is_tame(eqn: Equation) -> bool:
    """Tells whether a primitive cannot be the first to leave the finite numbers."""
    return eqn.primitive.name in TAME | _CHOICES or keeps_keys(eqn)


def only_writes(op: Operation) -> Any:
    """Tells where arithmetic is just a way to write a constant, as in `inf * ones` and `zeros - inf`."""
    name = op.eqn.primitive.name
    if name not in ("mul", "add", "sub") or "written" not in op.constants:
        return False
    return abs(widen(op.values[1 - op.constants.index("written")])) == int(name == "mul")
