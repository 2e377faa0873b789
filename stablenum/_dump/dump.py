"""`load_dump`, and the failure that it returns."""

from __future__ import annotations

import collections
import dataclasses
import os
from typing import Any

import jax
import numpy as np

from stablenum._dump import read, tree_json
from stablenum._dump.arrays import as_given
from stablenum._dump.manifest import DumpError
from stablenum._report.report import Report
from stablenum._step import flatten
from stablenum._step.flatten import Inputs
from stablenum._text import printable
from stablenum._tree import named_leaves


class _Arrays(dict[str, Any]):
    """Lists each array once, by its path, and also answers to the report's name for it."""

    def __init__(self) -> None:
        super().__init__()
        self._paths: dict[str, str] = {}
        self._repeats: collections.Counter[str] = collections.Counter()

    def add(self, path: str, name: str, array: Any) -> None:
        unique = path
        while super().__contains__(unique):  # The keys "a/b" and "a", "b" spell the same path.
            self._repeats[path] += 1
            unique = f"{path} ({self._repeats[path] + 1})"
        self[unique] = array
        self._paths.setdefault(name, unique)

    def __missing__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        return self[self._paths[name]]

    def __contains__(self, name: Any) -> bool:
        return super().__contains__(name) or super().__contains__(self._paths.get(name))

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


# JAX takes a subclass of `dict` for a leaf, and `jax.tree.map` should reach the arrays.
jax.tree_util.register_pytree_with_keys(
    _Arrays,
    lambda x: ([(jax.tree_util.DictKey(key), x[key]) for key in sorted(x)], tuple(sorted(x))),
    lambda keys, values: dict(zip(keys, values, strict=True)),  # type: ignore[arg-type,return-value]
)


@dataclasses.dataclass(frozen=True)
class Dump:
    """A failure that `load_dump` has read.

    Attributes:
      report: the report as it was written.
      arrays: every array of the call by its path, such as `args/1/pixels`. It also answers to the names
        that the report uses, such as `batch/pixels`.
      complete: False if the search for the origin never ended. The report then has no origin.
      about: the versions, devices, meshes, step name and options of the run, as JSON data.
    """

    report: Report
    arrays: dict[str, Any] = dataclasses.field(repr=False)
    _inputs: Inputs | str = dataclasses.field(repr=False)  # Or why there are none.
    complete: bool = True
    about: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)

    @property
    def step(self) -> int | None:
        """The index of the failing call."""
        return self.report.step

    @property
    def inputs(self) -> Inputs:
        """The failing call's `(args, kwargs)`."""
        if isinstance(self._inputs, str):
            raise DumpError(self._inputs)
        return self._inputs


def _fill(like: Any, values: list[Any], paths: list[str]) -> Inputs:
    if not (
        isinstance(like, (tuple, list))
        and len(like) == 2
        and isinstance(like[0], (tuple, list))
        and isinstance(like[1], dict)
    ):
        raise TypeError("`like` must be the pair (args, kwargs), such as ((state, batch), {}).")
    arguments, _ = flatten.gather(tuple(like[0]), like[1])
    tree = tree_json.call_tree(arguments)
    named = named_leaves(tree)
    if [path for path, _ in named] != paths:
        odd = sorted({path for path, _ in named}.symmetric_difference(paths))
        raise DumpError(f"`like` does not have the structure of the dumped call. They differ at {odd[:5]}.")

    def place(template: Any, value: Any) -> Any:
        if value is NotImplemented:
            return template
        sharding = getattr(template, "sharding", None)
        if sharding is None or np.shape(value) != template.shape:
            return value
        is_placed = len(sharding.device_set) > 1 or sharding.memory_kind == "pinned_host"
        return jax.device_put(value, sharding) if is_placed else value

    filled = jax.tree.unflatten(jax.tree.structure(tree), map(place, (leaf for _, leaf in named), values))
    return arguments._replace(args=filled["args"], kwargs=filled["kwargs"], state=filled["objects"]).inputs()


def load_dump(path: str | os.PathLike[str], *, like: Inputs | None = None, arrays: bool = True) -> Dump:
    """Reads a dump that `guard(step, dump=...)` wrote, on any number of devices.

    Args:
      path: the dump's folder, or its `gs://` URL. The one that `guard` got stands for the latest step in it.
      like: `(args, kwargs)` of the same structure as the failing call's, with any values. It is needed
        when the call held objects that carry code, such as a `TrainState` or an NNX module. Arrays take
        the shardings that they have in it.
      arrays: with False, only the report and `about` are read and checked.

    Raises:
      DumpError: if the folder is truncated, damaged, foreign or from a newer release.
      ValueError: for a URL that cannot hold dumps, or whose client is not installed.

    Examples:
      >>> import tempfile, jax.numpy as jnp, stablenum as sn
      >>> with tempfile.TemporaryDirectory() as folder:
      ...     _ = sn.guard(jnp.log, dump=folder, on_error=id)(jnp.array([-1.0]))
      ...     args, kwargs = sn.load_dump(folder).inputs
      >>> sn.diagnose(jnp.log, *args, **kwargs).origin.cause
      'log of a negative number'
    """
    opened = read.open_dump(path)
    found = _Arrays()
    if opened.contents["inputs"] is None:
        inputs: Inputs | str = (
            "This dump has no inputs: the step donated them. Run it again with keep_inputs=True."
        )
    elif not arrays:
        inputs = "The inputs were not read. Call sn.load_dump without arrays=False."
    else:
        inputs = _read_inputs(opened, like, found)
    return Dump(opened.report, found, inputs, opened.complete, opened.about)


def _read_inputs(opened: read.Opened, like: Inputs | None, found: _Arrays) -> Inputs | str:
    """Returns the inputs or why they need a template, and adds their arrays to `found`."""
    described, stored = opened.contents["inputs"], opened.stored_arrays()
    made: dict[int, Any] = {}

    def fetch(entry: dict[str, Any]) -> Any:
        if id(entry) not in made:
            made[id(entry)] = as_given(entry, stored)
            if "path" in entry:  # The key of a dictionary has none.
                found.add(entry["path"], entry.get("name", entry["path"]), made[id(entry)])
        return made[id(entry)]

    with read.refusing_damage(opened.folder):
        values, paths = tree_json.leaves(described, fetch), opened.contents["paths"]
        if len(values) != len(paths):
            raise ValueError(f"it has {len(values)} leaves and {len(paths)} paths")
        if like is None:
            try:
                tree = tree_json.rebuild(described, fetch)
            except tree_json.NeedsTemplate as missing:
                kind = "Flax NNX object" if str(missing).endswith("Slot") else missing
                return (
                    f"The inputs hold a {printable(str(kind))}, which a dump cannot rebuild without running "
                    "code. Make arguments of the same structure and call "
                    "sn.load_dump(folder, like=(args, kwargs))."
                )
            args, kwargs = tree["args"], tree["kwargs"]
            if type(args) is not tuple or type(kwargs) is not dict or not all(type(k) is str for k in kwargs):
                raise ValueError("its inputs are not the arguments of a call")
            return args, kwargs
    return _fill(like, values, paths)
