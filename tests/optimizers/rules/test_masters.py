"""Master weights and loss scaling, for every optimizer."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

from course_lib import compare
from course_lib.adacons import SimulatedAdaCons
from course_lib.collectives import Trace
from course_lib.compression import TopK
from course_lib.data_parallel import DataParallelOptimizer, SimulatedDataParallelOptimizer
from course_lib.optimizers import GradScaler
from course_lib.zero import SimulatedZero, Zero, memory_per_rank
from tests.optimizers.checkpoints.test_state_dicts import through_a_file
from tests.optimizers.kinds import ADAMW, Kind
from tests.optimizers.scenarios import Scale, net
from tests.optimizers.worlds import World, play, play_real, public
from tests.support import in_turns

SIXTEEN_BITS = [torch.bfloat16, torch.float16]


def on_both(cluster, scenario, kind):
    real, real_trace = play_real(cluster, scenario, kind)
    simulated, trace = play(scenario, kind, "simulated", cluster.world_size)
    compare(simulated, real).check(identical=True)
    assert trace == real_trace
    return real


@pytest.mark.parametrize("dtype", SIXTEEN_BITS)
def test_it_follows_float32_and_resumes_to_the_bit(ranks, kind, dtype):
    def scenario(world, dtype=dtype, resumes=False):
        for model in world.build(net, torch.bfloat16).models:
            model.to(dtype)
        world.optimize()
        world.train(range(3))
        if resumes:
            saved = through_a_file(world.optimizer.state_dict(all_ranks=True))
            world.optimize().load_state_dict(saved)
        world.train(range(3, 6))

    logs = public(on_both(ranks(3), scenario, kind))
    resumed = public(on_both(ranks(3), partial(scenario, resumes=True), kind))
    compare(logs, resumed).check(identical=True)
    precise = public(play(partial(scenario, dtype=torch.float32), kind, "simulated", 3)[0])
    ours, theirs, start = (
        torch.cat([t.float().flatten() for t in weights.values()])
        for weights in (logs[0][-1], precise[0][-1], precise[0][0])
    )
    assert (ours - theirs).norm() < 0.1 * (theirs - start).norm()


@pytest.mark.parametrize("master_weights", [False, None])
def test_small_updates_add_up_only_with_master_weights(kind, master_weights):
    world = World(kind, "simulated", 2).build(lambda: Scale(4), torch.bfloat16)
    for model in world.models:
        nn.init.constant_(model.weight, 3.0)
    world.optimize(master_weights=master_weights, lr=2e-4)
    for _ in range(100):
        world.optimizer.backward([m(torch.ones(4).bfloat16()).mean() for m in world.models])
        world.optimizer.step()
        world.optimizer.zero_grad()
    assert (world.weights()[0]["weight"] < 3).all() == (master_weights is None)


def test_a_model_that_is_converted_later_gets_master_weights_too():
    for make in (Zero, DataParallelOptimizer):
        model = nn.Linear(1, 1, bias=False)
        nn.init.ones_(model.weight)
        optimizer = make(model, torch.optim.SGD, lr=1 / 1024)
        model.bfloat16()
        for _ in range(128):
            model.zero_grad()
            model.weight.sum().backward()
            optimizer.step()
        assert model.weight.item() == 0.875


@pytest.mark.parametrize("quiet", ["none", "all but the last", "every other"])
def test_micro_batches_add_up_in_float32(kind, quiet):
    if kind.compresses and "schedule" not in kind.keywords:
        kind = replace(kind, keywords=kind.keywords | {"compress": TopK(1.0)})
    world = World(kind, "simulated", 2).build(lambda: Scale(2), torch.bfloat16)
    optimizer, terms = world.optimize(), [256] + [1] * 16  # in bfloat16, 256 + 1 is 256
    for number, term in enumerate(terms):
        is_quiet = {"none": False, "all but the last": number < 16, "every other": number % 2}[
            quiet
        ]
        with optimizer.no_sync() if is_quiet else nullcontext():
            optimizer.backward([model(torch.full([2], term)).sum() for model in world.models])
    assert (
        optimizer.full_gradient([model.weight for model in world.models])[0].tolist() == [272] * 2
    )


@pytest.mark.parametrize("dtype", SIXTEEN_BITS)
def test_param_dtype_makes_rank_0s_float32_values_the_masters(ranks, kind, dtype):
    def scenario(world):
        world.build(lambda: nn.Sequential(*net(), nn.BatchNorm1d(3)), torch.float32)
        torch.manual_seed(0)
        expected = dict(enumerate(p.detach() for p in net().parameters()))
        saved = world.optimize(param_dtype=dtype).state_dict(all_ranks=True)
        masters = saved.get("ranks", [saved])[0]["master_weights"]
        compare(expected, {index: masters[index] for index in expected}).check(identical=True)
        weights = world.weights()[-1]
        assert weights["5.running_var"].dtype == dtype
        compare(expected[0].to(dtype), weights["0.weight"]).check(identical=True)
        world.train()

    on_both(ranks(3), scenario, kind)


def test_param_dtype_converts_a_group_that_is_added_and_must_have_16_bits():
    model = nn.Sequential(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="param_dtype must be"):
        Zero(model, torch.optim.SGD, param_dtype=torch.float32)
    optimizer = Zero(model, torch.optim.SGD, param_dtype=torch.bfloat16)
    before = model.append(nn.Linear(2, 2))[1].weight.detach().clone()
    optimizer.add_param_group({"params": model[1].parameters()})
    assert model[1].weight.dtype == torch.bfloat16
    assert torch.equal(optimizer.state_dict()["master_weights"][2], before)


def test_the_masters_are_stepped_as_float32_weights_would_be_with_the_same_gradients(ranks, kind):
    def scenario(world, dtype):
        for model in world.build(net, torch.bfloat16).models:
            model.to(dtype)
        world.optimize(**({"schedule": 100} if "schedule" in kind.keywords else {}))
        for number in range(4):
            for model in world.models:
                for p in model.parameters():
                    values = torch.arange(p.numel()).sub(number).view(p.shape) / 8
                    p.grad = values.to(dtype)
            world.step()

    if "AdaCons" in kind.real.__name__ or (kind.compresses and "schedule" not in kind.keywords):
        pytest.skip("its aggregate is rounded to 16 bits, so the gradients are not the same")
    narrow = public(on_both(ranks(3), partial(scenario, dtype=torch.bfloat16), kind))
    wide = public(play(partial(scenario, dtype=torch.float32), kind, "simulated", 3)[0])
    rounded = {name: values.bfloat16() for name, values in wide[0][-1].items()}
    compare(rounded, narrow[0][-1]).check(identical=True)


def test_a_weight_that_is_set_by_hand_wins_over_its_master(kind):
    world = World(kind, "simulated", 2).build(net, torch.bfloat16)
    world.optimize(lr=1e-6)
    world.train(range(2))
    with world.whole():
        for model in world.models:
            nn.init.constant_(model[0].bias, 5.0)
    world.train(range(2))
    assert world.weights()[0]["0.bias"].min() >= 5


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_the_bytes_held_are_those_of_the_papers_table(stage):
    twins = (
        (Zero, SimulatedZero) if stage else (DataParallelOptimizer, SimulatedDataParallelOptimizer)
    )
    kind = Kind(*twins, ADAMW | ({"stage": stage} if stage else {}))
    world = World(kind, "simulated", 4)
    world.build(lambda: nn.Sequential(*(nn.Linear(128, 128) for _ in range(4))), torch.bfloat16)
    world.optimize()
    world.train(range(1), width=128)
    with Trace() as trace:
        world.backward(1, width=128)
        held = world.optimizer.memory()
        world.optimizer.step()
    psi = 4 * 128 * 129
    assert held == [pytest.approx(memory_per_rank(psi, 4, stage), rel=1e-3)] * 4
    assert trace.total_bytes == pytest.approx((2.75 if stage == 3 else 2) * 2 * psi * 3, rel=1e-2)


@pytest.mark.parametrize("make", [SimulatedZero, SimulatedDataParallelOptimizer])
def test_gradients_are_added_in_float32(make):
    models = [nn.Linear(1, 1, bias=False).bfloat16() for _ in range(8)]
    optimizer = make(models, torch.optim.SGD)
    # In bfloat16, 256 + 1 is 256, and so the seven ones would be lost.
    x = torch.tensor([256] + [1] * 7).bfloat16()
    optimizer.backward([model(own[None]).sum() for model, own in zip(models, x, strict=True)])
    assert optimizer.clip_grad_norm_(100)[0] == torch.tensor(263 / 8).bfloat16()


def train_scaled(world, dtype, scale, overflows_at=None, clip=True):
    world.build(net, dtype).optimize()
    scaler = GradScaler("cpu", scale, growth_interval=3, enabled=scale > 1)
    for number in range(5):
        if scale == 1 and number == overflows_at:
            continue
        losses = [
            (model(world.batch(rank, number)) - 1).float().square().mean()
            * (torch.inf if (rank, number) == (1, overflows_at) else 1)
            for rank, model in zip(world.ranks, world.models, strict=True)
        ]
        scaled = scaler.scale(losses)
        scaled[0].backward() if world.side == "real" else world.optimizer.backward(scaled)
        if clip:
            scaler.unscale_(world.optimizer)
            world.optimizer.clip_grad_norm_(0.5)
        scaler.step(world.optimizer)
        scaler.update()
        world.optimizer.zero_grad()
    world.record()
    world.note([scaler.get_scale()] * len(world.ranks))


@pytest.mark.parametrize(("dtype", "clip"), in_turns([torch.float32, torch.float16], [False, True]))
def test_an_overflow_on_one_rank_makes_every_rank_skip(ranks, kind, dtype, clip):
    scenario = partial(train_scaled, dtype=dtype, overflows_at=1, clip=clip)
    logs = public(on_both(ranks(3), partial(scenario, scale=256.0), kind))
    assert [scale for _, scale in logs] == [256] * 3  # halved, and after three good steps doubled
    without = public(play(partial(scenario, scale=1), kind, "simulated", 3)[0])
    tolerance = {"rtol": 2e-3, "atol": 2e-3} if dtype == torch.float16 else {}
    compare([w for w, _ in without], [w for w, _ in logs], **tolerance).check()


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_scaling_rescues_a_gradient_that_float16_cannot_hold(stage):
    def moved(scale):
        models = [nn.Linear(1, 1, bias=False).half() for _ in range(2)]
        nn.init.zeros_(models[0].weight)
        optimizer = SimulatedZero(models, torch.optim.SGD, stage, lr=2.0**30)
        scaler = GradScaler("cpu", scale)
        optimizer.backward(scaler.scale([m(torch.ones(1).half()).float() / 2**30 for m in models]))
        scaler.step(optimizer)
        optimizer.close()
        return models[0].weight.item()

    assert (moved(1.0), moved(2.0**16)) == (0, -1)


@pytest.mark.parametrize("make", [SimulatedAdaCons, SimulatedDataParallelOptimizer, SimulatedZero])
def test_small_gradients_survive_unscaling_and_torchs_clipping(make):
    models = [nn.Linear(2, 1, bias=False).half() for _ in range(2)]
    nn.init.zeros_(models[0].weight)
    optimizer, scaler = make(models, torch.optim.Adam, lr=1.0, eps=1e-20), GradScaler("cpu")
    x = torch.tensor([2.0**-9, 2.0**-19]).half()
    optimizer.backward(scaler.scale([model(x).float().sum() / 2**10 for model in models]))
    scaler.unscale_(optimizer)
    norms = [nn.utils.clip_grad_norm_(model.parameters(), 1e-6).item() for model in models]
    scaler.step(optimizer)
    assert norms == pytest.approx([2.0**-19] * 2, rel=1e-3)
    assert models[1].weight.tolist() == [[-1, -1]]


def test_the_scaler_takes_a_plain_optimizer_too():
    model, scaler = nn.Linear(1, 1, bias=False), GradScaler("cpu")
    nn.init.zeros_(model.weight)
    scaler.scale(model(torch.ones(1))).backward()
    scaler.step(torch.optim.SGD(model.parameters(), lr=1.0))
    assert model.weight.item() == -1
