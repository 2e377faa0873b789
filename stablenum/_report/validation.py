"""Checks JSON from outside against the annotations of the class that it is about to become.

A field that is added to such a class is checked with no change here. In JSON a tuple is a list, a class is an
object with a key for each field, an enum is its value, a non-finite float is "nan", "inf" or "-inf", and a
complex number is an object with the keys `real` and `imag`.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
import reprlib
import sys
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict


class _Complex(TypedDict):
    real: float
    imag: float


class _WrongType(Exception):
    def __init__(self, problem: str) -> None:
        self.problem, self.path = problem, list[str | int]()


def check_json(data: object, annotation: Any, module: str) -> None:
    """Raises a TypeError that names the first field of the wrong type. Keys that no field has are ignored.

    Args:
      data: what `json.loads` returned.
      annotation: the type that it should describe.
      module: the name of a module that knows all names in the annotations.
    """
    try:
        _check(data, annotation, module)
    except _WrongType as wrong:
        raise TypeError(f"{'/'.join(map(str, wrong.path))!r} {wrong.problem}") from None


def _check(value: Any, annotation: Any, module: str) -> None:
    if annotation in (bool, int, float, str, types.NoneType):
        if _is_scalar(value, annotation):
            return
    elif annotation is Any:
        return
    elif annotation is complex:
        return _check(value, _Complex, module)
    elif (origin := typing.get_origin(annotation)) in (typing.Union, types.UnionType):
        return _check_union(value, typing.get_args(annotation), module)
    elif origin is Literal or isinstance(annotation, enum.EnumType):
        allowed = typing.get_args(annotation) or [member.value for member in annotation]
        if any(type(value) is type(x) and value == x for x in allowed):
            return
    elif origin in (tuple, list, Sequence) and isinstance(value, (list, tuple)):
        kinds = typing.get_args(annotation)
        kinds = kinds if origin is tuple and kinds[-1] is not ... else kinds[:1] * len(value)
        if len(kinds) == len(value):
            return _check_each(zip(range(len(value)), value, kinds, strict=True), module)
    elif origin in (dict, Mapping) and isinstance(value, dict):
        kind = typing.get_args(annotation)[1]  # In JSON every key is text.
        return _check_each(((key, item, kind) for key, item in value.items()), module)
    elif origin is None and isinstance(value, dict):
        fields, required = _fields(annotation, module)
        if missing := sorted(required - value.keys()):
            raise _WrongType(f"has no key {missing[0]!r}")
        return _check_each(((key, value[key], kind) for key, kind in fields.items() if key in value), module)
    raise _WrongType(f"should not be {reprlib.repr(value)}")


def _is_scalar(value: object, kind: type) -> bool:
    if kind is float:
        is_whole = type(value) is int and abs(value) <= sys.float_info.max
        return isinstance(value, float) or is_whole or value in ("nan", "inf", "-inf")
    return type(value) is int if kind is int else isinstance(value, kind)


def _check_each(items: Iterable[tuple[str | int, object, Any]], module: str) -> None:
    for key, value, annotation in items:
        try:
            _check(value, annotation, module)
        except _WrongType as wrong:
            wrong.path.insert(0, key)
            raise


def _check_union(value: object, annotations: Sequence[Any], module: str) -> None:
    problems = []
    for annotation in annotations:
        if typing.get_origin(annotation) is not Callable:
            try:
                return _check(value, annotation, module)
            except _WrongType as wrong:
                problems.append(wrong)
    raise max(problems, key=lambda wrong: len(wrong.path))  # The alternative that came closest.


@functools.cache
def _fields(cls: Any, module: str) -> tuple[dict[str, Any], frozenset[str]]:
    """Returns the type of each field, and the names of those that have no default."""
    names = vars(sys.modules[module])
    if typing.is_typeddict(cls):
        return typing.get_type_hints(cls, localns=names), cls.__required_keys__
    is_record = dataclasses.is_dataclass(cls) or issubclass(cls, tuple)
    hints = typing.get_type_hints(cls if is_record else cls.__init__, localns=names)
    parameters = inspect.signature(cls).parameters
    required = frozenset(name for name, found in parameters.items() if found.default is found.empty)
    return {name: hints[name] for name in parameters}, required
