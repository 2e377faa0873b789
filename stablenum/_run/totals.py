"""The options of one run, and the counts for its last line."""

from __future__ import annotations

import collections
import dataclasses
from typing import NamedTuple

from stablenum._report.render import count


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
        words = [f"guarded {count(self.guarded, 'call')}"]
        words += [f"did not guard {count(calls, 'call')} {why}" for why, calls in self.unguarded.items()]
        if not self.guarded:
            return (
                f"{'; '.join(words)}. Warning: nothing was checked. Only compiled calls are, as of jax.jit."
            )
        words.append(
            f"reported {count(len(self.reported), 'failure')}" if self.reported else "found no failure"
        )
        if self.unsearched:
            words.append(f"left {count(self.unsearched, 'call')} with NaN or infinite results unsearched")
        return f"{'; '.join(words)}."
