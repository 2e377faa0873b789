"""`audit` itself."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from stablenum._audit.options import AuditOptions
from stablenum._audit.result import Audit
from stablenum._audit.runs import Runs
from stablenum._audit.search import AuditSearch
from stablenum._guard.guard import step_of
from stablenum._step.policy import Patterns


def audit(
    step: Callable[..., Any],
    /,
    *args: Any,
    data: Patterns | None = None,
    fixed: Patterns = (),
    bounds: Mapping[str, tuple[float | None, float | None]] | None = None,
    valid: Callable[..., Any] | None = None,
    drift: float = 30,
    accept: Patterns = (),
    budget: float | None = 60,
    seed: int = 0,
) -> Audit:
    """Takes one healthy call, and searches for inputs that training can produce and on which `step` fails.

    It tries padding, empty masks, duplicates, constant features, one class, dead units, growth and other
    random keys. Then it moves inputs to the singular points that are left, such as an exact fit. A finding
    is a failing run of `step` itself, and a NaN gradient counts even if the step skips it. No argument is
    donated and no NNX object changes. Side effects happen on every run.

    Args:
      step: as for `guard`. A guarded step keeps its `ignore` and `allow_inf`.
      *args: the example. Bind keyword arguments with `functools.partial`.
      data: patterns of input paths. If given, these and no others are the data.
      fixed: patterns of the inputs that never change. Lone scalars and optimizer state are fixed.
      bounds: `(low, high)` by pattern, in place of the range that is guessed from the example.
      valid: `valid(*args)` returns False for inputs that cannot occur.
      drift: the most that one layer or one leaf of the data may grow, as a factor.
      accept: `"file:line"` patterns of known findings, which then do not count.
      budget: the seconds that the search may take, or None for any. They start after the example has
        run. A search that the budget ends is not `ok`.
      seed: picks the rows, the layers and the keys that are tried.

    Returns:
      An `Audit`. If the example itself fails, that is its one finding.

    Raises:
      TypeError: if the step cannot be traced.
      ValueError: if a pattern matches no input, or the example is outside `bounds` or not `valid`.

    Examples:
      >>> import jax.numpy as jnp, stablenum as sn
      >>> def loss(errors, weights):
      ...     return (errors * weights).sum() / weights.sum()
      >>> (finding,) = sn.audit(loss, jnp.array([0.3, -1.2]), jnp.array([2.0, 0.5])).findings
      >>> finding.origin.cause, finding.trigger
      ('0/0', 'weights is all zeros')
    """
    options = AuditOptions.of(data, fixed, bounds, valid, drift, accept, budget, seed)
    return AuditSearch(Runs(step_of(step), args, options), options).run()
