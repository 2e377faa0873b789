"""Reports as text and as HTML."""

from __future__ import annotations

import contextlib
import math
import os
import statistics
import textwrap
from collections.abc import Sequence
from html import escape as escape_html
from typing import TYPE_CHECKING, Any

from stablenum._text import printable

if TYPE_CHECKING:
    from stablenum._report.history import History
    from stablenum._report.report import Origin, Report

_MOST_OUTPUTS = 6
_MOST_OTHERS = 3
_MOST_NUMBERS = 12
_WIDTH = 100


def escape(*lines: str) -> str:
    """Returns lines as HTML, which may itself be printed to a terminal."""
    return escape_html("\n".join(map(printable, lines)))


def number(x: Any) -> str:
    if isinstance(x, complex):
        return f"{number(x.real)}{'' if str(x.imag).startswith('-') else '+'}{number(x.imag)}j"
    if isinstance(x, int):
        return str(x)
    # Rounding must not turn 1.0000001 into the very edge of a domain.
    text = f"{x:.8g}" if 0 < abs(abs(x) - 1) < 1e-3 else f"{x:.4g}"
    return text.replace("e+0", "e").replace("e+", "e").replace("e-0", "e-").replace("nan", "NaN")


def place(file: str | None, line: int | None) -> str:
    """Spells a source position, relative to the working directory if it lies there."""
    if not file:
        return "an unknown line"
    with contextlib.suppress(OSError):  # The working directory may be gone.
        file = file.removeprefix(os.getcwd() + os.sep)
    return f"{file}:{line}"


def subscript(numbers: Sequence[int]) -> str:
    return f"[{','.join(map(str, numbers))}]"


def one_line(origin: Origin) -> str:
    scope = f" in {origin.scope}" if origin.scope else ""
    at = f" at {place(origin.file, origin.line)}" if origin.file else ""
    return printable(f"{origin.cause}{scope}{at}")


def _headline(report: Report) -> str:
    origin, step = report.origin, [] if report.step is None else [f"step {report.step}"]
    if origin is None:
        title = "no output is NaN or infinite" if report.ok else "non-finite output of unknown origin"
        if report.ok and report._steered and not callable(report._steered):
            title += ", but a NaN decided some"
        return f"{title} ({step[0]})" if step else title
    scope = f" in {origin.scope}" if origin.scope else ""
    when = [origin.phase, *step, *(f"iteration {i}" for i in origin.iteration[:1])]
    return f"{origin.cause}{scope} ({', '.join(when)})"


def _location(origin: Origin | None) -> list[str]:
    if origin is None:
        return []
    lines = [f"{place(origin.file, origin.line)}  {origin.source}".rstrip()] if origin.file else []
    if origin.primitive:
        lines.append(origin.primitive + (f", via {' > '.join(origin.via)}" if origin.via else ""))
    return lines


def _some(items: Sequence[str], most: int) -> list[str]:
    return [*items[:most], f"and {len(items) - most} more"] if len(items) > most + 1 else list(items)


def some_paths(paths: Sequence[str]) -> str:
    """Lists paths. Of a long list, those of a different branch come first: the loss, not ten more kernels."""
    if len(paths) > _MOST_OUTPUTS + 1:
        heads = {tuple(path.split("/")[:3]): path for path in reversed(paths)}
        leads = set(heads.values())
        shown = set(sorted(paths, key=lambda path: (path not in leads, path.count("/") > 1))[:_MOST_OUTPUTS])
        paths = sorted(paths, key=lambda path: path not in shown)
    return ", ".join(_some(paths, _MOST_OUTPUTS))


def some_numbers(numbers: Sequence[int]) -> str:
    return ", ".join(_some(list(map(str, numbers)), _MOST_NUMBERS))


def growth(history: History) -> list[str]:
    """Says which outputs grew first, from when and by how much."""

    def line(path: str) -> str:
        sizes, step = history.magnitudes[path], history.began[path]
        usual = statistics.median(x for x in sizes[: history.steps.index(step) + 1] if 0 < x < math.inf)
        times, before, after = (number(float(f"{x:.2g}")) for x in (sizes[-1] / usual, usual, sizes[-1]))
        return f"from {history.unit} {step}, {path} grew {times} times, from {before} to {after}"

    return _some(list(map(line, history.grew)), _MOST_OTHERS)


