"""The ranks in this process, as the engine sees them: one real rank, or all the simulated ones.

The engine is written once, over a list of replicas. These two classes are where it parts into
twins. They call the exchange's real or simulated methods, and send the engine's own few messages:
the census, the gradient's norm, and rank 0's weights and buffers.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from course_lib.collectives import RealGroup, SimulatedGroup, background, simulated
from course_lib.collectives.real_group import as_bytes
from course_lib.optimizers import uneven
from course_lib.optimizers.buckets import LARGE_BYTES
from course_lib.optimizers.exchange import Exchange, Gradients, written_methods
from course_lib.optimizers.layouts import Bucket
from course_lib.optimizers.replica import Replica, hyperparameters, overwrite
from course_lib.threads import one_thread
from course_lib.torch_internals import version_of

__all__: list[str] = []

_NONE, _DENSE, _SPARSE, _UNFROZEN = range(4)  # what a rank can report of a parameter
SPARSE = "has a sparse gradient, and only dense ones are supported. Use sparse=False."
HALF_FROZEN = "Unfreeze a parameter on every rank, before the same step."


class Census(NamedTuple):
    """What all the ranks have reported. Parameters are given by index."""

    used: set[int]  # those that had a gradient on any rank
    unfrozen: list[int]  # those that have begun to require one
    late: bool  # on some rank, a gradient grew after its bucket had left


class Ranks:
    """What the twins have in common. Lists have an entry for each replica in this process."""

    overlaps: bool  # whether a bucket can travel while backward goes on

    def __init__(self, replicas: Sequence[Replica], prefix: str, exchange: Exchange | None) -> None:
        self.replicas, self.exchange = replicas, exchange or replicas[0].exchange
        self.exchange_methods = written_methods(self.exchange, prefix)
        self._nodes: Sequence[Ranks] = ()

    @property
    def nodes(self) -> Sequence["Ranks"]:
        """These ranks by node, if the exchange has nodes. The weights are shared out in each."""
        return self._nodes or [self]

    @property
    def teams(self) -> Sequence["Ranks"]:
        """Those that reduce their gradients together: each node, or else all the ranks."""
        return [self] if self.exchange.inner is None else self.nodes

    def take_census(self, late: Sequence[bool]) -> Census:
        """Gather one byte about each parameter from every rank.

        A sum of gradients cannot tell "zero" from "none", yet a parameter that no rank used must
        get no weight decay or momentum. The census also carries one rank's bad gradient to all the
        others, so that they raise together and none is left waiting.
        """
        entries = [_census_entry(*own) for own in zip(self.replicas, late, strict=True)]
        first = self.replicas[0]
        offset = 0 if first.exchange.inner is None else first.node * first.world_size
        return _read_census(self.all_gather(entries)[0], first.names, offset)

    def norms(self, norm_type: float) -> list[Tensor]:
        """The norm of the whole gradient, of which a rank may hold only shards."""
        if self._nodes:
            return [norm for node in self._nodes for norm in node.norms(norm_type)]
        norms = [replica.norm(norm_type) for replica in self.replicas]
        if not self.replicas[0].layout.sharded:
            return norms
        return [torch.linalg.vector_norm(own, norm_type) for own in self.all_gather(norms)]

    def working(self) -> AbstractContextManager[None]:
        """A block for anything that the optimizer does when it is called."""
        raise NotImplementedError

    def call(self, method: str, *args: Any) -> None:
        """Call this twin's version of one of the exchange's methods."""
        raise NotImplementedError

    def start_bucket(self, bucket: Sequence[Bucket], gradients: Sequence[Gradients]) -> None:
        raise NotImplementedError

    def finish_buckets(self) -> None:
        """Wait for those that are still travelling."""

    def announce(self) -> None:
        """These ranks are starting a reduction, in which they will need all the others."""

    def all_gather(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        raise NotImplementedError

    def copy_from_rank_0(self, tensors: Sequence[Iterable[Tensor]]) -> None:
        raise NotImplementedError

    def gather_objects(self, values: Sequence[Any], recipient: int | None = None) -> list[Any]:
        """A value from every rank, for all or for the `recipient` alone. The others get []."""
        raise NotImplementedError


class RealRank(Ranks):
    overlaps = True

    def __init__(
        self, replica: Replica, group: RealGroup, exchange: Exchange | None = None
    ) -> None:
        super().__init__([replica], "", exchange)
        self.replica, self.group = replica, group
        if group.within is not group:
            self._nodes = [RealRank(replica, group.within, self.exchange.inner)]
        self._pipeline = background.Pipeline(self.exchange.buckets_in_flight)

    @contextmanager
    def working(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            uneven.explain(error, self.group)
            raise

    def call(self, method: str, *args: Any) -> None:
        _expect_none(getattr(self.exchange, method)(self.replica, self.group, *args), method)

    def start_bucket(self, bucket: Sequence[Bucket], gradients: Sequence[Gradients]) -> None:
        operation = self.exchange.reduce_bucket(self.replica, self.group, bucket[0], gradients[0])
        if operation is not None:
            self._pipeline.start(operation)

    def finish_buckets(self) -> None:
        self._pipeline.drain()

    def announce(self) -> None:
        self.group.announce()

    def all_gather(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        # A rank knows its census entry without asking its GPU. So the entry stays on the CPU where
        # the group allows it, and reading the result does not wait for a device.
        own = tensors[0]
        if not self.group.takes_cpu_tensors:
            own = own.to(self.replica.device, non_blocking=True)
        table = own.reshape(1, -1).repeat(self.group.world_size, 1)
        background.wait(background.all_gather_([[row] for row in table], self.group))
        return [table.view(-1)]

    def copy_from_rank_0(self, tensors: Sequence[Iterable[Tensor]]) -> None:
        copy_from_rank_0(tensors[0], self.replica.device, self.group)

    def gather_objects(self, values: Sequence[Any], recipient: int | None = None) -> list[Any]:
        return uneven.gather_objects(values[0], self.group.process_group, recipient)


class SimulatedRanks(Ranks):
    overlaps = False

    def __init__(
        self, replicas: Sequence[Replica], group: SimulatedGroup, exchange: Exchange | None = None
    ) -> None:
        super().__init__(replicas, "simulated_", exchange)
        self.group = group
        nodes = [(own, node) for node, own in group.within(replicas) if node is not group]
        self._nodes = [_SimulatedNode(own, node, self.exchange.inner) for own, node in nodes]
        self._left = self._values_of_rank_0()

    @contextmanager
    def working(self) -> Iterator[None]:
        # The caller sees only rank 0's groups. A value that they have set there since our last call
        # is one that every real rank would have set. Any other is rank 0's own.
        for (number, key), (value, version) in self._values_of_rank_0().items():
            left = self._left.get((number, key))
            if left is None or left[0] is not value or left[1] != version:
                for replica in self.replicas[1:]:
                    replica.groups[number][key] = value
        try:
            with one_thread():
                yield
        finally:
            self._left = self._values_of_rank_0()

    def call(self, method: str, *args: Any) -> None:
        method = f"simulated_{method}"
        _expect_none(getattr(self.exchange, method)(self.replicas, self.group, *args), method)

    def start_bucket(self, bucket: Sequence[Bucket], gradients: Sequence[Gradients]) -> None:
        self.exchange.simulated_reduce_bucket(self.replicas, self.group, bucket, gradients)

    def all_gather(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return simulated.all_gather(tensors, process_group=self.group)

    def copy_from_rank_0(self, tensors: Sequence[Iterable[Tensor]]) -> None:
        simulated_copy_from_rank_0(tensors, self.replicas[0].device, self.group)

    def gather_objects(self, values: Sequence[Any], recipient: int | None = None) -> list[Any]:
        return list(values)

    def _values_of_rank_0(self) -> dict[tuple[int, str], tuple[Any, int]]:
        """Each hyperparameter, with the number of times that a tensor has been changed in place."""
        return {
            (number, key): (value, version_of(value) if isinstance(value, Tensor) else 0)
            for number, group in enumerate(self.replicas[0].groups)
            for key, value in hyperparameters(group).items()
        }


class _SimulatedNode(SimulatedRanks):
    def working(self) -> Any:
        """The caller's hyperparameters reach a node from the object for all the ranks."""
        return one_thread()


