"""Dispatches a step with its flag fused in, and judges the outcome on the host."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import chex
import jax
import numpy as np
from jax.experimental import checkify

from stablenum import _calls, _finite
from stablenum._checker.inquiry import Investigator, summary, undisturbed
from stablenum._checker.plans import Planner, Untraceable, inside_transformation
from stablenum._checker.policy import Policy, require_step
from stablenum._checker.program import Program
from stablenum._checker.report import Report
from stablenum._checker.spares import Spares
from stablenum._tracer import effects
from stablenum._tree import is_inexact, named_leaves


@dataclasses.dataclass(slots=True)
class Call:
    """A dispatched call, with all that a report on it needs.

    Attributes:
      program: None if the step could not be traced and ran as it is. Then `report` is ready.
      extras: the grades of the marks, the tapes, and the errors of the step's own chex assertions.
    """

    layout: _calls.Layout
    arrays: list[Any]
    objects: dict[int, Any]
    program: Program | None = None
    flag: Any = True
    outs: Any = None
    extras: Any = None
    report: Report | None = None

    def result(self, commit: bool) -> Any:
        return self.program.results.deliver(self.outs, self.objects, commit) if self.program else self.outs


class Runner:
    def __init__(self, step: Callable[..., Any], policy: Policy) -> None:
        require_step(step)
        self.step, self.policy, self.planner = step, policy, Planner(step)
        self.intended: frozenset[str] = frozenset()
        self._untraceable: dict[_calls.Layout, str] = {}
        self._warned = False
        self._programs: dict[Any, Program] = {}
        self._investigators: dict[Program, Investigator] = {}
        self.compiled = jax.jit(self._checked_step, static_argnums=(0, 1))
        self._reusing = jax.jit(self._checked_step, static_argnums=(0, 1), donate_argnums=2, keep_unused=True)
        self._spares: Spares | None = None

    def _program(self, layout: _calls.Layout, arrays: list[Any]) -> Program:
        traced = self.planner.trace(layout, arrays)
        if traced.jaxpr not in self._programs:
            self._programs[traced.jaxpr] = Program(self.planner.step, traced, layout, self.policy)
        return self._programs[traced.jaxpr]

    def _checked_step(
        self, layout: _calls.Layout, intended: frozenset[str], spares: list[Any], *arrays: Any
    ) -> Any:
        program, errors = self._program(layout, list(arrays)), None
        if program.holds("check"):
            errors, (outs, marked, tapes) = checkify.checkify(program.run)(arrays)
        else:
            outs, marked, tapes = program.run(arrays)
        flag = program.surely_healthy(outs, marked, program.limits(intended))
        return program, flag, outs, (marked if program.alarms else None, tapes, errors)

    def dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        if jax.config.jax_debug_nans or jax.config.jax_debug_infs:  # They would stop at our own flag.
            with jax.debug_nans(False), jax.debug_infs(False):
                return self.dispatch(args, kwargs)
        call = Call(*self.planner.flatten(args, kwargs))
        try:
            hash(call.layout.static)
        except TypeError as error:
            return self._run_as_it_is(
                call, args, kwargs, f"an argument that is no array and not hashable: {error}"
            )
        if not (self._untraceable and call.layout in self._untraceable):
            try:
                return self._run_compiled(call)
            except Untraceable as error:
                reason = summary(error.__cause__)
        else:
            reason = self._untraceable[call.layout]
        self._run_as_it_is(call, args, kwargs, reason)
        self._untraceable[call.layout] = reason
        return call

    def _run_compiled(self, call: Call) -> Call:
        if self._spares is None:
            self._spares = Spares(self._program(call.layout, call.arrays), call.arrays)
        spares = self._spares.take(call.arrays)
        run = self._reusing if spares else self.compiled
        try:
            call.program, call.flag, call.outs, call.extras = run(
                call.layout, self.intended, spares, *call.arrays
            )
        except Untraceable:
            raise
        except Exception as error:
            self._raise_own(call, error)
        if isinstance(call.flag, jax.core.Tracer):
            raise inside_transformation()
        return call

    def _run_as_it_is(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any], reason: str) -> Call:
        """Checks the outputs of a step that only runs eagerly. A broken step raises its own error here."""
        call.outs = self.step(*args, **kwargs)
        advice = (
            "Pass its NNX objects as arguments"
            if "trace level" in reason
            else "Guard its jitted part instead"
        )
        note = (
            "The step cannot be traced, so only what it returns is checked and no origin can be named. "
            f"{advice}. The obstacle is {reason}"
        )
        if not self._warned:
            self._warned = True
            warnings.warn(note, stacklevel=4)
        leaves = dict(named_leaves(call.outs, "out"))
        allow_inf = self.policy.select(list(leaves))
        paths = [p for p in allow_inf if isinstance(leaves[p], (float, complex)) or is_inexact(leaves[p])]
        grades = _finite.read_grades([leaves[path] for path in paths])
        failed = tuple(path for path, grade in zip(paths, grades, strict=True) if grade > allow_inf[path])
        call.report = Report(outputs=failed, notes=(note,))
        return call

    @undisturbed()
    def judge(self, call: Call, thorough: bool = False, unjudged: Iterable[Call] = ()) -> Report | None:
        """Waits for a call. Returns its report if it failed, or with `thorough` in any case."""
        program = call.program
        if program is None:
            return call.report if thorough or (call.report and not call.report.ok) else None
        try:
            healthy = bool(call.flag)
            if program.jaxpr.effects:
                jax.block_until_ready(call.outs)
        except Exception as error:
            self._raise_own(call, error)
        marked, tapes, errors = call.extras
        if errors is not None and not thorough and errors.get() is not None:
            self._fire_assertions(call, errors)
        if healthy and not thorough:
            if self._spares:
                self._spares.give(program, call.arrays, (x for other in unjudged for x in other.arrays))
            return None
        grades = _finite.read_grades([call.outs[i] for i in program.outputs])
        grades += np.asarray(marked).tolist() if program.alarms else []
        limits = program.limits(self.intended)
        if not thorough and all(grade <= limit for grade, limit in zip(grades, limits, strict=True)):
            return None
        bad = {
            p: int(g)
            for p, g, limit in zip(program.paths, grades, program.limits(), strict=True)
            if g > limit
        }
        # A search that one process started later, on its own, would wait for the others forever.
        census = thorough or jax.process_count() > 1
        report, intended = self._investigator(program).explain(call.arrays, tapes, bad, census)
        self.intended |= intended
        # An infinity that was found intended once stays so, even if this replay could not confirm it.
        known = {path for path in self.intended if bad.get(path) == _finite.INFINITE}
        return report if thorough or set(report.outputs) - known else None

    def _investigator(self, program: Program) -> Investigator:
        if program not in self._investigators:
            self._investigators[program] = Investigator(program)
        return self._investigators[program]

    def _fire_assertions(self, call: Call, errors: checkify.Error) -> None:
        """Has `chexify` itself raise the step's failed assertion, so that type and text are its own."""
        try:
            chex.chexify(lambda: checkify.check_error(errors), async_check=False)()
        except Exception as error:
            self._annotate(call, error)
            raise

    def _raise_own(self, call: Call, error: Exception) -> NoReturn:
        """Lets through an error that the step raised, with a note on the fault behind it."""
        if "callback" not in str(error).lower():  # At run time a step can only raise from one.
            raise error
        try:
            call.program = call.program or self._program(call.layout, call.arrays)
        except Untraceable:
            raise error from None
        if self.planner.filters and not call.program.holds(*effects.SILENT):
            # Only an outermost `filter_jit` turns XLA's error into Equinox's readable one.
            spare = [x.copy() if isinstance(x, jax.Array) else x for x in call.arrays]
            args, kwargs = self.planner.inputs(call.layout, spare)
            try:
                self.step(*args, **kwargs)
            except Exception as native:
                error = native
        self._annotate(call, error)
        raise error from None

    def _annotate(self, call: Call, error: Exception) -> None:
        assert call.program is not None
        report, _ = self._investigator(call.program).explain(call.arrays, None, None, census=True)
        if report.origin:
            found = Report(origins=report.origins, notes=report.notes, outputs=("none: the step raised",))
            error.add_note(f"stablenum found a fault that is the likely cause: {found}")
