"""The models of the checks. Their sizes come from the seed, so no answer can be fitted to one."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

INPUTS, OUTPUTS = 7, 5
WRONG_MEANS = {
    "summed": "The gradients were summed, and not averaged.",
    "halved": "The sum of the gradients was divided by 2, and not by the number of ranks.",
    "alone": "The rank stepped with its own gradient alone.",
}


@contextmanager
def seeded(*seeds: int) -> Iterator[random.Random]:
    """Inside, torch's numbers come from these seeds. The caller's own stream is left alone."""
    draw = random.Random(str(seeds))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(draw.getrandbits(63))
        yield draw


def loss_of(
    forward: Callable[[Tensor], Tensor], seed: int, step: int, rank: int, size: int = 6
) -> Tensor:
    """The loss on one rank's batch."""
    with seeded(seed, step, rank):
        x, y = torch.randn(size, INPUTS), torch.randn(size, OUTPUTS)
    return (forward(x) - y).square().mean()


def one_all_reduce(size: int, N: int) -> float:
    """The bytes that each rank sends in an all-reduce of `size` bytes, with no padding."""
    return 2 * size * (N - 1) / N


def backward_for_all(
    model: nn.Module, seed: int, step: int, N: int, size: int, mistake: str
) -> None:
    """Add the mean of N ranks' gradients to `.grad`, unless `mistake` is in `WRONG_MEANS`."""
    divisor = {"summed": 1, "halved": 2, "alone": 1}.get(mistake, N)
    for rank in range(1 if mistake == "alone" else N):
        (loss_of(model, seed, step, rank, size) / divisor).backward()


class Residual(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + 0.3 * self.down(self.up(x).tanh())


class Tower(nn.Module):
    """Residual blocks between two linear layers.

    Attributes:
        path: the blocks that forward goes through, in order.
        on_backward: called whenever backward is about to compute a block's gradients.
    """

    def __init__(self, width: int, hidden: Sequence[int]) -> None:
        super().__init__()
        self.first = nn.Linear(INPUTS, width, bias=False)
        self.norm: nn.Module = nn.LayerNorm(width)
        self.blocks = nn.ModuleList(Residual(width, own) for own in hidden)
        self.last = nn.Linear(width, OUTPUTS)
        self.path: Sequence[int] = range(len(hidden))
        self.on_backward: Callable[[], None] = lambda: None

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(self.first(x))
        for place in self.path:
            x = self.blocks[place](x)
            x.register_hook(lambda _: self.on_backward())
        return self.last(x)
