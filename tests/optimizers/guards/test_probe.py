"""`Zero` refuses an inner optimizer for what it does, whatever it is called."""

import pytest
import torch
from torch import nn, optim

from course_lib.collectives import real
from course_lib.optimizers.guards.probe import find_need
from course_lib.zero import SimulatedZero, Zero

ELEMENT_WISE = ["Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "ASGD", "NAdam", "RAdam"]
ELEMENT_WISE += ["RMSprop", "Rprop", "SGD"]


def home_made(direction, name="Mine"):
    """An optimizer class that steps along `direction(p, all_params)`."""

    def __init__(self, params, lr=0.01):
        optim.Optimizer.__init__(self, params, {"lr": lr})

    def step(self):
        for group in self.param_groups:
            used = [p for p in group["params"] if p.grad is not None]
            for p, d in [(p, direction(p, used)) for p in used]:
                p.data -= group["lr"] * d

    return type(name, (optim.Optimizer,), {"__init__": __init__, "step": step})


def projected(p, _):
    """As AdamP does, it acts only on a gradient that is nearly at right angles to the weights."""
    is_square = p.dim() > 1 and torch.cosine_similarity(p, p.grad).abs().max() < 0.01
    return p.grad.sign() * (0.5 if is_square else 1)


FAILS_WHEN_TINY = home_made(lambda p, _: p.grad.view(-1, 5).view(p.shape))
BY_NORM = home_made(lambda p, _: p.grad * p.norm() / p.grad.norm())
BY_WHOLE_NORM = home_made(lambda p, used: p.grad / sum(q.grad.square().sum() for q in used).sqrt())


@pytest.mark.parametrize(
    ("inner", "need"),
    [
        *((getattr(optim, name), None) for name in ELEMENT_WISE),
        (home_made(lambda p, _: p.grad.sign(), name="Lamb"), None),
        (home_made(lambda p, _: p.grad + torch.randn_like(p)), "unknown"),
        (FAILS_WHEN_TINY, "unknown"),
        (optim.Adafactor, "whole tensors"),
        (optim.Muon, "whole tensors"),
        (BY_NORM, "whole tensors"),
        (home_made(projected), "whole tensors"),
        (home_made(lambda p, _: p.grad + (p.dim() > 1) * p), "whole tensors"),
        (BY_WHOLE_NORM, "all tensors"),
    ],
)
@pytest.mark.parametrize("keywords", [{}, {"lr": 1e-12}])
def test_what_an_optimizer_needs(inner, need, keywords):
    random_state = torch.get_rng_state()
    assert find_need(inner, keywords, {}, torch.device("cpu")) == need
    assert torch.equal(random_state, torch.get_rng_state())


def test_the_refusal_says_what_would_work():
    replicas = [nn.Linear(3, 3) for _ in range(2)]
    with pytest.raises(ValueError, match=r'Mine does not work element by element.*"tensor"'):
        SimulatedZero(replicas, BY_NORM)
    SimulatedZero(replicas, BY_NORM, partition="tensor")
    with pytest.raises(ValueError, match=r"depends on the others.*DataParallelOptimizer"):
        SimulatedZero(replicas, BY_WHOLE_NORM, partition="tensor")


def test_what_cannot_be_tried_is_refused_until_its_class_vouches_for_it():
    replicas = [nn.Linear(5, 2, bias=False) for _ in range(2)]
    with pytest.raises(ValueError, match=r"Mine fails on two tiny matrices.*shardable = True"):
        SimulatedZero(replicas, FAILS_WHEN_TINY)
    optimizer = SimulatedZero(replicas, type("Sure", (FAILS_WHEN_TINY,), {"shardable": True}), lr=1)
    before = replicas[1].weight.detach().clone()
    optimizer.backward([replica(torch.ones(5)).sum() for replica in replicas])
    optimizer.step()
    assert torch.equal(replicas[1].weight, before - 1)


def test_a_wrong_setting_keeps_its_own_error():
    with pytest.raises(TypeError, match="unexpected keyword argument 'rate'"):
        Zero(nn.Linear(3, 3), optim.SGD, rate=0.1)


def test_one_rank_that_cuts_nothing_is_only_warned():
    with pytest.warns(UserWarning, match="will be refused on more ranks"):
        Zero(nn.Linear(3, 3), BY_NORM)
    with pytest.raises(ValueError, match="element by element"):
        Zero(nn.Linear(300, 300), BY_NORM)  # it is stepped in pieces that fit the cache


def test_an_optimizer_that_communicates_by_itself_can_say_so(ranks):
    def by_global_norm(p, used):
        return p.grad / real.all_reduce(sum(q.grad.square().sum() for q in used)).sqrt()

    def job():
        model = nn.Linear(3, 1, bias=False)
        nn.init.zeros_(model.weight)
        inner = type("Global", (home_made(by_global_norm),), {"shardable": True})
        optimizer = Zero(model, inner, lr=7.0)
        model(torch.tensor([2.0, 3.0, 6.0])).backward()
        optimizer.step()
        return model.weight.flatten().tolist()

    assert ranks(3).run(job) == [pytest.approx([-2, -3, -6])] * 3
