"""The options of `audit`, checked."""

from __future__ import annotations

import dataclasses
import fnmatch
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from stablenum._report import render
from stablenum._report.origin import Origin
from stablenum._tree import is_array

Interval = tuple[float, float]
_MOST_LISTED = 40


@dataclasses.dataclass(frozen=True)
class AuditOptions:
    data: tuple[str, ...] | None
    fixed: tuple[str, ...]
    bounds: Mapping[str, Interval]
    valid: Callable[..., Any] | None
    drift: float
    accept: tuple[str, ...]
    budget: float
    seed: int

    @classmethod
    def of(
        cls, data: Any, fixed: Any, bounds: Any, valid: Any, drift: Any, accept: Any, budget: Any, seed: Any
    ) -> AuditOptions:
        """Raises for the first option that is wrong."""
        if valid is not None and not callable(valid):
            raise TypeError(f"`valid` must be a function of the step's arguments, not {valid!r}.")
        if not (bounds is None or isinstance(bounds, Mapping)):
            raise TypeError(
                f"`bounds` must map patterns to ranges, as {{'sigma': (0.1, 5)}}, not {bounds!r}."
            )
        if not _is_number(drift) or not 1 <= drift < math.inf:
            raise ValueError(f"`drift` must be a factor of 1 or more, not {drift!r}. With 1 nothing grows.")
        if budget is not None and not (_is_number(budget) and budget >= 0):
            raise ValueError(f"`budget` must be 0 seconds or more, or None for no limit, not {budget!r}.")
        if not isinstance(seed, numbers.Integral) or int(seed) < 0:
            raise ValueError(f"`seed` must be an integer of 0 or more, not {seed!r}.")
        accept = _patterns("accept", accept, "train.py:42")
        if wrong := [pattern for pattern in accept if ":" not in pattern]:
            raise ValueError(
                f"`accept` takes 'file:line', such as 'train.py:42' or 'lib.py:*', not {wrong[0]!r}."
            )
        ranges = bounds or {}
        return cls(
            None if data is None else _patterns("data", data),
            _patterns("fixed", fixed),
            {pattern: _range(pattern, ranges[pattern]) for pattern in _patterns("bounds", ranges)},
            valid,
            float(drift),
            accept,
            math.inf if budget is None else float(budget),
            int(seed),
        )

    def accepting(self, origin: Origin) -> list[str]:
        """Returns the patterns of `accept` that name the origin's line."""
        place = f"/{origin.file}:{origin.line}".replace("\\", "/")
        return [p for p in self.accept if fnmatch.fnmatchcase(place, "*/" + p.replace("\\", "/").lstrip("/"))]


def _is_number(x: Any) -> bool:
    return isinstance(x, numbers.Real) and not isinstance(x, bool)


def _patterns(option: str, given: Any, example: str = "batch/*") -> tuple[str, ...]:
    is_several = isinstance(given, Iterable) and not isinstance(given, str)
    patterns: tuple[Any, ...] = tuple(given) if is_several else (given,)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"`{option}` takes patterns as strings, such as [{example!r}], not {given!r}.")
    return patterns


def _range(pattern: str, ends: Any) -> Interval:
    def plain(end: Any, default: float) -> Any:
        return default if end is None else end.item() if is_array(end) and end.shape == () else end

    if (isinstance(ends, Sequence) and len(ends) == 2) or (is_array(ends) and ends.shape == (2,)):
        low, high = plain(ends[0], -math.inf), plain(ends[1], math.inf)
        if _is_number(low) and _is_number(high) and low <= high:
            return float(low), float(high)
    raise ValueError(
        f"The bounds of {pattern!r} must be two numbers (low, high) with low <= high, or None for an open "
        f"end, not {ends!r}."
    )


def matching(option: str, patterns: Iterable[str], paths: Sequence[str]) -> set[int]:
    """Returns the positions of the paths that match. As in `guard`, a pattern covers all that is below it."""
    positions: set[int] = set()
    for pattern in patterns:
        found = {
            i for i, p in enumerate(paths) if p == pattern or fnmatch.fnmatchcase(f"/{p}/", f"*/{pattern}/*")
        }
        if not found:
            # The data is what patterns are mostly for, and it has the shortest paths.
            shown = sorted(paths, key=lambda path: path.count("/"))[:_MOST_LISTED]
            shown += [f"and {len(paths) - len(shown)} more"] if len(shown) < len(paths) else []
            listing = "".join(f"\n  {render.printable(path)}" for path in shown) or " none"
            raise ValueError(f"The `{option}` pattern {pattern!r} matches no input. The paths are:{listing}")
        positions |= found
    return positions
