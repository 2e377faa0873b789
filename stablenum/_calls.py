"""Turns a call with any arguments into a pure function of a flat list of arrays.

Non-array leaves become static. NNX objects, which steps change in place, become explicit state.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core

from stablenum._jaxpr.source import MODULE_SCOPE
from stablenum._tree import is_array, named_leaves, path_name


class Layout(NamedTuple):
    """A pytree without its dynamic leaves.

    Attributes:
      static: the position, type and value of each other leaf. The type keeps 1, 1.0 and True apart.
    """

    treedef: Any
    static: tuple[tuple[int, type, Any], ...]

    def __hash__(self) -> int:
        # Hashing a large treedef would show in each call.
        return hash((self.treedef.num_leaves, self.static))

    def fill(self, dynamic: Sequence[Any]) -> Any:
        leaves = list(dynamic)
        for position, _, value in self.static:
            leaves.insert(position, value)
        return self.treedef.unflatten(leaves)

    def drop_static(self, items: Sequence[Any]) -> list[Any]:
        skipped = {position for position, _, _ in self.static}
        return [item for position, item in enumerate(items) if position not in skipped]


def separate(leaves: list[Any], treedef: Any, static: Sequence[int]) -> tuple[Layout, list[Any]]:
    """Splits off the leaves at the rising positions `static`."""
    layout = Layout(treedef, tuple((i, type(leaves[i]), leaves[i]) for i in static))
    return layout, layout.drop_static(leaves) if static else leaves


def is_traceable(x: Any) -> bool:
    """Tells whether `x` is an array that JAX accepts, which one of strings is not."""
    return isinstance(x, (jax.Array, jax.Ref)) or (is_array(x) and core.valid_jaxtype(x))


def partition(tree: Any, dynamic: Callable[[Any], bool] = is_traceable) -> tuple[Layout, list[Any]]:
    leaves, treedef = jax.tree.flatten(tree)
    return separate(leaves, treedef, [i for i, leaf in enumerate(leaves) if not dynamic(leaf)])


@dataclasses.dataclass(frozen=True)
class _Slot:
    """Stands in a pytree where an NNX object was."""

    number: int


class Arguments(NamedTuple):
    """A call's arguments as a plain pytree: NNX objects are slots, and `state` holds their variables."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    graph: Any = None
    state: Any = None

    def restore(self) -> tuple[tuple[Any, ...], dict[str, Any], dict[int, Any]]:
        """Returns args, kwargs and the NNX objects in them, which are new copies."""
        if self.graph is None:
            return self.args, self.kwargs, {}
        objects = imported_nnx().merge(self.graph, self.state, copy=True)
        return *_put_back((self.args, self.kwargs), objects), objects


def imported_nnx() -> Any:
    """Returns `flax.nnx` if the user has imported it. If not, no argument can be an NNX object."""
    return sys.modules.get("flax.nnx")


def _put_back(tree: Any, objects: dict[int, Any]) -> Any:
    return jax.tree.map(lambda x: objects[x.number] if isinstance(x, _Slot) else x, tree)


def gather(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Arguments, dict[int, Any]]:
    """Returns the arguments as a plain pytree, and the live NNX objects that were among them."""
    if (nnx := imported_nnx()) is None:
        return Arguments(args, kwargs), {}
    objects: dict[int, Any] = {}
    mutable = (nnx.Pytree, nnx.Variable)

    def take(x: Any) -> Any:
        if not isinstance(x, mutable):
            return x
        objects[len(objects)] = x
        return _Slot(len(objects) - 1)

    # The variables in a `State` are data that the step returns, not objects that it changes.
    slots = jax.tree.map(take, (args, kwargs), is_leaf=lambda x: isinstance(x, (*mutable, nnx.State)))
    if not objects:
        return Arguments(args, kwargs), {}
    return Arguments(*slots, *nnx.split(objects)), objects


def holds_objects(tree: Any) -> bool:
    return bool(gather((tree,), {})[1])


