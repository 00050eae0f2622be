"""Mistakes get a clear error on every rank, and leave none of them waiting."""

import copy
import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn

from course_lib import compare
from course_lib.optimizers import check_same_model
from tests.optimizers.scenarios import net
from tests.optimizers.worlds import World, play, play_real


@pytest.fixture
def on_both(ranks, kind):
    def run(scenario):
        play_real(ranks(3), scenario, kind)
        play(scenario, kind, "simulated", 3)

    return run


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.__setitem__(4, nn.Linear(4, 2).double()), r"4.weight is float64 \(3, 4\)"),
        (lambda m: m.append(nn.Linear(3, 3)), "5.weight is missing on rank 0"),
        (lambda m: m[0].float(), "float32"),
        (lambda m: m[2].requires_grad_(False), "frozen on rank 2"),
        (lambda m: m.register_buffer("count", torch.zeros(2)), "count is missing"),
    ],
)
def test_models_that_differ(on_both, change, message):
    def scenario(world):
        world.build(net)
        if 2 in world.ranks:
            change(world.models[-1])
        with pytest.raises(ValueError, match=message):
            world.optimize()

    on_both(scenario)


def test_settings_out_of_range(on_both, kind):
    def scenario(world):
        earlier = world.build(net).optimize()
        for wrong in ((-1.0,), (float("nan"),), (1.0, 0)):
            with pytest.raises(ValueError, match="must be"):
                earlier.clip_grad_norm_(*wrong)
        for wrong in (kind.out_of_range, {"lr": -1.0}, {"collectives": "fast"}):
            with pytest.raises(ValueError):
                world.optimize(**wrong)
        if kind.frees_weights:  # it had to give the model back before another could be built
            with pytest.raises(RuntimeError, match="closed: a newer one was built on its model"):
                earlier.step()
            world.optimize()
        world.train()  # the earlier optimizer is still open

    on_both(scenario)


@pytest.mark.parametrize(("lr", "message"), [(-1.0, "-1.0"), (0.5, "lr is .* 0.5 on rank 1")])
def test_a_setting_that_is_wrong_on_one_rank(ranks, kind, lr, message):
    def scenario(world):
        with pytest.raises(ValueError, match=message):
            world.build(net).optimize(**({"lr": lr} if world.ranks == [1] else {}))

    play_real(ranks(3), scenario, kind)


def test_a_sparse_gradient_on_one_rank(on_both):
    def forward(model, x, rank):
        model.sparse = rank == 1
        return model(torch.tensor([0, 2]))

    def scenario(world):
        world.build(lambda: nn.Embedding(5, 4)).optimize()
        with pytest.raises(RuntimeError, match="rank 1, weight has a sparse gradient"):
            world.train(forward=forward)
        world.optimizer.zero_grad()
        world.train(forward=lambda model, x, rank: forward(model, x, 0))

    on_both(scenario)


def test_unfreezing_on_one_rank_alone(on_both, kind):
    message = r"0\.weight was unfrozen on rank 1, but not on rank 0"
    if kind.frees_weights:
        message = "rank 1 begins the backward pass of the unit '0'"

    def scenario(world):
        for model in world.build(net).models:
            model[0].requires_grad_(False)
        world.optimize()
        if 1 in world.ranks:
            world.models[world.ranks.index(1)][0].requires_grad_(True)
        with pytest.raises(RuntimeError, match=message):
            world.train()

    on_both(scenario)


