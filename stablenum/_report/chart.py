"""Draws a history as SVG. Text and axes take the page's colour, so that it suits light and dark notebooks."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from stablenum._report import render

_COLOURS = ("#d9443c", "#d98a1f", "#3d8bd9", "#a060d0")
_MOST_CALM = 24
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 620, 22, 182


def draw(
    steps: Sequence[int], magnitudes: Mapping[str, Sequence[float]], labels: Mapping[str, str], unit: str
) -> str:
    """The first outputs in `labels` get a colour and their label. Some of those that have none are grey."""
    named = dict(zip(labels, _COLOURS, strict=False))
    calm = [path for path in magnitudes if path not in labels]
    shown = [*calm[:: len(calm) // _MOST_CALM + 1], *reversed(named)]
    curves = {
        path: [
            (step, math.log10(size))
            for step, size in zip(steps, magnitudes[path], strict=True)
            if 0 < size < math.inf
        ]
        for path in shown
    }
    powers = [power for path in named or curves for _, power in curves[path]]
    if len(steps) < 2 or not powers:
        return ""
    low, high = math.floor(min(powers)), math.floor(max(powers)) + 1
    x = _scale(steps[0], steps[-1], _LEFT, _RIGHT)
    y = _scale(low, high, _BOTTOM, _TOP)

    parts = [_text(0, 11, "start", "root mean square")]
    for power in range(low, high + 1, (high - low) // 6 + 1):
        parts.append(f'<path d="M{_LEFT} {y(power)}H{_RIGHT}" stroke="currentColor" opacity=".15"/>')
        parts.append(_text(_LEFT - 6, y(power) + 4, "end", f"1e{power}"))
    parts.append(_text(_LEFT, _BOTTOM + 16, "start", f"{unit} {steps[0]}"))
    parts.append(_text(_RIGHT, _BOTTOM + 16, "end", f"{unit} {steps[-1]}"))
    # An inner picture clips the calm curves that leave the range of the others.
    box = 0, _TOP, _RIGHT, _BOTTOM - _TOP
    parts.append('<svg x="{0}" y="{1}" width="{2}" height="{3}" viewBox="{0} {1} {2} {3}">'.format(*box))
    for path, curve in curves.items():
        points = " ".join(f"{x(step)},{y(power)}" for step, power in curve)
        pen = f'stroke="{named[path]}" stroke-width="2"' if path in named else 'stroke="#888" opacity=".45"'
        title = f"<title>{render.escape(path)}</title>"
        parts.append(f'<polyline points="{points}" fill="none" {pen}>{title}</polyline>')
    key = (
        f'<div><span style="color:{colour}">&#9632;</span> {render.escape(labels[path])}</div>'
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
    style = f'text-anchor="{anchor}" fill="currentColor" opacity=".7"'
    return f'<text x="{x}" y="{y}" {style}>{render.escape(words)}</text>'
