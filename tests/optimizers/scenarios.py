"""Ways in which people train. Every optimizer must follow its oracle through each of them."""

import math
from contextlib import nullcontext

import torch
from torch import nn

SCENARIOS = {}


def scenario(fn):
    SCENARIOS[fn.__name__] = fn
    return fn


def net():
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 3))


def layers(count):
    return lambda: nn.ModuleList(nn.Linear(4, 4) for _ in range(count))


class Scale(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(shape))

    def forward(self, x):
        return x * self.weight


@scenario
def ordinary(world):
    world.build(net).optimize()
    world.record()
    world.train(range(6))


@scenario
def frozen_layer_and_frozen_group(world):
    for model in world.build(net).models:
        model[0].requires_grad_(False)
        model[2].bias.requires_grad_(False)
    world.optimize(lambda m: [{"params": m[0].parameters()}, {"params": m[2:].parameters()}])
    before = world.weights()[0]["0.weight"]
    world.train()
    assert torch.equal(before, world.weights()[0]["0.weight"])


@scenario
def frozen_later(world):
    world.build(net).optimize()
    world.train(range(2))
    for model in world.models:
        model[4].requires_grad_(False)
    world.train(range(2, 5))


@scenario
def layers_unfrozen_one_by_one(world):
    for model in world.build(net).models:
        model[:4].requires_grad_(False)
    world.optimize()
    world.train(range(3))  # which ends in the middle of a round of local SGD
    for layer, steps in ((2, range(3, 6)), (0, range(6, 8))):
        for model in world.models:
            model[layer].requires_grad_(True)
        world.train(steps)


@scenario
def a_new_head_in_a_new_group(world):
    def add_head(model, rank):
        torch.manual_seed(rank)
        model.append(nn.Linear(3, 2).to(world.device, torch.float64))
        return {"params": list(model[5].parameters()), "lr": 0.02}

    world.build(net).optimize()
    world.train(range(3))
    world.add_group(add_head)
    world.record()
    for number in range(3, 6):
        world.backward(number)
        world.note(world.each(world.optimizer.clip_grad_norm_(0.1)))
        world.step()


@scenario
def weights_converted_and_swapped_in_place(world):
    world.build(net, torch.float32).optimize()
    for model in world.models:
        model.double()
    world.train(range(3))
    for model in world.models:
        model[0].weight.data = model[0].weight.detach() / 2  # as when averaged weights are put in
    world.train(range(3, 6))


@scenario
def a_head_on_one_rank_and_a_head_on_none(world):
    def forward(model, x, rank):
        return model[1](model[0](x)) if rank == 1 else model[0](x)

    world.build(layers(3)).optimize()
    before = world.weights()[0]["2.weight"]
    world.train(forward=forward)
    assert torch.allclose(before, world.weights()[0]["2.weight"], rtol=1e-14, atol=0)


@scenario
def a_head_that_is_used_now_and_then(world):
    world.build(layers(2)).optimize()
    for number, head in enumerate([0, 1, 0, 0, 1, 1]):
        world.train([number], forward=lambda model, x, rank, head=head: model[head](x))


@scenario
def layers_in_another_order_on_each_rank(world):
    def forward(model, x, rank):
        for place in range(4):
            x = model[(place + rank) % 4](x).tanh()
        return x

    world.build(layers(4)).optimize()
    world.train(forward=forward)


@scenario
def tied_scalar_and_empty_parameters(world):
    def build():
        model = nn.Sequential(nn.Linear(4, 4), Scale(), nn.Tanh(), nn.Linear(4, 4))
        model[3].weight = model[0].weight
        model.empty = nn.Parameter(torch.zeros(0))
        return model

    world.build(build).optimize()
    world.train()
    assert all(model[3].weight is model[0].weight for model in world.models)


@scenario
def groups_with_their_own_settings(world):
    def groups(model):
        biases = {"params": [model[4].bias, model[0].bias], "lr": 0.2, "weight_decay": 0.0}
        return [biases, {"params": [model[0].weight, model[4].weight], "weight_decay": 0.3}]

    world.build(net).optimize(groups)  # the middle layer is in neither
    world.train()


@scenario
def channels_last(world):
    def build():
        convolve = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        return nn.Sequential(nn.Unflatten(1, (2, 3, 3)), convolve)

    world.build(build).optimize()
    world.train(width=18)
    assert not world.models[0][1].weight.is_contiguous()


