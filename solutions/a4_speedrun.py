"""The reference solution of assignment 4: the speedrun."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

ASSIGNMENT = 4  # the checks know the file by this line


class Settings(NamedTuple):
    h: int  # local steps in a round
    rounds: int  # by which the learning rate has fallen to almost nothing
    lr: float
    beta1: float
    outer_momentum: float  # 0 just averages the weights
    message: torch.dtype


# The first two give two of the scores to beat, and a4_zero_adam.py gives the other.
METHODS = {
    "local Adam": Settings(8, 24, 0.008, 0.9, 0.0, torch.float32),
    "DiLoCo": Settings(12, 13, 0.006, 0.7, 0.6, torch.float32),
    "DiLoCo in 16 bits": Settings(10, 15, 0.007, 0.7, 0.6, torch.float16),
}
SETTINGS = METHODS["DiLoCo in 16 bits"]
BATCH, BETA2 = 32, 0.95


class Trainer:
    """DiLoCo. To fit, the inner Adam keeps 16-bit state, and the outer optimizer is sharded."""

    def __init__(self, model: nn.Sequential, batch: Callable[[int], tuple[Tensor, Tensor]]) -> None:
        self.model, self.batch, self.t = model, batch, 0
        self.params = list(model.parameters())
        self.w = nn.utils.parameters_to_vector(self.params).detach()
        nn.utils.vector_to_parameters(self.w, self.params)  # now they are views of w
        self.m = [torch.zeros_like(p, dtype=torch.bfloat16) for p in self.params]
        self.v = [torch.zeros_like(p, dtype=torch.bfloat16) for p in self.params]
        # The model's size is a multiple of four, so the shards need no padding.
        self.agreed = self.w.chunk(dist.get_world_size())[dist.get_rank()].clone()
        self.momentum = torch.zeros_like(self.agreed)

    def step(self) -> None:
        """One round, since the ranks' models are at their best just after a sync."""
        for _ in range(SETTINGS.h):
            x, y = self.batch(BATCH)
            nn.functional.mse_loss(self.model(x), y).backward()
            self.inner_step()
        self.sync()

    @torch.no_grad()
    def inner_step(self) -> None:
        self.t += 1
        t, beta1, left = self.t, SETTINGS.beta1, 1 - self.t / (SETTINGS.h * SETTINGS.rounds)
        lr = SETTINGS.lr * min(1, t / 5, max(0.1, 2 * left))
        for p, m, v in zip(self.params, self.m, self.v, strict=True):
            assert p.grad is not None
            g, p.grad = p.grad.bfloat16(), None
            m.lerp_(g, 1 - beta1)
            v.lerp_(g.square_(), 1 - BETA2)
            p.addcdiv_(m, v.sqrt().add_(1e-8), value=-lr * (1 - BETA2**t) ** 0.5 / (1 - beta1**t))

    def sync(self) -> None:
        N, beta = dist.get_world_size(), SETTINGS.outer_momentum
        message = self.w.to(SETTINGS.message)
        total = torch.empty_like(self.agreed, dtype=SETTINGS.message)
        dist.reduce_scatter(total, list(message.chunk(N)))
        outer_gradient = self.agreed - total.float() / N
        self.momentum.mul_(beta).add_(outer_gradient)
        self.agreed -= outer_gradient + beta * self.momentum
        dist.all_gather(list(message.chunk(N)), self.agreed.to(SETTINGS.message))
        self.w.copy_(message)


def main() -> None:
    """Train until every rank reaches the loss. Nothing is counted or limited here."""
    from course_lib.assignments.speedrun_job import STEPS, TARGET, Job

    dist.init_process_group("gloo")
    job = Job(seed=0, rank=dist.get_rank())
    model = job.model()
    trainer = Trainer(model, job.batch)
    for step in range(1, STEPS + 1):
        trainer.step()
        worst = torch.tensor(job.held_out_loss(list(model.parameters())))
        dist.all_reduce(worst, dist.ReduceOp.MAX)
        if dist.get_rank() == 0 and (step % 10 == 0 or worst <= TARGET):
            print(f"After step {step}, the worst rank's held-out loss is {worst:.3f}.")
        if worst <= TARGET:
            break
    dist.destroy_process_group()


if __name__ == "__main__":
    main()


# The answers to the handout's written questions go between the quotes.
ANSWER_1 = """
It is DiLoCo: ten local Adam steps, and then one outer step with Nesterov momentum on the mean of
the ranks' changes, sent in float16. The weights take 4Ψ bytes, the gradients 4Ψ, Adam's m and v in
bfloat16 4Ψ, and a shard each of the agreed weights and the outer momentum 2Ψ. That leaves 2Ψ, and
the activations fit because they are freed as the gradients arrive.
"""
ANSWER_2 = """
Each of the three scores to beat is one step from the last, and so the table is theirs. Going from
ZeRO to local Adam trades syncs for more local steps. The outer momentum then cuts the steps and
the syncs together. Sending 16 bits halves the bytes, and leaves the number of steps about as it
was. Longer rounds with plain averaging did not work, since each rank drifts to its own region.
"""
ANSWER_3 = """
The clock is several times the score. It includes Python's time for each of many tiny operations,
the counting of them, and four ranks sharing fewer cores, and none of those is in the score. The
score, for its part, gives no credit for overlap, so streaming the sync would help only the clock.
"""
ANSWER_4 = """
With a link a hundred times faster, bytes would cost almost nothing, and arithmetic would decide.
Then a sync in every step wins, since it needs the fewest examples: ZeRO with a small batch, and no
compression. On 64 ranks an all-reduce sends only a third more, but it has 126 hops in place of 6,
so latency would lead, and that favours even fewer and larger calls.
"""
