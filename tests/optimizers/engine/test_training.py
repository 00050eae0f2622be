"""Every optimizer trains as its oracle does, and its twins agree in every bit."""

from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from course_lib import compare
from course_lib.cluster import RankError
from course_lib.collectives import SimulatedGroup, Trace
from course_lib.compression import TopK
from course_lib.experiments import by_step, digits_mlp, train_real, train_simulated
from tests.optimizers import scenarios
from tests.optimizers.scenarios import SCENARIOS, layers, net, ordinary
from tests.optimizers.worlds import assert_all_agree, play, play_real, public
from tests.support import WORLD_SIZES, exhaustive, in_turns

REFUSED_AT_STAGE_3 = {
    "weights_converted_and_swapped_in_place": "0.weight cannot be read here",
    "a_head_on_one_rank_and_a_head_on_none": "out of step: rank 0 .*, while rank 1 begins the forw",
    "layers_in_another_order_on_each_rank": "out of step: .* unit '0', while rank 1 .* unit '1'",
}


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(ranks, kind, name):
    if kind.frees_weights and name in REFUSED_AT_STAGE_3:
        with pytest.raises(RankError, match=REFUSED_AT_STAGE_3[name]):
            play_real(ranks(3), SCENARIOS[name], kind)
        with pytest.raises(RuntimeError, match=REFUSED_AT_STAGE_3[name]):
            play(SCENARIOS[name], kind, "simulated", 3)
    else:
        assert_all_agree(ranks(3), SCENARIOS[name], kind)


@pytest.mark.every_kind
@pytest.mark.parametrize("world_size", WORLD_SIZES)
def test_any_number_of_ranks(ranks, kind, world_size):
    assert_all_agree(ranks(world_size), ordinary, kind)


@pytest.mark.slow
def test_eight_ranks(ranks, kind):
    assert_all_agree(ranks(8), ordinary, kind)


@pytest.mark.parametrize("world_size", [4, *exhaustive(1, 2, 3, 8)])
def test_the_twins_agree_in_float32_under_dropout(ranks, kind, world_size):
    workload = digits_mlp(hidden=13, dropout=0.3, batch_size=4)
    real = ranks(world_size).run(train_real, workload, lambda m: kind.real(m, **kind.keywords), 5)
    simulated = train_simulated(
        workload, lambda m: kind.simulated(m, **kind.keywords), world_size, 5
    )
    compare(by_step(simulated), by_step(real)).check(identical=True)


@pytest.mark.parametrize(("elements", "world_size"), [(3, 4), (7, 3)])
def test_fewer_elements_than_ranks_can_share(ranks, kind, elements, world_size):
    assert_all_agree(ranks(world_size), scenarios.tiny(elements), kind)


@pytest.mark.parametrize("scenario", [scenarios.mixed_dtypes, scenarios.autocast])
def test_bfloat16(ranks, kind, scenario):
    assert_all_agree(ranks(3), scenario, kind, rtol=1e-2, atol=1e-3)  # bfloat16 keeps 8 bits


@pytest.mark.parametrize(
    ("scenario", "world_size"), in_turns([scenarios.tiny(3), ordinary, scenarios.clipping], [4, 1])
)
def test_native_collectives(ranks, kind, scenario, world_size):
    real, real_trace = play_real(ranks(world_size), scenario, kind, collectives="native")
    simulated, trace = play(scenario, kind, "simulated", world_size)
    compare(simulated, real).check()
    assert trace == real_trace


def test_with_no_process_group_it_is_a_world_of_one(kind, monkeypatch):
    monkeypatch.setattr(dist, "get_rank", lambda: 0)  # for the test's own `World`
    real, simulated = (play(scenarios.clipping, kind, side, 1) for side in ("real", "simulated"))
    compare(simulated, real).check(identical=True)


def test_a_subgroup_that_leaves_out_rank_0(ranks, kind):
    def scenario(world):
        scenarios.tiny(7)(world)
        world.optimizer.consolidate_state_dict(recipient_rank=2)

    def job():
        group = dist.new_group([1, 2, 3])
        if dist.get_rank() == 0:
            return None

        def in_group(world):
            world.ranks, world.log = [dist.get_rank(group)], {dist.get_rank(group): []}
            scenario(world)

        logs, trace = play(in_group, kind, "real", 3, process_group=group)
        dist.destroy_process_group(group)
        return logs[0], trace

    twin = SimulatedGroup([1, 2, 3])
    simulated, trace = play(scenario, kind, "simulated", 3, process_group=twin)
    real, traces = zip(*ranks(4).run(job)[1:], strict=True)
    compare(simulated, real).check(identical=True)
    assert trace == Trace.merge(traces) and set(trace.events[0].sent) == {1, 2, 3}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("head", [False, True])
def test_activation_checkpointing_over_shared_weights(ranks, kind, reentrant, head):
    def forward(model, x, rank):
        x = model[0](x)
        for _ in range(3):
            x = checkpoint(model[1], x, use_reentrant=reentrant).tanh()
        return model[2](x) if head else x

    def scenario(world):
        world.build(layers(3 if head else 2)).optimize()
        world.train(forward=forward)

    if kind.depends_on_chunks:  # a gradient that grows after it has left is rounded in two parts
        kind = replace(kind, keywords=kind.keywords | {"compress": TopK(1.0)})
    assert_all_agree(ranks(3), scenario, kind)


def test_reentrant_checkpointing_sends_each_bucket_once(kind):
    def scenario(world, reentrant):
        def forward(model, x, rank):
            x = x.requires_grad_()
            for layer in model:
                x = checkpoint(layer, x, use_reentrant=reentrant)
            return x

        world.build(layers(4)).optimize()
        world.train(forward=forward)

    with mock.patch.object(dist, "get_rank", lambda: 0):  # for the test's own `World`
        nested, plain = (
            play(partial(scenario, reentrant=r), kind, "real", 1) for r in (True, False)
        )
    if kind.frees_weights:  # the first forward pass has no graph, so it gathers at other times
        plain, nested = (
            (logs, [event for event in trace.events if event.operation != "all_gather"])
            for logs, trace in (plain, nested)
        )
    compare(plain, nested).check(identical=True)


@pytest.mark.parametrize("clear", ["optimizer", "nothing"])
def test_training_goes_on_after_backward_raises(ranks, kind, clear):
    def forward(model, x, rank):
        hidden = model[:2](x)
        hidden.register_hook(lambda gradient: 1 / 0)
        return model[2:](hidden)

    def scenario(world):
        world.build(net).optimize()
        with pytest.raises(ZeroDivisionError):  # one rank at a time, as a simulation would stop
            world.backward(0, forward) if world.side == "real" else 1 / 0
        if world.side == "oracle":
            for rank, model in enumerate(world.models):
                with pytest.raises(ZeroDivisionError):
                    (forward(model, world.batch(rank, 0), rank) - 1).square().mean().backward()
        if clear == "optimizer":
            world.optimizer.zero_grad()
        world.train()

    real, _ = play_real(ranks(3), scenario, kind)
    compare(public(play(scenario, kind, "oracle", 3)[0]), public(real)).check()


def test_a_graph_of_the_old_weights_is_refused_on_every_rank(ranks, kind):
    def scenario(world):
        world.build(net).optimize()
        stale = world.models[0](world.batch(0, 0)).sum()
        world.train()
        with pytest.raises(RuntimeError, match="inplace operation"):
            torch.autograd.grad(stale, world.models[0][0].weight)

    play_real(ranks(3), scenario, kind)
