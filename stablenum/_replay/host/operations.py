"""The replay that the host drives, one operation at a time.

Equal operations share their executables, a finite array has no tags, and each array is freed after its last
use. The host sees every fault as it is produced, and gives it the next free numbers, one for each element.
"""

from __future__ import annotations

import bisect
import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.typing import ArrayLike

from stablenum._finite import Severity, host_severity
from stablenum._jaxpr import decisions, effects
from stablenum._jaxpr.nodes import Body, Node
from stablenum._jaxpr.sites import Site, holds_floats, keeps_severity
from stablenum._primitives import Kind
from stablenum._replay import clock, rules, tags
from stablenum._replay.host import functions
from stablenum._replay.host.certain import Certain
from stablenum._replay.host.kernels import Filled, Kernel, Kernels, Region, Shards
from stablenum._replay.host.records import (
    Event,
    FaultsAtCheck,
    Kept,
    Maker,
    Memory,
    Occurrence,
    Recipe,
    RunOptions,
    Tagged,
    all_nan,
    spreads_nan,
)
from stablenum._replay.replay import FAILED, Options, Replay, ReplayInputs, SiteEvaluator, is_muted
from stablenum._replay.tags import FOCUS, NAN, NONE, Reached
from stablenum._step.traced import Check

MOST_ORIGINS = 8
# Unless asked to, a run numbers no larger array's elements, and keeps half its numbers for later faults.
_MOST_NUMBERED = 1 << 22


class Unsuited(Exception):
    """The host cannot drive this step, or would take too long. The message says why."""


class _Finished(Exception):
    """The run has what it came for."""


def _fused_operand(node: Node, boxes: list[Tagged], tagged: bool) -> int | None:
    """Returns the position of an operand whose recipe must be compiled with the operation."""
    if node.name == "mul" and tagged:
        return next((i for i, box in enumerate(boxes) if box.recipe and box.recipe.is_mask), None)
    is_narrowed = node.name == "convert_element_type" and boxes[0].recipe and not boxes[0].recipe.is_mask
    return 0 if is_narrowed else None