def _expect_none(result: Any, method: str) -> None:
    if result is not None:
        raise TypeError(
            f"The exchange's {method}() returned a {type(result).__name__}, which nothing would "
            "use. Write the result into the gradients or the weights, in place."
        )


def _census_entry(replica: Replica, late: bool) -> Tensor:
    marks = [_NONE] * len(replica.params)
    for index, layout in replica.gradients_seen().items():
        marks[index] = _DENSE if layout == torch.strided else _SPARSE
    for index in replica.unfrozen():
        marks[index] = _UNFROZEN
    return torch.tensor([*marks, late], dtype=torch.uint8, device="cpu")


def _read_census(entries: Tensor, names: Sequence[str], first_rank: int) -> Census:
    table = entries.view(-1, len(names) + 1).cpu()
    *highest, late = table.amax(dim=0).tolist()
    for index, mark in enumerate(highest):
        if mark == _SPARSE or (mark == _UNFROZEN and table[:, index].min() != _UNFROZEN):
            column, name = table[:, index], names[index]
            has, lacks = first_rank + int(column.argmax()), first_rank + int(column.argmin())
            raise RuntimeError(
                f"On rank {has}, {name} {SPARSE}"
                if mark == _SPARSE
                else f"{name} was unfrozen on rank {has}, but not on rank {lacks}. {HALF_FROZEN}"
            )
    used = {index for index, mark in enumerate(highest) if mark == _DENSE}
    return Census(used, [i for i, mark in enumerate(highest) if mark == _UNFROZEN], bool(late))


