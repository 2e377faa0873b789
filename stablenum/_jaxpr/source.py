"""Where a node came from: its stack, the user's line in it, and its scope."""

from __future__ import annotations

import functools
import os
import pathlib
import sys
import sysconfig
from collections.abc import Sequence
from typing import NamedTuple

from stablenum import _compat
from stablenum._jaxpr.nodes import Node

FRAMEWORKS = ("jax", "jaxlib", "flax", "optax", "chex", "numpy", "stablenum")
MODULE_SCOPE = "module:"  # Starts a named scope that holds a whole module path.
_STANDARD_LIBRARY = sysconfig.get_paths()["stdlib"] + os.sep
_REMAT_SCOPES = (_compat.REMAT_SCOPE, _compat.RECOMPUTED_SCOPE)
_OUR_MACHINERY = tuple(f"stablenum.{name}" for name in ("_jaxpr", "_step", "_guard", "_replay", "_stabilize"))


class Frame(NamedTuple):
    """One level of a call stack. Pickles of 0.1 look for it in this module."""

    file: str
    line: int
    function: str


@functools.cache
def module_of(file: str) -> str | None:
    """Returns the dotted module of a file in an installed package, or None for the user's own file."""
    path = pathlib.PurePath(file)
    for name in FRAMEWORKS:  # They may be installed from a checkout.
        home = getattr(sys.modules.get(name), "__file__", None)
        if home and path.is_relative_to(root := pathlib.PurePath(home).parent):
            return ".".join((name, *path.relative_to(root).with_suffix("").parts))
    for depth in reversed(range(len(path.parts) - 1)):
        if path.parts[depth] in ("site-packages", "dist-packages"):
            return ".".join((*path.parts[depth + 1 : -1], path.stem))
    return "python" if file.startswith((_STANDARD_LIBRARY, "<frozen ")) else None


def package_of(frame: Frame) -> str | None:
    module = module_of(frame.file)
    return module and module.partition(".")[0]


@functools.cache
def is_machinery(file: str) -> bool:
    """Tells whether a file only traces, transforms or dispatches, and does no mathematics."""
    module = module_of(file) or ""
    return _compat.is_tracing_module(module) or module.startswith((*_OUR_MACHINERY, "python", "jaxtyping"))


def own_frames(node: Node) -> list[Frame]:
    """Returns the frames of the node's equation, innermost first. They end where its jaxpr began."""
    traceback = node.eqn.source_info.traceback
    if traceback is None:
        return []
    return [
        Frame(code.co_filename, traceback.code_addr2line(code, address), code.co_qualname)
        for code, address in zip(*traceback.raw_frames(), strict=True)
    ]


def is_called_by_user(node: Node) -> bool:
    traceback = node.eqn.source_info.traceback
    return traceback is not None and any(
        module_of(code.co_filename) is None for code in traceback.raw_frames()[0]
    )


def stack(node: Node | None) -> list[Frame]:
    """Returns the whole call stack without machinery, outermost first."""
    frames = [frame for level in (node.lineage() if node else ()) for frame in own_frames(level)]
    return [frame for frame in reversed(frames) if not is_machinery(frame.file)]


def user_depth(frames: Sequence[Frame]) -> int | None:
    """Returns the position of the innermost frame that the user wrote.

    If all frames are in installed packages, the user's is the outermost that is no framework.
    """
    packages = [package_of(frame) for frame in frames]
    candidates = [None, *(package for package in packages if package not in FRAMEWORKS)]
    for wanted in candidates:
        if wanted in packages:
            return len(packages) - 1 - packages[::-1].index(wanted)
    return None


def scope(node: Node | None) -> str:
    """Returns the path of modules and named scopes around the node."""
    names: list[str] = []
    for level in reversed(list(node.lineage() if node else ())):
        for name, is_transform in _compat.name_stack(level.eqn):
            if is_transform:
                continue
            if name.startswith(MODULE_SCOPE):
                names = [name.removeprefix(MODULE_SCOPE)]
            elif name not in _REMAT_SCOPES and "->" not in name:  # `einsum` names a scope for its formula.
                names.append(name)
    return "/".join(names)


def transformations(node: Node) -> list[str]:
    """Returns the names of the transformations around the equation in its own jaxpr."""
    return [name for name, is_transform in _compat.name_stack(node.eqn) if is_transform]


def written_by_library(node: Node | None, default: bool) -> bool:
    """Tells whether a library function, and not the user or an optimizer, wrote the node's constant.

    `default` stands where only `jax.numpy` or `jax.lax` is on the equation's own stack.
    """
    for frame in own_frames(node) if node else ():
        module = module_of(frame.file) or ""
        if is_machinery(frame.file) or _compat.passes_constants_on(module, frame.function):
            continue
        if package_of(frame) in (None, "optax", "flax", "optimistix", "jaxopt"):
            return False
        frames = stack(node)
        depth = user_depth(frames)
        return depth is None or package_of(frames[depth]) != package_of(frame)
    return default
