"""Where a node came from: its stack, the user's line in it, and its scope."""

from __future__ import annotations

import functools
import inspect
import itertools
import os
import pathlib
import sys
import sysconfig
import types
from collections.abc import Sequence
from typing import NamedTuple

import jax

from stablenum import _compat
from stablenum._jaxpr.nodes import Node

FRAMEWORKS = ("jax", "jaxlib", "flax", "optax", "chex", "numpy", "stablenum")
MODULE_SCOPE = "module:"  # Starts a named scope that holds a whole module path.
_STANDARD_LIBRARY = sysconfig.get_paths()["stdlib"] + os.sep
_REMAT_SCOPES = (_compat.REMAT_SCOPE, _compat.RECOMPUTED_SCOPE)
_OUR_MACHINERY = tuple(
    f"stablenum.{name}"
    for name in ("_jaxpr", "_step", "_guard", "_replay", "_stabilize", "_keras", "keras", "_run", "__main__")
)
# These only call a layer, a loss or a function of JAX.
_KERAS_MACHINERY = tuple(
    f"keras.src.{name}"
    for name in (
        *("trainers", "utils.traceback_utils", "layers.layer", "models.functional", "models.sequential"),
        *("ops.operation", "ops.function", "ops.core", "ops.numpy", "backend.common", "backend.jax.trainer"),
        *("backend.jax.sparse", "backend.jax.ops.core", "backend.jax.ops.numpy"),
        *("backend.jax.core", "backend.jax.numpy"),  # The last two, before Keras 3.16.
    )
)
_KERAS_OPERATIONS = ("keras.src.ops", "keras.src.backend")


class Frame(NamedTuple):
    """One level of a call stack. Pickles of 0.1 look for it in this module."""

    file: str
    line: int
    function: str


@functools.cache
def module_of(file: str) -> str | None:
    """Returns the dotted module of a file in an installed package, or None for the user's own file."""
    path = pathlib.PurePath(file)
    for name in (*FRAMEWORKS, "keras"):  # They may be installed from a checkout.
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
    others = (*_OUR_MACHINERY, *_KERAS_MACHINERY, "python", "jaxtyping")
    return _compat.is_tracing_module(module) or module.startswith(others)


def codes(node: Node) -> list[tuple[types.CodeType, int]]:
    """Returns the code and the instruction of each frame of the node's equation, innermost first."""
    traceback = node.eqn.source_info.traceback
    found = list(zip(*traceback.raw_frames(), strict=True)) if traceback else []
    if (
        node.parent
        and node.parent.name == "jit"
        and _is_jax(node.parent.bodies[0].jaxpr.debug_info.func_filename)
    ):
        # A function of JAX that was first traced while a jaxpr was being evaluated has the frames of that
        # jaxpr's equation, and JAX caches them for every later caller.
        files = (code.co_filename for code, _ in reversed(found) if not is_machinery(code.co_filename))
        return found if _is_jax(next(files, jax.__file__)) else []
    return found


@functools.cache
def _is_jax(file: str | None) -> bool:
    return file is not None and (module_of(file) or "").startswith("jax.")


def own_frames(node: Node) -> list[Frame]:
    """Returns the frames of the node's equation, innermost first. They end where its jaxpr began."""
    traceback = node.eqn.source_info.traceback
    return [
        Frame(c.co_filename, traceback.code_addr2line(c, address), c.co_qualname)
        for c, address in codes(node)
    ]


def frames_outside_jax(node: Node) -> tuple[tuple[types.CodeType, int], ...]:
    """Returns what tells one call of JAX from another. An equation and its derivative share it."""
    return tuple(frame for frame in codes(node) if not _is_jax(frame[0].co_filename))


def is_called_by_user(node: Node) -> bool:
    return any(module_of(code.co_filename) is None for code, _ in codes(node))


def is_in_users_rule(node: Node | None) -> bool:
    """Tells whether a backward node is part of a `custom_jvp` or `custom_vjp` rule that the user wrote."""
    levels = [own_frames(level) for level in (node.lineage() if node else ())]
    for number, frames in enumerate(levels):
        for depth, frame in enumerate(frames):
            calls_rule = _compat.calls_derivative_rule(
                module_of(frame.file), frame.function.rpartition(".")[2]
            )
            # The user's frames at an inner level are those of a body that JAX's own rule differentiates.
            if calls_rule and None in map(package_of, frames[:depth]):
                return True
            if _compat.is_custom_vjp_frame(frame.function):  # A backward rule has the frames of its call.
                outer = itertools.chain(frames[depth:], *levels[number + 1 :])
                caller = next((f for f in outer if not is_machinery(f.file)), None)
                return caller is not None and package_of(caller) is None
    return False


def is_inside_jax_function(node: Node) -> bool:
    """Tells whether a function of JAX made the node as one step of several, and not as all that it does."""
    modules = (module_of(frame.file) or "" for frame in reversed(stack(node)))
    return not all(map(_compat.is_elementary, itertools.takewhile(lambda m: m.startswith("jax."), modules)))


def is_in_safe_function(node: Node | None) -> bool:
    modules = (module_of(frame.file) or "" for frame in stack(node))
    return any(module.startswith("stablenum.") and "_optax" not in module for module in modules)


def stack(node: Node | None) -> list[Frame]:
    """Returns the whole call stack, outermost first, without machinery and the libraries' decorators."""
    frames: list[Frame] = []
    wraps_library = False
    for level in node.lineage() if node else ():
        for frame, (code, _) in zip(own_frames(level), codes(level), strict=True):
            package = package_of(frame)
            if not is_machinery(frame.file) and not (wraps_library and package and _forwards(code)):
                frames.append(frame)
                wraps_library |= package != "jax"
    return frames[::-1]


def _forwards(code: types.CodeType) -> bool:
    """Tells a closure that takes any arguments, which is what a decorator returns."""
    return bool(code.co_freevars and code.co_flags & inspect.CO_VARARGS and code.co_argcount <= 1)


def user_depth(frames: Sequence[Frame]) -> int | None:
    """Returns the position of the innermost frame that the user wrote.

    If all frames are in installed packages, the user's is the outermost that is no framework. In Keras it is
    the layer's, the loss's or the optimizer's, and not that of the operation which they call.
    """
    packages = [
        "jax" if (module_of(frame.file) or "").startswith(_KERAS_OPERATIONS) else package_of(frame)
        for frame in frames
    ]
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
            elif name.startswith("stablenum_"):  # The user knows none of our own scopes.
                continue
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
