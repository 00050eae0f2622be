"""The marks of one assignment."""

import textwrap
from dataclasses import dataclass
from typing import Literal

__all__ = ["Report", "StageResult"]

Status = Literal["passed", "failed", "not attempted"]


@dataclass(frozen=True)
class StageResult:
    name: str
    status: Status
    out_of: int
    message: str

    @property
    def points(self) -> int:
        return self.out_of if self.status == "passed" else 0

    def __str__(self) -> str:
        """Sentences are wrapped. Tables and tracebacks, which are indented, are left alone."""
        lines = [
            line if line.startswith(" ") else textwrap.fill(line, 92, break_on_hyphens=False)
            for line in self.message.splitlines()
        ]
        message = textwrap.indent("\n".join(lines), "    ")
        return f"{self.name}: {self.status}, {self.points} of {self.out_of} points\n{message}"


@dataclass(frozen=True)
class Report:
    """It is true only if every stage that was checked has passed."""

    stages: list[StageResult]
    score: float | None = None  # a speedrun's modelled seconds, if it reached the loss
    clock: float | None = None  # the seconds that the same run took, which earn no marks

    @property
    def points(self) -> int:
        return sum(stage.points for stage in self.stages)

    @property
    def out_of(self) -> int:
        return sum(stage.out_of for stage in self.stages)

    def __bool__(self) -> bool:
        return all(stage.status == "passed" for stage in self.stages)
