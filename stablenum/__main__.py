"""The `stablenum` command."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from stablenum._dump import read, show
from stablenum._report.render import printable
from stablenum._selfcheck import table


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)}. See {self.prog} --help.\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="stablenum", description="Prevent, find and repair NaNs in JAX.")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "Print a dump's report, the run that wrote it, and each array's range and non-finite count."
    command = commands.add_parser("show", help=summary, description=summary)
    command.add_argument("dump", metavar="DUMP", help="a dump, or a folder of dumps for the latest in it")
    command.add_argument("--no-arrays", action="store_true", help="do not read the arrays")
    forms = command.add_mutually_exclusive_group()
    forms.add_argument("--json", dest="form", action="store_const", const=show.as_json, help="print JSON")
    forms.add_argument("--html", dest="form", action="store_const", const=show.as_html, help="print a page")
    command.set_defaults(form=show.as_text, run=_show)
    summary = "Test stablenum's promises on the present backend, and print a table for a bug report."
    commands.add_parser("check", help=summary, description=summary).set_defaults(run=_check)
    return parser


def _show(options: argparse.Namespace) -> int:
    try:
        opened = read.open_dump(options.dump)
        rows = [] if options.no_arrays else show.measure(opened)
        with read.refusing_damage(opened.folder):
            text = options.form(opened, rows)
    except MemoryError:
        raise ValueError("The arrays do not fit in this host's memory. Pass --no-arrays.") from None
    print(text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding), flush=True)
    return 0


def _check(_: argparse.Namespace) -> int:
    return 0 if table.run() else 1


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command and returns its exit status."""
    options = _parser().parse_args(arguments)
    try:
        return options.run(options)
    except BrokenPipeError:  # As after `| head`. Python would flush again on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ValueError, OSError, RuntimeError) as error:
        print(f"stablenum: {printable(str(error))}", file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main())
