"""`guard` and `diagnose`, which run a step from the host."""

from __future__ import annotations

import collections
import functools
import operator
import os
import pathlib
import types
import warnings
import weakref
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np

from stablenum import _calls
from stablenum._checker.dump import write_dump
from stablenum._checker.inquiry import undisturbed
from stablenum._checker.policy import Patterns, Policy
from stablenum._checker.report import NonFiniteError, Report
from stablenum._checker.runner import Call, Runner

P = ParamSpec("P")
R = TypeVar("R")


class Guard(Generic[P, R]):
    """A guarded step, as `guard` returns it. As a context manager it calls `flush` on the way out."""

    def __init__(
        self,
        step: Callable[P, R],
        policy: Policy,
        on_error: Callable[[NonFiniteError], Any] | None,
        dump: pathlib.Path | None,
        max_dumps: int,
        first_step: int,
        lag: int,
    ) -> None:
        self._runner = Runner(step, policy)
        functools.update_wrapper(self, step, updated=())
        self._on_error, self._dump, self._dumps_left = on_error, dump, max_dumps
        self._step, self._lag = first_step, lag
        self._pending: collections.deque[tuple[int, Call]] = collections.deque()
        if lag:
            weakref.finalize(self, _warn_of_lost_failures, self._pending)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        __tracebackhide__ = True
        call = self._runner.dispatch(args, kwargs)
        step, self._step = self._step, self._step + 1
        if not self._lag:
            return call.result(commit=self._passes(step, call))
        # The caller may refill a NumPy buffer before this call is judged.
        call.arrays = [x.copy() if type(x) is np.ndarray else x for x in call.arrays]
        result = call.result(commit=True)
        self._pending.append((step, call))
        self._drain(self._lag)
        return result

    def flush(self) -> None:
        """Waits for the calls whose flags are unread, and raises for the first that failed."""
        self._drain(0)

    def __enter__(self) -> Guard[P, R]:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        # A NaN that is still unread often explains the error that ended the loop.
        if kind is None or issubclass(kind, Exception):
            self.flush()

    def _drain(self, keep: int) -> None:
        pending = self._pending
        while pending and (len(pending) > keep or _is_ready(pending[0][1])):
            step, call = pending.popleft()
            try:
                self._passes(step, call)
            except Exception:
                pending.clear()  # The calls after it ran on its bad state.
                raise

    def _passes(self, step: int, call: Call) -> bool:
        __tracebackhide__ = True
        report = self._runner.judge(call, unjudged=(other for _, other in self._pending))
        if report is None:
            return True
        if self._lag and call.objects:
            _calls.write_state(call.objects, call.layout.fill(call.arrays).state)
            self._pending.clear()  # Their changes have just been undone.
        inputs = self._runner.planner.inputs(call.layout, call.arrays)
        report.step = step
        error = NonFiniteError(report, inputs)
        self._write_dump(error)
        if self._on_error is None:
            raise error
        self._on_error(error)
        return False

    @undisturbed()
    def _write_dump(self, error: NonFiniteError) -> None:
        if self._dump is None or not self._dumps_left:
            return
        try:
            error.dump = write_dump(self._dump, error.report, error.inputs)
        except Exception as failure:
            error.add_note(f"No dump was written to {self._dump}: {type(failure).__name__}: {failure}")
        else:
            self._dumps_left -= 1
            error.add_note(f"The report and the inputs are in {error.dump}. Open them with sn.load_dump.")


def _is_ready(call: Call) -> bool:
    # Processes must fail at the same call, since the replay needs them all. Readiness differs among them.
    return call.program is None or (call.flag.is_fully_addressable and call.flag.is_ready())


def _warn_of_lost_failures(pending: collections.deque[tuple[int, Call]]) -> None:
    for step, call in pending:
        if not call.flag:
            warnings.warn(
                f"Step {step} looks non-finite and was never reported. Call .flush() after the last step.",
                stacklevel=1,
            )
            return


def _count(name: str, value: Any) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"`{name}` must be an integer, not {value!r}.") from None
    if count < 0:
        raise ValueError(f"`{name}` must be 0 or more, not {count}.")
    return count


def guard(
    step: Callable[P, R],
    *,
    ignore: Patterns = (),
    allow_inf: bool | Patterns = False,
    on_error: Callable[[NonFiniteError], Any] | None = None,
    dump: str | os.PathLike[str] | None = None,
    max_dumps: int = 3,
    first_step: int = 0,
    lag: int = 0,
) -> Guard[P, R]:
    """Wraps a step so that a NaN or an infinity in its outputs raises, and names the line that made it.

    A healthy call pays for one flag, fused into the step's own executable. A failing call is replayed
    under the tracer. NNX objects among the arguments then keep their state from before that call.

    Args:
      step: any function that JAX can trace, jitted or not. `guard` compiles it. For a decorator with
        options, write `@functools.partial(sn.guard, lag=2)`.
      ignore: glob patterns of the output paths that are not checked.
      allow_inf: True, or patterns of the output paths that may be infinite, though never NaN.
      on_error: called with the error instead of raising it. The call then returns its bad outputs.
      dump: a folder that gets the report and the inputs of a failing call. See `load_dump`.
      max_dumps: the most dumps that this guard writes.
      first_step: the number of the first call, for a run that resumes.
      lag: how many calls may go unjudged, so that the host need not wait for the device. A failure then
        surfaces up to `lag` calls late, with its own step and inputs. End the run with `.flush()`.

    Returns:
      A function with the signature and results of `step`.

    Raises:
      NonFiniteError: from the returned function, when an output or a watched value is not finite.

    Examples:
      >>> import jax, jax.numpy as jnp, stablenum as sn
      >>> step = sn.guard(jax.jit(jax.grad(jnp.linalg.norm)))
      >>> step(jnp.array([0.0, 2.0])).tolist()
      [0.0, 1.0]
      >>> try:
      ...     step(jnp.zeros(2))
      ... except sn.NonFiniteError as error:
      ...     print(error.step, error.report.origin.cause)
      1 derivative of sqrt at 0
    """
    if on_error is not None and not callable(on_error):
        raise TypeError(f"`on_error` must be a function of the error, such as `print`, not {on_error!r}.")
    if dump is not None and not isinstance(dump, (str, os.PathLike)):
        raise TypeError(f"`dump` must be the path of a folder, not {dump!r}.")
    if dump is not None and "://" in os.fspath(dump):
        raise ValueError(f"`dump` must be a folder on a mounted file system, not the URL {dump!r}.")
    return Guard(
        step,
        Policy.of(ignore, allow_inf),
        on_error,
        None if dump is None else pathlib.Path(dump).expanduser().absolute(),
        _count("max_dumps", max_dumps),
        _count("first_step", first_step),
        _count("lag", lag),
    )


def diagnose(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Runs `fn(*args, **kwargs)` under the tracer and returns what it found.

    It raises nothing for a NaN, donates no argument and changes no NNX object. Unlike `guard` it also
    reports the faults of a healthy call: those that were masked, and the one that made `skip_nonfinite`
    skip. Side effects of `fn` happen once.

    Examples:
      >>> import jax.numpy as jnp, stablenum as sn
      >>> report = sn.diagnose(lambda x: jnp.where(x > 0, jnp.log(x), 0.0), jnp.array([-1.0, 2.0]))
      >>> report.ok, report.masked[0].cause
      (True, 'log of a negative number')
    """
    runner = Runner(fn._runner.step, fn._runner.policy) if isinstance(fn, Guard) else Runner(fn, Policy())
    report = runner.judge(runner.dispatch(args, kwargs), thorough=True)
    assert report is not None
    return report
