"""The magnitudes of a guarded step's outputs over a run."""

from __future__ import annotations

import dataclasses

from stablenum._report import chart, render


@dataclasses.dataclass(frozen=True, repr=False)
class History:
    """How large each checked output was in the calls that passed. Print it, or let a notebook draw it.

    Attributes:
      steps: the calls, from the first to the latest. A long run is thinned out to at most 256, of which the
        recent ones lie closest.
      magnitudes: by output path, the root mean square of its elements at each of `steps`. It is NaN for a
        call that had no such output.
      began: for each output that grew out of its earlier range, the last step before it did, earliest first.
      unit: what `steps` counts: "step" for the calls of a guard, or "iteration" for those of a loop.
    """

    __module__ = "stablenum"

    steps: tuple[int, ...] = ()
    magnitudes: dict[str, tuple[float, ...]] = dataclasses.field(default_factory=dict)
    began: dict[str, int] = dataclasses.field(default_factory=dict)
    unit: str = "step"

    @property
    def grew(self) -> tuple[str, ...]:
        """The outputs that grew out of their earlier range, the first to grow first."""
        return tuple(self.began)

    def __repr__(self) -> str:
        return "\n".join(map(render.printable, self._lines()))

    def _repr_html_(self) -> str:
        return f'<div style="white-space:pre-line">{render.escape(*self._lines())}{chart.draw(self)}</div>'

    def _lines(self) -> list[str]:
        if not self.steps:
            return ["no call has passed"]
        return render.growth(self) or [f"no output grew from step {self.steps[0]} to {self.steps[-1]}"]
