"""Runs a kernel on small arrays in NumPy, which takes microseconds where compiling it takes milliseconds.

The results are those of the compiled kernel on a CPU. Where they might not be, the kernel is compiled.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from stablenum._jaxpr.evaluate import Evaluator
from stablenum._jaxpr.nodes import Body, Node
from stablenum._mesh import is_on_one_cpu
from stablenum._replay.numpy_ops import ARITHMETIC, MOVES

MOST_ELEMENTS = 1 << 15
_DTYPES = frozenset(map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8"]))
_TINY = {np.dtype(dtype): np.finfo(dtype).tiny for dtype in (np.float32, np.float64)}


class _MustCompile(Exception):
    pass


class NumpyKernel:
    """Stands in for a jitted function of pytrees."""

    def __init__(self, jitted: Any) -> None:
        self._jitted = jitted
        self._programs: dict[Hashable, tuple[_Program, Any] | None] = {}

    def __call__(self, *args: Any) -> Any:
        leaves, treedef = jax.tree.flatten(args)
        key = treedef, *(avals := list(map(jax.typeof, leaves)))
        if key not in self._programs:
            self._programs[key] = self._translate(args) if all(map(_suits, avals)) else None
        found = self._programs[key]
        if found and all(is_on_one_cpu(x) for x in leaves if isinstance(x, jax.Array)):
            results = found[0]([np.asarray(x, aval.dtype) for x, aval in zip(leaves, avals, strict=True)])
            if results is not None:
                return found[1].unflatten(results)
        return self._jitted(*args)

    def _translate(self, args: tuple[Any, ...]) -> tuple[_Program, Any] | None:
        traced = self._jitted.trace(*args)
        try:
            return _Program(Body(traced.jaxpr)), jax.tree.structure(traced.out_info)
        except _MustCompile:
            return None


def _suits(aval: Any) -> bool:
    return isinstance(aval, jax.core.ShapedArray) and aval.dtype in _DTYPES and aval.size <= MOST_ELEMENTS


class _Program(Evaluator):
    """A jaxpr as a list of NumPy calls. A box is a position in the list of values that a run fills."""

    def __init__(self, body: Body) -> None:
        super().__init__()
        self._values: list[Any] = [None] * len(body.invars)
        self._steps: list[tuple[Callable[..., Any], list[int], int | slice]] = []
        self._reads_floats = self._rounds = False
        self._results = self.run(body, range(len(body.invars)))
        if self._rounds and len(self._steps) > 1:  # XLA would fuse them, and perhaps give other numbers.
            raise _MustCompile

    def lift(self, value: Any) -> int:
        if not _suits(aval := jax.typeof(value)):
            raise _MustCompile
        self._values.append(np.asarray(value, aval.dtype))
        return len(self._values) - 1

    def enters(self, node: Node) -> bool:
        return node.name == "jit"

    def call(self, node: Node, boxes: list[int]) -> list[int]:
        return self.run(node.bodies[0], boxes)

    def primitive(self, node: Node, boxes: list[int]) -> list[int]:
        eqn, first = node.eqn, len(self._values)
        if not all(_suits(var.aval) for var in eqn.outvars):
            raise _MustCompile
        function = functools.partial(
            MOVES.get(node.name) or self._arithmetic(node), eqn.outvars[0].aval, eqn.params
        )
        self._values += [None] * len(eqn.outvars)
        self._steps.append(
            (function, boxes, slice(first, len(self._values)) if eqn.primitive.multiple_results else first)
        )
        return list(range(first, len(self._values)))

    def _arithmetic(self, node: Node) -> Callable[..., Any]:
        if node.name not in ARITHMETIC or node.eqn.params.get("out_dtype"):
            raise _MustCompile
        kinds, function = ARITHMETIC[node.name]
        given, made = (atoms[0].aval.dtype.kind for atoms in (node.eqn.invars, node.eqn.outvars))
        is_cast = node.name == "convert_element_type"
        if given not in kinds or (is_cast and given == "f" and made != "f"):
            raise _MustCompile
        self._reads_floats |= given == "f"
        self._rounds |= given == made == "f" and not (node.op.exact or node.op.tame)
        return function

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray] | None:
        """Returns None if a number is subnormal, as XLA takes it for zero."""
        values = [*arrays, *self._values[len(arrays) :]]
        with np.errstate(all="ignore"):
            for function, operands, place in self._steps:
                values[place] = function(*[values[i] for i in operands])
        results = [np.asarray(values[i]) for i in self._results]
        return None if self._reads_floats and any(map(_holds_subnormal, (*arrays, *results))) else results


def _holds_subnormal(x: np.ndarray) -> bool:
    if x.dtype not in _TINY:
        return False
    sizes = abs(x)
    return bool(((sizes < _TINY[x.dtype]) & (sizes != 0)).any())
