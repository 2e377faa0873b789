"""The stages from `Guard.trace` to an executable, which is guarded as well."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax

from stablenum import _compat
from stablenum._guard.plan import Plan
from stablenum._guard.runner import Runner
from stablenum._guard.settings import Settings
from stablenum._step.flatten import Inputs
from stablenum._step.step import Step, Untraceable


class Stage:
    """JAX's `Traced` or `Lowered`, except that what it compiles to is guarded."""

    def __init__(self, stage: Any, finish: Callable[[Any, Mapping[str, Any]], Any]) -> None:
        self._stage, self._finish = stage, finish

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stage"), name)

    def lower(self, **options: Any) -> Stage:
        return Stage(self._stage.lower(**options), self._finish)

    def compile(self, compiler_options: Mapping[str, Any] | None = None, **options: Any) -> Any:
        given = [compiler_options] if compiler_options else []  # Equinox's takes none.
        return self._finish(self._stage.compile(*given, **options), compiler_options or {})


class LoweredCall:
    """The call that a step was lowered for. An executable takes it less its static arguments."""

    def __init__(self, step: Step, inputs: Inputs) -> None:
        self._step = step
        args, kwargs = inputs
        numbers, names = _compat.static_arguments(step.fn)
        self._args = {i % len(args): args[i] for i in numbers if -len(args) <= i < len(args)}
        self._kwargs = {name: x for name, x in kwargs.items() if name in names}
        # The trace is taken now, as the step's cache may be gone by the time that the executable runs.
        self._traced = None
        with contextlib.suppress(Untraceable):
            flat = step.flatten(inputs)
            self._traced = flat.layout, step.trace(flat.layout, flat.arrays)

    def complete(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
        """Returns the step's arguments for a call of the executable."""
        whole = list(args)
        for i in sorted(self._args):
            whole.insert(i, self._args[i])
        return tuple(whole), self._kwargs | kwargs

    def runner(self, compiled: Any, options: Mapping[str, Any], settings: Settings) -> Runner:
        def executable(*args: Any, **kwargs: Any) -> Any:
            dynamic = [x for i, x in enumerate(args) if i not in self._args]
            return compiled(*dynamic, **{name: x for name, x in kwargs.items() if name not in self._kwargs})

        runner = Runner(self._step, settings, executable)
        if self._traced:
            layout, traced = self._traced
            placement = traced.placement
            placement = dataclasses.replace(
                placement, compiler_options={**placement.compiler_options, **options}
            )
            if _compat.is_jit(self._step.fn):
                formats = jax.tree.leaves(compiled.input_formats), jax.tree.leaves(compiled.output_formats)
                inputs = tuple(x if x.sharding else None for x in formats[0])
                placement = dataclasses.replace(placement, inputs=inputs, outputs=tuple(formats[1]))
            runner.pinned[layout] = Plan(traced.placed(placement), self._step.watch(layout))
        return runner
