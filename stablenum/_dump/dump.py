"""Failure dumps: a report and a call's inputs, written whole or not at all."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import itertools
import json
import os
import pathlib
import secrets
import shutil
import warnings
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from stablenum._dump import tree_json
from stablenum._report.report import Report
from stablenum._step import flatten
from stablenum._step.flatten import Inputs
from stablenum._tree import is_array, named_leaves

FORMAT = "stablenum-dump"
FORMAT_VERSION = 1
_MANIFEST, _REPORT, _ARRAYS = "manifest.json", "report.json", "arrays"
_UNFINISHED = ".unfinished-"


class DumpError(ValueError):
    """A folder is not a whole dump that this release can read, or does not fit the given template."""

    __module__ = "stablenum"


@dataclasses.dataclass(frozen=True)
class Dump:
    """A failure that `load_dump` has read.

    Attributes:
      report: the report as it was written.
      arrays: every array of the call by its path, such as `args/1/pixels`.
    """

    report: Report
    arrays: dict[str, Any] = dataclasses.field(repr=False)
    _inputs: Inputs | str = dataclasses.field(repr=False)

    @property
    def step(self) -> int | None:
        """The index of the failing call."""
        return self.report.step

    @property
    def inputs(self) -> Inputs:
        """The failing call's `(args, kwargs)`."""
        if isinstance(self._inputs, str):
            raise DumpError(
                f"The inputs hold a {self._inputs}, which a dump cannot rebuild without running code. Make "
                "arguments of the same structure and call sn.load_dump(folder, like=(args, kwargs))."
            )
        return self._inputs


def _orbax() -> Any:
    """Imports Orbax on first use: that takes seconds, and most runs never dump."""
    with warnings.catch_warnings():  # Its deprecations must not cost the dump where warnings are errors.
        warnings.simplefilter("ignore", DeprecationWarning)
        return importlib.import_module("orbax.checkpoint")


def _as_tree(arguments: flatten.Arguments) -> dict[str, Any]:
    return {"args": arguments.args, "kwargs": arguments.kwargs, "objects": arguments.state}


def _checksums(folder: pathlib.Path) -> dict[str, int]:
    sums = {}
    for path in sorted(p for p in folder.rglob("*") if p.is_file() and p != folder / _MANIFEST):
        with path.open("rb") as file:
            blocks = iter(functools.partial(file.read, 1 << 24), b"")
            sums[path.relative_to(folder).as_posix()] = functools.reduce(
                lambda c, b: zlib.crc32(b, c), blocks, 0
            )
    return sums


def _sync(path: pathlib.Path) -> None:
    if path.is_file() or os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _from_leader(number: int) -> int:
    return int(multihost_utils.broadcast_one_to_all(np.int32(number))) if jax.process_count() > 1 else number


def _everywhere(action: Any) -> Any:
    """Runs `action`, and fails on every process if it fails on one, so that none waits for the others."""
    try:
        result, failure = action(), None
    except OSError as error:
        result, failure = None, error
    if jax.process_count() > 1 and multihost_utils.process_allgather(np.int32(failure is not None)).any():
        failure = failure or OSError("another process could not write the dump")
    if failure:
        raise failure
    return result


