"""`guard` and `diagnose`, which run a step from the host."""

from __future__ import annotations

import collections
import dataclasses
import functools
import operator
import os
import pkgutil
import types
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Generic, ParamSpec, TypeVar, overload

import jax
import numpy as np

from stablenum._dump.about import About
from stablenum._dump.folders import Folder, dump_folder
from stablenum._dump.write import begin_dump, complete_dump
from stablenum._guard import ahead_of_time, donation, foreign_errors
from stablenum._guard.runner import Call, Runner
from stablenum._replay.search import Failure, undisturbed
from stablenum._report.report import NonFiniteError, Report
from stablenum._step.flatten import argument_names
from stablenum._step.policy import Patterns, Policy
from stablenum._step.step import Step

P = ParamSpec("P")
R = TypeVar("R")
_DECORATOR: Any = object()


@dataclasses.dataclass(frozen=True)
class Settings:
    """The options of `guard`, checked."""

    policy: Policy
    on_error: Callable[[NonFiniteError], Any] | None
    dump: Folder | None
    max_dumps: int
    first_step: int
    lag: int
    keep_inputs: bool


class Guard(Generic[P, R]):
    """A guarded step, as `guard` returns it. As a context manager it calls `flush` on the way out."""

    __module__ = "stablenum"

    def __init__(self, step: Callable[P, R], settings: Settings, runner: Runner | None = None) -> None:
        self._runner = runner or Runner(Step(step, settings.policy), settings.keep_inputs, settings.lag > 0)
        functools.update_wrapper(self, step, updated=())
        self._user_step, self._settings = step, settings
        self._number, self._dumps_left = settings.first_step, settings.max_dumps
        self._pending: collections.deque[Call] = collections.deque()
        self._latest_inputs: list[Any] = []
        self._exposed: set[int] = set()
        weakref.finalize(self, _warn_of_lost_failures, self._pending)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        __tracebackhide__ = True
        lag = self._settings.lag
        if len(self._pending) > lag:  # An interrupt has left a call unjudged.
            self._drain(lag)
        call = self._runner.dispatch(args, kwargs)
        call.number, self._number = self._number, self._number + 1
        if lag:
            self._outlast_the_caller(call)
        self._pending.append(call)
        self._drain(lag)
        return call.result

    def flush(self) -> None:
        """Waits for the calls that are not yet judged, and raises for the first that failed."""
        self._latest_inputs = []
        self._drain(0)

    def __enter__(self) -> Guard[P, R]:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        # A NaN that is still unread often explains the error that ended the loop.
        if kind is None or issubclass(kind, Exception):
            self.flush()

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
        signature = ahead_of_time.Signature(step, inputs)

        def finish(compiled: Any, options: Mapping[str, Any]) -> _CompiledGuard:
            return _CompiledGuard(compiled, self._settings, signature, options)

        return ahead_of_time.Stage(getattr(step.fn, name)(*inputs[0], **inputs[1]), finish)

    def __reduce__(self) -> str | tuple[Any, ...]:
        name = getattr(self, "__qualname__", "<none>")
        if "<" not in name and _is_named(self, f"{self.__dict__.get('__module__')}:{name}"):
            return name  # As a decorator, it has taken the name under which its step would be pickled.
        settings = dataclasses.replace(self._settings, first_step=self._number, max_dumps=self._dumps_left)
        return Guard, (self._user_step, settings)

    # Judging.

    def _outlast_the_caller(self, call: Call) -> None:
        """Copies the inputs that the caller may refill, or donate to another function, before they are judged."""
        arrays = [x.copy() if type(x) is np.ndarray else x for x in call.flat.arrays]
        if self._settings.keep_inputs:
            self._exposed.update(i for i, x in enumerate(self._latest_inputs) if donation.is_gone(x))
            ours = set(map(id, call.consumed))
            self._latest_inputs = [None if id(x) in ours else x for x in arrays]
            exposed = [i for i in self._exposed if i < len(arrays) and not donation.is_gone(arrays[i])]
            arrays = donation.with_copies(arrays, exposed, None)
        call.flat = call.flat._replace(arrays=arrays)

    def _drain(self, keep: int) -> None:
        __tracebackhide__ = True
        pending = self._pending
        while pending and (len(pending) > keep or _is_ready(pending[0])):
            call = pending[0]
            try:
                error = self._judge(call)
            except Exception:
                pending.clear()  # The calls after it ran on its bad state.
                raise
            except BaseException as interrupt:
                call.consumed = ()  # The caller may never get the results.
                interrupt.add_note(
                    f"Step {call.number} is not yet judged. The next call or .flush() does that."
                )
                raise
            pending.popleft()
            if error is None:
                continue
            if self._settings.on_error is None or call.flat.objects:
                pending.clear()  # They ran on its bad state, or their changes have just been undone.
            if self._settings.on_error is None:
                raise error
            self._settings.on_error(error)  # type: ignore[arg-type]

    def _judge(self, call: Call) -> Exception | None:
        with undisturbed():
            bad, assertion = (
                self._runner.failed_checks(call),
                foreign_errors.failed_assertion(call.assertions),
            )
            if (bad or assertion) and (error := self._investigate(call, bad, assertion)):
                return error
        call.release()
        return None

    def _investigate(self, call: Call, bad: dict[Any, Any], assertion: Exception | None) -> Exception | None:
        runner = self._runner
        if certain := bool(assertion or call.plan is None or call.plan.is_certain(bad)):
            call.undo()
        failure = Failure({}, {}, raised=True) if assertion else runner.failure(call, bad)
        if certain and self._settings.on_error is None and not self._settings.lag:
            call.result = None  # Nobody will get it, and the replay may need its memory.
        report = runner.explain(call, failure)
        if report.ok and not certain:
            return None
        call.undo()
        report.step = call.number
        inputs = runner.step.inputs(call.flat) if call.has_inputs else None
        error: Any = assertion or NonFiniteError(report, inputs)
        if assertion:
            error.report, error.step, error.inputs, error.dump = report, call.number, inputs, None
            foreign_errors.annotate(error, report)
        self._write_dump(error)
        return error

    def _write_dump(self, error: NonFiniteError) -> None:
        folder = self._settings.dump
        if folder is None or not self._dumps_left:
            return
        try:
            names = argument_names(self._user_step, len(error.inputs[0]) if error.inputs else 0)
            about = About(getattr(self, "__name__", "step"), names, {"lag": self._settings.lag})
            first = Report(outputs=error.report.outputs, step=error.step)
            error.dump = begin_dump(folder, first, error.inputs, about)
            complete_dump(error.dump, error.report)
        except Exception as failure:
            error.add_note(f"No dump was written to {folder}: {type(failure).__name__}: {failure}")
        else:
            self._dumps_left -= 1
            error.add_note(f"The report and the inputs are in {error.dump}. Open them with sn.load_dump.")


