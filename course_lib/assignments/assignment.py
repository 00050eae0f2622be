"""What an assignment is: a handout, a starter file, and stages that are checked one by one."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from course_lib.assignments.bench import Bench

_PACKAGE = Path(__file__).resolve().parents[1]
_IN_WHEEL = _PACKAGE / "handouts"  # a wheel has the checkout's assignments/ there
FOLDER = _IN_WHEEL if _IN_WHEEL.is_dir() else _PACKAGE.parent / "assignments"
_QUESTION = re.compile(
    r"^### Question \d+ \((\d+) points\)\n(.*?)^\*Rubric\.\*(.*?)\n$", re.M | re.S
)


@dataclass(frozen=True)
class Stage:
    """`check(bench, N)` says what it measured on N ranks, or raises `Fault`."""

    name: str
    points: int
    check: Callable[[Bench, int], str]
    ranks: Sequence[int] = (3, 4)
    also_on_two: bool = True  # after a failure, see whether two ranks would have hidden it


@dataclass(frozen=True)
class Question:
    """A written question, which the instructor marks."""

    text: str
    points: int
    rubric: str


@dataclass(frozen=True)
class Assignment:
    number: int
    title: str
    file: str
    stages: Sequence[Stage]
    to_beat: Mapping[str, float] = field(default_factory=dict)  # a speedrun's reference scores

    @property
    def starter(self) -> Path:
        return FOLDER / self.file

    @property
    def handout(self) -> Path:
        return self.starter.with_suffix(".md")

    @property
    def questions(self) -> list[Question]:
        found = _QUESTION.findall(self.handout.read_text(encoding="utf-8"))
        return [
            Question(" ".join(text.split()), int(points), " ".join(rubric.split()))
            for points, text, rubric in found
        ]
