"""Copies a step so that it runs edited functions, and leaves every object of the user's as it is.

Only what leads from the step to an edited function is copied: say a jitted function, its globals, the model
that it names and that model's class. All else is shared with the user's program.
"""

from __future__ import annotations

import collections
import functools
import importlib
import sys
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax

from stablenum import _compat
from stablenum._jaxpr.source import module_of
from stablenum._patch.drafts import Draft
from stablenum._stabilize import stabilize

# A container with more is data. A step can reach a whole dataset, but never a function through one.
_MOST_ITEMS = 10_000
_PLAIN = (str, bytes, int, float, complex, types.NoneType, jax.Array, types.CodeType)
_WRITTEN_IN_PYTHON = 1 << 9  # The flag of a class whose instances `object.__new__` can make.
_COPIED_BUILTINS = (object, functools.partial, types.SimpleNamespace)


def with_edits(root: Any, drafts: Mapping[str, Draft], files: Collection[str]) -> Any:
    """Returns a copy of `root`. `files` are those whose code the step has run."""
    # The globals of a library lead to its own functions and registries, and not to the user's.
    edited = {(module_of(path) or "").partition(".")[0] for path in drafts}
    searched = {file for file in files if (module_of(file) or "").partition(".")[0] in edited}
    return _Copier(root, drafts, searched).copy(root)


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _global_names(inner) if isinstance(inner, types.CodeType) else ()


def _attributes(x: Any) -> dict[str, Any]:
    """Reads an object's dictionary and slots, and runs no code of its class."""
    slots = (
        slot
        for cls in type(x).__mro__
        for slot in vars(cls).values()
        if isinstance(slot, types.MemberDescriptorType)
    )
    found = {}
    for slot in slots:
        try:
            found[slot.__name__] = slot.__get__(x)
        except AttributeError:  # It is empty.
            continue
    try:
        return {**found, **object.__getattribute__(x, "__dict__")}
    except AttributeError:
        return found


