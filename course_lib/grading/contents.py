"""Say which lessons or assignment each file is a copy of, from what is in it."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from course_lib.assignments import ASSIGNMENTS, read_submission
from course_lib.grading import assignments
from course_lib.grading.entries import Entry
from course_lib.grading.notebooks import Lesson, Notebook, lessons_in
from course_lib.grading.results import Task


@dataclass(frozen=True, eq=False)
class Copy:
    file: Entry
    task: Task
    content: Hashable  # equal for identical copies
    untouched: bool
    answers: Mapping[int, str]


class Contents:
    """The copies in all the files under `entries`. A file that cannot be read gets its problem."""

    def __init__(self, entries: Sequence[Entry], lessons: Sequence[Lesson]) -> None:
        self.lessons = lessons
        self.assignments = assignments.tasks()
        self.tasks = [one.task for one in lessons if one.task.parts] + [*self.assignments.values()]
        files = [file for entry in entries for file in entry.leaves()]
        self.copies = {file: self._read(file) for file in files}

    def work(self, entry: Entry) -> set[str]:
        """The labels of the tasks under an entry, with "?" for what may be one."""
        files = list(entry.leaves())
        labels = {copy.task.label for file in files for copy in self.copies[file]}
        unknown = (f.problem or (f.suffix == ".ipynb" and not self.copies[f]) for f in files)
        return labels | ({"?"} if any(unknown) else set())

    def _read(self, file: Entry) -> list[Copy]:
        if file.problem or file.path is None:
            return []
        try:
            submission = read_submission(file.path) if file.suffix == ".py" else None
            notebook = Notebook.read(file.path) if file.suffix == ".ipynb" else None
        except OSError as error:
            file.problem = f"cannot be read ({error.strerror})"
            return []
        except ValueError as error:
            file.problem = str(error)
            return []
        if submission:
            task, lines = self.assignments[submission.number], assignments.lines_of(file.path)
            untouched = lines == assignments.lines_of(ASSIGNMENTS[submission.number].starter)
            return [Copy(file, task, lines, untouched, submission.answers)]
        return self._read_notebook(file, notebook) if notebook else []

    def _read_notebook(self, file: Entry, notebook: Notebook) -> list[Copy]:
        # One that defines no exercise may be the first lesson, or may import all its answers.
        lessons = lessons_in(notebook, self.lessons) or [
            lesson
            for lesson in self.lessons
            if lesson.task.file == file.name or lesson.notebook.cells[:1] == notebook.cells[:1]
        ]
        return [
            Copy(file, one.task, notebook, one.is_untouched(notebook), one.written_in(notebook))
            for one in lessons
        ]
