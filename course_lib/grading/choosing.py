"""Pick the copy of a task to mark for a learner, or say why none can be."""

from collections.abc import Sequence

from course_lib.grading.contents import Contents, Copy
from course_lib.grading.entries import Entry
from course_lib.grading.results import Learner, Result, Task


def choose(
    learner: Learner, task: Task, contents: Contents, strays: Sequence[Entry]
) -> Copy | Result:
    """The copy to mark, or else the result. What the instructor should know goes in the notes."""
    files = learner.files()
    copies = [copy for file in files for copy in contents.copies[file] if copy.task is task]
    edited = {copy.content: copy for copy in reversed(copies) if not copy.untouched}
    if len(edited) > 1:
        names = _listed([copy.file for copy in copies if not copy.untouched])
        reason = f"There are {len(edited)} different copies of {task.title}: {names}."
        learner.notes.append(
            f"{reason} Keep one. If they are different learners', give each as a path of its own, "
            "or use --depth."
        )
        return Result.unmarked(task, "ambiguous", reason)
    if edited:
        (chosen,) = edited.values()
        learner.notes += [
            f"{copy.file.shown} has text of theirs, but was left out: its exercises are untouched."
            for copy in copies
            if not set(copy.answers.values()) <= set(chosen.answers.values())
            and not task.assignment
        ]
        return chosen

    # There is nothing to give points for, so any file that might be the real work leaves it open.
    if damaged := [file for file in files if file.problem and _may_be(file, task, contents)]:
        return Result.unmarked(task, "unreadable", " ".join(map(_problem, damaged[:5])))
    loose = [copy for file in strays for copy in contents.copies[file] if copy.task is task]
    if any(not copy.untouched for copy in loose) or any(
        file.problem and _may_be(file, task, contents) for file in strays
    ):
        reason = "No work on it was found under this name, but a file with no name may be theirs."
        return Result.unmarked(task, "ambiguous", reason)
    if copies:
        return max(copies, key=lambda copy: len(copy.answers))
    if files and not any(contents.copies[file] or file.problem for file in files):
        return Result.unmarked(task, "unrecognized", _nothing_known(files))
    if alike := [f for f in files if _is_named_after(f, task) and not contents.copies[f]]:
        reason = f"{_listed(alike)} has the name of {task.title}, but not its content."
        learner.notes.append(reason)
        return Result.unmarked(task, "unrecognized", reason)
    absent = "no notebook" if task.assignment is None else "no file"
    return Result.unmarked(task, absent, "It was not handed in.")


def notes_on(files: Sequence[Entry], contents: Contents) -> list[str]:
    """Name those of a learner's files that look like work, and will not be marked."""
    notes = [_problem(file) for file in files if file.problem]
    if files and not notes and not any(contents.copies[file] for file in files):
        return [_nothing_known(files)]
    return notes + [
        f"{file.shown} defines no exercise of any lesson, so it was not marked."
        for file in files
        if file.suffix == ".ipynb" and not file.problem and not contents.copies[file]
    ]


def notes_on_strays(strays: Sequence[Entry], contents: Contents) -> list[str]:
    work = [file for file in strays if contents.work(file)]
    notes = [
        f"{file.shown} belongs to nobody, so it was not marked."
        + (f" It {file.problem}." if file.problem else " Move it into its learner's folder.")
        for file in work
    ]
    if others := [file for file in strays if not contents.work(file)]:
        notes.append(f"These belong to nobody, and are no lesson or assignment: {_listed(others)}.")
    return notes


def _may_be(file: Entry, task: Task, contents: Contents) -> bool:
    """With nothing to read, a file's name is all that there is to go by."""
    if file.suffix in (".ipynb", ".py"):
        named = [one for one in contents.tasks if _is_named_after(file, one)]
        return task.file.endswith(file.suffix) and (task in named or not named)
    return file.suffix not in (".txt", ".yml")


def _is_named_after(file: Entry, task: Task) -> bool:
    return task.file.rpartition(".")[0] in file.name


def _problem(file: Entry) -> str:
    return f"{file.shown} {file.problem}."


def _nothing_known(files: Sequence[Entry]) -> str:
    return f"No lesson or assignment is among the files: {_listed(files)}."


def _listed(files: Sequence[Entry], most: int = 6) -> str:
    more = f", and {len(files) - most} more" if len(files) > most else ""
    return ", ".join(file.shown for file in files[:most]) + more
