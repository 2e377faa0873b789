"""Guesses what each input of a traced step is for. It compiles nothing and runs nothing.

Shapes do not tell roles, so the flow of values comes first: a parameter is what a differentiated function
reads and a gradient then updates. Names and shapes decide only what that leaves open.
"""

from __future__ import annotations

import collections
import enum
import functools
import math
import operator
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from stablenum._jaxpr import dataflow, source
from stablenum._jaxpr.nodes import Aval, Node, Value
from stablenum._step.traced import TracedStep
from stablenum._tree import is_inexact

_DATA_NAMES = re.compile(r"\b([xy]s?|batch|data|inputs?|images?|labels?|targets?|tokens|obs|examples)\b")
_PARAMETER_NAMES = re.compile(r"(\b|_)(params?|parameters|model|variables|net|theta|kernel|bias)\b|^w\d?\b")
_STATE_NAMES = re.compile(r"(\b|_)(carry|hidden|cache)\b|\brunning_|^(\w*state|h|c)(/\d+)*$")
_OPTIMIZER_NAMES = re.compile(r"\bopt(imizer)?_state\b")


class Role(enum.Enum):
    DATA = "data"
    PARAMETER = "parameter"
    OPTIMIZER = "optimizer state"
    STATE = "state"  # Batch statistics, a recurrent carry.
    FIXED = "fixed"  # Keys, lone scalars, tables of constants.


class Roles(NamedTuple):
    """The guess for one step.

    Attributes:
      of: the role of each flat input.
      batched: the positions of the data that share the batch's leading axis.
      batch_size: the length of that axis, or 0 if there is no such data.
      updates: by position, for each result that is the new value of an input, that input.
      from_gradient: the positions of the results that are a gradient, or are computed from one.
    """

    of: tuple[Role, ...]
    batched: tuple[int, ...]
    batch_size: int
    updates: Mapping[int, int] = {}
    from_gradient: frozenset[int] = frozenset()

    @classmethod
    def given(cls, roles: Sequence[Role], shapes: Sequence[tuple[int, ...]]) -> Roles:
        """Finds the batch: the leading axis that most data share. Vectors alone count for less."""
        groups = collections.defaultdict(list)
        for i, shape in enumerate(shapes):
            if roles[i] is Role.DATA and shape:
                groups[shape[0]].append(i)

        def weight(size: int) -> tuple[bool, int, int]:
            members = [shapes[i] for i in groups[size]]
            return max(map(len, members)) > 1, len(members), sum(map(math.prod, members))

        size = max(groups, key=weight, default=0)
        return cls(tuple(roles), tuple(groups[size]), size)

    def positions(self, role: Role) -> tuple[int, ...]:
        return tuple(i for i, own in enumerate(self.of) if own is role)


def guess_roles(step: TracedStep) -> Roles:
    """Returns the role of each of the step's flat inputs, in the order of `step.input_paths`."""
    return _Guess(step).roles()


class _Source(NamedTuple):
    """Where a value comes from. Each set of inputs is an integer with a bit for each.

    Attributes:
      inputs: all that it depends on.
      continues: those of which it is a new version, made outside any differentiated function.
      is_gradient: whether a gradient went into it, with no forward pass since.
      is_late: whether a gradient went into it at all.
    """

    inputs: int = 0
    continues: int = 0
    is_gradient: bool = False
    is_late: bool = False


def _join(sources: Iterable[_Source]) -> _Source:
    return _Source(*(functools.reduce(operator.or_, field) for field in zip(*sources, strict=True)))


class _Sources(dataflow.Forward[_Source]):
    """Finds the source of each value.

    Attributes:
      read: the inputs that a differentiated function reads, other than through an earlier update.
      meet_gradient: those that are combined with a gradient outside it.
    """

    def __init__(self) -> None:
        self.read = self.meet_gradient = 0

    def constant(self, value: Value, aval: Aval) -> _Source:
        return _Source()

    def join(self, facts: Sequence[_Source]) -> _Source:
        return _join(facts)

    def enters(self, node: Node) -> bool:
        return {"jvp", "transpose"}.isdisjoint(source.transformations(node))

    def primitive(self, node: Node, facts: list[_Source]) -> list[_Source]:
        whole, results = _join(facts), node.eqn.outvars
        if not self.enters(node):
            self.read |= _join(fact for fact in facts if not fact.is_late).inputs
            backward = "transpose" in source.transformations(node)
            return [_Source(whole.inputs, 0, backward, backward or whole.is_late)] * len(results)
        self.meet_gradient |= whole.inputs if whole.is_gradient else 0

        def result(aval: Aval) -> _Source:
            pairs = zip(facts, node.eqn.invars, strict=True)
            alike = _join(fact for fact, atom in pairs if _size(atom.aval) == _size(aval))
            is_gradient = whole.is_gradient and is_inexact(aval)
            return whole._replace(continues=alike.continues, is_gradient=is_gradient)

        return [result(var.aval) for var in results]


