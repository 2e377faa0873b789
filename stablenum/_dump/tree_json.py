"""Describes a pytree as JSON and builds it again, with no pickle and no code from the file."""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import jax

from stablenum._step.flatten import Arguments
from stablenum._tree import is_array

_CONTAINERS: dict[str, Any] = {"tuple": tuple, "list": list}
_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": collections.OrderedDict}


class NeedsTemplate(Exception):
    """The tree holds an object that only the user's code can make."""


def _children(node: Any) -> list[Any]:
    return jax.tree.leaves(node, is_leaf=lambda x: x is not node)


def _type_name(node: Any) -> dict[str, str]:
    return {"module": type(node).__module__, "name": type(node).__qualname__}


def call_tree(arguments: Arguments) -> dict[str, Any]:
    return {"args": arguments.args, "kwargs": arguments.kwargs, "objects": arguments.state}


def describe(node: Any, store: Callable[[Any], Any], store_key: Callable[[Any], Any]) -> Any:
    """Returns JSON data for `node`.

    `store` takes each array and returns JSON data that stands for it. `store_key` does that for a NumPy
    scalar that is the key of a dictionary, and so no leaf.
    """

    def each(items: Any) -> list[Any]:
        return [describe(item, store, store_key) for item in items]

    kind = type(node)
    if node is None or kind in (bool, int, str):
        return node
    if kind in (float, complex):
        return {"kind": kind.__name__, "text": repr(node)}
    if kind is bytes:
        return {"kind": "leaf", **_type_name(node), "hex": node.hex()}
    if is_array(node):
        return {"kind": "array", **store(node)}
    if kind in _CONTAINERS.values():
        return {"kind": kind.__name__, "items": each(node)}
    if kind in _MAPPINGS.values():
        keys = sorted(node) if kind is dict else list(node)  # JAX's order.
        described_keys = [describe(key, store_key, store_key) for key in keys]
        return {"kind": kind.__name__, "keys": described_keys, "items": each(node[key] for key in keys)}
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return {"kind": "namedtuple", **_type_name(node), "fields": list(node._fields), "items": each(node)}
    if isinstance(node, enum.Enum):
        return {"kind": "enum", **_type_name(node), "member": node.name}
    if jax.tree_util.all_leaves([node]):
        return {"kind": "leaf", **_type_name(node)}
    described = {"kind": "node", **_type_name(node), "items": each(children := _children(node))}
    if dataclasses.is_dataclass(node):
        names = [field.name for field in dataclasses.fields(node)]
        if len(names) == len(children) and all(
            getattr(node, n) is x for n, x in zip(names, children, strict=True)
        ):
            described["fields"] = names
    return described


def _loaded_class(data: dict[str, Any]) -> type | None:
    """Finds a class among the modules that are already loaded.

    A plain `getattr` or `isinstance` would run a module that is loaded lazily, or the code of a proxy.
    """
    found: Any = sys.modules.get(data["module"])
    for part in data["name"].split("."):
        found = inspect.getattr_static(found, part, None)
    return found if issubclass(type(found), type) else None


@functools.lru_cache
def _stand_in(name: str, fields: tuple[str, ...]) -> Any:
    """Returns a named tuple class in place of one that is not loaded."""
    return collections.namedtuple(name, fields, rename=True)


def rebuild(data: Any, fetch: Callable[[dict[str, Any]], Any]) -> Any:
    """Builds the tree that `describe` saw. `fetch` returns the array for what `store` returned."""
    if not isinstance(data, dict):
        return data
    kind = data["kind"]
    if kind in ("float", "complex"):
        return (float if kind == "float" else complex)(data["text"])
    if kind == "array":
        return fetch(data)
    if "hex" in data:
        return bytes.fromhex(data["hex"])
    items = [rebuild(item, fetch) for item in data.get("items", ())]
    if kind in _CONTAINERS:
        return _CONTAINERS[kind](items)
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](zip((rebuild(key, fetch) for key in data["keys"]), items, strict=True))
    cls: Any = _loaded_class(data)
    if "fields" in data and len(data["fields"]) != len(items):
        raise ValueError(f"{data['name']!r} has {len(data['fields'])} fields and {len(items)} values")
    if kind == "namedtuple":
        fields = tuple(data["fields"])
        if (
            cls is not None
            and issubclass(cls, tuple)
            and inspect.getattr_static(cls, "_fields", None) == fields
        ):
            return tuple.__new__(cls, items)
        return _stand_in(data["name"].rpartition(".")[2], fields)(*items)
    if (
        kind == "enum"
        and cls is not None
        and issubclass(cls, enum.Enum)
        and data["member"] in cls.__members__
    ):
        return cls[data["member"]]
    if (
        kind == "node"
        and cls is not None
        and jax.tree_util.is_tree_node(cls)
        and dataclasses.is_dataclass(cls)
        and [f.name for f in dataclasses.fields(cls)] == data.get("fields")
    ):
        node: Any = object.__new__(cls)  # type: ignore[arg-type]
        for name, item in zip(data["fields"], items, strict=True):
            object.__setattr__(node, name, item)
        return node
    raise NeedsTemplate(f"{data['module']}.{data['name']}")


def leaves(data: Any, fetch: Callable[[dict[str, Any]], Any]) -> list[Any]:
    """Returns the leaves in JAX's order, with `NotImplemented` for each that could not be stored."""
    if isinstance(data, dict) and "items" in data and data["kind"] != "array":
        return [leaf for item in data["items"] for leaf in leaves(item, fetch)]
    try:
        return [] if data is None else [rebuild(data, fetch)]
    except NeedsTemplate:
        return [NotImplemented]


def array_entries(data: Any) -> list[dict[str, Any]]:
    """Returns what `store` returned for each array, in JAX's order."""
    if not isinstance(data, dict):
        return []
    if data["kind"] == "array":
        return [data]
    return [entry for item in data.get("items", ()) for entry in array_entries(item)]
