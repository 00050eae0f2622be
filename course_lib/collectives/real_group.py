"""A group of real ranks. Only this code sends tensors, so this is where bytes are counted."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from course_lib.collectives.trace import record
from course_lib.gpus import gpu_type

Algorithm = Literal["ordered", "native"]

# Keeps our messages apart from any that the caller has in flight under the default tag, 0.
# NCCL has no tags.
_TAG = 0x5242
# The requests for GPU tensors that someone still holds, with their process groups.
_on_gpus: weakref.WeakKeyDictionary[dist.Work, Any] = weakref.WeakKeyDictionary()


@dataclass
class Progress:
    """Where ranks post how many reductions they have begun. `exchanges/uneven.py` reads it."""

    store: dist.Store
    keys: list[str]  # by rank
    begun: int = 0
    meetings: int = 0  # how often this rank has waited there for all the others


class RealGroup:
    """The ranks that talk to one another, as one of them sees it, and the algorithm that they use.

    Any real collective takes it as `process_group=`. With no process group, it is a world of one.

    Attributes:
        rank, world_size: this rank's place in the group, and the group's size.
        process_group: torch's own, for plain `torch.distributed` calls, which are not traced.
        members: by place, each member's global rank. Traces count bytes under those.
    """

    def __init__(
        self, process_group: dist.ProcessGroup | None = None, collectives: Algorithm | None = None
    ) -> None:
        self.process_group, self.collectives = process_group, collectives
        self.rank, self.world_size = rank_and_world_size(process_group)
        self.others = [r for r in range(self.world_size) if r != self.rank]
        self.connected = dist.is_initialized()
        self.members = global_ranks(process_group)
        self.backends = dist.get_backend_config(process_group) if self.connected else "cpu:"
        self.progress: Progress | None = None

    def announce(self) -> None:
        """Post that this rank is beginning a reduction, if the ranks' progress is being watched."""
        if self.progress is not None:
            self.progress.begun += 1
            self.progress.store.set(self.progress.keys[self.rank], str(self.progress.begun))

    @property
    def within(self) -> "RealGroup":
        """The ranks of this one's node. Unless this is a `RealNodes`, it is the whole group."""
        return self

    @property
    def across(self) -> "RealGroup":
        """This rank's replica group, which spans the nodes, or likewise the whole group."""
        return self

    @property
    def takes_cpu_tensors(self) -> bool:
        """False for NCCL alone, but not with a backend for each device: "cpu:gloo,cuda:nccl"."""
        return "cpu:" in self.backends

    @property
    def host(self) -> torch.device:
        """Where numbers travel that Python must read. Reading from a GPU waits for its queue."""
        return torch.device("cpu" if self.takes_cpu_tensors else gpu_type())

    def carrier(self, home: torch.device) -> torch.device:
        """Where a tensor must be to travel. gloo serves ranks that share a GPU through the CPU."""
        if home.type == "cpu" and not self.takes_cpu_tensors:
            raise ValueError(
                "This process group uses NCCL, which takes only GPU tensors, "
                "but the tensor is on the CPU. Move it with .to(device) first."
            )
        return torch.device("cpu") if f"{home.type}:gloo" in self.backends else home

    def is_native(self, device: torch.device) -> bool:
        """Whether tensors on `device` are added up by the backend's own collectives."""
        return choose_algorithm(self.collectives, device) == "native" and self.connected


