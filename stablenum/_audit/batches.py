"""The degenerate batches that training meets sooner or later."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from stablenum._audit.changes import Change, Family, assigning
from stablenum._audit.leaves import Leaf, Leaves, real
from stablenum._audit.survey import Survey
from stablenum._report.render import number

_MOST_PAIRS = 6  # All pairs among four leaves of one shape. Their number grows with the square.


def families(leaves: Leaves, survey: Survey, random: np.random.Generator) -> Iterator[Family]:
    """Yields changes to one leaf, then to several. Equal values hurt only at a singular operation."""
    rows = _pick_rows(leaves.batch, random) if leaves.batch else (0, 0)
    at_risk = [leaf for leaf in leaves.data if survey.is_at_risk(leaf.position)]
    for leaf in leaves.data:
        if not leaf.shape:
            yield from (Family("extreme values", [_all(leaf, end)]) for end in (0, *_ends(leaf)))
            continue
        own_rows = rows if leaf in leaves.batch else _pick_rows([leaf], random)
        for kind in (_distributions, _zeros, _extremes, *([_equal_values] if leaf in at_risk else [])):
            yield from kind(leaf, *own_rows)
    yield from _equal_leaves(at_risk, rows[0])
    if leaves.batch:
        yield from _whole_rows(leaves.batch, *rows, bool(at_risk))


def _pick_rows(batch: Sequence[Leaf], random: np.random.Generator) -> tuple[int, int]:
    """Picks two rows with few zeros, which are unlikely to be padding."""
    size = batch[0].shape[0]
    filled = sum((leaf.values != 0).reshape(size, -1).any(1).astype(int) for leaf in batch)
    order = random.permutation(size)
    best = sorted(order[np.argsort(-np.asarray(filled)[order], kind="stable")[:2]].tolist())
    return best[0], best[-1]


def _spelt(value: float) -> str:
    return number(int(value) if value == int(value) else value)


def _filled(value: float) -> str:
    return {0: "all zeros", 1: "all ones"}.get(value, f"{_spelt(value)} throughout")  # type: ignore[call-overload]


def _all(leaf: Leaf, value: float) -> Change:
    return assigning(leaf, ..., value, f"{{}} is {_filled(value) if leaf.shape else _spelt(value)}")


def _within(leaf: Leaf, row: int, value: float) -> list[Change]:
    """Fills one element, then one vector, then the row."""
    rank = len(leaf.shape)
    if rank == 1:
        return [assigning(leaf, row, value, f"element {row} of {{}} is {_spelt(value)}")]
    different = np.argwhere(leaf.values[row] != value)
    index = (row, *(different[-1].tolist() if len(different) else [0] * (rank - 1)))
    changes = [assigning(leaf, index, value, f"{{}}{list(index)} is {_spelt(value)}")]
    for depth in sorted({2, rank - 1} - {1, rank}, reverse=True):
        changes.append(
            assigning(leaf, index[:depth], value, f"{{}}{list(index[:depth])} is {_filled(value)}")
        )
    return [*changes, assigning(leaf, row, value, f"row {row} of {{}} is {_filled(value)}")]


def _column(leaf: Leaf, value: float) -> list[Change]:
    if len(leaf.shape) < 2 or leaf.shape[-1] < 2:
        return []
    last = leaf.shape[-1] - 1
    return [assigning(leaf, (..., last), value, f"column {last} of {{}} is {_filled(value)}")]


def _is_features(leaf: Leaf) -> bool:
    return len(leaf.shape) > 1 and leaf.is_float and not leaf.levels


def _zeros(leaf: Leaf, row: int, _: int) -> Iterator[Family]:
    empty = leaf.levels[0] if leaf.levels else 0
    kind = "empty masks" if leaf.levels else "zeros"
    yield Family(kind, _within(leaf, row, empty))
    if leaf.is_distribution or leaf.is_direction or leaf.is_symmetric:
        return
    if leaf.is_float or leaf.levels:
        yield Family(kind, [*_column(leaf, empty), _all(leaf, empty)], is_harsh=_is_features(leaf))


def _ends(leaf: Leaf) -> list[float]:
    """Returns the ends of a leaf's range that are more than a guess at how far it may grow."""
    if leaf.bounds:
        return [end for end, given in zip(leaf.limits, leaf.bounds, strict=True) if np.isfinite(given)]
    # Signed data may be small by chance. If it comes near 1, it is likely a cosine or an action.
    return [end for end in leaf.limits if abs(end) == 1 and (leaf.seen[0] >= 0 or leaf.magnitude > 0.5)]


