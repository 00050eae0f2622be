"""Assignment 3: distributed Muon. The task is in a3_muon.md.

python -m course_lib check a3_muon.py
torchrun --standalone --local-addr=127.0.0.1 --nproc-per-node=3 a3_muon.py
"""

import torch
import torch.distributed as dist
from torch import Tensor, nn

ASSIGNMENT = 3  # the checks know the file by this line

A, B, C = 3.4445, -4.7750, 2.0315  # the coefficients of Newton–Schulz
ITERATIONS = 5


class Muon:
    """Muon, with its work shared among the ranks. Every rank builds one, and calls `step`."""

    def __init__(self, params: list[Tensor], lr: float, momentum: float) -> None:
        """All ranks are given the same weights. Each parameter is a matrix or a vector."""
        raise NotImplementedError

    @torch.no_grad()
    def step(self) -> None:
        """Each `p.grad` is this rank's own. On return, all ranks have the same new weights."""
        raise NotImplementedError


def train(steps: int = 30) -> list[float]:
    """Run on every rank. Returns this rank's loss at every tenth step."""
    torch.manual_seed(0)
    sizes = [(32, 256), (256, 256), (256, 128), (128, 256), (256, 256), (256, 32)]
    model = nn.Sequential(*(nn.Sequential(nn.Linear(*size), nn.Tanh()) for size in sizes))
    optimizer = Muon(list(model.parameters()), lr=0.01, momentum=0.9)
    torch.manual_seed(1 + dist.get_rank())
    losses = []
    for _ in range(steps):
        x = torch.randn(64, 32)
        loss = (model(x) - x.tanh()).square().mean()
        loss.backward()
        optimizer.step()
        model.zero_grad()
        losses.append(round(loss.item(), 4))
    return losses[::10]


def main() -> None:
    dist.init_process_group("gloo")
    print(f"rank {dist.get_rank()}: the losses are {train()}")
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
