"""Write the course's commands as a learner can paste them into a terminal."""

import shlex
import subprocess
import sys

__all__ = ["course_command"]


def course_command(*arguments: str) -> str:
    """The command `python -m course_lib ARGUMENTS` for this interpreter, quoted for the shell.

    The `python` of a terminal is often another one, without torch or the course, so a message
    gives the full path of the interpreter that is running now.
    """
    words = [sys.executable, "-m", "course_lib", *arguments]
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)
