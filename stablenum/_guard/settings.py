"""The options of `guard`."""

from __future__ import annotations

import dataclasses
import numbers
import operator
import os
from collections.abc import Callable
from typing import Any, Protocol

from stablenum._dump.folders import dump_folder
from stablenum._guard.calls import Dispatched, Outcome
from stablenum._report.report import Report
from stablenum._step.policy import Policy


class Triage(Protocol):
    """Picks the failures to search and to report, for a guard that only looks on."""

    def wants_search(self, call: Dispatched, outcome: Outcome) -> bool: ...

    def is_news(self, call: Dispatched, outcome: Outcome, report: Report) -> bool: ...


@dataclasses.dataclass(frozen=True)
class Settings:
    """The options of `guard`, and `triage`. A guard that has one never undoes a call's changes."""

    policy: Policy
    on_error: Callable[..., Any] | None = None
    dump: Any = None
    max_dumps: int = 0
    first_step: int = 0
    lag: int = 0
    keep_inputs: bool = True
    budget: float | None = None
    history: bool = False
    triage: Triage | None = None

    @property
    def can_always_replay(self) -> bool:
        """Whether a replay is sure to have the inputs and the time to tell if an infinity is intended."""
        return self.keep_inputs and not self.lag and self.budget is None

    def checked(self) -> Settings:
        """Returns the settings in their plain form, or raises for the first that is wrong."""
        on_error, dump, budget = self.on_error, self.dump, self.budget
        if on_error is not None and not callable(on_error):
            raise TypeError(f"`on_error` must be a function of the error, such as `print`, not {on_error!r}.")
        if dump is not None and not isinstance(dump, (str, os.PathLike)):
            raise TypeError(f"`dump` must be the path of a folder, not {dump!r}.")
        switches = {"keep_inputs": self.keep_inputs, "history": self.history}
        for name, value in switches.items():
            if not isinstance(value, bool):
                raise TypeError(f"`{name}` must be True or False, not {value!r}.")
        if not isinstance(self.policy.strict, bool | None):
            raise TypeError(f"`strict` must be True, False or None, not {self.policy.strict!r}.")
        if budget is not None and (isinstance(budget, bool) or not isinstance(budget, numbers.Real)):
            raise TypeError(f"`budget` must be a number of seconds, or None for no limit, not {budget!r}.")
        if budget is not None and not budget >= 0:
            raise ValueError(f"`budget` must be 0 seconds or more, not {budget}.")
        return dataclasses.replace(
            self,
            dump=None if dump is None else dump_folder(dump),
            budget=None if budget is None or budget > 1e9 else float(budget),
            **{name: _count(name, getattr(self, name)) for name in ("max_dumps", "first_step", "lag")},
        )


def _count(name: str, value: Any) -> Any:
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"`{name}` must be an integer, not {value!r}.") from None
    if count < 0:
        raise ValueError(f"`{name}` must be 0 or more, not {count}.")
    return count