def test_a_group_that_cannot_be_added_changes_nothing(ranks, kind):
    def scenario(world, attempt):
        world.build(net).optimize(lambda model: model[4].parameters())
        world.train(range(1))
        wrong = {
            "more than one parameter group": lambda model, rank: {"params": [model[4].bias]},
            "must be a dict": lambda model, rank: model[0].bias,
            "lr is .* 0.5 on rank 2": lambda m, rank: {"params": [m[0].bias], "lr": rank // 2 / 2},
            "tensor 0 is 0.bias.* 2.bias": lambda m, rank: {"params": [m[2 * (rank % 2)].bias]},
        }
        for message, group in wrong.items() if attempt else ():
            with pytest.raises((ValueError, TypeError), match=message):
                world.add_group(group)
        world.train(range(1, 4))

    expected, _ = play(lambda world: scenario(world, False), kind, "simulated", 3)
    simulated, _ = play(lambda world: scenario(world, True), kind, "simulated", 3)
    real, _ = play_real(ranks(3), lambda world: scenario(world, True), kind)
    compare([expected] * 2, [simulated, real]).check(identical=True)


@pytest.mark.parametrize("how", ["close", "replace", "delete"])
def test_a_closed_optimizer_leaves_a_plain_model(on_both, kind, how):
    def scenario(world):
        earlier = world.build(net).optimize()
        world.train()
        if how == "delete":
            gc.disable()  # ranks collect garbage at different times, so it must not take that
            del earlier, world.optimizer
            gc.enable()
            if kind.frees_weights:  # it has the only weights, so the model keeps it alive
                return world.models[0](world.batch(0, 0)).sum().item()
        else:
            (earlier if how == "close" else world.optimize()).close()
            with pytest.raises(RuntimeError, match="is closed"):
                earlier.step()
        if 0 in world.ranks:  # alone, so any message would hang
            model, plain = world.models[0], copy.deepcopy(world.models[0])
            assert not any(p._post_accumulate_grad_hooks for p in model.parameters())
            for each in (model, plain):
                each(world.batch(0, 0)).sum().backward()
            compare(*([p.grad for p in m.parameters()] for m in (plain, model))).check(True)

    on_both(scenario)


@pytest.mark.parametrize("quiet", [False, True], ids=["sync", "no_sync"])
def test_an_inf_on_one_rank_under_grad_scaler(ranks, kind, quiet):
    def job():
        world = World(kind, "real", 3).build(net, torch.float32)
        optimizer, model, scaler = world.optimize(), world.models[0], torch.amp.GradScaler("cpu")
        for number in range(3):
            loss = model(world.batch(dist.get_rank(), number)).square().mean()
            loss = scaler.scale(loss * (torch.inf if (dist.get_rank(), number) == (1, 1) else 1))
            with optimizer.no_sync() if quiet else torch.enable_grad():
                loss.backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return scaler.get_scale(), all(w.isfinite().all() for w in world.weights()[0].values())

    assert ranks(3).run(job) == [(2.0**15, True)] * 3


def test_a_ddp_model_is_refused(ranks, kind):
    """It is inside another module here, which even AdaCons cannot take."""

    def job():
        with pytest.raises(TypeError, match="not wrapped"):
            kind.real(nn.Sequential(nn.parallel.DistributedDataParallel(net())), **kind.keywords)

    ranks(2).run(job)


def test_slips_in_the_arguments(kind):
    model = net()
    with pytest.raises(TypeError, match="the model itself"):
        kind.real(model.parameters(), **kind.keywords)
    with pytest.raises(ValueError, match="twice"), pytest.warns(UserWarning):
        kind.real(model, params=[model[0].bias] * 2, **kind.keywords)
    with pytest.raises(ValueError, match="lazy"):
        kind.real(nn.LazyLinear(3), **kind.keywords)
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(kind.real(model, **kind.keywords))
    with pytest.raises(TypeError, match="a model for each rank"):
        kind.simulated(model, **kind.keywords)
    with pytest.raises(ValueError, match="share a parameter"):
        kind.simulated([model] * 2, **kind.keywords)
    with pytest.raises(ValueError, match="each of 2 ranks, but has 1"):
        kind.simulated([model, net()], **kind.keywords).backward([torch.zeros(())])


@pytest.mark.parametrize("name", ["weight", "running_var"])
def test_check_same_model_names_the_tensor_and_the_rank(ranks, name):
    def build(rank):
        model = nn.BatchNorm1d(3)
        getattr(model, name).data[1] += 1e-6 * (rank == 2)
        return model

    def job(model):
        with pytest.raises(ValueError, match=f"{name} is .* on rank 2"):
            check_same_model(model)
        if name == "running_var":
            check_same_model(model, buffers=False)

    ranks(3).run(lambda: job(build(dist.get_rank())))
    job([build(rank) for rank in range(3)])
    check_same_model([build(0), build(1)])
