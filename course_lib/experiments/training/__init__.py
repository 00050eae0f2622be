"""The training loops, the record of a run, and the settings of each method."""

from course_lib.experiments.training.loops import (
    KeptStatesWarning,
    by_step,
    train_plain,
    train_real,
    train_simulated,
)

__all__ = ["KeptStatesWarning", "by_step", "train_plain", "train_real", "train_simulated"]