def write_dump(parent: pathlib.Path, report: Report, inputs: Any) -> pathlib.Path:
    """Writes a new folder in `parent` and returns it. With several processes, all must call this."""
    tree = _as_tree(flatten.gather(*inputs)[0])
    named = named_leaves(tree)
    paths = iter(path for path, leaf in named if is_array(leaf))
    stored: dict[str, Any] = {}

    def store(x: Any) -> dict[str, Any]:
        entry: dict[str, Any] = {"path": next(paths), "numpy": not isinstance(x, jax.Array)}
        if not flatten.is_traceable(x):
            return {**entry, "strings": np.asarray(x).astype(str).tolist()}
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            entry["prng"], x = str(jax.random.key_impl(x)), jax.random.key_data(x)
        entry |= {"dtype": x.dtype.name, "shape": list(x.shape), "weak": bool(getattr(x, "weak_type", False))}
        if x.size:  # Orbax refuses an empty array.
            entry["key"] = f"a{len(stored)}"
            stored[entry["key"]] = (
                x if isinstance(x, jax.Array) and len(x.sharding.device_set) > 1 else np.asarray(x)
            )
        return entry

    manifest = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "inputs": tree_json.describe(tree, store),
        "paths": [path for path, _ in named],
    }
    staging = parent / f"{_UNFINISHED}{_from_leader(secrets.randbits(31)):08x}"
    leads = jax.process_index() == 0
    try:
        _everywhere(lambda: staging.mkdir(parents=True, exist_ok=True))
        if stored:
            with _orbax().PyTreeCheckpointer() as checkpointer:
                checkpointer.save(staging / _ARRAYS, stored)
        number = _everywhere(lambda: _publish(staging, report, manifest) if leads else 0)
    except BaseException:
        if leads:
            shutil.rmtree(staging, ignore_errors=True)
        raise
    return parent / _name(report, _from_leader(number))


def _name(report: Report, number: int) -> str:
    return f"step_{report.step:08d}" + (f"_{number}" if number > 1 else "")


def _publish(staging: pathlib.Path, report: Report, manifest: dict[str, Any]) -> int:
    """Finishes the dump and renames it to the first free name, whose number it returns."""
    (staging / _REPORT).write_text(json.dumps(report.to_dict(), allow_nan=False, indent=1), "utf-8")
    manifest["checksums"] = _checksums(staging)
    (staging / _MANIFEST).write_text(json.dumps(manifest, allow_nan=False), "utf-8")
    for path in (*staging.rglob("*"), staging):
        _sync(path)
    for number in itertools.count(1):
        target = staging.with_name(_name(report, number))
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


def _read_manifest(folder: pathlib.Path) -> dict[str, Any]:
    if not folder.is_dir():
        raise DumpError(f"{folder} is not a folder. Pass the one that the error's `.dump` names.")
    if folder.name.startswith(_UNFINISHED):
        raise DumpError(f"{folder} was left by a writer that did not finish. It is safe to delete.")
    if not (folder / _MANIFEST).is_file():
        raise DumpError(
            f"{folder} is not a stablenum dump: it has no {_MANIFEST}. Pass a folder named step_..."
        )
    try:
        manifest = json.loads((folder / _MANIFEST).read_text("utf-8"))
    except (ValueError, RecursionError) as error:
        raise DumpError(
            f"{folder} is truncated or damaged: {_MANIFEST} is not JSON. Copy it again."
        ) from error
    if (
        not isinstance(manifest, dict)
        or manifest.get("format") != FORMAT
        or type(manifest.get("format_version")) is not int
    ):
        raise DumpError(f"{folder} is not a stablenum dump: its {_MANIFEST} belongs to something else.")
    if manifest["format_version"] > FORMAT_VERSION:
        raise DumpError(
            f"{folder} has the newer format version {manifest['format_version']}, and this stablenum "
            f"reads up to {FORMAT_VERSION}. Upgrade stablenum."
        )
    return manifest


def _read_arrays(folder: pathlib.Path) -> dict[str, np.ndarray]:
    if not folder.exists():
        return {}
    with _orbax().PyTreeCheckpointer() as checkpointer:
        # Host arrays know nothing of the devices that wrote them.
        on_host = _orbax().RestoreArgs(restore_type=np.ndarray)
        keys = checkpointer.metadata(folder).item_metadata.tree
        return checkpointer.restore(folder, restore_args=dict.fromkeys(keys, on_host))


def _array(entry: dict[str, Any], stored: dict[str, np.ndarray]) -> Any:
    if "strings" in entry:
        return np.array(entry["strings"])
    dtype = jnp.dtype(entry["dtype"])
    x = np.asarray(stored[entry["key"]], dtype) if "key" in entry else np.zeros(entry["shape"], dtype)
    if "prng" in entry:
        return jax.random.wrap_key_data(jnp.asarray(x), impl=entry["prng"])
    if entry["numpy"] or jax.dtypes.canonicalize_dtype(dtype) != dtype:  # Without x64, JAX would round it.
        return x
    if entry["weak"] and x.size and (weak := jnp.full(x.shape, x.flat[0].item())).dtype == dtype:
        # The weak type decides promotion, and only a Python number makes one. An update keeps it.
        return weak.at[...].set(x) if x.ndim else weak
    return jnp.asarray(x)


