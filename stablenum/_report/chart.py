"""Draws a history as SVG. Text and axes take the page's colour, so that it suits light and dark notebooks."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from stablenum._report import render

if TYPE_CHECKING:
    from stablenum._report.history import History

_COLOURS = ("#d9443c", "#d98a1f", "#3d8bd9", "#a060d0")
_MOST_CALM = 24
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 620, 22, 182


def draw(history: History) -> str:
    """The first outputs to grow have a colour and a name. Some of those that did not are grey."""
    named = dict(zip(history.grew, _COLOURS, strict=False))
    calm = [path for path in history.magnitudes if path not in history.began]
    shown = [*calm[:: len(calm) // _MOST_CALM + 1], *reversed(named)]
    curves = {
        path: [
            (step, math.log10(size))
            for step, size in zip(history.steps, history.magnitudes[path], strict=True)
            if 0 < size < math.inf
        ]
        for path in shown
    }
    powers = [power for path in named or curves for _, power in curves[path]]
    if len(history.steps) < 2 or not powers:
        return ""
    low, high = math.floor(min(powers)), math.floor(max(powers)) + 1
    x = _scale(history.steps[0], history.steps[-1], _LEFT, _RIGHT)
    y = _scale(low, high, _BOTTOM, _TOP)

    parts = [_text(0, 11, "start", "root mean square")]
    for power in range(low, high + 1, (high - low) // 6 + 1):
        parts.append(f'<path d="M{_LEFT} {y(power)}H{_RIGHT}" stroke="currentColor" opacity=".15"/>')
        parts.append(_text(_LEFT - 6, y(power) + 4, "end", f"1e{power}"))
    parts.append(_text(_LEFT, _BOTTOM + 16, "start", f"step {history.steps[0]}"))
    parts.append(_text(_RIGHT, _BOTTOM + 16, "end", f"step {history.steps[-1]}"))
    # An inner picture clips the calm curves that leave the range of the others.
    box = 0, _TOP, _RIGHT, _BOTTOM - _TOP
    parts.append('<svg x="{0}" y="{1}" width="{2}" height="{3}" viewBox="{0} {1} {2} {3}">'.format(*box))
    for path, curve in curves.items():
        points = " ".join(f"{x(step)},{y(power)}" for step, power in curve)
        pen = f'stroke="{named[path]}" stroke-width="2"' if path in named else 'stroke="#888" opacity=".45"'
        title = f"<title>{render.escape(path)}</title>"
        parts.append(f'<polyline points="{points}" fill="none" {pen}>{title}</polyline>')
    key = (
        f'<div><span style="color:{colour}">&#9632;</span> {render.escape(path)}, '
        f"from step {history.began[path]}</div>"
        for path, colour in named.items()
    )
    return (
        f'<svg viewBox="0 0 {_RIGHT + 4} {_BOTTOM + 22}" role="img" aria-label="Magnitudes over the run" '
        f'style="display:block;width:100%;max-width:{_RIGHT}px;margin-top:.6em;font-size:11px">'
        f'{"".join(parts)}</svg></svg><div style="font-size:.85em;margin-bottom:.6em">{"".join(key)}</div>'
    )


def _scale(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    return lambda value: round(start + (value - low) / (high - low) * (end - start), 1)


def _text(x: float, y: float, anchor: str, words: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="currentColor" opacity=".7">{words}</text>'
