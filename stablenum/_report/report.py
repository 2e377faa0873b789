"""What the checker found, as plain data."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from stablenum._jaxpr.source import Frame  # noqa: F401  `check_json` looks the annotations up here.
from stablenum._report import origin as origins
from stablenum._report import render
from stablenum._report.diagnosis import Action, Cause, Fix, in_words  # noqa: F401
from stablenum._report.history import History
from stablenum._report.origin import DECIDED, Origin
from stablenum._report.page import Code, Folded, Heading, Page, Part, Rows, Tone, labelled
from stablenum._report.trial import Trial
from stablenum._report.validation import check_json

FORMAT_VERSION = 1
# The JSON has these keys only where they hold something.
_OPTIONAL = ("steered", "examples", "examples_note", "first_bad", "names")
_LISTS_OF_ORIGINS = ("origins", "masked", "steered")
_MOST_OTHERS = 3
_MOST_NAMED = 3


@dataclasses.dataclass(frozen=True)
class Spike:
    """A loss that is finite, and far beyond any before it.

    Attributes:
      path: the output that holds the loss.
      value: the loss in this call.
      usual: the loss in the calls just before it rose.
      fixes: what to do, each as `(action, text)`.
    """

    path: str
    value: float
    usual: float
    fixes: tuple[Fix, ...] = ()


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
      names: by output path, "loss" or the name of the argument that the output is the new value of.
      spike: in the report of a `SpikeWarning`, the loss that leapt. Otherwise None.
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
        names: dict[str, str] | None = None,
        spike: Spike | None = None,
        trial: Trial | Callable[[], Trial] = Trial(),  # noqa: B008  It is frozen.
    ) -> None:
        self.outputs, self.origins, self.notes, self.step = outputs, origins, notes, step
        self.examples, self.examples_note, self.history = examples, examples_note, history
        self._masked, self._steered, self.first_bad = masked, steered, first_bad or {}
        self.names, self.spike, self._trial = names or {}, spike, trial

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
        """The origins of NaNs and infinities that reached no output, but decided a finite one.

        Such a NaN went into an ordering comparison, an `argmax`, a sort or a cast to an integer, and perhaps
        from there into a branch or a loop's test. A report from `guard` finds them when this is read.
        """
        if callable(self._steered):
            self._steered = self._steered()
        return self._steered

    @property
    def trial(self) -> Trial:
        """The outcome of the search for a patch. Its `words` give the evidence, or say why there is none.

        That search runs when this or `patch` is first read, or the report is printed or stored.
        """
        if callable(self._trial):
            self._trial = self._trial()
        return self._trial

    @trial.setter
    def trial(self, trial: Trial | Callable[[], Trial]) -> None:
        self._trial = trial

    @property
    def patch(self) -> str | None:
        """An edit of your source that cures this call, as a unified diff, or None.

        The edited step has been run on the failing inputs, and agrees with the unedited one in float64.
        """
        return self.trial.patch

    @property
    def ok(self) -> bool:
        """Whether every output is finite and no update was skipped. A spike is not ok, nor a steered call."""
        return not (self.outputs or self.origins or self.spike)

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
        causes = {name: list(map(origins.cause_to_json, fields.get(name, ()))) for name in _LISTS_OF_ORIGINS}
        extras: dict[str, Any] = {"causes": {name: found for name, found in causes.items() if found}}
        extras |= {
            "history": self.history and self.history.to_dict(),
            "spike": self.spike and vars(self.spike),
            "patch": self.patch,
            "trial": self.trial.words and {"words": self.trial.words, "replacement": self.trial.replacement},
        }
        fields |= {name: value for name, value in extras.items() if value}
        return {"format_version": FORMAT_VERSION, **origins.to_json(fields)}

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
            check_json(data.get("causes", {}), dict[str, list[origins.StoredCause]], __name__)
            check_json(data.get("patch"), str | None, __name__)
            trial = data.get("trial", {})
            return cls(
                trial=Trial(trial.get("words", ""), tuple(trial.get("replacement", ())), data.get("patch")),
                outputs=tuple(data["outputs"]),
                origins=_origins(data, "origins"),
                masked=_origins(data, "masked"),
                notes=tuple(data["notes"]),
                step=data["step"],
                steered=_origins(data, "steered") if "steered" in data else (),
                examples=tuple(data.get("examples", ())),
                history=_history(data["history"]) if "history" in data else None,
                examples_note=data.get("examples_note", ""),
                first_bad={path: tuple(index) for path, index in data.get("first_bad", {}).items()},
                names=dict(data.get("names", {})),
                spike=_spike(data["spike"]) if "spike" in data else None,
            )
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"This report is damaged: {error!r}. Use an intact copy.") from error

    def __eq__(self, other: object) -> bool:
        blank = {"history": History().to_dict()}  # A run of no calls says no more than no history does.
        return isinstance(other, Report) and blank | self.to_dict() == blank | other.to_dict()

    def __reduce__(self) -> tuple[Any, ...]:
        return Report.from_dict, (self.to_dict(),)

    def __str__(self) -> str:
        return self.page().text()

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return self.page().html()

    # The layout. It leaves out masked and steering faults unless they have been searched for already.

    def page(self) -> Page:
        """Lays the report out, for `str` and for a notebook."""
        origin = self.origin
        parts: list[Part] = [
            Heading(self._headline(), origins.location(origin) if origin else ()),
            Rows(self._rows()),
        ]
        parts += [self.history.picture()] if self.history else []
        parts += self.trial.parts(origin.hint if origin else in_words(self.spike.fixes if self.spike else ()))
        frames = [f"{render.place(f.file, f.line)} in {f.function}" for f in (origin.stack if origin else ())]
        tone = (
            Tone.BAD
            if self.outputs or origin
            else Tone.DOUBTFUL
            if self.spike or _known(self._steered)
            else Tone.GOOD
        )
        return Page([*parts, Folded("Stack", Code(frames))], tone)

    def _headline(self) -> str:
        origin, when = self.origin, [] if self.step is None else [f"step {self.step}"]
        if origin:
            title, when = origins.title(origin), [origin.phase, *when]
            when += [f"iteration {i}" for i in origin.iteration[:1]]
        elif spike := self.spike:
            title = f"the loss rose to {render.number(spike.value)}, from about {render.roughly(spike.usual)}"
        elif self.outputs:
            title = "non-finite output of unknown origin"
        else:
            title = "no output is NaN or infinite" + ", but a NaN decided some" * bool(_known(self._steered))
        return f"{title} ({', '.join(when)})" if when else title

    def _rows(self) -> list[tuple[str, str]]:
        origin, steered = self.origin, _known(self._steered)
        rows = origins.rows(origin) if origin else []
        if self.spike:
            rows.append(("Loss", self.spike.path))
        if self.outputs:
            rows.append(("Outputs", self._some_outputs()))
        elif origin:
            decided = f"but {'a NaN' if origin.value != origin.value else 'this fault'} decided them"
            rows.append(
                ("Outputs", f"all finite, {decided if origin in steered else 'as the update was skipped'}")
            )
        rows.append(("Examples", self.examples_note))
        rows += labelled("Growth", self.history.growth() if self.history else [])
        shown = {str(origin)}
        for label, others in (
            ("Also", self.origins[1:]),
            ("Steered", steered),
            ("Masked", _known(self._masked)),
        ):
            new = {str(other): other for other in others}
            lines = [_with_decision(other) for line, other in new.items() if line not in shown]
            rows += labelled(label, render.some(lines, _MOST_OTHERS))
            shown.update(new if others is steered else ())
        return rows + [("Note", note) for note in self.notes]

    def _some_outputs(self) -> str:
        """The outputs that have a name lead, in the order of `names`, which has the loss first."""

        def spelt(path: str) -> str:
            index = render.subscript(self.first_bad[path]) if path in self.first_bad else ""
            return f"{self.names[path]}{index} ({path})" if path in self.names else f"{path}{index}"

        if not self.names.keys() & self.outputs:
            return render.some_paths(list(map(spelt, self.outputs)))
        ordered = dict.fromkeys([*(path for path in self.names if path in self.outputs), *self.outputs])
        return render.listed(list(map(spelt, ordered)), _MOST_NAMED)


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


class SpikeWarning(RuntimeWarning):
    """The loss has leapt or climbed far beyond anything that the run has shown, and is still finite.

    Attributes:
      report: the step, the rows or the state that did it, what grew first, and what to do.
      dump: the folder that holds this call's dump, if one was written.
    """

    __module__ = "stablenum"

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report, self.step = report, report.step
        self.dump: Any = None


def _known(found: tuple[Origin, ...] | Callable[[], tuple[Origin, ...]]) -> tuple[Origin, ...]:
    return () if callable(found) else found


def _with_decision(origin: Origin) -> str:
    decided = origin.details.get(DECIDED)
    return f"{origin} decided {decided}" if decided else str(origin)


def _origins(data: dict[str, Any], name: str) -> tuple[Origin, ...]:
    causes = data.get("causes", {}).get(name, [None] * len(data[name]))
    return tuple(origins.from_json(*pair) for pair in zip(data[name], causes, strict=True))


def _history(data: dict[str, Any]) -> History:
    magnitudes = {path: tuple(map(float, sizes)) for path, sizes in data["magnitudes"].items()}
    began = dict(sorted(data["began"].items(), key=lambda pair: pair[1]))
    return History(tuple(data["steps"]), magnitudes, began, data.get("unit", "step"), data.get("names", {}))


def _spike(data: dict[str, Any]) -> Spike:
    return Spike(data["path"], data["value"], data["usual"], origins.fixes_from_json(data["fixes"]))
