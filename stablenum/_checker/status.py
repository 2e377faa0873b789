"""`checked`, the pure form of the checker, and the status that it returns."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stablenum import _calls
from stablenum._checker.policy import Patterns, Policy, require_step
from stablenum._checker.program import Program
from stablenum._checker.replay import Evidence, Replay, with_module_names
from stablenum._checker.report import NonFiniteError, Origin, Report
from stablenum._mesh import largest, manual_axes, vary
from stablenum._tracer import keys
from stablenum._tracer.examine import Record
from stablenum._tracer.survey import Query

P = ParamSpec("P")
R = TypeVar("R")
_Located = tuple[Evidence, Record, Any]  # The last tells whether `stabilize` would leave a fault.


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["ok", "_failed", "_evidence"],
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
    _evidence: _Located | None = dataclasses.field(repr=False)
    _paths: tuple[str, ...] = dataclasses.field(repr=False)
    _replay: Replay | None = dataclasses.field(repr=False)

    def __bool__(self) -> bool:
        raise TypeError("A status is neither true nor false. Test status.ok, or call status.throw().")

    def report(self) -> Report:
        """Returns the report on the first failure. Its `step` is the index along the first axis."""
        if isinstance(self.ok, jax.core.Tracer):
            raise TypeError(
                "A status is read on the host. Return it from the jitted function and call .throw() there, "
                "or branch on status.ok with jnp.where."
            )
        ok = np.asarray(jax.device_get(self.ok))
        if ok.all():
            return Report()
        at = tuple(map(int, np.argwhere(~ok)[0]))
        status = jax.tree.map(lambda x: np.asarray(x)[at], jax.device_get(self))
        origin, notes = status._origin()
        if at:
            notes.append(f"{np.sum(~ok)} of {ok.size} failed. This is the first, at index {list(at)}.")
        return Report(
            outputs=tuple(path for path, failed in zip(self._paths, status._failed, strict=True) if failed),
            origins=(origin,) if origin else (),
            notes=tuple(notes),
            step=at[0] if at else None,
        )

    def _origin(self) -> tuple[Origin | None, list[str]]:
        if self._replay is None or self._evidence is None:
            return None, ["For the origin, pass locate=True or give this step's inputs to sn.diagnose."]
        evidence, record, hard = self._evidence
        seen = evidence.seen()
        if seen.element and evidence.log.site >= 0:
            origin = self._replay.describe(evidence.log.site, record, curable=not (hard or seen.hard))
            return origin, self._replay.caveats(evidence)
        if seen.key and not seen.key & keys.COMPUTED:
            return None, [
                "The infinity is a copy of a constant or an argument. If it is meant, pass allow_inf."
            ]
        return None, [
            "The tracer did not reproduce the fault. It may depend on how the compiler fuses operations."
        ]

    def throw(self) -> None:
        """Raises `NonFiniteError` for the first failure, if there is one. Call it outside `jax.jit`."""
        __tracebackhide__ = True
        if not (report := self.report()).ok:
            raise NonFiniteError(report)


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
      locate: whether the status carries the origin too. That compiles the tracer along with the step. It
        runs only after a failure, except under `vmap`, where it always does.

    Examples:
      >>> import jax, jax.numpy as jnp, stablenum as sn
      >>> status, y = jax.jit(jax.vmap(sn.checked(jnp.log)))(jnp.array([1.0, -1.0]))
      >>> status.ok.tolist()
      [True, False]
    """
    require_step(step)
    policy = Policy.of(ignore, allow_inf)

    @functools.wraps(step, updated=())
    def checked_step(*args: P.args, **kwargs: P.kwargs) -> tuple[Status, R]:
        arguments, objects = _calls.gather(args, kwargs)
        layout, arrays = _calls.partition(arguments)
        traced = jax.jit(functools.partial(_calls.call_flat, step, layout)).trace(arrays)
        program = Program(step, traced, layout, policy)
        outs, marked, tapes = program.run(arrays)
        failed = _failures(program, *lax.stop_gradient((outs, marked)))
        ok, replay, evidence = ~failed.any(), None, None
        if locate:
            replay = Replay(with_module_names(program, arrays))
            evidence = _locate(replay, ok, *lax.stop_gradient((arrays, tapes)))
        return Status(ok, failed, evidence, tuple(program.paths), replay), program.results.deliver(
            outs, objects
        )

    return checked_step


def _failures(program: Program, outs: list[Any], marked: jax.Array) -> jax.Array:
    limits = program.limits()
    return lax.cond(
        program.surely_healthy(outs, marked, limits),
        lambda: vary(jnp.zeros(len(limits), bool)),
        lambda: vary(program.grades(outs, marked) > np.array(limits, np.int8)),
    )


def _locate(replay: Replay, ok: jax.Array, arrays: list[Any], tapes: Any) -> _Located:
    """After a failure, surveys for what `stabilize` would leave, for the site and for its element."""
    survey = jax.jit(replay.survey)
    start = vary(jax.tree.map(jnp.asarray, Query(ranking=keys.BY_REPAIR)))

    def blank(shapes: Any) -> Any:
        return vary(jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes))

    def next_run(number: Any, carry: tuple[Query, Evidence, Any]) -> tuple[Query, Evidence, Any]:
        query, _, hard = carry
        evidence = survey(query, arrays, tapes)
        seen = evidence.seen()
        focus = jnp.where((number == 1) & (seen.later > 0), keys.decode(seen.later), -1)
        return vary((jax.tree.map(jnp.asarray, Query(focus)), evidence, hard | seen.hard))

    @jax.jit
    def run() -> _Located:
        empty = blank(survey.eval_shape(start, arrays, tapes))
        _, evidence, hard = lax.fori_loop(0, 3, next_run, (start, empty, vary(jnp.uint32(0))))
        return vary(
            (evidence, replay.examine(frozenset(replay.sites), evidence.target(), arrays, tapes), hard)
        )

    # The step's collectives need every shard, so all run the tracer if any failed.
    failed = largest((~ok).astype(jnp.int32), manual_axes()) > 0
    return lax.cond(failed, run, functools.partial(blank, run.eval_shape()))
