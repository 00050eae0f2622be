"""What a learner sees after `check`."""

import re
from dataclasses import dataclass
from html import escape
from typing import Literal

from course_lib.experiments.checking.report import banner
from course_lib.views import Picture

__all__ = ["Feedback"]

Status = Literal["passed", "failed", "not attempted"]


@dataclass(frozen=True, repr=False)
class Feedback:
    """The grade of one exercise. It is true only if the exercise was passed.

    `explanation` is what the exercise teaches, in prose whose `backticks` mark code. It gives the
    answer away, so it is shown only on passing.
    """

    exercise: str
    status: Status
    message: str
    evidence: Picture | None = None
    explanation: str = ""

    def __bool__(self) -> bool:
        return self.status == "passed"

    def __repr__(self) -> str:
        evidence = f"\n{self.evidence.text}" if self.evidence else ""
        explanation = "".join(f"\n\n{paragraph}" for paragraph in self._paragraphs())
        return f"{self.exercise}, {self.status}: {self.message}{evidence}{explanation}"

    def _repr_html_(self) -> str:
        good = {"passed": True, "failed": False, "not attempted": None}[self.status]
        sign = {True: "✓", False: "✗", None: "○"}[good]
        headline = banner(f"{sign} {self.exercise}, {self.status}", self.message, good)
        explanation = "".join(map(_as_html, self._paragraphs()))
        return headline + (self.evidence.html if self.evidence else "") + explanation

    def _paragraphs(self) -> list[str]:
        """The explanation's paragraphs, each on one line, if it may be shown."""
        paragraphs = re.split(r"\n\s*\n", self.explanation) if self else []
        return [" ".join(text.split()) for text in paragraphs if text.strip()]


def _as_html(paragraph: str) -> str:
    text = re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(paragraph))
    return f'<p style="margin:8px 17px">{text}</p>'
