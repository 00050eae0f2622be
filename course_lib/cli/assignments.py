"""Copy the assignments' handouts and starter files into a folder."""

import argparse
from pathlib import Path

from course_lib.assignments import ASSIGNMENTS
from course_lib.cli.lessons import copy_missing
from course_lib.commands import course_command


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "dir",
        nargs="?",
        type=Path,
        default=Path("rank-by-rank-assignments"),
        help="files already there are never overwritten. Default: %(default)s",
    )


def run(args: argparse.Namespace) -> int:
    files = [file for own in ASSIGNMENTS.values() for file in (own.handout, own.starter)]
    if kept := copy_missing(files, args.dir):
        print(f"Kept {len(kept)} of the files in {args.dir} as they were.")
    first = ASSIGNMENTS[1]
    print(f"The assignments are in {args.dir.resolve()}. Read {first.handout.name}, and then run:")
    print(f"  {course_command('check', str(args.dir / first.file))}")
    return 0
