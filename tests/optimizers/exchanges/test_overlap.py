"""With `overlap=True`, messages travel under backward and the next forward. No bit changes."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

from course_lib import compare
from course_lib.adacons import AdaCons
from course_lib.collectives import Trace
from course_lib.experiments import deep_linear
from course_lib.muon import Muon
from course_lib.shampoo import Shampoo
from course_lib.soap import Soap
from course_lib.zero import Zero
from tests.support import in_turns, slow

MAKERS = {
    "zero 1": partial(Zero, optimizer_class=torch.optim.Adam, stage=1),
    "zero 2": partial(Zero, optimizer_class=torch.optim.Adam, stage=2),
    "shampoo": partial(Shampoo, block_size=64, start_preconditioning=2),
    "muon": Muon,
    "soap": partial(Soap, block_size=64, precondition_frequency=2),
}
ADACONS = partial(AdaCons, optimizer_class=torch.optim.Adam, bucket_bytes=2**16)
each_sharded = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
each_optimizer = pytest.mark.parametrize(
    "make", [*MAKERS.values(), ADACONS], ids=[*MAKERS, "adacons"]
)


def four_buckets(width=512):
    return deep_linear(layers=4, width=width)  # a layer is just over the smallest default bucket


def batch(step, width=512):
    return torch.randn(
        3, width, generator=torch.Generator().manual_seed(9 * step + dist.get_rank())
    )


def still_waiting(model):
    return [bool(layer._forward_pre_hooks) for layer in model if isinstance(layer, nn.Linear)]


class Unusual(nn.Module):
    """It reads weights without calling their modules, and keeps a list of its own parameters."""

    def __init__(self):
        super().__init__()
        self.attention, self.body = nn.MultiheadAttention(128, 2), four_buckets(128)
        self.norm, self.extra = nn.BatchNorm1d(128), nn.ParameterList([torch.randn(128)])
        self.scale = nn.Parameter(torch.ones(128))
        self.kept = [self.scale]
        self.strided = nn.Parameter(torch.randn(128, 128).t() / 10)

    def forward(self, x):
        x = x * self.kept[0] + self.body[0].bias + self.extra[0]
        return self.norm(self.body(self.attention(x, x, x)[0] @ self.strided))


@pytest.mark.parametrize(
    ("make", "collectives"), in_turns([*MAKERS.values(), ADACONS], ["native", "ordered"])
)
def test_it_changes_no_bit(ranks, make, collectives):
    def train(overlap):
        torch.manual_seed(0)
        model, sizes = Unusual(), {"bucket_bytes": 2**16} if "stage" in repr(make) else {}
        optimizer = make(model, overlap=overlap, collectives=collectives, **sizes)
        for step in range(4):
            for micro_batch in range(2):
                model(batch(2 * step + micro_batch, 128)).sin().mean().backward()
            optimizer.clip_grad_norm_(0.01)
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict(), optimizer.local_state()

    # With two ranks, every order of a sum gives the same bits, so the backend's must too.
    cluster = ranks(3 if collectives == "ordered" else 2)
    compare(cluster.run(train, False), cluster.run(train, True)).check(identical=True)


def test_the_all_to_all_of_adacons_leaves_during_backward(ranks):
    def job():
        model, sent = four_buckets(), []
        optimizer = ADACONS(model, overlap=True)
        with Trace() as trace:
            x = batch(0).requires_grad_()
            x.register_hook(lambda _: sent.append(trace.operations.count("all_to_all")))
            model(x).sum().backward()
            optimizer.step()
        return sent, trace.operations.count("all_to_all")

    assert ranks(3).run(job) == [([3], 4)] * 3


def clip_on_one_rank(model):
    if dist.get_rank() == 1:
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)


def clear_a_layer(model):
    model[0].zero_grad()


def negate_through_data(model):
    model[1].weight.grad.data.neg_()


@pytest.mark.parametrize("edit", [clip_on_one_rank, clear_a_layer, negate_through_data])
def test_adacons_sends_gradients_again_that_are_edited_after_they_left(ranks, edit):
    def train(overlap):
        torch.manual_seed(0)
        model = four_buckets()
        optimizer = ADACONS(model, overlap=overlap, weight_decay=0.1)
        for step in range(2):
            model(batch(step)).sin().mean().backward()
            edit(model)
            optimizer.step()
            model.zero_grad()
        return model.state_dict()

    compare(ranks(3).run(train, False), ranks(3).run(train, True)).check(identical=True)


def test_adacons_overlaps_only_its_one_pass(ranks):
    with pytest.raises(ValueError, match='overlap=True is for exchange="one_pass"'):
        ADACONS(four_buckets(), exchange="two_pass", overlap=True)

    def job():
        with pytest.raises(ValueError, match="without its wrapper"):
            wrapped = nn.parallel.DistributedDataParallel(four_buckets())
            ADACONS(wrapped, exchange="one_pass", overlap=True)

    ranks(2).run(job)


@each_sharded
def test_buckets_leave_during_backward_and_each_layer_waits_only_for_its_own(ranks, make):
    def job():
        model, sent, waiting = four_buckets(), [], []
        optimizer = make(model, overlap=True)
        with Trace() as trace:
            x = batch(0).requires_grad_()
            x.register_hook(lambda _: sent.append(trace.operations.count("reduce_scatter")))
            model(x).sum().backward()
        optimizer.step()
        x = batch(1)
        for layer in (layer for layer in model if isinstance(layer, nn.Linear)):
            waiting.append(sum(still_waiting(model)))
            x = layer(x)
        return sent, waiting, sum(still_waiting(model))

    assert ranks(3).run(job) == [([3], [4, 3, 2, 1], 0)] * 3


def held_references(model, optimizer, params):
    with optimizer.gathered():
        return [p.detach().clone() for p in params]


READERS = {
    "state_dict": lambda model, *_: list(model.state_dict().values()),
    "parameters": lambda model, *_: list(model.parameters()),
    "deepcopy": lambda model, *_: list(copy.deepcopy(model).parameters()),
    "pickle": lambda model, *_: list(pickle.loads(pickle.dumps(model)).parameters()),
    "gathered": held_references,
    "a kept list": lambda model, optimizer, params: torch._foreach_mul(params, 1),
    "close": lambda model, optimizer, params: optimizer.close() or params,
}


@pytest.mark.parametrize("make", [MAKERS["zero 2"], *slow(MAKERS["shampoo"])])
def test_every_reader_gets_the_new_weights_and_leaves_a_plain_model(ranks, make):
    def read(name, overlap):
        torch.manual_seed(0)
        model = four_buckets()
        params, optimizer = list(model.parameters()), make(model, overlap=overlap)
        model(batch(0)).sum().backward()
        optimizer.step()
        assert any(still_waiting(model)) == overlap
        weights = [p.detach().clone() for p in READERS[name](model, optimizer, params)]
        assert not any(still_waiting(model))
        assert {type(p) for p in model.parameters()} == {nn.Parameter}
        return weights

    expected = ranks(3).run(read, "state_dict", False)
    for name in READERS:
        compare(expected, ranks(3).run(read, name, True)).check(identical=True)


@pytest.mark.parametrize("make", [MAKERS["zero 2"], MAKERS["shampoo"]])
def test_weights_that_are_loaded_are_not_overwritten_by_those_that_were_arriving(ranks, make):
    def job():
        model = four_buckets()
        optimizer, before = make(model, overlap=True), copy.deepcopy(model.state_dict())
        model(batch(0)).sum().backward()
        optimizer.step()
        model.load_state_dict(before)
        with optimizer.gathered():
            compare(before, model.state_dict()).check(identical=True)

    ranks(3).run(job)


def test_a_parameter_outside_the_model_waits_too(ranks):
    def job():
        model, outside = four_buckets(), nn.Parameter(torch.zeros(6))
        params = [*model.parameters(), outside]
        optimizer = Zero(model, torch.optim.SGD, params=params, bucket_bytes=0, overlap=True, lr=1)
        outside.sum().backward()
        optimizer.step()
        return outside.tolist(), sum(still_waiting(model))

    assert ranks(3).run(job) == [([-1] * 6, 0)] * 3


def test_an_alias_that_was_kept_shows_the_new_weights(ranks):
    def job(overlap):
        torch.manual_seed(0)
        model = four_buckets()
        optimizer, kept = MAKERS["zero 2"](model, overlap=overlap), model[2].state_dict()
        model(batch(0)).sum().backward()
        optimizer.step()
        return copy.deepcopy(kept), still_waiting(model)

    (expected, _), (weights, waiting) = (ranks(3).run(job, own)[0] for own in (False, True))
    compare(expected, weights).check(identical=True)
    assert waiting == [False, False, False, True]


@pytest.mark.slow
def test_a_compiled_model_waits_too(ranks):
    def job(overlap):
        torch.manual_seed(0)
        model = deep_linear(layers=2, width=4)
        optimizer = MAKERS["zero 2"](model, overlap=overlap)
        compiled = torch.compile(model, backend="eager")
        for step in range(3):
            compiled(batch(step, 4)).sin().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    compare(ranks(2).run(job, False), ranks(2).run(job, True)).check()


@each_optimizer
def test_overlap_must_be_true_or_false(make):
    with pytest.raises(TypeError, match="overlap must be True or False"):
        make(four_buckets(), overlap="no")
