"""Arrays as entries of the manifest."""

from __future__ import annotations

import base64
import io
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from stablenum._dump import tree_json
from stablenum._step import flatten

# TensorStore lacks many of the types that are this small. Float32 holds every value of each.
_KEPT_BYTE_TYPES = ("bool", "int8", "uint8", "float8_e4m3fn", "float8_e5m2")
# NumPy pads each string to the longest, so one long string among many empty ones would take far more memory
# than the manifest has bytes. A batch of real text is padded by much less than this factor.
_MOST_PADDING = 4096
_TEXT_TYPES = (str, type(None), float)  # NumPy's string dtype may have None or NaN for a missing value.


def _stored_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float32) if dtype.itemsize == 1 and dtype.name not in _KEPT_BYTE_TYPES else dtype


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
    """Returns the entry that stands for `x`, and puts the values that must be saved into `stored`."""
    if not flatten.is_traceable(x) or x.dtype == jax.dtypes.float0:
        return inline_entry(x)
    entry: dict[str, Any] = {"numpy": not isinstance(x, jax.Array), "scalar": isinstance(x, np.generic)}
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        entry["prng"], x = str(jax.random.key_impl(x)), jax.random.key_data(x)
    entry |= {"dtype": x.dtype.name, "shape": list(x.shape), "weak": bool(getattr(x, "weak_type", False))}
    if x.size:  # Orbax refuses an empty array.
        if getattr(x, "is_fully_addressable", True):
            x = np.asarray(x)
        if (dtype := _stored_dtype(x.dtype)) != x.dtype:
            x = x.astype(dtype)
        entry["key"] = f"a{len(stored)}"
        stored[entry["key"]] = x
    return entry


def stored_types(entries: Iterable[dict[str, Any]]) -> dict[str, jax.ShapeDtypeStruct]:
    """Returns the type of each array that the files must hold, by its key."""
    stored = [entry for entry in entries if "key" in entry]
    types = {x["key"]: jax.ShapeDtypeStruct(_shape(x), _stored_dtype(_dtype(x))) for x in stored}
    if len(types) < len(stored):
        raise ValueError("several arrays claim the same data")
    return types


def _shape(entry: dict[str, Any]) -> tuple[int, ...]:
    if min(entry["shape"], default=0) < 0:
        raise ValueError(f"{entry['shape']} is no shape")
    return tuple(entry["shape"])


def _dtype(entry: dict[str, Any]) -> np.dtype:
    dtype = jnp.dtype(entry["dtype"])
    if dtype.name != entry["dtype"] or not (dtype == np.bool_ or jnp.issubdtype(dtype, jnp.number)):
        raise ValueError(f"{entry['dtype']!r} is no dtype of JAX")
    return dtype


def on_host(entry: dict[str, Any], stored: dict[str, np.ndarray]) -> np.ndarray:
    """Returns an entry's values. Those of a PRNG key are its data."""
    if "strings" in entry:
        return _from_strings(entry["strings"])
    if "npy" in entry:
        return _from_npy(base64.b64decode(entry["npy"]))
    if "objects" in entry:
        items = tree_json.rebuild(entry["objects"], lambda inner: as_given(inner, {}))
        if type(items) is not list or (entry["text"] and not all(type(x) in _TEXT_TYPES for x in items)):
            raise ValueError("an array of text or objects has the wrong items")
        return np.fromiter(items, object).reshape(_shape(entry)).astype("T" if entry["text"] else object)
    if "key" in entry:
        return np.asarray(stored[entry["key"]], _dtype(entry))
    if math.prod(_shape(entry)):
        raise ValueError(f"an array of shape {entry['shape']} has no data")
    return np.zeros(_shape(entry), _dtype(entry))


def _from_strings(strings: object) -> np.ndarray:
    items = np.array(strings, object).ravel()
    if not all(type(x) is str for x in items):
        raise ValueError("an array of text holds something else")
    lengths = [len(x) + 1 for x in items]
    if len(lengths) * max(lengths, default=0) > _MOST_PADDING * sum(lengths):
        raise ValueError("an array of text is far larger than its data")
    return np.array(strings)


def _from_npy(data: bytes) -> np.ndarray:
    """`np.load` takes the memory that the header asks for before it reads the values."""
    stream, npy = io.BytesIO(data), np.lib.format
    # Version 3 differs from 2 only in the encoding of the names of fields.
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    if math.prod(shape) * dtype.itemsize != len(data) - stream.tell():
        raise ValueError(f"an array of shape {list(shape)} has data of another size")
    return np.load(io.BytesIO(data), allow_pickle=False)


def as_given(entry: dict[str, Any], stored: dict[str, np.ndarray]) -> Any:
    """Returns an entry as the kind of array that the step got."""
    x = on_host(entry, stored)
    if "prng" in entry:
        return jax.random.wrap_key_data(jnp.asarray(x), impl=entry["prng"])
    # Without x64, JAX would round a 64-bit array.
    if entry["numpy"] or jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype:
        return x[()] if entry.get("scalar") else x
    if entry["weak"] and x.size and (weak := jnp.full(x.shape, x.flat[0].item())).dtype == x.dtype:
        # The weak type decides promotion, and only a Python number makes one. An update keeps it.
        return weak.at[...].set(x) if x.ndim else weak
    return jnp.asarray(x)
