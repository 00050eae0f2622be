"""Data parallelism: every rank has the whole model and optimizer, and a batch of its own."""

from course_lib.data_parallel.plain import data_parallel_step, simulated_data_parallel_step
from course_lib.data_parallel.real import DataParallelOptimizer
from course_lib.data_parallel.simulated import SimulatedDataParallelOptimizer

__all__ = [
    "DataParallelOptimizer",
    "SimulatedDataParallelOptimizer",
    "data_parallel_step",
    "simulated_data_parallel_step",
]
