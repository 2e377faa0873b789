"""A Keras model's train, test or predict step, as a function whose arguments and results have Keras's paths.

All that relies on the inside of Keras's JAX trainer is here and in `hooks.py`.
`tests/test_keras.py` tries each part.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp

from stablenum._marks import mark
from stablenum._stabilize import stabilize
from stablenum._tree import is_inexact

try:
    import keras
    from keras.src.trainers.data_adapters import data_adapter_utils
except ModuleNotFoundError as error:
    if error.name == "keras":
        raise ImportError(
            "sn.keras needs Keras 3. Install it with `pip install 'stablenum[keras]'`."
        ) from error
    raise ImportError(
        f"sn.keras needs Keras's JAX backend, and Keras looked for {error.name}: set KERAS_BACKEND=jax."
    ) from error

Callback: Any = keras.callbacks.Callback
State = tuple[list[Any], ...]  # As Keras passes it: trainable, other, optimizer's and metrics' variables.
Named = dict[str, Any]
Kind = Literal["train", "test", "predict"]

_BATCH = ("x", "y", "sample_weight")
_LOSS = "compute_loss_and_updates"
# Since 3.16 Keras stacks the batches of one execution, or lists them in this class if they are too few.
_BATCH_LIST = getattr(data_adapter_utils, "PartialBatchList", None)
# No gradient overflows for its size under so small a loss scale, which is 25 halvings below Keras's first.
_LEAST_LOSS_SCALE = 2.0**-10


def check_backend() -> None:
    if (backend := keras.config.backend()) != "jax":
        raise RuntimeError(f"sn.keras.Guard needs Keras's JAX backend, not {backend}: set KERAS_BACKEND=jax.")


def check_model(model: Any, kind: Kind) -> None:
    maker = f"make_{kind}_function"
    if getattr(getattr(model, maker), "__func__", None) is not getattr(keras.Model, maker):
        raise TypeError(
            f"sn.keras.Guard runs the model's {kind}_step, and cannot tell what its own {maker} adds. "
            f"Override {kind}_step instead."
        )


class ModelStep:
    """The `train_step`, the `test_step` or the `predict_step` of a model.

    Attributes:
      paths: for each list of the state, the path of each variable.
      run: takes the variables by path and a named batch, and returns the new variables and the logs. A
        prediction returns its outputs, and only the variables that are not trainable.
      scan: does so for `steps_per_execution` stacked batches. None where Keras would not scan either.
    """

    def __init__(self, model: Any, kind: Kind, state: State, repair: bool) -> None:
        self._model, self.kind, self._repair = model, kind, repair
        self._keras_function = getattr(model, f"{kind}_function")
        self.paths = _unique_paths(self._variables())

        def step(variables: Named, batch: Named) -> Named:
            return self._step(variables, batch)

        def scan(variables: Named, batches: Named) -> Named:
            def body(variables: Named, batch: Named) -> tuple[Named, Named]:
                out = self.run(variables, batch)
                return out["variables"], out["logs"]

            variables, logs = jax.lax.scan(body, variables, batches)
            return {
                "each": {"logs": logs},
                "logs": jax.tree.map(lambda x: x[-1], logs),
                "variables": variables,
            }

        step.__name__ = step.__qualname__ = f"{kind}_step"
        self.run: Any = _Eager(step)
        self.scan: Any = None
        is_compiled = model.jit_compile and not model.run_eagerly
        if is_compiled and kind == "predict":  # It leaves the weights as they are, so nothing is donated.
            self.run = jax.jit(step)
        elif is_compiled:
            places = None
            if keras.distribution.distribution() is not None:
                places = {"logs": None, "variables": {p: x.sharding for p, x in self.name(state).items()}}
            self.run = jax.jit(step, donate_argnums=0, out_shardings=places)
            if model.steps_per_execution > 1 and _BATCH_LIST:
                self.scan = jax.jit(scan, donate_argnums=0, out_shardings=places and {"each": None, **places})

    def _variables(self) -> list[list[Any]]:
        model = self._model
        if self.kind == "predict":
            return [model.trainable_variables, model.non_trainable_variables]
        optimizer = [model.optimizer.variables] if self.kind == "train" else []
        return [model.trainable_variables, model.non_trainable_variables, *optimizer, model.metrics_variables]

    def stands_for(self, model: Any, state: State) -> bool:
        """Keras makes a new function after `compile`, and traces again when a layer has been frozen."""
        is_same = model is self._model and getattr(model, f"{self.kind}_function") is self._keras_function
        return is_same and list(map(len, state)) == list(map(len, self.paths))

    def name(self, state: Sequence[Sequence[Any]]) -> Named:
        return {
            path: x
            for paths, arrays in zip(self.paths, state, strict=True)
            for path, x in zip(paths, arrays, strict=True)
        }

    def state(self, variables: Named) -> State:
        return tuple([variables[path] for path in paths] for paths in self.paths)

    def take(self, iterator: Iterator[Any]) -> Named | list[Named]:
        """Returns the batches of one execution: stacked if Keras would scan over them, or else in a list."""
        data, count = next(iterator), self._model.steps_per_execution
        if count == 1 or _BATCH_LIST is None:
            return list(map(_named, [data, *itertools.islice(iterator, count - 1)]))
        if isinstance(data, _BATCH_LIST):
            return list(map(_named, data))
        return _named(data) if self.scan and _length(data) == count else _unstack(_named(data))

    def put_back(self, variables: Named) -> None:
        """During an epoch the model's variables are empty, and its trainer holds the latest results."""
        self._model._jax_state = None
        for path, variable in self.name(self._variables()).items():
            variable.assign(variables[path])

    def current(self) -> Named:
        """Returns what the model's variables hold."""
        return {path: variable.value for path, variable in self.name(self._variables()).items()}

    def metrics(self, variables: Named) -> Named:
        """Returns the results of the model's metrics."""
        mapping = [(variable, variables[path]) for path, variable in self.name(self._variables()).items()]
        with keras.StatelessScope(mapping):
            return self._model.get_metrics_result()

    def with_nan_metrics(self, variables: Named) -> Named:
        """A metric that has seen no batch gives 0, which would pass for the best loss of the run."""
        floats = [path for path in self.paths[-1] if is_inexact(variables[path])]
        return variables | {path: variables[path] * jnp.nan for path in floats}

    def with_metrics_of(self, other: Named, variables: Named) -> Named:
        return variables | {path: other[path] for path in self.paths[-1]}

    def _step(self, variables: Named, batch: Named) -> Named:
        data = batch["data"] if "data" in batch else tuple(batch[part] for part in _BATCH if part in batch)
        if self.kind == "predict":
            outputs, others = self._model.predict_step(self.state(variables), data)
            return {"outputs": outputs, "variables": dict(zip(self.paths[1], others, strict=True))}
        with contextlib.ExitStack() as stack:
            if self._repair:
                stack.enter_context(_repairing(self._model))
            if self.kind == "train" and isinstance(
                self._model.optimizer, keras.optimizers.LossScaleOptimizer
            ):
                stack.enter_context(self._noticing_stalls(variables))
            logs, state = getattr(self._model, f"{self.kind}_step")(self.state(variables), data)
        return {"logs": logs, "variables": self.name(state)}

    def _noticing_stalls(self, variables: Named) -> contextlib.AbstractContextManager[None]:
        """Loss scaling takes a real NaN for an overflow, and would drop every update from then on."""
        optimizer = self._model.optimizer
        path = next(
            p for p, variable in self.name(self._variables()).items() if variable is optimizer.dynamic_scale
        )
        check_finite = optimizer.check_finite

        def check(grads: Sequence[Any]) -> Any:
            finite = check_finite(grads)
            is_stalled = jnp.logical_not(finite) & (variables[path] <= _LEAST_LOSS_SCALE)
            mark("stall", f"{optimizer.name}/stalled", [is_stalled, *jax.tree.leaves(grads)])
            return finite

        return _shadowing(optimizer, "check_finite", check)


