"""The type of each field of a manifest. `check_json` holds a manifest to these before anything reads it."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias, TypedDict

Tree: TypeAlias = "bool | int | float | str | TreeEntry | None"


class _HasKind(TypedDict):
    kind: Literal[
        "array",
        "complex",
        "dict",
        "enum",
        "float",
        "leaf",
        "list",
        "namedtuple",
        "node",
        "OrderedDict",
        "tuple",
    ]


class TreeEntry(_HasKind, total=False):
    """One node or leaf of the inputs. Its kind decides which keys it has."""

    # Containers and classes.
    items: list[Tree]
    keys: list[Tree]
    fields: list[str]
    module: str
    name: str  # For an array, what the report calls it.
    member: str | None
    hex: str
    text: str | bool  # The digits of a number, or whether an array of objects has NumPy's string dtype.
    # Arrays.
    path: str
    numpy: bool
    scalar: bool
    weak: bool
    dtype: str
    shape: list[int]
    prng: str
    key: str
    npy: str
    objects: TreeEntry
    strings: Any  # Nested lists, from release 0.1. They are checked as they are read.


class Run(TypedDict):
    step_name: str
    options: dict[str, Any]
    versions: dict[str, str]
    jax_options: dict[str, Any]
    devices: dict[str, int]
    processes: int
    meshes: list[dict[str, int]]


class _SinceFirstRelease(TypedDict):
    inputs: TreeEntry | None
    paths: list[str]
    checksums: dict[str, int]


class Manifest(_SinceFirstRelease, total=False):
    about: Run
    first_report: dict[str, Any]
    raw_arrays: bool