def _extremes(leaf: Leaf, row: int, _: int) -> Iterator[Family]:
    if leaf.is_distribution:
        return
    if leaf.levels:
        yield from _masks(leaf, row, *leaf.levels)
    elif not leaf.is_float:
        yield from _integers(leaf, row)
    elif leaf.is_symmetric and len(leaf.shape) > 2:
        identity = np.eye(leaf.shape[-1]) * min(leaf.limits[1], 1)
        yield Family(
            "equal values", [assigning(leaf, row, identity, f"row {row} of {{}} has equal eigenvalues")]
        )
    else:
        if leaf.is_whole:
            yield Family("extreme values", _within(leaf, row, 1))
        elif len(leaf.shape) == 1 and leaf.seen[0] == 0:  # Weights.
            yield Family("empty masks", [_only_one(leaf, (row,), 0, leaf.values[row] or leaf.seen[1])])
        for end in _ends(leaf):
            yield Family("extreme values", _within(leaf, row, end))
            yield Family("extreme values", [_all(leaf, end)], is_harsh=_is_features(leaf))


def _distributions(leaf: Leaf, row: int, _: int) -> Iterator[Family]:
    if not leaf.is_distribution:
        return
    first = np.eye(1, leaf.shape[-1])[0]

    def without_first(x: np.ndarray) -> np.ndarray:
        """The second class takes over the share of the first."""
        return np.concatenate(
            [0 * real(x[..., :1]), real(x[..., :1]) + real(x[..., 1:2]), real(x[..., 2:])], -1
        )

    ruled_out = assigning(leaf, row, lambda x: without_first(x[row]), f"row {row} of {{}} rules out class 0")
    certain = assigning(leaf, row, first, f"row {row} of {{}} is certain of class 0")
    if not leaf.levels:
        yield Family("extreme values", [ruled_out, certain])
    absent = assigning(leaf, ..., without_first, "class 0 does not occur in {}")
    last = leaf.shape[-1] - 1
    yield Family("one class", [absent, assigning(leaf, ..., first[::-1], f"{{}} holds only class {last}")])


def _only_one(leaf: Leaf, index: tuple[int, ...], off: float, on: float) -> Change:
    mask = np.full(leaf.shape, off, leaf.values.dtype)
    mask[index] = on
    return assigning(leaf, ..., mask, f"only {{}}{list(index)} is not {_spelt(off)}")


def _masks(leaf: Leaf, row: int, off: float, on: float) -> Iterator[Family]:
    rank = len(leaf.shape)
    yield Family("full masks", [*_within(leaf, row, on), _all(leaf, on)])
    yield Family("empty masks", [_only_one(leaf, (row, *[0] * (rank - 1)), off, on)])
    if rank > 1 and leaf.shape[1] > 1:
        single = np.full(leaf.shape[1:], off, leaf.values.dtype)
        single[0] = on
        yield Family(
            "empty masks", [assigning(leaf, row, single, f"row {row} of {{}} has only its first entry set")]
        )


def _integers(leaf: Leaf, row: int) -> Iterator[Family]:
    """They may be labels, lengths or the ids of segments. Sorted ones stay sorted."""
    present = np.unique(leaf.values).tolist()
    low, high = _ends(leaf) if leaf.bounds and len(_ends(leaf)) == 2 else (present[0], present[-1])
    kept = (
        [[]]
        if len(present) < 2
        else [[_without(leaf, present[-1], present[-2])], [_without(leaf, *present[:2])]]
    )
    yield Family("one class", [*_within(leaf, row, low), *kept[0], _all(leaf, low)])
    yield Family("one class", [*_within(leaf, row, high), *kept[-1], _all(leaf, high)])
    if present[0] > 1:
        yield Family("extreme values", _within(leaf, row, 1))
    if len(present) > 1:
        yield Family("one class", [_without(leaf, present[0], present[1], keeps=1)])