class Transport:
    """One rank's end of one collective. It adds each tensor that it sends to the trace.

    The backend's own collectives do not say what they send, so each call of one counts as the bytes
    that the "ordered" algorithm would need. They all start in the background, and return a request.
    """

    def __init__(self, operation: str, group: RealGroup, channel: int = 0) -> None:
        """On gloo, messages on different channels pair up independently."""
        self.group, self._tag = group, _TAG + channel
        self._global_rank = group.members[group.rank]
        self._sent = record(operation, {self._global_rank: 0}, group.members)

    def exchange(self, send: Mapping[int, Tensor], receive: Mapping[int, Tensor]) -> None:
        """Send and receive `{peer: tensor}` all at once, so that no order of them can deadlock."""
        for request in self.post(send.items(), receive.items()):
            request.wait()

    def post(
        self, send: Iterable[tuple[int, Tensor]], receive: Iterable[tuple[int, Tensor]]
    ) -> list[dist.Work]:
        """Start (peer, tensor) messages. Those between two ranks pair up in the order given.

        On NCCL a lone send can block its matching receive, so there they start as one batch.
        """
        send = [(peer, tensor) for peer, tensor in send if tensor.numel()]
        # Each rank begins with its right-hand neighbour, or they would all send to rank 0 at once.
        send.sort(key=lambda message: (message[0] - self.group.rank) % self.group.world_size)
        receive = [(peer, tensor) for peer, tensor in receive if tensor.numel()]
        if not (send or receive):
            return []
        self._count(sum(tensor.nbytes for _, tensor in send))
        group = self.group.process_group or dist.group.WORLD
        assert group is not None
        # P2POp's checks cost as much as a message. torch.compile cannot read the way round them.
        if (send or receive)[0][1].is_cpu and not torch.compiler.is_compiling():
            calls = (group.recv, receive), (group.send, send)
            return [
                call([tensor], peer, self._tag) for call, pairs in calls for peer, tensor in pairs
            ]
        batch = [
            dist.P2POp(call, as_bytes(tensor), group=group, tag=self._tag, group_peer=peer)
            for call, pairs in ((dist.irecv, receive), (dist.isend, send))
            for peer, tensor in pairs
        ]
        return self._in_turn(batch[0].tensor, lambda: dist.batch_isend_irecv(batch))

    def receive_from_anyone(self, tensor: Tensor) -> dist.Work:
        """Start to receive from whichever rank sends first. NCCL cannot."""
        request = dist.irecv(tensor, group=self.group.process_group, tag=self._tag)
        assert request is not None
        return request

    def swap_chunks(self, flat: Tensor, sizes: Sequence[int]) -> Tensor:
        """Send chunk r of `flat` to rank r. Row r of the result is what rank r sent here."""
        group = self.group
        rows = flat.new_empty(group.world_size, sizes[group.rank])
        if not group.connected:
            rows[0] = flat
        elif flat.numel():
            self._count(flat.nbytes - rows[0].nbytes)
            self._start(
                dist.all_to_all_single,
                as_bytes(rows),
                as_bytes(flat),
                output_split_sizes=[rows[0].nbytes] * group.world_size,
                input_split_sizes=[size * flat.itemsize for size in sizes],
            ).wait()
        return rows

    def native_broadcast(self, tensor: Tensor, src: int) -> Any:
        self._count(len(self.group.others) * tensor.nbytes if self.group.rank == src else 0)
        return self._start(dist.broadcast, tensor, group_src=src)

    def native_reduce(self, tensor: Tensor, dst: int) -> Any:
        self._count(0 if self.group.rank == dst else tensor.nbytes)
        return self._start(dist.reduce, tensor, group_dst=dst)

    def native_all_reduce(self, tensor: Tensor) -> Any:
        chunk = -(-tensor.numel() // self.group.world_size)
        self._count(2 * len(self.group.others) * chunk * tensor.itemsize)
        return self._start(dist.all_reduce, tensor)

    def native_reduce_scatter(self, out: Tensor, padded: Tensor, sizes: Sequence[int]) -> Any:
        """`sizes` are the chunks' lengths without their padding."""
        self._count((sum(sizes) - sizes[self.group.rank]) * padded.itemsize)
        # torch 2.13 renamed this call and warns on the old name; 2.11 has only the old one.
        call = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        return self._start(call, out, padded)

    def native_all_gather(self, out: Tensor, padded: Tensor, size: int) -> Any:
        """`size` is the length of this rank's shard without its padding."""
        self._count(len(self.group.others) * size * padded.itemsize)
        call = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        return self._start(call, out, padded)

    def _start(self, call: Callable[..., Any], *tensors: Tensor, **keywords: Any) -> dist.Work:
        keywords |= {"group": self.group.process_group, "async_op": True}
        return self._in_turn(tensors[0], lambda: [call(*tensors, **keywords)])[0]

    def _in_turn(self, tensor: Tensor, start: Callable[[], list[dist.Work]]) -> list[dist.Work]:
        if tensor.is_cpu:
            return start()
        _follow_other_groups(self.group.process_group)
        requests = start()
        _on_gpus.update(dict.fromkeys(requests, self.group.process_group or dist.group.WORLD))
        return requests

    def _count(self, count: int) -> None:
        self._sent[self._global_rank] += count


def _follow_other_groups(group: dist.ProcessGroup | None) -> None:
    """Two NCCL groups that work at once can deadlock, so torch asks that one be waited for first.

    That only orders the GPU's streams, and does not hold up the CPU.
    """
    for request, owner in list(_on_gpus.items()):
        if owner is not (group or dist.group.WORLD):
            del _on_gpus[request]
            request.wait()


def as_group(group: dist.ProcessGroup | RealGroup | None) -> RealGroup:
    return group if isinstance(group, RealGroup) else RealGroup(group)


def rank_and_world_size(group: dist.ProcessGroup | None = None) -> tuple[int, int]:
    """This process's place in `group`. With no process group, it is a world of one."""
    if not dist.is_initialized():
        return 0, 1
    rank = dist.get_rank(group)
    if rank < 0:
        raise ValueError(f"Rank {dist.get_rank()} is not a member of this process_group.")
    return rank, dist.get_world_size(group)


def global_ranks(group: dist.ProcessGroup | None) -> tuple[int, ...]:
    return tuple(dist.get_process_group_ranks(group)) if dist.is_initialized() else (0,)


def choose_algorithm(collectives: Algorithm | None, device: torch.device) -> Algorithm:
    """The algorithm that was asked for, or the default: "native" on a GPU, else "ordered"."""
    if collectives not in ("ordered", "native", None):
        raise ValueError(f'collectives must be "ordered" or "native", not {collectives!r}.')
    return collectives or ("ordered" if device.type == "cpu" else "native")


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
    _follow_other_groups(group)
    values: list[Any] = [None] * world_size if dst in (None, rank) else []
    if dst is None:
        dist.all_gather_object(values, value, group=group)
    else:
        dist.gather_object(value, values or None, group=group, group_dst=dst)
    return values
