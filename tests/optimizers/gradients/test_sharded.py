"""A sharded `.grad` acts as the whole one would, or says that it cannot."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import SGD

from course_lib import compare
from course_lib.collectives import Trace
from course_lib.data_parallel import DataParallelOptimizer
from course_lib.experiments import Fingerprints
from course_lib.memory import held_bytes
from course_lib.optimizers.exchanges import attendance
from course_lib.shampoo import SimulatedShampoo
from course_lib.zero import SimulatedZero, Zero
from tests.optimizers.scenarios import net

WHOLE = torch.arange(20.0).view(5, 4) / 7 - 1


def after_backward(make=lambda replicas: SimulatedZero(replicas, SGD)):
    """The optimizer, each replica's first weight, and that weight in one process."""
    torch.manual_seed(0)
    plain, x = net(), torch.randn(3, 4)
    replicas = [copy.deepcopy(plain) for _ in x]
    optimizer = make(replicas)
    optimizer.backward([model(own).sum() for model, own in zip(replicas, x, strict=True)])
    plain(x).sum(1).mean().backward()
    return optimizer, [model[0].weight for model in replicas], plain[0].weight


def divide_data(p):
    p.grad.data /= 4


@pytest.mark.parametrize(
    "edit",
    [
        lambda p: p.grad.mul_(-2),
        lambda p: p.grad.div_(torch.tensor(3.0)),
        lambda p: p.grad.add_(p.detach(), alpha=0.1),
        lambda p: p.grad.sub_(WHOLE[0]),
        lambda p: p.grad.mul_(WHOLE.T.contiguous().T),
        lambda p: p.grad.addcmul_(WHOLE, WHOLE, value=2),
        lambda p: p.grad.masked_fill_(WHOLE > 0, 5),
        lambda p: p.grad.clamp_(max=WHOLE),
        lambda p: p.grad.copy_(WHOLE),
        lambda p: p.grad.zero_().fill_(3),
        lambda p: p.grad.detach().sign_().nan_to_num_(),
        lambda p: torch._foreach_add_([p.grad, torch.ones(1)], [WHOLE, torch.ones(1)], alpha=2),
        lambda p: torch._foreach_div_([p.grad], [2.0]),
        lambda p: nn.utils.clip_grad_value_([p], 0.01, foreach=True),
        lambda p: nn.utils.clip_grad_norm_([p], 0.01, foreach=True),
        lambda p: torch._amp_foreach_non_finite_check_and_unscale_(
            [p.grad], torch.zeros(()), torch.tensor(0.5)
        ),
        divide_data,
    ],
)
@pytest.mark.parametrize(
    "make",
    [lambda m: SimulatedZero(m, SGD, stage=1), lambda m: SimulatedShampoo(m, block_size=3)],
    ids=["slices", "blocks"],
)
def test_work_in_place_sends_nothing_and_the_norms_follow(make, edit):
    optimizer, params, plain = after_backward(make)
    with Trace() as trace:
        for p in (*params, plain):
            edit(p)
    assert trace.events == []
    compare([plain.grad] * 3, optimizer.full_gradient(params)).check()
    for order in (2, 1, torch.inf):
        compare([plain.grad.norm(order)] * 3, [p.grad.norm(order) for p in params]).check()
    compare(plain.grad.double().norm(), params[0].grad.double().norm(), rtol=1e-5).check()


@pytest.mark.parametrize(
    ("read", "operation"),
    [
        (lambda g: g.sum(), "sum"),
        (lambda g: g + 1, "add"),
        (lambda g: g[0], "select"),
        (lambda g: g.clone(), "clone"),
        (lambda g: g.normal_(), "normal_"),
        (lambda g: torch.zeros(5, 4).add_(g), "add_"),
        (lambda g: torch.cat([WHOLE, g]), "cat"),
        (lambda g: torch._foreach_add([g], 1), "add"),
        (lambda g: g.norm(dim=0), "A norm along some axes"),
        (lambda g: g.tolist(), "tolist"),
        (lambda g: g.numpy(), "numpy"),
        (pickle.dumps, "Saving"),
    ],
)
def test_anything_else_is_refused_by_name(read, operation):
    _optimizer, params, _ = after_backward()
    with pytest.raises(RuntimeError, match=rf"^{operation}.*0\.weight\.grad.*full_gradient"):
        read(params[0].grad)


