"""`guard` and `diagnose`, which run a step from the host."""

from __future__ import annotations

import dataclasses
import functools
import os
import pkgutil
import types
from collections.abc import Callable, Mapping
from typing import Any, Generic, ParamSpec, TypeVar, overload

from stablenum._guard import ahead_of_time, measure
from stablenum._guard.backlog import Backlog
from stablenum._guard.calls import StepRaised
from stablenum._guard.investigation import Investigation, Tools, with_likely_cause
from stablenum._guard.runner import Runner
from stablenum._guard.settings import Settings
from stablenum._report.history import History
from stablenum._report.report import NonFiniteError, Report
from stablenum._step.policy import Patterns, Policy
from stablenum._step.step import Step

P = ParamSpec("P")
R = TypeVar("R")
_DECORATOR: Any = object()


class Guard(Generic[P, R]):
    """A guarded step, as `guard` returns it. As a context manager it calls `flush` on the way out."""

    __module__ = "stablenum"

    def __init__(self, step: Callable[P, R], settings: Settings, runner: Runner | None = None) -> None:
        self._runner = runner or Runner(Step(step, settings.policy), settings)
        functools.update_wrapper(self, step, updated=())
        self._user_step, self._settings = step, settings
        self._backlog = Backlog(Tools.of(self._runner, settings))

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        __tracebackhide__ = True
        result, errors = self._backlog.call(args, kwargs)
        if errors:
            raise errors.pop()  # A variable that held it would keep its inputs alive through the traceback.
        return result

    @property
    def history(self) -> History | None:
        """The magnitudes of the outputs in the calls that have passed, or None with `history=False`."""
        recorder = self._backlog.tools.recorder
        return recorder.history() if recorder else None

    def flush(self) -> None:
        """Waits for the calls that have not been checked yet, and raises for the first that failed."""
        __tracebackhide__ = True
        if errors := self._backlog.flush():
            raise errors.pop()

    def __enter__(self) -> Guard[P, R]:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        # A NaN that is still unread often explains the error that ended the loop.
        if kind is None or issubclass(kind, Exception):
            self.flush()

    # For the rest of the package.

    def _continue_from(self, number: int) -> None:
        """Sets the number of the next call."""
        self._backlog.number = number

    def _share_history_with(self, other: Guard[..., Any]) -> None:
        theirs = other._backlog.tools
        self._backlog.tools = self._backlog.tools._replace(recorder=theirs.recorder, losses=theirs.losses)

    # What a jitted function has too.

    def trace(self, *args: Any, **kwargs: Any) -> Any:
        """Traces the step as `jax.jit` does. What this is lowered and compiled to is guarded."""
        return self._stage("trace", args, kwargs)

    def lower(self, *args: Any, **kwargs: Any) -> Any:
        """Lowers the step as `jax.jit` does. What this is compiled to is guarded, with the same options."""
        return self._stage("lower", args, kwargs)

    def eval_shape(self, *args: Any, **kwargs: Any) -> Any:
        """Returns the shapes and dtypes of the step's results."""
        args, kwargs = self._runner.step.bind(args, kwargs)
        return self._runner.step.unbound().fn.eval_shape(*args, **kwargs)  # type: ignore[attr-defined]

    def clear_cache(self) -> None:
        """Has the next call trace and compile the step again."""
        self.flush()
        self._runner.clear_cache()
        if clear := getattr(self._runner.step.fn, "clear_cache", None):
            clear()

    def _stage(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ahead_of_time.Stage:
        step, inputs = self._runner.step.unbound(), self._runner.step.bind(args, kwargs)
        signature = ahead_of_time.LoweredCall(step, inputs)

        def finish(compiled: Any, options: Mapping[str, Any]) -> _CompiledGuard:
            return _CompiledGuard(compiled, self._settings, signature, options)

        return ahead_of_time.Stage(getattr(step.fn, name)(*inputs[0], **inputs[1]), finish)

    def __reduce__(self) -> str | tuple[Any, ...]:
        name = getattr(self, "__qualname__", "<none>")
        if "<" not in name and _is_named(self, f"{self.__dict__.get('__module__')}:{name}"):
            return name  # As a decorator, it has taken the name under which its step would be pickled.
        number, dumps_left = self._backlog.number, self._backlog.tools.dumps.left
        return Guard, (
            self._user_step,
            dataclasses.replace(self._settings, first_step=number, max_dumps=dumps_left),
        )


class _CompiledGuard(Guard[..., Any]):
    """A guarded executable. It has the attributes of JAX's, such as `cost_analysis`."""

    def __init__(
        self,
        compiled: Any,
        settings: Settings,
        signature: ahead_of_time.LoweredCall,
        options: Mapping[str, Any],
    ) -> None:
        super().__init__(compiled, settings, signature.runner(compiled, options, settings))
        self._signature = signature

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        args, kwargs = self._signature.complete(args, kwargs)
        return super().__call__(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._user_step, name)


def _is_named(x: object, name: str) -> bool:
    try:
        return pkgutil.resolve_name(name) is x
    except (ImportError, AttributeError, ValueError):
        return False


def step_of(fn: Callable[..., Any]) -> Step:
    """Returns `fn` as a step that is not strict. Of a guard it takes the step, `ignore` and `allow_inf`."""
    if isinstance(fn, Guard):
        return Step(fn._runner.step.given, dataclasses.replace(fn._settings.policy, strict=False))
    return Step(fn, Policy())


@overload
def guard(step: Callable[P, R], **options: Any) -> Guard[P, R]: ...


@overload
def guard(**options: Any) -> Callable[[Callable[P, R]], Guard[P, R]]: ...


def guard(  # type: ignore[misc]
    step: Any = _DECORATOR,
    *,
    ignore: Patterns = (),
    allow_inf: bool | Patterns = False,
    on_error: Callable[[NonFiniteError], Any] | None = None,
    dump: str | os.PathLike[str] | None = None,
    max_dumps: int = 3,
    first_step: int = 0,
    lag: int = 0,
    keep_inputs: bool = True,
    budget: float | None = None,
    history: bool = True,
    strict: bool | None = None,
) -> Any:
    """Wraps a step so that a NaN or an infinity in its outputs raises, and names the line that made it.

    A healthy call runs the step as it is, and pays for one more read of its results. A failing call is
    replayed operation by operation, and its NNX objects and `jax.Ref`s keep their state from before it.
    To have the inputs for that, each call copies what the step donates or holds in a Ref. Calls 1, 2, 4, 8
    and so on also copy their batch to the host, for the search for the rows at fault.

    Args:
      step: a jitted function, or a plain one, which is then jitted. Leave it out for a decorator with
        options, as in `@sn.guard(lag=2)`.
      ignore: glob patterns of the output paths that are not checked.
      allow_inf: True, or patterns of the output paths that may be infinite, though never NaN.
      on_error: called with the error instead of raising it. The call then returns its bad outputs.
      dump: a folder or a gs:// URL that gets the inputs of a failing call at once, and then its report.
        See `load_dump`.
      max_dumps: the most dumps that this guard writes of failures, and the most of spikes.
      first_step: the number of the first call, for a run that resumes.
      lag: how many calls may go unchecked, so that the host need not wait for the device. A failure then
        surfaces up to `lag` calls late, with its own step and inputs. End the run with `.flush()`.
      keep_inputs: whether to keep a call's inputs until it is checked, although the step donates them. With
        False nothing is copied, and a failing call whose inputs are gone has no origin.
      budget: the seconds that the search for an origin may take. The error is then raised with what is known.
      history: whether to keep each checked output's magnitude over the run, so that a report says what grew,
        and to issue a `SpikeWarning` when the loss leaps.
      strict: whether a NaN that decides a finite result, as in a comparison or an `argmax`, is a failure. By
        default it is one wherever no checked float could show it, as when a step samples a token.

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
    policy = Policy.of(ignore, allow_inf, strict)
    settings = Settings(
        policy, on_error, dump, max_dumps, first_step, lag, keep_inputs, budget, history
    ).checked()
    return functools.partial(Guard, settings=settings) if step is _DECORATOR else Guard(step, settings)


def diagnose(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Runs `fn(*args, **kwargs)` once, replays it, and returns what it found.

    It raises nothing for a NaN, donates no argument and changes no NNX object. Unlike `guard` it also
    reports the faults of a healthy call: those that were masked, those that steered it, and the one that made
    `skip_nonfinite` skip. Side effects of `fn` happen once.

    Examples:
      >>> import jax.numpy as jnp, stablenum as sn
      >>> report = sn.diagnose(lambda x: jnp.where(x > 0, jnp.log(x), 0.0), jnp.array([-1.0, 2.0]))
      >>> report.ok, report.masked[0].cause
      (True, 'log of a negative number')
    """
    step = step_of(fn)
    if isinstance(fn, _CompiledGuard):
        args, kwargs = fn._signature.complete(args, kwargs)
    settings = Settings(step.policy)
    tools = Tools.of(Runner(step, settings), settings)
    try:
        call = tools.runner.dispatch(args, kwargs)
        call.undo()
        outcome = measure.read(call)
    except StepRaised as raised:
        errors = [with_likely_cause(tools, raised)]
    else:
        return Investigation(tools, call, outcome).diagnosis()
    raise errors.pop()
