"""Turns a call with any arguments into a pure function of a flat list of arrays.

Non-array leaves become static. NNX objects, which steps change in place, become explicit state.
"""

from __future__ import annotations

import dataclasses
import inspect
import math
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core

from stablenum._step import nnx
from stablenum._tree import is_array, named_leaves, path_name

Inputs = tuple[tuple[Any, ...], dict[str, Any]]  # A call's `(args, kwargs)`.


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

    def is_hashable(self) -> bool:
        try:
            hash(self)
        except TypeError:
            return False
        return True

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
class Static:
    """An argument that `jit` was told is static. It is one leaf, even if the value is a pytree."""

    value: Any


class Arguments(NamedTuple):
    """A call's arguments as a plain pytree: NNX objects are slots, and `state` holds their variables."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    graph: Any = None
    state: Any = None

    def inputs(self, objects: nnx.Objects | None = None) -> Inputs:
        """Returns `(args, kwargs)`, with `objects` in the slots, or else with new ones."""
        if self.graph is not None:
            objects = objects or nnx.Objects.merge(self.graph, self.state)
        args, kwargs = objects.put_back((self.args, self.kwargs)) if objects else (self.args, self.kwargs)
        return tuple(map(_unwrapped, args)), {name: _unwrapped(x) for name, x in kwargs.items()}


class FlatCall(NamedTuple):
    """A call's arguments: the traced leaves, all the rest, and what the step may change in place.

    Attributes:
      refs: the `jax.Ref`s whose values stand in `arrays`, by position. Closed-over ones come last there.
    """

    layout: Layout
    arrays: list[Any]
    objects: nnx.Objects | None
    refs: Mapping[int, jax.Ref] = types.MappingProxyType({})

    def arguments(self) -> Arguments:
        return self.layout.fill(self.arrays[: self.layout.treedef.num_leaves - len(self.layout.static)])


def _unwrapped(x: Any) -> Any:
    return x.value if isinstance(x, Static) else x


def gather(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Arguments, nnx.Objects | None]:
    """Returns the arguments as a plain pytree, and the live NNX objects that were among them."""
    slots, roots = nnx.take_objects((args, kwargs))
    if not roots:
        return Arguments(args, kwargs), None
    objects, state = nnx.Objects.split(roots)
    return Arguments(slots[0], slots[1], objects.graph, state), objects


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


def object_names(fn: Callable[..., Any], arguments: Arguments) -> dict[int, str]:
    return {x.number: name for name, x in _named_arguments(fn, arguments) if isinstance(x, nnx.Slot)}


def _state_paths(state: Any, names: dict[int, str]) -> list[str]:
    return [path_name(names[path[0].key], path[1:]) for path, _ in jax.tree.leaves_with_path(state)]


def leaf_paths(fn: Callable[..., Any], arguments: Arguments) -> list[str]:
    """Names every leaf of `arguments` after the parameter of `fn` that it belongs to."""
    paths = [name for name, _ in _named_arguments(fn, arguments)]
    paths += ["graph"] * len(jax.tree.leaves(arguments.graph))
    return paths + _state_paths(arguments.state, object_names(fn, arguments))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Results:
    """How a flat list of arrays makes up what a function returned, and the NNX variables that it changed.

    Attributes:
      layout: that of the pair of the two.
      paths: the name of each array.
      changed: the NNX paths of those variables.
    """

    layout: Layout
    paths: tuple[str, ...]
    changed: tuple[Any, ...] = ()
    structure: nnx.Structure | None = None

    def deliver(self, arrays: Sequence[Any], objects: nnx.Objects | None) -> Any:
        """Returns the function's result, and writes its changes into `objects`."""
        out, changes = self.layout.fill(arrays)
        if objects is None:
            return out
        objects.write(changes, self.structure)
        return objects.put_back(out)

    def collect(self, out: Any, objects: nnx.Objects | None) -> list[Any] | None:
        """Returns the arrays of a call that has run, or None if it gave results of another structure."""
        if objects is not None:
            out = objects.take_out(out), objects.values_at(self.changed, self.structure is None)
        leaves = jax.tree.leaves(out)
        if len(leaves) != self.layout.treedef.num_leaves:
            return None
        return self.layout.drop_static(leaves) if self.layout.static else leaves


def results_of(out: Any, dynamic: Callable[[Any], bool]) -> tuple[list[Any], Results]:
    """Flattens what a function returned that has changed no NNX object."""
    layout, outs = partition((out, None), dynamic)
    return outs, Results(layout, tuple(layout.drop_static([name for name, _ in named_leaves(out, "out")])))


def call_flat(
    fn: Callable[..., Any], layout: Layout, arrays: Sequence[Any], name_modules: bool = False
) -> tuple[list[Any], Results]:
    """Calls `fn` on the `Arguments` that `layout` and `arrays` make, and changes nothing of the caller's."""
    arguments = layout.fill(arrays)
    if arguments.graph is None:
        args, kwargs = arguments.inputs()
        return results_of(fn(*args, **kwargs), _is_result)
    objects, names = nnx.Objects.merge(arguments.graph, arguments.state), object_names(fn, arguments)
    if name_modules:
        nnx.name_modules(objects.roots, names)
    args, kwargs = arguments.inputs(objects)
    out = objects.take_out(fn(*args, **kwargs))
    changes, structure = objects.changes_since(arguments.state)
    out_layout, outs = partition((out, changes), _is_result)
    paths = [name for name, _ in named_leaves(out, "out")] + _state_paths(changes, names)
    changed = tuple(nnx.imported().to_flat_state(changes).paths)
    return outs, Results(out_layout, tuple(out_layout.drop_static(paths)), changed, structure)


def _is_result(x: Any) -> bool:
    return is_traceable(x) or (isinstance(x, float) and not math.isfinite(x))
