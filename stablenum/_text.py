"""Text that goes to a terminal. It may hold the user's names, which must stay text."""

from __future__ import annotations

import contextlib
import sys


def printable(line: str) -> str:
    """Spells out every character that a terminal would obey or hide, line breaks included."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in line)


def say(text: str) -> None:
    """Writes one line of ours to standard error."""
    say_as_it_is(f"stablenum: {printable(text)}")


def say_as_it_is(text: str) -> None:
    """A full disk or a closed pipe must not replace the user's failure."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(f"{text}\n")
        sys.stderr.flush()


def summary(error: BaseException) -> str:
    """Returns an error's type and the start of its first line."""
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')[:300]}"
