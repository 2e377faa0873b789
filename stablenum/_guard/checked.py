"""`checked`, the pure form of the checker, and the status that it returns."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stablenum import _compat, _finite
from stablenum._finite import Severity
from stablenum._guard import donation, monitor
from stablenum._mesh import largest, manual_axes, vary
from stablenum._replay import findings, tags
from stablenum._replay.compiled import programs
from stablenum._replay.compiled.programs import Followed, Query, Read
from stablenum._replay.describe import Fault, describe
from stablenum._replay.replay import Options, Replay, ReplayInputs
from stablenum._report.origin import Origin
from stablenum._report.render import subscript
from stablenum._report.report import NonFiniteError, Report
from stablenum._step import flatten
from stablenum._step.flatten import FlatCall
from stablenum._step.policy import Patterns, Policy
from stablenum._step.step import Step
from stablenum._step.traced import Check, TracedStep, list_checks
from stablenum._tree import is_inexact

P = ParamSpec("P")
R = TypeVar("R")
_MOST_LANES = 12


class Located(NamedTuple):
    """What the replay found inside the compiled program."""

    followed: Followed
    read: Read


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["ok", "_failed", "_located"],
    meta_fields=["_paths", "_replay"],
)
@dataclasses.dataclass(frozen=True)
class Status:
    """The outcome of a `checked` step. It is a pytree, so `vmap` and `scan` give it leading axes.

    Attributes:
      ok: a boolean array, True where every output and watched value was finite.
    """

    ok: jax.Array
    _failed: jax.Array = dataclasses.field(repr=False)
    _located: Located | None = dataclasses.field(repr=False)
    _paths: tuple[str, ...] = dataclasses.field(repr=False)
    _replay: Replay | None = dataclasses.field(repr=False)

    def __bool__(self) -> bool:
        raise TypeError("A status is neither true nor false. Test status.ok, or call status.throw().")

    def report(self, *, step_axis: int | None = None) -> Report:
        """Returns the report on the earliest failure. With one axis, its `step` is the index along that.

        With more, as from `vmap` of `scan`, its notes list the first bad iteration of each lane.

        Args:
          step_axis: the axis of `ok` that counts the steps, such as 0 for `scan` of `vmap`. A status cannot
            tell, so without it the iterations are taken along the last axis, and none is called the step.
        """
        if isinstance(self.ok, jax.core.Tracer):
            raise TypeError(
                "A status is read on the host. Return it from the jitted function and call .throw() there, "
                "or branch on status.ok with jnp.where."
            )
        ok = np.asarray(jax.device_get(self.ok))
        if step_axis is not None and not -ok.ndim <= step_axis < ok.ndim:
            raise ValueError(
                f"`step_axis` must be an axis of status.ok, of shape {ok.shape}, not {step_axis}."
            )
        if ok.all():
            return Report()
        axis = -1 if step_axis is None else step_axis
        firsts = self._first_failures(ok, axis) if ok.ndim else [()]
        at = firsts[0]
        status = jax.tree.map(lambda x: np.asarray(x)[at], jax.device_get(self))
        origin, notes = status._origin()
        if ok.ndim == 1:
            notes.append(f"{np.sum(~ok)} of {ok.size} failed. This is the first, at index {list(at)}.")
        elif ok.ndim:
            more = f" and {len(firsts) - _MOST_LANES} more" if len(firsts) > _MOST_LANES else ""
            notes.append(
                f"{len(firsts)} of {ok.size // ok.shape[axis]} lanes failed. Their first bad iterations "
                f"along axis {axis % ok.ndim} of status.ok are at "
                f"{', '.join(map(subscript, firsts[:_MOST_LANES]))}{more}. This report is on the earliest."
            )
            if step_axis is None:
                notes.append("If another axis counts the iterations, pass it as step_axis.")
        return Report(
            outputs=tuple(path for path, failed in zip(self._paths, status._failed, strict=True) if failed),
            origins=(origin,) if origin else (),
            notes=tuple(notes),
            step=at[axis] if ok.ndim == 1 or step_axis is not None else None,
        )

    @staticmethod
    def _first_failures(ok: np.ndarray, axis: int) -> list[tuple[int, ...]]:
        """Returns the index of each lane's first failure along `axis`, earliest first."""
        is_first = ~ok & (np.cumsum(~ok, axis) == 1)
        return sorted(map(tuple, np.argwhere(is_first).tolist()), key=lambda index: index[axis])

    def _origin(self) -> tuple[Origin | None, list[str]]:
        if self._replay is None or self._located is None:
            return None, ["For the origin, pass locate=True or give this step's inputs to sn.diagnose."]
        replay, (followed, read) = self._replay, self._located
        seen = followed.reached()
        if seen.element and followed.log.site >= 0:
            site = replay.sites.all[followed.log.site]
            notes = [*replay.notes(Options(), True, True), *findings.notes_on(replay, followed)]
            fault = Fault(site, read.operands, read.iteration.tolist())
            return describe(replay, fault), notes
        if seen.worst and not seen.worst & tags.COMPUTED:
            return None, [
                "The infinity is a copy of a constant or an argument. If it is intended, pass allow_inf."
            ]
        return None, [
            "The replay did not reproduce the fault. It may depend on how the compiler fuses operations."
        ]

    def throw(self, *, step_axis: int | None = None) -> None:
        """Raises `NonFiniteError` for the first failure, if there is one. Call it outside `jax.jit`."""
        __tracebackhide__ = True
        if not (report := self.report(step_axis=step_axis)).ok:
            raise NonFiniteError(report)

    def check(self) -> None:
        """A chex value assertion that `ok` holds everywhere. Inside `jax.jit` it needs `chex.chexify`.

        On the host it is `throw`, whose error is an `AssertionError` too.
        """
        __tracebackhide__ = True
        if not isinstance(self.ok, jax.core.Tracer):
            return self.throw()
        chex.assert_trees_all_equal(
            self.ok.all(),
            jnp.array(True),
            custom_message="stablenum: an output of a checked step is not finite. For its name and origin, "
            "return the status and call .throw(), or give the step's inputs to sn.diagnose",
        )


