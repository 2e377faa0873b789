"""Decides whether the results of an edited step are the true ones. It never sees the edit."""

from __future__ import annotations

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from stablenum._jaxpr.nodes import Node, Value
from stablenum._patch import truth
from stablenum._patch.truth import RunRules
from stablenum._primitives import Kind
from stablenum._replay import clock
from stablenum._replay.replay import Replay
from stablenum._report.render import number
from stablenum._stabilize import nearby
from stablenum._step.roles import Role, Roles
from stablenum._tree import is_inexact
from stablenum._wide import WideProgram, WideStep
from stablenum._wide.operations import wide_dtype

Outputs = dict[int, np.ndarray]  # By their position among the step's results. The unreturned loss is at -1.

# Of an output's largest element. One rounding to bfloat16 can be off by half of this.
_TOLERANCE = 8e-3
# Sound steps of networks in bfloat16 have gradients that are off by up to 0.027.
_TOLERANCE_OF_HALF_PRECISION, _MANY_PRODUCTS = 5e-2, 6
# Of the largest element among an output's siblings. The gradient of a key's bias is 0 but for rounding.
_NOISE = 1e-3
# Adam turns that noise into updates of full size. So where its moments are returned, they are compared
# closely, and all parameters together only to this.
_TOLERANCE_OF_ADAM = 0.25
# In float64 the slope of (1 - cos(x)) / x**2 still has a digit at the smaller of these.
_STEPS = 1e-3 / nearby.RATIO**2, 1e-3 / nearby.RATIO**4


class Needs(NamedTuple):
    """What may count as the truth, given the kinds of the faults so far.

    Attributes:
      is_singular: whether any is more than an overflow or an underflow, so that float64 alone may not do.
      may_drop: whether the elements that fail may be padding.
      may_move: whether a limit at nearby arguments is the answer. An operand of the wrong sign has none.
      is_in_loss: whether all are in a differentiated function, and none in the optimizer.
    """

    is_singular: bool
    may_drop: bool
    may_move: bool
    is_in_loss: bool


class Truth(NamedTuple):
    """`slack` is how far each output may itself be off. `words` has a place for the error."""

    outputs: Outputs
    words: str = "within {} of float64"
    slack: Mapping[int, float] = {}


class Judge:
    """Holds the programs for one step and fault, which compile once."""

    def __init__(self, replay: Replay, roles: Roles, fault: Node | None, returns_loss: bool) -> None:
        self._replay, self._roles, self._fault = replay, roles, fault
        self._step, self._wide = replay.step, WideStep(replay.step, body=replay.body)
        self._positions = [check.position for check in self._step.outputs]
        self._loss = None if returns_loss else truth.unreturned_loss(replay.body, replay.phases)
        updated = {i: roles.of[roles.updates[i]] for i in self._positions if i in roles.updates}
        self._moments = {i for i, role in updated.items() if role is Role.OPTIMIZER}
        self._adapted = {i for i, role in updated.items() if role is Role.PARAMETER and self._moments}
        self._programs: dict[bool, WideProgram] = {}

    def _program(self, is_singular: bool) -> WideProgram:
        if True not in self._programs and is_singular not in self._programs:
            replay, options = self._replay, {}
            if is_singular:
                regions = truth.regions_of(replay.body, replay.phases, self._fault)
                options = {"walker": functools.partial(truth.SingularEvaluator, regions)}
            recorded = [self._loss] if self._loss else []
            self._programs[is_singular] = WideProgram(
                self._wide, (), recorded, None, self._positions, **options
            )
        return self._programs[max(self._programs)]

    def truths(self, arrays: Sequence[Value], needs: Needs) -> list[Truth]:
        """Returns what the step should give on `arrays`, if that is known."""
        inputs, program = self._wide.inputs(arrays), self._program(needs.is_singular)
        floats = {i: np.asarray(x, wide_dtype(x.dtype)) for i, x in enumerate(inputs) if is_inexact(x)}

        def run(mode: RunRules) -> Outputs:
            clock.tick(from_host=True)
            given = floats | {
                i: np.asarray(truth.moved(x, mode.shift, i))
                for i, x in floats.items()
                if mode.is_nearby and self._roles.of[i] is not Role.OPTIMIZER
            }
            found = program([given.get(i, x) for i, x in enumerate(inputs)], extra=mode)
            outputs = dict(zip(self._positions, found.outputs, strict=True))
            outputs |= {-1: found.records[self._loss][0]} if self._loss else {}
            return {i: np.full_like(x, np.nan) if found.is_cut_off else x for i, x in outputs.items()}

        found = [Truth(run(RunRules()))]
        if needs.is_singular:
            at_point = run(mode := RunRules(zero_slopes=True, drops=needs.may_drop))
            if needs.may_drop:
                at_point = {i: np.where(np.isnan(x), 0, x) for i, x in at_point.items()}
                if self._loss and not np.allclose(
                    run(mode._replace(fills=True))[-1], at_point[-1], 1e-3, 0, True
                ):
                    at_point[-1] = np.full((), np.nan)
            moved = [
                [run(mode._replace(is_nearby=True, shift=step * each)) for each in truth.directions()]
                for step in _STEPS
            ]
            found += self._limit_or_rest(at_point, moved, needs)
        return [each for each in found if self._is_usable(each.outputs)]

    def _is_usable(self, outputs: Outputs) -> bool:
        return not any(np.isnan(x).any() for x in outputs.values()) and bool(np.isfinite(outputs.get(-1, 0)))

    def _limit_or_rest(self, at_point: Outputs, moved: list[list[Outputs]], needs: Needs) -> list[Truth]:
        limits = {
            i: _limit(rest, [[run[i] for run in runs] for runs in moved]) for i, rest in at_point.items()
        }
        slack = {i: float(error[exists].max()) for i, (_, error, exists) in limits.items() if exists.any()}
        if (
            needs.is_in_loss
            and self._adapted
            and not any(i in self._moments or not at_point[i].ndim for i in slack)
        ):
            slack = {}  # Adam's first update is a sign, which can agree in all directions by chance.
        if slack and not needs.may_move:
            return []
        outputs = at_point | {i: np.where(limits[i].exists, limits[i].value, at_point[i]) for i in slack}
        gaps = (
            (run[i] - x, _largest(x)) for run in moved[-1] for i, x in outputs.items() if np.isfinite(x).all()
        )
        if slack or all((abs(gap) <= _TOLERANCE * size).all() for gap, size in gaps):
            return [Truth(outputs, "within {} of its limit at nearby arguments", slack)]
        return [Truth(outputs, "within {} of float64, where what failed counts as zero and adds nothing")]

    def evidence(self, found: Truth, arrays: Sequence[Value], results: Outputs, needs: Needs) -> str | None:
        """Says how close `results` are to the truth, or returns None if they are not close."""
        updates, groups, parameters = self._roles.updates, collections.defaultdict(list), np.zeros(2)
        for i, result in results.items():
            if result.shape != (true := found.outputs[i]).shape:
                return None
            gaps, change = _gaps_and_change(
                result, true, np.asarray(arrays[updates[i]]) if i in updates else None
            )
            if not np.isfinite(gaps).all():
                return None
            if needs.is_in_loss and i in self._adapted:
                parameters += np.sum(gaps**2), np.sum(abs(change) ** 2)
            else:
                siblings = tuple(self._step.results.paths[i].split("/")[:2]) if true.ndim else i
                groups[siblings].append((_largest(gaps) + found.slack.get(i, 0), _largest(change)))
        worst = 1e-7
        for group in groups.values():
            noise = max(_NOISE * max(size for _, size in group), 1e-300)
            worst = max(worst, *(gap / max(size, noise) for gap, size in group))
        is_close = worst <= self._tolerance and parameters[0] <= _TOLERANCE_OF_ADAM**2 * parameters[1]
        return found.words.format(_rounded_up(worst)) if is_close else None

    @functools.cached_property
    def _tolerance(self) -> float:
        products = (
            node.eqn.invars[0].aval.dtype for node in self._step.nodes if node.op.kind is Kind.PRODUCT
        )
        is_coarse = sum(dtype.itemsize < 4 for dtype in products) >= _MANY_PRODUCTS
        return _TOLERANCE_OF_HALF_PRECISION if is_coarse else _TOLERANCE


