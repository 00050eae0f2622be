"""What an exercise teaches is shown when it is passed, so that the student edition has it too."""

import re

import torch

from course_lib.exercises import Feedback
from course_lib.exercises.toolkit.cases import Case
from course_lib.exercises.toolkit.checker import grade


def exercise(generator):
    """A ring needs `N < 9` hops
    & no <b>more</b>.

    That is all.
    """
    yield Case("", (0,), [torch.ones(1)])


def test_passing_shows_the_docstring_as_escaped_paragraphs():
    feedback = grade(lambda _: [torch.ones(1)], "", exercise, 0)
    assert repr(feedback).endswith(
        "\n\nA ring needs `N < 9` hops & no <b>more</b>.\n\nThat is all."
    )
    assert re.findall(r"<p .*?>(.*?)</p>", feedback._repr_html_()) == [
        "A ring needs <code>N &lt; 9</code> hops &amp; no &lt;b&gt;more&lt;/b&gt;.",
        "That is all.",
    ]


def test_nothing_is_given_away_before_passing():
    wrong = grade(lambda _: [torch.zeros(1)], "", exercise, 0)
    assert wrong.status == "failed" and not wrong.explanation
    for status in ("failed", "not attempted"):
        feedback = Feedback("", status, "", explanation="A ring")
        assert "A ring" not in repr(feedback) + feedback._repr_html_()