def copy_from_rank_0(tensors: Iterable[Tensor], device: torch.device, group: RealGroup) -> None:
    """Overwrite tensors of any dtypes with rank 0's. They travel as a few runs of bytes."""
    for run in _runs(tensors):
        packed = _pack(run, device)
        background.wait(background.broadcast_(packed, group))
        if group.rank:
            _unpack(packed, run)


def simulated_copy_from_rank_0(
    tensors: Sequence[Iterable[Tensor]], device: torch.device, group: SimulatedGroup
) -> None:
    for run in zip(*map(_runs, tensors), strict=True):
        packed = simulated.broadcast([_pack(own, device) for own in run], process_group=group)
        for r in range(1, group.world_size):
            _unpack(packed[r], run[r])


def _runs(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """Runs of a sixteenth of the bytes, from 1 to 25 MiB, since each is copied to be sent.

    One copy of the whole model would take more memory than a sharded optimizer ever needs later.
    """
    tensors = list(tensors)
    limit = min(max(sum(tensor.nbytes for tensor in tensors) // 16, 2**20), LARGE_BYTES)
    runs: list[list[Tensor]] = []
    count = limit
    for tensor in tensors:
        if count >= limit:
            runs.append([])
            count = 0
        runs[-1].append(tensor)
        count += tensor.nbytes
    return runs


def _pack(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    return torch.cat([as_bytes(tensor.detach().contiguous()).to(device) for tensor in tensors])


def _unpack(packed: Tensor, tensors: Sequence[Tensor]) -> None:
    for tensor, values in zip(tensors, packed.split([t.nbytes for t in tensors]), strict=True):
        # Bytes can be viewed as a wider dtype only where they begin at a multiple of its size.
        aligned = values.clone() if values.storage_offset() % tensor.itemsize else values
        overwrite(tensor, aligned.view(tensor.dtype).view(tensor.shape))
