"""The Python state that a step can reach, so that a change to it is noticed and can be undone.

A trace reads an ordinary object once, and a failed trace leaves half its writes behind.
"""

from __future__ import annotations

import argparse
import collections
import dataclasses
import enum
import functools
import inspect
import operator
import queue
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from stablenum._jaxpr.source import FRAMEWORKS
from stablenum._step import nnx
from stablenum._tree import named_leaves

# A step can reach a whole dataset through a global. Counters and small buffers are what it changes.
_MOST_OBJECTS = 20_000
_MOST_COPIED_BYTES = 1 << 16
_MISSING = object()
# Their state is out of sight, and reading them changes it.
STREAMS = (
    Iterator,
    random.Random,
    np.random.Generator,
    np.random.RandomState,
    queue.Queue,
    queue.SimpleQueue,
)
_OPEN_STANDARD_TYPES = (types.SimpleNamespace, argparse.Namespace)


class _Container(NamedTuple):
    """Something mutable. `read` lists what it holds, and `write` takes such a list."""

    read: Callable[[], list[Any]]
    write: Callable[[list[Any]], Any]
    same: Callable[[Any, Any], bool] = operator.is_


class Snapshot:
    """What `roots` hold now.

    Args:
      closures: whether to look into functions too, at their cells and the globals that they name.

    Attributes:
      unseen: the type of something within reach whose changes would go unnoticed, if there is one.
    """

    def __init__(self, roots: Iterable[Any], closures: bool = False) -> None:
        self.unseen: str | None = None
        self._closures = closures
        self._saved: list[tuple[_Container, list[Any]]] = []
        waiting = collections.deque(roots)
        seen: dict[int, Any] = {}
        while waiting:
            x = waiting.popleft()
            if len(seen) > _MOST_OBJECTS:
                self.unseen = "very large object"
                break
            if id(x) not in seen:
                seen[id(x)] = x
                waiting += self._visit(x)

    def changed(self) -> bool:
        return any(_differs(place, saved) for place, saved in self._saved)

    def restore(self) -> None:
        for place, saved in self._saved:
            if _differs(place, saved):
                place.write(saved)

    def _save(self, place: _Container) -> list[Any]:
        self._saved.append((place, place.read()))
        return self._saved[-1][1]

    def _visit(self, x: Any) -> Iterable[Any]:
        """Saves `x` if it is mutable, and returns what it holds."""
        if isinstance(x, (str, bytes, int, float, enum.Enum, type, types.ModuleType, jax.Array)):
            return ()
        if isinstance(x, (tuple, frozenset)):
            return x
        if isinstance(x, functools.partial):
            return (x.func, *x.args, *x.keywords.values())
        if isinstance(x, (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)):
            return (x.__self__, getattr(x, "__func__", None))
        if isinstance(x, types.FunctionType):
            return self._visit_function(x) if self._closures else ()
        if isinstance(x, np.ndarray) and x.nbytes <= _MOST_COPIED_BYTES and not x.dtype.hasobject:
            self._save(_array(x))
            return ()
        if place := _container(x):
            return self._save(place)
        if isinstance(x, (*STREAMS, np.ndarray)):
            self.unseen = type(x).__name__
            return ()
        if _is_sealed(x):
            return [inspect.getattr_static(x, "__wrapped__", None)] if self._closures else ()
        if not hasattr(x, "__dict__"):
            self.unseen = type(x).__name__
            return ()
        return (vars(x), *(vars(type(x)).values() if self._closures else ()))

    def _visit_function(self, fn: types.FunctionType) -> list[Any]:
        held = [fn.__defaults__, fn.__kwdefaults__]
        for cell in fn.__closure__ or ():
            held += self._save(_cell(cell))
        if (fn.__globals__.get("__name__") or "").partition(".")[0] not in (
            *FRAMEWORKS,
            *sys.stdlib_module_names,
        ):
            held += self._save(_entries(fn.__globals__, _names(fn.__code__)))
        return held


def _differs(place: _Container, saved: list[Any]) -> bool:
    now = place.read()
    return len(now) != len(saved) or not all(map(place.same, now, saved))


def _is_sealed(x: Any) -> bool:
    """Tells the objects that count as one value: a library's, and those that hash by their content."""
    flax = nnx.imported()
    if isinstance(x, _OPEN_STANDARD_TYPES) or (flax and isinstance(x, flax.Pytree)):
        return False
    package = type(x).__module__.partition(".")[0]
    if package in FRAMEWORKS or (package in sys.stdlib_module_names and package != "__main__"):
        return True
    if (linen := sys.modules.get("flax.linen")) and isinstance(x, linen.Module):
        return True
    return type(x).__hash__ not in (None, object.__hash__) and not dataclasses.is_dataclass(x)


def _container(x: Any) -> _Container | None:
    def refill(add: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda items: (x.clear(), add(items))

    if isinstance(x, dict):
        write = refill(lambda items: x.update(zip(items[::2], items[1::2], strict=True)))
        return _Container(lambda: [part for item in x.items() for part in item], write)
    if isinstance(x, (list, collections.deque, set)):
        return _Container(lambda: list(x), refill(x.update if isinstance(x, set) else x.extend))
    if (flax := nnx.imported()) and isinstance(x, flax.Variable):
        return _Container(lambda: [x.get_raw_value()], lambda items: x.set_raw_value(items[0]))
    if dataclasses.is_dataclass(x) and not hasattr(x, "__dict__"):
        names = [field.name for field in dataclasses.fields(x)]

        def write_fields(items: list[Any]) -> None:
            for name, item in zip(names, items, strict=True):
                object.__setattr__(x, name, item)

        return _Container(lambda: [getattr(x, name) for name in names], write_fields)
    return None


def _array(x: np.ndarray) -> _Container:
    return _Container(
        lambda: [x.copy()], lambda items: np.copyto(x, items[0]), lambda a, b: a.tobytes() == b.tobytes()
    )


def _cell(cell: types.CellType) -> _Container:
    def read() -> list[Any]:
        try:
            return [cell.cell_contents]
        except ValueError:  # It is not yet assigned.
            return []

    return _Container(read, lambda items: setattr(cell, "cell_contents", *items) if items else None)


def _entries(namespace: dict[str, Any], names: list[str]) -> _Container:
    names = [name for name in names if name in namespace]
    return _Container(
        lambda: [namespace.get(name, _MISSING) for name in names],
        lambda items: namespace.update(zip(names, items, strict=True)),
    )


def _names(code: types.CodeType) -> list[str]:
    inner = [const for const in code.co_consts if isinstance(const, types.CodeType)]
    return [*code.co_names, *(name for const in inner for name in _names(const))]


def holds_tracer(root: Any) -> bool:
    """Tells whether an object that is no pytree has caught a traced value."""
    return any(isinstance(x, jax.core.Tracer) for _, x in hidden_leaves(root))


def hidden_leaves(x: Any, path: str = "", depth: int = 4) -> Iterator[tuple[str, Any]]:
    """Yields a pytree leaf, or the attributes of one that is an ordinary object, with their paths."""
    if dataclasses.is_dataclass(x) and not isinstance(x, type):
        attributes = {field.name: getattr(x, field.name) for field in dataclasses.fields(x)}
    elif hasattr(x, "__dict__") and not (callable(x) or isinstance(x, jax.Array) or _is_sealed(x)):
        attributes = vars(x)
    else:
        yield path, x
        return
    for name, leaf in named_leaves(attributes, path) if depth else ():
        yield from hidden_leaves(leaf, name, depth - 1)
