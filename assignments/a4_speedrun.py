"""Assignment 4: the speedrun. The task is in a4_speedrun.md.

python -m course_lib check a4_speedrun.py
torchrun --standalone --local-addr=127.0.0.1 --nproc-per-node=4 a4_speedrun.py
"""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn

ASSIGNMENT = 4  # the checks know the file by this line


class Trainer:
    """Trains one model on four ranks, by any method. Every rank builds one, and calls `step`."""

    def __init__(self, model: nn.Sequential, batch: Callable[[int], tuple[Tensor, Tensor]]) -> None:
        """All ranks are given the same weights. `batch(size)` gives new inputs and outputs."""
        raise NotImplementedError

    def step(self) -> None:
        """Train for a while. After each call, every rank's `model` is judged."""
        raise NotImplementedError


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
"""
ANSWER_2 = """
"""
ANSWER_3 = """
"""
ANSWER_4 = """
"""
