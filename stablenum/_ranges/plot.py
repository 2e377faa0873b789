"""Draws the span of each operation between the limits of a dtype."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from stablenum._ranges.limits import Limits
from stablenum._ranges.rows import Range, is_too_large, low_exponent, size
from stablenum._ranges.summary import layer_of, would_change
from stablenum._report import render

_LEFT_OUT = "after the gradient, or kept wide"
_COLOURS = {"forward": "#2b6cb0", "backward": "#dd8a1e", _LEFT_OUT: "#9a9a9a"}
_OUTSIDE = "#d9443c"
_MARGIN = 20  # In powers of two. What lies further outside the range is cut off.


def draw(rows: Sequence[Range], limits: Limits) -> Any:
    try:
        from matplotlib import pyplot, ticker
    except ImportError as error:
        raise ImportError(
            "Ranges.plot needs matplotlib. Install it with `pip install matplotlib`."
        ) from error

    figure, axes = pyplot.subplots(figsize=(10, 4.8), layout="constrained")
    shown = {i: row for i, row in enumerate(rows) if row.histogram and 0 < size(row) < math.inf}
    tops = {i: math.log2(size(row)) for i, row in shown.items()}
    bottoms = {i: min(low_exponent(row), tops[i]) for i, row in shown.items()}
    width = min(4, max(0.6, 350 / max(len(rows), 1)))
    changes = would_change(rows)
    for part, colour in _COLOURS.items():
        own = [i for i, row in shown.items() if (row.phase if changes(row) else _LEFT_OUT) == part]
        if own:
            top = [tops[i] for i in own]
            axes.vlines(own, [bottoms[i] for i in own], top, color=colour, linewidth=width, alpha=0.45)
            axes.plot(own, top, ".", color=colour, markersize=2 + 2 * width, label=part)

    ceiling = math.log2(limits.largest)
    floor = max(limits.zero_exponent, min([-ceiling, *bottoms.values()]) - _MARGIN)
    low = max(min([floor, *bottoms.values()]), floor - _MARGIN) - 4
    high = max([ceiling, *tops.values()]) + 8
    axes.axhspan(ceiling, high, color=_OUTSIDE, alpha=0.12, linewidth=0, label=f"outside {limits.name}")
    if floor == limits.zero_exponent:
        axes.axhspan(low, floor, color=_OUTSIDE, alpha=0.12, linewidth=0)
    if changing := [i for i, row in shown.items() if changes(row)]:
        too_large = (i for i in changing if is_too_large(rows[i], limits))
        _point_at(axes, rows, next(too_large, max(changing, key=tops.__getitem__)), high)

    axes.set(xlabel="operation, in program order", ylabel="magnitude", ylim=(low, high))
    axes.set_title("From the smallest 1% of each result's nonzero elements to its largest", loc="left")
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    axes.yaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(lambda exponent, _: f"$2^{{{exponent:.0f}}}$")
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return figure


def _point_at(axes: Any, rows: Sequence[Range], index: int, high: float) -> None:
    row = rows[index]
    axes.annotate(
        render.printable(f"{layer_of(row)}: {row.primitive}, {render.number(size(row))}"),
        (index, math.log2(size(row))),
        (index, high - 1),
        horizontalalignment="right" if index > len(rows) / 2 else "left",
        verticalalignment="top",
        arrowprops={"arrowstyle": "->", "relpos": (int(index > len(rows) / 2), 0)},
        parse_math=False,  # A scope may hold dollar signs.
        usetex=False,
    ).set_in_layout(False)
