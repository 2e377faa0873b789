"""What the checker found, as plain data."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from stablenum._jaxpr.source import Frame
from stablenum._report import chart, render
from stablenum._report.history import History
from stablenum._report.validation import check_json

FORMAT_VERSION = 1
# The JSON has these keys only where they hold something.
_OPTIONAL = ("steered", "examples", "examples_note", "history", "first_bad")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Origin:
    """The place where a NaN or an infinity was born.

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
      index: one guilty element.
      value: what that element holds.
      operands: the values that made it. For a sum, a product of matrices or a factorization, the largest
        finite magnitude in each operand. For a gather, the smallest and largest index.
      iteration: the index in each enclosing loop, outermost first. For a `scan` it is the position in `xs`.
      shard: the index along each mesh axis of the shard that holds the element.
      cause: what went wrong, in words.
      details: further findings, by label: the true magnitude of an overflow, where it became NaN.
      hint: what to write instead.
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

    def __str__(self) -> str:
        return render.one_line(self)


class Report:
    """The findings about one call. Print it, or let a notebook display it.

    Attributes:
      outputs: the paths of the outputs and watched values that are not finite.
      origins: the faults that they come from, earliest first.
      notes: what the replay could not tell, and why.
      step: the index of the call, if there is one.
      examples: the rows of the batch that each make the step fail, as indices into its leading axis. It is
        empty if the state is at fault, if no row alone is, or if that is not known.
      examples_note: which of those it is, in words. Empty if the call had no batch.
      history: from a guard, the magnitudes of the outputs in the calls before. Otherwise None.
      first_bad: in a report with no origin, the index of the first bad element of each output, by path.
    """

    __module__ = "stablenum"

    def __init__(
        self,
        *,
        outputs: tuple[str, ...] = (),
        origins: tuple[Origin, ...] = (),
        masked: tuple[Origin, ...] | Callable[[], tuple[Origin, ...]] = (),
        notes: tuple[str, ...] = (),
        step: int | None = None,
        steered: tuple[Origin, ...] | Callable[[], tuple[Origin, ...]] = (),
        examples: tuple[int, ...] = (),
        examples_note: str = "",
        history: History | None = None,
        first_bad: dict[str, tuple[int, ...]] | None = None,
    ) -> None:
        self.outputs, self.origins, self.notes, self.step = outputs, origins, notes, step
        self.examples, self.examples_note, self.history = examples, examples_note, history
        self._masked, self._steered, self.first_bad = masked, steered, first_bad or {}

    @property
    def masked(self) -> tuple[Origin, ...]:
        """The first 16 faults that reached no output, such as a NaN that `where` dropped.

        Finding them takes another replay. A report from `guard` runs it when this is first read, and keeps
        the call's inputs alive until then.
        """
        if callable(self._masked):
            self._masked = self._masked()
        return self._masked

    @property
    def steered(self) -> tuple[Origin, ...]:
        """The origins of NaNs that spoilt no output, but decided a finite one.

        Such a NaN went into an ordering comparison, an `argmax`, a sort or a cast to an integer, and perhaps
        from there into a branch or a loop's test. A report from `guard` finds them when this is read.
        """
        if callable(self._steered):
            self._steered = self._steered()
        return self._steered

    @property
    def ok(self) -> bool:
        """Whether every output is finite and no update was skipped. A failure under `strict` is not ok."""
        return not self.outputs and not self.origins

    @property
    def origin(self) -> Origin | None:
        """The earliest origin, or None."""
        return self.origins[0] if self.origins else None

    def to_dict(self) -> dict[str, Any]:
        """Returns the report as strict JSON data. A non-finite number is "nan", "inf" or "-inf"."""
        fields = {
            name: getattr(self, name) for name in ("ok", "step", "outputs", "origins", "masked", "notes")
        }
        fields |= {name: value for name in _OPTIONAL if (value := getattr(self, name))}
        return {"format_version": FORMAT_VERSION, **_to_json(fields)}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Report:
        """Rebuilds a report from what `to_dict` returned, in this release or an earlier one."""
        version = data.get("format_version") if isinstance(data, dict) else None
        if type(version) is not int:
            raise ValueError("This is not a stablenum report: it has no `format_version`.")
        if version > FORMAT_VERSION:
            raise ValueError(
                f"This report has format {version}, and this stablenum reads up to {FORMAT_VERSION}. "
                "Upgrade stablenum."
            )
        try:
            check_json(data, Report, __name__)
            return cls(
                outputs=tuple(data["outputs"]),
                origins=tuple(map(_origin, data["origins"])),
                masked=tuple(map(_origin, data["masked"])),
                notes=tuple(data["notes"]),
                step=data["step"],
                steered=tuple(map(_origin, data.get("steered", ()))),
                examples=tuple(data.get("examples", ())),
                history=_history(data["history"]) if "history" in data else None,
                examples_note=data.get("examples_note", ""),
                first_bad={path: tuple(index) for path, index in data.get("first_bad", {}).items()},
            )
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"This report is damaged: {error!r}. Use an intact copy.") from error

    def __eq__(self, other: object) -> bool:
        blank = {"history": _to_json(History())}  # A run of no calls says no more than no history does.
        return isinstance(other, Report) and blank | self.to_dict() == blank | other.to_dict()

    def __reduce__(self) -> tuple[Any, ...]:
        return Report.from_dict, (self.to_dict(),)

    def __str__(self) -> str:
        return render.text(self)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return render.html(self, chart.draw(self.history) if self.history else "")


class NonFiniteError(FloatingPointError, AssertionError):
    """A step gave a NaN or an infinity.

    Attributes:
      report: what went bad, where and why.
      step: the index of the failing call, counted from `first_step`.
      inputs: the failing call's `(args, kwargs)`, alive even if the step donates them. None after `checked`.
      dump: the folder that holds this failure's dump, if one was written.
    """

    __module__ = "stablenum"

    def __init__(self, report: Report, inputs: tuple[tuple[Any, ...], dict[str, Any]] | None = None) -> None:
        super().__init__(report)
        self.report, self.step, self.inputs = report, report.step, inputs
        self.dump: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        # The inputs hold device buffers and functions, which cannot cross to another process.
        return type(self), (self.report,), {**vars(self), "inputs": None}


def _to_json(x: Any) -> Any:
    if isinstance(x, (Origin, History)):
        return _to_json(vars(x))
    if isinstance(x, Frame):
        return x._asdict()
    if isinstance(x, dict):
        return {key: _to_json(value) for key, value in x.items()}
    if isinstance(x, (tuple, list)):
        return [_to_json(value) for value in x]
    if isinstance(x, complex):
        return _to_json({"real": x.real, "imag": x.imag})
    return repr(x) if isinstance(x, float) and not math.isfinite(x) else x


def _number(x: Any) -> Any:
    if isinstance(x, dict):
        return complex(float(x["real"]), float(x["imag"]))
    return float(x) if isinstance(x, str) else x


def _history(data: dict[str, Any]) -> History:
    magnitudes = {path: tuple(map(float, sizes)) for path, sizes in data["magnitudes"].items()}
    began = sorted(data["began"].items(), key=lambda pair: pair[1])
    return History(tuple(data["steps"]), magnitudes, dict(began), data.get("unit", "step"))


def _origin(data: dict[str, Any]) -> Origin:
    fields: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in data.items()
    }
    fields["stack"] = tuple(Frame(**frame) for frame in data["stack"])
    fields["operands"], fields["value"] = tuple(map(_number, data["operands"])), _number(data["value"])
    return Origin(**fields)
