"""`param_dtype`: convert a float32 model to 16 bits, and keep its values for the master weights."""

from collections.abc import Iterable

import torch
from torch import Tensor

from course_lib.optimizers.rules.owner import Owner


def convert(replica: Owner, tensors: Iterable[Tensor]) -> None:
    """Those of `tensors` that are in float32. `Masters.grow` then takes the earlier values."""
    if (dtype := replica.param_dtype) is None:
        return
    for tensor in [tensor for tensor in tensors if tensor.dtype == torch.float32]:
        if replica.shards is not None and tensor in replica.slices:
            earlier = replica.shards.convert(tensor, dtype)
        else:
            earlier, tensor.data = tensor.detach(), tensor.detach().to(dtype)
        if tensor.grad is not None:
            tensor.grad = tensor.grad.to(dtype)
        if tensor.requires_grad and tensor in replica.index_of and replica.master_weights:
            replica.in_float32[tensor] = earlier
