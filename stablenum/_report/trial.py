"""What came of trying to cure a failure."""

from __future__ import annotations

import dataclasses

from stablenum._report.page import Code, Paragraph, Part

NOT_TRIED = "This advice has not been tried."


@dataclasses.dataclass(frozen=True)
class Trial:
    """The outcome of the search for a patch.

    Attributes:
      words: the evidence for the edit, or else why there is none.
      replacement: for code that takes no diff, the lines that go, after "-", and those that come, after "+".
      patch: the edit as a unified diff.
    """

    words: str = ""
    replacement: tuple[str, ...] = ()
    patch: str | None = None

    def parts(self, advice: str) -> list[Part]:
        """An edit that has passed takes the place of the advice."""
        if self.patch or self.replacement:
            lines = [line.rstrip("\r").expandtabs(4) for line in (self.patch or "").split("\n")[:-1]]
            return [Paragraph("Fix", self.words), Code(lines or self.replacement)]
        return [Paragraph("Fix", " ".join(filter(None, [advice, NOT_TRIED * bool(advice), self.words])))]
