"""Decides, once per kind of call, which leaves of the arguments are traced and which are static."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import chex
import jax
import numpy as np

from stablenum import _calls
from stablenum._calls import Arguments, Layout
from stablenum._checker import captured
from stablenum._checker.program import tracing


class Untraceable(Exception):
    """The step cannot be traced. The cause is the error that tracing gave."""


class Planner:
    """Flattens the calls of one step.

    A jitted function does not reveal its static arguments. So numbers are traced where the step lets
    them be, lest each new learning rate compile it again, and all other non-arrays are static.
    """

    def __init__(self, step: Callable[..., Any]) -> None:
        # NNX objects that a partial or a method holds are changed by the step, so they become arguments.
        self.step, self._args, self._kwargs = captured.unbind(step)
        self._tracing = tracing(self.step)
        self._plans: dict[Any, list[int]] = {}
        self._latest: tuple[Any, tuple[type, ...], list[int]] | None = None
        self._with_objects = False
        self._asserts_values = False

    @property
    def filters(self) -> bool:
        """Whether the step is Equinox's `filter_jit`, for which every Python number is static."""
        return type(getattr(self.step, "func", self.step)).__module__.startswith("equinox._jit")

    def flatten(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Layout, list[Any], dict[int, Any]]:
        """Returns the layout, the traced leaves and the live NNX objects of a call."""
        args, kwargs = (*self._args, *args), self._kwargs | kwargs
        arguments, objects = (
            _calls.gather(args, kwargs) if self._with_objects else (Arguments(args, kwargs), {})
        )
        if self._latest:  # Most calls are like the one before, and checking that is faster than flattening.
            treedef, types, positions = self._latest
            with contextlib.suppress(ValueError, TypeError):
                if tuple(map(type, leaves := treedef.flatten_up_to(arguments))) == types:
                    return *_calls.separate(leaves, treedef, positions), objects
        leaves, treedef = jax.tree.flatten(arguments)
        kind = treedef, tuple(map(type, leaves))
        if (static := self._plans.get(kind)) is None:
            if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
                raise inside_transformation()
            if not self._with_objects and _calls.holds_objects((args, kwargs)):
                self._with_objects = True
                return self.flatten(args[len(self._args) :], kwargs)
            static = self._plans[kind] = self._plan(arguments, leaves, treedef)
        self._latest = (*kind, static)
        return *_calls.separate(leaves, treedef, static), objects

    def inputs(self, layout: Layout, arrays: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Returns a call's `(args, kwargs)` as its caller passed them."""
        args, kwargs, _ = layout.fill(arrays).restore()
        return tuple(args[len(self._args) :]), kwargs

    def trace(self, layout: Layout, arrays: list[Any]) -> Any:
        try:
            if not self._asserts_values:
                return self._trace(layout, arrays)
            # Chex lets value assertions be traced only while a chexified function is running.
            traces = []
            chex.chexify(lambda: traces.append(self._trace(layout, arrays)), async_check=False)()
            return traces[0]
        except Exception as error:
            if self._asserts_values or "Value assertions can only be called" not in str(error):
                raise Untraceable from error
            self._asserts_values = True
            return self.trace(layout, arrays)

    def _trace(self, layout: Layout, arrays: list[Any]) -> Any:
        with captured.kept_whole(self.step, layout.static):
            return self._tracing.trace(layout, arrays)

    def _plan(self, arguments: Arguments, leaves: list[Any], treedef: Any) -> list[int]:
        numbers = (np.number,) if self.filters else (int, float, complex, np.number)
        doubtful = {
            i
            for i, x in enumerate(leaves)
            if isinstance(x, numbers)
            and type(x).__module__ in ("builtins", "numpy")
            and not isinstance(x, bool)
        }
        static = {i for i, x in enumerate(leaves) if i not in doubtful and not _calls.is_traceable(x)}

        def works(positions: set[int]) -> bool:
            try:
                self.trace(*_calls.separate(leaves, treedef, sorted(positions)))
            except Untraceable:
                return False
            return True

        if not doubtful or works(static):
            return sorted(static)
        static |= doubtful
        if works(static):
            start = 0
            for argument in (*arguments.args, *(arguments.kwargs[name] for name in sorted(arguments.kwargs))):
                span = range(start, start := start + len(jax.tree.leaves(argument)))
                if (freed := doubtful.intersection(span)) and freed != doubtful and works(static - freed):
                    static -= freed
        return sorted(static)


def inside_transformation() -> TypeError:
    return TypeError(
        "`guard` and `diagnose` read their results on the host, so they cannot run inside jax.jit, grad, "
        "vmap or scan. Put `guard` outermost, as in sn.guard(jax.jit(step)), or use the pure form:\n"
        "    status, out = jax.jit(sn.checked(step))(*args)\n"
        "    status.throw()"
    )
