"""The manifest: the file that is written last, and holds the checksums of the others."""

from __future__ import annotations

import json
import re
import zlib
from typing import Any

from stablenum._dump import folders, schema
from stablenum._dump.folders import Folder
from stablenum._report.validation import check_json
from stablenum._text import printable

FORMAT = "stablenum-dump"
FORMAT_VERSION = 1
MANIFEST, REPORT, ARRAYS = "manifest.json", "report.json", "arrays"


class DumpError(ValueError):
    """A folder is not a whole dump that this release can read, or does not fit the given template."""

    __module__ = "stablenum"


class NotADump(DumpError):
    """A folder has no manifest of ours."""


def damaged(folder: Folder, cause: object) -> DumpError:
    cause = f"{cause} is missing" if isinstance(cause, KeyError) else cause
    text = f"{folder} is truncated or damaged: {cause}. Copy it again from where it was written."
    return DumpError(printable(text))  # The cause may quote the dump.


def _own_checksum(contents: dict[str, Any]) -> int:
    rest = {key: value for key, value in contents.items() if key != "manifest_checksum"}
    return zlib.crc32(json.dumps(rest, sort_keys=True).encode())


def write(folder: Folder, contents: dict[str, Any]) -> None:
    contents = {"format": FORMAT, "format_version": FORMAT_VERSION, **contents}
    contents["manifest_checksum"] = _own_checksum(contents)
    folders.write_whole(folder / MANIFEST, json.dumps(contents, allow_nan=False))


def read(folder: Folder) -> dict[str, Any]:
    if not folders.is_file(folder / MANIFEST):
        raise NotADump(
            f"{folder} is not a stablenum dump, or its writer did not finish: it has no {MANIFEST}. "
            "Pass the folder that the error's `.dump` names."
        )
    try:
        contents = json.loads((folder / MANIFEST).read_bytes())
    except (ValueError, RecursionError) as error:
        raise damaged(folder, f"{MANIFEST} is not JSON") from error
    if (
        not isinstance(contents, dict)
        or contents.get("format") != FORMAT
        or type(contents.get("format_version")) is not int
    ):
        raise NotADump(f"{folder} is not a stablenum dump: its {MANIFEST} belongs to something else.")
    if contents["format_version"] > FORMAT_VERSION:
        raise DumpError(
            f"{folder} has the newer format version {contents['format_version']}, and this stablenum "
            f"reads up to {FORMAT_VERSION}. Upgrade stablenum."
        )
    is_from_first_release = contents.keys() == {"format", "format_version", "inputs", "paths", "checksums"}
    if not is_from_first_release and contents.get("manifest_checksum") != _own_checksum(contents):
        raise damaged(folder, f"{MANIFEST} was changed")
    try:
        check_json(contents, schema.Manifest, schema.__name__)
    except (TypeError, RecursionError) as error:
        raise damaged(folder, f"in {MANIFEST}, {error}") from error
    return contents


def checked_file(folder: Folder, name: str, checksum: int) -> Folder:
    """Returns a file that the manifest lists, if it is inside the dump and is as it was written."""
    if not all(re.fullmatch(r"[\w.=-]+", part) and part.strip(".") for part in name.split("/")):
        raise ValueError(f"{name!r} is no name of a file in a dump")
    if not folders.is_file(file := folder / name) or folders.checksum(file) != checksum:
        raise ValueError(f"{name} is missing or changed")
    return file


def array_checksums(folder: Folder) -> dict[str, int]:
    found = folders.files(folder / ARRAYS) if (folder / ARRAYS).exists() else ()
    return {"/".join(file.parts[len(folder.parts) :]): folders.checksum(file) for file in found}
