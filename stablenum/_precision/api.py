"""`precision` itself: the real run, the run in float64, and the search if they differ."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from stablenum._guard.calls import StepRaised
from stablenum._guard.guard import step_of
from stablenum._guard.plan import Plan
from stablenum._guard.runner import Runner
from stablenum._guard.settings import Settings
from stablenum._guard.trials import Trials
from stablenum._jaxpr import effects
from stablenum._jaxpr.dataflow import Place
from stablenum._jaxpr.nodes import Node, Value
from stablenum._precision import causes, layers, outputs
from stablenum._precision.excuses import Excuse, Excuses
from stablenum._precision.nearby import Nearby
from stablenum._precision.outputs import Output
from stablenum._precision.result import Precision, RoundingOrigin
from stablenum._precision.search import LineSearch
from stablenum._primitives import Kind
from stablenum._replay.clock import Clock
from stablenum._replay.replay import Replay
from stablenum._replay.search import undisturbed
from stablenum._report import render
from stablenum._step.flatten import FlatCall
from stablenum._step.roles import Role
from stablenum._step.single import trace_call
from stablenum._step.step import Step
from stablenum._wide import WideProgram, WideStep, operations
from stablenum._wide.operations import OWN, PRODUCT_BITS
from stablenum._wide.run import line_of, to_host


def precision(
    fn: Callable[..., Any], /, *args: Any, platform: str | None = None, tolerance: float = 0.1
) -> Precision:
    """Runs `fn(*args)` as it is and in float64, and names the lines whose rounding ruins an output.

    The step needs no edit, and no global option changes. Both runs have the same random draws. No argument is
    donated, no NNX object changes, and side effects happen once.

    Args:
      fn: a step, jitted or not, as `diagnose` takes it. A guarded step keeps its `ignore`.
      *args: its arguments. Bind keyword arguments with `functools.partial`.
      platform: "tpu" or "gpu", to round the float32 operands of products as that platform does by default.
      tolerance: the largest relative error that passes.

    Returns:
      The error of each output, and the lines that make it. Printed, it is a report.

    Raises:
      TypeError: if JAX cannot trace `fn`.
      ValueError: if the step is in float64 already, or an output is not finite.

    Examples:
      >>> import jax.numpy as jnp, stablenum as sn
      >>> found = sn.precision(lambda x: 1 - jnp.exp(-x), jnp.float32(1e-8))
      >>> found.ok, found.errors, found.origin.cause
      (False, {'out': 1.0}, 'cancellation')
      >>> sn.precision(lambda x: -jnp.expm1(-x), jnp.float32(1e-8)).ok
      True
    """
    if platform is not None and platform not in tuple(PRODUCT_BITS):
        raise ValueError(f"`platform` must be 'tpu', 'gpu' or None for this machine's own, not {platform!r}.")
    if isinstance(tolerance, bool) or not isinstance(tolerance, numbers.Real) or not tolerance > 0:
        raise ValueError(f"`tolerance` must be a positive relative error, such as 0.1, not {tolerance!r}.")
    step = step_of(fn)
    traced, call = trace_call("precision", step, (args, {}))
    plan, replay = Plan(traced, step.watch(call.layout)), Replay(traced)
    with undisturbed(), np.errstate(all="ignore"):
        wide = WideStep(traced, replay.body, platform)
        if (
            not wide.rounding
            and any(operations.floats(node.eqn.outvars) for node in wide.nodes)
            and jax.config.jax_enable_x64
        ):
            raise ValueError(
                "This step computes in float64 already, and there is nothing wider to compare it with. Give "
                "`precision` the step in the dtypes that you would like to use, such as float32."
            )
        real, tapes = _run_as_compiled(step, plan, call)
        return _Comparison(plan, replay, wide.with_tapes(tapes), call.arrays, float(tolerance)).of(real)


def _run_as_compiled(step: Step, plan: Plan, call: FlatCall) -> tuple[dict[int, np.ndarray], effects.Tapes]:
    trials = Trials(Runner(step, Settings(step.policy)), call, plan, Clock("faults"))
    try:
        done = trials.dispatch(call.arrays)
    except StepRaised as raised:
        raise raised.error from None
    found = dict(enumerate(plan.step.results.collect(done.returned.result, done.flat.objects) or ()))
    found |= {check.position: x for check, x in zip(done.checks, done.returned.outputs, strict=True)}
    return {position: to_host(x) for position, x in found.items()}, done.replay_inputs.tapes or []


class _Comparison:
    def __init__(
        self, plan: Plan, replay: Replay, wide: WideStep, arrays: Sequence[Value], tolerance: float
    ) -> None:
        self._step, self._replay, self._wide, self._tolerance = plan.step, replay, wide, tolerance
        self._inputs = wide.inputs(arrays)
        self._last = {} if plan.roles.from_gradient else layers.last_operations(replay, wide)
        self._recorded = list(dict.fromkeys(self._last.values()))
        exact = WideProgram(wide, recorded=self._recorded, sample=causes.SAMPLE)
        self._true = exact(wide.in_float64(self._inputs))
        if self._true.is_cut_off:
            raise ValueError(
                f"In float64, a `while_loop` of this step had not ended after {self._true.trips:,} iterations. "
                "Give it a tolerance or a largest number of iterations."
            )
        self._outputs = outputs.describe(plan.step, plan.roles, self._inputs, self._true.outputs)

        def rerun(inputs: Sequence[Value]) -> list[np.ndarray]:
            return exact(wide.in_float64(inputs), most_trips=4 * self._true.trips + 100).outputs

        nearby = Nearby(
            rerun, self._inputs, self._outputs, plan.roles.positions(Role.PARAMETER), _epsilon(wide)
        )
        self._excuses = Excuses(self._outputs, nearby, tolerance)
        self._notes = list(self._limits())

    def of(self, real: dict[int, np.ndarray]) -> Precision:
        wide, by_layer = self._wide, {}
        values = {output: real[output.position] for output in self._outputs if output.position in real}
        _check_finite(values)
        is_imitated = wide.platform != jax.default_backend() and any(
            operations.product_bits(node, wide.platform) for node in wide.rounding
        )
        if is_imitated or self._last:
            program = WideProgram(wide, wide.rounding, self._recorded, causes.SAMPLE)
            run = program(
                self._inputs, dict.fromkeys(wide.rounding, OWN), most_trips=4 * self._true.trips + 100
            )
            by_layer = layers.of_activations(self._last, self._true.records, run.records)
            if is_imitated:
                values = {output: run.outputs[output.position] for output in values}
                self._notes.append(
                    f"The products of a {wide.platform.upper()} were imitated here, by rounding their operands."
                )
        errors = {output: output.error(value) for output, value in values.items()}
        verdicts = self._excuses.sort(values)
        origins = self._search(verdicts, errors) if None in verdicts.values() else ()
        counted = {output: error for output, error in errors.items() if not verdicts.get(output)}
        return Precision(
            {output.path: error for output, error in errors.items()},
            self._tolerance,
            {output.path: excuse.value for output, excuse in verdicts.items() if excuse},
            origins,
            by_layer or layers.of_parameters(counted, self._step.input_paths),
            tuple(output.path for output in errors if output.updates is not None),
            tuple(self._notes),
        )

    def _search(
        self, verdicts: dict[Output, Excuse | None], errors: dict[Output, float]
    ) -> tuple[RoundingOrigin, ...]:
        """Returns the origins, and adds to `verdicts` the excuses that only trials can show."""
        wide, failing = self._wide, [output for output, excuse in verdicts.items() if not excuse]
        # An excuse may rest on the other leaves of a tree, and on any output that has one.
        needed = {*verdicts, *(leaf for output in verdicts for leaf in self._excuses.trees[output])}
        compared = {output: error for output, error in errors.items() if output in needed}
        search = LineSearch(wide, self._inputs, compared, failing, self._excuses, self._true.trips)
        flipped, flips = search.flips(failing)
        # Any rounding at all flips a near tie. That is normal in training, and for a metric such as an accuracy.
        if flips and flips.flipped <= max(2, self._tolerance * flips.total) and len(self._outputs) > 1:
            if few := [output for output in flipped if self._excuses.is_training or output.true.size == 1]:
                verdicts |= dict.fromkeys(few, Excuse.FLIPS)
                failing = [output for output in failing if output not in few]
                self._notes.append(causes.in_words_of(flips))
        if not failing:
            return ()
        culprits = search.culprits(failing, flipped, flips)
        self._notes += search.remarks(failing)
        if not culprits:
            return ()
        growths = causes.growths(wide, self._inputs, [each.node for each in culprits], search.most_trips)
        kept = self._stored(failing)
        return tuple(
            causes.describe(self._replay, wide.platform, culprit, growth, len(culprits) > 1, kept)
            for culprit, growth in zip(culprits, growths, strict=True)
        )

    def _stored(self, failing: Sequence[Output]) -> dict[Node, str]:
        """Names the state whose new value each node makes."""
        found: dict[Node, str] = {}
        for output in failing:
            if output.updates is not None:
                for maker in causes.makers(
                    [Place(self._wide.body, self._wide.body.outvars[output.position])], with_casts=True
                ):
                    found[maker] = self._step.input_paths[output.updates]
        return found

    def _limits(self) -> Iterator[str]:
        places = dict.fromkeys(
            f"{node.name} at {render.place(*line_of(node))}" for node in self._wide.not_widened
        )
        if places:
            yield f"These have no float64 form, so their own rounding is not seen: {', '.join(render.some(list(places), 4))}."
        if odd := [o.path for o in self._outputs if o.is_float and np.isnan(o.true).any()]:
            yield f"In float64 there is a NaN in {render.some_paths(odd)}. Those elements are left out."


def _check_finite(values: dict[Output, np.ndarray]) -> None:
    """An infinity that float64 has too may be a mask."""
    bad = [o.path for o, x in values.items() if o.is_float and not (np.isfinite(x) | (x == o.true)).all()]
    if bad:
        raise ValueError(
            f"The step is not finite in {render.some_paths(bad)}, so it has no digits to compare. "
            "sn.diagnose(step, *args) names the line that produced the NaN or the infinity."
        )


def _epsilon(wide: WideStep) -> float:
    """Returns the spacing of the numbers to which the step's products round their operands."""
    products = [node for node in wide.rounding if node.op.kind is Kind.PRODUCT]
    given = (jnp.finfo(aval.dtype).nmant for node in products for aval in operations.floats(node.eqn.invars))
    cut = filter(None, (operations.product_bits(node, wide.platform) for node in products))
    return 2.0 ** -min((23, *given, *cut))
