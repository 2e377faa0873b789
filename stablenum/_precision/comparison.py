"""Compares the real outputs with those of float64, and has the lines searched if they differ."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from stablenum._jaxpr.dataflow import Place
from stablenum._jaxpr.nodes import Value
from stablenum._precision import causes, growth, layers, notes, outputs
from stablenum._precision.excuses import Excuse, Excuses, Verdicts
from stablenum._precision.nearby import Nearby
from stablenum._precision.outputs import Output
from stablenum._precision.result import Precision, RoundingOrigin
from stablenum._precision.search import Culprit, LineSearch
from stablenum._primitives import Kind
from stablenum._replay.replay import Replay
from stablenum._step.roles import Role, Roles
from stablenum._wide import WideProgram, WideStep, operations
from stablenum._wide.operations import OWN
from stablenum._wide.run import line_of

# With all 200 leaves of a transformer and their moments, the trials take twice as long to compile.
_LEAVES = 4


class Comparison:
    def __init__(
        self, replay: Replay, roles: Roles, wide: WideStep, arrays: Sequence[Value], tolerance: float
    ) -> None:
        self._replay, self._wide, self._tolerance = replay, wide, tolerance
        self._inputs, self._notes = wide.inputs(arrays), list(notes.about_step(wide))
        self._layers = {} if roles.from_gradient else layers.last_operations(replay, wide)
        self._recorded = list(dict.fromkeys(self._layers.values()))
        exact = WideProgram(wide, recorded=self._recorded, sample=growth.SAMPLE)
        self._true = exact(wide.in_float64(self._inputs))
        if self._true.is_cut_off:
            raise ValueError(
                f"In float64, a `while_loop` of this step had not ended after {self._true.trips:,} "
                "iterations. Give it a tolerance or a largest number of iterations."
            )
        self._most_trips = 4 * self._true.trips + 100
        self._outputs = outputs.describe(replay.step, roles, self._inputs, self._true.outputs)

        def rerun(inputs: Sequence[Value]) -> list[np.ndarray]:
            return exact(wide.in_float64(inputs), most_trips=self._most_trips).outputs

        nearby = Nearby(rerun, self._inputs, self._outputs, roles.positions(Role.PARAMETER), _epsilon(wide))
        self._excuses = Excuses(wide.body, self._outputs, nearby, tolerance)

    def of(self, real: Sequence[np.ndarray]) -> Precision:
        wide, by_layer = self._wide, {}
        values = {output: real[output.position] for output in self._outputs}
        self._notes += notes.about_values(values)
        imitates = wide.platform != jax.default_backend() and any(map(wide.is_below_single, wide.rounding))
        if imitates or self._layers:
            program = WideProgram(wide, wide.rounding, self._recorded, growth.SAMPLE)
            run = program(self._inputs, dict.fromkeys(wide.rounding, OWN), most_trips=self._most_trips)
            by_layer = layers.of_activations(self._layers, self._true.records, run.records)
        if imitates:
            values = {output: run.outputs[output.position] for output in values}
            self._notes.append(
                f"This was not run on a {wide.platform.upper()}. Each operation rounded as it is written, "
                "and the float32 operands of products as they do there."
            )
        errors = {output: output.error(value) for output, value in values.items()}
        verdicts = self._excuses.sort(values, errors)
        origins = self._search(verdicts, errors) if None in verdicts.values() else ()
        counted = {output: error for output, error in errors.items() if not verdicts.get(output)}
        return Precision(
            {output.path: error for output, error in errors.items()},
            self._tolerance,
            {output.path: excuse.value for output, excuse in verdicts.items() if excuse},
            origins,
            by_layer or layers.of_parameters(counted, self._replay.step.input_paths),
            tuple(output.path for output in errors if output.updates is not None),
            tuple(self._notes),
        )

    def _search(self, verdicts: Verdicts, errors: Mapping[Output, float]) -> tuple[RoundingOrigin, ...]:
        """Returns the origins, and adds to `verdicts` the excuse that only trials can show."""
        wide, failing = self._wide, [output for output, excuse in verdicts.items() if not excuse]
        tried = _representatives(failing, errors)
        search = LineSearch(wide, self._inputs, errors, tried, self._excuses, self._most_trips)
        flipped, flips = search.flips(tried)
        # Any rounding flips some near ties. That is normal in training, and for a metric such as an accuracy.
        are_few = flips is not None and flips.flipped <= max(2, self._tolerance * flips.total)
        metrics = [o for o in flipped if len(self._outputs) > 1 and (o.true.size == 1 or not o.is_float)]
        normal = flipped if self._excuses.is_training else metrics
        if flips and are_few and normal:
            tried = [output for output in tried if output not in normal]
            verdicts |= dict.fromkeys(normal if tried else failing, Excuse.FLIPS)
            self._notes.append(causes.flips_in_words(flips))
        culprits = search.culprits(tried, flipped, flips) if tried else []
        self._notes += search.remarks(tried) if tried else ()
        if not culprits:
            return ()
        growths = growth.growths(wide, self._inputs, [each.node for each in culprits], self._most_trips)
        return tuple(
            causes.describe(
                self._replay, wide.platform, each, grown, len(culprits) > 1, self._state(each, failing)
            )
            for each, grown in zip(culprits, growths, strict=True)
        )

    def _state(self, culprit: Culprit, failing: Sequence[Output]) -> list[str]:
        """If the culprit makes a new value of state, lists all the failing state that its line makes."""
        body, paths = self._wide.body, self._replay.step.input_paths
        makers = {
            paths[output.updates]: causes.makers(
                [Place(body, body.outvars[output.position])], with_casts=True
            )
            for output in failing
            if output.updates is not None
        }
        if not any(culprit.node in nodes for nodes in makers.values()):
            return []
        return [path for path, nodes in makers.items() if culprit.line in map(line_of, nodes)]


def _representatives(failing: Sequence[Output], errors: Mapping[Output, float]) -> list[Output]:
    """Picks the outputs that trials compute: the worst leaves of a large tree, and some from all depths."""
    trees: dict[object, list[Output]] = {}
    for output in failing:
        trees.setdefault(output if output.tree is None else output.tree, []).append(output)
    worst = (sorted(tree, key=lambda leaf: -errors[leaf])[:_LEAVES] for tree in trees.values())
    spread = (tree[:: math.ceil(len(tree) / _LEAVES)] for tree in trees.values())
    return list(dict.fromkeys(itertools.chain(*worst, *spread)))


def _epsilon(wide: WideStep) -> float:
    """Returns the spacing of the numbers to which the step's products round their operands."""
    products = [node for node in wide.rounding if node.op.kind is Kind.PRODUCT]
    given = (jnp.finfo(aval.dtype).nmant for node in products for aval in operations.floats(node.eqn.invars))
    cut = filter(None, (operations.product_bits(node, wide.platform) for node in products))
    return 2.0 ** -min((23, *given, *cut))
