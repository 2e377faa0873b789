"""`precision` itself, and the real run of the step."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from stablenum._guard import donation
from stablenum._guard.guard import step_of
from stablenum._guard.plan import Plan
from stablenum._jaxpr import effects
from stablenum._precision.comparison import Comparison
from stablenum._precision.notes import refuse_if_not_finite
from stablenum._precision.result import Precision
from stablenum._replay.replay import Replay
from stablenum._replay.search import undisturbed
from stablenum._step import nnx
from stablenum._step.flatten import FlatCall
from stablenum._step.single import trace_call
from stablenum._step.step import Step
from stablenum._wide import WideStep, operations
from stablenum._wide.operations import PRODUCT_BITS
from stablenum._wide.run import to_host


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
    if platform is not None and platform not in (*PRODUCT_BITS, jax.default_backend()):
        raise ValueError(f"`platform` must be 'tpu', 'gpu' or None for this machine's own, not {platform!r}.")
    if isinstance(tolerance, bool) or not isinstance(tolerance, numbers.Real) or not tolerance > 0:
        raise ValueError(f"`tolerance` must be a positive relative error, such as 0.1, not {tolerance!r}.")
    step = step_of(fn)
    traced, call = trace_call("precision", step, (args, {}))
    plan, replay = Plan(traced, step.watch(call.layout)), Replay(traced)
    with undisturbed(), np.errstate(all="ignore"):
        wide = WideStep(traced, replay.body, platform)
        results = (aval for node in wide.nodes for aval in operations.floats(node.eqn.outvars))
        if not wide.rounding and any(jnp.finfo(aval.dtype).bits == 64 for aval in results):
            raise ValueError(
                "This step computes in float64 already, and there is nothing wider to compare it with. Give "
                "`precision` the step in the dtypes that you would like to use, such as float32."
            )
        real, tapes = _run_as_compiled(step, plan, call)
        refuse_if_not_finite([c.path for c in traced.outputs if np.isnan(real[c.position]).any()])
        return Comparison(replay, plan.roles, wide.with_tapes(tapes), call.arrays, float(tolerance)).of(real)


def _run_as_compiled(step: Step, plan: Plan, call: FlatCall) -> tuple[list[np.ndarray], effects.Tapes]:
    """Calls the executable that `guard` would, on copies of all that it donates or changes."""
    placement, tapes = plan.step.placement, []
    arrays = donation.with_copies(call.arrays, placement.donated, placement.inputs)
    if plan.step.needs_monitor:
        outs, (monitored, _) = plan.monitored(())(*arrays)
        tapes = monitored.tapes
    elif step.is_compiled:
        arguments = call._replace(arrays=arrays).arguments()
        objects = nnx.Objects.merge(arguments.graph, arguments.state) if call.objects else None
        args, kwargs = arguments.inputs(objects)
        outs = plan.step.results.collect(step.fn(*args, **kwargs), objects)
    else:
        outs, _ = step.as_jit(call.layout, arrays, False)
    return list(map(to_host, outs)), tapes
