"""Mark learners' lessons and assignments with fresh seeds. This runs their code."""

import argparse
import secrets
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from course_lib.cli.arguments import positive
from course_lib.cli.lessons import exercises_in, find_lessons
from course_lib.grading.spreadsheet import write_csv
from course_lib.grading.text import one_line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option("dirs", nargs="+", type=Path, metavar="PATH", help="a folder, a file, or an export")
    option("--lesson", action="append", metavar="NN", help="such as 03; may repeat; default: all")
    option(
        "--assignment",
        action="append",
        type=positive,
        metavar="N",
        help="may repeat; default: those that were handed in",
    )
    option("--csv", type=Path, metavar="FILE", help="also write every status and its reason here")
    option("--feedback", type=Path, metavar="DIR", help="also write a page for each learner here")
    option(
        "--depth",
        type=int,
        choices=range(10),
        metavar="N",
        help="the learners are N folders below each path; default: it is worked out",
    )
    option("--timeout", type=positive, default=300, help="seconds a notebook; default: %(default)s")
    option("--seed", type=int, help="to repeat an earlier run; default: a fresh one")


def run(args: argparse.Namespace) -> int:
    # These load Jupyter and the checks, which the other commands can skip.
    from course_lib.grading import files, outputs, tables
    from course_lib.grading.classroom import Classroom, choose_labels
    from course_lib.grading.notebooks import Lesson
    from course_lib.grading.results import Learner

    def save(changed: Sequence[Learner]) -> None:
        if args.feedback:
            outputs.save_pages(book, args.feedback, changed)
        if args.csv:
            write_csv(args.csv, tables.csv_rows(book))

    lessons = [Lesson.read(path, exercises_in(path)) for path in find_lessons()]
    labels = choose_labels(lessons, args.lesson or (), args.assignment or ())
    leave_out = outputs.check_places(args.csv, args.feedback, args.dirs)
    seed = secrets.randbelow(2**31) if args.seed is None else args.seed
    with tempfile.TemporaryDirectory() as scratch:
        entries = files.list_paths(args.dirs, Path(scratch), leave_out)
        room = Classroom(entries, lessons, labels, args.depth, seed)
        book, complete = room.book, True
        # The notes come first too, so that they can be acted on before an hour's wait.
        for note in tables.all_notes(book) if room.waiting else ():
            print(f"note: {note}", file=sys.stderr)
        try:
            for number, (learner, copy) in enumerate(room.waiting, 1):
                progress = f"[{number}/{len(room.waiting)}] {learner.name}: {copy.task.file}"
                print(one_line(progress), file=sys.stderr, flush=True)
                complete &= room.mark(learner, copy, args.timeout)
                save([learner])  # in case it is killed
        finally:  # after Ctrl-C too
            print(tables.as_text(book))
            save(book.learners)
    return 0 if complete else 2
