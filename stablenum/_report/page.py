"""One layout for every report, which prints as text or as HTML. Whatever it is given stays text."""

from __future__ import annotations

import dataclasses
import enum
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from stablenum._report.render import escape
from stablenum._text import printable

_WIDTH = 100
# Colours are inherited or translucent, so that a page suits light and dark notebooks.
_CODE = "margin:.5em 0;padding:.5em .7em;background:#8882;border-radius:4px;white-space:pre-wrap"
_CELL = "text-align:left;vertical-align:top;padding:.15em 1em .15em 0;overflow-wrap:anywhere"
_TABLE = "border-collapse:collapse;color:inherit;font:inherit;margin:.3em 0 .6em"


class Tone(enum.Enum):
    """The colour of the bar beside a page."""

    GOOD = "#2e9e5b"
    DOUBTFUL = "#d98a1f"
    BAD = "#d9443c"


class Heading(NamedTuple):
    """A title, and the lines of code that it is about."""

    title: str
    code: Sequence[str] = ()

    def lines(self) -> list[str]:
        return [self.title, *(f"  {line}" for line in self.code)]

    def html(self) -> str:
        return f"<div><strong>{escape(self.title)}</strong></div>{Code(self.code).html()}"


class Code(NamedTuple):
    """Lines that are never wrapped."""

    code: Sequence[str]

    def lines(self) -> list[str]:
        return [f"  {line}" for line in self.code]

    def html(self) -> str:
        return f'<pre style="{_CODE}">{escape(*self.code)}</pre>' if self.code else ""


class Rows(NamedTuple):
    """Values with a label each. An empty label continues the row above."""

    rows: Sequence[tuple[str, str]]

    def lines(self) -> list[str]:
        return [line for label, value in self.rows for line in _wrap(f"  {label:9} ", value)]

    def html(self) -> str:
        label_style = f"{_CELL};white-space:nowrap;opacity:.7"
        return _table(
            [
                _cell("th", label_style, label) + _cell("td", _CELL, value)
                for label, value in self.rows
                if value
            ]
        )


class Table(NamedTuple):
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]

    def lines(self) -> list[str]:
        table = [list(map(printable, row)) for row in (self.columns, *self.rows)] if self.rows else []
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in table]

    def html(self) -> str:
        head = "".join(_cell("th", f"{_CELL};opacity:.7", column) for column in self.columns)
        rows = ["".join(_cell("td", _CELL, cell) for cell in row) for row in self.rows]
        return _table([head, *rows] if rows else [])


class Paragraph(NamedTuple):
    label: str
    words: str

    def lines(self) -> list[str]:
        return _wrap(f"  {self.label}: ", self.words)

    def html(self) -> str:
        return f"<div><strong>{escape(self.label)}:</strong> {escape(self.words)}</div>" if self.words else ""


class Picture(NamedTuple):
    """Markup that only the HTML has. Whoever draws it must escape the text in it."""

    markup: str

    def lines(self) -> list[str]:
        return []

    def html(self) -> str:
        return self.markup


class Folded(NamedTuple):
    """A part that only the HTML has, behind a click."""

    title: str
    part: Code | Table

    def lines(self) -> list[str]:
        return []

    def html(self) -> str:
        inside = self.part.html()
        return f"<details><summary>{escape(self.title)}</summary>{inside}</details>" if inside else ""


Part = Heading | Code | Rows | Table | Paragraph | Picture | Folded


@dataclasses.dataclass(frozen=True)
class Page:
    parts: Sequence[Part]
    tone: Tone

    def text(self) -> str:
        blocks = ("\n".join(map(printable, part.lines())) for part in self.parts)
        return "\n\n".join(filter(None, blocks))

    def html(self) -> str:
        style = f"border-left:4px solid {self.tone.value};padding:.4em 1em;max-width:64em"
        return f'<div style="{style}">{"".join(part.html() for part in self.parts)}</div>'


def labelled(label: str, lines: Sequence[str]) -> list[tuple[str, str]]:
    """Returns rows of which only the first has the label."""
    return [("" if i else label, line) for i, line in enumerate(lines)]


def _wrap(head: str, words: str) -> list[str]:
    indent = " " * len(head)
    options = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.wrap(printable(words), _WIDTH, initial_indent=head, subsequent_indent=indent, **options)  # type: ignore[arg-type]


def _cell(tag: str, style: str, words: str) -> str:
    return f'<{tag} style="{style}">{escape(words)}</{tag}>'


def _table(rows: Sequence[str]) -> str:
    return f'<table style="{_TABLE}">{"".join(f"<tr>{row}</tr>" for row in rows)}</table>' if rows else ""
