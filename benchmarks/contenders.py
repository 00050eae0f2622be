"""The contenders that benchmarks share: all with the same Adam, and by default 25 MiB buckets."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Adam

from course_lib.data_parallel import DataParallelOptimizer
from course_lib.zero import Zero

BUCKET_BYTES, LR = 25 * 2**20, 1e-4

Pair = tuple[nn.Module, Any]  # what to call for the forward pass, and its optimizer
Contender = Callable[[nn.Module], Pair]

ALONE = "computing alone"


def ours(kind: Any, *args: Any, **keywords: Any) -> Contender:
    """One of the course's optimizers, with its own default for the buckets."""
    return lambda model: (model, kind(model, *args, lr=LR, **keywords))


def alone(model: nn.Module) -> Pair:
    return model, Adam(model.parameters(), lr=LR)


def zero(model: nn.Module, bucket_bytes: int | None = BUCKET_BYTES, stage: int = 2) -> Pair:
    return model, Zero(model, Adam, stage, bucket_bytes=bucket_bytes, lr=LR)


def data_parallel(model: nn.Module) -> Pair:
    return model, DataParallelOptimizer(model, Adam, bucket_bytes=BUCKET_BYTES, lr=LR)


def wrap(model: nn.Module, bucket_mb: float = 25) -> nn.Module:
    return DistributedDataParallel(model, bucket_cap_mb=bucket_mb, gradient_as_bucket_view=True)


def ddp(model: nn.Module, bucket_mb: float = 25) -> Pair:
    return wrap(model, bucket_mb), Adam(model.parameters(), lr=LR)


def zero_redundancy(model: nn.Module, bucket_mb: float = 25) -> Pair:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    params = list(model.parameters())
    optimizer = ZeroRedundancyOptimizer(params, Adam, parameters_as_bucket_view=True, lr=LR)
    return wrap(model, bucket_mb), optimizer
