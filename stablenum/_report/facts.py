"""What the table of causes may look at."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from stablenum._primitives import Op, op_of


@dataclasses.dataclass(frozen=True)
class OperandSource:
    """Where the zero or the negative number came from that an operation could not take.

    Attributes:
      how: "argument", "closure" and "constant" brought it in. In the other ways an operation made it.
      name: the argument's path, the closed-over array's type, or the operation's primitive.
      place: in words, the operation's scope and line.
      numbers: the element there, or the operands that made it.
      index: for an argument or a closure, the element. None if all its elements are zero.
      functions: the names of the library functions around that operation.
      way: the primitives that it then went through, less those that only move it.
    """

    how: Literal[
        "argument",
        "closure",
        "constant",
        "underflow",
        "cancellation",
        "wrapping",
        "lost constant",
        "empty segment",
        "operation",
    ]
    name: str
    dtype: np.dtype
    place: str = ""
    numbers: tuple[float, ...] = ()
    index: tuple[int, ...] | None = None
    way: tuple[str, ...] = ()
    functions: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Facts:
    """One fault.

    Attributes:
      kind: that of its site.
      functions: the names of the library functions between the user's line and the operation.
      entry: the full name of the library function that the user called.
      primal: for a backward operation, the primitive or the function that is being differentiated.
      own_rule: whether the operation is in a derivative rule that the user wrote.
      repair: "left" for an operation whose NaN `stabilize` could not repair, "around" for any other in a
        function that it wraps.
      peak: log2 of the true magnitude of a sum, where the replay measured it.
      sizes: for a gather, those of the axes that it indexes.
      source: where the zero or the negative operand came from.
      is_differentiated: whether the operation is in a function that the step differentiates.
      iteration: the index in the innermost loop around it.
      has_optimizer: whether the step applies an Optax transformation.
      tests_gradients: whether the step itself tests for finite values, as loss scaling does.
    """

    kind: str
    primitive: str | None
    dtype: np.dtype
    value: complex
    operands: tuple[Any, ...] = ()
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    functions: tuple[str, ...] = ()
    entry: str = ""
    backward: bool = False
    primal: str | None = None
    own_rule: bool = False
    repair: Literal["", "around", "left"] = ""
    peak: float | None = None
    argument: str = ""
    sizes: tuple[int, ...] = ()
    source: OperandSource | None = None
    is_differentiated: bool = False
    iteration: int = 0
    has_optimizer: bool = False
    tests_gradients: bool = False

    def inside(self, *names: str) -> str | None:
        """Returns the outermost of the library functions that is one of `names`."""
        return next((name for name in self.functions if name in names), None)

    @property
    def op(self) -> Op:
        return op_of(self.primitive or "")

    @property
    def in_optimizer(self) -> bool:
        return any(name.startswith("scale_by_") for name in self.functions)

    @property
    def what(self) -> str:
        return "NaN" if self.value != self.value else "infinity"
