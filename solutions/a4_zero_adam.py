"""The first score to beat in assignment 4: ZeRO-1 with Adam, and a sync in every step."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn

ASSIGNMENT = 4

LR, STEPS, MICRO_BATCHES, BATCH = 0.015, 80, 4, 24


class Trainer:
    def __init__(self, model: nn.Sequential, batch: Callable[[int], tuple[Tensor, Tensor]]) -> None:
        self.model, self.batch, self.t = model, batch, 0
        params = list(model.parameters())
        self.w = nn.utils.parameters_to_vector(params).detach()
        nn.utils.vector_to_parameters(self.w, params)  # now they are views of w
        self.g = torch.zeros_like(self.w)
        for p, part in zip(params, self.g.split([p.numel() for p in params]), strict=True):
            p.grad = part.view_as(p)
        self.shard = self.w.chunk(dist.get_world_size())[dist.get_rank()]
        self.adam = torch.optim.Adam([self.shard], betas=(0.8, 0.95))

    def step(self) -> None:
        N, self.t = dist.get_world_size(), self.t + 1
        self.g.zero_()
        for _ in range(MICRO_BATCHES):
            x, y = self.batch(BATCH)
            (nn.functional.mse_loss(self.model(x), y) / MICRO_BATCHES / N).backward()
        self.shard.grad = torch.empty_like(self.shard)
        dist.reduce_scatter(self.shard.grad, list(self.g.chunk(N)))
        self.adam.param_groups[0]["lr"] = LR * min(1, self.t / 5, max(0.1, 2 - 2 * self.t / STEPS))
        self.adam.step()
        self.adam.zero_grad()
        dist.all_gather(list(self.w.chunk(N)), self.shard.clone())
