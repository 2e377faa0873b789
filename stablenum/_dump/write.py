"""Writes a dump in two stages: the inputs before the search for the origin, and the report after it."""

from __future__ import annotations

import contextlib
import json
import pathlib
import secrets
import time
from collections.abc import Sequence
from typing import Any

import jax
from etils import epath  # type: ignore[import-untyped]

from stablenum._dump import arrays, folders, manifest, storage, tree_json
from stablenum._dump.about import About, record
from stablenum._dump.folders import Folder
from stablenum._dump.writers import Writers
from stablenum._report.report import Report
from stablenum._step import flatten, nnx
from stablenum._step.flatten import Inputs
from stablenum._tree import is_array, named_leaves, path_name

_INCOMPLETE_NOTE = (
    "The search for the origin never ended: the run was stopped during it, or is still searching. "
    "If this dump has inputs, give them to sn.diagnose."
)


def begin_dump(parent: Folder, report: Report, inputs: Inputs | None, about: About) -> Folder:
    """Writes a new folder in `parent` and returns it. In a single process this compiles nothing."""
    writers, stored = Writers.of_inputs(inputs), dict[str, Any]()
    contents = writers.everywhere(lambda: _contents(report, inputs, about, stored))
    if not writers.are_all:
        contents["raw_arrays"] = True
    name = f"step_{report.step:08d}{writers.suffix}"
    now, token = writers.from_leader(int(time.time()), secrets.randbits(31))
    # A bucket can neither rename a folder nor claim a name, so there the name is one that no other run picks.
    is_local = isinstance(parent, pathlib.Path)
    folder = parent / (f"{folders.UNFINISHED}{token:08x}" if is_local else f"{name}_{now}_{token}")

    def finish() -> int:
        manifest.write(folder, {**contents, "checksums": manifest.array_checksums(folder)})
        return folders.publish(folder, name) if isinstance(folder, pathlib.Path) else 0

    try:
        writers.everywhere(lambda: folder.mkdir(parents=True, exist_ok=True))
        (storage.save if writers.are_all else storage.save_raw)(folder / manifest.ARRAYS, stored)
        number = writers.on_leader(finish) or 0
    except BaseException:
        if writers.is_leader:
            with contextlib.suppress(Exception):  # The first error is the one that explains.
                epath.Path(folder).rmtree()
        raise
    return parent / folders.numbered(name, *writers.from_leader(number)) if is_local else folder


def complete_dump(folder: Folder, report: Report) -> None:
    """Adds the final report, which counts only once the new manifest has replaced the old."""
    writers = Writers.of_dump(folder)
    # It may run the replay for masked faults, which needs them all.
    data = writers.everywhere(report.to_dict)

    def complete() -> None:
        contents = manifest.read(folder)
        contents.pop("first_report", None)
        folders.write_whole(folder / manifest.REPORT, json.dumps(data, allow_nan=False, indent=1))
        contents["checksums"][manifest.REPORT] = folders.checksum(folder / manifest.REPORT)
        manifest.write(folder, contents)

    writers.on_leader(complete)


def discard_dump(folder: Folder) -> None:
    """Removes a dump. The manifest goes first, so that what a kill leaves is not taken for one."""

    def discard() -> None:
        (folder / manifest.MANIFEST).unlink()
        epath.Path(folder).rmtree(missing_ok=True)

    Writers.of_dump(folder).on_leader(discard)


def _contents(report: Report, inputs: Inputs | None, about: About, stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the manifest without its checksums, and puts the arrays to save into `stored`."""
    first_report = report.to_dict()
    first_report["notes"].append(_INCOMPLETE_NOTE)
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
