"""Which parameters take Muon, when no group says."""

import pytest
import torch
from torch import nn

from course_lib import compare
from course_lib.muon import Muon, SimulatedMuon, hidden_matrices


def holding(**members):
    model = nn.Module()
    for name, member in members.items():
        setattr(model, name, member)
    return model


def bare(*shape):
    return nn.Parameter(torch.randn(shape))


def blocks():
    return nn.Sequential(holding(qkv=nn.Linear(4, 12), down=nn.Linear(6, 4)))


def mlp(*widths):
    return nn.Sequential(*map(nn.Linear, widths, widths[1:]))


IN_BLOCKS = ["blocks.0.qkv", "blocks.0.down"]
MODELS = {
    "an MLP": (lambda: mlp(3, 4, 4, 2), ["0", "1"]),
    "two heads": (
        lambda: holding(blocks=blocks(), a=nn.Linear(4, 6), b=nn.Linear(4, 1)),
        IN_BLOCKS,
    ),
    "a head first": (lambda: holding(out=nn.Linear(4, 9), blocks=blocks()), IN_BLOCKS),
    "a head first, with no blocks": (
        lambda: holding(out=nn.Linear(4, 2), a=nn.Linear(3, 4), b=nn.Linear(4, 4)),
        ["a", "b"],
    ),
    "a square head": (lambda: holding(lm_head=nn.Linear(4, 4), blocks=blocks()), IN_BLOCKS),
    "heads with layers of their own": (
        lambda: holding(blocks=blocks(), heads=nn.ModuleList([mlp(4, 5, 2), mlp(4, 5, 3)])),
        [*IN_BLOCKS, "heads.0.0", "heads.1.0"],
    ),
    "the embedding as the output": (
        lambda: holding(table=nn.Embedding(9, 4), blocks=blocks()),
        IN_BLOCKS,
    ),
    "a class token and positions": (
        lambda: holding(t=bare(1, 1, 4), where=bare(7, 4), blocks=blocks(), fc=nn.Linear(4, 2)),
        IN_BLOCKS,
    ),
    "torch's attention": (
        lambda: holding(a=nn.MultiheadAttention(4, 2), fc=nn.Linear(4, 2)),
        ["a.in_proj_weight", "a.out_proj"],
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_hidden_matrices(name):
    build, expected = MODELS[name]
    model = build()
    names = {p: name.removesuffix(".weight") for name, p in model.named_parameters()}
    assert [names[p] for p in hidden_matrices(model)] == expected


def test_printing_shows_the_choice():
    assert "take Muon\n    0.weight\nParameters that take AdamW\n    0.bias\n" in repr(
        Muon(mlp(3, 4, 2))
    )


def stepped(models, g, **keywords):
    optimizer = SimulatedMuon(models, **keywords)
    for model in models:
        for p, own in zip(model.parameters(), g, strict=True):
            p.grad = own.clone()
    optimizer.step()
    return optimizer


def test_each_expert_of_a_stack_is_a_matrix_but_a_convolution_is_one():
    def step_of(layer, g):
        model = nn.Sequential(layer, nn.Linear(1, 1, bias=False))
        for p in layer.parameters():
            nn.init.zeros_(p)
        stepped([model], [*g, torch.ones(1, 1)])
        return [p.detach() for p in layer.parameters()]

    g = torch.randn(3, 4, 5, generator=torch.Generator().manual_seed(0))
    alone = step_of(holding(a=bare(4, 5), b=bare(4, 5), c=bare(4, 5)), g)
    compare([torch.stack(alone)], step_of(holding(experts=bare(3, 4, 5)), [g])).check()
    (flat,) = step_of(holding(a=bare(3, 20)), [g.flatten(1)])
    compare([flat.view_as(g)], step_of(nn.Conv1d(4, 3, 5, bias=False), [g])).check()


def test_a_released_checkpoint_keeps_its_own_choice():
    def build():
        torch.manual_seed(0)
        experts = nn.Sequential(holding(experts=bare(3, 4, 4)))
        return holding(
            token=bare(1, 2, 4), head=nn.Linear(4, 9, False), blocks=experts, z=bare(4, 4)
        )

    # Then, all took Muon but the last matrix, and a stack was one matrix.
    g, then, now = (
        [torch.randn_like(p) for p in build().parameters()],
        [build()],
        [build(), build()],
    )
    params = list(then[0].parameters())
    groups = [{"params": params[:-1], "muon": True}, {"params": params[-1:], "muon": False}]
    old = stepped(then, g, params=[[group | {"stacks": False} for group in groups]])
    saved = old.state_dict()
    saved["param_groups"] = [saved["param_groups"][0] | {"params": [0, 1, 2, 3], "muon": None}]
    del saved["param_groups"][0]["stacks"]

    now[0].load_state_dict(then[0].state_dict())
    new = SimulatedMuon(now)
    assert new.updates() != old.updates()
    new.load_state_dict(saved)
    assert new.updates() == old.updates()
    for optimizer, models in ((old, then), (new, now)):
        optimizer.zero_grad()
        optimizer.backward([sum(p.sin().sum() for p in model.parameters()) for model in models])
        optimizer.step()
    compare(then[0].state_dict(), now[1].state_dict()).check()
