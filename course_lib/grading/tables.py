"""A gradebook as rows: those of the CSV, the class's summary, and a speedrun's ranking."""

from collections import Counter

from course_lib.grading.results import CHECKED, OLDER, Gradebook, Learner, Result, Task
from course_lib.grading.text import one_line
from course_lib.views.toolkit.picture import align

Rows = list[list[str]]  # the first is the header


def as_text(book: Gradebook) -> str:
    """For the terminal."""
    speedruns = [f"{t.title}\n{align(ranking(book, t))}" for t in book.tasks if t.to_beat]
    notes = "\n".join(f"- {note}" for note in all_notes(book))
    parts = [align(summary(book)), *speedruns, notes, f"Seed {book.seed}."]
    return "\n\n".join(part for part in parts if part)


def csv_rows(book: Gradebook) -> dict[str, dict[str, object]]:
    return {learner.name: _csv_row(book, learner) for learner in book.learners}


def _csv_row(book: Gradebook, learner: Learner) -> dict[str, object]:
    marks = {name: m for task in book.lessons for name, m in learner.results[task].marks.items()}
    row: dict[str, object] = {"passed": learner.total(book.lessons), "out of": len(marks)}
    row |= {name: mark.status for name, mark in marks.items()}
    is_number = learner.id.isascii() and learner.id.isdecimal() and learner.id[0] != "0"
    row |= {
        "seed": book.seed,
        "id": int(learner.id) if is_number and len(learner.id) < 16 else learner.id,
        "late": "late" if learner.late else "",
        "notes": one_line(" ".join(learner.notes)),
    }
    row |= {f"{name} reason": one_line(mark.reason) for name, mark in marks.items()}
    for task in (task for task in book.tasks if task.assignment):
        result = learner.results[task]
        row[f"{task.label} points"] = result.points
        row[f"{task.label} out of"] = sum(task.parts.values())
        for name, mark in result.marks.items():
            row[f"{task.label} {name} points"] = mark.points if mark.status in CHECKED else None
            row[f"{task.label} {name} reason"] = one_line(f"{mark.status}: {mark.reason}")
        if task.to_beat:
            row |= {f"{task.label} score": result.score, f"{task.label} clock": result.clock}
    return row


def summary(book: Gradebook) -> Rows:
    """The lessons and their total, and then the assignments."""
    lessons = [task for task in book.shown if not task.assignment]
    assignments = [task for task in book.shown if task.assignment]
    total = ["total"] if book.lessons else []
    rows = [["learner", *(t.label for t in lessons), *total, *(t.label for t in assignments)]]
    out_of = sum(len(task.parts) for task in book.lessons)
    for learner in book.learners:
        passed = learner.total(book.lessons)
        rows.append(
            [
                one_line(learner.name),
                *(tally(task, learner.results[task]) for task in lessons),
                *(f"{'?' if passed is None else passed}/{out_of}" for _ in total),
                *(tally(task, learner.results[task]) for task in assignments),
            ]
        )
    return rows


def tally(task: Task, result: Result) -> str:
    """Such as "2/4, timed out". A mark that is still open has no number."""
    counts = Counter(mark.status for mark in result.marks.values() if mark.status not in CHECKED)
    odd = [f"{counts[status]} {status}" if status == OLDER else status for status in sorted(counts)]
    points = [] if result.points is None else [f"{result.points:g}/{sum(task.parts.values()):g}"]
    return ", ".join([*points, *odd])


def ranking(book: Gradebook, task: Task) -> Rows:
    """By score alone, so equal scores share a place. The reference scores take none."""
    results = {one_line(learner.name): learner.results[task] for learner in book.learners}
    scores = [result.score for result in results.values() if result.score is not None]
    ranked = [(score, [f"{label} (to beat)", "", ""]) for label, score in task.to_beat.items()]
    unranked = []
    for name, result in results.items():
        clock = "" if result.clock is None else f"{result.clock:.1f}"
        if result.score is None:
            status = next(iter(result.marks.values())).status
            unranked.append([name, "", "no score" if status in CHECKED else status, clock])
        else:
            place = 1 + sum(score < result.score for score in scores)
            ranked.append((result.score, [name, str(place), clock]))
    ranked.sort(key=lambda pair: pair[0])
    rows = [[name, place, f"{score:.3f}", clock] for score, (name, place, clock) in ranked]
    return [["learner", "place", "score (s)", "clock (s)"], *rows, *unranked]


def all_notes(book: Gradebook) -> list[str]:
    own = [f"{learner.name}: {note}" for learner in book.learners for note in learner.notes]
    return [one_line(note) for note in (*book.notes, *own)]
