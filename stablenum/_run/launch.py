"""Runs a script or a module as `python` does, with the same arguments, exit status and traceback."""

from __future__ import annotations

import atexit
import importlib.machinery
import importlib.util
import os
import runpy
import sys
import types
from collections.abc import Iterator

from stablenum._run import hooks
from stablenum._run.totals import Flags, Totals
from stablenum._text import say

__all__ = ["Flags", "run"]
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def run(program: list[str], is_module: bool, options: Flags) -> int:
    """`program` is the script or the module, and then its arguments. Returns the exit status."""
    program = program[1:] if program[:1] == ["--"] else program
    if program:
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(program[0]))
    if problem := _problem(program, is_module, options):
        say(problem)
        return 2
    totals = Totals(options)
    atexit.register(lambda: say(totals.last_words()))  # After the program's threads, and its own handlers.
    hooks.install(totals)
    sys.argv = program
    try:
        _run_module(program[0]) if is_module else _run_script(program[0])
    except SystemExit:
        if not totals.is_stopped:
            raise
    except BaseException as error:
        _hide_our_frames(error)
        sys.excepthook(type(error), error, error.__traceback__)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return int(totals.is_stopped)


def _problem(program: list[str], is_module: bool, options: Flags) -> str | None:
    if not program:
        return "Name the program to run, as in `stablenum run train.py` or `stablenum run -m package.module`."
    if options.budget is not None and not options.budget >= 0:
        return f"--budget must be 0 seconds or more, not {options.budget}."
    if is_module:  # Finding a submodule would run its package, which may import JAX.
        is_found = program[0][:1] != "." and importlib.util.find_spec(program[0].partition(".")[0])
        return None if is_found else f"There is no module named {program[0]}. Check the name and the folder."
    return None if os.path.isfile(program[0]) else f"There is no file {program[0]}. For a module, use -m."


def _run_module(name: str) -> None:
    runpy.run_module(name, run_name="__main__", alter_sys=True)


def _run_script(path: str) -> None:
    """`runpy.run_path` would change `sys.argv[0]`, and take the module away before the threads have ended."""
    loader = importlib.machinery.SourceFileLoader("__main__", os.path.abspath(path))
    sys.modules["__main__"] = main = types.ModuleType("__main__")
    main.__file__, main.__loader__ = loader.path, loader
    exec(loader.source_to_code(loader.get_data(loader.path), loader.path), vars(main))


def _hide_our_frames(error: BaseException) -> None:
    shown = None
    for entry in reversed(list(_entries(error.__traceback__))):
        file = entry.tb_frame.f_code.co_filename
        if not file.startswith((_PACKAGE, "<frozen runpy", "<frozen importlib")):
            shown = types.TracebackType(shown, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    error.__traceback__ = shown


def _entries(entry: types.TracebackType | None) -> Iterator[types.TracebackType]:
    while entry is not None:
        yield entry
        entry = entry.tb_next