def _fill(like: Any, values: list[Any], paths: list[str]) -> Inputs:
    if not (
        isinstance(like, (tuple, list))
        and len(like) == 2
        and isinstance(like[0], (tuple, list))
        and isinstance(like[1], dict)
    ):
        raise TypeError("`like` must be the pair (args, kwargs), such as ((state, batch), {}).")
    arguments, _ = flatten.gather(tuple(like[0]), like[1])
    tree = _as_tree(arguments)
    named = named_leaves(tree)
    if [path for path, _ in named] != paths:
        odd = sorted({path for path, _ in named}.symmetric_difference(paths))
        raise DumpError(f"`like` does not have the structure of the dumped call. They differ at {odd[:5]}.")

    def place(template: Any, value: Any) -> Any:
        if value is NotImplemented:
            return template
        sharding = getattr(template, "sharding", None)
        spread = sharding is not None and len(sharding.device_set) > 1 and jnp.shape(value) == template.shape
        return jax.device_put(value, sharding) if spread else value

    filled = jax.tree.unflatten(jax.tree.structure(tree), map(place, (leaf for _, leaf in named), values))
    return arguments._replace(args=filled["args"], kwargs=filled["kwargs"], state=filled["objects"]).inputs()


def load_dump(path: str | os.PathLike[str], *, like: Inputs | None = None) -> Dump:
    """Reads a dump that `guard(step, dump=...)` wrote, on any number of devices.

    Args:
      path: the dump's folder. The folder that was given to `guard` stands for the latest step in it.
      like: `(args, kwargs)` of the same structure as the failing call's, with any values. It is needed
        when the call held objects that carry code, such as a `TrainState` or an NNX module. Arrays take
        the shardings that they have in it.

    Raises:
      DumpError: if the folder is truncated, damaged, foreign or from a newer release.

    Examples:
      >>> import tempfile, jax.numpy as jnp, stablenum as sn
      >>> with tempfile.TemporaryDirectory() as folder:
      ...     _ = sn.guard(jnp.log, dump=folder, on_error=id)(jnp.array([-1.0]))
      ...     args, kwargs = sn.load_dump(folder).inputs
      >>> sn.diagnose(jnp.log, *args, **kwargs).origin.cause
      'log of a negative number'
    """
    folder = pathlib.Path(path).expanduser().absolute()
    if not (folder / _MANIFEST).exists() and (inside := [p for p in folder.glob("step_*") if p.is_dir()]):
        folder = max(inside, key=lambda p: [(len(part), part) for part in p.name.split("_")])
    manifest = _read_manifest(folder)
    try:
        found = _checksums(folder)
        if bad := [name for name, crc in manifest["checksums"].items() if found.get(name) != crc]:
            raise ValueError(f"{bad[0]} is missing or changed")
        report = Report.from_dict(json.loads((folder / _REPORT).read_text("utf-8")))
        stored = _read_arrays(folder / _ARRAYS)
        arrays: dict[str, Any] = {}
        made: dict[int, Any] = {}

        def fetch(entry: dict[str, Any]) -> Any:
            if id(entry) not in made:
                made[id(entry)] = arrays[entry["path"]] = _array(entry, stored)
            return made[id(entry)]

        values, paths = tree_json.leaves(manifest["inputs"], fetch), manifest["paths"]
    except Exception as error:
        raise DumpError(
            f"{folder} is truncated or damaged: {error}. Copy it again from where it was written."
        ) from error
    if like is not None:
        return Dump(report, arrays, _fill(like, values, paths))
    try:
        tree = tree_json.rebuild(manifest["inputs"], fetch)
    except tree_json.NeedsTemplate as missing:
        return Dump(report, arrays, "Flax NNX object" if str(missing).endswith("Slot") else str(missing))
    return Dump(report, arrays, (tree["args"], tree["kwargs"]))
