"""What an audit found, as data, text and HTML."""

from __future__ import annotations

import dataclasses
from typing import Any

from stablenum._report import render
from stablenum._report.origin import DECIDED, Origin, title
from stablenum._report.page import Heading, Page, Part, Rows, Tone
from stablenum._report.report import Report
from stablenum._report.trial import Trial

FORMAT_VERSION = 1
_NEXT = (
    "Fix each line below. If its trigger cannot occur in your training, rule that out with `bounds`, "
    "`valid` or `fixed`, or name the line in `accept`."
)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Finding:
    """One faulty line, with inputs on which it fails.

    Attributes:
      origin: where the step fails. None if it did fail but no origin was found, and then `report` says why.
      inputs: the `(args, kwargs)` on which it fails there.
      trigger: how they differ from the example, in words.
      report: the whole report of that failure, as `guard` would give it.
    """

    __module__ = "stablenum"

    origin: Origin | None
    inputs: tuple[tuple[Any, ...], dict[str, Any]]
    trigger: str
    report: Report

    def __str__(self) -> str:
        return Page(_parts(self), Tone.BAD).text()

    __repr__ = __str__


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Audit:
    """The result of `audit`. Print it, let a notebook display it, or call `throw` in a test.

    Attributes:
      findings: one for each faulty line.
      accepted: the findings that `accept` names. They are not among `findings`.
      complete: whether the search ran to its end. If not, `notes` says why.
      runs: how often the step ran.
      tried: how many changes of each kind were tried.
      data: the paths of the inputs that were taken for data.
      parameters: those of the inputs that were taken for parameters.
      fixed: those of the inputs that stayed as they are, but for the optimizer's state and lone integers.
      notes: what the search could not do, and why.
    """

    __module__ = "stablenum"

    findings: tuple[Finding, ...]
    accepted: tuple[Finding, ...]
    complete: bool
    runs: int
    tried: dict[str, int]
    data: tuple[str, ...]
    parameters: tuple[str, ...]
    notes: tuple[str, ...]
    fixed: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether the search was complete and has no finding. That is no proof that the step cannot fail."""
        return self.complete and not self.findings

    def throw(self) -> None:
        """Raises an `AssertionError` if there is a finding, or if the search is incomplete."""
        __tracebackhide__ = True
        if not self.ok:
            raise AssertionError(str(self))

    def to_dict(self) -> dict[str, Any]:
        """Returns the audit as strict JSON data, without the inputs."""

        def entry(finding: Finding) -> dict[str, Any]:
            # A report's masked faults would take another replay.
            report = Report(
                outputs=finding.report.outputs, origins=finding.report.origins[:1], notes=finding.report.notes
            ).to_dict()
            origin = next(iter(report["origins"]), None)
            return {
                "trigger": finding.trigger,
                "origin": origin,
                "outputs": report["outputs"],
                "notes": report["notes"],
            }

        return {
            "format_version": FORMAT_VERSION,
            "ok": self.ok,
            "complete": self.complete,
            "findings": list(map(entry, self.findings)),
            "accepted": list(map(entry, self.accepted)),
            "runs": self.runs,
            "tried": dict(self.tried),
            **{name: list(getattr(self, name)) for name in ("data", "parameters", "fixed", "notes")},
        }

    def __str__(self) -> str:
        return _page(self).text()

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return _page(self).html()


def _count(number: int, noun: str) -> str:
    return render.count(number, noun) if number else f"no {noun}"


def _parts(finding: Finding) -> list[Part]:
    origin, report = finding.origin, finding.report
    rows = [("Trigger", finding.trigger), ("Outputs", render.some_paths(report.outputs))]
    rows += [("Note", note) for note in report.notes]
    if origin is None:
        return [Heading("non-finite output of unknown origin"), Rows(rows)]
    rows += [(DECIDED, origin.details[DECIDED])] if DECIDED in origin.details else []
    line = [f"{render.place(origin.file, origin.line)}  {origin.source}"] if origin.file else []
    return [
        Heading(f"{title(origin)} ({origin.phase})", line),
        Rows(rows),
        *Trial().parts(origin.hint),
    ]


def _page(audit: Audit) -> Page:
    ending = "" if audit.complete else ", and the search is incomplete"
    search = [
        ("Data", render.some_paths(audit.data) or "none"),
        ("Model", _count(len(audit.parameters), "parameter array")),
        ("Fixed", render.some_paths(audit.fixed)),
        ("Tried", ", ".join(f"{kind} ({count})" for kind, count in audit.tried.items())),
        *(("Accepted", str(finding.origin)) for finding in audit.accepted),
        *(("Note", note) for note in audit.notes),
    ]
    if audit.findings and audit.tried:
        search.append(("Next", _NEXT))
    headline = f"audit: {_count(len(audit.findings), 'finding')} in {_count(audit.runs, 'run')}{ending}"
    findings = [part for finding in audit.findings for part in _parts(finding)]
    tone = Tone.BAD if audit.findings else Tone.GOOD if audit.complete else Tone.DOUBTFUL
    return Page([Heading(headline), Rows(search), *findings], tone)
