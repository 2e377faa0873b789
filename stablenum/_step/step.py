"""The user's step: what kind it is, which leaves of a call are traced, and the trace itself."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import chex
import jax
import numpy as np
from jax.extend import core

from stablenum import _compat
from stablenum._marks import pinning_watches
from stablenum._step import flatten, nnx
from stablenum._step.flatten import Arguments, FlatCall, Inputs, Layout, Static
from stablenum._step.placement import Placement
from stablenum._step.policy import Policy
from stablenum._step.snapshot import STREAMS, Snapshot, holds_tracer
from stablenum._step.traced import TracedStep
from stablenum._text import summary

_GUARD_LESS = "Guard its jitted part instead, or start the program with `stablenum run`"


class Untraceable(Exception):
    """No trace would mean what the step means. The message gives the obstacle, and `advice` the way out."""

    def __init__(self, obstacle: str, advice: str = _GUARD_LESS) -> None:
        super().__init__(obstacle)
        self.advice = advice

    @property
    def note(self) -> str:
        return (
            "The step cannot be traced, so only what it returns is checked and no line can be named. "
            f"{self.advice}. It cannot be traced because {self}"
        )


class Step:
    """Flattens and traces the calls of one step.

    Attributes:
      fn: the step, less the partial or the method around it if what that holds must count as arguments.
      is_compiled: whether JAX compiles `fn` by itself, so that calling it is the way to run it.
      as_jit: `call_flat` of `fn`, jitted. It runs a plain function, and traces a wrapper from outside.
    """

    def __init__(self, step: Callable[..., Any], policy: Policy) -> None:
        if not callable(step):
            raise TypeError(f"Expected the step function, and got {type(step).__name__}. Pass it uncalled.")
        self.given = step
        self.fn, self._args, self._kwargs = _unbind(step)
        self.policy, self.is_compiled = policy, _is_compiled(self.fn)
        self._is_jit = _compat.is_jit(self.fn)
        self._static_numbers, self._static_names = _compat.static_arguments(self.fn)
        self.as_jit: Any = jax.jit(functools.partial(flatten.call_flat, self.fn), static_argnums=(0, 2))
        self._plans: dict[Any, list[int]] = {}
        self._latest: tuple[Any, tuple[type, ...], list[int]] | None = None
        self._with_objects = self._asserts_values = False

    # Calls.

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
        """Returns the arguments of `fn` for a call of the step."""
        return (*self._args, *args), self._kwargs | kwargs

    @property
    def name(self) -> str:
        return getattr(self.fn, "__qualname__", type(self.fn).__qualname__)

    def argument_names(self, count: int) -> list[str]:
        """Names the first positional arguments that the step's caller passes."""
        return flatten.argument_names(self.fn, len(self._args) + count)[len(self._args) :]

    def unbound(self) -> Step:
        """Returns the step that `fn` is by itself."""
        return Step(self.fn if self.is_compiled else jax.jit(self.fn), self.policy)

    def inputs(self, call: FlatCall) -> Inputs:
        """Returns a call's `(args, kwargs)` as they were passed, with copies of NNX objects and Refs."""
        arrays = [jax.new_ref(x) if i in call.refs else x for i, x in enumerate(call.arrays)]
        args, kwargs = call._replace(arrays=arrays).arguments().inputs()
        return args[len(self._args) :], kwargs

    def arguments(self, inputs: Inputs, with_objects: bool = True) -> tuple[Arguments, nnx.Objects | None]:
        args, kwargs = inputs
        if self._static_numbers or self._static_names:
            numbers = {i % len(args) for i in self._static_numbers if -len(args) <= i < len(args)}
            args = tuple(Static(x) if i in numbers else x for i, x in enumerate(args))
            kwargs = {name: Static(x) if name in self._static_names else x for name, x in kwargs.items()}
        # To `jax.jit` an NNX object is a pytree like any other, and it does not change it.
        if with_objects and not self._is_jit:
            return flatten.gather(args, kwargs)
        return Arguments(args, kwargs), None

    def flatten(self, inputs: Inputs) -> FlatCall:
        """Flattens the arguments of `fn`, for a call from the host."""
        arguments, objects = self.arguments(inputs, self._with_objects)
        if self._latest:  # Most calls are like the one before, and checking that is faster than flattening.
            treedef, types, positions = self._latest
            with contextlib.suppress(ValueError, TypeError):
                if tuple(map(type, leaves := treedef.flatten_up_to(arguments))) == types:
                    return FlatCall(*flatten.separate(leaves, treedef, positions), objects)
        leaves, treedef = jax.tree.flatten(arguments)
        kind = treedef, tuple(map(type, leaves))
        if (static := self._plans.get(kind)) is None:
            if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
                raise inside_transformation()
            if not self._with_objects and nnx.holds_objects(inputs):
                self._with_objects = True
                return self.flatten(inputs)
            static = self._plans[kind] = self._static_leaves(arguments, leaves, treedef)
        self._latest = (*kind, static)
        return FlatCall(*flatten.separate(leaves, treedef, static), objects)

    def flatten_pure(self, inputs: Inputs) -> FlatCall:
        """Flattens them for a call that may be inside a transformation, and is traced each time."""
        arguments, objects = self.arguments(inputs)
        dynamic = (lambda x: not isinstance(x, Static)) if self._is_jit else flatten.is_traceable
        return FlatCall(*flatten.partition(arguments, dynamic), objects)

    def _static_leaves(self, arguments: Arguments, leaves: list[Any], treedef: Any) -> list[int]:
        """Numbers are traced where the step lets them be, lest each new learning rate compile it again."""
        if self._is_jit or isinstance(self.fn, jax.stages.Compiled):
            return [i for i, x in enumerate(leaves) if not (_is_abstract(x) or core.valid_jaxtype(x))]
        numbers = (np.number,) if _compat.is_filter_jit(self.fn) else (int, float, complex, np.number)
        doubtful = {
            i
            for i, x in enumerate(leaves)
            if isinstance(x, numbers)
            and type(x).__module__ in ("builtins", "numpy")
            and not isinstance(x, bool)
        }
        arrays = {i for i, x in enumerate(leaves) if flatten.is_traceable(x) or _is_abstract(x)}
        static = set(range(len(leaves))) - arrays - doubtful

        def works(positions: set[int]) -> bool:
            layout, dynamic = flatten.separate(leaves, treedef, sorted(positions))
            try:
                self._attempt(layout, dynamic)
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

    # Traces.

    def watch(self, layout: Layout) -> Snapshot:
        """Returns the state of the objects that a trace would freeze. Raises if it cannot see it all."""
        if self.is_compiled:  # It freezes them by itself.
            return Snapshot(())
        snapshot = Snapshot([*_owners(self.fn), *(value for _, _, value in layout.static)])
        if snapshot.unseen:
            raise Untraceable(f"its arguments or `self` hold a {snapshot.unseen}, which can change")
        return snapshot

    def trace(self, layout: Layout, arrays: Sequence[Any]) -> TracedStep:
        """Traces a call from the host. A step that JAX compiles shares this trace with the call itself."""
        return self._describe(self._attempt(layout, arrays), layout)

    @pinning_watches()
    def trace_pure(self, layout: Layout, arrays: Sequence[Any]) -> TracedStep:
        """Traces the step anew, and lets its errors through."""
        if self._is_jit:
            return self._describe(self._trace(layout, arrays), layout)
        return self._describe(
            jax.jit(functools.partial(flatten.call_flat, self.fn, layout)).trace(arrays), layout
        )

    def trace_in_use(self, call: FlatCall, known: TracedStep) -> TracedStep:
        """Returns `known`, unless the user has cleared the step's cache and JAX has traced it since."""
        with contextlib.suppress(RuntimeError), jax.no_tracing(True):
            if (traced := self._trace(call.layout, call.arrays)).jaxpr is not known.jaxpr:
                return self._describe(traced, call.layout)
        return known

    def clear_cache(self) -> None:
        self.as_jit.clear_cache()

    def _attempt(self, layout: Layout, arrays: Sequence[Any]) -> jax.stages.Traced:
        """Traces the step, and undoes what its Python code did if that is of no use."""
        if isinstance(self.fn, jax.stages.Compiled):
            advice = "Compile it through the guard: sn.guard(step).lower(...).compile()"
            raise Untraceable("it is compiled already", advice)
        statics = [value for _, _, value in layout.static]
        everything, frozen = Snapshot([self.fn, *statics], closures=True), self.watch(layout)
        try:
            traced = self._trace_with_assertions(layout, arrays)
        except Exception as error:  # The call as it is raises the same, unless tracing alone is at fault.
            everything.restore()
            if _compat.wants_chexify(error) and not self._asserts_values:
                self._asserts_values = True
                return self._attempt(layout, arrays)
            reason = f"tracing it raised {summary(error)}"
            if _compat.is_closed_over_nnx_change(error):
                raise Untraceable(reason, "Pass its NNX objects as arguments") from error
            raise Untraceable(reason) from error
        kept = [] if self._is_jit else [value for _, _, value in traced.out_info[1].layout.static]
        if frozen.changed():
            obstacle = "it changes `self` or an argument"
        elif odd := [x for x in kept if holds_tracer(x)]:
            obstacle = f"it returns a {type(odd[0]).__name__}, which is no pytree"
        else:
            return traced
        everything.restore()
        frozen.restore()
        self.clear_cache()
        raise Untraceable(obstacle)

    def _trace_with_assertions(self, layout: Layout, arrays: Sequence[Any]) -> jax.stages.Traced:
        if not self._asserts_values:
            return self._trace(layout, arrays)
        # Chex lets value assertions be traced only while a chexified function is running.
        traces = []
        chex.chexify(lambda: traces.append(self._trace(layout, arrays)), async_check=False)()
        return traces[0]

    @pinning_watches()
    def _trace(self, layout: Layout, arrays: Sequence[Any], name_modules: bool = False) -> jax.stages.Traced:
        if not self._is_jit:
            return self.as_jit.trace(layout, list(arrays), name_modules)
        args, kwargs = layout.fill(arrays).inputs()
        if name_modules:
            arguments, objects = flatten.gather(args, kwargs)
            assert objects is not None
            nnx.name_modules(objects.roots, flatten.object_names(self.fn, arguments))
        return self.fn.trace(*args, **kwargs)  # type: ignore[attr-defined]

    def _describe(self, traced: jax.stages.Traced, layout: Layout) -> TracedStep:
        captured = len(_compat.captured_tracers(traced))
        avals = [atom.aval for atom in _compat.open_jaxpr(traced.jaxpr)[0].invars[captured:]]
        arguments = layout.fill(avals)
        placement: Callable[..., Placement]
        if self._is_jit:
            results = flatten.results_of(traced.out_info, lambda _: True)[1]
            placement = lambda _: Placement.of_jit(_compat.jit_params(traced), captured)  # noqa: E731
        else:
            results = traced.out_info[1]
            placement = Placement.of_wrapper if self.is_compiled else Placement.anywhere
        has_modules = arguments.graph is not None or nnx.holds_objects(arguments[:2])
        return TracedStep(
            traced,
            results,
            self.policy,
            placement,
            layout.drop_static(flatten.leaf_paths(self.fn, arguments)),
            functools.partial(self._trace, layout, avals, name_modules=True) if has_modules else None,
        )


