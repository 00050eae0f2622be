"""The reference solution of assignment 2: ZeRO from stage 1 to 3."""

from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn

ASSIGNMENT = 2  # the checks know the file by this line


def padded(vector: Tensor) -> Tensor:
    """A copy, with zeros at its end so that it can be cut into N equal shards."""
    return torch.cat([vector, vector.new_zeros(-len(vector) % dist.get_world_size())])


def shard_of(whole: Tensor) -> Tensor:
    """This rank's part of a padded vector. It is a copy, since a view would keep all of it."""
    return whole.chunk(dist.get_world_size())[dist.get_rank()].clone()


class Unit:
    """One layer's parameters as one vector, and this rank's shard of everything about them."""

    def __init__(self, layer: nn.Module, stage: int) -> None:
        self.params, self.stage = list(layer.parameters()), stage
        sizes = [p.numel() for p in self.params]
        self.size, self.arrived = sum(sizes), 0
        self.whole = padded(torch.cat([p.detach().flatten() for p in self.params]))
        for p, part in zip(self.params, self.whole[: self.size].split(sizes), strict=True):
            p.data = part.view_as(p)  # so gathering into `whole` fills the parameters
            if stage >= 2:
                p.register_post_accumulate_grad_hook(self.on_gradient)
        self.w = shard_of(self.whole)
        self.g, self.m, self.v = (torch.zeros_like(self.w) for _ in range(3))
        self.free()

    def gather(self) -> None:
        if self.stage == 3:
            self.whole.untyped_storage().resize_(self.whole.nbytes)
        dist.all_gather(list(self.whole.chunk(dist.get_world_size())), self.w)

    def free(self) -> None:
        """What autograd has saved are views of this same storage, so they let go of it too."""
        if self.stage == 3:
            self.whole.untyped_storage().resize_(0)

    def on_gradient(self, p: Tensor) -> None:
        self.arrived += 1
        if self.arrived == len(self.params):
            self.arrived = 0
            self.free()
            self.reduce()

    def reduce(self) -> None:
        """Keep this rank's shard of the mean gradient, and drop the whole one."""
        flat = padded(torch.cat([p.grad.flatten() for p in self.params if p.grad is not None]))
        for p in self.params:
            p.grad = None
        dist.reduce_scatter(self.g, list(flat.chunk(dist.get_world_size())))
        self.g /= dist.get_world_size()


class Zero:
    """Adam, sharded over the ranks. Every rank builds one, and makes the same calls."""

    def __init__(
        self, model: nn.Sequential, stage: int, lr: float, betas: tuple[float, float], eps: float
    ) -> None:
        self.model, self.stage, self.lr, self.betas, self.eps = model, stage, lr, betas, eps
        self.units = [Unit(layer, stage) for layer in model]
        self.t = 0

    def forward(self, x: Tensor) -> Tensor:
        for layer, unit in zip(self.model, self.units, strict=True):
            if self.stage == 3:
                unit.gather()
            x = layer(x)
            unit.free()
            if self.stage == 3 and x.requires_grad:  # its gradient comes just before the layer's
                x.register_hook(lambda _, unit=unit: unit.gather())
        return x

    def step(self) -> None:
        self.t += 1
        beta1, beta2 = self.betas
        for unit in self.units:
            if self.stage == 1:
                unit.reduce()
            unit.m.lerp_(unit.g, 1 - beta1)
            unit.v.lerp_(unit.g.square(), 1 - beta2)
            root = (unit.v / (1 - beta2**self.t)).sqrt()
            unit.w -= self.lr * unit.m / (1 - beta1**self.t) / (root + self.eps)
            if self.stage < 3:
                unit.gather()

    def save(self, folder: Path) -> None:
        """A file for each layer and rank, so that loading never needs more than one layer."""
        for place, unit in enumerate(self.units):
            shards = {"w": unit.w, "m": unit.m, "v": unit.v}
            torch.save(shards, folder / f"layer{place}-rank{dist.get_rank()}.pt")
        dist.barrier()
        if dist.get_rank() == 0:  # written last, so its presence says that the rest is whole
            torch.save({"t": self.t, "ranks": dist.get_world_size()}, folder / "done.pt")
        dist.barrier()

    def load(self, folder: Path) -> None:
        done = torch.load(folder / "done.pt")
        self.t = done["t"]
        for place, unit in enumerate(self.units):
            old = [torch.load(folder / f"layer{place}-rank{r}.pt") for r in range(done["ranks"])]
            for name in ("w", "m", "v"):
                whole = torch.cat([shards[name] for shards in old])[: unit.size]
                setattr(unit, name, shard_of(padded(whole)))
            if self.stage < 3:
                unit.gather()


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
The model has Ψ = 1,579,008 parameters, so one whole vector is 6.3 MB. This code keeps a shard each
of w, g, m and v, which on four ranks is another 6.3 MB. That predicts 18.9 MB at stage 1, 12.6 MB
at stage 2 and 6.3 MB at stage 3, each plus a few layers of 0.26 MB for messages and the layer in
use. Stage 3 measures a little more than that because train() builds the whole model first, and
the shards are made while part of it is still there. Large models are built a layer at a time.
"""
ANSWER_2 = """
LayerNorm saves the parameter itself for backward, so the graph sees p's new data. Linear saves a
transposed view, which is another tensor on the same storage, and keeps that storage alive. This
code resizes the storage to zero, which frees it under all its views. Another cure is to keep only
the layer's input and run the layer again in backward, for a third more arithmetic.
"""
ANSWER_3 = """
An all-reduce is a reduce-scatter and an all-gather, each of 4Ψ(N−1)/N bytes. Stages 1 and 2 do one
of each. Stage 3 gathers in forward and again in backward, but not after the step, so it does three
halves: 1.5×. With k micro-batches, stage 1 still sends two halves, stage 2 sends k + 1, and stage
3 sends 3k.
"""
ANSWER_4 = """
Some files are then from the new step and some from the old, and load() would mix them without any
error, since the old done.pt is still there. Save into a new folder, wait for every rank with a
barrier, let one rank write the marker or rename the folder, and only then delete the old one.
"""
