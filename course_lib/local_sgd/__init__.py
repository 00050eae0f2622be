"""Local SGD: each rank steps alone, and after a round of h steps they average their weights."""

from course_lib.local_sgd.fragments import Flight, cut_into_fragments, plan_flights
from course_lib.local_sgd.plain import local_sgd_step, simulated_local_sgd_step
from course_lib.local_sgd.plain_diloco import (
    Global,
    diloco_step,
    simulated_diloco_step,
    simulated_streaming_step,
    simulated_two_level_step,
    streaming_step,
    two_level_step,
)
from course_lib.local_sgd.real import LocalSGD
from course_lib.local_sgd.schedule import QuadraticRule, Round, lr_curve, plan_rounds
from course_lib.local_sgd.simulated import SimulatedLocalSGD

__all__ = [
    "Flight",
    "Global",
    "LocalSGD",
    "QuadraticRule",
    "Round",
    "SimulatedLocalSGD",
    "cut_into_fragments",
    "diloco_step",
    "local_sgd_step",
    "lr_curve",
    "plan_flights",
    "plan_rounds",
    "simulated_diloco_step",
    "simulated_local_sgd_step",
    "simulated_streaming_step",
    "simulated_two_level_step",
    "streaming_step",
    "two_level_step",
]