class HostOperations(SiteEvaluator[Tagged]):
    """Runs the primitives of a step from the host. `HostReplay` adds its loops, branches and shards."""

    def __init__(
        self,
        replay: Replay,
        kernels: Kernels,
        options: Options,
        inputs: ReplayInputs,
        memory: Memory,
        run_options: RunOptions,
    ) -> None:
        super().__init__(replay, options, inputs.tapes)
        self.kernels, self.inputs, self.memory, self.run_options = kernels, inputs, memory, run_options
        self.region: Region | None = None
        self.events: list[Event] = []
        self.occurrences: list[Occurrence] = []
        self.at_checks: dict[Check, FaultsAtCheck] = {}
        self.kept: dict[int, Kept] = {}
        self.decided_on: dict[Node, FaultsAtCheck] = {}  # The faults that made each decision arbitrary.
        self.worst: dict[Check | Site | Node, Severity] = {}
        self.skipped_with_faults = False
        self.certain: Certain | None = (
            None  # Once it is set, the run ends at a fault that must reach a check.
        )
        self._may_fill = not (options.coarse or run_options.outranking)
        self._clock, self._last_event = 0, max(run_options.keep) if run_options.stops else math.inf

    def go(self) -> None:
        wanted = {check.position: [check] for check in self.replay.step.outputs}
        with contextlib.suppress(_Finished):
            body = self.replay.body
            boxes = [
                self.source(self.sites.argument(body, i), Tagged(x)) for i, x in enumerate(self.inputs.arrays)
            ]
            self._run(body, boxes, wanted)

    # Kernels.

    def compute(self, fn: Kernel, static: Any, *args: Any) -> Any:
        return self.kernels.get(fn, static, self.region)(*args)

    def read(self, fn: Kernel, static: Any, *args: Any) -> Any:
        """Returns to the host an array that is the same on all shards."""
        return np.asarray(self.kernels.get(fn, static, self.region, agreed=True)(*args))

    def is_finite(self, value: Any) -> bool:
        is_on_device = isinstance(value, jax.Array | Shards)
        if is_on_device and np.isfinite(self.read(functions.total, None, value)):
            return True
        return not self.severity(value)

    def severity(self, value: Any) -> int:
        if isinstance(value, Filled):
            return Severity.NAN
        if not (self.region or isinstance(value, jax.Array)):  # A literal, or a NumPy argument.
            return host_severity(value)
        return int(self.read(functions.worst_element, None, value))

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
        """With `wanted`, the results are the step's own. Each is checked and freed as soon as it can be."""
        env = dict(zip(body.invars, boxes, strict=True))
        env.update(zip(body.constvars, self.closure(body), strict=True))
        del boxes
        checks: dict[Any, list[Check]] = {}
        for i, atom in enumerate(body.outvars if wanted is not None else ()):
            checks.setdefault(id(atom), []).extend(wanted.get(i, ()))  # type: ignore[union-attr]
        late = {id(body.outvars[i]) for i in self.sites.returned[body]}

        def read(atom: Any) -> Tagged:
            return Tagged(atom.val) if isinstance(atom, core.Literal) else env[atom]

        for node in self._nodes_to_run(body, env):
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

    def _nodes_to_run(self, body: Body, env: dict[Any, Tagged]) -> Iterator[Node]:
        """Yields the body's nodes, less any whose results a subclass has put into `env` in another way."""
        yield from body.nodes

    def enter(self, node: Node, boxes: list[Tagged]) -> list[Tagged]:
        return self.constrain(node.operands_of(node.bodies[0], boxes), node.eqn.params.get("in_shardings"))

    def call(self, node: Node, boxes: list[Tagged]) -> list[Tagged]:
        outs = self.run(node.bodies[0], self.enter(node, boxes))
        return self.constrain(outs, node.eqn.params.get("out_shardings"))

    def constrain(self, boxes: list[Tagged], shardings: Sequence[Any] | None) -> list[Tagged]:
        def constrain(box: Tagged, sharding: Any) -> Tagged:
            if not isinstance(sharding, jax.NamedSharding) or isinstance(box.value, Filled):
                return box
            value, tag = self.compute(functions.constrain, sharding, box.value, box.tag)
            return box._replace(value=value, tag=tag)

        return list(map(constrain, boxes, shardings)) if shardings else boxes

    def apply(self, node: Node, values: list[Any]) -> list[Any]:
        if not is_muted(node, self.options):
            return self.kernels.apply(node, self.replay.signature(node), self.region, values)
        if not node.eqn.outvars:
            return []
        iteration = list(map(np.int32, self.iteration))
        return self.kernels.get_loop(effects.stand_in, node, self.region)(self.tapes.get(node), iteration)

    # Events.

    def _record(self, event: Event, values: list[Any], outs: list[Any]) -> int:
        serial = len(self.events)
        self.events.append(event)
        if serial in self.run_options.keep:
            self.kept[serial] = Kept(values, outs, [box.value for box in self.call_operands], self.region)
        if serial >= self._last_event:
            raise _Finished
        clock.tick(from_host=True)
        return serial

    def source(self, site: Site, box: Tagged) -> Tagged:
        maker = self._record(Event(site), [], [box.value]), 0
        if site.number < 0 or self.is_finite(box.value):
            return Tagged(box.value, None, maker)
        return self._finish(None, site, rules.SiteRule(site.kind), Tagged(box.value, None, maker), [])

    def operate(self, node: Node, boxes: list[Tagged]) -> list[Tagged]:
        values, given = [box.value for box in boxes], [box.tag for box in boxes]
        event, avals = Event(node, tuple(box.maker for box in boxes)), [var.aval for var in node.eqn.outvars]
        tagged = any(tag is not None for tag in given)
        if tagged and self.run_options.finds_masked and node in self.replay.decisions:
            self._note_decision(node, boxes)
        fused = _fused_operand(node, boxes, tagged)
        if tagged and fused is None and (tag := self._makes_all_nan(node, boxes)):
            serial = self._record(event, values, [all_nan(aval, tag).value for aval in avals])
            self.worst.update(dict.fromkeys(self.sites.results[node].values(), Severity.NAN))
            return [all_nan(aval, tag, (serial, slot)) for slot, aval in enumerate(avals)]
        outs = self.apply(node, values) if fused is None else self._apply_fused(node, boxes, fused)
        serial, sites = self._record(event, values, outs), self.sites.results[node]
        recipe = self._recipe(node, boxes)
        results = [Tagged(out, None, (serial, slot), recipe=recipe) for slot, out in enumerate(outs)]
        if recipe and recipe.is_mask:
            return results
        if (node.op.kind is Kind.IDENTITY or keeps_severity(node)) and fused is None:
            return [self._like(result, box, node) for result, box in zip(results, boxes, strict=False)]
        if not tagged and all(self.is_finite(outs[slot]) for slot in sites):
            return results
        found, problem = self._inherit(node, boxes, outs) if tagged else ([None] * len(outs), "")
        site_rule = self.replay.rules(node)[1]
        needed = values if site_rule.writes else []
        for slot, tag in enumerate(found):
            results[slot] = results[slot]._replace(tag=tag)
            if holds_floats(avals[slot]) and avals[slot].size and (tag is not None or slot in sites):
                results[slot] = self._finish(node, sites.get(slot), site_rule, results[slot], needed, problem)
        return results

    def _recipe(self, node: Node, boxes: list[Tagged]) -> Recipe | None:
        if node.name == "convert_element_type":
            is_mask = node.eqn.invars[0].aval.dtype == np.bool_
            if is_mask or node in self.replay.undone_casts:
                return Recipe(boxes[0].value, (self.replay.signature(node),), is_mask)
        elif node.name in ("broadcast_in_dim", "reshape") and len(boxes) == 1 and (recipe := boxes[0].recipe):
            return recipe._replace(steps=(*recipe.steps, self.replay.signature(node)))
        return None

    def _apply_fused(self, node: Node, boxes: list[Tagged], position: int) -> list[Any]:
        recipe, others = boxes[position].recipe, [box.value for i, box in enumerate(boxes) if i != position]
        assert recipe is not None
        static = self.replay.signature(node), position, recipe.steps
        return self.compute(functions.apply_fused, static, recipe.source, *others)

    def _like(self, result: Tagged, operand: Tagged, node: Node) -> Tagged:
        """Gives a result the tags of an operand that it equals."""
        tag = operand.tag
        if tag is not None and not node.op.exact:
            tag = self.compute(functions.same_tag, None, tag, result.value)
        return result._replace(tag=tag, largest=operand.largest)

    def _makes_all_nan(self, node: Node, boxes: list[Tagged]) -> np.uint32 | None:
        """Returns the tag of every result element, if an operand that is NaN throughout settles that."""
        whole = [box.largest for box in boxes if isinstance(box.tag, Filled)]
        if (
            not whole
            or not spreads_nan(node)
            or (tag := max(whole)) < max(box.largest for box in boxes if box.tag is not None)
        ):
            return None
        return tag

    def _inherit(self, node: Node, boxes: list[Tagged], outs: list[Any]) -> tuple[list[Any], str]:
        rule = self.replay.rules(node)[0]
        tagged = [
            (box.tag, atom) for box, atom in zip(boxes, node.eqn.invars, strict=True) if box.tag is not None
        ]
        if rule.row.kind is Kind.ELEMENTWISE and len(tagged) == 1:
            ((tag, atom),), out = tagged, node.eqn.outvars[0].aval
            if holds_floats(atom.aval) and holds_floats(out) and atom.aval.shape == out.shape:
                return [tag], ""
        values, given, static = (
            [box.value for box in boxes],
            [box.tag for box in boxes],
            (rule, self.options.coarse),
        )
        return self.compute(functions.inherited_tags, static, values, given, outs)

    def _finish(
        self,
        node: Node | None,
        site: Site | None,
        rule: rules.SiteRule,
        box: Tagged,
        operands: list[Any],
        problem: str = "",
    ) -> Tagged:
        """Gives a result its tags from those it inherits, and notes what is produced and what becomes NaN."""
        assert box.maker is not None
        width = self._width(site, box.maker) if site else 1
        bits = FOCUS | NAN if site in self.run_options.outranking else NONE
        numbers = np.array([self._clock, width > 1, bits], np.uint32)
        given, coarse = (box.value, box.tag, operands, numbers), self.options.coarse
        tag, summary = self.compute(functions.tag_result_and_summary, (rule, coarse), *given)
        summary = functions.ResultSummary(*np.asarray(summary.array))
        if not summary.worst:
            return box._replace(tag=None)
        if site:
            self.worst[site] = max(self.worst.get(site, Severity.FINITE), Severity(summary.severity))
        if site and summary.produced:
            self.occurrences.append(
                Occurrence(site, box.maker, tuple(map(int, self.iteration)), self._clock, width)
            )
            self._clock += width
        if node and summary.worst & tags.FAULT:
            self._follow(node, summary.worst, problem)
            if self.certain and self.certain.reaches_a_check(node, box.maker[1], summary.worst):
                self._collect(
                    self.at_checks.setdefault(FAILED, FaultsAtCheck()), False, box._replace(tag=tag)
                )
                raise _Finished
        if node and summary.worst == ~summary.not_least and summary.worst & NAN and self._may_fill:
            aval = node.eqn.outvars[box.maker[1]].aval
            if jnp.issubdtype(aval.dtype, jnp.floating):  # A complex NaN may have a finite part.
                return all_nan(aval, summary.worst, box.maker)._replace(recipe=box.recipe)
        return box._replace(tag=tag, largest=summary.worst)

    def _width(self, site: Site, maker: Maker) -> int:
        """Returns how many numbers the faults of a site get: one for each element, or one in all."""
        if self.run_options.numbered is None:
            fits = site.size <= _MOST_NUMBERED and self._clock + site.size < tags.LAST // 2
        else:
            fits = maker in self.run_options.numbered and self._clock + site.size < tags.LAST - _MOST_NUMBERED
        return site.size if fits and not self.options.coarse else 1

    def _follow(self, node: Node, worst: np.uint32, problem: str) -> None:
        """Notes what became of the fault that leads in an operation's result."""
        occurrence = self._occurrence_of(worst)
        if occurrence.maker[0] == len(self.events) - 1:
            return
        if worst & NAN and occurrence.became_nan_at is None:
            occurrence.became_nan_at = node
        if (problem or not node.op.flow) and occurrence.inexact is None:
            occurrence.inexact = node, problem

    def _occurrence_of(self, tag: np.uint32) -> Occurrence:
        return self.occurrences[
            bisect.bisect(self.occurrences, tags.decode(tag), key=lambda occurrence: occurrence.number) - 1
        ]

    # Checks.

    def avoids(self, node: Node, branch: Body, index: Tagged) -> ArrayLike:
        return bool((self.read(functions.extremes, None, index.value) != node.bodies.index(branch)).any())

    def look(self, check: Check, boxes: Sequence[Tagged], when: Any = True) -> None:
        boxes = [box for box in boxes if box.tag is not None]
        if not boxes or not (
            when if isinstance(when, bool) else self.read(functions.extremes, None, when)[1]
        ):
            return
        at_check = self.at_checks.setdefault(check, FaultsAtCheck())
        for box in boxes:
            if check in self.run_options.patterned:
                whole = isinstance(box.value, Filled)
                at_check.pattern = 0 if whole else int(tags.pattern_and_first(box.value)[0])
            elif check.kind != "output":
                self.worst[check] = max(
                    self.worst.get(check, Severity.FINITE), Severity(self.severity(box.value))
                )
            self._collect(at_check, check.limit > Severity.FINITE, box)

    def _note_decision(self, node: Node, boxes: list[Tagged]) -> None:
        compared = decisions.compared(node, boxes)
        odd = self.compute(functions.arbitrary, self.replay.signature(node), [box[:2] for box in compared])
        for box in (Tagged(value, tag) for value, tag in odd if tag is not None):
            if not (worst := Severity(self.severity(box.value))):
                continue
            self.worst[node] = max(self.worst.get(node, worst), worst)
            at_check, infinities = self.decided_on.setdefault(node, FaultsAtCheck()), FaultsAtCheck()
            self._collect(at_check, True, box)
            self._collect(infinities, False, box)
            faults = infinities.faults.items()
            at_check.faults |= {b: at for b, at in faults if decisions.is_misled_by(node, b.site)}

    def _collect(self, at_check: FaultsAtCheck, allow_inf: bool, box: Tagged) -> None:
        after = FOCUS | tags.NUMBER | np.uint32(1)
        for _ in range(MOST_ORIGINS):
            static = allow_inf, self.options.coarse
            value, tag = (np.float32(np.nan), box.tag.element) if isinstance(box.tag, Filled) else box[:2]
            seen = Reached(*self.read(functions.reached, static, value, tag, after))
            at_check.worst = max(at_check.worst, seen.worst)
            if not seen.next_fault:
                return
            occurrence = self._occurrence_of(seen.next_fault)
            element = int(tags.decode(seen.next_fault)) - occurrence.number
            at_check.faults[occurrence] = min(element, at_check.faults.get(occurrence, element))
            after = seen.next_fault & FOCUS | tags.encode(np.int32(occurrence.number + occurrence.width - 1))
