"""Assignment 2: ZeRO from stage 1 to 3. The task is in a2_zero.md.

python -m course_lib check a2_zero.py
torchrun --standalone --local-addr=127.0.0.1 --nproc-per-node=3 a2_zero.py
"""

from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn

ASSIGNMENT = 2  # the checks know the file by this line


class Zero:
    """Adam, sharded over the ranks. Every rank builds one, and makes the same calls."""

    def __init__(
        self, model: nn.Sequential, stage: int, lr: float, betas: tuple[float, float], eps: float
    ) -> None:
        """All ranks are given the same whole model. `stage` is 1, 2 or 3."""
        self.model = model
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        """The model's output. This is already right for stages 1 and 2."""
        for layer in self.model:
            x = layer(x)
        return x

    def step(self) -> None:
        """Called after each backward. Take Adam's step on the mean gradient, and then clear it."""
        raise NotImplementedError

    def save(self, folder: Path) -> None:
        """Called between steps. The folder exists, and all ranks share it."""
        raise NotImplementedError

    def load(self, folder: Path) -> None:
        """Called on a new `Zero`. Another number of ranks may have saved the checkpoint."""
        raise NotImplementedError


def train(stage: int = 1, layers: int = 24, steps: int = 5) -> list[float]:
    """Run on every rank. Returns this rank's losses, which should not depend on the stage."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(layers)))
    zero = Zero(model, stage, lr=1e-3, betas=(0.9, 0.999), eps=1e-8)
    torch.manual_seed(1 + dist.get_rank())
    losses = []
    for _ in range(steps):
        x = torch.randn(4, 256)
        loss = (zero.forward(x) - 0.5).square().mean()
        loss.backward()
        zero.step()
        losses.append(round(loss.item(), 4))
    return losses


def main() -> None:
    dist.init_process_group("gloo")
    for stage in (1, 2, 3):
        losses = train(stage)
        if dist.get_rank() == 0:
            print(f"At stage {stage}, the losses are {losses}.")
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
