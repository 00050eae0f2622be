"""Loops that are drawn at random give one plain process's weights, under every optimizer."""

import random
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

from course_lib import compare
from course_lib.adacons import AdaCons
from course_lib.compression import TopK
from course_lib.local_sgd import LocalSGD
from tests.optimizers.checkpoints.test_state_dicts import through_a_file
from tests.optimizers.scenarios import net
from tests.optimizers.worlds import play, play_real, public
from tests.support import exhaustive

N, STEPS = 3, 10
EDITS = {
    "divide": lambda params: [p.grad.div_(3) for p in params],
    "through data": lambda params: [p.grad.data.mul_(0.5).add_(0.01) for p in params],
    "all at once": lambda params: torch._foreach_mul_([p.grad for p in params], 1.5),
    "mask": lambda params: [p.grad.mul_(torch.arange(p.shape[-1]) % 3) for p in params],
    "skip a tensor": lambda params: setattr(params[-2], "grad", None),
    "by value": lambda params: nn.utils.clip_grad_value_(params, 0.05),
    "by norm": lambda params: nn.utils.clip_grad_norm_(params, 0.1),
    "by the largest": lambda params: nn.utils.clip_grad_norm_(params, 0.03, torch.inf),
}
CLEARING = ["model", "optimizer", "model, to zeros", "optimizer, to zeros"]


def draw_loop(seed):
    """Plain data, so that a failure's message shows the loop."""
    draw = random.Random(seed)
    scales = draw.random() < 0.5

    def step():
        quiet = [draw.random() < 0.5 for _ in range(draw.randint(1, 3))]
        edits = [] if quiet[-1] else draw.sample(list(EDITS), draw.randint(0, 3))
        return {
            "frozen": draw.random() < 0.25,
            "drops a batch": draw.choice([None, None, *CLEARING]),
            "no_sync": quiet,
            "overflows": scales and draw.random() < 0.2,
            "edits": edits,
            "own clipping": draw.random() < 0.3,
            "clears": draw.choice(CLEARING),
            "resumes": draw.random() < 0.2,
        }

    return scales, [step() for _ in range(STEPS)]


def run_loop(world, seed, same_batch):
    is_plain, (scales, steps) = world.side == "oracle", draw_loop(seed)
    scaler = torch.amp.GradScaler("cpu", 256.0, growth_interval=3, enabled=scales and not is_plain)

    def backward(number, overflows=False):
        losses = []
        for rank, model in zip(world.ranks, world.models, strict=True):
            batches = [0] if same_batch else range(N) if is_plain else [rank]
            x = torch.cat([world.batch(r, number) for r in batches])
            losses.append(
                (model(x) - 1).square().mean() * (torch.inf if overflows and rank == 1 else 1)
            )
        losses = scaler.scale(losses)
        losses[0].backward() if world.side == "real" else world.optimizer.backward(losses)

    def clear(how):
        for owner in world.models if how.startswith("model") or is_plain else [world.optimizer]:
            owner.zero_grad(set_to_none="zeros" not in how)

    world.build(net).optimize()
    for number, step in enumerate(steps):
        optimizer = world.optimizer
        for model in world.models:
            model[2].requires_grad_(not step["frozen"])
        if step["drops a batch"]:
            backward(99)
            clear(step["drops a batch"])
        for micro_batch, quiet in enumerate(step["no_sync"]):
            with optimizer.no_sync() if quiet else nullcontext():
                backward(3 * number + micro_batch, step["overflows"])
        if step["edits"] or step["own clipping"]:
            scaler.unscale_(optimizer)
        for edit in () if step["overflows"] else step["edits"]:
            for model in world.models:
                EDITS[edit]([p for p in model.parameters() if p.grad is not None])
        if step["own clipping"] and not step["overflows"]:
            optimizer.clip_grad_norm_(0.2)
        if not (is_plain and step["overflows"]):
            scaler.step(optimizer)
        scaler.update()
        clear(step["clears"])
        world.note(world.weights())
        if (
            step["resumes"]
            and not is_plain
            and not step["frozen"]
            and "zeros" not in step["clears"]
        ):
            saved = through_a_file(optimizer.state_dict(all_ranks=True))
            world.optimize().load_state_dict(saved)


@pytest.mark.parametrize("seed", [*range(6), *exhaustive(*range(6, 16))])
def test_a_random_loop(ranks, kind, seed):
    if kind.compresses and kind.real is not LocalSGD:  # what is lossy has tests of its own
        kind = replace(kind, keywords=kind.keywords | {"compress": TopK(1.0)})
    # Those that keep each rank's own gradient equal one process only if the batches are the same.
    loop = partial(run_loop, seed=seed, same_batch=kind.real in (LocalSGD, AdaCons))
    real, simulated = play_real(ranks(N), loop, kind)[0], play(loop, kind, "simulated", N)[0]
    compare(simulated, real).check(identical=True)
    report = compare(public(play(loop, kind, "oracle", 1)[0]) * N, public(real))
    assert report, (report, draw_loop(seed))
