"""The reference solution of assignment 3: distributed Muon."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn

ASSIGNMENT = 3  # the checks know the file by this line

A, B, C = 3.4445, -4.7750, 2.0315  # the coefficients of Newton–Schulz
ITERATIONS = 5


def wide(tensor: Tensor) -> Tensor:
    """A view with no more rows than columns, so that X Xᵀ is the smaller product."""
    return tensor.T if tensor.ndim == 2 and tensor.shape[0] > tensor.shape[1] else tensor


def cost(p: Tensor) -> int:
    """The operations in one iteration's three products. A vector costs only its elements."""
    if p.ndim == 1:
        return p.numel()
    m, n = wide(p).shape
    return 4 * m * m * n + 2 * m**3


def newton_schulz(X: Tensor, shared: bool) -> Tensor:
    """If `shared`, each rank has some of the columns, and sums over columns need an all-reduce."""

    def total(own: Tensor) -> Tensor:
        if shared:
            dist.all_reduce(own)
        return own

    X = X / total(X.square().sum()).sqrt().clamp(min=1e-7)
    for _ in range(ITERATIONS):
        S = total(X @ X.T)
        X = A * X + (B * S + C * S @ S) @ X
    return X


@dataclass
class Piece:
    """A parameter, or some columns of one, that has a single owner."""

    p: Tensor
    columns: slice
    shared: bool = False

    def of(self, tensor: Tensor | None) -> Tensor:
        """This piece of the parameter or of its gradient, as a view."""
        assert tensor is not None
        return wide(tensor)[..., self.columns]


def assign(params: list[Tensor], N: int) -> list[list[Piece]]:
    """Each rank's pieces. The costliest go first, each to the rank that has least so far."""
    shares: list[list[Piece]] = [[] for _ in range(N)]
    loads, even_share = [0] * N, sum(map(cost, params)) / N
    for p in sorted(params, key=cost, reverse=True):
        n = max(p.shape)
        # Cutting is worth its all-reduces only if X Xᵀ is much smaller than X.
        if cost(p) > even_share and n > 8 * N * min(p.shape):
            for r, share in enumerate(shares):
                share.append(Piece(p, slice(r * n // N, (r + 1) * n // N), shared=True))
        else:
            r = loads.index(min(loads))
            shares[r].append(Piece(p, slice(None)))
            loads[r] += cost(p)
    return shares


class Muon:
    """Muon, with its work shared among the ranks. Every rank builds one, and calls `step`."""

    def __init__(self, params: list[Tensor], lr: float, momentum: float) -> None:
        self.lr, self.momentum = lr, momentum
        self.shares = assign(params, dist.get_world_size())
        self.own = self.shares[dist.get_rank()]
        self.momenta = [torch.zeros_like(piece.of(piece.p)) for piece in self.own]

    @torch.no_grad()
    def step(self) -> None:
        """Each `p.grad` is this rank's own. On return, all ranks have the same new weights."""
        N, mu = dist.get_world_size(), self.momentum

        # 1. Each owner gets the sum of its pieces' gradients.
        messages = [join([piece.of(piece.p.grad) for piece in share]) for share in self.shares]
        for owner, message in enumerate(messages):
            dist.reduce(message, dst=owner)

        # 2. It turns them into steps, in the same message.
        gradients = split(messages[dist.get_rank()], self.own)
        for piece, total, M in zip(self.own, gradients, self.momenta, strict=True):
            G = total / N
            M.copy_(mu * M + (1 - mu) * G)
            X = mu * M + (1 - mu) * G
            if X.ndim == 2:
                X = 0.2 * max(piece.p.shape) ** 0.5 * newton_schulz(X, piece.shared)
            total.copy_(X)

        # 3. Every rank gets every owner's steps, and takes them.
        for owner, (share, message) in enumerate(zip(self.shares, messages, strict=True)):
            dist.broadcast(message, src=owner)
            for piece, X in zip(share, split(message, share), strict=True):
                piece.of(piece.p).sub_(self.lr * X)


def join(tensors: list[Tensor]) -> Tensor:
    return torch.cat([torch.empty(0), *(tensor.flatten() for tensor in tensors)])


def split(message: Tensor, share: list[Piece]) -> list[Tensor]:
    """Views of the message, in the pieces' shapes."""
    shapes = [piece.of(piece.p).shape for piece in share]
    parts = message.split([shape.numel() for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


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
An iteration on an m × n matrix with m ≤ n takes 2m²n for X Xᵀ, 2m³ for its square and 2m²n for the
last product. So 256 × 256 costs 100.7 million operations, and 64 × 1024, with as many elements,
costs 17.3 million. Assigning by elements would call them equal. The price is that a rank with
cheap, wide matrices keeps more momentum, and sends more in its broadcast.
"""
ANSWER_2 = """
There are two matrices each at 100.7, 21.0 and 1.1 million operations an iteration, or 245.5 million
in all. Two ranks take one of each, and finish 2× sooner. On 4 or 64, the busiest rank has just one
256 × 256 matrix, so the speed-up stops at 2.44×. Cutting a square matrix helps little: every rank
repeats S S, which is a third of the work, and each iteration all-reduces as many numbers as it has.
"""
ANSWER_3 = """
Adam treats each element alone, so a shard's step is that part of the whole step. Newton–Schulz
mixes all rows through X Xᵀ. Take the rows (1, 0) and (1, 0.1), each on its own rank. Alone, each is
just scaled to a length near 1, and they stay almost parallel. Together they become orthogonal.
Training would still run, but as another optimizer, which changes with the number of ranks.
"""
ANSWER_4 = """
The owners and the two messages stay, so the bytes do not change. The state of an m × n
block grows from mn numbers to 2mn + 2m² + 2n², so it is Shampoo that cuts matrices into blocks,
which also removes the giant. Its cost is mostly the inverse roots, about m³ + n³, and it comes
only in the steps that refresh them, so the choice of owners should use that cost.
"""