def _is_abstract(x: Any) -> bool:
    return isinstance(x, jax.ShapeDtypeStruct)


def _is_compiled(fn: object) -> bool:
    return isinstance(fn, jax.stages.Compiled) or callable(getattr(fn, "lower", None))


def _parts(step: Any) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]] | None:
    """Splits a partial or a method, which may be Equinox's, into its function, args and kwargs."""
    if all(hasattr(step, name) for name in ("func", "args", "keywords")):
        return step.func, step.args, step.keywords
    if hasattr(step, "__func__") and hasattr(step, "__self__"):
        return step.__func__, (step.__self__,), {}
    held = _compat.cached_partial_parts(step)
    return held and (*held, {})


def _unbind(step: Callable[..., Any]) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """What a partial or a method holds counts as arguments if the function is compiled, or if it is NNX."""
    if parts := _parts(step):
        fn, args, kwargs = _unbind(parts[0])
        if _is_compiled(fn) or fn is not parts[0] or nnx.holds_objects(parts[1:]):
            return fn, (*args, *parts[1]), kwargs | parts[2] if kwargs else parts[2]
    return step, (), {}


def _owners(fn: Callable[..., Any]) -> list[Any]:
    """Returns what a plain step holds that must not be frozen: its `self`, and any iterator."""
    if isinstance(fn, functools.partial):
        bound = jax.tree.leaves((fn.args, fn.keywords))
        return [*_owners(fn.func), *(x for x in bound if isinstance(x, STREAMS))]
    return [fn.__self__ if inspect.ismethod(fn) else fn]


def inside_transformation() -> TypeError:
    return TypeError(
        "`guard` and `diagnose` read their results on the host, so they cannot run inside jax.jit, grad, "
        "vmap or scan. Put `guard` outermost, as in sn.guard(jax.jit(step)), or use the pure form:\n"
        "    status, out = jax.jit(sn.checked(step))(*args)\n"
        "    status.throw()"
    )
