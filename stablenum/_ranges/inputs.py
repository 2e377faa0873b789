"""Measures what goes into a step. `log(x)` fits float16 at x = 1e6, but `x` itself does not."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from stablenum._jaxpr.dataflow import Forward
from stablenum._jaxpr.nodes import Aval, Body, Node, Value
from stablenum._jaxpr.sites import holds_floats
from stablenum._ranges import notes, tally
from stablenum._ranges.masks import Mask, mask_of
from stablenum._ranges.meter import Meter
from stablenum._ranges.rows import Range
from stablenum._ranges.tally import Tally


@dataclasses.dataclass(eq=False)
class Input:
    """A float argument, or an array that the step closes over, whose `path` is then empty."""

    path: str
    value: Value
    dtype: np.dtype
    found: Tally
    mask: Mask | None
    readers: list[Node] = dataclasses.field(default_factory=list)


class _Readers(Forward[Input | None]):
    """Measures each input once, and follows it into calls and loops as far as the operations that read it."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self.inputs: dict[str | int, Input] = {}

    def measure(self, path: str, x: Value, aval: Aval) -> Input | None:
        if not holds_floats(aval) or not aval.size or notes.is_unfinished_sum(aval):
            return None
        if (key := f"{len(self.inputs)}" if path else id(x)) not in self.inputs:
            found = self._meter.tally(x)
            self.inputs[key] = Input(path, x, aval.dtype, found, self._mask(x, aval, found))
        return self.inputs[key]

    def _mask(self, x: Value, aval: Aval, found: Tally) -> Mask | None:
        """An array of nothing but zeros and one huge negative size is a mask to be added."""
        is_two_valued = found.counts[tally.ZERO] and len(tally.histogram(found.counts, aval.dtype)) == 1
        if not (is_two_valued and jnp.issubdtype(aval.dtype, jnp.floating)):
            return None
        mask = mask_of(-tally.as_float(found.largest), aval.dtype, is_placed=True)
        return mask if mask and self._meter.read(_has_no_positive, None, x) else None

    def constant(self, value: Value, aval: Aval) -> Input | None:
        return self.measure("", value, aval) if getattr(aval, "ndim", 0) else None

    def join(self, facts: Sequence[Input | None]) -> Input | None:
        return next(filter(None, facts), None)

    def primitive(self, node: Node, facts: list[Input | None]) -> list[Input | None]:
        for each in filter(None, facts):
            each.readers.append(node)
        return [None] * len(node.eqn.outvars)


def _has_no_positive(_: None, x: jax.Array) -> jax.Array:
    return (x <= 0).all()


def find(body: Body, arrays: Sequence[Value], paths: Sequence[str], meter: Meter) -> list[Input]:
    flow, avals = _Readers(meter), [var.aval for var in body.invars]
    flow.run(body, list(map(flow.measure, paths, arrays, avals)))
    return list(flow.inputs.values())


def rows(inputs: Sequence[Input], operations: Mapping[tuple[Node, np.dtype], Range]) -> Iterator[Range]:
    """Each has the line of its first reader. What only the optimizer reads counts as the optimizer's."""
    by_node = {node: row for (node, _), row in operations.items()}
    for each in inputs:
        readers = [by_node[node] for node in each.readers if node in by_node]
        largest = tally.as_float(each.found.largest)
        yield Range(
            file=readers[0].file if readers else None,
            line=readers[0].line if readers else None,
            scope=each.path,
            phase="input",
            primitive="argument" if each.path else "constant",
            dtype=each.dtype.name,
            largest=largest,
            iteration=(),
            peak=0.0 if each.mask else largest,
            mask=largest if each.mask and not each.mask.is_limit else 0.0,
            overflowed=False,
            vanished=0,
            histogram=tally.histogram(each.found.counts, each.dtype),
            scales_with_loss=False,
            after_gradient=bool(readers) and all(row.after_gradient for row in readers),
        )
