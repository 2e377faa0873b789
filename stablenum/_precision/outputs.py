"""What each output is compared with: its value in float64, or for state the change that the step makes."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
import re
from collections.abc import Iterable, Sequence

import numpy as np

from stablenum._jaxpr import dataflow
from stablenum._jaxpr.dataflow import Place
from stablenum._jaxpr.nodes import Aval, Body, Node, Value
from stablenum._primitives import Kind
from stablenum._step.roles import Role, Roles, is_key
from stablenum._step.traced import TracedStep
from stablenum._tree import is_inexact

_STATE_NAMES = re.compile(r"(\b|_)(ema|avg|average|running|target|total|acc|accumulator|clock)(\b|_)")


def inner(x: np.ndarray, y: np.ndarray) -> float:
    """`np.vdot` would wake the threads of BLAS for each leaf, which took 20 times as long beside XLA's."""
    return float(np.einsum("i,i", np.ravel(x).conj(), np.ravel(y), dtype=np.result_type(x, y, float)).real)


def norm(x: np.ndarray) -> float:
    """An infinity that both runs share, as in a mask, leaves a NaN in their difference. It adds nothing."""
    found = math.sqrt(inner(x, x))
    return found if math.isfinite(found) else math.sqrt(inner(*[x[np.isfinite(x)]] * 2))


def ratio(error: float, size: float) -> float:
    return error / size if size else math.inf if error else 0.0


@dataclasses.dataclass(eq=False)
class Output:
    """One result of the step.

    Attributes:
      true: its value in float64.
      updates: for state, the position of the input that it is the new value of.
      role: that input's.
      before: that input, or else 0.
      parameter: for a gradient and what is computed from one, the position of the parameter that it is for.
      tree: the path of the tree that has one such output for each parameter.
    """

    position: int
    path: str
    dtype: np.dtype
    true: np.ndarray
    from_gradient: bool = False
    updates: int | None = None
    role: Role | None = None
    before: np.ndarray | float = 0.0
    parameter: int | None = None
    tree: str | None = None

    @property
    def is_float(self) -> bool:
        return is_inexact(self)

    @property
    def change(self) -> np.ndarray:
        return self.true - self.before

    @functools.cached_property
    def size(self) -> float:
        return norm(self.change)

    @functools.cached_property
    def magnitude(self) -> float:
        return norm(self.true)

    def error(self, value: np.ndarray) -> float:
        difference = value - self.true.astype(np.result_type(self.true, float), copy=False)
        if not np.isfinite(difference).all() and (np.isfinite(self.true) & ~np.isfinite(value)).any():
            return math.inf
        return ratio(norm(difference), self.size)


def describe(
    step: TracedStep, roles: Roles, inputs: Sequence[Value], true: Sequence[np.ndarray]
) -> list[Output]:
    avals = [atom.aval for atom in step.body.outvars]
    compared = [j for j in step.heeded if true[j].size and not is_key(avals[j])]
    outputs = [Output(j, step.results.paths[j], avals[j].dtype, true[j]) for j in compared]
    sums = _Summands().run(step.body, [frozenset([i]) for i in range(len(inputs))])
    by_name: dict[str, list[int]] = {}
    for i in roles.positions(Role.PARAMETER):
        by_name.setdefault(step.input_paths[i].rpartition("/")[2], []).append(i)
    for output in filter(lambda output: output.is_float, outputs):
        j = output.position
        output.from_gradient = j in roles.from_gradient
        alike = (i for i in sums[j] if inputs[i].shape == true[j].shape and inputs[i].dtype == output.dtype)
        guess = roles.updates.get(j) if output.from_gradient else None
        _find_input(output, [i for i in alike if _is_state(step, roles, i, j)], guess, inputs)
        output.role = None if output.updates is None else roles.of[output.updates]
        if output.from_gradient:
            _find_parameter(output, step.input_paths, by_name.get(output.path.rpartition("/")[2], []))
    return outputs


def _find_input(output: Output, terms: Iterable[int], guess: int | None, inputs: Sequence[Value]) -> None:
    """Takes the nearest of the inputs that it adds to. The flow alone can take a momentum for it."""
    changes = {i: norm(output.true - np.asarray(inputs[i])) for i in {*terms, guess} if i is not None}
    to_beat = output.magnitude if guess is None else changes[guess] / 10
    output.updates = min((i for i in changes if changes[i] < to_beat), key=changes.__getitem__, default=guess)
    output.before = 0.0 if output.updates is None else np.asarray(inputs[output.updates])


def _is_state(step: TracedStep, roles: Roles, i: int, j: int) -> bool:
    """`x + small` is no update of x unless x looks like state. It may be a residual layer, or a series."""
    path, paths = step.input_paths[i], step.results.paths
    if _STATE_NAMES.search(path) or path == paths[j] or roles.of[i] in (Role.STATE, Role.OPTIMIZER):
        return True
    tail = path.partition("/")[2]
    shares_name = bool(tail) and paths[j].endswith(f"/{tail}")
    return len(paths) > 1 and (i == j or shares_name or i in roles.updates.values())


def _find_parameter(output: Output, paths: Sequence[str], candidates: Sequence[int]) -> None:
    """`out/1/mu/dense/kernel` is for `params/dense/kernel`, with which it shares the longest ending."""
    own = output.path.split("/")[::-1]
    shared = {
        i: sum(itertools.takewhile(bool, map(operator.eq, own, paths[i].split("/")[::-1])))
        for i in candidates
    }
    best = max(shared, key=shared.__getitem__, default=None)
    ending = own[: 1 if best is None else shared[best]]
    is_numbered = all(map(str.isdigit, ending))
    # Keras keeps all moments in one list, whose numbers are not those of the parameters.
    if best is not None and not (is_numbered and output.role is Role.OPTIMIZER):
        output.parameter = best
    if output.parameter is not None or (is_numbered and len(own) > 2):
        output.tree = "/".join(own[len(ending) :][::-1])


def upstream(body: Body, outputs: Sequence[Output]) -> set[Node | None]:
    """Returns the nodes on which these outputs depend, with the loops and calls that they come out of."""

    def before(place: Place) -> list[Place]:
        if (node := place.producer) is None or node.is_call:
            return dataflow.passed_from(place)
        if node.name == "while":
            return [*dataflow.passed_from(place), Place(node.bodies[0], node.bodies[0].outvars[0])]
        steering = dataflow.operands(node)[: node.name == "cond"]
        return [*dataflow.passed_from(place), *steering] if node.bodies else dataflow.operands(node)

    ends = (Place(body, body.outvars[output.position]) for output in outputs)
    return {place.producer for place in dataflow.backward(ends, before)}


class _Summands(dataflow.Forward[frozenset[int]]):
    """Finds the inputs that are a term of each value, perhaps scaled, cast or clipped."""

    def constant(self, value: Value, aval: Aval) -> frozenset[int]:
        return frozenset()

    def join(self, facts: Sequence[frozenset[int]]) -> frozenset[int]:
        return frozenset().union(*facts)

    def primitive(self, node: Node, facts: list[frozenset[int]]) -> list[frozenset[int]]:
        if node.op.kind is Kind.IDENTITY and len(facts) == len(node.eqn.outvars):
            return facts
        sizes = [math.prod(getattr(atom.aval, "shape", ())) for atom in node.eqn.invars]
        is_scaling = node.name in ("mul", "div") and (min(sizes) < max(sizes) or max(sizes) == 1)
        passes = is_scaling or node.op.copies or node.name in ("add", "add_any", "sub", "scatter-add", "rem")
        return [self.join(facts) if passes else frozenset()] * len(node.eqn.outvars)
