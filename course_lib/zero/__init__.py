"""ZeRO: data parallelism in which each rank keeps only its share of the optimizer's state."""

from course_lib.collectives.flat import flatten, shard_of, unflatten
from course_lib.optimizers.layouts.sharded import assign_tensors
from course_lib.optimizers.stage3.initial_values import reset_parameters
from course_lib.zero.formulas import memory_per_rank
from course_lib.zero.plain import (
    own_shards,
    sharded_step,
    simulated_sharded_step,
    simulated_zero2_step,
    zero2_step,
)
from course_lib.zero.plain_nodes import simulated_step_in_nodes, step_in_nodes
from course_lib.zero.plain_stage3 import simulated_zero3_step, zero3_step
from course_lib.zero.real import Zero
from course_lib.zero.simulated import SimulatedZero
from course_lib.zero.update import Zero2State, adam_update, mlp, mlp_gradient

__all__ = [
    "SimulatedZero",
    "Zero",
    "Zero2State",
    "adam_update",
    "assign_tensors",
    "flatten",
    "memory_per_rank",
    "mlp",
    "mlp_gradient",
    "own_shards",
    "reset_parameters",
    "shard_of",
    "sharded_step",
    "simulated_sharded_step",
    "simulated_step_in_nodes",
    "simulated_zero2_step",
    "simulated_zero3_step",
    "step_in_nodes",
    "unflatten",
    "zero2_step",
    "zero3_step",
]
