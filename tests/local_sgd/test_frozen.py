"""A layer that is frozen stays where it is, whatever momentum or residual it had."""

from functools import partial

import pytest
import torch
import torch.distributed as dist

from course_lib import compare
from course_lib.compression import TopK
from course_lib.zero import Zero
from tests.optimizers.kinds import KINDS
from tests.optimizers.scenarios import net
from tests.optimizers.worlds import World, play_real


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"compress": TopK(0.1)},
        {"fragments": 2},
        {"optimizer_class": partial(Zero, optimizer_class=torch.optim.AdamW), "ranks_per_node": 2},
    ],
)
def test_it_stays(keywords):
    world = World(KINDS["diloco"], "simulated", 4).build(net)
    optimizer = world.optimize(**keywords)
    world.train(range(5))
    for model in world.models:
        model[2].requires_grad_(False)
    optimizer.synchronize()
    frozen = [weights["2.weight"] for weights in world.weights()]
    world.train(range(5, 11))
    compare(frozen[:1] * 4, [weights["2.weight"] for weights in world.weights()]).check()


def test_freezing_on_one_rank_alone_is_an_error_on_all(ranks):
    def scenario(world):
        world.build(net).optimize()
        world.models[0][2].requires_grad_(dist.get_rank() != 1)
        with pytest.raises(
            RuntimeError, match=r"2\.weight was frozen on rank 1, but not on rank 0"
        ):
            world.train()

    play_real(ranks(3), scenario, KINDS["diloco"])
