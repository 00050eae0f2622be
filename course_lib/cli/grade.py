"""Run learners' notebooks, and check their exercises with fresh seeds. This runs their code."""

import argparse
import csv
import re
import secrets
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from course_lib.cli.arguments import positive
from course_lib.cli.lessons import exercises_in, find_lessons

__all__: list[str] = []

Marks = Mapping[str, Mapping[str, str]]  # [learner][exercise]

# What a spreadsheet would take for a formula, a number, a date or a truth value.
_NOT_TEXT = re.compile(
    r"[\W\d]|(true|false)$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[ ./-]*\d",
    re.IGNORECASE,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option("dirs", nargs="+", type=Path, metavar="DIR", help="a folder for each learner")
    option("--lesson", action="append", metavar="NN", help="such as 03; may repeat; default: all")
    option("--csv", type=Path, metavar="FILE", help="also write every exercise's status here")
    option("--timeout", type=positive, default=300, help="seconds a notebook; default: %(default)s")
    option("--seed", type=int, help="to repeat an earlier run; default: a fresh one")


def run(args: argparse.Namespace) -> int:
    from course_lib.cli.marking import mark  # loads Jupyter, which the other commands can skip
    from course_lib.views.picture import align

    lessons, learners = _choose_lessons(args.lesson), _name_learners(args.dirs)
    if args.csv and (args.csv.is_dir() or not args.csv.parent.is_dir()):
        raise ValueError(f"--csv must be a file in a folder that exists, not {args.csv}.")
    seed = secrets.randbelow(2**31) if args.seed is None else args.seed
    marks: dict[str, dict[str, str]] = {}
    for learner, folder in learners.items():
        marks[learner] = {}
        for lesson, names in lessons.items():
            print(f"{learner}: {lesson}", file=sys.stderr, flush=True)
            marks[learner] |= mark(folder / lesson, names, args.timeout, seed)
        if args.csv:  # after each learner, so that an interrupted run keeps what it has done
            write_csv(args.csv, marks)

    rows = [["learner", *(lesson[:2] for lesson in lessons), "total"]]
    for learner, own in marks.items():
        cells = [_tally([own[name] for name in names]) for names in lessons.values()]
        rows.append([learner, *cells, f"{_passed(own)}/{len(own)}"])
    print(f"{align(rows)}\n\nSeed {seed}.")
    return 0


def write_csv(path: Path, marks: Marks) -> None:
    """With a byte-order mark, by which Excel knows UTF-8.

    A folder's name that the locale could not decode is written as the bytes that it was.
    """
    with path.open("w", encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(["learner", "passed", "out of", *next(iter(marks.values()))])
        for learner, own in marks.items():
            name = f"'{learner}" if _NOT_TEXT.match(learner) else learner
            writer.writerow([name, _passed(own), len(own), *own.values()])


def _choose_lessons(numbers: Sequence[str] | None) -> dict[str, list[str]]:
    lessons = {path.name: names for path in find_lessons() if (names := exercises_in(path))}
    known = [name[:2] for name in lessons]
    wanted = [number.zfill(2) for number in numbers or known]
    for number in (number for number in wanted if number not in known):
        raise ValueError(f"No lesson with exercises is {number}. They are {', '.join(known)}.")
    return {name: names for name, names in lessons.items() if name[:2] in wanted}


def _name_learners(folders: Sequence[Path]) -> dict[str, Path]:
    """By their folders' names, or by whole paths if two of those are the same."""
    for folder in (folder for folder in folders if not folder.is_dir()):
        raise ValueError(f"{folder} is not a folder. Give one folder for each learner.")
    by_name = {folder.resolve().name: folder for folder in folders}
    return by_name if len(by_name) == len(folders) else {str(folder): folder for folder in folders}


def _passed(own: Mapping[str, str]) -> int:
    return sum(status == "passed" for status in own.values())


def _tally(statuses: Sequence[str]) -> str:
    odd = sorted(set(statuses) - {"passed", "failed", "not attempted"})
    return f"{statuses.count('passed')}/{len(statuses)}" + "".join(f", {status}" for status in odd)
