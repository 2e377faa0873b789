"""The place where a fault was produced, as plain data."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, TypedDict

from stablenum._jaxpr.source import Frame
from stablenum._report import render
from stablenum._report.diagnosis import Action, Cause, Fix, in_words
from stablenum._text import printable

DECIDED = "Decided"  # The label of the detail that names the decision which a fault steered.


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Origin:
    """The place where a NaN or an infinity was produced.

    Attributes:
      file: the file of the innermost frame outside JAX and other installed packages. None for an argument.
      line: that frame's line.
      source: the text of that line.
      stack: the call stack as `(file, line, function)`, outermost first, without JAX's tracing machinery.
      via: the library functions between the user's line and the operation.
      scope: the path of Flax modules and named scopes around the operation.
      phase: "input", "forward", or "backward" for an operation that only a derivative needs.
      primitive: the JAX primitive. None for an input.
      argument: for a bad argument, its name and leaf path.
      dtype: the name of the result's dtype.
      shape: the result's shape. Inside `shard_map` or `pmap`, the shape of one shard.
      count: how many of the result's elements went bad here.
      index: one element that is responsible for the failure.
      value: what that element holds.
      operands: the values that made it. For a sum, a product of matrices or a factorization, the largest
        finite magnitude in each operand. For a gather, the smallest and largest index.
      iteration: the index in each enclosing loop, outermost first. For a `scan` it is the position in `xs`.
      shard: the index along each mesh axis of the shard that holds the element.
      cause: what went wrong, in words.
      details: further findings, by label: the true magnitude of an overflow, where it became NaN.
      hint: what to do about it, in words.
      kind: the kind of the cause, such as "overflow" or "singular derivative", for a program to act on.
      fixes: the pieces of `hint`, each as `(action, text)`.
    """

    __module__ = "stablenum"

    file: str | None = None
    line: int | None = None
    source: str = ""
    stack: tuple[Frame, ...] = ()
    via: tuple[str, ...] = ()
    scope: str = ""
    phase: str
    primitive: str | None = None
    argument: str | None = None
    dtype: str
    shape: tuple[int, ...]
    count: int
    index: tuple[int, ...] | None = None
    value: float | complex = math.nan
    operands: tuple[float | complex, ...] = ()
    iteration: tuple[int, ...] = ()
    shard: dict[str, int] = dataclasses.field(default_factory=dict)
    cause: str = ""
    details: dict[str, str] = dataclasses.field(default_factory=dict)
    hint: str = ""
    kind: Cause = Cause.UNKNOWN
    fixes: tuple[Fix, ...] = ()

    def __str__(self) -> str:
        at = f" at {render.place(self.file, self.line)}" if self.file else ""
        return printable(f"{title(self)}{at}")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Origin) and to_json(vars(self)) == to_json(vars(other))  # NaN equals NaN.


def with_fixes(origin: Origin, fixes: tuple[Fix, ...]) -> Origin:
    return dataclasses.replace(origin, fixes=fixes, hint=in_words(fixes))


def title(origin: Origin) -> str:
    return f"{origin.cause} in {origin.scope}" if origin.scope else origin.cause


def location(origin: Origin) -> list[str]:
    """Returns the user's line, and the operation in it."""
    lines = [f"{render.place(origin.file, origin.line)}  {origin.source}".rstrip()] if origin.file else []
    if origin.primitive:
        lines.append(origin.primitive + (f", via {' > '.join(origin.via)}" if origin.via else ""))
    return lines


def rows(origin: Origin) -> list[tuple[str, str]]:
    is_input, count = origin.phase == "input", ""
    if origin.count > 1:
        produced = f", one of {origin.count} non-finite elements that this operation produced"
        count = f", the first of {origin.count}" if is_input else produced
    where = f" at {render.subscript(origin.index)}" if origin.index else ""
    value = f"{origin.dtype}{render.subscript(origin.shape)}: {render.number(origin.value)}{where}{count}"
    found = {"Value" if is_input else "Result": value}
    if origin.operands:
        found["Operands"] = ", ".join(map(render.number, origin.operands))
    if origin.iteration:
        found["Loop"] = "iteration " + ", and within it iteration ".join(map(str, origin.iteration))
    if origin.shard:
        found["Shard"] = ", ".join(f"{axis}={index}" for axis, index in origin.shard.items())
    return list((found | origin.details).items())


# JSON. Release 0.2 refuses unknown keys in an origin, so the kind and the fixes are stored beside it.


class StoredCause(TypedDict):
    kind: Cause
    fixes: list[Fix]


def to_json(x: Any) -> Any:
    if isinstance(x, Origin):
        return to_json({name: value for name, value in vars(x).items() if name not in ("kind", "fixes")})
    if isinstance(x, (Frame, Fix)):
        return to_json(x._asdict())
    if isinstance(x, dict):
        return {key: to_json(value) for key, value in x.items()}
    if isinstance(x, (tuple, list)):
        return [to_json(value) for value in x]
    if isinstance(x, complex):
        return to_json({"real": x.real, "imag": x.imag})
    if isinstance(x, (Cause, Action)):
        return x.value
    return repr(x) if isinstance(x, float) and not math.isfinite(x) else x


def cause_to_json(origin: Origin) -> Any:
    return to_json({"kind": origin.kind, "fixes": origin.fixes})


def from_json(data: dict[str, Any], cause: dict[str, Any] | None = None) -> Origin:
    fields: dict[str, Any] = {name: tuple(x) if isinstance(x, list) else x for name, x in data.items()}
    fields["stack"] = tuple(Frame(**frame) for frame in data["stack"])
    fields["operands"], fields["value"] = tuple(map(_number, data["operands"])), _number(data["value"])
    if cause:
        fields["kind"], fields["fixes"] = Cause(cause["kind"]), fixes_from_json(cause["fixes"])
    return Origin(**fields)


def fixes_from_json(data: list[dict[str, str]]) -> tuple[Fix, ...]:
    return tuple(Fix(Action(fix["action"]), fix["text"]) for fix in data)


def _number(x: Any) -> Any:
    if isinstance(x, dict):
        return complex(float(x["real"]), float(x["imag"]))
    return float(x) if isinstance(x, str) else x
