"""Data, training loops and demos, and the comparison that holds the twins to each other."""

from course_lib.experiments.comparison import check_twins, compare
from course_lib.experiments.data import Digits, load_digits
from course_lib.experiments.divergence import Divergence, Fingerprints, first_divergence
from course_lib.experiments.measured import Measured, load_measured
from course_lib.experiments.models import (
    CharTransformer,
    conv_net,
    deep_linear,
    mlp_net,
    mlp_parameters,
)
from course_lib.experiments.report import Match, Report
from course_lib.experiments.runs import Run, progress
from course_lib.experiments.text import Text, load_text, sample_text
from course_lib.experiments.training import (
    KeptStatesWarning,
    by_step,
    train_plain,
    train_real,
    train_simulated,
)
from course_lib.experiments.workloads import (
    Workload,
    char_transformer,
    digits_conv,
    digits_mlp,
    mislabelled,
    skewed,
)

__all__ = [
    "CharTransformer",
    "Digits",
    "Divergence",
    "Fingerprints",
    "KeptStatesWarning",
    "Match",
    "Measured",
    "Report",
    "Run",
    "Text",
    "Workload",
    "by_step",
    "char_transformer",
    "check_twins",
    "compare",
    "conv_net",
    "deep_linear",
    "digits_conv",
    "digits_mlp",
    "first_divergence",
    "load_digits",
    "load_measured",
    "load_text",
    "mislabelled",
    "mlp_net",
    "mlp_parameters",
    "progress",
    "sample_text",
    "skewed",
    "train_plain",
    "train_real",
    "train_simulated",
]
