"""Writes a dump in two stages: the inputs before the search for the origin, and the report after it.

With several processes, all must call each function.
"""

from __future__ import annotations

import contextlib
import json
import pathlib
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from etils import epath  # type: ignore[import-untyped]
from jax.experimental import multihost_utils

from stablenum._dump import arrays, folders, manifest, tree_json
from stablenum._dump.about import About, record
from stablenum._dump.folders import Folder
from stablenum._report.report import Report
from stablenum._step import flatten, nnx
from stablenum._step.flatten import Inputs
from stablenum._tree import is_array, named_leaves, path_name

T = TypeVar("T")
_UNENDED = (
    "The search for the origin never ended: the run was stopped during it, or is still searching. "
    "If this dump has inputs, give them to sn.diagnose."
)


def begin_dump(parent: Folder, report: Report, inputs: Inputs | None, about: About) -> Folder:
    """Writes a new folder in `parent` and returns it. In a single process this compiles nothing."""
    stored: dict[str, Any] = {}
    contents = _everywhere(lambda: _contents(report, inputs, about, stored))
    name = f"step_{report.step:08d}"
    now, token = _from_leader(int(time.time()), secrets.randbits(31))
    # A bucket can neither rename a folder nor claim a name, so there the name is one that no other run picks.
    is_local = isinstance(parent, pathlib.Path)
    folder = parent / (f"{folders.UNFINISHED}{token:08x}" if is_local else f"{name}_{now}_{token}")

    def seal() -> int:
        manifest.write(folder, {**contents, "checksums": manifest.array_checksums(folder)})
        return folders.publish(folder, name) if isinstance(folder, pathlib.Path) else 0

    try:
        _everywhere(lambda: folder.mkdir(parents=True, exist_ok=True))
        arrays.save(folder / manifest.ARRAYS, stored)
        number = _on_leader(seal) or 0
    except BaseException:
        if jax.process_index() == 0:
            with contextlib.suppress(Exception):  # The first error is the one that explains.
                epath.Path(folder).rmtree()
        raise
    return parent / folders.numbered(name, *_from_leader(number)) if is_local else folder


def complete_dump(folder: Folder, report: Report) -> None:
    """Adds the final report, which counts only once the new manifest has replaced the old."""
    data = _everywhere(report.to_dict)  # It may run the replay for masked faults, which needs every process.

    def complete() -> None:
        contents = manifest.read(folder)
        contents.pop("first_report", None)
        folders.write_whole(folder / manifest.REPORT, json.dumps(data, allow_nan=False, indent=1))
        contents["checksums"][manifest.REPORT] = folders.checksum(folder / manifest.REPORT)
        manifest.write(folder, contents)

    _on_leader(complete)


def discard_dump(folder: Folder) -> None:
    """Removes a dump. The manifest goes first, so that what a kill leaves is not taken for one."""

    def discard() -> None:
        (folder / manifest.MANIFEST).unlink()
        epath.Path(folder).rmtree(missing_ok=True)

    _on_leader(discard)


def _contents(report: Report, inputs: Inputs | None, about: About, stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the manifest without its checksums, and puts what Orbax must save into `stored`."""
    first_report = report.to_dict()
    first_report["notes"].append(_UNENDED)
    if inputs is None:
        return {"inputs": None, "paths": [], "first_report": first_report, "about": record(about, [])}
    arguments = flatten.gather(*inputs)[0]
    tree = tree_json.call_tree(arguments)
    named = named_leaves(tree)
    names = _report_names(arguments, about.argument_names)
    labels = (
        {"path": path, "name": name} for (path, x), name in zip(named, names, strict=True) if is_array(x)
    )
    return {
        "inputs": tree_json.describe(
            tree, lambda x: next(labels) | arrays.entry_for(x, stored), arrays.inline_entry
        ),
        "paths": [path for path, _ in named],
        "first_report": first_report,
        "about": record(about, [x for _, x in named]),
    }


def _report_names(arguments: flatten.Arguments, positional: Sequence[str]) -> list[str]:
    """Returns the report's name for each leaf of `call_tree(arguments)`."""
    roots = [(positional[i] if i < len(positional) else f"args/{i}", x) for i, x in enumerate(arguments.args)]
    named = [
        pair for name, x in (*roots, *sorted(arguments.kwargs.items())) for pair in named_leaves(x, name)
    ]
    objects = {x.number: name for name, x in named if isinstance(x, nnx.Slot)}
    variables = [path for path, _ in jax.tree.leaves_with_path(arguments.state)]
    return [name for name, _ in named] + [path_name(objects[path[0].key], path[1:]) for path in variables]


def _from_leader(*numbers: int) -> list[int]:
    if jax.process_count() == 1:
        return list(numbers)
    return multihost_utils.broadcast_one_to_all(np.array(numbers, np.uint32)).tolist()


def _everywhere(action: Callable[[], T]) -> T:
    """Runs `action`, and fails on every process if it fails on one, so that none waits for the others."""
    failure = None
    try:
        result = action()
    except Exception as error:
        failure = error
    if jax.process_count() > 1 and multihost_utils.process_allgather(np.int32(failure is not None)).any():
        failure = failure or OSError("another process could not write the dump")
    if failure:
        raise failure
    return result


def _on_leader(action: Callable[[], T]) -> T | None:
    return _everywhere(lambda: action() if jax.process_index() == 0 else None)
