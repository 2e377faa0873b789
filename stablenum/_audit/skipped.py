"""Makes a NaN gradient fail a run although the step skips it or zeroes it.

`skip_nonfinite`, `optax.apply_if_finite` and code written by hand all test the gradient with `isfinite` or
`isnan`. This puts a `watch` on what they test, and the checker does the rest.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence

import jax

from stablenum._jaxpr.evaluate import Evaluator, bind
from stablenum._jaxpr.nodes import Node, Value
from stablenum._marks import mark
from stablenum._step.flatten import results_of
from stablenum._step.traced import TracedStep

PATH = "the gradient or update, which the step then drops"


class _Watching(Evaluator):
    def __init__(self, tests: Collection[Node]) -> None:
        super().__init__()
        self._tests, self._entered = tests, {level for node in tests for level in node.lineage()}

    def enters(self, node: Node) -> bool:
        return node in self._entered

    def primitive(self, node: Node, boxes: list[Value]) -> list[Value]:
        if node in self._tests:
            mark("watch", PATH, boxes[:1])
        return bind(node.eqn, boxes)


def with_watches(step: TracedStep, tests: Collection[Node], arrays: Sequence[Value]) -> TracedStep:
    """Returns the step with a watch before each of `tests`. It returns a flat list, and changes no object."""
    traced = jax.jit(lambda *given: _Watching(tests).run(step.body, given)).trace(*arrays)
    results = dataclasses.replace(results_of(traced.out_info, lambda _: True)[1], paths=step.results.paths)
    return TracedStep(traced, results, step.policy, lambda _: step.placement, step.input_paths, None)