class _Eager:
    """A step that Keras would not compile. Since it has `lower`, `guard` calls it as it is."""

    def __init__(self, step: Callable[[Named, Named], Named]) -> None:
        self._step, self.lower = step, jax.jit(step).lower

    def __call__(self, variables: Named, batch: Named) -> Named:
        return self._step(variables, batch)


def _unique_paths(groups: Sequence[Sequence[Any]]) -> list[list[str]]:
    """Keras lets two variables share a path."""
    seen: collections.Counter[str] = collections.Counter()

    def unique(path: str) -> str:
        seen[path] += 1
        return path if seen[path] == 1 else unique(f"{path}#{seen[path]}")

    return [[unique(variable.path) for variable in group] for group in groups]


def _named(data: Any) -> Named:
    return dict(zip(_BATCH, data, strict=False)) if type(data) is tuple and len(data) <= 3 else {"data": data}


def _length(stacked: Any) -> int:
    return len(jax.tree.leaves(stacked)[0])


@jax.jit
def _unstack(stacked: Named) -> list[Named]:
    return [jax.tree.map(operator.itemgetter(i), stacked) for i in range(_length(stacked))]


def one_by_one(batches: Named | list[Named]) -> list[Named]:
    """Lists what `ModelStep.take` has returned."""
    return batches if isinstance(batches, list) else _unstack(batches)


@contextlib.contextmanager
def _shadowing(owner: Any, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Gives one object another method while its step runs."""
    own, before = vars(owner), vars(owner).get(name)
    own[name] = method
    try:
        yield
    finally:
        del own[name]
        if before is not None:
            own[name] = before


@contextlib.contextmanager
def _repairing(model: Any) -> Iterator[None]:
    stabilized, calls = stabilize(getattr(model, _LOSS)), []

    def loss(*args: Any, **kwargs: Any) -> Any:
        calls.append(True)
        return stabilized(*args, **kwargs)

    with _shadowing(model, _LOSS, loss):
        yield
    if not calls:
        raise TypeError(
            f"repair=True stabilizes the model's {_LOSS}, which this train_step does not call. "
            "Leave it out, and differentiate sn.stabilize(loss) there."
        )
