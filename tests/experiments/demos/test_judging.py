from dataclasses import replace

import pytest
import torch

from course_lib.collectives import Event, Trace
from course_lib.experiments import Run
from course_lib.experiments.demos.judging import judge


def run(sent=10**7):
    trace = Trace([Event("all_reduce", {0: sent})])
    return Run([torch.ones(2)], [1.0], [0.1], trace, held_bytes=4_697_164)


@pytest.mark.parametrize(
    ("device", "real", "verdict"),
    [
        ("cpu", run(), "identical"),
        ("cpu", replace(run(), held_bytes=4_697_160), "MISMATCH"),
        ("cuda", replace(run(), held_bytes=4_697_156), "identical"),  # two step counts fewer
        ("cuda", replace(run(), held_bytes=4_698_164), "MISMATCH"),
        ("cuda", run(sent=10**7 + 1), "MISMATCH"),
    ],
)
def test_a_gpu_may_lack_the_step_counts_of_the_cpus_pieces_and_nothing_else(device, real, verdict):
    assert judge("zero", "native", device, [run()], [real]).verdict == verdict