def _accumulate(world, quiet, clear):
    world.build(net).optimize()
    for step in range(3):
        for number in range(3):
            with world.optimizer.no_sync() if number in quiet else nullcontext():
                world.backward(3 * step + number)
        world.optimizer.step()
        for owner in world.models if clear == "model" else [world.optimizer]:
            owner.zero_grad()
        world.record()


@scenario
def three_backward_passes(world):
    _accumulate(world, quiet=(), clear="model")


@scenario
def three_backward_passes_with_no_sync(world):
    _accumulate(world, quiet=(0, 1), clear="optimizer")


@scenario
def only_the_first_backward_pass_syncs(world):
    _accumulate(world, quiet=(1, 2), clear="optimizer")


@scenario
def no_backward_pass_syncs(world):
    _accumulate(world, quiet=(0, 1, 2), clear="model")


@scenario
def a_discarded_backward_pass(world):
    world.build(net).optimize()
    world.backward(9)
    world.optimizer.clip_grad_norm_(1.0)
    world.optimizer.zero_grad()
    world.step()  # with no gradient at all
    world.train()


@scenario
def gradients_that_are_never_cleared(world):
    world.build(net).optimize()
    for number in range(4):
        world.backward(number)
        world.optimizer.step()
        world.record()


@scenario
def gradients_set_by_hand(world):
    world.build(net).optimize()
    for number in range(4):
        for rank, model in zip(world.ranks, world.models, strict=True):
            for p in model.parameters():
                p.grad = world.batch(rank, number, p.numel())[0].view(p.shape).clone()
        world.step()


@scenario
def a_second_optimizer(world):
    earlier = world.build(net).optimize()
    world.train(range(2))
    world.optimize()
    world.train(range(2, 5))
    del earlier  # only now, so that it is the newer one that closed it


@scenario
def clipping(world):
    world.build(net).optimize()
    for number, limit in enumerate([(0.1,), (0.01, math.inf), (1e9,), (0.2, 1), (0.1, 2)]):
        with world.optimizer.no_sync() if number == 4 else nullcontext():
            world.backward(number)
        world.note(world.each(world.optimizer.clip_grad_norm_(*limit)))
        world.note(world.each(world.optimizer.clip_grad_norm_(1e9, *limit[1:])))
        world.step()


@scenario
def closures(world):
    world.build(net).optimize()
    for number in range(4):

        def closure(number=number):
            world.optimizer.zero_grad()
            world.backward(number)
            return "the loss"

        assert world.optimizer.step(closure) == "the loss"
        world.record()


@scenario
def a_scheduler(world):
    optimizer = world.build(net).optimize()
    schedulers = [
        torch.optim.lr_scheduler.StepLR(each, 2, gamma=0.3)
        for each in getattr(optimizer, "optimizers", [optimizer])
    ]
    for number in range(6):
        world.train([number])
        for scheduler in schedulers:
            scheduler.step()


def _batch_norm(world, **keywords):
    world.build(lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2)))
    for rank, model in zip(world.ranks, world.models, strict=True):
        model[0].running_mean += rank
        model[0].num_batches_tracked += rank
    world.optimize(**keywords)
    world.record()
    world.train()


@scenario
def buffers(world):
    _batch_norm(world)


@scenario
def buffers_left_alone(world):
    _batch_norm(world, broadcast_buffers=False)


def tiny(elements):
    def run(world):
        world.build(lambda: Scale(elements)).optimize()
        for number in range(4):
            world.backward(number, width=elements)
            world.note(world.each(world.optimizer.clip_grad_norm_(0.5)))
            world.step()
        if world.side != "oracle":
            world.optimizer.load_state_dict(world.optimizer.state_dict(all_ranks=True))
        world.train(range(4, 6), width=elements)

    return run


def mixed_dtypes(world):
    def forward(model, x, rank):
        return model[2](model[1](model[0](x).bfloat16()).float())

    for model in world.build(layers(3), torch.float32).models:
        model[1].bfloat16()
    world.optimize(**({} if world.side == "oracle" else {"master_weights": False}))  # it has none
    world.train(forward=forward)
    assert [layer.weight.dtype.itemsize for layer in world.models[0]] == [4, 2, 4]


def autocast(world):
    def forward(model, x, rank):
        with torch.autocast(x.device.type, torch.bfloat16):
            return model(x).float()

    world.build(net, torch.float32).optimize()
    world.train(forward=forward)
