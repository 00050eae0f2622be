"""Autograd never reads a freed weight, by whatever route it comes to one."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from course_lib import compare
from course_lib.zero import Zero
from tests.optimizers.scenarios import net
from tests.optimizers.stage3.test_training import STAGE_2, STAGE_3
from tests.optimizers.worlds import play, play_real, public


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.router = nn.Linear(4, 6), nn.Linear(6, 4), nn.Linear(4, 3)
        self.gain, self.way = nn.Parameter(torch.rand(4)), "plain"

    def forward(self, x):
        y = x + self.down(self.up(x).tanh()) * self.gain
        if self.way == "checkpoint inside":
            self.side = checkpoint(self.router, x, use_reentrant=False)
        elif self.way == "other hooks inside":
            with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
                self.side = self.router(x * self.gain)
        else:
            self.side = self.router(x)
        return SimpleNamespace(y=y)


def through(model, x, call=lambda block, x: block(x).y):
    for block in model:
        x = call(block, x)
    return x + sum(block.side.square().mean() for block in model)


def with_way(way):
    def forward(model, x, rank):
        for block in model:
            block.way = way
        return through(model, x)

    return forward


def hooked_features(model, x, rank):
    seen = []
    hooks = [
        module.register_forward_hook(lambda m, args, _: seen.append(args[0] @ m.weight.T))
        for module in (model[0].up, model[1].down)
    ]
    hooks.append(model[1].register_forward_hook(lambda m, args, _: seen.append(args[0] * m.gain)))
    y = through(model, x)
    for hook in hooks:
        hook.remove()
    return y + sum(feature.square().mean() for feature in seen)


def on_the_cpu(model, x, rank):
    with torch.autograd.graph.save_on_cpu():
        return through(model, x)


def gradient_penalty(model, x, rank):
    y = through(model, x.requires_grad_())
    return y + torch.autograd.grad(y.sum(), x, create_graph=True)[0].square().mean()


ROUTES = {
    "a side loss, and outputs in a plain object": with_way("plain"),
    "checkpoint inside": with_way("checkpoint inside"),
    "other hooks inside": with_way("other hooks inside"),
    "other hooks outside": on_the_cpu,
    "checkpoint outside": lambda model, x, rank: through(
        model, x, lambda block, h: checkpoint(block, h, use_reentrant=False).y
    ),
    "hooked features": hooked_features,
}


def blocks():
    return nn.ModuleList(Block() for _ in range(3))


def assert_as_at_stage_2(cluster, scenario):
    real = play_real(cluster, scenario, STAGE_3)[0]
    compare(play(scenario, STAGE_3, "simulated", 3)[0], real).check(identical=True)
    compare(public(play(scenario, STAGE_2, "simulated", 3)[0]), public(real)).check()


@pytest.mark.parametrize("route", [*ROUTES.values(), gradient_penalty], ids=[*ROUTES, "penalty"])
def test_a_route(ranks, route):
    def scenario(world):
        world.build(blocks).optimize()
        world.train(range(3), forward=route)

    assert_as_at_stage_2(ranks(3), scenario)


@pytest.mark.parametrize("is_first", [False, True])
def test_a_penalty_inside_gathered(ranks, is_first):
    def scenario(world):
        def penalties():
            with world.optimizer.gathered():
                return [sum((p * p).sum() + p.norm() for p in m.parameters()) for m in world.models]

        optimizer = world.build(net).optimize()
        for number in range(3):
            extra = penalties() if is_first else None
            losses = [
                m(world.batch(r, number)).sum()
                for r, m in zip(world.ranks, world.models, strict=True)
            ]
            losses = [a + b for a, b in zip(losses, extra or penalties(), strict=True)]
            losses[0].backward() if world.side == "real" else optimizer.backward(losses)
            world.step()

    assert_as_at_stage_2(ranks(3), scenario)


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad])
def test_a_view_that_a_hook_keeps_is_right_until_the_step_and_then_refused(grad_mode):
    model, kept = net(), []
    expected = model[0].weight.detach().T.clone()
    hook = model[0].register_forward_hook(lambda module, *_: kept.append(module.weight.T))
    optimizer = Zero(model, torch.optim.SGD, stage=3)
    with grad_mode():
        model(torch.ones(4))
    hook.remove()
    assert torch.equal(kept[0], expected)
    optimizer.step()
    with pytest.raises(RuntimeError, match=r"a view of 0\.weight from before the last step"):
        kept[0].sum()


def test_an_activation_that_is_changed_in_place_is_still_noticed():
    model, x = net(), torch.ones(4)
    Zero(model, torch.optim.SGD, stage=3)
    loss = model(x[None]).sum()
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_interrupted_forward_leaves_no_hooks_in_force():
    def interrupt(*_):
        raise KeyboardInterrupt

    model = net()
    model[2].register_forward_hook(interrupt)
    Zero(model, torch.optim.SGD, stage=3)
    with pytest.raises(KeyboardInterrupt):
        model(torch.ones(4))
    assert torch.func.grad(torch.sin)(torch.zeros(())) == 1  # it refuses saved-tensor hooks
