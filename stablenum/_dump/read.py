"""Finds a dump and reads its files, refusing what is not as it was written."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from stablenum._dump import arrays, folders, manifest, storage, tree_json
from stablenum._dump.folders import Folder
from stablenum._dump.manifest import DumpError
from stablenum._report.history import History
from stablenum._report.report import Report


@dataclasses.dataclass(frozen=True)
class Opened:
    """A dump whose manifest and report have been read."""

    folder: Folder
    contents: dict[str, Any]
    report: Report

    @property
    def complete(self) -> bool:
        return "first_report" not in self.contents

    @property
    def about(self) -> dict[str, Any]:
        return self.contents.get("about", {})

    def stored_arrays(self) -> dict[str, np.ndarray]:
        with refusing_damage(self.folder):
            files = {
                name.removeprefix(f"{manifest.ARRAYS}/"): manifest.checked_file(self.folder, name, checksum)
                for name, checksum in self.contents["checksums"].items()
                if name != manifest.REPORT
            }
            types = arrays.stored_types(tree_json.array_entries(self.contents["inputs"]))
            if self.contents.get("raw_arrays"):
                return storage.restore_raw(files, types)
            return storage.restore(
                self.folder / manifest.ARRAYS, types, sum(map(folders.size, files.values()))
            )


@contextlib.contextmanager
def refusing_damage(folder: Folder) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except PermissionError as error:
        raise _unreadable(folder, error) from error
    except Exception as error:
        raise manifest.damaged(folder, error) from error


def _unreadable(folder: Folder, error: Exception) -> DumpError:
    return DumpError(f"{folder} cannot be read: {type(error).__name__}: {error}. Check your access to it.")


def open_dump(path: str | os.PathLike[str]) -> Opened:
    folder = folders.dump_folder(path)
    try:
        folder, contents = _find(folder)
    except DumpError:
        raise
    except Exception as error:  # The clients of buckets have exceptions of their own.
        raise _unreadable(folder, error) from error
    with refusing_damage(folder):
        if "first_report" in contents:
            report = Report.from_dict(contents["first_report"])
        else:
            file = manifest.checked_file(folder, manifest.REPORT, contents["checksums"][manifest.REPORT])
            report = Report.from_dict(json.loads(file.read_bytes()))
        if report.history is not None and not _is_consistent(report.history):
            raise ValueError("the parts of its history do not fit together")
    return Opened(folder, contents, report)


def _is_consistent(history: History) -> bool:
    """Tells whether a history can be printed and drawn. Growth is measured from a size before it began."""
    position = {step: i for i, step in enumerate(history.steps)}
    return (
        len(position) == len(history.steps)
        and all(abs(step) < 2**63 for step in position)
        and all(len(sizes) == len(position) for sizes in history.magnitudes.values())
        and all(
            any(
                0 < size < math.inf for size in history.magnitudes.get(path, ())[: position.get(step, -1) + 1]
            )
            for path, step in history.began.items()
        )
    )


def _find(folder: Folder) -> tuple[Folder, dict[str, Any]]:
    """Returns `folder` if it is a dump, or else the latest one in it, with its manifest."""
    if not folder.is_dir():
        raise DumpError(f"{folder} is not a folder. Pass the one that the error's `.dump` names.")
    if folder.name.startswith(folders.UNFINISHED):
        raise DumpError(f"{folder} was left by a writer that did not finish. It is safe to delete.")
    try:
        return folder, manifest.read(folder)
    except manifest.NotADump as error:
        refusal = DumpError(*error.args)
    steps: list[Folder] = [path for path in folder.iterdir() if path.name.startswith("step_")]
    steps.sort(key=lambda path: [(len(part), part) for part in path.name.split("_")], reverse=True)
    for step in steps:
        # A checkpoint is passed over. A damaged dump is not: an older failure would pass for the latest.
        with contextlib.suppress(manifest.NotADump):
            return step, manifest.read(step)
    raise refusal
