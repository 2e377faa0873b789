"""What the example says about the values that each input can take."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from stablenum._audit.options import AuditOptions, Interval, matching
from stablenum._step.roles import Role, Roles, guess_roles
from stablenum._step.traced import TracedStep

_FEWEST_TO_TELL = 6  # With fewer rows or elements, a pattern among them may well be chance.
# Real-valued data is hardly ever equal by chance, so fewer rows show that one of its entries is a constant.
_FEWEST_EQUAL_FLOATS = 3
_MOST_ORDERED_COLUMNS = 8  # A box has 4 or 6 coordinates. Among more columns some are in order by chance.

Rule = Callable[[np.ndarray], Any]


def real(x: Any) -> np.ndarray:
    """Returns an array in a dtype that NumPy computes with, and with no copy if it has one."""
    x = np.asarray(x)
    return (
        x if x.dtype in (np.float32, np.float64) else x.astype(np.float32 if x.itemsize < 4 else np.float64)
    )


class Leaf:
    """One input that training can change, with its value in the example."""

    def __init__(
        self, position: int, path: str, array: Any, is_data: bool, drift: float, bounds: Interval | None
    ) -> None:
        self.position, self.path, self.is_data = position, path, is_data
        self._array, self._drift, self.bounds = array, drift, bounds
        self.shape: tuple[int, ...] = np.shape(array)
        self.is_float = jnp.issubdtype(jnp.result_type(array), jnp.inexact)

    @functools.cached_property
    def values(self) -> np.ndarray:
        return np.asarray(self._array)

    @functools.cached_property
    def is_complex(self) -> bool:
        return bool(np.iscomplexobj(self.values))

    def _numbers(self, x: np.ndarray) -> np.ndarray:
        return np.stack([x.real, x.imag]) if self.is_complex else real(x)

    @functools.cached_property
    def seen(self) -> Interval:
        numbers = self._numbers(self.values)
        return float(numbers.min()), float(numbers.max())

    @property
    def magnitude(self) -> float:
        return max(map(abs, self.seen))

    @functools.cached_property
    def is_whole(self) -> bool:
        """Whether it holds integers, in any dtype. Floats that are all zero say nothing."""
        if not self.is_float or not self.is_data or self.is_complex:
            return not self.is_float
        return self.magnitude > 0 and bool((real(self.values) == np.round(real(self.values))).all())

    @functools.cached_property
    def levels(self) -> Interval | None:
        """The two values of a mask or of binary labels."""
        low, high = self.seen
        if self.values.dtype == bool:
            return 0, 1
        if self.bounds or not self.is_whole:
            return None
        if low >= 0 and high == 1:
            return 0, 1
        is_signed = low < 0 <= high and self.values.size >= _FEWEST_TO_TELL
        return (low, high) if is_signed and np.isin(real(self.values), (low, high)).all() else None

    @functools.cached_property
    def limits(self) -> Interval:
        """A sign stays, integers stay in their range or at 0, and data within 1 of 0 stays there."""
        low, high = self.seen
        if self.levels:
            return self.levels
        if not self.is_float:
            guess = min(low, 0), high
        else:
            most = self._drift * (self.magnitude or 1)
            most = min(most, 1) if self.is_data and self.magnitude <= 1 else most
            most = self._rounded(most)
            guess = 0 if low >= 0 else -most, 0 if self.is_data and low < 0 and high <= 0 else most
        if self.bounds is None:
            return guess
        reach = self._drift * (self.magnitude or 1)
        ends = (-reach, reach) if self.is_float else guess
        low, high = (
            given if math.isfinite(given) else end for given, end in zip(self.bounds, ends, strict=True)
        )
        if self.is_float:
            return self._rounded(low), self._rounded(high)
        info = np.iinfo(self.values.dtype)
        return max(math.ceil(low), info.min), min(math.floor(high), info.max)

    def _rounded(self, end: float) -> float:
        """A bound of 0.1 stands for the number of the leaf's dtype that is nearest to it."""
        info = jnp.finfo(self.values.dtype)
        return float(np.array(np.clip(end, -float(info.max), float(info.max)), info.dtype))

    # Structure that every row of the example has. A row of zeros is padding, and need not have it.

    def _has(self, rule: Rule) -> bool:
        if not self.is_data or self.is_complex or len(self.shape) < 2 or self.shape[-1] < 2:
            return False
        return self.magnitude > 0 and bool(rule(real(self.values)))

    @functools.cached_property
    def is_distribution(self) -> bool:
        """Whether its rows are probabilities, which one-hot labels are too."""
        return self.seen[0] >= 0 and self._has(_sums_to_one)

    @functools.cached_property
    def is_direction(self) -> bool:
        return self._has(_has_unit_length)

    @functools.cached_property
    def is_symmetric(self) -> bool:
        return self.shape[-2:-1] == self.shape[-1:] and not self.levels and self._has(_is_symmetric)

    @functools.cached_property
    def _rules(self) -> list[Rule]:
        held = {
            _sums_to_one: self.is_distribution,
            _has_unit_length: self.is_direction,
            _is_symmetric: self.is_symmetric,
        }
        rules: list[Rule] = [rule for rule, holds in held.items() if holds]
        if self.is_whole or not self.shape:
            return rules
        # The corners of a box and the times of a series are in order.
        width = self.shape[-1]
        if width > _MOST_ORDERED_COLUMNS:
            orders = [_is_rising]
        elif math.prod(self.shape[:-1]) >= _FEWEST_TO_TELL:
            orders = [functools.partial(_is_below, *pair) for pair in itertools.permutations(range(width), 2)]
        else:
            orders = []
        return rules + [rule for rule in orders if self._has(rule)]

    @functools.cached_property
    def constant_entries(self) -> np.ndarray | None:
        """Marks the entries that are the same in every row, such as an intercept or the last row of a pose.

        Masks and integers have none, since a short example of those often has a column of ones by chance.
        Nor does an array of one value throughout, which is a placeholder and says nothing.
        """
        if not self.is_data or not self.is_float or self.levels or self.seen[0] == self.seen[1]:
            return None
        fewest = _FEWEST_TO_TELL if self.is_whole else _FEWEST_EQUAL_FLOATS
        for axis in range(1, len(self.shape)):  # With a batch of 2 sequences, each position counts as a row.
            rows = self.values.reshape(math.prod(self.shape[:axis]), -1)
            is_real = (rows != 0).any(1)
            if is_real.sum() >= fewest:
                is_constant = (rows[is_real] == rows[is_real][0]).all(0)
                return np.outer(is_real, is_constant).reshape(self.shape) if is_constant.any() else None
        return None

    def with_constant_entries(self, new: np.ndarray) -> np.ndarray:
        return new if self.constant_entries is None else np.where(self.constant_entries, self.values, new)

    def admits(self, new: np.ndarray) -> bool:
        """Tells whether the leaf can take these values."""
        numbers = self._numbers(new)
        if not self.limits[0] <= float(numbers.min()) <= float(numbers.max()) <= self.limits[1]:
            return False
        if self.levels and not np.isin(numbers, self.levels).all():
            return False
        return all(rule(numbers) for rule in self._rules)

    def nearest(self, wanted: np.ndarray) -> np.ndarray:
        """Returns values of the leaf's dtype, near `wanted` and within its limits."""
        x = np.clip(wanted, *self.limits)
        if self.is_distribution or self.is_direction:
            sizes = np.linalg.norm(x, 1 if self.is_distribution else 2, axis=-1, keepdims=True)
            moved = (x != real(self.values)).any(-1, keepdims=True) & (sizes > 0)
            x = x / np.where(moved, sizes, 1)
        return self.with_constant_entries(np.asarray(x).astype(self.values.dtype))