class _Approach(NamedTuple):
    """`exists` holds for the elements that have a limit, and another one than their value at the point."""

    value: np.ndarray
    error: np.ndarray
    exists: np.ndarray


def _limit(rest: np.ndarray, moved: list[list[np.ndarray]]) -> _Approach:
    """`moved` has an output at the larger step and then at the smaller, in each of the four directions."""
    with np.errstate(all="ignore"):
        # The mean of opposite directions cancels the slope of a norm at 0, and leaves the rest.
        (a, b), (c, d) = (((w + x) / 2, (y + z) / 2) for w, x, y, z in moved)
        far_gap, gap, limit = abs(a - b), abs(c - d), (c + d) / 2
        error = gap + abs(limit - (a + b) / 2)
        distance = np.where(np.isfinite(rest), abs(limit - rest), _largest(limit))
        # Directions that differ as much at each step will never agree, however close they are.
        differs = (abs(gap - far_gap) < 0.2 * gap) & (gap > 1e-6 * distance)
        # That mean would cancel a pole too.
        far_odd, odd = (abs(w - x) + abs(y - z) for w, x, y, z in moved)
        differs |= np.where(np.isfinite(rest), odd > 2 * far_odd + 0.01 * distance, odd > 0.2 * distance)
        is_elsewhere = distance > 1e-6 * _largest(rest)
        exists = (error <= 0.2 * distance) & ~differs & is_elsewhere
        far_size, size = (np.max(np.abs(runs), axis=0) for runs in moved)
        vanishes = ~np.isfinite(rest) & (size <= 0.4 * far_size)  # As a root of the step does, or faster.
        limit, error, exists = np.where(vanishes, 0, limit), np.where(vanishes, 0, error), exists | vanishes
        # Among a million elements, thousands agree roughly by chance, and a few closely.
        is_sure, count = exists & (error <= 1e-3 * distance), is_elsewhere.sum()
        return _Approach(limit, error, exists & (exists.sum() > 0.5 * count or is_sure.sum() > 0.01 * count))


def _gaps_and_change(
    result: np.ndarray, true: np.ndarray, old: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each element's error, and the array whose size that is compared with.

    For state that is its change, since a small learning rate would hide any error in a gradient.
    """
    info = jnp.finfo(result.dtype)
    with np.errstate(all="ignore"):
        gaps = np.where(result.astype(true.dtype) == true, 0, abs(result.astype(true.dtype) - true))
        gaps, true = np.maximum(gaps - min(float(info.tiny), 1e-7), 0), np.where(np.isfinite(true), true, 0)
        change = true if old is None else np.nan_to_num(true - old.astype(true.dtype), posinf=0, neginf=0)
    if _largest(change) >= _largest(true):
        return gaps, true
    return np.maximum(gaps - 2 * float(info.eps) * abs(true), 0), change


def _largest(x: np.ndarray) -> float:
    return float(np.max(abs(x), where=np.isfinite(x), initial=0))


def _rounded_up(error: float) -> str:
    unit = 10 ** np.floor(np.log10(error))
    return number(float(np.ceil(error / unit - 1e-9) * unit))
