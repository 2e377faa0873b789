"""Runs the calls of one watched function through a guard, in such a way that the program cannot tell."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import jax

from stablenum import _compat
from stablenum._guard import ahead_of_time
from stablenum._guard.backlog import Backlog
from stablenum._guard.investigation import Tools
from stablenum._guard.runner import Runner
from stablenum._guard.settings import Settings
from stablenum._run.news import News
from stablenum._run.totals import Totals
from stablenum._step.policy import Policy
from stablenum._step.step import Step, Untraceable
from stablenum._text import say, say_as_it_is, summary


class Session:
    """`lowered_for` is set for an executable: the jitted function, its arguments and the compiler options."""

    def __init__(self, totals: Totals, compiled: Any, lowered_for: Any) -> None:
        self._totals, self._compiled, self._lowered_for = totals, compiled, lowered_for
        self._signature: ahead_of_time.LoweredCall | None = None
        self._backlog: Backlog | None = None
        self._why_unguarded = ""

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], plain: Callable[[], Any]) -> Any:
        if self._totals.is_stopped:  # The program has caught the exit, or this is another thread.
            sys.exit(1)
        config = jax.config
        is_debugged = config.jax_disable_jit or config.jax_debug_nans or config.jax_debug_infs
        if self._backlog is None and not self._why_unguarded and not is_debugged:
            self._start(args, kwargs)
        if self._backlog is None or is_debugged:
            self._totals.unguarded[self._why_unguarded or "under JAX's own debugging flags"] += 1
            return plain()
        if self._signature:
            args, kwargs = self._signature.complete(args, kwargs)
        result, errors = self._backlog.call(args, kwargs)
        self._totals.guarded += 1
        if errors and _compat.is_out_of_memory(str(errors[0])):  # The copy of what it donates did not fit.
            self._backlog, self._why_unguarded = None, "for lack of memory"
            errors.clear()
            return plain()
        if errors:
            raise errors.pop()
        return result

    def _start(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        options = self._totals.options
        settings = Settings(
            Policy(strict=None),
            self._report,
            options.dump,
            3,
            budget=options.budget,
            history=True,
            triage=News(self._totals),
        ).checked()
        try:
            if self._lowered_for:
                jitted, inputs, compiler_options = self._lowered_for
                self._signature = ahead_of_time.LoweredCall(Step(jitted, settings.policy), inputs)
                runner = self._signature.runner(self._compiled, compiler_options, settings)
                args, kwargs = self._signature.complete(args, kwargs)
            else:
                runner = Runner(Step(self._compiled, settings.policy), settings)
            plan = runner.plan_for(runner.step.flatten(runner.step.bind(args, kwargs)))
        except Exception as error:  # If the call itself is wrong, it now raises as it does under `python`.
            plan = Untraceable(summary(error))
        if isinstance(plan, Untraceable):
            self._why_unguarded = "that stablenum could not trace"
        elif any(map(_compat.is_mcmc_module, plan.step.modules)):
            self._why_unguarded = "of an MCMC sampler, which rejects NaNs by itself"
        else:
            self._backlog = Backlog(Tools.of(runner, settings))

    def _report(self, error: Any) -> None:
        assert self._backlog is not None
        say(f"a call of {self._backlog.tools.runner.step.name} failed:")
        say_as_it_is(
            "\n".join(["", str(error), *(f"\n{note}" for note in getattr(error, "__notes__", ())), ""])
        )
        if self._totals.options.stop:
            self._totals.is_stopped = True
            sys.exit(1)
