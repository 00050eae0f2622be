"""Feedback as HTML pages that stand alone: one for each learner, and two for the instructor.

Every text goes through `_tag`, which escapes it. The pages also forbid scripts and every download.
"""

from collections.abc import Iterable, Sequence
from html import escape
from itertools import groupby
from urllib.parse import quote

from course_lib.grading import tables
from course_lib.grading.results import OLDER, Gradebook, Learner, Mark, Result, Task
from course_lib.grading.text import clip, visible

PAGE_START = '<!DOCTYPE html>\n<meta charset="utf-8"><meta name="generator" content="Rank by Rank">'
_MOST_CHARACTERS = 50_000  # of any one text
_HEAD = """
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
:root { color-scheme: light dark }
body { font: 16px/1.5 system-ui, sans-serif; max-width: 52em; margin: 2em auto; padding: 0 1em;
  overflow-wrap: anywhere }
h2 { margin-top: 2em; border-bottom: 1px solid #888 }
h4, p { margin: .4em 0 }
p, blockquote { white-space: pre-wrap }
blockquote { font-size: 14px }
pre { overflow-x: auto; font-size: 13px }
pre, blockquote { background: #8882; margin: .5em 0; padding: .5em .8em }
section { border-left: 4px solid #888; margin: 1em 0; padding-left: .8em }
.passed { border-color: #009e73 } .failed { border-color: #d55e00 }
table { border-collapse: collapse; display: block; overflow-x: auto }
th, td { padding: .2em .8em; text-align: right; border-bottom: 1px solid #8884;
  white-space: nowrap }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
</style>
"""


def learner_page(book: Gradebook, learner: Learner) -> str:
    body = [_tag("p", f"Checked with seed {book.seed}.")]
    for task in book.shown:
        result = learner.results[task]
        body.append(_tag("h2", f"{task.title}: {tables.tally(task, result)}"))
        if not result.file:  # then every part has the same reason
            body.append(_tag("p", next(iter(result.marks.values())).reason))
            continue
        body.append(_tag("p", f"Marked from {result.file}."))
        body += [_mark(task, name, mark) for name, mark in result.marks.items()]
        if result.score is not None:
            clock = "" if result.clock is None else f" The clock said {result.clock:.1f} seconds."
            to_beat = ", ".join(f"{score:.3f} ({label})" for label, score in task.to_beat.items())
            score = f"Your score is {result.score:.3f} modelled seconds, and lower is better."
            body.append(_tag("p", f"{score}{clock} The scores to beat are {to_beat}."))
        body += _written(task, result)
    return _page(f"Feedback for {learner.name}", body)


def instructor_page(book: Gradebook, pages: Sequence[str]) -> str:
    """The marks, the notes, and everyone's written answers under each question and its rubric."""
    body = [
        _tag("p", f"Checked with seed {book.seed}. This page has the rubrics: do not share it.")
    ]
    body.append(_table(tables.summary(book), [f"../{quote(page)}" for page in pages]))
    if notes := tables.all_notes(book):
        body += [_tag("h2", "Notes"), *(_tag("p", note) for note in notes)]
    for task in book.shown:
        marked = [(one, one.results[task]) for one in book.learners if one.results[task].file]
        if task.assignment:
            body.append(_tag("h2", task.title))
        elif marked := [(learner, result) for learner, result in marked if result.answers]:
            body.append(_tag("h2", f"{task.title}: cells of text that were added or changed"))
            for learner, result in marked:
                body += [_tag("h4", learner.name), *map(_answer, result.answers.values())]
        for number, question in enumerate(task.questions, 1):
            body += [*_question(task, number), _tag("p", f"Rubric: {question.rubric}")]
            for learner, result in marked:
                body += [_tag("h4", learner.name), _answer(result.answers.get(number, ""))]
    return _page("The class's marks and written answers", body)


def ranking_page(book: Gradebook, task: Task) -> str:
    about = (
        "The score is modelled from counted bytes and arithmetic, and lower is better. The clock "
        f"is what the same run took, and does not affect a place. Checked with seed {book.seed}."
    )
    return _page(task.title, [_tag("p", about), _table(tables.ranking(book, task))])


def _mark(task: Task, name: str, mark: Mark) -> str:
    points = f", {mark.points:g} of {task.parts[name]:g} points" if task.assignment else ""
    sign = {"passed": "✓", "not attempted": "○", OLDER: "○"}.get(mark.status, "✗")
    kind = "passed" if sign == "✓" else "failed" if sign == "✗" else "other"
    body = _tag("h4", f"{sign} {name}: {mark.status}{points}")
    # A stage's tables and tracebacks are indented, and need their columns kept.
    for indented, lines in groupby(mark.reason.splitlines(), lambda line: line.startswith(" ")):
        body += _tag("pre" if indented else "p", "\n".join(lines).strip("\n"))
    evidence = _tag("pre", mark.evidence) if mark.evidence else ""
    return f'<section class="{kind}">{body}{evidence}</section>'


def _written(task: Task, result: Result) -> list[str]:
    if not task.assignment:
        heading = [_tag("h3", "What you wrote in the lesson")] if result.answers else []
        return [*heading, *map(_answer, result.answers.values())]
    body = []
    for number in range(1, len(task.questions) + 1):
        body += [*_question(task, number), _answer(result.answers.get(number, ""))]
    return body


def _question(task: Task, number: int) -> list[str]:
    question = task.questions[number - 1]
    heading = f"Question {number}: up to {question.points} points, which the instructor gives"
    return [_tag("h3", heading), _tag("p", question.text)]


def _answer(text: str) -> str:
    return _tag("blockquote", text) if text.strip() else _tag("p", "No answer was written.")


def _table(rows: tables.Rows, links: Sequence[str] = ()) -> str:
    html = "<tr>" + "".join(_tag("th", cell) for cell in rows[0]) + "</tr>"
    for number, (first, *others) in enumerate(rows[1:]):
        name = _tag("span", first)
        name = f'<a href="{escape(links[number])}">{name}</a>' if links else name
        html += f"\n<tr><td>{name}</td>{''.join(_tag('td', cell) for cell in others)}</tr>"
    return f"<table>{html}</table>"


def _page(title: str, body: Iterable[str]) -> str:
    return "\n".join([PAGE_START + _HEAD, _tag("title", title), _tag("h1", title), *body, ""])


def _tag(name: str, text: str) -> str:
    return f"<{name}>{escape(clip(visible(text), _MOST_CHARACTERS))}</{name}>"
