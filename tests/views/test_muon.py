"""The numbers that lesson 12's widgets show."""

import pytest
import torch

from course_lib import compare
from course_lib.collectives import Trace
from course_lib.experiments import deep_linear
from course_lib.muon import COEFFICIENTS, SimulatedMuon, hidden_matrices, newton_schulz
from course_lib.views.muon import draw_iteration, draw_ways, iterate, iteration_stepper
from course_lib.views.toolkit.picture import format_bytes


def test_the_bars_are_the_singular_values_of_the_iterated_matrix():
    G = torch.randn(6, 9, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    bars = iterate(torch.linalg.svdvals(G) / G.norm(), *COEFFICIENTS, 5)
    compare(torch.linalg.svdvals(newton_schulz(G)), bars.sort(descending=True).values).check()


def test_values_that_explode_or_flip_are_explained():
    values = torch.tensor([0.9, 0.1], dtype=torch.float64)
    assert "without limit" in draw_iteration(values, 5, 0, 4, 20).text
    assert "sign has flipped" in draw_iteration(values, 1, -1.5, 0, 1).text
    assert "2 of 2" in draw_iteration(values, 1.5, -0.5, 0, 20).text


def test_a_gradient_of_zeros_is_refused():
    with pytest.raises(ValueError, match="not all zero"):
        iteration_stepper(torch.zeros(2, 2))


def test_the_busiest_owners_bytes_are_those_of_the_trace():
    replicas = [deep_linear().to("meta") for _ in range(16)]
    optimizer = SimulatedMuon(replicas, params=list(map(hidden_matrices, replicas)))
    with Trace() as trace:
        optimizer.backward([model(torch.ones(512, device="meta")).sum() for model in replicas])
        optimizer.step()
    lines = draw_ways("12 × Linear(512, 512)", 16, 128).text.splitlines()
    (row,) = (line for line in lines if line.startswith("matrices"))
    assert row.endswith(format_bytes(max(trace.bytes_by_rank)))
