"""Says what a run of `ranges` could not tell."""

from __future__ import annotations

import math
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
from stablenum._ranges.summary import USUAL, locate, some
from stablenum._replay.replay import Replay
from stablenum._report import render

Key = tuple[Node, np.dtype]


def is_unfinished_sum(aval: Any) -> bool:
    """Tells an array whose shards are yet to be added up, so that its elements cannot be read."""
    return bool(aval.sharding.spec.unreduced or aval.mat.unreduced)


def about(
    replay: Replay, probes: Probes, totals: Mapping[Key, Total], rows: Mapping[Key, Range]
) -> Iterator[str]:
    yield from _nonfinite_values(totals, rows)
    yield from _constants(rows)
    ran = {node for node, _ in rows}
    if idle := [node for node in probes if node not in ran and not source.is_in_safe_function(node)]:
        yield f"Not measured: {render.count(len(idle), 'operation')} in branches or loops that did not run."
    hidden = {node.name for node in ran if node.op.kind is Kind.OPAQUE and _reads_floats(node)}
    if hidden:
        yield f"Only the results of {', '.join(sorted(hidden))} are measured, and nothing inside."
    results = (var.aval for node in replay.body.walk() for var in node.eqn.outvars)
    if any(holds_floats(aval) and is_unfinished_sum(aval) for aval in results):
        yield "An unreduced array has no row until its shards are added up."
    yield from replay.scope_notes


def _reads_floats(node: Node) -> bool:
    return any(holds_floats(atom.aval) for atom in node.eqn.invars)


def _nonfinite_values(totals: Mapping[Key, Total], rows: Mapping[Key, Range]) -> Iterator[str]:
    """A value that has overflowed or become NaN is not counted in any later row."""
    overflowed = next((row for row in rows.values() if row.overflowed), None)
    with_nan = next((row for key, row in rows.items() if totals[key].counts[tally.NAN]), None)
    if overflowed:
        yield (
            f"This run overflowed {overflowed.dtype}, first in {locate(overflowed)}. Later rows and the loss "
            "scales count only what stayed finite, so measure again in a wider dtype."
        )
    elif with_nan:
        yield (
            f"This run produced NaN, first in {locate(with_nan)}, and only finite elements count. "
            "sn.diagnose tells whether it does harm."
        )
    scaled = (row for row in rows.values() if row.scales_with_loss)
    if lost := next((row for row in scaled if is_too_small(row, limits_of(row.dtype))), None):
        yield (
            f"This run's gradient underflowed {lost.dtype}, first in {locate(lost)}. The lowest loss scale "
            "may be higher than it seems, so measure again in a wider dtype or with a scaled loss."
        )


def _constants(rows: Mapping[Key, Range]) -> Iterator[str]:
    """A number in the code has no row, but an epsilon is often the first thing that float16 loses."""
    limits = limits_of(USUAL)
    found: dict[str, dict[str, None]] = {"0": {}, "infinite": {}}
    for (node, _), row in rows.items():
        is_written = row.phase == "forward" and not row.after_gradient and node.op.kind is Kind.ELEMENTWISE
        for atom in node.eqn.invars if is_written or node.op.extremum else ():
            if isinstance(atom, core.Literal) and holds_floats(atom.aval) and not np.ndim(atom.val):
                size = abs(complex(atom.val))
                is_lost = 0 < size <= 2.0**limits.zero_exponent
                # A huge term shows in the sum's own row, and `jnp.mean` divides by its count in float32.
                is_factor = node.name in ("mul", "div") and row.largest <= limits.last_to_fit
                is_huge = is_factor and limits.last_to_fit < size < math.inf
                if is_huge and source.is_inside_jax_function(node):
                    continue
                if (is_lost or is_huge) and not source.is_in_safe_function(node):
                    place = f"{render.number(size)} at {render.place(row.file, row.line)}"
                    found["0" if is_lost else "infinite"][place] = None
    for outcome, places in found.items():
        if places:
            yield f"These constants would be {outcome} in {USUAL}: {some(list(places))}."
