"""Data, training loops and demos, and the comparison that holds the twins to each other."""

from course_lib.experiments.checking.comparison import check_twins, compare
from course_lib.experiments.checking.divergence import Divergence, Fingerprints, first_divergence
from course_lib.experiments.checking.own_method import Trial, try_method
from course_lib.experiments.checking.report import Match, Report
from course_lib.experiments.data.digits import Digits, load_digits
from course_lib.experiments.data.models import (
    CharTransformer,
    conv_net,
    deep_linear,
    mlp_net,
    mlp_parameters,
)
from course_lib.experiments.data.regression import Regression
from course_lib.experiments.data.text import Text, load_text, sample_text
from course_lib.experiments.data.workloads import (
    Workload,
    char_transformer,
    digits_conv,
    digits_mlp,
    mislabelled,
    skewed,
)
from course_lib.experiments.measured import Measured, load_measured
from course_lib.experiments.training.loops import (
    KeptStatesWarning,
    by_step,
    train_plain,
    train_real,
    train_simulated,
)
from course_lib.experiments.training.method import WARM_UP, Costs, Method, Scale, Style
from course_lib.experiments.training.methods import METHODS, all_methods, register
from course_lib.experiments.training.race import Point, Race
from course_lib.experiments.training.runs import Run, clock, progress
from course_lib.experiments.training.timing import take_turns

__all__ = [
    "METHODS",
    "WARM_UP",
    "CharTransformer",
    "Costs",
    "Digits",
    "Divergence",
    "Fingerprints",
    "KeptStatesWarning",
    "Match",
    "Measured",
    "Method",
    "Point",
    "Race",
    "Regression",
    "Report",
    "Run",
    "Scale",
    "Style",
    "Text",
    "Trial",
    "Workload",
    "all_methods",
    "by_step",
    "char_transformer",
    "check_twins",
    "clock",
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
    "register",
    "sample_text",
    "skewed",
    "take_turns",
    "train_plain",
    "train_real",
    "train_simulated",
    "try_method",
]