def checked(
    step: Callable[P, R], *, ignore: Patterns = (), allow_inf: bool | Patterns = False, locate: bool = False
) -> Callable[P, tuple[Status, R]]:
    """Wraps a step so that it returns `(status, outputs)`. The result is a pure function.

    It goes inside `jax.jit`, `vmap`, `scan` and `shard_map`, where `guard` cannot. Inside `shard_map`
    each shard has its own status.

    Args:
      step: any function that JAX can trace.
      ignore: glob patterns of the output paths that are not checked.
      allow_inf: True, or patterns of the output paths that may be infinite. Unlike `guard`, this cannot
        learn that an infinity is intended, as those in the state of `optax.lbfgs` are.
      locate: whether the status carries the origin too. That compiles the replay along with the step. It
        runs only after a failure, except under `vmap`, where it always does.

    Examples:
      >>> import jax, jax.numpy as jnp, stablenum as sn
      >>> status, y = jax.jit(jax.vmap(sn.checked(jnp.log)))(jnp.array([1.0, -1.0]))
      >>> status.ok.tolist()
      [True, False]
    """
    flattener = Step(step, Policy.of(ignore, allow_inf))
    if locate and isinstance(flattener.fn, jax.stages.Compiled):
        raise TypeError(
            "locate=True needs the step's trace, which an executable lacks. Compile sn.checked(step)."
        )

    @functools.wraps(step, updated=())
    def checked_step(*args: P.args, **kwargs: P.kwargs) -> tuple[Status, R]:
        if isinstance(flattener.fn, jax.stages.Compiled):
            return _check_executable(flattener.policy, step(*args, **kwargs))
        call = flattener.flatten_pure(flattener.bind(args, kwargs))
        traced = flattener.trace_pure(call.layout, call.arrays)
        call = traced.with_ref_values(call)
        arrays = call.arrays
        if locate and not any(isinstance(x, jax.core.Tracer) for x in arrays):
            arrays = donation.with_copies(arrays, traced.placement.donated, traced.placement.inputs)
        outs, seen = _run(flattener, traced, call)
        checks = (*traced.outputs, *traced.alarms)
        failed = _failures(checks, outs, seen.alarms)
        ok, replay, located = ~failed.any(), None, None
        if locate:
            replay = Replay(traced)
            located = _locate(replay, ok, lax.stop_gradient(ReplayInputs(arrays, seen.tapes)))
        status = Status(ok, failed, located, tuple(check.path for check in checks), replay)
        return status, traced.deliver(outs, call)

    return checked_step


