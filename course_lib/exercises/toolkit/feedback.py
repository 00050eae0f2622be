"""What a learner is told about an exercise, or about a stage of an assignment."""

import re
from dataclasses import dataclass
from html import escape
from typing import Literal

from course_lib.experiments.checking.report import banner
from course_lib.views import Picture

Status = Literal["passed", "failed", "not attempted"]


class Fault(Exception):
    """The first thing that is wrong with a learner's work, in words for them. It ends the check."""

    def __init__(
        self, message: str, evidence: Picture | None = None, status: Status = "failed"
    ) -> None:
        super().__init__(message)
        self.message, self.evidence, self.status = message, evidence, status

    def introduced(self, line: str) -> "Fault":
        """This fault, under a line that explains it. Work that was not attempted needs none."""
        return Fault(f"{line}\n{self}", self.evidence) if self.status == "failed" else self


def is_unwritten(error: BaseException) -> bool:
    """Whether a stub raised this. When torch raises the same type, it gives a message."""
    return isinstance(error, NotImplementedError) and not error.args


def preformatted(text: str) -> Picture:
    return Picture(f'<pre style="white-space:pre-wrap">{escape(text)}</pre>', text)


@dataclass(frozen=True, repr=False)
class Feedback:
    """The grade of one exercise or stage. It is true only if that was passed.

    `explanation` is what the exercise teaches, in prose whose `backticks` mark code. It gives the
    answer away, so it is shown only on passing.
    """

    name: str
    status: Status
    message: str
    evidence: Picture | None = None
    explanation: str = ""
    out_of: int = 1

    @property
    def points(self) -> int:
        return self.out_of if self else 0

    def __bool__(self) -> bool:
        return self.status == "passed"

    def __repr__(self) -> str:
        evidence = f"\n{self.evidence.text}" if self.evidence else ""
        explanation = "".join(f"\n\n{paragraph}" for paragraph in self._paragraphs())
        return f"{self.name}, {self.status}: {self.message}{evidence}{explanation}"

    def _repr_html_(self) -> str:
        good = {"passed": True, "failed": False, "not attempted": None}[self.status]
        sign = {True: "✓", False: "✗", None: "○"}[good]
        headline = banner(f"{sign} {self.name}, {self.status}", self.message, good)
        explanation = "".join(map(_as_html, self._paragraphs()))
        return headline + (self.evidence.html if self.evidence else "") + explanation

    def _paragraphs(self) -> list[str]:
        """The explanation's paragraphs, each on one line, if it may be shown."""
        paragraphs = re.split(r"\n\s*\n", self.explanation) if self else []
        return [" ".join(text.split()) for text in paragraphs if text.strip()]


def _as_html(paragraph: str) -> str:
    text = re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(paragraph))
    return f'<p style="margin:8px 17px">{text}</p>'
