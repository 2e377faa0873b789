"""Says what a run of `precision` cannot compare, or could not see."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from stablenum._jaxpr import dataflow, phases
from stablenum._jaxpr.nodes import Node
from stablenum._precision.outputs import Output
from stablenum._report import render
from stablenum._wide import WideStep, constants, operations
from stablenum._wide.run import line_of

_MOST_PLACES = 4


def refuse_if_not_finite(paths: Sequence[str]) -> None:
    if paths:
        raise ValueError(
            f"The step is not finite in {render.some_paths(paths)}, so it has no digits to compare. "
            "sn.diagnose(step, *args) names the line that produced the NaN or the infinity."
        )


def about_values(values: Mapping[Output, np.ndarray]) -> Iterator[str]:
    """An infinity passes if float64 has it too, as in a mask, and something else is left to compare."""
    infinite = {output: np.isinf(x) for output, x in values.items() if output.is_float and np.isinf(x).any()}
    refuse_if_not_finite(
        [
            output.path
            for output, where in infinite.items()
            if (values[output] != output.true)[where].any() or (where.all() and len(values) == 1)
        ]
    )
    if paths := [output.path for output in infinite]:
        yield (
            f"The infinities in {render.some_paths(paths)} are left out, since "
            "float64 has them too. If they are not intended, sn.diagnose names their line."
        )
    if odd := [output.path for output in values if output.is_float and np.isnan(output.true).any()]:
        yield f"Float64 gives NaN for some of {render.some_paths(odd)}. Those elements are left out."


def about_step(wide: WideStep) -> Iterator[str]:
    if places := _places([node for node in wide.not_widened if operations.floats(node.eqn.outvars)]):
        yield f"These have no float64 form, so their own rounding is not seen: {places}."
    if places := _places(list(filter(_multiplies_by_one, wide.rounding))):
        yield (
            f"These multiply by a constant that is 1 in their dtype: {places}. If that is a decay such as "
            "0.999, JAX has rounded it while tracing, and the float64 run has 1 too."
        )


def _multiplies_by_one(node: Node) -> bool:
    if node.name != "mul" or operations.width(node) >= operations.SINGLE or phases.is_differentiated(node):
        return False
    has_one = any(p.is_constant and not p.atom.aval.ndim and p.constant == 1 for p in dataflow.operands(node))
    return has_one and not constants.as_written(node)


def _places(nodes: Sequence[Node]) -> str:
    places = dict.fromkeys(f"{node.name} at {render.place(*line_of(node))}" for node in nodes)
    return render.listed(list(places), _MOST_PLACES)
