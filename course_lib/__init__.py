"""Rank by Rank: distributed optimizers, each one simulated and real."""

import sys

from course_lib.cluster import Cluster, magic
from course_lib.experiments.checking.comparison import compare

__all__ = ["Cluster", "compare"]
__version__ = "0.1.0"

# Importing the package in a notebook defines `%%ranks`.
if "IPython" in sys.modules and (_shell := sys.modules["IPython"].get_ipython()) is not None:
    magic.register(_shell)
