"""Save a gradebook as it stands, and never over a learner's file."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from course_lib.grading import pages
from course_lib.grading.entries import is_litter
from course_lib.grading.results import Gradebook, Learner
from course_lib.grading.spreadsheet import CSV_START
from course_lib.grading.text import file_stems

_PRIVATE = "instructor"  # a folder, so that the learners' pages can be sent out without it


def check_places(csv: Path | None, folder: Path | None, given: Sequence[Path]) -> set[Path]:
    """Refuse places that could harm what was handed in. Returns those to leave out of it."""
    if csv and (csv.is_dir() or not (csv.parent.is_dir() or csv.parent == folder)):
        raise ValueError(f"--csv must be a file in a folder that exists, not {csv}.")
    if csv and csv.exists() and not _is_ours(csv, CSV_START):
        places = csv.resolve(), csv.parent.resolve()
        if any(place.is_relative_to(path.resolve()) for place in places for path in given):
            raise ValueError(f"--csv would overwrite {csv}, which is among the learners' files.")
    if folder and folder.exists() and not folder.is_dir():
        raise ValueError(f"--feedback must be a folder, and {folder} is a file.")
    for file in folder.rglob("*") if folder else ():
        is_pages = (file.is_dir() and not file.is_symlink()) or _is_ours(file, pages.PAGE_START)
        is_csv = _is_ours(file, CSV_START)
        if not (is_pages or is_csv or is_litter(file.name)):
            raise ValueError(
                f"--feedback needs a folder of its own, but grade did not write {file}."
            )
    return {place.resolve() for place in (csv, folder) if place}


def save_pages(book: Gradebook, folder: Path, changed: Iterable[Learner]) -> None:
    """Write the instructor's pages, and those of the `changed` learners."""
    (folder / _PRIVATE).mkdir(parents=True, exist_ok=True)
    names = [f"{stem}.html" for stem in file_stems([learner.name for learner in book.learners])]
    texts = {f"{_PRIVATE}/index.html": pages.instructor_page(book, names)}
    for task in (task for task in book.tasks if task.to_beat):
        texts[f"{_PRIVATE}/speedrun.html"] = pages.ranking_page(book, task)
    by_learner = dict(zip(book.learners, names, strict=True))
    texts |= {by_learner[learner]: pages.learner_page(book, learner) for learner in changed}
    for name, text in texts.items():
        (folder / name).write_bytes(text.encode())


def _is_ours(path: Path, start: str) -> bool:
    """Whether an earlier run wrote it. An empty file counts, since nothing in it can be lost."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(start.encode())) in (start.encode(), b"")
