"""The replay that the host drives, one operation at a time.

Equal operations share their executables, a finite array has no tags, and each array is freed after its last
use. The host sees every fault as it is born, and gives it the next free numbers, one for each element.
"""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core
from jax.typing import ArrayLike

from stablenum._finite import Severity, host_severity
from stablenum._jaxpr import effects
from stablenum._jaxpr.nodes import Body, Node
from stablenum._jaxpr.sites import Site, holds_floats, keeps_severity
from stablenum._mesh import is_on_one_cpu
from stablenum._primitives import Kind
from stablenum._replay import host_kernels, rules, tags
from stablenum._replay.kernels import Kernel, Kernels, Region
from stablenum._replay.replay import Options, Replay, ReplayInputs, SiteEvaluator, is_muted
from stablenum._replay.tags import FOCUS, NAN, NONE, Ranking, Reached
from stablenum._step.traced import Check

MOST_ORIGINS = 8
# Unless asked to, a run numbers no larger array's elements, and keeps half its numbers for later faults.
_MOST_NUMBERED = 1 << 22

Maker = tuple[int, int]  # Which event of the run made a value, and which of its results that is.


class Tagged(NamedTuple):
    """A value and its tags. None stands for all zeros."""

    value: Any
    tag: Any = None
    maker: Maker | None = None


class Event(NamedTuple):
    """An operation that has run, or an argument or a constant that has entered."""

    cause: Node | Site
    makers: tuple[Maker | None, ...] = ()


class Kept(NamedTuple):
    """The arrays of one event."""

    values: list[Any]
    outs: list[Any]
    call_operands: list[Any]
    region: Region | None


@dataclasses.dataclass(eq=False)
class Birth:
    """The faults that one site made in one iteration.

    Attributes:
      number: the first of their numbers.
      width: how many numbers they have: one for each element, or one in all.
      inexact: an operation that passed them on by the default rule, and why if it has a rule of its own.
    """

    site: Site
    maker: Maker
    iteration: tuple[int, ...]
    number: int
    width: int
    became_nan_at: Node | None = None
    inexact: tuple[Node, str] | None = None


@dataclasses.dataclass(frozen=True)
class Aim:
    """What one run is for.

    Attributes:
      finds_masked: whether it must see the faults that reach nothing, also in loops.
      numbered: the births whose elements get a number each. None leaves that to their size.
      outranking: the sites whose faults are to outrank all others.
      keep: the events whose arrays are kept. With `stops`, the run ends after the last of them.
    """

    finds_masked: bool = False
    numbered: frozenset[Maker] | None = None
    outranking: frozenset[Site] = frozenset()
    ranking: Ranking = dataclasses.field(default_factory=Ranking)
    keep: frozenset[int] = frozenset()
    stops: bool = False


@dataclasses.dataclass
class Arrival:
    """What reached one check.

    Attributes:
      faults: the earliest births, each with the first of its elements that arrived.
      pattern: for an output, which of its elements are bad.
    """

    worst: int = 0
    unrepairable: bool = False
    faults: dict[Birth, int] = dataclasses.field(default_factory=dict)
    pattern: int | None = None


class Unsuited(Exception):
    """The host cannot drive this step, or would take too long. The message says why."""


class _AllKept(Exception):
    """The run has what it came for."""


