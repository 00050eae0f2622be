"""The reference solution of assignment 1: data parallel from nothing."""

import time
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

ASSIGNMENT = 1  # the checks know the file by this line


class DataParallel:
    """Keeps one model the same on all ranks. Every rank builds one, and makes the same calls."""

    def __init__(self, model: nn.Module, bucket_bytes: int) -> None:
        for tensor in (*model.parameters(), *model.buffers()):
            dist.broadcast(tensor.detach(), src=0)

        # Backward reaches the last layers first, so they go into the first bucket.
        self.buckets: list[list[nn.Parameter]] = [[]]
        for p in reversed([p for p in model.parameters() if p.requires_grad]):
            if sum(other.nbytes for other in self.buckets[-1]) >= bucket_bytes:
                self.buckets.append([])
            self.buckets[-1].append(p)
            p.register_post_accumulate_grad_hook(partial(self.on_gradient, len(self.buckets) - 1))
        self.reset()

    def reset(self) -> None:
        self.missing = [len(bucket) for bucket in self.buckets]  # gradients still to come
        self.started: list[tuple[Tensor, dist.Work]] = []

    def on_gradient(self, place: int, p: Tensor) -> None:
        self.missing[place] -= 1
        # A full bucket waits for those before it, so that every rank starts them in one order.
        while len(self.started) < len(self.buckets) and not self.missing[len(self.started)]:
            self.start_next()

    def start_next(self) -> None:
        """The message has the gradients, and then a 1 for each that this rank really computed."""
        bucket = self.buckets[len(self.started)]
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in bucket]
        used = bucket[0].new_tensor([p.grad is not None for p in bucket])
        flat = torch.cat([*(g.flatten() for g in gradients), used])
        self.started.append((flat, dist.all_reduce(flat, async_op=True)))

    def finish_backward(self) -> None:
        """Called after each backward. On return, every `p.grad` is the mean over the ranks."""
        while len(self.started) < len(self.buckets):  # these wait for an unused parameter
            self.start_next()
        for bucket, (flat, work) in zip(self.buckets, self.started, strict=True):
            work.wait()
            *totals, users = flat.split([*(p.numel() for p in bucket), len(bucket)])
            for p, total, count in zip(bucket, totals, users, strict=True):
                p.grad = total.view_as(p) / dist.get_world_size() if count else None
        self.reset()


def train(bucket_bytes: int = 1_000_000, batch: int = 512, steps: int = 12) -> tuple[float, float]:
    """Run on every rank. Returns this rank's last loss, and the median seconds of a step."""
    torch.manual_seed(dist.get_rank())  # so the ranks begin with different weights
    model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(12)))
    parallel = DataParallel(model, bucket_bytes)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    seconds = []
    for _ in range(steps):
        started = time.perf_counter()
        x = torch.randn(batch, 256)
        loss = (model(x) - x.tanh()).square().mean()
        loss.backward()
        parallel.finish_backward()  # the only line that differs from training in one process
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - started)
    return loss.item(), sorted(seconds)[steps // 2]


def main() -> None:
    dist.init_process_group("gloo")
    loss, seconds = train()
    print(f"rank {dist.get_rank()}: the loss is {loss:.4f}, and a step takes {seconds:.3f} s")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()


# The answers to the handout's written questions go between the quotes.
ANSWER_1 = """
The model has 12 × 65,792 parameters, or 3.16 MB, and each of two ranks sends that much in a step.
At 25 MB/s the bytes take 126 ms, and each call adds two hops of 5 ms. One bucket cannot start until
backward ends, so a step takes the computing plus 136 ms. Smaller buckets hide more and more of
backward, and the times level off once the link is busy from the last layer's gradient onwards,
since nothing can hide the bytes. They hardly rise again at 100 kB, because calls that travel
together wait out their latencies together. Waiting for each call before starting the next would
add 10 ms a call. The measured times depend on the machine.
"""
ANSWER_2 = """
Rank 0 starts bucket A and then B, while rank 1 starts B and then A. Collectives pair up by their
order, so rank 0's A is added to rank 1's B. With different sizes that is an error or a hang. With
equal sizes nothing is reported: each rank holds a sum of unrelated gradients, the ranks store it
in different parameters, and the replicas part.
"""
ANSWER_3 = """
Buckets start in order, so an unused parameter in the first bucket holds back all of them until
finish_backward(), and no overlap is left. DDP with find_unused_parameters=True walks the autograd
graph after forward, and marks what it cannot reach as ready at once. That keeps the overlap, and
costs a walk of the graph in every step.
"""
ANSWER_4 = """
The hooks count down in the first backward and send its gradients. In the second, the counts go
below zero, nothing more is sent, and finish_backward() overwrites the accumulated gradients with
the mean of the first micro-batch alone. The cure is a flag that makes the hooks do nothing in all
but the last backward, like DDP's no_sync(). Then k micro-batches send one all-reduce, and not k.
"""