def _without(leaf: Leaf, value: int, replacement: int, keeps: int = 0) -> Change:
    where = leaf.values == value
    where.flat[np.flatnonzero(where)[:keeps]] = False
    return assigning(
        leaf, where, replacement, f"{value} {'occurs only once' if keeps else 'does not occur'} in {{}}"
    )


def _duplicate(leaves: Leaf | Sequence[Leaf], row: int, other: int) -> Change:
    return assigning(leaves, other, lambda x: x[row], f"rows {row} and {other} of {{}} are equal")


def _equal_values(leaf: Leaf, row: int, other: int) -> Iterator[Family]:
    rank = len(leaf.shape)
    if leaf.levels or (rank == 1 and not leaf.is_float):
        return
    yield Family("duplicates", [_duplicate(leaf, row, other)])
    last = leaf.shape[-1] - 1
    feature = assigning(
        leaf, (..., last), lambda x: x[row, ..., last].flat[0], f"column {last} of {{}} is constant"
    )
    same = assigning(
        leaf, ..., lambda x: x[row], f"all {'rows' if rank > 1 else 'elements'} of {{}} are equal"
    )
    if rank > 1 and last:
        yield Family("constant features", [feature])
    yield Family("constant features", [same], is_harsh=rank > 1)
    if rank > 2 and leaf.shape[1] > 1:
        pair = assigning(
            leaf, (row, 1), lambda x: x[row, 0], f"entries 0 and 1 in row {row} of {{}} are equal"
        )
        still = assigning(leaf, row, lambda x: x[row, 0], f"row {row} of {{}} is constant along axis 1")
        yield Family("duplicates", [pair, still])
    if rank > 1 and last:
        level = (lambda x: 1 / (last + 1)) if leaf.is_distribution else (lambda x: x[row].flat[0])
        yield Family("constant features", [assigning(leaf, row, level, f"row {row} of {{}} is constant")])
        yield Family(
            "duplicates", [assigning(leaf, (..., 1), lambda x: x[..., 0], "columns 0 and 1 of {} are equal")]
        )


def _equal_leaves(data: Sequence[Leaf], row: int) -> Iterator[Family]:
    """A prediction meets its target, or one view of an example the other."""
    floats = [leaf for leaf in data if leaf.is_float and leaf.shape and not leaf.levels]
    pairs = [
        (a, b)
        for a, b in itertools.combinations(floats, 2)
        if a.shape == b.shape and a.is_complex == b.is_complex
    ]
    for first, second in pairs[:_MOST_PAIRS]:
        at = min(row, first.shape[0] - 1)
        for source, target in ((first, second), (second, first)):
            name = source.path.replace("{", "{{").replace("}", "}}")
            one = assigning(target, at, source.values[at], f"row {at} of {{}} equals that of {name}")
            if one.values():
                yield Family("equal inputs", [one])
                yield Family(
                    "equal inputs", [assigning(target, ..., source.values, f"{{}} equals {name}")], True
                )
                break


def _whole_rows(batch: Sequence[Leaf], row: int, other: int, thorough: bool) -> Iterator[Family]:
    yield Family("padding", [assigning(batch, row, 0, f"row {row} of {{}} is all zeros")])
    if thorough:
        yield Family("duplicates", [_duplicate(batch, row, other)])
        rest = np.arange(batch[0].shape[0]) != row
        yield Family(
            "padding", [assigning(batch, rest, 0, f"all rows of {{}} but row {row} are zeros")], True
        )
        yield Family("padding", [assigning(batch, ..., 0, "every row of {} is all zeros")], True)
