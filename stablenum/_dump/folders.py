"""The folders that hold dumps, on a file system or in a bucket, and their files."""

from __future__ import annotations

import functools
import importlib.util
import itertools
import os
import pathlib
import re
import zlib
from collections.abc import Iterator
from typing import TypeAlias

from etils import epath  # type: ignore[import-untyped]

Folder: TypeAlias = pathlib.Path | epath.Path
UNFINISHED = ".unfinished-"


def dump_folder(dump: str | os.PathLike[str]) -> Folder:
    """Returns a `pathlib.Path` for a local folder, and an `epath.Path` for one in a bucket."""
    if not isinstance(dump, (str, os.PathLike)):
        raise TypeError(f"A folder of dumps must be a path or a gs:// URL, not {dump!r}.")
    name = os.fspath(dump)
    # `pathlib` makes `gs:/bucket` of a URL, which would be a local folder.
    if "://" not in name and not name.startswith("gs:/"):
        return pathlib.Path(name).expanduser().absolute()
    # Orbax cuts a URL at ? and #, and fsspec reads * and [ as a pattern.
    if not re.fullmatch(r"gs://[^/?#*\[][^?#*\[]*", name):
        raise ValueError(
            f"{name!r} cannot hold dumps. Pass a folder on a mounted file system, or a string such as "
            "'gs://bucket/folder' with none of the characters ? # * [ in it."
        )
    if not any(map(importlib.util.find_spec, ("gcsfs", "tensorflow"))):  # The clients that `epath` can use.
        raise ValueError(
            f"{name!r} is in a bucket, and no client for buckets is installed. "
            "Run `pip install 'stablenum[gcs]'`, or pass a folder on a mounted file system."
        )
    return epath.Path(name)


def is_file(path: Folder) -> bool:
    """A link to a device or a pipe is no file: reading it might never end."""
    return path.is_file() if isinstance(path, pathlib.Path) else path.exists()


def size(file: Folder) -> int:
    return epath.Path(file).stat().length


def files(folder: Folder) -> Iterator[Folder]:
    for path in folder.iterdir():
        if not path.is_dir():
            yield path
        elif path != folder:  # A bucket may list the object that stands for the folder itself.
            yield from files(path)


def checksum(file: Folder) -> int:
    with file.open("rb") as stream:
        blocks = iter(functools.partial(stream.read, 1 << 24), b"")
        return functools.reduce(lambda crc, block: zlib.crc32(block, crc), blocks, 0)  # type: ignore[arg-type]


def _sync(path: pathlib.Path) -> None:
    if path.is_file() or os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_whole(file: Folder, text: str) -> None:
    """Leaves the old contents or the new, whenever it is killed. A bucket does that by itself."""
    if not isinstance(file, pathlib.Path):
        file.write_text(text)
        return
    draft = file.with_name(UNFINISHED + file.name)
    draft.write_text(text, "utf-8")
    _sync(draft)
    draft.replace(file)
    _sync(file.parent)


def numbered(name: str, number: int) -> str:
    return f"{name}_{number}" if number > 1 else name


def publish(staging: pathlib.Path, name: str) -> int:
    """Flushes a folder and renames it to the first free `numbered` name, whose number it returns."""
    for path in (*staging.rglob("*"), staging):
        _sync(path)
    for number in itertools.count(1):
        target = staging.with_name(numbered(name, number))
        try:
            if not os.path.lexists(target):
                # This fails on a folder with contents, should another run get there first.
                staging.rename(target)
                break
        except OSError:
            if not os.path.lexists(target):
                raise
    _sync(staging.parent)
    return number
