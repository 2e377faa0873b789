"""Flax NNX objects, which a step changes in place, as explicit state."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax

from stablenum._jaxpr.source import MODULE_SCOPE


def imported() -> Any:
    """Returns `flax.nnx` if the user has imported it. If not, no argument can be an NNX object."""
    return sys.modules.get("flax.nnx")


@dataclasses.dataclass(frozen=True)
class Slot:
    """Stands in a pytree where an NNX object was."""

    number: int


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Structure:
    """The graph that a step left, if it set or deleted an attribute, and the paths of its variables."""

    graph: Any
    paths: tuple[Any, ...]


class Objects:
    """The NNX objects of one call.

    Attributes:
      roots: those that stood in the arguments, by the number of their slot.
      graph: their structure before the call.
      nodes: every module and variable in them, by its index in `graph`.
    """

    def __init__(self, roots: dict[int, Any], graph: Any, nodes: dict[int, Any]) -> None:
        self.roots, self.graph, self.nodes = roots, graph, nodes
        self._at_split: dict[Any, Any] = {}

    @classmethod
    def split(cls, roots: dict[int, Any]) -> tuple[Objects, Any]:
        """Returns the objects and their state."""
        graphlib = imported().graphlib
        indices = graphlib.RefMap()
        graph, flat = graphlib.flatten(roots, ref_index=indices, graph=True)
        objects = cls(roots, graph, {index: node for node, index in indices.items()})
        objects._at_split = dict(zip(flat.paths, flat.leaves, strict=True))
        return objects, flat.to_nested_state()

    @classmethod
    def merge(cls, graph: Any, state: Any) -> Objects:
        """Returns new objects that share nothing but arrays with the old."""
        graphlib = imported().graphlib
        nodes = graphlib.IndexMap()
        return cls(graphlib.unflatten(graph, state, index_ref=nodes, copy_variables=True), graph, nodes)

    def put_back(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: self.roots[x.number] if isinstance(x, Slot) else x, tree)

    def take_out(self, tree: Any) -> Any:
        slots = {id(x): Slot(number) for number, x in self.roots.items()}
        return jax.tree.map(lambda x: slots.get(id(x), x), tree, is_leaf=lambda x: id(x) in slots)

    def changes_since(self, state: Any) -> tuple[Any, Structure | None]:
        """Returns the variables that differ from `state`, and the new structure if that differs."""
        nnx = imported()
        known = nnx.graphlib.RefMap.from_indexmap(self.nodes)
        graph, flat = nnx.graphlib.flatten(self.roots, ref_outer_index=known, graph=True)

        def identity(x: Any) -> Any:
            leaves, treedef = jax.tree.flatten(x)
            return list(map(id, leaves)), treedef

        old = {path: identity(x) for path, x in nnx.to_flat_state(state)}
        changes = nnx.from_flat_state([(path, x) for path, x in flat if identity(x) != old.get(path)])
        same = graph == self.graph.with_same_outer_index()
        return changes, None if same else Structure(graph, tuple(flat.paths))

    def variables(self) -> dict[Any, Any]:
        """Returns the variables as they are now, by path."""
        return dict(imported().graphlib.flatten(self.roots, graph=True)[1])

    def values_at(self, paths: Sequence[Any], is_same_graph: bool) -> list[Any]:
        """A variable is changed in place, so if the graph is the same it takes no second walk to find it."""
        known, live = [self._at_split.get(path) for path in paths], set(map(id, self.nodes.values()))
        if is_same_graph and live.issuperset(map(id, known)):
            return known
        variables = self.variables()
        return [variables.get(path) for path in paths]

    def write(self, changes: Any, structure: Structure | None = None) -> None:
        nnx = imported()
        if structure is None:
            nnx.update(self.roots, changes)
        else:
            variables = self.variables() | dict(nnx.to_flat_state(changes))
            self._rebuild(structure.graph, [variables[path] for path in structure.paths])

    def restore(self, state: Any) -> None:
        """Undoes every change since the split, given the state from then."""
        self._rebuild(self.graph.with_same_outer_index(), state)

    def _rebuild(self, graph: Any, state: Any) -> None:
        imported().graphlib.unflatten(graph, state, outer_index_outer_ref=self.nodes)


def take_objects(tree: Any) -> tuple[Any, dict[int, Any]]:
    """Returns `tree` with a slot for each NNX object, and those objects."""
    if (nnx := imported()) is None:
        return tree, {}
    roots: dict[int, Any] = {}
    mutable = (nnx.Pytree, nnx.Variable)

    def take(x: Any) -> Any:
        if not isinstance(x, mutable):
            return x
        roots[len(roots)] = x
        return Slot(len(roots) - 1)

    # The variables in a `State` are data that the step returns, not objects that it changes.
    return jax.tree.map(take, tree, is_leaf=lambda x: isinstance(x, (*mutable, nnx.State))), roots


def holds_objects(tree: Any) -> bool:
    return bool(take_objects(tree)[1])


def name_modules(roots: dict[int, Any], names: dict[int, str]) -> None:
    """Has each NNX module open a named scope, as Linen's do. `roots` must be private copies."""
    nnx = imported()
    for path, module in list(nnx.iter_graph(roots)):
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
