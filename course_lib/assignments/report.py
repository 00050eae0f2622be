"""The marks of one assignment."""

import textwrap
from dataclasses import dataclass

from course_lib.exercises.toolkit.feedback import Feedback

__all__ = ["Report", "stage_text"]


@dataclass(frozen=True)
class Report:
    """It is true only if every stage that was checked has passed."""

    stages: list[Feedback]
    score: float | None = None  # a speedrun's modelled seconds, if it reached the loss
    clock: float | None = None  # the seconds that the same run took, which earn no marks

    @property
    def points(self) -> int:
        return sum(stage.points for stage in self.stages)

    @property
    def out_of(self) -> int:
        return sum(stage.out_of for stage in self.stages)

    def __bool__(self) -> bool:
        return all(self.stages)


def stage_text(stage: Feedback) -> str:
    """For a terminal. Sentences are wrapped, but not tables and tracebacks, which are indented."""
    lines = [
        line if line.startswith(" ") else textwrap.fill(line, 92, break_on_hyphens=False)
        for line in stage.message.splitlines()
    ]
    message = textwrap.indent("\n".join(lines), "    ")
    return f"{stage.name}: {stage.status}, {stage.points} of {stage.out_of} points\n{message}"
