"""What a learner sees after `check`."""

from dataclasses import dataclass
from typing import Literal

from course_lib.experiments.checking.report import banner
from course_lib.views import Picture

__all__ = ["Feedback"]

Status = Literal["passed", "failed", "not attempted"]


@dataclass(frozen=True, repr=False)
class Feedback:
    """The grade of one exercise. It is true only if the exercise was passed."""

    exercise: str
    status: Status
    message: str
    evidence: Picture | None = None

    def __bool__(self) -> bool:
        return self.status == "passed"

    def __repr__(self) -> str:
        evidence = f"\n{self.evidence.text}" if self.evidence else ""
        return f"{self.exercise}, {self.status}: {self.message}{evidence}"

    def _repr_html_(self) -> str:
        good = {"passed": True, "failed": False, "not attempted": None}[self.status]
        sign = {True: "✓", False: "✗", None: "○"}[good]
        headline = banner(f"{sign} {self.exercise}, {self.status}", self.message, good)
        return headline + (self.evidence.html if self.evidence else "")
