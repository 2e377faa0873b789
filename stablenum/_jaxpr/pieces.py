"""A stand-in for `jax.jit` that compiles a long function in pieces, and equal pieces once.

The compiler's time and memory grow with the program, to many gigabytes for the replay of a deep model. Such
a model repeats one layer, so it has few distinct pieces.
"""

from __future__ import annotations

import functools
import itertools
import os
import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from stablenum import _compat
from stablenum._jaxpr.evaluate import bind
from stablenum._jaxpr.nodes import Equation, variables

# In equations. Short pieces repeat more often, but each executable costs as much as twenty equations do.
_SHORTEST, _LONGEST = 8, 128
_WINDOW = 4
_MOST_THREADS = 8


class Piece(NamedTuple):
    executable: Future[Any]
    inputs: list[Any]  # Variables and literals.
    outputs: list[Any]
    finished: list[Any]  # The variables that no later piece reads.


class Plan(NamedTuple):
    jaxpr: Any
    consts: list[Any]
    pieces: list[Piece]
    results: Any  # Their pytree structure.

    def __call__(self, arrays: Sequence[Any]) -> Any:
        env = dict(zip([*self.jaxpr.constvars, *self.jaxpr.invars], [*self.consts, *arrays], strict=True))

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, core.Literal) else env[atom]

        for piece in self.pieces:
            # Dispatch that ran ahead would allocate the results of many pieces at once.
            outs = jax.block_until_ready(piece.executable.result()(*map(read, piece.inputs)))
            env.update(zip(piece.outputs, outs, strict=True))
            for var in piece.finished:
                del env[var]
        return jax.tree.unflatten(self.results, map(read, self.jaxpr.outvars))


class Piecewise:
    """Runs `fn`, which must be pure, on the one device of `sharding`. `jit` compiles each piece."""

    def __init__(
        self,
        fn: Callable[..., Any],
        static_argnums: tuple[int, ...],
        sharding: jax.sharding.Sharding,
        jit: Callable[..., Any] = jax.jit,
    ) -> None:
        self._whole, self._static = jax.jit(fn, static_argnums=static_argnums), static_argnums
        self._jit = functools.partial(jit, in_shardings=sharding, out_shardings=sharding)
        self._executables: dict[Hashable, Future[Any]] = {}
        self.plans: dict[Hashable, Plan] = {}

    def __call__(self, *args: Any) -> Any:
        arrays, tree = jax.tree.flatten([x for i, x in enumerate(args) if i not in self._static])
        key = tuple(args[i] for i in self._static), tree, tuple(map(jax.typeof, arrays))
        if key not in self.plans:
            self.plans[key] = self._plan(self._whole.trace(*args))
        return self.plans[key](arrays)

    def _plan(self, traced: jax.stages.Traced) -> Plan:
        jaxpr, consts = _compat.open_jaxpr(_compat.plain_jaxpr(traced))
        needed, pieces = set(variables(jaxpr.outvars)), []
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
            for eqns in reversed(_cut(_live(jaxpr))):
                made = dict.fromkeys(var for eqn in eqns for var in eqn.outvars)
                read = dict.fromkeys(var for eqn in eqns for var in variables(eqn.invars) if var not in made)
                # As arguments, the integers that number a layer's operations do not tell its pieces apart.
                inputs = [*read, *{id(x): x for eqn in eqns for x in eqn.invars if _is_passed(x)}.values()]
                outputs = [var for var in made if var in needed]
                if (key := _signature(eqns, inputs, outputs)) not in self._executables:
                    lowered = self._jit(_function(eqns, inputs, outputs)).lower(*(x.aval for x in inputs))
                    self._executables[key] = pool.submit(lowered.compile)
                finished = [var for var in read if var not in needed]
                pieces.append(Piece(self._executables[key], inputs, outputs, finished))
                needed.update(read)
        return Plan(jaxpr, consts, pieces[::-1], traced.out_tree)


def _function(eqns: list[Equation], inputs: list[Any], outputs: list[Any]) -> Callable[..., list[Any]]:
    def piece(*values: Any) -> list[Any]:
        env = dict(zip(map(id, inputs), values, strict=True))
        for eqn in eqns:
            env |= {id(x): x.val for x in eqn.invars if id(x) not in env}
            with eqn.ctx.manager:
                outs = bind(eqn, [env[id(x)] for x in eqn.invars])
            env.update(zip(map(id, eqn.outvars), outs, strict=True))
        return [env[id(var)] for var in outputs]

    return piece


def _signature(eqns: list[Equation], inputs: list[Any], outputs: list[Any]) -> Hashable:
    """Returns a value that two pieces share only if they compute the same function."""
    numbers = {id(x): i for i, x in enumerate([*inputs, *(var for eqn in eqns for var in eqn.outvars)])}

    def name(atom: Any) -> Hashable:
        return numbers[id(atom)] if id(atom) in numbers else (atom.aval, np.asarray(atom.val).tobytes())

    return (
        tuple(atom.aval for atom in inputs),
        tuple((e.primitive, e.ctx, tuple(e.params.items()), tuple(map(name, e.invars))) for e in eqns),
        tuple(map(name, outputs)),
    )


def _is_passed(atom: Any) -> bool:
    """A float scalar stays in place, since the compiler may round differently when it knows the value."""
    aval = atom.aval
    return isinstance(atom, core.Literal) and (aval.ndim > 0 or aval.dtype in (np.int32, np.uint32))


def _live(jaxpr: Any) -> list[Equation]:
    needed, eqns = set(variables(jaxpr.outvars)), []
    for eqn in reversed(jaxpr.eqns):
        if not needed.isdisjoint(eqn.outvars):
            needed.update(variables(eqn.invars))
            eqns.append(eqn)
    return eqns[::-1]


def _cut(eqns: list[Equation]) -> list[list[Equation]]:
    """Cuts where a checksum of the last few equations is lowest. Equal stretches are then cut alike."""
    texts = [f"{e.params.get('name', e.primitive)}{[x.aval.shape for x in e.invars]}".encode() for e in eqns]
    sums = [zlib.crc32(b"".join(texts[max(0, i - _WINDOW) : i])) for i in range(len(eqns))]

    def split(start: int, stop: int) -> Iterator[list[Equation]]:
        if stop - start <= _LONGEST:
            yield eqns[start:stop]
            return
        allowed, cuts = range(start + _SHORTEST, stop - _SHORTEST + 1), [start]
        lowest = min(sums[i] for i in allowed)
        for i in allowed:
            if sums[i] == lowest and i - cuts[-1] >= _SHORTEST:
                cuts.append(i)
        for bounds in itertools.pairwise([*cuts, stop]):
            yield from split(*bounds)

    return list(split(0, len(eqns)))
