"""The four assignments, and their checks. `check_assignment(path)` marks a learner's file."""

from course_lib.assignments.assignment import Assignment, Question, Stage
from course_lib.assignments.checking import ASSIGNMENTS, check_assignment
from course_lib.assignments.report import Report, StageResult
from course_lib.assignments.submission import Submission, read_submission

__all__ = [
    "ASSIGNMENTS",
    "Assignment",
    "Question",
    "Report",
    "Stage",
    "StageResult",
    "Submission",
    "check_assignment",
    "read_submission",
]