def _members(bits: int) -> Iterator[int]:
    while bits:
        yield (last := bits.bit_length() - 1)
        bits ^= 1 << last


def _size(aval: Aval) -> int:
    return math.prod(getattr(aval, "shape", ()))


def _type(aval: Aval) -> tuple[tuple[int, ...], Any]:
    return getattr(aval, "shape", ()), getattr(aval, "dtype", None)


def is_key(aval: Aval) -> bool:
    shape, dtype = _type(aval)
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) or (dtype == np.uint32 and shape[-1:] == (2,))


def _argument(path: str) -> str:
    return "/".join(path.split("/")[: 2 if re.match(r"args/\d", path) else 1])


class _Guess:
    """Each stage gives a role to some of the inputs that have none yet."""

    def __init__(self, step: TracedStep) -> None:
        self.paths, self.out_paths = step.input_paths, step.results.paths
        self.avals: list[Any] = [var.aval for var in step.body.invars]
        self.shapes = [_type(aval)[0] for aval in self.avals]
        self.flow = _Sources()
        self.outs = self.flow.run(step.body, [_Source(1 << i, 1 << i) for i in range(len(self.avals))])
        self.out_types = [_type(atom.aval) for atom in step.body.outvars]
        self.outputs_like = collections.defaultdict(list)
        for j, atom in enumerate(step.body.outvars):
            self.outputs_like[_type(atom.aval)].append(j)
        self.arguments = collections.defaultdict(list)
        for i, path in enumerate(self.paths):
            self.arguments[_argument(path)].append(i)
        self.found: dict[int, Role] = {}
        self.taken: set[int] = set()  # The outputs that are the new version or the gradient of an input.

    def roles(self) -> Roles:
        for stage in (self._updated, self._differentiated, self._carried, self._unchanged):
            self.found.update({i: role for i in self._open() if (role := stage(i))})
        self.found.update(dict.fromkeys(self._open(), Role.DATA))
        roles = [self.found[i] for i in range(len(self.avals))]
        if set(roles) <= {Role.PARAMETER, Role.FIXED} and len(self.paths) == 1 and self._may_be_data(0):
            roles = [Role.PARAMETER if _PARAMETER_NAMES.search(self.paths[0]) else Role.DATA]
        guess = Roles.given(roles, self.shapes)
        roles = [Role.FIXED if self._is_table(i, guess) else role for i, role in enumerate(roles)]
        late = frozenset(j for j, out in enumerate(self.outs) if out.is_gradient)
        return Roles.given(roles, self.shapes)._replace(updates=self._updates(roles), from_gradient=late)

    def _updates(self, roles: Sequence[Role]) -> dict[int, int]:
        """A new weight also continues Adam's moments, so the results with the fewest choices go first."""
        tails = [path.removeprefix(_argument(path)) for path in self.paths]

        def choices(j: int) -> list[int]:
            inputs = (i for i in _members(self.outs[j].continues) if roles[i] is not Role.DATA)
            fitting = (i for i in inputs if self.out_paths[j].endswith(tails[i]) and self._is_like(i, j))
            return sorted(fitting, key=lambda i: -len(tails[i]))

        updated: dict[int, int] = {}
        for j, inputs in sorted(
            enumerate(map(choices, range(len(self.outs)))), key=lambda pair: len(pair[1])
        ):
            if free := [i for i in inputs if i not in updated]:
                updated[free[0]] = j
        return dict(sorted((j, i) for i, j in updated.items()))

    def _may_be_data(self, i: int) -> bool:
        return bool(self.shapes[i]) and not is_key(self.avals[i])

    def _open(self) -> list[int]:
        return [i for i in range(len(self.avals)) if i not in self.found]

    def _like(self, i: int) -> list[int]:
        return self.outputs_like[_type(self.avals[i])]

    def _is_like(self, i: int, j: int) -> bool:
        return _type(self.avals[i]) == self.out_types[j]

    def _shares_name(self, i: int, j: int) -> bool:
        """Tells whether an output's path ends as the input's does, as `out/0/w` and `params/w` do."""
        tail = self.paths[i].removeprefix(_argument(self.paths[i]))
        return self.paths[i] == self.out_paths[j] or (
            bool(tail.strip("/0123456789")) and self.out_paths[j].endswith(tail)
        )

    def _is_named_data(self, i: int) -> bool:
        return bool(_DATA_NAMES.fullmatch(_argument(self.paths[i])))

    def _updated(self, i: int) -> Role | None:
        if is_key(self.avals[i]):
            return Role.FIXED
        versions = [j for j in self._like(i) if self.outs[j].continues >> i & 1]
        is_read = self.flow.read >> i & 1
        if _OPTIMIZER_NAMES.search(self.paths[i]):
            role = Role.OPTIMIZER
        elif not versions or self._is_named_data(i):
            return None
        elif is_read and any(self.outs[j].is_gradient for j in versions):
            role = Role.PARAMETER
        elif not is_read and self.flow.meet_gradient >> i & 1:
            role = Role.OPTIMIZER
        else:
            return None
        self.taken.update(j for j in versions if self.outs[j].is_gradient or not self.shapes[i])
        return role

    def _differentiated(self, i: int) -> Role | None:
        """A step such as `jax.grad(loss)` returns the gradient itself."""
        if not (self.flow.read >> i & 1 and is_inexact(self.avals[i])) or self._is_named_data(i):
            return None
        needs_name = not self.shapes[i] or Role.PARAMETER in self.found.values()
        for j in self._like(i):
            if (
                j not in self.taken
                and self.outs[j].is_gradient
                and (not needs_name or self._shares_name(i, j))
            ):
                self.taken.add(j)
                return Role.PARAMETER
        return None

    def _carried(self, i: int) -> Role | None:
        """A result that merely has an input's shape may be a prediction, so it takes a second sign."""
        if not self.shapes[i]:
            return Role.FIXED
        if self._is_named_data(i):
            return None
        if "batch_stats" in self.paths[i]:
            return Role.STATE
        for j in self._like(i):
            if j in self.taken or not self.outs[j].inputs >> i & 1:
                continue
            is_same = self.outs[j] == _Source(1 << i, 1 << i)
            if is_same and _PARAMETER_NAMES.search(self.paths[i]):
                return Role.PARAMETER
            # State comes back in the order in which it went in, and some data must be left to come after it.
            in_order = i == j and all(k in self.found for k in range(i)) and 0 < i < len(self.avals) - 1
            if self._shares_name(i, j) or _STATE_NAMES.search(self.paths[i]) or in_order:
                self.taken.add(j)
                is_trained = not self.flow.read and _PARAMETER_NAMES.search(self.paths[i])
                self.found[i] = Role.PARAMETER if is_trained else Role.STATE
                return self.found[i]
        return None

    def _unchanged(self, i: int) -> Role | None:
        """What the step only reads is data, unless it looks like a model: a frozen or a target network."""
        path, siblings = self.paths[i], self.arguments[_argument(self.paths[i])]
        if self._is_named_data(i):
            return None
        trained = [k for k, role in self.found.items() if role is Role.PARAMETER]
        shapes = [self.shapes[k] for k in siblings]
        is_model = bool(_PARAMETER_NAMES.search(path))
        if not is_model and _DATA_NAMES.search(path):
            return None
        is_model |= any(k in trained for k in siblings)
        is_model |= len(shapes) > 1 and shapes == [self.shapes[k] for k in trained]
        if not trained and siblings[0] == 0:  # By JAX's custom the parameters come first.
            later = {shape[0] for shape in self.shapes[len(siblings) :] if shape}
            is_model |= bool(later) and (len(siblings) > 1 or self.shapes[i][0] not in later)
        if not is_model:
            return None
        is_statistic = path.rpartition("/")[2] in ("mean", "var")
        return Role.PARAMETER if is_inexact(self.avals[i]) and not is_statistic else Role.STATE

    def _is_table(self, i: int, guess: Roles) -> bool:
        """A vector of floats that has no rows holds such as class weights or the scales of features."""
        is_vector = len(self.shapes[i]) == 1 and is_inexact(self.avals[i])
        if guess.of[i] is not Role.DATA or i in guess.batched or not is_vector:
            return False
        (size,), data = self.shapes[i], guess.positions(Role.DATA)
        if any(len(self.shapes[k]) > 1 and self.shapes[k][0] == size for k in data):
            return False
        if len(self.arguments[_argument(self.paths[i])]) == 1:
            return not self._is_named_data(i)
        # Inside a batch it may have an entry for each edge or graph, so it must match a feature axis too.
        has_ids = any(self.shapes[k] == (size,) and not is_inexact(self.avals[k]) for k in data)
        matrices = (self.shapes[k] for k in (*guess.batched, *guess.positions(Role.PARAMETER)))
        return not has_ids and any(len(shape) > 1 and shape[-1] == size for shape in matrices)
