"""Numbers, places and lists as words."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Mapping, Sequence
from html import escape as escape_html

from stablenum._text import printable

_MOST_PATHS = 6
_MOST_NUMBERS = 12


def escape(*lines: str) -> str:
    """Returns lines as HTML, which may itself be printed to a terminal."""
    return escape_html("\n".join(map(printable, lines)))


def number(x: complex) -> str:
    if isinstance(x, complex):
        return f"{number(x.real)}{'' if str(x.imag).startswith('-') else '+'}{number(x.imag)}j"
    if isinstance(x, int):
        return str(x)
    # Rounding must not turn 1.0000001 into the very edge of a domain.
    text = f"{x:.8g}" if 0 < abs(abs(x) - 1) < 1e-3 else f"{x:.4g}"
    return text.replace("e+0", "e").replace("e+", "e").replace("e-0", "e-").replace("nan", "NaN")


def roughly(x: float) -> str:
    return number(float(f"{x:.2g}"))


def place(file: str | None, line: int | None) -> str:
    """Spells a source position: a cell as its notebook does, and a file relative to the working directory."""
    if not file:
        return "an unknown line"
    shell = ipython.get_ipython() if (ipython := sys.modules.get("IPython")) else None
    if shell and (cell := shell.compile.format_code_name(file)):
        return f"{' '.join(cell)}, line {line}"
    with contextlib.suppress(OSError):  # The working directory may be gone.
        file = file.removeprefix(os.getcwd() + os.sep)
    return f"{file}:{line}"


def subscript(numbers: Sequence[int]) -> str:
    return f"[{','.join(map(str, numbers))}]"


def some(items: Sequence[str], most: int) -> list[str]:
    return [*items[:most], f"and {len(items) - most} more"] if len(items) > most + 1 else list(items)


def listed(items: Sequence[str], most: int) -> str:
    return ", ".join(some(items, most))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def named(path: str, names: Mapping[str, str]) -> str:
    """Gives an output the user's name for it, and then the path that `ignore` and `allow_inf` match."""
    return f"{names[path]} ({path})" if path in names else path


def some_paths(paths: Sequence[str], most: int = _MOST_PATHS) -> str:
    """Lists paths. Of a long list, it shows one from each branch before it shows ten more kernels."""
    if len(paths) > most + 1:
        leads = set({tuple(path.split("/")[:3]): path for path in reversed(paths)}.values())
        shown = set(sorted(paths, key=lambda path: (path not in leads, path.count("/") > 1))[:most])
        paths = sorted(paths, key=lambda path: path not in shown)
    return listed(paths, most)


def some_numbers(numbers: Sequence[int]) -> str:
    return listed(list(map(str, numbers)), _MOST_NUMBERS)
