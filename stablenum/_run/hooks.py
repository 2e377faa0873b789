"""Replaces the functions that compile, as soon as the program has imported them.

This is the only place where stablenum patches another library, and only in the process of `stablenum run`.
"""

from __future__ import annotations

import functools
import importlib
import importlib.abc
import importlib.machinery
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

from stablenum._run.totals import Totals

# The jitted functions that these make are ours, or the inside of an `nnx.jit` that is watched as a whole.
_NOT_WATCHED = ("stablenum.", "flax.nnx.transforms.compilation", "jax.")


def install(totals: Totals) -> None:
    patches = {"jax": _patch_jax, "flax.nnx": _patch_nnx}
    sys.meta_path.insert(0, _AfterImport({name: functools.partial(p, totals) for name, p in patches.items()}))


class _AfterImport(importlib.abc.MetaPathFinder):
    """Calls a function with each of some modules, once that has been imported and before anyone uses it."""

    def __init__(self, patches: dict[str, Callable[[types.ModuleType], None]]) -> None:
        self._patches = patches

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self._patches:
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        if (spec := next(filter(None, others), None)) is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_patch(module: types.ModuleType) -> None:
            execute(module)
            self._patches[name](module)

        spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


def _patch_jax(totals: Totals, jax: Any) -> None:
    jit, primitives = jax.jit, importlib.import_module("jax.extend.core.primitives")
    jax.jit, jax.pmap = _watching(totals, jit), _watching(totals, jax.pmap)
    # A loop outside `jit`, such as `fori_loop` or `lax.map`, ends in one of these.
    for primitive in (primitives.scan_p, primitives.while_p):
        primitive.def_impl(_watching_loops(totals, primitive, jit))


def _patch_nnx(totals: Totals, nnx: Any) -> None:
    nnx.jit = _watching(totals, nnx.jit)


def _caller(depth: int) -> str:
    return sys._getframe(depth + 1).f_globals.get("__name__") or ""


def _watching(totals: Totals, transform: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(transform)
    def watching(*args: Any, **options: Any) -> Any:
        made = transform(*args, **options)
        if _caller(1).startswith(_NOT_WATCHED):
            return made
        # With options alone, it has returned a decorator.
        return Watched(totals, made) if hasattr(made, "lower") else _watching(totals, made)

    return watching


def _watching_loops(totals: Totals, primitive: Any, jit: Callable[..., Any]) -> Callable[..., Any]:
    plain = primitive.impl

    @functools.lru_cache(maxsize=64)
    def watched(params: tuple[tuple[str, Any], ...]) -> Watched:
        def loop(*operands: Any) -> Any:
            return primitive.bind(*operands, **dict(params))

        loop.__qualname__ = loop.__name__ = primitive.name
        return Watched(totals, jit(loop))

    def run(*operands: Any, **params: Any) -> Any:
        from jax.extend import source_info_util

        # Under `grad` or `vmap`, a loop runs here too, but it is only a part of what the user called.
        if any(
            mark in str(source_info_util.current_name_stack()) for mark in ("jvp(", "transpose(", "vmap(")
        ):
            return plain(*operands, **params)
        return watched(tuple(params.items())).call(operands, {}, lambda: plain(*operands, **params))

    return run


class Watched:
    """Stands in for a compiled function, and has its attributes."""

    def __init__(self, totals: Totals, compiled: Any, lowered_for: Any = None) -> None:
        functools.update_wrapper(self, compiled, updated=())
        self.__wrapped__ = getattr(compiled, "__wrapped__", compiled)
        self._totals, self._compiled, self._lowered_for = totals, compiled, lowered_for
        self._session: Any = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _caller(1).startswith("stablenum."):  # The program guards this function by itself.
            return self._compiled(*args, **kwargs)
        return self.call(args, kwargs, functools.partial(self._compiled, *args, **kwargs))

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], plain: Callable[[], Any]) -> Any:
        from stablenum import _compat

        if _compat.is_under_a_trace():
            return plain()
        if self._session is None:
            from stablenum._run.session import Session

            self._session = Session(self._totals, self._compiled, self._lowered_for)
        return self._session.call(args, kwargs, plain)

    def lower(self, *args: Any, **kwargs: Any) -> Any:
        return self._staged(self._compiled.lower(*args, **kwargs), (args, kwargs))

    def trace(self, *args: Any, **kwargs: Any) -> Any:
        return self._staged(self._compiled.trace(*args, **kwargs), (args, kwargs))

    def _staged(self, stage: Any, inputs: Any) -> Any:
        """Has the executable that is compiled from `stage` watched too."""
        from stablenum._guard.ahead_of_time import Stage

        def watched(executable: Any, options: Any) -> Watched:
            return Watched(self._totals, executable, (self._compiled, inputs, options))

        return stage if _caller(2).startswith(_NOT_WATCHED) else Stage(stage, watched)

    @property
    def jitted_fn(self) -> Any:
        """Where `guard` looks for the static arguments of a wrapper."""
        return getattr(self._compiled, "jitted_fn", self._compiled)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_compiled"), name)

    def __repr__(self) -> str:
        return repr(self._compiled)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._compiled.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> Watched:
        return self
