"""Errors that a step raises by itself, as chex, Equinox, Diffrax and Lineax do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import chex
from jax.experimental import checkify

from stablenum import _compat
from stablenum._primitives import Kind
from stablenum._report.report import Report
from stablenum._step.traced import TracedStep


def failed_assertion(errors: checkify.Error | None) -> Exception | None:
    """Has `chexify` itself raise the step's failed assertion, so that type and text are its own."""
    if errors is None or errors.get() is None:
        return None
    try:
        chex.chexify(lambda: checkify.check_error(errors), async_check=False)()
    except Exception as error:
        return error
    return None


def may_be_from_callback(step: TracedStep, error: Exception) -> bool:
    """While it runs, a step can only raise from a callback."""
    at_run_time = isinstance(error, (RuntimeError, ValueError)) and not _compat.is_out_of_memory(str(error))
    return at_run_time and step.has_callback


def as_equinox_raises_it(
    fn: Callable[..., Any], step: TracedStep, rerun: Callable[[], Any]
) -> Exception | None:
    """Only an outermost `filter_jit` turns XLA's error into Equinox's readable one."""
    if _compat.is_filter_jit(fn) and not any(node.op.kind is Kind.EFFECT for node in step.nodes):
        try:
            rerun()
        except Exception as error:
            return error
    return None


def annotate(error: Exception, report: Report) -> None:
    if report.origin:
        error.add_note(f"stablenum found a fault that is the likely cause: {report}")
