"""The options of one run, and the counts for its last line."""

from __future__ import annotations

import collections
import dataclasses
from typing import NamedTuple


class Flags(NamedTuple):
    stop: bool = False
    dump: str | None = None
    budget: float | None = None


@dataclasses.dataclass
class Totals:
    """What has happened so far.

    Attributes:
      unguarded: how many calls ran as they are, by the reason.
      reported: the places of the failures that have been reported.
      unsearched: how many calls failed and were not searched, as they were given NaN or failed like the last.
      search_seconds: the time spent on searches that found nothing new.
    """

    options: Flags
    guarded: int = 0
    unguarded: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    reported: set[object] = dataclasses.field(default_factory=set)
    unsearched: int = 0
    search_seconds: float = 0.0
    has_told_of_inputs: bool = False
    is_stopped: bool = False

    def last_words(self) -> str:
        words = [f"guarded {_calls(self.guarded)}"]
        words += [f"did not guard {_calls(count)} {reason}" for reason, count in self.unguarded.items()]
        if not self.guarded:
            return (
                f"{'; '.join(words)}. Warning: nothing was checked. Only compiled calls are, as of jax.jit."
            )
        count = len(self.reported)
        words.append(f"reported {count} failure{'s' * (count > 1)}" if count else "found no failure")
        words += [f"left {_calls(self.unsearched)} with NaN or infinite results unsearched"] * bool(
            self.unsearched
        )
        return f"{'; '.join(words)}."


def _calls(count: int) -> str:
    return f"{count:,} call{'s' * (count != 1)}"
