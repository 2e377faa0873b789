"""`jax.Ref`s, which a step changes in place, as arrays that go into it and come out of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import jax

from stablenum import _compat
from stablenum._jaxpr import source
from stablenum._jaxpr.nodes import Atom, Body, Value


class Refs(NamedTuple):
    """The Refs of one trace. The arrays that go in are the step's own, then the values of `closed_over`.

    Attributes:
      positions: those of all the Refs among the arrays that go in.
      written: those of them that the step may change. Their new values follow its own results.
    """

    closed_over: tuple[jax.Ref, ...] = ()
    names: tuple[str, ...] = ()
    positions: tuple[int, ...] = ()
    written: tuple[int, ...] = ()

    def read(self, arrays: Sequence[Value]) -> tuple[list[Value], dict[int, jax.Ref]]:
        """Returns the arrays that go in, with a copy of each Ref's value, and the Refs by position."""
        arrays = [*arrays, *self.closed_over]
        refs = {i: arrays[i] for i in self.positions}
        return [refs[i][...] if i in refs else x for i, x in enumerate(arrays)], refs


def _is_ref(atom: Atom) -> bool:
    return isinstance(atom.aval, jax.ref.AbstractRef)


def holds_refs(body: Body) -> bool:
    return any(map(_is_ref, (*body.invars, *(atom for node in body.walk() for atom in node.eqn.invars))))


def without_refs(body: Body) -> tuple[object, list[Value], Refs]:
    """Returns a pure jaxpr of the step, the constants that it takes first, and what became of the Refs."""
    held = [(var, x) for var, x in body.constants.items() if _is_ref(var)]
    plain = [(var, x) for var, x in body.constants.items() if not _is_ref(var)]
    inputs = [*body.invars, *(var for var, _ in held)]
    order = [*(var for var, _ in plain), *inputs]

    def step(*given: Value) -> list[Value]:
        values, jaxpr = dict(zip(order, given, strict=True)), body.jaxpr
        return jax.core.eval_jaxpr(
            jaxpr, list(map(values.get, jaxpr.constvars)), *map(values.get, jaxpr.invars)
        )

    values = [var.aval.inner_aval if _is_ref(var) else var.aval for var in order]
    pure = _compat.discharge(step, [var.aval for var in order], values)
    jaxpr, count = _compat.open_jaxpr(pure)[0], len(body.outvars)
    positions = [i for i, var in enumerate(inputs) if _is_ref(var)]
    ends = dict(zip(positions, jaxpr.outvars[count:], strict=True))
    written = tuple(i for i, atom in ends.items() if atom is not jaxpr.invars[len(plain) + i])
    pure = _compat.with_results(pure, [*jaxpr.outvars[:count], *(ends[i] for i in written)])
    names = tuple(_name(body, var, number) for number, (var, _) in enumerate(held))
    return pure, [x for _, x in plain], Refs(tuple(x for _, x in held), names, tuple(positions), written)


def _name(body: Body, var: Atom, number: int) -> str:
    """A trace does not know the name of what it closes over, so the line that first reads it stands in."""
    frames = source.stack(body.first_reader(var))
    depth = source.user_depth(frames)
    return f"ref/{number}" if depth is None else f"ref/{number} (line {frames[depth].line})"
