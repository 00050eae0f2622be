"""The four assignments, and their checks. `check_assignment(path)` marks a learner's file."""

from course_lib.assignments.assignment import Assignment, Question
from course_lib.assignments.checking import ASSIGNMENTS, check_assignment
from course_lib.assignments.submission import read_submission

__all__ = ["ASSIGNMENTS", "Assignment", "Question", "check_assignment", "read_submission"]
