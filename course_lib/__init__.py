"""Rank by Rank: distributed optimizers, each one simulated and real."""

import sys
from typing import Any

from course_lib.cluster import Cluster, magic
from course_lib.experiments.checking.comparison import compare

__all__ = ["Cluster", "compare"]
__version__ = "0.1.0"


def load_ipython_extension(shell: Any) -> None:
    """Define `%%ranks`. Importing `course_lib` in a notebook does so too."""
    magic.register(shell)


if "IPython" in sys.modules and (_shell := sys.modules["IPython"].get_ipython()) is not None:
    load_ipython_extension(_shell)
