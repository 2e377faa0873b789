"""Loops, branches and shards in the replay that the host drives."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from stablenum._jaxpr import source
from stablenum._jaxpr.nodes import Body, Node
from stablenum._jaxpr.sites import Site, holds_floats
from stablenum._replay import clock
from stablenum._replay.host import functions, kernels, skipping
from stablenum._replay.host.certain import Certain
from stablenum._replay.host.kernels import Filled, Kernel, Region
from stablenum._replay.host.loop_log import LoopLog
from stablenum._replay.host.operations import HostOperations, Unsuited
from stablenum._replay.host.records import Tagged, all_nan
from stablenum._replay.host.skipping import NEVER, Known, Loop, Progress, Stretch
from stablenum._replay.replay import RAISED
from stablenum._step.traced import Check

# In operations. A step no longer than this compiles its whole replay in seconds, and that is exact.
SHORT_STEP = 1000
_FEW_TRIPS = 4  # For these, compiling the loop costs more than it saves.
# In operations run. Replaying one more iteration of such a loop takes as long as a whole train step's report.
LONG_RUN = 50_000
_LEAST_STRETCH = 20  # Operations. Fewer are as quick one by one, and the Source line can follow them.
_MOST_CHUNKS = 64  # For a loop's history. Each copies the stacked results once.


def operations_run(node: Node) -> int:
    """Estimates how many operations a node runs. A `while` is taken to make 100 trips."""
    trips = node.eqn.params.get("length", 100) if node.is_loop else 1
    return 1 + trips * sum(operations_run(inner) for body in node.bodies for inner in body.nodes)


def is_long_run(body: Body) -> bool:
    return any(node.is_loop and operations_run(node) >= LONG_RUN for node in body.walk())


class _Stacks:
    """The results that a `scan` stacks, and their tags."""

    def __init__(self, host: HostOperations, loop: Loop) -> None:
        self._host, self._loop = host, loop
        self._avals = [var.aval for var in loop.node.eqn.outvars[loop.node.carried :]]
        self.values: list[Any] = [None] * len(self._avals)
        self._tags: list[Any] = [None] * len(self._avals)

    def write(self, ys: list[Tagged], done: int) -> None:
        index = np.int32(self._loop.position(done))
        self.values = [
            self._host.compute(functions.with_row, aval, stack, y.value, index)
            for aval, stack, y in zip(self._avals, self.values, ys, strict=True)
        ]
        self.write_tags(ys, done, done + 1)

    def write_tags(self, ys: list[Tagged], start: int, stop: int) -> None:
        rows = np.array(sorted(map(self._loop.position, (start, stop - 1))), np.int32)
        for i, y in enumerate(ys):
            if y.tag is not None:
                static = self._avals[i], self._host.options.coarse
                self._tags[i] = self._host.compute(
                    functions.with_tag_rows, static, self._tags[i], y.tag, rows
                )

    def boxes(self) -> list[Tagged]:
        return [
            Tagged(self._host.compute(functions.blank_stack, aval) if stack is None else stack, tag)
            for aval, stack, tag in zip(self._avals, self.values, self._tags, strict=True)
        ]


class HostReplay(HostOperations):
    """One run of a step from the host."""

    def _nodes_to_run(self, body: Body, env: dict[Any, Tagged]) -> Iterator[Node]:
        """The code before a loop of a long run is compiled whole, so the loop starts from the same bits."""
        if self.run_options.finds_masked or self.region or not self._is_long_run:
            yield from body.nodes
            return
        waiting: list[Node] = []
        for node in body.nodes:
            inside = (node, *(inner for part in node.bodies for inner in part.walk()))
            if not any(inner.is_loop and operations_run(inner) > SHORT_STEP for inner in inside):
                waiting.append(node)
                continue
            yield from () if self._run_stretch(waiting, env) else waiting
            waiting = []
            yield node
        yield from waiting

    @functools.cached_property
    def _is_long_run(self) -> bool:
        return is_long_run(self.replay.body)

    def _run_stretch(self, nodes: list[Node], env: dict[Any, Tagged]) -> bool:
        """Returns False, and leaves `env` as it is, unless all that goes in and comes out is finite."""
        stretch = Stretch.of(nodes)
        is_short = sum(map(operations_run, nodes)) < _LEAST_STRETCH
        if is_short or any(env[var].tag is not None for var in stretch.reads):
            return False
        if not all(skipping.is_plain(node, self.options) for node in nodes):
            return False
        run = self.kernels.get_loop(skipping.run_stretch, stretch, None)
        outs, is_bad = run([env[var].value for var in stretch.reads])
        if not is_bad:
            env.update(zip(stretch.gives, map(Tagged, outs), strict=True))
        return not is_bad

    def cond(self, node: Node, boxes: list[Tagged]) -> list[Tagged]:
        low, high = self.read(functions.extremes, None, boxes[0].value)
        if low != high and not self._may_run_everywhere(node):
            raise Unsuited("the shards take different branches")
        outs = self.run(node.bodies[low], boxes[1:])
        for branch in range(low + 1, high + 1):
            taken = self.compute(functions.equals, branch, boxes[0].value)
            outs = self._select(taken, self.run(node.bodies[branch], boxes[1:]), outs)
        return outs

    def _may_run_everywhere(self, node: Node) -> bool:
        """Tells whether a shard may run a branch that it does not take: it must end, and show nothing."""
        names = {inner.name for body in node.bodies for inner in body.walk()}
        shows_masked = self.run_options.finds_masked and not source.is_in_safe_function(node)
        return not shows_masked and names.isdisjoint(("while", "stablenum_mark"))

    def _select(self, where: Any, new: list[Tagged], old: list[Tagged]) -> list[Tagged]:
        pairs = zip(new, old, strict=True)
        return [
            Tagged(*self.compute(functions.select, self.options.coarse, where, a[:2], b[:2]))
            for a, b in pairs
        ]

    def shard_map(self, node: Node, boxes: list[Tagged]) -> list[Tagged]:
        if self.region:
            raise Unsuited("one `shard_map` is inside another")
        region, params = Region.of(node), node.eqn.params
        (body,), coarse = node.bodies, self.options.coarse

        def cross(kernel: Kernel, static: Any, box: Tagged, var: Any) -> Tagged:
            if isinstance(box.tag, Filled):
                return all_nan(var.aval, box.largest)
            value, tag = self.compute(kernel, static, box.value, box.tag)
            return box._replace(value=value, tag=tag)

        operands = zip(boxes, params["in_specs"], body.invars, strict=True)
        inside = [cross(kernels.enter, (region, spec), box, var) for box, spec, var in operands]
        self.region = region
        results = zip(self.run(body, inside), params["out_specs"], node.eqn.outvars, strict=True)
        self.region = None
        return [cross(kernels.leave, (region, spec, coarse), box, var) for box, spec, var in results]

    def scan(self, node: Node, boxes: list[Tagged]) -> list[Tagged]:
        """Runs each iteration in which something happens, and skips over the others."""
        loop = Loop(self.replay, self.options, node, self._watched(node), self.run_options.finds_masked)
        fixed, carried = node.carry.start, node.carried
        consts, carry, xs = boxes[:fixed], boxes[fixed : fixed + carried], boxes[fixed + carried :]
        stacks, done = _Stacks(self, loop), 0
        ys = [Tagged(None)] * len(stacks.values)
        # That faults which one iteration has left in place stay there is likely, but not certain.
        may_assume = (
            self.replay.body.size > SHORT_STEP or self.run_options.finds_masked or self.options.coarse
        )
        settled = False
        if (
            self.run_options.failed
            and not self.certain
            and not self.iteration
            and operations_run(node) >= LONG_RUN
        ):
            self.certain = Certain(self.replay.body, self.run_options.failed)
        while done != loop.length:
            if self._may_skip(loop, done, carry, settled):
                done, carry = self._skip(loop, done, consts, carry, xs, ys if settled else None, stacks)
                if done == loop.length:
                    break
            self._check_effort()
            self.iteration.append(loop.position(done))
            outs = self._iterate_once(loop, consts, carry, xs)
            self.iteration.pop()
            if outs is None:
                break
            pairs = itertools.compress(zip(outs, [*carry, *ys], strict=True), loop.needed)
            settled = may_assume and all(itertools.starmap(self._has_same_tags, pairs))
            carry, ys = outs[:carried], outs[carried:]
            stacks.write(ys, done)
            done += 1
        return [*carry, *stacks.boxes()]

    loop = scan

    def _iterate_once(
        self, loop: Loop, consts: list[Tagged], carry: list[Tagged], xs: list[Tagged]
    ) -> list[Tagged] | None:
        """Returns the results of one iteration, or None if a `while` has ended."""
        node = loop.node
        if loop.length is not None:
            (body,) = node.bodies
            return self.run(body, [*consts, *carry, *map(self._row, xs, body.invars[node.carry.stop :])])
        test, body = node.bodies
        going = self.run(test, node.operands_of(test, [*consts, *carry]))[0].value
        all_go, any_goes = self.read(functions.extremes, None, going)
        if not any_goes:
            return None
        outs = self.run(body, node.operands_of(body, [*consts, *carry]))
        return outs if all_go else self._select(going, outs, carry)

    def _row(self, x: Tagged, var: Any) -> Tagged:
        if isinstance(x.tag, Filled):
            return all_nan(var.aval, x.largest)
        index = np.int32(self.iteration[-1])
        value = self.compute(functions.row, None, x.value, index)
        if x.tag is None or not holds_floats(var.aval) or self.is_finite(value):
            return Tagged(value)
        return Tagged(value, self.compute(functions.row, None, x.tag, index))

    def _has_same_tags(self, new: Tagged, old: Tagged) -> bool:
        if new.tag is None or old.tag is None:
            return new.tag is old.tag
        if isinstance(new.tag, Filled) and isinstance(old.tag, Filled):
            return new.largest == old.largest
        return bool(self.read(functions.same_tags, None, new.tag, old.tag))

    def _watched(self, node: Node) -> tuple[Check | Site | Node, ...]:
        inside = [inner for body in node.bodies for inner in body.walk()]
        names = [inner.eqn.params["name"] for inner in inside if inner.name == "stablenum_mark"]
        checks = [self.replay.marks[name] for name in dict.fromkeys(names) if name in self.replay.marks]
        if not self.run_options.finds_masked:
            return (*checks, RAISED)
        sites = [site for inner in inside for site in self.sites.results[inner].values()]
        return (*checks, RAISED, *sites, *(inner for inner in inside if inner in self.replay.decisions))

    def _may_skip(self, loop: Loop, done: int, carry: list[Tagged], settled: bool) -> bool:
        """Skipping is exact while all is finite. Past that it takes an iteration that changed no tag."""
        if loop.length is None:
            worthwhile = done >= _FEW_TRIPS or loop.node.bodies[1].size <= SHORT_STEP
        else:
            worthwhile = loop.length - done > _FEW_TRIPS
        return worthwhile and (settled or all(box.tag is None for box in carry))

    def _check_effort(self) -> None:
        size = self.replay.body.size
        is_last_resort = self.run_options.finds_masked or self.options.coarse
        if len(self.events) > 40 * size + (100 if is_last_resort else 2) * SHORT_STEP:
            raise Unsuited("too many iterations of a loop hold a NaN or an infinity")

    def _skip(
        self,
        loop: Loop,
        done: int,
        consts: list[Tagged],
        carry: list[Tagged],
        xs: list[Tagged],
        ys: list[Tagged] | None,
        stacks: _Stacks,
    ) -> tuple[int, list[Tagged]]:
        """Skips the iterations that keep the bad elements of the carry, and those of `ys` if given."""
        node, ys = loop.node, ys or [Tagged(None)] * len(stacks.values)
        avals = [atom.aval for atom in node.bodies[-1].outvars]
        key = node, tuple(self.iteration), done, loop.watched
        if (end := self.memory.skips.get(key)) is None:
            # Arguments of one form each time, so that the loop is compiled once.
            values = list(map(self._array, (box.value for box in carry), avals))
            start = Progress(done, values, [y.value for y in stacks.boxes()])
            bad = [None if box.tag is None else box.value for box in (*carry, *ys)]
            known = Known(bad[: len(carry)], bad[len(carry) :], [x.tag for x in xs if x.tag is not None])
            end = self._advance(loop, start, consts, xs, known)
            if not self.iteration and operations_run(node) >= LONG_RUN:
                self.memory.skips[key] = end
        if end.done == done:
            return done, carry
        stacks.values = end.ys
        stacks.write_tags(ys, done, end.done)
        if any(box.tag is not None for box in (*carry, *ys)):
            self.skipped_with_faults = True
        return end.done, list(map(self._with_tags_of, carry, end.carry, avals))

    def _advance(
        self, loop: Loop, now: Progress, consts: list[Tagged], xs: list[Tagged], known: Known
    ) -> Progress:
        """Runs chunks of iterations, and bisects the first with a new fault. Returns the state before it."""
        avals = (atom.aval for atom in loop.node.eqn.invars)
        fixed, rows = [self._array(box.value, next(avals)) for box in consts], [x.value for x in xs]
        worst = np.array([self.worst.get(item, 0) for item in loop.watched], np.int8)
        advance = self.kernels.get_loop(skipping.advance, loop, self.region)
        first_new_fault = self.kernels.get_loop(skipping.first_new_fault, loop, self.region, agreed=True)
        log, limit, fault_by = self._log_of(loop, now.done), loop.length or NEVER, NEVER
        if log and not now.done:
            log.note_healthy(0, now)
        while now.done < limit:
            if fault_by < NEVER:
                count = (fault_by - now.done + 1) // 2
            else:
                count = min(now.done // 8, limit // _MOST_CHUNKS) if log else now.done * 4
            before, stop = np.int32(now.done), min(now.done + max(count, 1), limit)
            tapes, outer = self.inputs.tapes, list(map(np.int32, self.iteration))
            later, flag = advance(fixed, now._replace(done=before), np.int32(stop), rows, worst, tapes, outer)
            done, latest = np.asarray(first_new_fault(before, later, flag, known)).tolist()
            clock.tick(from_host=True)
            if latest == now.done:
                if log:
                    log.note_new_fault(now, later)
                break
            if latest < NEVER:
                fault_by = latest
                continue
            now, fault_by = later._replace(done=done), fault_by if done <= fault_by else NEVER
            if log:
                log.note_healthy(done, now)
                clock.set_stage(
                    f"running the loop, at iteration {done:,}" + (f" of {limit:,}" * (limit < NEVER))
                )
            if done < stop:  # A `while` has ended.
                break
        return now

    def _log_of(self, loop: Loop, done: int) -> LoopLog | None:
        """The first run logs each outermost loop, for as long as no fault has been produced in it."""
        if self.iteration or self.region or self.run_options.keep:
            return None
        log = self.memory.logs.setdefault(loop.node, LoopLog(loop))
        is_faulty = any(
            b.site.kind != "written" and b.iteration and loop.node in b.site.node.lineage()
            for b in self.occurrences
            if b.site.node
        )
        if is_faulty or done < log.done:
            return None
        log.is_stopped = False
        return log

    def _array(self, value: Any, aval: Any) -> Any:
        """Returns an array of a type that is not weak, with zeros for None."""
        if value is None:
            return self.compute(functions.blank_stack, aval)
        if isinstance(value, jax.Array) and not jax.typeof(value).weak_type:
            return value
        return self.compute(functions.as_array, None, value)

    def _with_tags_of(self, old: Tagged, value: Any, aval: Any) -> Tagged:
        """Keeps the tags of those elements that are still bad."""
        if old.tag is None or not holds_floats(aval) or self.is_finite(value):
            return Tagged(value)
        return Tagged(
            value,
            self.compute(functions.where_bad, self.options.coarse, value, old.tag),
            None,
            old.largest,
        )