class HostOperations(SiteEvaluator[Tagged]):
    """Runs the primitives of a step from the host. `HostReplay` adds its loops, branches and shards."""

    def __init__(
        self,
        replay: Replay,
        kernels: Kernels,
        options: Options,
        inputs: ReplayInputs,
        aim: Aim,
        tick: Callable[[], None],
    ) -> None:
        super().__init__(replay, options, inputs.tapes)
        self.kernels, self.inputs, self.aim, self.tick = kernels, inputs, aim, tick
        self.region: Region | None = None
        self.events: list[Event] = []
        self.births: list[Birth] = []
        self.arrivals: dict[Check, Arrival] = {}
        self.kept: dict[int, Kept] = {}
        self.worst: dict[Check | Site, Severity] = {}
        self.skipped_with_faults = False
        self._ranking = np.array(aim.ranking, np.uint32)
        self._clock, self._last_event = 0, max(aim.keep) if aim.stops else math.inf

    def go(self) -> None:
        boxes = self.visit(self.sites.arguments, list(map(self.lift, self.inputs.arrays)))
        wanted = {check.position: [check] for check in self.replay.step.outputs}
        with contextlib.suppress(_AllKept):
            self._run(self.replay.body, boxes, wanted)

    # Kernels.

    def compute(self, fn: Kernel, static: Any, *args: Any) -> Any:
        return self.kernels.get(fn, static, self.region)(*args)

    def read(self, fn: Kernel, static: Any, *args: Any) -> Any:
        """Returns to the host an array that is the same on all shards."""
        return np.asarray(self.kernels.get(fn, static, self.region, agreed=True)(*args))

    def severity(self, value: Any) -> int:
        if not self.region and (not isinstance(value, jax.Array) or is_on_one_cpu(value)):
            return host_severity(value)
        return int(self.read(host_kernels.worst_element, None, value))

    # The walk.

    def lift(self, value: Any) -> Tagged:
        return Tagged(value)

    def value(self, box: Tagged) -> Any:
        return box.value

    def run(self, body: Body, boxes: Sequence[Tagged]) -> list[Tagged]:
        return self._run(body, boxes, None)

    def _run(
        self, body: Body, boxes: Sequence[Tagged], wanted: dict[int, list[Check]] | None
    ) -> list[Tagged]:
        """With `wanted`, the results are the step's own. Each is checked, and freed, as early as it can be."""
        env = dict(zip(body.invars, boxes, strict=True))
        env.update(zip(body.constvars, self.closure(body), strict=True))
        del boxes
        checks: dict[Any, list[Check]] = {}
        for i, atom in enumerate(body.outvars if wanted is not None else ()):
            checks.setdefault(id(atom), []).extend(wanted.get(i, ()))  # type: ignore[union-attr]
        late = {id(body.outvars[i]) for i in self.sites.returned[body]}

        def read(atom: Any) -> Tagged:
            return Tagged(atom.val) if isinstance(atom, core.Literal) else env[atom]

        for node in body.nodes:
            outvars = node.eqn.outvars
            # A wrapper such as `nnx.jit` is one call, whose results only leave the step.
            if checks and not late and len(body.nodes) == 1 and node.name == "jit" and body.parent is None:
                inner = {i: checks.pop(id(var)) for i, var in enumerate(outvars) if id(var) in checks}
                self._run(node.bodies[0], self.enter(node, list(map(read, node.eqn.invars))), inner)
                continue
            env.update(zip(outvars, self.equation(node, list(map(read, node.eqn.invars))), strict=True))
            for var in body.finished[node]:
                del env[var]
            for var in body.completed[node] if checks else ():
                if id(var) not in late:
                    for check in checks.pop(id(var)):
                        self.look(check, [env[var]])
                    del env[var]
        if wanted is None:
            return self.visit(self.sites.returned[body], list(map(read, body.outvars)))
        for i, atom in enumerate(body.outvars):
            site = self.sites.returned[body].get(i)
            for check in checks.pop(id(atom), ()):
                self.look(check, [self.source(site, read(atom)) if site else read(atom)])
        return []

    def enter(self, node: Node, boxes: list[Tagged]) -> list[Tagged]:
        return self.constrain(node.operands_of(node.bodies[0], boxes), node.eqn.params.get("in_shardings"))

    def call(self, node: Node, boxes: list[Tagged]) -> list[Tagged]:
        outs = self.run(node.bodies[0], self.enter(node, boxes))
        return self.constrain(outs, node.eqn.params.get("out_shardings"))

    def constrain(self, boxes: list[Tagged], shardings: Sequence[Any] | None) -> list[Tagged]:
        def constrain(box: Tagged, sharding: Any) -> Tagged:
            if not isinstance(sharding, jax.NamedSharding):
                return box
            value, tag = self.compute(host_kernels.constrain, sharding, box.value, box.tag)
            return Tagged(value, tag, box.maker)

        return list(map(constrain, boxes, shardings)) if shardings else boxes

    def apply(self, node: Node, values: list[Any]) -> list[Any]:
        if not is_muted(node, self.options):
            return self.compute(host_kernels.apply, self.replay.signature(node), *values)
        if not node.eqn.outvars:
            return []
        iteration = list(map(np.int32, self.iteration))
        return self.kernels.get_loop(effects.stand_in, node, self.region)(self.tapes.get(node), iteration)

    # Events.

    def _record(self, event: Event, values: list[Any], outs: list[Any]) -> int:
        serial = len(self.events)
        self.events.append(event)
        if serial in self.aim.keep:
            self.kept[serial] = Kept(values, outs, [box.value for box in self.call_operands], self.region)
        if serial >= self._last_event:
            raise _AllKept
        self.tick()
        return serial

    def source(self, site: Site, box: Tagged) -> Tagged:
        maker = self._record(Event(site), [], [box.value]), 0
        if not self.severity(box.value):
            return Tagged(box.value, None, maker)
        birth, stamp = self._expect(site, maker)
        self._note(birth)
        static = site.kind, self.options.coarse
        return Tagged(box.value, self.compute(host_kernels.tag_source, static, box.value, stamp), maker)

    def operate(self, node: Node, boxes: list[Tagged]) -> list[Tagged]:
        values, given = [box.value for box in boxes], [box.tag for box in boxes]
        outs = self.apply(node, values)
        serial = self._record(Event(node, tuple(box.maker for box in boxes)), values, outs)
        found = self._tag(node, serial, values, given, outs)
        return [
            Tagged(out, tag, (serial, slot)) for slot, (out, tag) in enumerate(zip(outs, found, strict=True))
        ]

    def _tag(
        self, node: Node, serial: int, values: list[Any], given: list[Any], outs: list[Any]
    ) -> list[Any]:
        sites, tagged = self.sites.results[node], any(tag is not None for tag in given)
        if not sites and not tagged:
            return [None] * len(outs)
        if node.op.kind is Kind.IDENTITY or keeps_severity(node):
            return [
                tag if tag is None or node.op.exact else self.compute(host_kernels.same_tag, None, tag, out)
                for tag, out in zip(given, outs, strict=False)
            ]
        floats = [holds_floats(var.aval) for var in node.eqn.outvars]
        severities = [self.severity(out) if real else 0 for out, real in zip(outs, floats, strict=True)]
        if any(floats) and not any(severities):
            return [None] * len(outs)
        births, stamps = {}, {}
        for slot, site in sites.items():
            self.worst[site] = max(self.worst.get(site, Severity.FINITE), Severity(severities[slot]))
            births[slot], stamps[slot] = self._expect(
                site, (serial, slot), sum(b.width for b in births.values())
            )
        static = self.replay.rule(node), self.options.coarse
        found, problem = self.compute(
            host_kernels.tag_results, static, values, given, outs, stamps, self._ranking
        )
        for slot, birth in births.items():
            if severities[slot]:
                worst, born = self.read(host_kernels.news, None, found[slot], np.int32(birth.number))
                if born:
                    self._note(birth)
                self._follow(node, worst, problem)
        return [
            tag if bad or not real else None for tag, bad, real in zip(found, severities, floats, strict=True)
        ]

    def _expect(self, site: Site, maker: Maker, offset: int = 0) -> tuple[Birth, np.ndarray]:
        """Numbers the faults that a site may be about to make."""
        number = self._clock + offset
        size = site.aval.size * math.prod(size for _, size in site.shards)
        if self.aim.numbered is None:
            numbered = size <= _MOST_NUMBERED and number + size < tags.LAST // 2
        else:
            numbered = maker in self.aim.numbered and number + size < tags.LAST - _MOST_NUMBERED
        numbered = numbered and not self.options.coarse
        bits = FOCUS | NAN if site in self.aim.outranking else NONE
        birth = Birth(site, maker, tuple(self.iteration), number, size if numbered else 1)
        return birth, np.array([number, numbered, bits, *self.aim.ranking], np.uint32)

    def _note(self, birth: Birth) -> None:
        self.births.append(birth)
        self._clock = birth.number + birth.width

    def _follow(self, node: Node, worst: np.uint32, problem: rules.Problem) -> None:
        """Notes what became of the fault that leads in an operation's result."""
        if self.aim.ranking != Ranking() or not worst & tags.FAULT:
            return
        birth = self._birth_of(worst)
        if birth.maker[0] == len(self.events) - 1:
            return
        if worst & NAN and birth.became_nan_at is None:
            birth.became_nan_at = node
        if (problem or not node.op.flow) and birth.inexact is None:
            birth.inexact = node, problem

    def _birth_of(self, tag: np.uint32) -> Birth:
        return self.births[bisect.bisect(self.births, tags.decode(tag), key=lambda birth: birth.number) - 1]

    # Checks.

    def avoids(self, node: Node, branch: Body, index: Tagged) -> ArrayLike:
        return bool((self.read(host_kernels.extremes, None, index.value) != node.bodies.index(branch)).any())

    def look(self, check: Check, boxes: Sequence[Tagged], when: Any = True) -> None:
        boxes = [box for box in boxes if box.tag is not None]
        if not boxes or not (
            when if isinstance(when, bool) else self.read(host_kernels.extremes, None, when)[1]
        ):
            return
        arrival = self.arrivals.setdefault(check, Arrival())
        for box in boxes:
            if check.kind == "output":
                arrival.pattern = int(self.read(host_kernels.pattern, None, box.value))
            else:
                self.worst[check] = max(
                    self.worst.get(check, Severity.FINITE), Severity(self.severity(box.value))
                )
            self._collect(arrival, check.limit > Severity.FINITE, box)

    def _collect(self, arrival: Arrival, allow_inf: bool, box: Tagged) -> None:
        after = FOCUS | tags.NUMBER | np.uint32(1)
        for _ in range(MOST_ORIGINS):
            static = allow_inf, self.options.coarse
            seen = Reached(*self.read(host_kernels.reached, static, box.value, box.tag, after))
            arrival.worst = max(arrival.worst, seen.worst)
            arrival.unrepairable |= bool(seen.unrepairable)
            if not seen.next_fault or self.aim.ranking != Ranking():
                return
            birth = self._birth_of(seen.next_fault)
            element = int(tags.decode(seen.next_fault)) - birth.number
            arrival.faults[birth] = min(element, arrival.faults.get(birth, element))
            after = seen.next_fault & FOCUS | tags.encode(np.int32(birth.number + birth.width - 1))
