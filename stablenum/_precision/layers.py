"""The error by layer: of each layer's gradient or update in a train step, and else of its activations."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from stablenum._jaxpr.nodes import Node, Value
from stablenum._precision.outputs import Output, norm, ratio
from stablenum._replay.replay import Replay
from stablenum._wide import WideStep


def of_parameters(errors: Mapping[Output, float], input_paths: Sequence[str]) -> dict[str, float]:
    """Each layer has the worst error among the outputs that belong to its parameters."""
    layers: dict[str, float] = {}
    for output, error in errors.items():
        if output.parameter is not None:
            layer = os.path.dirname(input_paths[output.parameter])
            layers[layer] = max(layers.get(layer, 0), error)
    return layers


def last_operations(replay: Replay, wide: WideStep) -> dict[str, Node]:
    """Returns the last operation of each module or named scope, in the order in which they end."""
    last: dict[str, Node] = {}
    for node in wide.rounding:
        parts = replay.scope(node).split("/")
        for scope in ("/".join(parts[:end]) for end in range(len(parts), 0, -1)):
            last.pop(scope, None)
            last[scope] = node
    return {scope: node for scope, node in last.items() if scope}


def of_activations(
    last: Mapping[str, Node], true: Mapping[Node, Sequence[Value]], got: Mapping[Node, Sequence[Value]]
) -> dict[str, float]:
    return {
        scope: ratio(norm(got[node][0] - true[node][0]), norm(true[node][0])) for scope, node in last.items()
    }