def test_it_looks_like_a_gradient_holds_a_shard_and_goes_with_its_optimizer():
    optimizer, params, _ = after_backward()
    gradient = params[2].grad
    assert (gradient.shape, gradient.dtype, bool(held_bytes(gradient) < 4 * 69 / 2)) == (
        (5, 4),
        torch.float32,
        True,
    )
    assert "shape=(5, 4), with 20 of its elements here" in repr(gradient)
    del optimizer
    assert [p.grad for p in params] == [None] * 3


def test_a_gradient_that_is_partly_unsent_has_no_norm():
    _optimizer, params, _ = after_backward()
    for p in params:
        p.sum().backward()
    with pytest.raises(RuntimeError, match=r"still this rank's own.*no_sync"):
        params[0].grad.norm()


def test_a_simulation_refuses_a_norm_that_only_some_ranks_are_ready_for():
    _optimizer, params, _ = after_backward()
    with pytest.raises(RuntimeError, match="Make each edit on all the replicas"):
        params[0].grad.clamp_(-1, 1).norm()


def test_what_is_written_by_hand_after_a_step_is_each_ranks_own():
    optimizer, params, _ = after_backward()
    for write in (lambda g, r: g.copy_(WHOLE * r), lambda g, r: g.zero_().add_(WHOLE * r)):
        optimizer.step()
        for r, p in enumerate(params):
            write(p.grad, r)
        compare([WHOLE] * 3, optimizer.full_gradient(params)).check()


@pytest.mark.parametrize("make", [Zero, DataParallelOptimizer])
def test_the_loops_own_hook_sees_the_ranks_gradient_before_it_leaves(make):
    model, seen = nn.Linear(2, 1), []
    _optimizer = make(model, SGD, bucket_bytes=0)
    model.bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.item()))
    model(torch.ones(2)).backward()
    assert seen == [1]


def test_fingerprints_leave_out_a_sharded_gradient():
    model, noted = nn.Linear(2, 1, bias=False), Fingerprints()
    _optimizer = Zero(model, SGD)
    model(torch.ones(2)).backward()
    noted.record(1, model, gradients=True)
    assert list(noted.steps[1]) == ["weight"]


def started(make=Zero, **keywords):
    torch.manual_seed(0)
    model = net()
    optimizer = make(model, SGD, **keywords)
    model(torch.full([4], dist.get_rank() + 1.0)).sum().backward()
    return model, optimizer


@pytest.mark.parametrize("stage", [2, 3])
def test_one_rank_alone_gets_the_norm_or_an_error_and_training_goes_on(ranks, stage):
    def job():
        model, optimizer = started(stage=stage)
        expected = optimizer.full_gradient(model[0].weight)
        model[0].weight.grad.div_(2)
        if dist.get_rank() == 0:
            compare(expected.norm() / 2, model[0].weight.grad.norm()).check()
            told = pytest.raises(RuntimeError, match="the other ranks have not asked")
            with told, mock.patch.object(attendance, "PATIENCE", 0.2):
                model[0].weight.grad.norm(1)
        dist.barrier()
        with Trace() as trace:
            norms = [p.grad.norm(1) for p in model.parameters()]
        compare(expected.norm(1) / 2, norms[0]).check()
        optimizer.step()
        return trace.operations

    assert ranks(3).run(job) == [["all_gather"]] * 3


def test_torchs_clipping_sends_nothing_and_its_scaler_one_byte(ranks):
    def job():
        model, optimizer = started()
        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(torch.ones(()))
        with Trace() as trace:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1e-9)
        return trace.operations, trace.total_bytes

    assert ranks(3).run(job) == [(["all_gather"], 2)] * 3


@pytest.mark.parametrize("make", [Zero, DataParallelOptimizer])
def test_a_batch_that_one_rank_alone_drops_is_an_error_on_all(ranks, make):
    def job():
        model, optimizer = started(make)
        if dist.get_rank() == 1:
            model.zero_grad()
        with pytest.raises(RuntimeError, match=r"Rank 1 discarded or replaced 0\.weight\.grad"):
            optimizer.step()
        model.zero_grad()
        model(torch.ones(4)).sum().backward()
        optimizer.step()

    ranks(3).run(job)
