"""Which operand elements each result element depends on, primitive by primitive.

A rule takes an equation, its operands, their tags and its results. It returns the inherited tags.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from stablenum._finite import large_in_place_of, widen
from stablenum._jaxpr import effects
from stablenum._jaxpr.evaluate import bind
from stablenum._jaxpr.nodes import Body, Equation, variables
from stablenum._mesh import largest, manual_axes, spread_like, vary
from stablenum._primitives import Kind, Op
from stablenum._replay import spread, tags
from stablenum._replay.tags import NONE, Tag
from stablenum._tree import is_inexact


class Operation(NamedTuple):
    """One equation with its operands and its results.

    Attributes:
      tags: those of each operand. None for one that carries none, as an index does.
      zeros_absorb: whether, in a product, an element that meets nothing but zeros loses its tag.
    """

    eqn: Equation
    values: list[jax.Array]
    tags: list[Any]
    outs: list[jax.Array]
    zeros_absorb: bool = False


Rule = Callable[[Operation], list[Any]]


def _floats(op: Operation) -> list[Tag]:
    return [tag for tag in op.tags if tag is not None]


def _top(tag: Tag, axes: Sequence[int] | None = None) -> Tag:
    return jnp.max(tag, None if axes is None else tuple(axes), initial=NONE)


def _onto(tag: Tag, kept: Sequence[int], out: Any, places: Sequence[int]) -> Tag:
    """Reduces `tag` to its axes `kept`, and broadcasts those to the axes `places` of `out`."""
    reduced = _top(tag, [axis for axis in range(tag.ndim) if axis not in kept])
    order = sorted(range(len(kept)), key=lambda i: places[i])
    reduced = reduced.transpose([sorted(kept).index(kept[i]) for i in order])
    return spread_like(reduced, out, tuple(sorted(places)))


def _move(op: Operation, **changes: Any) -> list[Any]:
    operands = [value if tag is None else tag for value, tag in zip(op.values, op.tags, strict=True)]
    return bind(op.eqn, vary(operands), **changes)


def _extremum(rule: Rule, sign: int, op: Operation) -> list[Any]:
    """Lets a maximum (sign 1) or a minimum (-1) ignore the infinities that lost."""
    loser = -sign * jnp.inf
    winners = [
        None if tag is None else jnp.where(widen(x) == loser, NONE, tag)
        for x, tag in zip(op.values, op.tags, strict=True)
    ]
    return [jnp.where(widen(op.outs[0]) == loser, rule(op)[0], rule(op._replace(tags=winners))[0])]


def _together(op: Operation) -> list[Any]:
    return [tags.merge([spread_like(tag, op.outs[0]) for tag in _floats(op)])]


def _clamp(op: Operation) -> list[Any]:
    out, pairs = widen(op.outs[0]), zip(map(widen, op.values), op.tags, strict=True)
    return [tags.merge([jnp.where((x == out) | jnp.isnan(x), tag, NONE) for x, tag in pairs])]


def _reduce(op: Operation) -> list[Any]:
    return [_top(op.tags[0], op.eqn.params["axes"])]


def _variadic(op: Operation) -> list[Any]:
    """`lax.reduce` and `lax.reduce_window`, whose reducer says which operands each result depends on."""
    params, count = op.eqn.params, len(op.outs)
    reducer = Body(params["jaxpr"])
    chooses = only_chooses(op.eqn)

    def from_operand(i: int, result: int) -> Tag:
        if "dimensions" not in params:
            return tags.merge([_window(op._replace(tags=[op.tags[i]]))[0], op.tags[count + i]])
        tag, x = op.tags[i], widen(op.values[i])
        if chooses and i == result:
            winner = jnp.expand_dims(widen(op.outs[i]), params["dimensions"])
            tag = jnp.where((x == winner) | jnp.isnan(x), tag, NONE)
        return tags.merge([_top(tag, params["dimensions"]), op.tags[count + i]])

    def tag_of(result: int) -> Tag | None:
        sources = [result] if chooses else _operands_behind(reducer, result)
        parts = [from_operand(i, result) for i in sources if op.tags[i] is not None]
        return tags.merge(parts) if parts else None

    return list(map(tag_of, range(count)))


def only_chooses(eqn: Equation) -> bool:
    """Tells whether the reducer of a variadic reduction does no arithmetic, as that of an argmax."""
    kinds = (Kind.LOGIC, Kind.CHOICE, Kind.MOVE, Kind.IDENTITY, Kind.CALL)
    return all(node.op.kind in kinds for node in Body(eqn.params["jaxpr"]).walk())


def _operands_behind(reducer: Body, result: int) -> list[int]:
    count, found = len(reducer.outvars), {result}
    needed = set(variables(reducer.outvars[result : result + 1]))
    for _ in range(count):  # A result is an operand of the next round.
        for node in reversed(reducer.nodes):
            if needed.intersection(node.eqn.outvars):
                needed.update(variables(node.eqn.invars))
        found |= {i % count for i, var in enumerate(reducer.invars) if var in needed}
        needed.update(variables([reducer.outvars[i] for i in found]))
    return sorted(found)


def _cumulative(op: Operation) -> list[Any]:
    return [lax.cummax(op.tags[0], op.eqn.params["axis"], op.eqn.params["reverse"])]


def _window(op: Operation) -> list[Any]:
    fields = ("window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation")
    window: list[Any] = [op.eqn.params.get(name) for name in fields]
    return [lax.reduce_window(op.tags[0], NONE, lax.max, *window)] * len(op.outs)


def _unpool(op: Operation) -> list[Any]:
    """The derivative of max pooling. It is exact for each example and channel, not for each window."""
    kept = [axis for axis, size in enumerate(op.eqn.params["window_dimensions"]) if size == 1]
    kept = [axis for axis in kept if op.tags[0].shape[axis] == op.outs[0].shape[axis]]
    return [_onto(op.tags[0], kept, op.outs[0], kept)]


def _scatter(op: Operation) -> list[Any]:
    params = op.eqn.params
    options = {name: params[name] for name in ("indices_are_sorted", "unique_indices", "mode")}
    return [lax.scatter_max(op.tags[0], op.values[1], op.tags[2], params["dimension_numbers"], **options)]


def _sort(op: Operation) -> list[Any]:
    moved = iter(bind(op.eqn, vary([*op.values, *_floats(op)]), is_stable=True)[len(op.values) :])
    return [None if tag is None else next(moved) for tag in op.tags]


def _top_k(op: Operation) -> list[Any]:
    axis = op.eqn.params.get("axis", op.eqn.params.get("reduction_dimension", -1))
    return [jnp.take_along_axis(op.tags[0], op.outs[1], axis), None]


def _contracted(op: Operation, side: int, shared: Sequence[Sequence[int]]) -> Tag:
    """Returns the tags of one factor of a product. `shared` lists the axes that both factors have."""
    tag, other = op.tags[side], op.values[1 - side]
    mine, theirs = shared[side], shared[1 - side]
    if not op.zeros_absorb or [tag.shape[a] for a in mine] != [other.shape[b] for b in theirs]:
        return tag
    live = _onto((widen(other) != 0).astype(jnp.uint32), theirs, tag, mine)
    return jnp.where(live == 0, NONE, tag)


def _dot(op: Operation) -> list[Any]:
    contracting, batch = op.eqn.params["dimension_numbers"]
    shared = [(*batch[side], *contracting[side]) for side in (0, 1)]
    parts, start = [], len(batch[0])
    for side in (0, 1):
        free = [axis for axis in range(jnp.ndim(op.values[side])) if axis not in shared[side]]
        places = [*range(len(batch[0])), *range(start, start + len(free))]
        if op.tags[side] is not None:
            parts.append(_onto(_contracted(op, side, shared), [*batch[side], *free], op.outs[0], places))
        start += len(free)
    return [tags.merge(parts)]


def _scaled_dot(op: Operation) -> list[Any]:
    """The scales have the axes of the factors, with fewer elements along the contracted ones."""
    halves = [
        op._replace(values=op.values[i : i + 2], tags=op.tags[i : i + 2], zeros_absorb=False) for i in (0, 2)
    ]
    return [tags.merge([_dot(half)[0] for half in halves if _floats(half)])]


def _ragged_dot(op: Operation) -> list[Any]:
    """Names each axis, and spreads the tags of a factor over those of its group."""
    (left, right, sizes), numbers = op.values, op.eqn.params["ragged_dot_dimension_numbers"]
    contracting, batch = numbers.dot_dimension_numbers
    (ragged,) = numbers.lhs_ragged_dimensions
    same = dict(zip((*batch[1], *contracting[1]), (*batch[0], *contracting[0]), strict=True))
    same |= dict.fromkeys(numbers.rhs_group_dimensions, "group")
    names: list[list[Hashable]] = [[*range(left.ndim)], [same.get(a, -1 - a) for a in range(right.ndim)]]
    free = [a for a in range(left.ndim) if a not in (*batch[0], *contracting[0])]
    result: list[Hashable] = ["group"] if ragged in contracting[0] else []
    result += [*batch[0], *free, *(-1 - a for a in range(right.ndim) if a not in same)]

    ends = jnp.cumsum(sizes, -1)[..., None, :]
    rows = jnp.arange(left.shape[ragged])[:, None]
    member = (ends - sizes[..., None, :] <= rows) & (rows < ends)
    leading = [*batch[0], *(contracting[0] if ragged in contracting[0] else free)][: sizes.ndim - 1]

    within = [*leading, ragged, "group"]
    parts = [_masked(op.tags[i], names[i], member, within, result) for i in (0, 1) if op.tags[i] is not None]
    return [tags.merge([spread_like(part, op.outs[0]) for part in parts])]


def _masked(
    tag: Tag, names: list[Hashable], mask: jax.Array, within: list[Hashable], result: list[Hashable]
) -> Tag:
    """Like `einsum` of `tag` and `mask` with a maximum for the sum. Axes that neither has get size 1."""
    order = list(dict.fromkeys([*result, *within]))

    def aligned(x: jax.Array, axes: list[Hashable]) -> jax.Array:
        x = x.transpose([axes.index(name) for name in order if name in axes])
        return jnp.expand_dims(x, [i for i, name in enumerate(order) if name not in axes])

    tag = _top(tag, [i for i, name in enumerate(names) if name not in order])
    kept = jnp.where(aligned(mask, within), aligned(tag, [name for name in names if name in order]), NONE)
    return _top(kept, range(len(result), len(order)))


def _convolution(op: Operation) -> list[Any]:
    params, out = op.eqn.params, op.outs[0]
    image, kernel, result = params["dimension_numbers"]
    shared = [image[1:2], kernel[1:2]]
    by_kernel = (
        [] if op.tags[1] is None else [_onto(_contracted(op, 1, shared), kernel[:1], out, result[1:2])]
    )
    if op.tags[0] is None:
        return by_kernel
    tag = _contracted(op, 0, shared).transpose(image)
    groups, batch_groups = params["feature_group_count"], params["batch_group_count"]
    batch, features, *space = tag.shape
    tag = tag.reshape(batch_groups, batch // batch_groups, groups, features // groups, *space)
    tag = jnp.moveaxis(_top(tag, [3]), 0, 1).reshape(batch // batch_groups, batch_groups * groups, *space)
    edges = [
        (low, high, gap - 1)
        for (low, high), gap in zip(params["padding"], params["lhs_dilation"], strict=True)
    ]
    tag = lax.reduce_window(
        lax.pad(tag, NONE, [(0, 0, 0)] * 2 + edges),
        NONE,
        lax.max,
        (1, 1, *(op.values[1].shape[axis] for axis in kernel[2:])),
        (1, 1, *params["window_strides"]),
        "VALID",
        window_dilation=(1, 1, *params["rhs_dilation"]),
    )
    tag = jnp.repeat(tag, out.shape[result[1]] // tag.shape[1], axis=1)
    by_image = tag.transpose([result.index(axis) for axis in range(out.ndim)])
    return [tags.merge([spread_like(by_image, out), *by_kernel])]


def _batched(op: Operation, batch: int) -> list[Any]:
    """Mixes everything within an example, and nothing across the leading `batch` axes."""
    axes = range(batch)
    return [
        tags.merge([_onto(tag, axes, out, axes) for tag in _floats(op)]) if is_inexact(out) else None
        for out in op.outs
    ]


def _triangular_solve(op: Operation) -> list[Any]:
    """Each unknown depends on its own equation and on those that are solved before it."""
    (matrix, right), out, params = op.tags, op.outs[0], op.eqn.params
    lower, left, transposed = params["lower"], params["left_side"], params["transpose_a"]
    offset = int(params["unit_diagonal"])
    read = jnp.tril(matrix, -offset) if lower else jnp.triu(matrix, offset)
    along = out.ndim - (2 if left else 1)
    equations = jnp.expand_dims(
        _top(read, [read.ndim - (1 if left != transposed else 2)]), -1 if left else -2
    )
    own = jnp.maximum(equations, right)
    return [lax.cummax(own, along, reverse=(lower != transposed) != left)]


def _tridiagonal_solve(op: Operation) -> list[Any]:
    """Each column of the right side is solved apart. The corners of the outer diagonals are not read."""
    (below, middle, above, right), out = op.tags, op.outs[0]
    batch = list(range(out.ndim - 2))
    columns = [*batch, out.ndim - 1]
    matrix = [_onto(tag, batch, out, batch) for tag in (below[..., 1:], middle, above[..., :-1])]
    return [tags.merge([*matrix, _onto(right, columns, out, columns)])]


def _collective(op: Operation) -> list[Any]:
    params = op.eqn.params
    local = [axis for axis in params["axes"] if isinstance(axis, int)]
    named = tuple(axis for axis in params["axes"] if not isinstance(axis, int))
    groups = params.get("axis_index_groups")
    return [
        None if tag is None else lax.pmax(vary(_top(tag, local)), named, axis_index_groups=groups)
        for tag in op.tags
    ]


def _reduce_scatter(op: Operation) -> list[Any]:
    params, tag = op.eqn.params, vary(op.tags[0])
    name, axis, groups = params["axis_name"], params["scatter_dimension"], params["axis_index_groups"]
    if params["tiled"]:
        tag = tag.reshape(*tag.shape[:axis], params["axis_size"], -1, *tag.shape[axis + 1 :])
    return [_top(lax.all_to_all(tag, name, axis, axis, axis_index_groups=groups), [axis])]


def _default(op: Operation) -> list[Any]:
    """The rule for an opaque primitive: any result element may depend on any operand element.

    It never blames the primitive for a value that came in bad. An operand that is bad at the very same
    position is taken as the source, which is exact for elementwise primitives and for copies.
    """
    anywhere = tags.merge([jnp.asarray(NONE), *map(_top, _floats(op))])
    axes = jax.tree.leaves([op.eqn.params.get(name) for name in ("axis_name", "axes")])
    anywhere = largest(anywhere, tuple(name for name in axes if name in manual_axes()))

    def tag_of(out: jax.Array, unmasked: jax.Array) -> Tag:
        aligned = [spread_like(tag, out) for tag in _floats(op) if tag.shape == jnp.shape(out)]
        here = tags.merge([tags.blank(out), *aligned])
        tag = jnp.where(here > 0, here, anywhere)
        # An infinity that is there without the masks too is an overflow, and no copy of one.
        return jnp.where((tag & tags.COMPUTED == 0) & jnp.isinf(widen(unmasked)), NONE, tag)

    pairs = zip(op.outs, _without_masks(op), strict=True)
    return [tag_of(out, unmasked) if is_inexact(out) else None for out, unmasked in pairs]


def _without_masks(op: Operation) -> list[jax.Array]:
    """Runs the operation again with a large number for each infinity that no computation made."""
    if not effects.can_run_twice(op.eqn):
        return [jnp.zeros(()) for _ in op.outs]

    def lowered(x: jax.Array, tag: Tag | None) -> jax.Array:
        return x if tag is None else large_in_place_of(x, (tag != 0) & (tag & tags.COMPUTED == 0))

    return bind(op.eqn, list(map(lowered, op.values, op.tags)))


RULES: dict[str, Rule] = {
    "elementwise": _together,
    "move": _move,
    "gather": lambda op: _move(op, fill_value=0),
    "clamp": _clamp,
    "sort": _sort,
    "top_k": _top_k,
    "reduce": _reduce,
    "variadic": _variadic,
    "cumulative": _cumulative,
    "window": _window,
    "unpool": _unpool,
    "scatter": _scatter,
    "collective": _collective,
    "reduce_scatter": _reduce_scatter,
    "dot": _dot,
    "ragged_dot": _ragged_dot,
    "scaled_dot": _scaled_dot,
    "convolution": _convolution,
    "fft": lambda op: _batched(op, op.outs[0].ndim - len(op.eqn.params["fft_lengths"])),
    "matrix": lambda op: _batched(op, op.values[0].ndim - 2),
    "triangular_solve": _triangular_solve,
    "tridiagonal_solve": _tridiagonal_solve,
}


# These rules name every element that a result may depend on. The kernel decides which of them it does.
_BOUNDS = ("matrix", "fft", "unpool")
# These name the elements that it must depend on. A kernel may also multiply a NaN by zeros outside that
# structure, as OpenBLAS's Haswell solver and a convolution by Winograd's method do.
_MAY_SPREAD_FURTHER = ("triangular_solve", "tridiagonal_solve", "ragged_dot", "convolution")


def inherited(row: Op, op: Operation, measures: bool = True) -> list[Any]:
    """Returns the tag that each result inherits, or None for zeros.

    With `measures`, the operation itself is run to settle what its structure leaves open.
    """
    if not _floats(op):
        return [None] * len(op.outs)
    # XLA would take seconds to fold a reduction of blank tags, so products do without them.
    if row.kind is not Kind.PRODUCT and (row.flow != "elementwise"):
        floats = [
            isinstance(jax.typeof(x), jax.core.ShapedArray) and is_inexact(jax.typeof(x)) for x in op.values
        ]
        pairs = zip(op.values, op.tags, floats, strict=True)
        op = op._replace(tags=[tags.blank(x) if tag is None and real else tag for x, tag, real in pairs])
    rule = RULES[row.flow] if row.flow else _default
    is_complex_choice = row.kind is Kind.CHOICE and bool(row.extremum) and jnp.iscomplexobj(op.outs[0])
    found = _extremum(rule, row.extremum, op) if row.extremum and not is_complex_choice else rule(op)
    found = [None if tag is None else spread_like(tag, out) for tag, out in zip(found, op.outs, strict=True)]
    # The derivative of max pooling takes one element of each window, and complex orderings can drop a NaN.
    is_bound = row.flow in _BOUNDS or is_complex_choice or (row.flow == "window" and len(op.values) > 1)
    is_bound |= row.flow == "variadic" and any(map(jnp.iscomplexobj, op.outs))
    if not (measures and (is_bound or row.flow in _MAY_SPREAD_FURTHER)):
        return found
    return spread.measured(op.eqn, op.values, op.tags, op.outs, found, is_bound)
