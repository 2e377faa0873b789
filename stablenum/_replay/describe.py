"""Turns what a replay has read into an `Origin`."""

from __future__ import annotations

import dataclasses
import itertools
import linecache
import math
import pathlib
import sys
from collections.abc import Sequence
from typing import Any, Literal

import jax
import numpy as np

from stablenum import _compat
from stablenum._jaxpr import source
from stablenum._jaxpr.nodes import REPAIR_SCOPE, STABILIZE, Node, variables
from stablenum._jaxpr.phases import is_differentiated
from stablenum._jaxpr.sites import Site
from stablenum._jaxpr.source import Frame
from stablenum._replay import tags
from stablenum._replay.operands import NEVER, Operands, is_summarised
from stablenum._replay.replay import Replay
from stablenum._report import causes, render
from stablenum._report.diagnosis import Cause, Diagnosis, in_words
from stablenum._report.facts import Facts, OperandSource
from stablenum._report.origin import Origin

_COMBINATORS = ("chain", "with_extra_args_support")
_MOST_STEPS = 4
_UNSTABLE = "unknown: the compiler rounds this operation differently each time it fuses it"


@dataclasses.dataclass(frozen=True)
class Fault:
    """All that a replay has learnt about one fault.

    Attributes:
      sharding: that of the site's result, where the jaxpr does not give it.
    """

    site: Site
    operands: Operands
    iteration: Sequence[int] | jax.Array
    sharding: jax.sharding.Sharding | None = None
    became_nan_at: Node | None = None
    source: OperandSource | None = None


def describe(replay: Replay, fault: Fault) -> Origin:
    site, read = fault.site, fault.operands
    node, seen = site.node, read.element != NEVER
    frames = source.stack(node)
    depth = source.user_depth(frames)
    user = None if depth is None else frames[depth]
    library = frames if depth is None else frames[depth + 1 :]
    via = public_functions(library)
    value, *operands = read.numbers() or [math.nan]
    index, shard = position(site, int(read.element), fault.sharding)
    is_input = site.kind in ("argument", "closure")
    backward = replay.phases.is_backward(node) and not is_input
    primal = replay.phases.primal(node) if node and backward else None
    argument = replay.step.input_paths[site.slot] if site.kind == "argument" else ""
    iteration = tuple(map(int, fault.iteration[: len(node.loops()) if node and not is_input else 0]))
    facts = Facts(
        kind=site.kind,
        primitive=None if is_input or node is None else node.name,
        dtype=site.aval.dtype,
        value=value,
        operands=_as_written(node, operands),
        params=node.eqn.params if node else {},
        functions=tuple(filter(None, [*map(function_name, library), primal])),
        entry=via[0] if via else "",
        backward=backward,
        primal=primal,
        peak=None if math.isnan(read.peak) else float(read.peak),
        argument=argument,
        sizes=_indexed_sizes(node),
        source=fault.source,
        is_differentiated=bool(node and not is_input and is_differentiated(node)),
        iteration=iteration[-1] if iteration else 0,
        own_rule=backward and replay.phases.is_in_users_rule(node),
        repair=repair_of(node),
        has_optimizer=replay.has_optimizer,
        tests_gradients=replay.tests_gradients,
    )
    if seen:
        diagnosis = causes.explain(facts)
    else:
        diagnosis = Diagnosis(Cause.UNKNOWN, f"non-finite {facts.primitive}", (), {"Operands": _UNSTABLE})
    details = dict(diagnosis.details)
    if is_summarised(site) and seen and operands:
        details.setdefault(
            "Operands", "finite ones reach " + " and ".join(map(render.number, facts.operands))
        )
    if inner := library_line(library):
        details["Inside"] = inner
    if fault.became_nan_at and value == value and facts.repair != "left":
        details["Spread"] = "became NaN" + at(replay, fault.became_nan_at)
    return Origin(
        file=user and user.file,
        line=user and user.line,
        source=linecache.getline(user.file, user.line).strip() if user else "",
        stack=tuple(frames),
        via=via,
        scope=replay.scope(node),
        phase="input" if is_input else "backward" if backward else "forward",
        primitive=facts.primitive,
        argument=argument or None,
        dtype=site.aval.dtype.name,
        shape=tuple(site.aval.shape),
        count=int(read.produced),
        index=index,
        value=value if seen else math.nan,
        operands=facts.operands if seen else (),
        iteration=iteration,
        shard=shard,
        cause=diagnosis.words,
        details=details,
        hint=in_words(diagnosis.fixes),
        kind=diagnosis.kind,
        fixes=diagnosis.fixes,
    )


def repair_of(node: Node | None) -> Literal["", "around", "left"]:
    """Tells how `stabilize` stands to an operation, as `Facts.repair` has it."""
    names = {entry for level in (node.lineage() if node else ()) for entry in _compat.name_stack(level.eqn)}
    return "left" if (REPAIR_SCOPE, False) in names else "around" if (STABILIZE, True) in names else ""