def _is_counter(x: Any) -> bool:
    dtype = jax.typeof(x).dtype
    return not np.ndim(x) and (dtype == np.bool_ or jnp.issubdtype(dtype, jnp.integer))


def _is_one_or_zero(sizes: np.ndarray) -> bool:
    # Rows that were normalized in bfloat16 are off by up to 2**-8.
    return bool(((abs(sizes - 1) < 1e-2) | (sizes == 0)).all())


def _sums_to_one(x: np.ndarray) -> bool:
    return _is_one_or_zero(x.sum(-1))


def _has_unit_length(x: np.ndarray) -> bool:
    return _is_one_or_zero(np.linalg.norm(x, axis=-1))


def _is_symmetric(x: np.ndarray) -> bool:
    return np.allclose(x, x.swapaxes(-1, -2), atol=1e-5 * abs(x).max())


def _is_rising(x: np.ndarray) -> bool:
    return bool((np.diff(x) >= 0).all())


def _is_below(first: int, second: int, x: np.ndarray) -> bool:
    return bool((x[..., first] <= x[..., second]).all())


class Leaves:
    """The inputs that the audit may change.

    Attributes:
      batch: the data that shares the batch's leading axis.
      fixed: the paths of the other inputs, but for the optimizer's state and lone integers.
      notes: what had to be left alone, and why.
    """

    def __init__(self, step: TracedStep, arrays: Sequence[Any], options: AuditOptions) -> None:
        paths = step.input_paths
        bounds = {
            i: ends for pattern, ends in options.bounds.items() for i in matching("bounds", [pattern], paths)
        }
        roles = _overruled(guess_roles(step).of, paths, options, set(bounds))
        self.notes: list[str] = []
        self.at: dict[int, Leaf] = {}
        for i, (x, role) in enumerate(zip(arrays, roles, strict=True)):
            is_key = jax.dtypes.issubdtype(getattr(x, "dtype", float), jax.dtypes.extended)
            if role in (Role.DATA, Role.PARAMETER) and not is_key and np.size(x):
                self._add(Leaf(i, paths[i], x, role is Role.DATA, options.drift, bounds.get(i)))
        self.data = [leaf for leaf in self.at.values() if leaf.is_data]
        self.notes += [
            f"Some entries of {leaf.path} are the same in every row, so they were left as they are. If "
            "they can vary, pass an example in which they do."
            for leaf in self.data
            if leaf.constant_entries is not None
        ]
        self.fixed = [
            path
            for i, (path, role) in enumerate(zip(paths, roles, strict=True))
            if i not in self.at and role is not Role.OPTIMIZER and not _is_counter(arrays[i])
        ]
        self.parameters = [leaf for leaf in self.at.values() if not leaf.is_data]
        kept = [Role.DATA if i in self.at and self.at[i].is_data else Role.FIXED for i in range(len(arrays))]
        self.batch = [self.at[i] for i in Roles.given(kept, list(map(np.shape, arrays))).batched]

    def _add(self, leaf: Leaf) -> None:
        if leaf.bounds and not leaf.limits[0] <= leaf.seen[0] <= leaf.seen[1] <= leaf.limits[1]:
            raise ValueError(
                f"The example's {leaf.path!r} runs from {leaf.seen[0]:g} to {leaf.seen[1]:g}, which is "
                f"outside its bounds {leaf.bounds}. Widen them, or pass another example."
            )
        if leaf.is_data and not math.isfinite(sum(map(abs, leaf.seen))):
            self.notes.append(f"{leaf.path} is not finite in the example, so it was left as it is.")
        else:
            self.at[leaf.position] = leaf

    @functools.cached_property
    def _ordered(self) -> list[tuple[Leaf, Leaf]]:
        """The pairs of data in which the first is never above the second, as a start and an end."""
        plain = [
            x
            for x in self.data
            if x.values.size > _FEWEST_TO_TELL and not (x.levels or x.is_complex or x.bounds)
        ]
        return [
            (a, b)
            for a, b in itertools.permutations(plain, 2)
            # With ranges that do not overlap, the order says nothing.
            if a.shape == b.shape
            and a.seen[1] > b.seen[0]
            and (a.values <= b.values).all()
            and (a.values < b.values).any()
        ]

    def keep_their_order(self, values: Mapping[int, np.ndarray]) -> bool:
        pairs = ([values.get(leaf.position, leaf.values) for leaf in pair] for pair in self._ordered)
        return all((a <= b).all() for a, b in pairs)

    def layers(self, stacked: set[int]) -> list[list[Leaf]]:
        """Groups a weight with its bias. Two weights are never one layer, as their growth would compound."""
        folders = collections.defaultdict(list)
        for leaf in self.parameters:
            if leaf.is_float:
                folders[leaf.path.rpartition("/")[0] or leaf.path].append(leaf)
        layers = []
        for leaves in folders.values():
            weights = sum(len(leaf.shape) - (leaf.position in stacked) > 1 for leaf in leaves)
            is_one = (
                len(leaves) <= 2 and weights <= 1 and len({leaf.position in stacked for leaf in leaves}) == 1
            )
            layers += [leaves] if is_one else [[leaf] for leaf in leaves]
        return layers


def layer_name(layer: Sequence[Leaf]) -> str:
    return layer[0].path if len(layer) == 1 else layer[0].path.rpartition("/")[0] + "/*"


def _overruled(
    guess: Sequence[Role], paths: Sequence[str], options: AuditOptions, bounded: set[int]
) -> list[Role]:
    roles = list(guess)
    if options.data is not None:
        data = matching("data", options.data, paths)
        roles = [
            Role.DATA if i in data else Role.FIXED if role is Role.DATA else role
            for i, role in enumerate(roles)
        ]
    for i in bounded:  # A range for a lone scalar says that it varies.
        if guess[i] in (Role.FIXED, Role.STATE):
            roles[i] = Role.DATA
    for i in matching("fixed", options.fixed, paths):
        roles[i] = Role.FIXED
    return roles
