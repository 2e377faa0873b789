"""Says what a run of `ranges` could not tell."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from jax.extend import core

from stablenum._jaxpr import source
from stablenum._jaxpr.nodes import Node
from stablenum._jaxpr.sites import holds_floats
from stablenum._primitives import Kind
from stablenum._ranges import tally
from stablenum._ranges.compiled import Probes
from stablenum._ranges.host import Total
from stablenum._ranges.limits import limits_of
from stablenum._ranges.rows import Range, is_too_small
from stablenum._ranges.summary import USUAL, count, locate, some
from stablenum._replay.replay import Options, Replay
from stablenum._report import render

Key = tuple[Node, np.dtype]


def is_unfinished_sum(aval: Any) -> bool:
    """Tells an array whose shards are yet to be added up, so that its elements cannot be read."""
    return bool(aval.sharding.spec.unreduced or aval.mat.unreduced)


def about(
    replay: Replay, probes: Probes, totals: Mapping[Key, Total], rows: Mapping[Key, Range]
) -> Iterator[str]:
    yield from _spoilt(totals, rows)
    yield from _constants(rows)
    ran = {node for node, _ in rows}
    if idle := [node for node in probes if node not in ran and not source.is_in_safe_function(node)]:
        yield f"No row stands for the {count(len(idle), 'operation')} in branches or loops that did not run."
    hidden = {node.name for node in ran if node.op.kind is Kind.OPAQUE and _reads_floats(node)}
    if hidden:
        yield f"Only the results of {', '.join(sorted(hidden))} are measured, and nothing inside."
    results = (var.aval for node in replay.body.walk() for var in node.eqn.outvars)
    if any(holds_floats(aval) and is_unfinished_sum(aval) for aval in results):
        yield "An unreduced array has no row until its shards are added up."
    yield from (note for note in replay.notes(Options(), True, True) if "NNX" in note)


def _reads_floats(node: Node) -> bool:
    return any(holds_floats(atom.aval) for atom in node.eqn.invars)


def _spoilt(totals: Mapping[Key, Total], rows: Mapping[Key, Range]) -> Iterator[str]:
    """What has left the range is missing from all that follows."""
    overflowed = next((row for row in rows.values() if row.overflowed), None)
    with_nan = next((row for key, row in rows.items() if totals[key].counts[tally.NAN]), None)
    if overflowed:
        yield (
            f"This run overflowed {overflowed.dtype}, first in {locate(overflowed)}. Later rows and the loss "
            "scales count only what stayed finite, so measure again in a wider dtype."
        )
    elif with_nan:
        yield (
            f"This run holds NaN, first in {locate(with_nan)}, and only finite elements count. "
            "sn.diagnose tells whether it does harm."
        )
    scaled = (row for row in rows.values() if row.scales_with_loss)
    if lost := next((row for row in scaled if is_too_small(row, limits_of(row.dtype))), None):
        yield (
            f"This run's gradient underflowed {lost.dtype}, first in {locate(lost)}. The lowest loss scale "
            "may be higher than it seems, so measure again in a wider dtype or with a scaled loss."
        )


def _constants(rows: Mapping[Key, Range]) -> Iterator[str]:
    """An epsilon is no operation, and so has no row, but it is often the first thing that float16 loses."""
    limits = limits_of(USUAL)
    found: dict[str, None] = {}
    for (node, _), row in rows.items():
        is_written = row.phase == "forward" and not row.after_gradient and node.op.kind is Kind.ELEMENTWISE
        for atom in node.eqn.invars if is_written or node.op.extremum else ():
            if isinstance(atom, core.Literal) and holds_floats(atom.aval) and not np.ndim(atom.val):
                size = abs(complex(atom.val))
                if 0 < size <= 2.0**limits.zero_exponent and not source.is_in_safe_function(node):
                    found[f"{render.number(size)} at {render.place(row.file, row.line)}"] = None
    if found:
        yield f"These constants would be 0 in {USUAL}: {some(list(found))}."
