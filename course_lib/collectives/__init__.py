"""The collectives, twice: `simulated` on lists of tensors, and `real` on `torch.distributed`."""

from course_lib.collectives import cost, real, simulated
from course_lib.collectives.chunks import chunk_size, pad
from course_lib.collectives.nodes import RealNodes, SimulatedNodes
from course_lib.collectives.real_group import Algorithm, RealGroup
from course_lib.collectives.simulated_group import SimulatedGroup
from course_lib.collectives.trace import Event, Trace

__all__ = [
    "Algorithm",
    "Event",
    "RealGroup",
    "RealNodes",
    "SimulatedGroup",
    "SimulatedNodes",
    "Trace",
    "chunk_size",
    "cost",
    "pad",
    "real",
    "simulated",
]
