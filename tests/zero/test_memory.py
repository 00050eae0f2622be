"""ZeRO's memory, from the storage that is really alive. Data parallel must fail each bound."""

import gc
from functools import partial

import pytest
import torch

from course_lib.collectives import Trace
from course_lib.data_parallel import DataParallelOptimizer
from course_lib.experiments import deep_linear
from course_lib.memory import Allocations
from course_lib.zero import Zero
from tests.support import eventually

MB = 10**6
LARGEST = 4 * 512 * 512
PSI = 12 * (LARGEST + 4 * 512)  # in bytes


def measure(make, layers=12, **keywords):
    model = deep_linear(layers)
    optimizer = make(model, torch.optim.Adam, **keywords)
    with Allocations() as state:
        model(torch.randn(32, 512)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    loss = model(torch.randn(32, 512)).square().mean()
    with Trace() as trace:
        with Allocations() as gradients:
            loss.backward()
        reported = optimizer.memory()
        # A sharded gradient also has a float32 norm for each tensor, which memory() leaves out.
        norms = 4 * 2 * layers * isinstance(optimizer, Zero)
        # gloo's own thread lets go of a native collective's tensors just after it has returned.
        eventually(lambda: gradients.current - norms == reported["gradients"], 2)
        after_backward = gradients.current - norms
        optimizer.step()
        optimizer.zero_grad()
    return {
        "state": state.current,
        "peak": gradients.peak,
        "after backward": after_backward,
        "after step": gradients.current,
        "reported": reported,
        "sent": trace.total_bytes,
    }


@pytest.mark.slow
@pytest.mark.parametrize("collectives", ["ordered", "native"])
@pytest.mark.parametrize("n", [2, 4])
@pytest.mark.parametrize(
    ("make", "shards_state", "shards_gradients"),
    [
        (Zero, True, True),
        (partial(Zero, partition="tensor"), True, True),
        (partial(Zero, stage=1), True, False),
        (DataParallelOptimizer, False, False),
    ],
    ids=["stage 2", "stage 2 by tensor", "stage 1", "data parallel"],
)
def test_bounds(ranks, make, shards_state, shards_gradients, n, collectives):
    results = ranks(n).run(measure, make, bucket_bytes=MB, collectives=collectives)
    for own in results:
        assert (own["state"] <= 1.02 * 2 * PSI / n) == shards_state
        assert (own["peak"] <= PSI / n + 4 * MB + LARGEST) == shards_gradients
        assert own["after step"] == 0
        expected = {"parameters": PSI, "gradients": own["after backward"], "state": own["state"]}
        assert own["reported"] == expected
    assert sum(own["sent"] for own in results) / n <= 1.001 * 2 * PSI * (n - 1) / n


def test_the_default_bucket_saves_memory_where_a_large_one_does_not(ranks):
    default, large = (ranks(4).run(measure, Zero, 24, bucket_bytes=b)[0] for b in (None, 25 * MB))
    assert default["peak"] < 0.6 * 2 * PSI < 2 * PSI < large["peak"]


def test_allocations_follows_storage_and_not_views():
    before = torch.zeros(100)
    with Allocations() as made:
        whole = torch.zeros(100)
        view = whole[:1].add_(before[:1])
        del whole
        assert made.current == 400
        (view + 1).sum()
        del view
    gc.collect()
    assert (made.peak, made.current) == (408, 0)


def test_allocations_notices_a_storage_that_was_resized_to_nothing():
    with Allocations() as made:
        kept = []
        for _ in range(10):
            kept.append(torch.zeros(100))
            kept[-1].untyped_storage().resize_(0)
    assert (made.peak, made.current) == (400, 0)


def test_building_the_optimizer_makes_no_copy_of_the_whole_model(ranks):
    def job():
        model = deep_linear()
        with Allocations() as made:
            Zero(model, torch.optim.Adam)
        return made.peak / sum(p.nbytes for p in model.parameters())

    assert max(ranks(2).run(job)) < 0.4
