"""The values of a dump's arrays: an Orbax checkpoint, or raw files from one process of several."""

from __future__ import annotations

import glob
import importlib
import math
import pathlib
import warnings
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import jax
import numpy as np

from stablenum._dump.folders import Folder

# Orbax compresses with Zstandard, which needs at least 4 bytes for a block of 128 KiB.
_BEST_COMPRESSION = 2**17 // 4


def _orbax() -> ModuleType:
    """Imports Orbax on first use: that takes seconds, and most runs never dump."""
    with warnings.catch_warnings():  # Its deprecations must not cost the dump where warnings are errors.
        warnings.simplefilter("ignore", DeprecationWarning)
        return importlib.import_module("orbax.checkpoint")


def _checkpointer(folder: Folder, **options: Any) -> Any:
    """OCDBT and the store of array metadata find their files by `glob`, which misreads `layers=[4,8]`."""
    orbax = _orbax()
    handlers = orbax.type_handlers
    registry = handlers.create_type_handler_registry(
        (np.ndarray, handlers.NumpyHandler()),
        # Sharing a write among replicas would compile a slice.
        (jax.Array, handlers.ArrayHandler(use_replica_parallel=False, array_metadata_store=None)),
    )
    use_ocdbt = glob.escape(str(folder)) == str(folder)  # Without it, each shard is a file.
    handler = orbax.PyTreeCheckpointHandler(use_ocdbt=use_ocdbt, type_handler_registry=registry)
    return orbax.Checkpointer(
        handler, multiprocessing_options=orbax.options.MultiprocessingOptions(**options)
    )


def _resolved(folder: Folder) -> Folder:
    """Orbax drops `link/..` from a path without following the link."""
    return folder.resolve() if isinstance(folder, pathlib.Path) else folder


def save(folder: Folder, stored: Mapping[str, jax.Array | np.ndarray]) -> None:
    """Every process of the job must call this."""
    if stored:
        with _checkpointer(folder := _resolved(folder)) as checkpointer:
            checkpointer.save(folder, stored)


def save_raw(folder: Folder, stored: Mapping[str, jax.Array | np.ndarray]) -> None:
    """Saves with no other process, which Orbax 0.12 cannot do.

    It writes host arrays only on process 0. It also numbers its saves on each process, and the user's later
    checkpoints rely on those numbers being the same everywhere.
    """
    folder.mkdir()
    for key, x in stored.items():
        (folder / key).write_bytes(np.asarray(x).tobytes())


def restore(folder: Folder, types: Mapping[str, jax.ShapeDtypeStruct], size: int) -> dict[str, np.ndarray]:
    """Reads the arrays of these types from a checkpoint whose files have `size` bytes in all."""
    if not types:
        return {}
    _check_size(sum(math.prod(x.shape) * x.dtype.itemsize for x in types.values()), size)
    # By default Orbax would wait for the other processes of the job to read it too.
    alone = {"primary_host": jax.process_index(), "active_processes": {jax.process_index()}}
    with _checkpointer(folder := _resolved(folder), **alone) as checkpointer:
        found = checkpointer.metadata(folder).item_metadata.tree
        if {key: (x.shape, x.dtype) for key, x in found.items()} != {
            k: (x.shape, x.dtype) for k, x in types.items()
        }:
            raise ValueError("the arrays are not those that the manifest describes")
        for x in found.values():  # A chunk is unpacked whole, even if it is larger than its array.
            _check_size(math.prod(x.storage.chunk_shape) * x.dtype.itemsize, size)
        # Host arrays know nothing of the devices that wrote them.
        on_host = _orbax().RestoreArgs(restore_type=np.ndarray)
        return checkpointer.restore(folder, restore_args=dict.fromkeys(types, on_host))


def _check_size(claimed: int, size: int) -> None:
    if claimed > size * _BEST_COMPRESSION:
        raise ValueError(f"it claims {claimed} bytes of arrays, which its {size} bytes of files cannot hold")


def restore_raw(
    files: Mapping[str, Folder], types: Mapping[str, jax.ShapeDtypeStruct]
) -> dict[str, np.ndarray]:
    return {
        key: np.frombuffer(bytearray(files[key].read_bytes()), x.dtype).reshape(x.shape)
        for key, x in types.items()
    }