def argument_names(fn: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return names[:count] + [f"args/{i}" for i in range(len(names), count)]


def _named_arguments(fn: Callable[..., Any], arguments: Arguments) -> list[tuple[str, Any]]:
    positional = zip(argument_names(fn, len(arguments.args)), arguments.args, strict=True)
    roots = [*positional, *sorted(arguments.kwargs.items())]
    return [pair for name, tree in roots for pair in named_leaves(tree, name)]


def _object_names(fn: Callable[..., Any], arguments: Arguments) -> dict[int, str]:
    return {x.number: name for name, x in _named_arguments(fn, arguments) if isinstance(x, _Slot)}


def _state_paths(state: Any, names: dict[int, str]) -> list[str]:
    return [path_name(names[path[0].key], path[1:]) for path, _ in jax.tree.leaves_with_path(state)]


def leaf_paths(fn: Callable[..., Any], arguments: Arguments) -> list[str]:
    """Names every leaf of `arguments` after the parameter of `fn` that it belongs to."""
    paths = [name for name, _ in _named_arguments(fn, arguments)]
    paths += ["graph"] * len(jax.tree.leaves(arguments.graph))
    return paths + _state_paths(arguments.state, _object_names(fn, arguments))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Results:
    """How to make what a function returned, and what it changed, from a flat list of arrays."""

    layout: Layout
    paths: tuple[str, ...]

    def deliver(self, arrays: Sequence[Any], objects: dict[int, Any], commit: bool = True) -> Any:
        """Returns the function's result, and with `commit` writes its changes into `objects`."""
        out, changes = self.layout.fill(arrays)
        if not objects:
            return out
        if commit:
            write_state(objects, changes)
        return _put_back(out, objects)


def write_state(objects: dict[int, Any], state: Any) -> None:
    if objects:
        imported_nnx().update(objects, state)


def call_flat(
    fn: Callable[..., Any], layout: Layout, arrays: Sequence[Any], name_modules: bool = False
) -> tuple[list[Any], Results]:
    """Calls `fn` on the `Arguments` that `layout` and `arrays` make, and changes nothing of the caller's."""
    arguments = layout.fill(arrays)
    args, kwargs, objects = arguments.restore()
    names = _object_names(fn, arguments) if objects else {}
    if name_modules:
        _name_modules(objects, names)
    out, changes = fn(*args, **kwargs), None
    if objects:
        slots = {id(x): _Slot(number) for number, x in objects.items()}
        out = jax.tree.map(lambda x: slots.get(id(x), x), out, is_leaf=lambda x: id(x) in slots)
        changes = _changes(arguments.state, imported_nnx().state(objects))
    out_layout, outs = partition((out, changes), _is_result)
    paths = [name for name, _ in named_leaves(out, "out")] + _state_paths(changes, names)
    return outs, Results(out_layout, tuple(out_layout.drop_static(paths)))


def _is_result(x: Any) -> bool:
    return is_traceable(x) or (isinstance(x, float) and not math.isfinite(x))


def _changes(before: Any, after: Any) -> Any:
    nnx = imported_nnx()

    def identity(x: Any) -> list[int]:
        return [id(leaf) for leaf in jax.tree.leaves(x)]

    old = {path: identity(x) for path, x in nnx.to_flat_state(before)}
    return nnx.from_flat_state([(p, x) for p, x in nnx.to_flat_state(after) if identity(x) != old.get(p)])


def _name_modules(objects: dict[int, Any], names: dict[int, str]) -> None:
    """Has each NNX module open a named scope, as Linen's do. `objects` must be private copies."""
    nnx = imported_nnx()
    for path, module in list(nnx.iter_graph(objects)) if objects else ():
        if isinstance(module, nnx.Module):
            scope = MODULE_SCOPE + "/".join([names[path[0]], *map(str, path[1:])])
            cls: Any = type(module)
            methods = {
                name: _in_scope(method, scope)
                for name, method in inspect.getmembers_static(cls, inspect.isfunction)
                if name == "__call__" or not (name.startswith("_") or hasattr(nnx.Module, name))
            }
            object.__setattr__(module, "__class__", type(cls)(cls.__name__, (cls,), methods))


def _in_scope(method: Callable[..., Any], scope: str) -> Callable[..., Any]:
    @functools.wraps(method)
    def scoped(*args: Any, **kwargs: Any) -> Any:
        with jax.named_scope(scope):
            return method(*args, **kwargs)

    return scoped