class _Copier:
    def __init__(self, root: Any, drafts: Mapping[str, Draft], files: Collection[str]) -> None:
        self._drafts, self._files = drafts, files
        self._parts: dict[int, dict[Any, Any]] = {}
        self._copies: dict[int, Any] = {}
        holders, edited, waiting = collections.defaultdict(list), [], [root]
        while waiting:
            x = waiting.pop()
            if id(x) not in self._parts:
                self._parts[id(x)] = parts = self._parts_of(x)
                edited += [id(x)] if type(x) is types.FunctionType and self._edited_code(x) else []
                for part in parts.values():
                    if not issubclass(type(part), _PLAIN):
                        holders[id(part)].append(id(x))
                        waiting.append(part)
        self._to_copy: set[int] = set()
        while edited:
            if (each := edited.pop()) not in self._to_copy:
                self._to_copy.add(each)
                edited += holders[each]

    def _edited_code(self, fn: types.FunctionType) -> types.CodeType | None:
        draft = self._drafts.get(fn.__code__.co_filename)
        return draft.edited_code(fn.__code__) if draft else None

    def _is_searched(self, file: str | None) -> bool:
        return file is not None and (module_of(file) is None or file in self._files)

    def _parts_of(self, x: Any) -> dict[Any, Any]:
        kind = type(x)
        if kind is types.FunctionType:
            names = _global_names(x.__code__) if self._is_searched(x.__code__.co_filename) else ()
            cells = {("cell", i): cell for i, cell in enumerate(x.__closure__ or ())}
            if "__class__" in x.__code__.co_freevars:  # `super()` must skip the class that we subclass.
                del cells["cell", x.__code__.co_freevars.index("__class__")]
            found = {("global", name): x.__globals__[name] for name in names if name in x.__globals__}
            return (
                found
                | cells
                | {name: getattr(x, name) for name in ("__defaults__", "__kwdefaults__", "__dict__")}
            )
        if kind is types.CellType:
            return {} if x == types.CellType() else {"contents": x.cell_contents}
        if kind is types.MethodType:
            return {"function": x.__func__, "self": x.__self__}
        if kind in (staticmethod, classmethod, property):
            return {"function": x.fget if kind is property else x.__func__}
        if issubclass(kind, types.ModuleType):
            is_package = any(file.startswith(tuple(vars(x).get("__path__", ()))) for file in self._drafts)
            return dict(vars(x)) if is_package or self._is_searched(vars(x).get("__file__")) else {}
        if issubclass(kind, type):
            return self._methods(x)
        if issubclass(kind, (list, tuple, dict)) and len(x) <= _MOST_ITEMS:
            items = dict.items(x) if issubclass(kind, dict) else enumerate(x)
            return {"class": kind} | {("item", key): value for key, value in items}
        if _compat.is_jit(x) or kind is _CACHED:
            return {"function": x.__wrapped__}
        if not all(base.__flags__ & _WRITTEN_IN_PYTHON or base in _COPIED_BUILTINS for base in kind.__mro__):
            return {}
        return {"class": kind} | {("attribute", name): value for name, value in _attributes(x).items()}

    def _methods(self, cls: type) -> dict[Any, Any]:
        def file_of(base: type) -> str | None:
            module = sys.modules.get(base.__module__) if base.__module__ != "__main__" else None
            return vars(module).get("__file__") if module else "<script>"

        searched = [base for base in reversed(cls.__mro__) if self._is_searched(file_of(base))]
        return {name: x for base in searched for name, x in vars(base).items() if x is _inherited(cls, name)}

    def copy(self, x: Any) -> Any:
        if id(x) not in self._to_copy:
            return x
        if id(x) not in self._copies:
            self._copies[id(x)] = self._copy(x)
        return self._copies[id(x)]

    def _changed(self, x: Any) -> Iterator[tuple[Any, Any]]:
        return (
            (key, self.copy(part))
            for key, part in list(self._parts[id(x)].items())
            if id(part) in self._to_copy
        )

    def _copy(self, x: Any) -> Any:
        """What can be part of a cycle is noted in `_copies` while it is empty, and filled afterwards."""
        kind, parts = type(x), self._parts[id(x)]
        if kind is types.FunctionType:
            return self._function(x)
        if kind is types.MethodType:
            return kind(self.copy(x.__func__), self.copy(x.__self__))
        if _compat.is_jit(x):
            numbers, names = _compat.static_arguments(x)
            return jax.jit(self.copy(x.__wrapped__), static_argnums=numbers, static_argnames=names)
        if "function" in parts and not issubclass(kind, (type, types.ModuleType)):
            return self.copy(x.__wrapped__) if kind is _CACHED else kind(self.copy(parts["function"]))
        if issubclass(kind, type):
            return self._class(x)
        if issubclass(kind, types.ModuleType):
            self._copies[id(x)] = module = types.ModuleType(x.__name__)
            vars(module).update(vars(x))
            vars(module).update(self._changed(x))
            return module
        cls = self.copy(kind)
        if issubclass(kind, tuple):
            return tuple.__new__(cls, map(self.copy, x))
        if issubclass(kind, functools.partial):
            return cls(self.copy(x.func), *self.copy(x.args), **self.copy(x.keywords))
        base: Any = next(
            (base for base in (list, dict, types.SimpleNamespace) if issubclass(kind, base)), object
        )
        new = self._copies[id(x)] = self._copies.get(id(x)) or base.__new__(cls)
        if base not in (list, dict):
            for name, value in _attributes(x).items():
                object.__setattr__(new, name, self.copy(value))
        elif base is list:
            new[:] = map(self.copy, x)
        else:
            new.update({key: self.copy(value) for key, value in list(x.items())})
        return new

    def _function(self, fn: types.FunctionType) -> Callable[..., Any]:
        code, draft = self._edited_code(fn) or fn.__code__, self._drafts.get(fn.__code__.co_filename)
        modules = {name: importlib.import_module(module) for name, module in (draft.modules if draft else ())}
        old = dict(zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True))
        cells = {name: types.CellType(module) for name, module in modules.items()} | old
        unfilled = [
            cell for cell in old.values() if id(cell) in self._to_copy and id(cell) not in self._copies
        ]
        self._copies |= {id(cell): types.CellType() for cell in unfilled}
        # What the step prints as it is traced, it has printed once already.
        names = {"print": lambda *_, **__: None} | modules | fn.__globals__
        new = types.FunctionType(
            code, names, fn.__name__, None, tuple(self.copy(cells[x]) for x in code.co_freevars)
        )
        new.__qualname__, new.__module__, new.__annotations__ = (
            fn.__qualname__,
            fn.__module__,
            fn.__annotations__,
        )
        is_stabilized = draft and draft.key_of(fn.__code__) in draft.stabilized
        self._copies[id(fn)] = stabilize(new) if is_stabilized else new
        for name in ("__defaults__", "__kwdefaults__", "__dict__"):
            setattr(new, name, self.copy(getattr(fn, name)))
        for cell in unfilled:
            self._copies[id(cell)].cell_contents = self.copy(cell.cell_contents)
        names.update((key[1], value) for key, value in self._changed(fn) if key[0] == "global")
        return self._copies[id(fn)]

    def _class(self, cls: type) -> type:
        """A subclass, so that Flax and Equinox register it as they did its parent."""
        namespace = {name: getattr(cls, name) for name in ("__module__", "__qualname__")}
        self._copies[id(cls)] = new = types.new_class(
            cls.__name__, (cls,), exec_body=lambda x: x.update(namespace)
        )
        for name, value in self._changed(cls):
            type.__setattr__(new, name, value)
        return new


def _inherited(cls: type, name: str) -> Any:
    return next(vars(base)[name] for base in cls.__mro__ if name in vars(base))


_CACHED = type(functools.cache(len))
