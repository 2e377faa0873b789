"""The guards of one step: for one batch, and for the scan of `steps_per_execution` batches."""

from __future__ import annotations

import contextlib
from typing import Any

from stablenum._guard.guard import Guard, guard
from stablenum._keras.step import ModelStep, Named
from stablenum._step.policy import Policy
from stablenum._step.step import Step, Untraceable


def is_failure(error: BaseException) -> bool:
    """A failed chex assertion has a report too."""
    return isinstance(error, AssertionError) and hasattr(error, "report")


class Guards:
    """The two guards count the same steps, and keep one history."""

    def __init__(self, step: ModelStep, options: dict[str, Any]) -> None:
        self._single: Guard[..., Named] = guard(step.run, **options)
        self._scan: Guard[..., Named] | None = None
        if step.scan:
            # It only tells that a batch has failed. The other then finds which, and why.
            self._scan = guard(step.scan, **{**options, "lag": 0, "dump": None, "budget": 0})
            self._scan._share_history_with(self._single)

    def run(self, number: int, variables: Named, batch: Named) -> Named:
        self._single._continue_from(number)
        return self._single(variables, batch)

    def scan(self, last_number: int, variables: Named, batches: Named) -> Named | None:
        """Returns None if a batch has failed, and `variables` are then still alive."""
        assert self._scan is not None
        self._scan._continue_from(last_number)
        try:
            return self._scan(variables, batches)
        except AssertionError as error:
            if is_failure(error):
                return None
            raise

    def flush(self) -> None:
        self._single.flush()


def for_evaluation(
    options: dict[str, Any], step: ModelStep, variables: Named, batch: Named
) -> dict[str, Any]:
    """Leaves out the patterns that match nothing in an evaluation, such as those of the optimizer."""
    policy = Policy.of(options.get("ignore", ()), options.get("allow_inf", False))
    if not policy.ignore and isinstance(policy.allow_inf, bool):
        return options
    tracer = Step(step.run, Policy())
    call = tracer.flatten(((variables, batch), {}))
    try:
        paths = [check.path for check in tracer.trace(call.layout, call.arrays).checks]
    except Untraceable:
        paths = [f"out/variables/{path}" for path in variables]
        paths += [f"out/logs/{name}" for name in step.metrics(variables)]
    allow_inf = policy.allow_inf if isinstance(policy.allow_inf, bool) else _matching(policy.allow_inf, paths)
    return {**options, "ignore": _matching(policy.ignore, paths), "allow_inf": allow_inf}


def _matching(patterns: tuple[str, ...], paths: list[str]) -> list[str]:
    found = []
    for pattern in patterns:
        with contextlib.suppress(ValueError):  # It matches no path.
            Policy(ignore=(pattern,)).select(paths)
            found.append(pattern)
    return found
