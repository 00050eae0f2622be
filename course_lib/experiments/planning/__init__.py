"""What each method would cost on machines that a laptop can only model."""

from course_lib.experiments.planning.planner import GPUS, Gpu, Machines, Model, Plan, plan

__all__ = ["GPUS", "Gpu", "Machines", "Model", "Plan", "plan"]
