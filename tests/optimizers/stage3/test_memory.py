"""Stage 3's memory, from the storage that is really alive. Stage 2 must fail each bound."""

import sys

import pytest
import torch

from benchmarks import resident
from course_lib.experiments import CharTransformer, deep_linear
from course_lib.memory import Allocations
from course_lib.zero import Zero, reset_parameters
from tests.support import exhaustive

LAYERS, WIDTH, BATCH = 24, 384, 8
UNIT = 4 * WIDTH * (WIDTH + 1)  # in bytes
ACTIVATIONS = 4 * BATCH * WIDTH * (LAYERS + 4)


def measure(stage, **keywords):
    with Allocations() as made:
        with torch.device("meta" if stage == 3 else "cpu"):
            model = deep_linear(LAYERS, WIDTH)
        keywords |= {"initialize": reset_parameters} if stage == 3 else {}
        optimizer = Zero(model, torch.optim.Adam, stage, **keywords)
        building = made.peak
        for _ in range(3):
            model(torch.randn(BATCH, WIDTH)).square().mean().backward()
            after_backward, reported = made.current, sum(optimizer.memory().values())
            optimizer.step()
            optimizer.zero_grad()
    return building, after_backward, reported, made.peak


@pytest.mark.parametrize("n", [2, *exhaustive(4)])
@pytest.mark.parametrize(("stage", "prefetch"), [(3, 0), (3, 1), (3, 3), (2, 1)])
def test_bounds(ranks, n, stage, prefetch):
    weights, share = LAYERS * UNIT, 1.02 * 4 * LAYERS * UNIT / n
    for building, held, reported, peak in ranks(n).run(measure, stage, prefetch=prefetch):
        assert (building <= weights / n + 3 * UNIT) == (stage == 3)
        assert (held <= share) == (stage == 3)
        assert (peak <= share + ACTIVATIONS + (prefetch + 3) * UNIT) == (stage == 3)
        assert reported == pytest.approx(held, rel=1e-3)


@pytest.mark.parametrize("prefetch", [1, *exhaustive(0)])
def test_a_transformer_needs_its_outer_unit_and_at_most_one_more_block(ranks, prefetch):
    def job():
        with Allocations() as made:
            model = CharTransformer(100, 16, 256, 6)
            optimizer = Zero(model, torch.optim.Adam, 3, prefetch=prefetch)
            start = len(made.history)
            for _ in range(3):
                model(torch.zeros(1, 1, dtype=torch.long)).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
        sizes = [sum(p.nbytes for p in own.parameters()) for own in (model, model.blocks[0])]
        return max(made.history[start:]), *sizes

    # While a block's gradient is being made, the last one's is leaving, and slices are arriving.
    for peak, weights, block in ranks(4).run(job):
        assert peak <= weights + (prefetch + 3.75) * block + 3 * (weights - 6 * block)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's count of resident memory")
def test_the_operating_system_agrees():
    def job(layers, width):
        with resident.Growth() as growth:
            with torch.device("meta"):
                model = deep_linear(layers, width)
            optimizer = Zero(model, torch.optim.Adam, 3, initialize=reset_parameters)
            for _ in range(2):
                model(torch.randn(BATCH, width)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        return growth.peak

    layers, width, unit = 32, 1024, 4 * 1024 * 1025
    with resident.cluster(4) as cluster:
        cluster.run(job, 2, 8)  # this imports what a step needs
        peaks = cluster.run(job, layers, width)
    share = 4 * layers * unit / 4
    assert all(share <= peak <= 1.02 * share + (1 + 4) * unit for peak in peaks), peaks
