"""The `stablenum` command. JAX is imported only by the commands that need it, and `run` is not one."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from stablenum._run import launch
from stablenum._text import printable, say


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)}. See {self.prog} --help.\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="stablenum", description="Prevent, find and repair NaNs in JAX.")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "Run a Python program with every compiled call guarded. It needs no edit."
    command = commands.add_parser("run", help=summary, description=summary, allow_abbrev=False)
    command.add_argument("--stop", action="store_true", help="end the program at the first failure")
    command.add_argument("--dump", metavar="FOLDER", help="save the inputs of each failure that is reported")
    command.add_argument("--budget", metavar="SECONDS", type=float, help="limit each search for a line")
    command.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    command.add_argument("program", metavar="SCRIPT ...", nargs=argparse.REMAINDER, help="and its arguments")
    command.set_defaults(run=_run)
    summary = "Print a dump's report, the run that wrote it, and each array's range and non-finite count."
    command = commands.add_parser("show", help=summary, description=summary)
    command.add_argument("dump", metavar="DUMP", help="a dump, or a folder of dumps for the latest in it")
    command.add_argument("--no-arrays", action="store_true", help="do not read the arrays")
    forms = command.add_mutually_exclusive_group()
    forms.add_argument("--json", dest="form", action="store_const", const="json", help="print JSON")
    forms.add_argument("--html", dest="form", action="store_const", const="html", help="print a page")
    forms.add_argument("--patch", dest="form", action="store_const", const="patch", help="print its patch")
    command.set_defaults(form="text", run=_show)
    summary = "Test stablenum's promises on the present backend, and print a table for a bug report."
    commands.add_parser("check", help=summary, description=summary).set_defaults(run=_check)
    return parser


def _run(options: argparse.Namespace) -> int:
    flags = launch.Flags(options.stop, options.dump, options.budget)
    return launch.run(options.program, options.is_module, flags)


def _show(options: argparse.Namespace) -> int:
    from stablenum import _api  # noqa: F401  It registers our pytrees, which a dump may hold.
    from stablenum._dump import read, show

    if options.form == "patch":
        return _show_patch(read.open_dump(options.dump).report)
    form = {"text": show.as_text, "json": show.as_json, "html": show.as_html}[options.form]
    try:
        opened = read.open_dump(options.dump)
        rows = [] if options.no_arrays else show.measure(opened)
        with read.refusing_damage(opened.folder):
            text = form(opened, rows)
    except MemoryError:
        raise ValueError("The arrays do not fit in this host's memory. Pass --no-arrays.") from None
    print(text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding), flush=True)
    return 0


def _show_patch(report: Any) -> int:
    if not report.patch:
        raise ValueError(f"This dump has no patch. {report.trial.words} Without --patch, you get its report.")
    # A dump may come from anyone, so a terminal gets no control characters. `git apply` needs every byte.
    lines = report.patch.split("\n")
    sys.stdout.buffer.write("\n".join(map(printable, lines) if sys.stdout.isatty() else lines).encode())
    sys.stdout.flush()
    return 0


def _check(_: argparse.Namespace) -> int:
    from stablenum._selfcheck import table

    return 0 if table.run() else 1


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command and returns its exit status."""
    options = _parser().parse_args(arguments)
    try:
        return options.run(options)
    except BrokenPipeError:  # As after `| head`. Python would flush again on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ValueError, OSError, RuntimeError) as error:
        say(str(error))
    return 1


if __name__ == "__main__":
    sys.exit(main())