def _rows(report: Report) -> list[tuple[str, str]]:
    rows = []
    if origin := report.origin:
        where = f" at {subscript(origin.index)}" if origin.index else ""
        count = f", one of {origin.count} born here" if origin.count > 1 and origin.phase != "input" else ""
        count = count or (f", the first of {origin.count}" if origin.count > 1 else "")
        kind = f"{origin.dtype}{subscript(origin.shape)}"
        rows.append(
            (
                "Value" if origin.phase == "input" else "Result",
                f"{kind}: {number(origin.value)}{where}{count}",
            )
        )
        if origin.operands and "Operands" not in origin.details:
            rows.append(("Operands", ", ".join(map(number, origin.operands))))
        if origin.iteration:
            rows.append(("Loop", "iteration " + ", then ".join(map(str, origin.iteration))))
        if origin.shard:
            rows.append(("Shard", ", ".join(f"{axis}={index}" for axis, index in origin.shard.items())))
        rows += origin.details.items()
    if report.outputs:
        first = {path: subscript(index) for path, index in report.first_bad.items()}
        rows.append(("Outputs", some_paths([path + first.get(path, "") for path in report.outputs])))
    elif report.origin:
        why = (
            "but a NaN decided them"
            if "Decided" in report.origin.details
            else "because the update was skipped"
        )
        rows.append(("Outputs", f"all finite, {why}"))
    if report.examples_note:
        rows.append(("Examples", report.examples_note))
    if report.history:
        rows += _labelled("Growth", growth(report.history))
    shown = {str(report.origin)}
    for label, origins in (
        ("Also", report.origins[1:]),
        ("Steered", report._steered),
        ("Masked", report._masked),
    ):
        new = {} if callable(origins) else {str(x): x for x in origins}  # Printing must not start a replay.
        lines = [_with_decision(x) for line, x in new.items() if line not in shown]
        rows += _labelled(label, _some(lines, _MOST_OTHERS))
        shown.update(new if label == "Steered" else ())
    return rows + [("Note", note) for note in report.notes]


def _labelled(label: str, lines: Sequence[str]) -> list[tuple[str, str]]:
    return [("" if i else label, line) for i, line in enumerate(lines)]


def _with_decision(origin: Origin) -> str:
    return f"{origin} decided {origin.details['Decided']}" if "Decided" in origin.details else str(origin)


def _wrap(head: str, body: str) -> list[str]:
    return textwrap.wrap(
        body,
        _WIDTH,
        initial_indent=head,
        subsequent_indent=" " * len(head),
        break_long_words=False,
        break_on_hyphens=False,
    )


def text(report: Report) -> str:
    blocks = [
        [_headline(report), *(f"  {line}" for line in _location(report.origin))],
        [line for label, value in _rows(report) for line in _wrap(f"  {label:9} ", value)],
        _wrap("  Fix: ", report.origin.hint) if report.origin and report.origin.hint else [],
    ]
    return "\n\n".join("\n".join(map(printable, block)) for block in blocks if block)


def html(report: Report, chart: str = "") -> str:
    """Colours are inherited or translucent, so that the report suits light and dark notebooks."""
    origin = report.origin
    code = "margin:.5em 0;padding:.5em .7em;background:#8882;border-radius:4px;white-space:pre-wrap"
    cell = "text-align:left;vertical-align:top;padding:.15em 1em .15em 0;overflow-wrap:anywhere"
    parts = [f"<strong>{escape(_headline(report))}</strong>"]
    if lines := _location(origin):
        parts.append(f'<pre style="{code}">{escape(*lines)}</pre>')
    rows = (
        f'<tr><th style="{cell};white-space:nowrap;opacity:.7">{escape(label)}</th>'
        f'<td style="{cell}">{escape(value)}</td></tr>'
        for label, value in _rows(report)
    )
    parts.append(
        f'<table style="border-collapse:collapse;color:inherit;font:inherit">{"".join(rows)}</table>'
    )
    parts.append(chart)
    if origin and origin.hint:
        parts.append(f"<div><strong>Fix:</strong> {escape(origin.hint)}</div>")
    if origin and origin.stack:
        frames = [f"{place(frame.file, frame.line)} in {frame.function}" for frame in origin.stack]
        parts.append(
            f'<details><summary>Stack</summary><pre style="{code}">{escape(*frames)}</pre></details>'
        )
    colour = "#d9443c" if not report.ok else "#d98a1f" if report._steered else "#2e9e5b"
    return (
        f'<div style="border-left:4px solid {colour};padding:.4em 1em;max-width:64em">{"".join(parts)}</div>'
    )
