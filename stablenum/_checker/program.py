"""A step, traced once, and the fast path that runs it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from stablenum import _calls, _compat, _finite
from stablenum._checker.policy import Policy
from stablenum._jaxpr.evaluate import Evaluator, bind
from stablenum._jaxpr.nodes import Body, Node
from stablenum._mesh import largest, vary
from stablenum._tracer import effects
from stablenum._tree import is_inexact


def tracing(fn: Callable[..., Any], name_modules: bool = False) -> Any:
    """Returns a jitted `(layout, arrays) -> (arrays, Results)`. Its cache makes each trace the only one."""

    def step(layout: _calls.Layout, arrays: list[Any]) -> tuple[list[Any], _calls.Results]:
        return _calls.call_flat(fn, layout, arrays, name_modules)

    return jax.jit(step, static_argnums=0)


@jax.tree_util.register_static
class Program:
    """One trace of a step, and what is to be checked in it.

    Attributes:
      outputs: the positions of the results that are checked.
      marks: the kind of each mark, by name.
      paths: the names of the checked results, then of the marks that count as failures.
      allow_inf: for each of those, and for each other mark, whether it may be infinite.
    """

    def __init__(self, fn: Callable[..., Any], traced: Any, layout: _calls.Layout, policy: Policy) -> None:
        self.fn, self.layout, self.policy = fn, layout, policy
        self.jaxpr = traced.jaxpr
        self.plain = _compat.plain_jaxpr(traced)
        self.body = Body(self.plain)
        self.results: _calls.Results = traced.out_info[1]
        self.nodes = list(self.body.walk())
        marks = {n.eqn.params["name"]: n.eqn.params["kind"] for n in self.nodes if n.name == "stablenum_mark"}
        self.allow_inf = policy.select([*self.results.paths, *marks])
        self.marks = {name: kind for name, kind in marks.items() if name in self.allow_inf}
        self.outputs = [
            i
            for i, (path, var) in enumerate(zip(self.results.paths, self.body.jaxpr.outvars, strict=True))
            if is_inexact(var.aval) and path in self.allow_inf
        ]
        self.alarms = [name for name, kind in self.marks.items() if kind != "skip"]
        self.paths = [*(self.results.paths[i] for i in self.outputs), *self.alarms]

    def holds(self, *primitives: str) -> bool:
        return any(node.name in primitives for node in self.nodes)

    @functools.cached_property
    def input_paths(self) -> list[str]:
        arguments = self.layout.fill([0] * len(self.body.jaxpr.invars))
        return self.layout.drop_static(_calls.leaf_paths(self.fn, arguments))

    def run(self, arrays: Sequence[Any]) -> tuple[list[Any], jax.Array, list[Any]]:
        """Returns the results, the grade of each mark in `alarms`, and the tapes of `io_callback`s."""
        monitor = _Monitor(self)
        outs = monitor.run(self.body, arrays) if monitor.watched else core.jaxpr_as_fun(self.jaxpr)(*arrays)
        marked, tapes = monitor.state
        return outs, marked, tapes

    def limits(self, intended: frozenset[str] = frozenset()) -> list[int]:
        """Returns the worst grade that passes, for each of `paths`."""
        return [
            _finite.INFINITE if self.allow_inf[p] or p in intended else _finite.FINITE for p in self.paths
        ]

    def surely_healthy(self, outs: list[Any], marked: jax.Array, limits: list[int]) -> jax.Array:
        """Returns the one flag that a healthy step pays for. False calls for the exact grades."""
        pairs = list(zip((outs[i] for i in self.outputs), limits, strict=False))
        flag = _finite.surely_finite([x for x, limit in pairs if limit == _finite.FINITE])
        if lenient := [x for x, limit in pairs if limit != _finite.FINITE]:
            flag &= _finite.surely_finite(
                [jnp.where(jnp.isinf(x), 0, x) for x in map(_finite.widen, lenient)]
            )
        if self.alarms:
            flag &= jnp.all(marked <= jnp.array(limits[len(pairs) :], jnp.int8))
        return flag

    def grades(self, outs: list[Any], marked: jax.Array) -> jax.Array:
        return jnp.concatenate([_finite.grades([outs[i] for i in self.outputs]), marked])


class _Monitor(Evaluator):
    """Runs a step as it is, but grades its marks and tapes its `io_callback`s."""

    def __init__(self, program: Program) -> None:
        self.alarms, self.taped = program.alarms, effects.recordable(program.body)
        marks = [
            n for n in program.nodes if n.name == "stablenum_mark" and n.eqn.params["name"] in self.alarms
        ]
        self.watched = {level for node in (*marks, *self.taped) for level in node.lineage()}
        super().__init__(
            vary((jnp.zeros(len(self.alarms), jnp.int8), [*map(effects.blank_tape, self.taped)]))
        )

    def enters(self, node: Node) -> bool:
        return node in self.watched

    def merge(self, axes: tuple[Any, ...]) -> None:
        self.state = largest(self.state, axes)

    def primitive(self, node: Node, boxes: list[Any]) -> list[Any]:
        outs = bind(node.eqn, boxes)
        if node in self.watched:
            grades, tapes = self.state
            if node in self.taped:
                at, number = tuple(self.iteration), self.taped.index(node)
                tape = [track.at[at].set(out) for track, out in zip(tapes[number], outs, strict=True)]
                tapes = [*tapes[:number], tape, *tapes[number + 1 :]]
            else:
                params = node.eqn.params
                watch = params["kind"] == "watch"
                grade = _finite.grade(boxes[0]) if watch else jnp.any(boxes[0]) * jnp.int8(_finite.NAN)
                grades = grades.at[self.alarms.index(params["name"])].max(grade)
            self.state = grades, tapes
        return outs
