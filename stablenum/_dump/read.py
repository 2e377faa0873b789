"""Finds a dump and reads its files, refusing what is not as it was written."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from stablenum._dump import arrays, folders, manifest
from stablenum._dump.folders import Folder
from stablenum._dump.manifest import DumpError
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
            found = manifest.array_checksums(self.folder)
            for name, crc in self.contents["checksums"].items():
                if name != manifest.REPORT and found.get(name) != crc:
                    raise ValueError(f"{name} is missing or changed")
            return arrays.restore(self.folder / manifest.ARRAYS)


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
            return Opened(folder, contents, Report.from_dict(contents["first_report"]))
        if folders.checksum(folder / manifest.REPORT) != contents["checksums"][manifest.REPORT]:
            raise ValueError(f"{manifest.REPORT} was changed")
        return Opened(folder, contents, Report.from_dict(json.loads((folder / manifest.REPORT).read_bytes())))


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
