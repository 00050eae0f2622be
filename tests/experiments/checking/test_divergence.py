import pytest
import torch
import torch.distributed as dist
from torch import nn

from course_lib.data_parallel import DataParallelOptimizer
from course_lib.experiments.checking.divergence import Fingerprints, first_divergence


def train(slip, **options):
    torch.manual_seed(dist.get_rank())
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1))
    optimizer = DataParallelOptimizer(model, torch.optim.SGD, lr=0.1, momentum=0.9)
    prints = Fingerprints()
    prints.record(0, model)
    for step in range(1, 6):
        model(torch.randn(4, 3)).sum().backward()
        if slip and (step, dist.get_rank()) == (3, 1):
            model[2].weight.grad[0, 1] += 1e-3
        optimizer.step()
        prints.record(
            step,
            model,
            optimizer if options.get("state") else None,
            gradients=bool(options.get("gradients")),
        )
        optimizer.zero_grad()
    return first_divergence(prints.gather())


def test_right_replicas_do_not_diverge(ranks):
    assert ranks(3).run(train, False, state=True, gradients=True) == [None] * 3


@pytest.mark.parametrize(
    ("options", "tensor"),
    [
        ({}, "2.weight"),
        ({"state": True}, "2.weight's momentum_buffer"),
        ({"state": True, "gradients": True}, "2.weight.grad"),
    ],
)
def test_it_finds_the_step_the_rank_and_the_earliest_cause(ranks, options, tensor):
    for found in ranks(3).run(train, True, **options):
        assert (found.step, found.tensor, found.camps) == (3, tensor, [[0, 2], [1]])
        assert f"at step 3, in {tensor}: ranks 0 and 2 against rank 1." in repr(found)


def recorded(*histories):
    by_rank = [Fingerprints() for _ in histories]
    for own, history in zip(by_rank, histories, strict=True):
        for step, tensor in enumerate(history):
            own.record(step, {"w": tensor})
    return by_rank


@pytest.mark.parametrize(
    ("a", "b", "differ"),
    [
        (torch.ones(2), torch.ones(2).nextafter(torch.tensor(2.0)), True),
        (torch.tensor([1.0, 2.0]), torch.tensor([2.0, 1.0]), True),
        (torch.zeros(2, 3), torch.zeros(3, 2), True),
        (torch.zeros(2), torch.zeros(2, dtype=torch.int32), True),
        (torch.arange(6).view(2, 3).T, torch.arange(6).view(2, 3).T.contiguous(), False),
        (torch.tensor(torch.nan).bfloat16(), torch.tensor(torch.nan).bfloat16(), False),
        (torch.eye(2).to_sparse(), torch.eye(2), False),
        (torch.zeros(0), torch.zeros(0), False),
    ],
)
def test_it_compares_bits_shapes_and_dtypes(a, b, differ):
    assert bool(first_divergence(recorded([a], [b]))) == differ


def test_a_rank_that_stopped_early_is_named():
    x = torch.ones(1)
    assert "step 1, in w: it is missing on rank 0" in repr(first_divergence(recorded([x], [x, x])))


def test_buffers_can_be_left_out():
    by_rank = {buffers: [Fingerprints(), Fingerprints()] for buffers in (True, False)}
    for rank in range(2):
        model = nn.BatchNorm1d(2)
        model(torch.randn(4, 2))
        for buffers, prints in by_rank.items():
            prints[rank].record(1, model, buffers=buffers)
    assert first_divergence(by_rank[True]).tensor == "running_mean"
    assert first_divergence(by_rank[False]) is None


def test_misuse_is_explained():
    with pytest.raises(ValueError, match="Nothing was recorded"):
        first_divergence([Fingerprints(), Fingerprints()])
    with pytest.raises(TypeError, match="list of Fingerprints by rank"):
        first_divergence(Fingerprints())
    with pytest.raises(TypeError, match="then the model"):
        Fingerprints().record(nn.Linear(1, 1), None)
