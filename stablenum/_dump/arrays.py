"""Arrays as entries of the manifest and as an Orbax checkpoint."""

from __future__ import annotations

import base64
import glob
import importlib
import io
import pathlib
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from stablenum._dump import tree_json
from stablenum._dump.folders import Folder
from stablenum._step import flatten

# TensorStore lacks many of the types that are this small. Float32 holds every value of each.
_KEPT_BYTE_TYPES = ("bool", "int8", "uint8", "float8_e4m3fn", "float8_e5m2")


def _orbax() -> Any:
    """Imports Orbax on first use: that takes seconds, and most runs never dump."""
    with warnings.catch_warnings():  # Its deprecations must not cost the dump where warnings are errors.
        warnings.simplefilter("ignore", DeprecationWarning)
        return importlib.import_module("orbax.checkpoint")


def _checkpointer(folder: Folder) -> Any:
    """OCDBT and the store of array metadata find their files by `glob`, which misreads `layers=[4,8]`."""
    orbax = _orbax()
    handlers = orbax.type_handlers
    registry = handlers.create_type_handler_registry(
        (np.ndarray, handlers.NumpyHandler()),
        # Sharing a write among replicas would compile a slice.
        (jax.Array, handlers.ArrayHandler(use_replica_parallel=False, array_metadata_store=None)),
    )
    use_ocdbt = glob.escape(str(folder)) == str(folder)  # Without it, each shard is a file.
    return orbax.Checkpointer(
        orbax.PyTreeCheckpointHandler(use_ocdbt=use_ocdbt, type_handler_registry=registry)
    )


def _resolved(folder: Folder) -> Folder:
    """Orbax drops `link/..` from a path without following the link."""
    return folder.resolve() if isinstance(folder, pathlib.Path) else folder


def save(folder: Folder, stored: dict[str, Any]) -> None:
    if stored:
        with _checkpointer(folder := _resolved(folder)) as checkpointer:
            checkpointer.save(folder, stored)


def restore(folder: Folder) -> dict[str, np.ndarray]:
    if not folder.exists():
        return {}
    with _checkpointer(folder := _resolved(folder)) as checkpointer:
        # Host arrays know nothing of the devices that wrote them.
        on_host = _orbax().RestoreArgs(restore_type=np.ndarray)
        keys = checkpointer.metadata(folder).item_metadata.tree
        return checkpointer.restore(folder, restore_args=dict.fromkeys(keys, on_host))


def inline_entry(x: Any) -> dict[str, Any]:
    """Returns an entry that holds the array itself: for text, dates, objects and dictionary keys."""
    entry: dict[str, Any] = {"numpy": True, "scalar": isinstance(x, np.generic)}
    x = np.asarray(x)
    if x.dtype.hasobject:
        objects = tree_json.describe(x.ravel().tolist(), inline_entry, inline_entry)
        return {**entry, "objects": objects, "shape": list(x.shape), "text": x.dtype.kind == "T"}
    np.save(buffer := io.BytesIO(), x, allow_pickle=False)
    return {**entry, "npy": base64.b64encode(buffer.getvalue()).decode()}


def entry_for(x: Any, stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the entry that stands for `x`, and puts what Orbax must save into `stored`."""
    if not flatten.is_traceable(x) or x.dtype == jax.dtypes.float0:
        return inline_entry(x)
    entry: dict[str, Any] = {"numpy": not isinstance(x, jax.Array), "scalar": isinstance(x, np.generic)}
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        entry["prng"], x = str(jax.random.key_impl(x)), jax.random.key_data(x)
    entry |= {"dtype": x.dtype.name, "shape": list(x.shape), "weak": bool(getattr(x, "weak_type", False))}
    if x.size:  # Orbax refuses an empty array.
        if getattr(x, "is_fully_addressable", True):
            x = np.asarray(x)
        if x.dtype.itemsize == 1 and x.dtype.name not in _KEPT_BYTE_TYPES:
            x = x.astype(np.float32)
        entry["key"] = f"a{len(stored)}"
        stored[entry["key"]] = x
    return entry


def on_host(entry: dict[str, Any], stored: dict[str, np.ndarray]) -> np.ndarray:
    """Returns an entry's values. Those of a PRNG key are its data."""
    if "strings" in entry:
        return np.array(entry["strings"])
    if "npy" in entry:
        return np.load(io.BytesIO(base64.b64decode(entry["npy"])), allow_pickle=False)
    if "objects" in entry:
        items = tree_json.rebuild(entry["objects"], lambda inner: as_given(inner, stored))
        return np.fromiter(items, object).reshape(entry["shape"]).astype("T" if entry["text"] else object)
    dtype = jnp.dtype(entry["dtype"])
    return np.asarray(stored[entry["key"]], dtype) if "key" in entry else np.zeros(entry["shape"], dtype)


def as_given(entry: dict[str, Any], stored: dict[str, np.ndarray]) -> Any:
    """Returns an entry as the kind of array that the step got."""
    x = on_host(entry, stored)
    if "prng" in entry:
        return jax.random.wrap_key_data(jnp.asarray(x), impl=entry["prng"])
    if (
        entry["numpy"] or jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype
    ):  # Without x64, JAX would round it.
        return x[()] if entry.get("scalar") else x
    if entry["weak"] and x.size and (weak := jnp.full(x.shape, x.flat[0].item())).dtype == x.dtype:
        # The weak type decides promotion, and only a Python number makes one. An update keeps it.
        return weak.at[...].set(x) if x.ndim else weak
    return jnp.asarray(x)
