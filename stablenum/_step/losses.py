"""Finds the outputs that hold a value which the step differentiates, whatever their names.

No value leads from a loss to its gradient, since a backward pass starts from a constant 1. But each backward
equation has the stack of the forward one that it differentiates. The loss is the output that was computed by
the very lines that the backward pass goes through.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Container, Hashable, Sequence

from stablenum._jaxpr import dataflow, source
from stablenum._jaxpr.nodes import Aval, Body, Node, Value
from stablenum._jaxpr.sites import holds_floats

_MOST_ELEMENTS = 1 << 16  # A loss for each device, member of an ensemble or iteration of a scan.


def loss_positions(body: Body, state: Container[int]) -> list[int]:
    """Returns the positions of the losses among the results. A GAN's step has two.

    `state` has the results that update an input. One of those is a running total, and the last choice.
    """
    lines = _Lines()
    found = lines.run(body, [0] * len(body.invars))
    left, losses = lines.differentiated, []
    avals = [atom.aval for atom in body.outvars]
    candidates = [i for i, aval in enumerate(avals) if holds_floats(aval) and aval.size <= _MOST_ELEMENTS]

    def rank(i: int) -> tuple[int, bool, int]:
        """A perplexity has all the lines of its loss, and then one more."""
        return (found[i] & left).bit_count(), i not in state, -found[i].bit_count()

    for ending in lines.endings:
        # A scalar may be the main term of a loss that is not returned whole.
        fitting = [i for i in candidates if found[i] & ending] or [
            i for i in candidates if avals[i].size == 1 and 2 * rank(i)[0] > lines.differentiated.bit_count()
        ]
        if fitting and left & ending:
            losses.append(best := max(fitting, key=rank))
            left &= ~found[best]
    return list(dict.fromkeys(losses))


class _Lines(dataflow.Forward[int]):
    """Follows the set of lines that computed each value, as an integer with a bit for each line.

    Attributes:
      differentiated: the lines that a backward pass goes through.
      endings: the line with which each backward pass starts, which is the last of its loss.
    """

    def __init__(self) -> None:
        self.differentiated = 0
        self.endings: list[int] = []
        self._bits: dict[Hashable, int] = {}
        self._frames = functools.cache(source.frames_outside_jax)
        self._has_gone_forward = False

    def constant(self, value: Value, aval: Aval) -> int:
        return 0

    def join(self, facts: Sequence[int]) -> int:
        return functools.reduce(operator.or_, facts, 0)

    def primitive(self, node: Node, facts: list[int]) -> list[int]:
        names = {name for level in node.lineage() for name in source.transformations(level)}
        line = self._line(node, is_backward="transpose" in names)
        if "transpose" in names:
            self.differentiated |= line
            if line and self._has_gone_forward and line not in self.endings:
                self.endings.append(line)
            self._has_gone_forward &= not line
            return [0] * len(node.eqn.outvars)
        self._has_gone_forward |= "jvp" in names
        lines = self.join([*facts, line]) if "jvp" in names or any(facts) else 0
        return [lines if holds_floats(var.aval) else 0 for var in node.eqn.outvars]

    def _line(self, node: Node, is_backward: bool) -> int:
        """Returns the bit for the node's stack, or 0 for a backward one that no forward line has."""
        # Only the backward half of a `remat` stays.
        levels = (level for level in node.lineage() if level.name != "remat2")
        key = tuple(frame for level in levels for frame in self._frames(level))
        return self._bits.get(key, 0) if is_backward else self._bits.setdefault(key, 1 << len(self._bits))