def library_line(library: Sequence[Frame]) -> str | None:
    """Quotes the innermost line of an installed library that is not JAX itself."""
    for frame in reversed(library):
        if source.package_of(frame) not in ("jax", "jaxlib", "numpy", "stablenum"):
            depth = (source.module_of(frame.file) or "").count(".") + 1
            file = "/".join(pathlib.PurePath(frame.file).parts[-depth:])
            return f"{file}:{frame.line}  {linecache.getline(frame.file, frame.line).strip()}".rstrip()
    return None


def _as_written(node: Node | None, operands: list[Any]) -> tuple[Any, ...]:
    """Before a gather, `jax.numpy` adds the size of the axis to a negative index. This takes it off again."""
    if node is None or len(sizes := _indexed_sizes(node)) != 1:
        return tuple(operands)
    producers = node.home.producers
    maker: Node | None = node
    atom = node.eqn.invars[1]
    while variables([atom]) and (maker := producers.get(atom)) and len(maker.eqn.invars) == 1:
        atom = maker.eqn.invars[0]
    last: Sequence[Node | None]
    last = maker.bodies[0].nodes[-1:] if maker and maker.is_call else [maker]  # JAX 0.10 calls `where`.
    wrapped = any(node and node.name == "select_n" and source.is_inside_jax_function(node) for node in last)
    return tuple(x - sizes[0] if wrapped and x < 0 else x for x in operands)


def position(site: Site, element: int, sharding: Any) -> tuple[tuple[int, ...] | None, dict[str, int]]:
    if element >= tags.LAST:
        return None, {}
    where = np.unravel_index(element, [*(size for _, size in site.shards), *site.aval.shape] or [1])
    index = tuple(map(int, where[len(site.shards) :][: site.aval.ndim]))
    shard = {
        _axis_name(axis): int(i) for (axis, _), i in zip(site.shards, where, strict=False) if axis is not None
    }
    return index, shard | _shard_of(sharding or site.aval.sharding, site.aval.shape, index)


def _axis_name(axis: Any) -> str:
    return "device" if _compat.PMAP_AXIS in str(axis) else str(axis)


def _shard_of(sharding: Any, shape: Sequence[int], index: Sequence[int]) -> dict[str, int]:
    """Returns the mesh coordinates of the shard that holds `index`, along the axes that split the array."""
    shard: dict[str, int] = {}
    for entry, size, i in zip(getattr(sharding, "spec", ()), shape, index, strict=False):
        axes = entry if isinstance(entry, tuple) else (entry,) if isinstance(entry, str) else ()
        sizes = [sharding.mesh.shape[axis] for axis in axes]
        if math.prod(sizes) > 1:
            block = np.unravel_index(i // -(-size // math.prod(sizes)), sizes)
            shard.update(zip(map(_axis_name, axes), map(int, block), strict=True))
    return shard


def _indexed_sizes(node: Node | None) -> tuple[int, ...]:
    if node is None or node.name != "gather":
        return ()
    table: Any = node.eqn.invars[0].aval
    return tuple(table.shape[axis] for axis in node.eqn.params["dimension_numbers"].start_index_map)


def at(replay: Replay, node: Node | None) -> str:
    frames, scope = source.stack(node), replay.scope(node)
    depth = source.user_depth(frames)
    line = "" if depth is None else f" at {render.place(frames[depth].file, frames[depth].line)}"
    return (f" in {scope}" if scope else "") + line


def function_name(frame: Frame) -> str:
    """Returns the function's name, or for a nested function the name of the one around it."""
    name = frame.function.partition(".<locals>")[0].rpartition(".")[2]
    return "" if name.startswith(("<", "__")) else name.removesuffix("_jvp").lstrip("_")


def public_functions(library: Sequence[Frame]) -> tuple[str, ...]:
    """Names the public functions on the way: the first, and the last few."""
    names = []
    for frame in library:
        module = source.module_of(frame.file) or ""
        name = frame.function.partition(".<locals>")[0].removesuffix(".__call__")
        private = (
            name.startswith(("_", "<")) or "._" in name or "wrap" in name.lower() or name in _COMBINATORS
        )
        if not private and module not in _compat.PLUMBING:
            names.append(_public_name(module, name))
    names = [name for name, _ in itertools.groupby(names)]
    # Once inside JAX, its inner calls are of no use to the reader.
    while len(names) > 1 and names[-2].startswith("jax."):
        names.pop()
    return tuple(names if len(names) <= _MOST_STEPS else [names[0], "...", *names[1 - _MOST_STEPS :]])


def _public_name(module: str, name: str) -> str:
    """Returns a path under which the function can be imported, such as `optax.contrib.normalize`."""
    parts = [part for part in module.split(".") if not part.startswith("_")]
    homes = [".".join(parts[:end]) for end in range(1, len(parts) + 1)]
    if parts[:1] == ["jax"]:  # `jax.numpy.trace` is not `jax.numpy.linalg.trace`, so the longest comes first.
        homes = [*reversed(homes), "jax.nn", "jax.numpy"]
    exports = (
        home for home in homes if name.partition(".")[0] in getattr(sys.modules.get(home), "__dict__", ())
    )
    return f"{next(exports, module)}.{name}"