def _run(step: Step, traced: TracedStep, call: FlatCall) -> tuple[list[jax.Array], monitor.Monitored]:
    """A jitted step keeps its shardings, layouts, donation and compiler options."""
    if not step.is_compiled:
        return monitor.run(traced, call.arrays)
    if not _compat.is_jit(step.fn) or traced.needs_monitor:
        return traced.placement.jit(lambda *arrays: monitor.run(traced, arrays))(*call.arrays)
    (args, kwargs), nothing = call.arguments().inputs(), jnp.zeros(0, jnp.int8)
    return jax.tree.leaves(step.fn(*args, **kwargs)), monitor.Monitored(nothing, [], nothing, [])


def _check_executable(policy: Policy, out: R) -> tuple[Status, R]:
    outs, results = flatten.results_of(out, flatten.is_traceable)
    checks = list_checks(policy, results.paths, list(map(is_inexact, outs)))
    failed = _failures(checks, outs, jnp.zeros(0, jnp.int8))
    return Status(~failed.any(), failed, None, tuple(check.path for check in checks), None), out


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _failures(checks: Sequence[Check], outs: list[jax.Array], alarms: jax.Array) -> jax.Array:
    """Tells which checks failed. A healthy step pays for one flag, and only a false one for the rest."""
    arrays = [lax.stop_gradient(_finite.widen(outs[c.position])) for c in checks if c.kind == "output"]
    limits = np.array([check.limit for check in checks], np.int8)
    sums = [
        x if limit == Severity.FINITE else jnp.where(jnp.isinf(x), 0, x)
        for x, limit in zip(arrays, limits, strict=False)
    ]
    return lax.cond(
        _finite.surely_finite(sums) & jnp.all(alarms <= limits[len(arrays) :]),
        lambda: vary(jnp.zeros(len(checks), bool)),
        lambda: vary(jnp.concatenate([_finite.severities(arrays), alarms]) > limits),
    )


def _locate(replay: Replay, ok: jax.Array, inputs: ReplayInputs) -> Located:
    """After a failure, two runs: one finds the site, and one its element."""
    follow = jax.jit(functools.partial(programs.follow, replay, Options(), False))

    def query(*args: Any, **kwargs: Any) -> Query:
        return vary(jax.tree.map(jnp.asarray, Query(*args, **kwargs)))

    def blank(shapes: Any) -> Any:
        return vary(jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes))

    def next_run(_: jax.Array, carry: tuple[Query, Followed]) -> tuple[Query, Followed]:
        followed = follow(carry[0], inputs)
        fault = followed.reached().next_fault
        return vary((query(jnp.where(fault > 0, tags.decode(fault), -1)), followed))

    @jax.jit
    def run() -> Located:
        first = query()
        _, followed = lax.fori_loop(0, 2, next_run, (first, blank(follow.eval_shape(first, inputs))))
        read = programs.read(replay, Options(), frozenset(replay.sites.all), None, followed.target(), inputs)
        return vary(Located(followed, read))

    # The step's collectives need every shard, so all run the replay if any failed.
    failed = largest((~ok).astype(jnp.int32), manual_axes()) > 0
    return lax.cond(failed, run, functools.partial(blank, run.eval_shape()))
