from functools import partial

import pytest
import torch
import torch.distributed as dist

from course_lib import compare
from course_lib.collectives import Trace
from course_lib.data_parallel import DataParallelOptimizer
from course_lib.experiments import deep_linear
from course_lib.optimizers import fill_buckets
from tests.optimizers.scenarios import net


def test_after_backward_the_gradient_is_that_of_the_joined_batch(ranks):
    x = torch.randn(3, 5, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    model = net().double()

    def job():
        optimizer = DataParallelOptimizer(model, torch.optim.SGD)
        model(x[dist.get_rank()]).square().mean().backward()
        return [p.grad for p in model.parameters()], optimizer.memory()["state"]

    results = ranks(3).run(job)
    model(x).square().mean().backward()
    compare([([p.grad for p in model.parameters()], 0)] * 3, results).check()


@pytest.mark.parametrize(
    ("bucket_bytes", "started"), [(0, [0, 2, 4, 6]), (64, [0, 1, 2, 3]), (None, [0, 0, 0, 0])]
)
def test_buckets_start_during_backward_and_no_sync_sends_nothing(ranks, bucket_bytes, started):
    def job():
        model, seen = deep_linear(layers=4, width=4), []
        optimizer = DataParallelOptimizer(model, torch.optim.SGD, bucket_bytes=bucket_bytes)
        with Trace() as trace:
            with optimizer.no_sync():
                model(torch.ones(4)).sum().backward()
            x = torch.ones(1, 4)
            for layer in model:
                x = layer(x)
                x.register_hook(lambda _: seen.append(len(trace.events)))
            x.sum().backward()
            sent = len(trace.events)
            optimizer.clip_grad_norm_(1.0)
            optimizer.step()
        return seen, Trace(trace.events[sent:]).total_bytes

    assert ranks(3).run(job) == [(started, 2 * 9 * 2)] * 3  # only the mask, twice


def test_buckets_go_backwards_and_keep_to_one_dtype():
    floats, halves = torch.zeros(4), torch.zeros(4, dtype=torch.bfloat16)
    fill = partial(fill_buckets, [floats, halves, floats, floats, halves])
    assert fill(0) == [[4], [3], [2], [1], [0]]
    assert fill(20) == [[3, 2], [4, 1], [0]]
    assert fill(1e9) == [[4, 1], [3, 2, 0]]
    for wrong in (-1, float("nan"), "1MB"):
        with pytest.raises((ValueError, TypeError), match="bucket_bytes"):
            fill(wrong)


@pytest.mark.parametrize(
    ("inner", "message"),
    [
        (torch.optim.LBFGS, "all the parameters at once"),
        (torch.optim.SparseAdam, "sparse"),
        (torch.optim.SGD(net().parameters()), "must be an optimizer class"),
    ],
)
def test_unsuitable_inner_optimizers(inner, message):
    with pytest.raises((ValueError, TypeError), match=message):
        DataParallelOptimizer(net(), inner)
