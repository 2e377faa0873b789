"""A change to the example, with its description."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from stablenum._audit.leaves import Leaf

Values = dict[int, np.ndarray]  # New values for the inputs at some positions.


class Change(NamedTuple):
    """What is done to some leaves.

    Attributes:
      words: describes it, given the names of the leaves.
      make: returns a leaf's new values. It is called late, so that few copies are alive at once.
      is_divisible: whether it still makes sense for some of its leaves alone.
      factor: for growth, by how much.
    """

    leaves: tuple[Leaf, ...]
    words: Callable[[str], str]
    make: Callable[[Leaf], np.ndarray]
    is_divisible: bool = True
    factor: float = 0

    def values(self) -> Values:
        """Returns the new values, less those that a leaf cannot take or has already."""
        pairs = ((leaf, leaf.with_constant_entries(self.make(leaf))) for leaf in self.leaves)
        return {leaf.position: new for leaf, new in pairs if (new != leaf.values).any() and leaf.admits(new)}

    def includes(self, other: Change) -> bool:
        """Tells whether it makes every change that `other` makes."""
        own, theirs = self.values(), other.values()
        return all(
            leaf.position in own
            and ((new := theirs[leaf.position]) == own[leaf.position])[new != leaf.values].all()
            for leaf in other.leaves
        )

    def only(self, positions: Iterable[int]) -> Change:
        kept = set(positions)
        return self._replace(leaves=tuple(leaf for leaf in self.leaves if leaf.position in kept))

    def __str__(self) -> str:
        pairs = ((leaf, self.make(leaf)) for leaf in self.leaves)
        spares_some = any((leaf.with_constant_entries(new) != new).any() for leaf, new in pairs)
        words = self.words(listed([leaf.path for leaf in self.leaves]))
        return f"{words}, but for the entries that never vary" if spares_some else words


class Family(NamedTuple):
    """Changes of one kind, mildest first. The last is tried, and the others only if the step fails on it.

    Attributes:
      kind: its name in the result, such as "padding".
      is_harsh: whether it is so extreme that an overflow of the gradient alone is no finding.
    """

    kind: str
    changes: Sequence[Change]
    is_harsh: bool = False


def listed(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"


def assigning(leaves: Leaf | Sequence[Leaf], index: Any, value: Any, words: str) -> Change:
    """Sets `x[index]` to `value`, which may be a function of `x`. In `words`, `{}` stands for the leaves."""

    def make(leaf: Leaf) -> np.ndarray:
        new = leaf.values.copy()
        new[index] = value(leaf.values) if callable(value) else value
        return new

    return Change((leaves,) if isinstance(leaves, Leaf) else tuple(leaves), words.format, make)
