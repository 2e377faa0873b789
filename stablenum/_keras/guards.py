"""The guards of one step: for one batch, and for the scan of `steps_per_execution` batches."""

from __future__ import annotations

import contextlib
from typing import Any

from stablenum._guard.guard import Guard, guard
from stablenum._keras.step import ModelStep, Named
from stablenum._step.policy import Policy
from stablenum._step.step import Step, Untraceable
from stablenum._step.traced import TracedStep


def is_failure(error: BaseException | None) -> bool:
    """A failed chex assertion has a report too."""
    return isinstance(error, AssertionError) and hasattr(error, "report")


class Guards:
    """The two guards count the same steps, and keep one history."""

    def __init__(self, step: ModelStep, options: dict[str, Any], variables: Named, batch: Named) -> None:
        traced = _trace(step, variables, batch) if step.scan or step.kind != "train" else None
        if step.kind != "train":
            options = _with_matching_patterns(options, traced, step, variables)
        self._single: Guard[..., Named] = guard(step.run, **options)
        self._scan: Guard[..., Named] | None = None
        # A scan that fails runs again batch by batch, which would repeat its prints and callbacks.
        if step.scan and traced and not traced.has_side_effects:
            # It only tells that a batch has failed. The other then finds which, and why.
            self._scan = guard(step.scan, **{**options, "lag": 0, "dump": None, "budget": 0})
            self._scan._share_history_with(self._single)

    @property
    def can_scan(self) -> bool:
        return self._scan is not None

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


def _trace(step: ModelStep, variables: Named, batch: Named) -> TracedStep | None:
    tracer = Step(step.run, Policy())
    call = tracer.flatten(((variables, batch), {}))
    try:
        return tracer.trace(call.layout, call.arrays)
    except Untraceable:
        return None


def _with_matching_patterns(
    options: dict[str, Any], traced: TracedStep | None, step: ModelStep, variables: Named
) -> dict[str, Any]:
    """Leaves out the patterns that match nothing outside training, such as those of the optimizer."""
    policy = Policy.of(options.get("ignore", ()), options.get("allow_inf", False))
    if not policy.ignore and isinstance(policy.allow_inf, bool):
        return options
    if traced:
        paths = [check.path for check in traced.checks]
    elif step.kind == "predict":
        paths = ["out/outputs"]
    else:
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