class _CompiledGuard(Guard[..., Any]):
    """A guarded executable. It has the attributes of JAX's, such as `cost_analysis`."""

    def __init__(
        self,
        compiled: Any,
        settings: Settings,
        signature: ahead_of_time.Signature,
        options: Mapping[str, Any],
    ) -> None:
        super().__init__(
            compiled, settings, signature.runner(compiled, options, settings.keep_inputs, settings.lag > 0)
        )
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


def _is_ready(call: Call) -> bool:
    # Processes must fail at the same call, since the replay needs them all. Readiness differs among them.
    return not isinstance(call.sums, jax.Array) or (jax.process_count() == 1 and call.sums.is_ready())


def _warn_of_lost_failures(pending: collections.deque[Call]) -> None:
    for call in pending:
        sums = np.asarray(call.sums)
        suspect = np.isnan(sums).any() or (call.plan and np.isinf(sums[list(call.plan.strict)]).any())
        if suspect or (call.seen and (np.asarray(call.seen.alarms) > 1).any()):
            warnings.warn(
                f"Step {call.number} looks non-finite and was never reported. Call .flush() after the last step.",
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
) -> Any:
    """Wraps a step so that a NaN or an infinity in its outputs raises, and names the line that made it.

    A healthy call runs the step as it is, and pays for one more read of its results. A failing call is
    replayed operation by operation. NNX objects among the arguments then keep their state from before it.

    Args:
      step: a jitted function, or a plain one, which is then jitted. Leave it out for a decorator with
        options, as in `@sn.guard(lag=2)`.
      ignore: glob patterns of the output paths that are not checked.
      allow_inf: True, or patterns of the output paths that may be infinite, though never NaN.
      on_error: called with the error instead of raising it. The call then returns its bad outputs.
      dump: a folder that gets the report and the inputs of a failing call. See `load_dump`.
      max_dumps: the most dumps that this guard writes.
      first_step: the number of the first call, for a run that resumes.
      lag: how many calls may go unjudged, so that the host need not wait for the device. A failure then
        surfaces up to `lag` calls late, with its own step and inputs. End the run with `.flush()`.
      keep_inputs: whether to keep a call's inputs until it is judged, although the step donates them. With
        False nothing is copied, and a failing call whose inputs are gone has no origin.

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
    if not isinstance(keep_inputs, bool):
        raise TypeError(f"`keep_inputs` must be True or False, not {keep_inputs!r}.")
    settings = Settings(
        Policy.of(ignore, allow_inf),
        on_error,
        None if dump is None else dump_folder(dump),
        _count("max_dumps", max_dumps),
        _count("first_step", first_step),
        _count("lag", lag),
        keep_inputs,
    )
    return functools.partial(Guard, settings=settings) if step is _DECORATOR else Guard(step, settings)


def diagnose(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Runs `fn(*args, **kwargs)` once, replays it, and returns what it found.

    It raises nothing for a NaN, donates no argument and changes no NNX object. Unlike `guard` it also
    reports the faults of a healthy call: those that were masked, and the one that made `skip_nonfinite`
    skip. Side effects of `fn` happen once.

    Examples:
      >>> import jax.numpy as jnp, stablenum as sn
      >>> report = sn.diagnose(lambda x: jnp.where(x > 0, jnp.log(x), 0.0), jnp.array([-1.0, 2.0]))
      >>> report.ok, report.masked[0].cause
      (True, 'log of a negative number')
    """
    step = Step(fn._runner.step.given, fn._settings.policy) if isinstance(fn, Guard) else Step(fn, Policy())
    if isinstance(fn, _CompiledGuard):
        args, kwargs = fn._signature.complete(args, kwargs)
    runner = Runner(step)
    call = runner.dispatch(args, kwargs)
    call.undo()
    with undisturbed():
        failure = runner.failure(call, runner.failed_checks(call))
        call.result = None
        return runner.explain(call, failure, finds_masked=True)
