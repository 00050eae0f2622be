"""AdaCons: the ranks' gradients are combined with weights that follow how well each one agrees."""

from course_lib.adacons.alphas import Alphas, compute_alphas, consensus
from course_lib.adacons.baseline import MeanOfNormalized
from course_lib.adacons.plain import (
    adacons_step,
    simulated_adacons_step,
    simulated_two_pass_step,
    two_pass_step,
)
from course_lib.adacons.real import AdaCons
from course_lib.adacons.simulated import SimulatedAdaCons

__all__ = [
    "AdaCons",
    "Alphas",
    "MeanOfNormalized",
    "SimulatedAdaCons",
    "adacons_step",
    "compute_alphas",
    "consensus",
    "simulated_adacons_step",
    "simulated_two_pass_step",
    "two_pass_step",
]
