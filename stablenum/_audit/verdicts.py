"""Which failures count as findings, and which of several on one line is shown."""

from __future__ import annotations

import math
from typing import NamedTuple

from stablenum._audit.changes import Change, Family, Values
from stablenum._audit.runs import Failed
from stablenum._audit.survey import Hazard, Survey
from stablenum._jaxpr import source
from stablenum._report.diagnosis import Cause
from stablenum._report.origin import Origin
from stablenum._report.report import Report

Line = tuple[str | None, int | None]

# A variance computed as E[x**2] - E[x]**2 in float32 can be negative by this share of the data's square.
_ROUNDING = 1e-5


class Explained(NamedTuple):
    """A failure that has been explained.

    Attributes:
      effort: how unlikely it is. Of those on one line, the one with the least is the finding.
    """

    failed: Failed
    report: Report
    trigger: str
    effort: tuple[bool, bool, float] = (False, False, math.inf)

    @property
    def line(self) -> Line:
        origin = self.report.origin
        return (origin.file, origin.line) if origin else (None, None)

    @property
    def has_grown(self) -> bool:
        return self.effort[0]


def is_skipped_by_design(failed: Failed, origin: Origin | None) -> bool:
    """Dropping a gradient that has overflowed is what loss scaling and `skip_nonfinite` are for."""
    return failed.is_skipped and origin is not None and is_overflow(origin)


def effort(family: Family, change: Change, values: Values) -> tuple[bool, bool, float]:
    """A degenerate batch can come at any step, and growth takes time. Then fewer elements are better."""
    changed = sum(int((values[leaf.position] != leaf.values).sum()) for leaf in change.leaves)
    return bool(change.factor), family.is_harsh, change.factor or changed


def line_of(hazard: Hazard) -> Line:
    frames = source.stack(hazard.node)
    depth = source.user_depth(frames)
    return (None, None) if depth is None else (frames[depth].file, frames[depth].line)


def is_at(origin: Origin, hazard: Hazard) -> bool:
    """A function with a derivative rule of its own fails on a line of that rule."""
    has_own_rule = any(node.op.own_rule for node in hazard.node.lineage())
    return (origin.file, origin.line) == line_of(hazard) or (has_own_rule and origin.phase == "backward")


def is_overflow(origin: Origin) -> bool:
    return origin.kind is Cause.OVERFLOW


def is_large_gradient(origin: Origin | None, survey: Survey) -> bool:
    return origin is not None and is_overflow(origin) and survey.follows_gradient(origin)


def is_of_weights_alone(origin: Origin | None, survey: Survey) -> bool:
    """Zero weights only stand in for dead units, which would leave a weight's norm as it is."""
    return any(not hazard.inputs & ~survey.parameters for hazard in _hazards_at(origin, survey))


def _hazards_at(origin: Origin | None, survey: Survey) -> list[Hazard]:
    if origin is None:
        return []
    return [hazard for hazard in survey.hazards if tuple(source.stack(hazard.node)) == origin.stack]


def leaves_its_domain(origin: Origin | None, change: Change, survey: Survey) -> bool:
    """Tells whether a function of data alone got an operand that is plainly outside its domain.

    The example cannot tell that returns stay above -1, but a `log1p` of them does. An operand at the edge
    of the domain, or past it by rounding, is another matter, and so is one within the user's `bounds`.
    """
    if origin is None or any(leaf.bounds for leaf in change.leaves):
        return False
    rounding = _ROUNDING * max(leaf.magnitude for leaf in change.leaves) ** 2
    for hazard in survey.hazards:
        domain = hazard.node.op.domain
        is_data_alone = (
            domain and hazard.node.name == origin.primitive and not hazard.inputs & survey.parameters
        )
        if domain and is_data_alone and origin.operands and line_of(hazard) == (origin.file, origin.line):
            return not domain.low - rounding <= origin.operands[0].real <= domain.high + rounding
    return False


def without_consequences(failures: list[Explained], survey: Survey) -> list[Explained]:
    """Growth that breaks a line of the model breaks the update too, which is no second fault."""
    grown = [failure for failure in failures if failure.has_grown]
    consequences = {failure.line for failure in grown if is_large_gradient(failure.report.origin, survey)}
    return (
        failures
        if len(consequences) == len(grown)
        else [failure for failure in failures if failure.line not in consequences]
    )
