"""Where the real collectives meet `torch.distributed`: groups, backends, versions and devices."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from course_lib.collectives.chunks import check_tensor

__all__ = ["Flavour"]

Flavour = Literal["ordered", "native"]

# Keeps our messages apart from any that the caller has in flight under the default tag, 0.
# NCCL has no tags.
_TAG = 0x5242


def reduce_scatter_single(
    out: Tensor, flat: Tensor, group: dist.ProcessGroup | None, async_op: bool = False
) -> Any:
    """torch 2.13 renamed this call and warns on the old name; 2.11 has only the old one."""
    call = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    return call(out, flat, group=group, async_op=async_op)


def all_gather_single(
    out: Tensor, shard: Tensor, group: dist.ProcessGroup | None, async_op: bool = False
) -> Any:
    """Renamed along with `reduce_scatter_single`."""
    call = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return call(out, shard, group=group, async_op=async_op)


def rank_and_world_size(group: dist.ProcessGroup | None = None) -> tuple[int, int]:
    """This process's place in `group`. With no process group, it is a world of one."""
    if not dist.is_initialized():
        return 0, 1
    rank = dist.get_rank(group)
    if rank < 0:
        raise ValueError(f"Rank {dist.get_rank()} is not a member of this process_group.")
    return rank, dist.get_world_size(group)


def choose_flavour(collectives: Flavour | None, device: torch.device) -> Flavour:
    """The flavour that was asked for, or the default: "native" on a GPU, else "ordered"."""
    if collectives not in ("ordered", "native", None):
        raise ValueError(f'collectives must be "ordered" or "native", not {collectives!r}.')
    return collectives or ("native" if device.type == "cuda" else "ordered")


def takes_cpu_tensors(group: dist.ProcessGroup | None) -> bool:
    """False for NCCL alone. A group can have a backend for each device: "cpu:gloo,cuda:nccl"."""
    return not dist.is_initialized() or "cpu:" in dist.get_backend_config(group)


class Wire:
    """One rank's end of one collective.

    `tensor` is the input as the backend needs it: outside autograd, contiguous (gloo silently
    corrupts some strided tensors), and on the CPU if gloo serves ranks that share a GPU.
    """

    def __init__(
        self, tensor: Tensor, group: dist.ProcessGroup | None, collectives: Flavour | None
    ) -> None:
        check_tensor(tensor, "this rank's input")
        self.group = group
        self.rank, self.world_size = rank_and_world_size(group)
        self.others = [r for r in range(self.world_size) if r != self.rank]
        self.connected = dist.is_initialized()
        self.native = choose_flavour(collectives, tensor.device) == "native" and self.connected
        self.home = tensor.device
        dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
        self.tensor = dense.to(self._carrier())

    def _carrier(self) -> torch.device:
        if not self.connected:
            return self.home
        if self.home.type != "cpu":
            by_gloo = f"{self.home.type}:gloo" in dist.get_backend_config(self.group)
            return torch.device("cpu") if by_gloo else self.home
        if not takes_cpu_tensors(self.group):
            raise ValueError(
                "This process group uses NCCL, which takes only CUDA tensors, "
                "but the tensor is on the CPU. Move it with .to(device) first."
            )
        return self.home

    def exchange(self, send: Mapping[int, Tensor], receive: Mapping[int, Tensor]) -> None:
        """Send and receive `{peer: tensor}` all at once, so that no order of them can deadlock."""
        for request in self.post(send.items(), receive.items()):
            request.wait()

    def post(
        self, send: Iterable[tuple[int, Tensor]], receive: Iterable[tuple[int, Tensor]]
    ) -> list[dist.Work]:
        """Start (peer, tensor) messages. Those between two ranks pair up in the order given."""
        # P2POp's checks cost as much as a message. torch.compile cannot read the way round them.
        if self.tensor.is_cpu and self.connected and not torch.compiler.is_compiling():
            group = self.group or dist.group.WORLD
            assert group is not None
            return [
                call([tensor], peer, _TAG)
                for call, tensors in ((group.recv, receive), (group.send, send))
                for peer, tensor in tensors
                if tensor.numel()
            ]
        messages = [
            dist.P2POp(call, as_bytes(tensor), group=self.group, tag=_TAG, group_peer=peer)
            for call, tensors in ((dist.irecv, receive), (dist.isend, send))
            for peer, tensor in tensors
            if tensor.numel()
        ]
        return dist.batch_isend_irecv(messages) if messages else []

    def swap_chunks(self, flat: Tensor, sizes: list[int]) -> Tensor:
        """Send chunk r of `flat` to rank r. Row r of the result is what rank r sent here."""
        rows = flat.new_empty(self.world_size, sizes[self.rank])
        if not self.connected:
            rows[0] = flat
        elif flat.numel():
            dist.all_to_all_single(
                as_bytes(rows),
                as_bytes(flat),
                output_split_sizes=[rows[0].nbytes] * self.world_size,
                input_split_sizes=[size * flat.itemsize for size in sizes],
                group=self.group,
            )
        return rows


def as_bytes(tensor: Tensor) -> Tensor:
    """A contiguous tensor's memory. Backends move bytes of dtypes that they cannot add."""
    # Tensors of one element or none count as contiguous at any stride, which `view` refuses.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def gather_objects(
    value: Any, group: dist.ProcessGroup | None, dst: int | None = None
) -> list[Any]:
    """Every rank's `value`, by rank: on all ranks, or on `dst` alone. It is not traced."""
    rank, world_size = rank_and_world_size(group)
    if world_size == 1:
        return [value]
    values: list[Any] = [None] * world_size if dst in (None, rank) else []
    if dst is None:
        dist.all_gather_object(values, value, group=group)
    else:
        dist.gather_object(value, values or None, group=group, group_dst=dst)
    return values
