"""NNX objects that a step holds, as opposed to those that it is given."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

from stablenum import _calls

_MOST_VISITS = 20_000


def unbind(step: Callable[..., Any]) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """Splits a partial or a method that holds NNX objects into its function, args and kwargs."""
    parts: Any = None
    if isinstance(step, functools.partial):
        parts = step.func, step.args, step.keywords
    elif inspect.ismethod(step):
        parts = step.__func__, (step.__self__,), {}
    elif inspect.isfunction(step) and step.__code__.co_qualname.lstrip("_").startswith("cached_partial."):
        held = inspect.getclosurevars(step).nonlocals
        parts = held.get("f"), held.get("cached_args"), {}
    return parts if parts and parts[0] and _calls.holds_objects(parts[1:]) else (step, (), {})


@contextlib.contextmanager
def kept_whole(*roots: Any) -> Iterator[None]:
    """Restores the NNX objects within reach of `roots` that a failed trace has emptied.

    Under a trace, `nnx.jit` clears an object from outside that trace before it refuses to update it.
    """
    saved = [(vars(x), dict(vars(x))) for x in _reachable(roots)]
    try:
        yield
    except Exception:
        for attributes, before in saved:
            if before.keys() - attributes.keys():
                attributes.update(before)
        raise


def _reachable(root: Any) -> Iterator[Any]:
    if (nnx := _calls.imported_nnx()) is None:
        return
    queue, seen = collections.deque([root]), {id(root): root}
    while queue:
        x = queue.popleft()
        if issubclass(type(x), nnx.Pytree):
            yield from (node for _, node in nnx.iter_graph(x) if isinstance(node, nnx.Pytree))
        elif len(seen) < _MOST_VISITS:
            new = {id(y): y for y in _held_by(x)[:_MOST_VISITS] if gc.is_tracked(y) and id(y) not in seen}
            seen |= new
            queue += new.values()


def _held_by(x: Any) -> list[Any]:
    if type(x) is types.FunctionType:
        return [x.__closure__, x.__defaults__, x.__kwdefaults__, *map(x.__globals__.get, _names(x.__code__))]
    return [] if issubclass(type(x), (type, types.ModuleType)) else gc.get_referents(x)


def _names(code: types.CodeType) -> list[str]:
    inner = [const for const in code.co_consts if isinstance(const, types.CodeType)]
    return [*code.co_names, *(name for const in inner for name in _names(const))]
