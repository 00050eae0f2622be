"""Modules that were released under another path.

Programs, pickles and learners' copies of the lessons name the old paths, so each old path imports
the very same module as its new one.
"""

import sys
from importlib import import_module

__all__: list[str] = []

MOVED = {
    "experiments.comparison": "experiments.checking.comparison",
    "experiments.divergence": "experiments.checking.divergence",
    "experiments.methods": "experiments.training.methods",
    "experiments.models": "experiments.data.models",
    "experiments.own_method": "experiments.checking.own_method",
    "experiments.planner": "experiments.planning.planner",
    "experiments.regression": "experiments.data.regression",
    "experiments.report": "experiments.checking.report",
    "experiments.runs": "experiments.training.runs",
    "experiments.text": "experiments.data.text",
    "experiments.workloads": "experiments.data.workloads",
    "zero.partition": "collectives.flat",
}


def install() -> None:
    for old, new in MOVED.items():
        package, name = f"course_lib.{old}".rsplit(".", 1)
        module = sys.modules[f"{package}.{name}"] = import_module(f"course_lib.{new}")
        setattr(import_module(package), name, module)
