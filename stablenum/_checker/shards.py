"""Asks the compiler how it shards an intermediate value, which a jaxpr does not say in automatic mode."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax

from stablenum._checker.program import Program
from stablenum._jaxpr.evaluate import Evaluator, bind
from stablenum._jaxpr.nodes import Node
from stablenum._tracer import effects
from stablenum._tracer.ledger import Site


class _Inspector(Evaluator):
    def __init__(self, node: Node) -> None:
        super().__init__()
        self.node = node
        self.found: list[Any] = []

    def primitive(self, node: Node, boxes: list[Any]) -> list[Any]:
        outs = effects.stand_in(node, None, [])[0] if node.name in effects.SILENT else bind(node.eqn, boxes)
        if node is self.node:
            jax.debug.inspect_array_sharding(outs[0], callback=self.found.append)
        return outs


def sharding_at(program: Program, site: Site, arrays: Sequence[Any]) -> Any:
    """Returns the sharding of a site's result, or None. It compiles the step and runs nothing."""
    if site.kind == "argument":
        return getattr(arrays[program.input_paths.index(site.name)], "sharding", None)
    spread = any(len(x.sharding.device_set) > 1 for x in arrays if isinstance(x, jax.Array))
    placed = any(isinstance(s, jax.NamedSharding) for n in program.nodes for s in n.eqn.params.get("in_shardings", ()))
    if site.node is None or site.shards or not (spread or placed):
        return None
    inspector = _Inspector(site.node)
    try:
        jax.jit(lambda xs: inspector.run(program.body, xs)).lower(list(arrays)).compile()
    except Exception:  # The report is whole without it.
        return None
    return inspector.found[0] if inspector.found else None
