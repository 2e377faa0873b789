"""Follows facts about values through a program without running it, forwards or backwards.

Calls, branches and loops are handled here once, so an analysis only says what a primitive does.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from jax.extend import core

from stablenum._jaxpr.nodes import Atom, Aval, Body, Node, Value

Fact = TypeVar("Fact")


class Forward(abc.ABC, Generic[Fact]):
    """An analysis that computes a fact about each value from the facts about its operands.

    A loop's body is analysed again until the facts about its carry stop changing, so facts must compare
    with `==`, and `widen` must reach a fixed point.
    """

    @abc.abstractmethod
    def constant(self, value: Value, aval: Aval) -> Fact:
        """Returns the fact about a literal or a closed-over array."""

    @abc.abstractmethod
    def primitive(self, node: Node, facts: list[Fact]) -> list[Fact]:
        """Returns the facts about the results of a node that is not entered."""

    @abc.abstractmethod
    def join(self, facts: Sequence[Fact]) -> Fact:
        """Returns the fact about a value that is one of several, as the result of a branch is."""

    def widen(self, before: Fact, after: Fact) -> Fact:
        """Returns the fact about a carry, from those before and after an iteration."""
        return self.join([before, after])

    def enters(self, node: Node) -> bool:
        """Tells whether to look inside a node that has bodies, or to hand it to `primitive` whole."""
        return True

    def run(self, body: Body, facts: Sequence[Fact]) -> list[Fact]:
        known = dict(zip(body.invars, facts, strict=True))
        for var, value in zip(body.constvars, body.consts, strict=True):
            known[var] = self.constant(value, var.aval)

        def read(atom: Atom) -> Fact:
            return self.constant(atom.val, atom.aval) if isinstance(atom, core.Literal) else known[atom]

        for node in body.nodes:
            results = self.equation(node, list(map(read, node.eqn.invars)))
            known.update(zip(node.eqn.outvars, results, strict=True))
        return list(map(read, body.outvars))

    def equation(self, node: Node, facts: list[Fact]) -> list[Fact]:
        if not node.bodies or not self.enters(node):
            return self.primitive(node, facts)
        if node.is_loop:
            return self.loop(node, facts)
        branches = [self.run(body, node.operands_of(body, facts)) for body in node.bodies]
        return branches[0] if len(branches) == 1 else list(map(self.join, zip(*branches, strict=True)))

    def loop(self, node: Node, facts: list[Fact]) -> list[Fact]:
        facts = list(facts)
        while True:
            results = [self.run(body, node.operands_of(body, facts)) for body in node.bodies][-1]
            wider = list(map(self.widen, facts[node.carry], results))
            if wider == facts[node.carry]:
                # A loop that may make no trips can also return what it was given.
                return results if node.eqn.params.get("length") else [*wider, *results[node.carried :]]
            facts[node.carry] = wider


class Place(NamedTuple):
    """A variable or a literal, and the body that it stands in. Two bodies can share one jaxpr."""

    body: Body
    atom: Atom

    @property
    def key(self) -> tuple[Body, int]:
        """What stands for it in a set. A literal cannot be hashed."""
        return self.body, id(self.atom)

    @property
    def producer(self) -> Node | None:
        return None if isinstance(self.atom, core.Literal) else self.body.producers.get(self.atom)

    @property
    def is_constant(self) -> bool:
        return isinstance(self.atom, core.Literal) or self.atom in self.body.constants

    @property
    def constant(self) -> Value:
        return self.atom.val if isinstance(self.atom, core.Literal) else self.body.constants[self.atom]

    @property
    def argument(self) -> int | None:
        """Its position among the program's own arguments, if it is one."""
        return None if self.body.parent or self.is_constant else self.body.positions.get(self.atom)


def operands(node: Node) -> list[Place]:
    return [Place(node.home, atom) for atom in node.eqn.invars]


def passed_from(place: Place) -> list[Place]:
    """Returns the places whose value a call, a branch or a loop passes on to this one."""
    if node := place.producer:
        if not node.bodies:
            return []
        slot = node.eqn.outvars.index(place.atom)
        bodies = node.bodies[-1:] if node.is_loop else node.bodies
        found = [Place(body, body.outvars[slot]) for body in bodies]
        may_not_run = node.is_loop and slot < node.carried and not node.eqn.params.get("length")
        return [*found, Place(node.home, node.eqn.invars[node.carry.start + slot])] if may_not_run else found
    if place.is_constant or (node := place.body.parent) is None:
        return []
    position = place.body.operand_positions[place.body.positions[place.atom]]
    found = [Place(node.home, node.eqn.invars[position])]
    if node.is_loop and node.carry.start <= position < node.carry.stop:
        found.append(Place(node.bodies[-1], node.bodies[-1].outvars[position - node.carry.start]))
    return found


def backward(starts: Iterable[Place], before: Callable[[Place], Iterable[Place]]) -> Iterator[Place]:
    """Yields each place on the way back from `starts` once. `before` gives the next ones on that way."""
    waiting, seen = list(starts), set()
    while waiting:
        place = waiting.pop()
        if place.key not in seen:
            seen.add(place.key)
            yield place
            waiting += before(place)
