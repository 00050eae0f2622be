"""What `check` does for any exercise."""

import pytest
import torch

from course_lib.collectives import simulated
from course_lib.exercises import check
from course_lib.exercises.toolkit.by_rank import inputs
from course_lib.exercises.toolkit.cases import Case, Mistake
from course_lib.exercises.toolkit.checker import grade


def test_there_is_no_hint_when_two_mistakes_give_the_same_result():
    wrong = [torch.zeros(1)]
    case = Case("", (0,), [torch.ones(1)], [Mistake(wrong, "Either."), Mistake(wrong, "Or.")])
    assert grade(lambda _: wrong, "", lambda _: [case], 0).message.startswith("The values differ")


def test_no_two_ranks_have_the_same_numbers_in_a_first_case():
    for seed in range(100):
        _, n, x = next(inputs(torch.Generator().manual_seed(seed), (4, 2)))
        assert len({tuple(own.tolist()) for own in x}) == n


def test_feedback_shows_expected_and_actual_by_rank():
    text = repr(check(simulated.all_reduce, "average"))
    assert "expected" in text and "your result" in text and "rank 3" in text


def test_a_learners_error_is_escaped():
    def average(x):
        raise ValueError("<script>")

    html = check(average)._repr_html_()
    assert "&lt;script&gt;" in html and "<script>" not in html


def test_misuse_is_explained():
    with pytest.raises(ValueError, match="no exercise called '<lambda>'"):
        check(lambda x: x)
    with pytest.raises(TypeError, match="the function itself"):
        check([torch.ones(1)])


def test_an_empty_input_is_not_taken_for_a_changed_one():
    case = Case("", (torch.empty(0),), [torch.zeros(())])
    assert grade(lambda x: [x.sum()], "", lambda _: [case], 0)
