"""Which outputs are checked, which may be infinite, and whether a NaN may steer them."""

from __future__ import annotations

import dataclasses
import fnmatch
from collections.abc import Iterable, Sequence

from stablenum._text import printable

Patterns = str | Iterable[str]
_MOST_LISTED = 40


@dataclasses.dataclass(frozen=True)
class Policy:
    ignore: tuple[str, ...] = ()
    allow_inf: tuple[str, ...] | bool = False
    strict: bool | None = False

    @classmethod
    def of(cls, ignore: Patterns, allow_inf: bool | Patterns, strict: bool | None = False) -> Policy:
        return cls(
            _patterns("ignore", ignore),
            allow_inf if isinstance(allow_inf, bool) else _patterns("allow_inf", allow_inf),
            strict,
        )

    def select(self, paths: Sequence[str]) -> dict[str, bool]:
        """Returns the paths that are checked, each with whether it may be infinite."""
        ignored = _matching("ignore", self.ignore, paths)
        if isinstance(self.allow_inf, bool):
            allowed = set(paths if self.allow_inf else ())
        else:
            allowed = _matching("allow_inf", self.allow_inf, paths)
        return {path: path in allowed for path in paths if path not in ignored}


def _patterns(option: str, given: Patterns) -> tuple[str, ...]:
    patterns = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"`{option}` takes patterns of output paths, such as ['metrics/*'], not {given!r}.")
    return patterns


def _matching(option: str, patterns: Sequence[str], paths: Sequence[str]) -> set[str]:
    """A pattern matches any run of whole components, so `metrics` covers `out/1/metrics/best`."""
    matched: set[str] = set()
    for pattern in patterns:
        found = [p for p in paths if fnmatch.fnmatchcase(f"/{p}/", f"*/{pattern}/*") or p == pattern]
        if not found:
            more = f"\n  and {len(paths) - _MOST_LISTED} more" if len(paths) > _MOST_LISTED else ""
            listing = "".join(f"\n  {printable(path)}" for path in paths[:_MOST_LISTED]) or " none"
            raise ValueError(
                f"The `{option}` pattern {pattern!r} matches no output. The paths are:{listing}{more}"
            )
        matched.update(found)
    return matched
