"""What `precision` returns, as data and as a page."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

from stablenum._report import origin as origins
from stablenum._report import render
from stablenum._report.origin import Origin
from stablenum._report.page import Folded, Heading, Page, Paragraph, Part, Picture, Rows, Table, Tone

FORMAT_VERSION = 1
_MOST_OUTPUTS = 8
_MOST_DIGITS = 8  # The length of a bar. Float32 has just over 7.


def percent(error: float) -> str:
    if error >= 10:
        return "infinite" if math.isinf(error) else f"{render.roughly(error)} times the true value"
    return (
        f"{100 * error:.0f}%"
        if error >= 0.095
        else f"{100 * error:.2g}%"
        if error >= 1e-4
        else render.roughly(error)
    )


def _digits(error: float) -> str:
    return f"{max(0, -math.log10(error)):.1f}" if error else "all"


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class RoundingOrigin(Origin):
    """A line whose rounding ruins an output. Nothing is NaN here, so `count` is 0 and `value` says nothing.

    If several lines are named, the others were computed wider in both of the runs below.

    Attributes:
      error: that of the worst output that it spoils, with this line as it is.
      wider_error: the same with this line in `wider_dtype`.
      wider_dtype: "float32" or "float64". For a product, float32 means `precision="highest"`.
    """

    __module__ = "stablenum"

    error: float
    wider_error: float
    wider_dtype: str


@dataclasses.dataclass(frozen=True, repr=False)
class Precision:
    """How far one call is from the same call in float64. Print it, or let a notebook display it.

    Attributes:
      errors: the relative error of each output in the 2-norm, by path. For state, that of its change.
      tolerance: the largest error that passes.
      excused: for each output that is beyond it and does not count, the reason.
      origins: the lines whose rounding makes the error, the worst first.
      layers: the error of each layer's gradient or update, or with no gradient that of its activations.
      state: the paths of the outputs that are checked by their change.
      notes: what the run could not tell, and why.
    """

    __module__ = "stablenum"

    errors: Mapping[str, float]
    tolerance: float
    excused: Mapping[str, str] = dataclasses.field(default_factory=dict)
    origins: tuple[RoundingOrigin, ...] = ()
    layers: Mapping[str, float] = dataclasses.field(default_factory=dict)
    state: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether every output that counts is within the tolerance."""
        return all(self.errors[path] <= self.tolerance for path in self._counted())

    @property
    def origin(self) -> RoundingOrigin | None:
        """The worst of `origins`."""
        return self.origins[0] if self.origins else None

    def throw(self) -> None:
        """Raises an `AssertionError` with the whole report, unless it is `ok`."""
        if not self.ok:
            raise AssertionError(str(self))

    def to_dict(self) -> dict[str, Any]:
        """Returns all of it as strict JSON data, in which an infinite error is "inf"."""
        found = [origins.to_json(each) | origins.cause_to_json(each) for each in self.origins]
        return origins.to_json(
            {"format_version": FORMAT_VERSION, "ok": self.ok, **vars(self), "origins": found}
        )

    def __str__(self) -> str:
        return self._page().text()

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return self._page().html()

    def _counted(self) -> list[str]:
        """The worst comes first."""
        return sorted(
            (path for path in self.errors if path not in self.excused), key=lambda path: -self.errors[path]
        )

    def _page(self) -> Page:
        return Page(list(self._parts()), Tone.GOOD if self.ok else Tone.BAD)

    def _headline(self) -> str:
        counted = self._counted()
        if not counted:
            return "no output has digits to lose"
        worst = counted[0]
        name = f"the change of {worst}" if worst in self.state else worst
        limit, error = percent(self.tolerance), percent(self.errors[worst])
        if self.ok:
            return f"within {limit} of float64: the worst is {name}, off by {error}"
        more = sum(self.errors[path] > self.tolerance for path in counted) - 1
        return f"rounding puts {name} off by {error}" + f", and {more:,} more beyond {limit}" * bool(more)

    def _parts(self) -> Iterator[Part]:
        yield Heading(self._headline())
        for each in self.origins:
            phase = ", in the backward pass" * (each.phase == "backward")
            yield Heading(f"{origins.title(each)} ({each.dtype}{phase})", origins.location(each))
            yield Rows([*each.details.items(), ("Fix", each.hint)])
        columns, counted = ("output", "error", "digits"), self._counted()
        rows = [
            (
                path + " (its change)" * (path in self.state),
                percent(self.errors[path]),
                _digits(self.errors[path]),
            )
            for path in counted
        ]
        rest = len(rows) - _MOST_OUTPUTS
        yield Table(columns, rows[:_MOST_OUTPUTS] + [(f"and {rest:,} more", "", "")] * (rest > 0))
        yield Folded("Every output", Table(columns, rows if rest > 0 else []))
        yield Picture(_bars(self.layers, self.tolerance))
        for reason in dict.fromkeys(self.excused.values()):
            paths = [path for path, own in self.excused.items() if own == reason]
            yield Paragraph("Not counted", f"{render.some_paths(paths, 2)}: {reason}.")
        yield from (Paragraph("Note", note) for note in self.notes)


def _bars(layers: Mapping[str, float], tolerance: float) -> str:
    """A bar grows with the logarithm of the error, and is full when no digit is left."""

    def row(layer: str, error: float) -> str:
        length = 100 * min(1, max(0, 1 + math.log10(error or 1e-99) / _MOST_DIGITS))
        colour = (Tone.BAD if error > tolerance else Tone.GOOD).value
        bar = f'<div style="height:.7em;width:{length:.0f}%;background:{colour}"></div>'
        cells = ("", render.escape(layer)), ("width:16em", bar), ("", percent(error))
        return "".join(
            f'<td style="text-align:left;padding:0 1em 0 0;{style}">{cell}</td>' for style, cell in cells
        )

    rows = "".join(f"<tr>{row(*pair)}</tr>" for pair in layers.items())
    table = f'<table style="color:inherit;font:inherit;margin:.3em 0 .6em">{rows}</table>'
    return f"<details open><summary>Error by layer</summary>{table}</details>" if layers else ""
