"""Ranks in nodes: each n consecutive ranks share a machine, where they talk quickly.

With two nodes of two ranks, the groups *within* nodes are {0, 1} and {2, 3}. The groups *across*
them are {0, 2} and {1, 3}: each rank with its *counterparts*, which have its place in their nodes.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from course_lib.collectives.real_group import RealGroup
from course_lib.collectives.simulated_group import SimulatedGroup
from course_lib.torch_internals import timeout_of

__all__ = ["RealNodes", "SimulatedNodes"]

# Each process group's subgroups, by ranks_per_node. Every one holds sockets, so they are made once.
_subgroups = WeakIdKeyDictionary()


class RealNodes(RealGroup):
    """A group with `within` and `across`. Every rank of it must build this together."""

    def __init__(self, group: RealGroup, ranks_per_node: int) -> None:
        super().__init__(group.process_group, group.collectives)
        check_ranks_per_node(ranks_per_node, self.world_size)
        within = across = group.process_group
        if self.world_size > 1:
            parent = group.process_group or dist.group.WORLD
            assert parent is not None
            made = _subgroups.setdefault(parent, {})
            if ranks_per_node not in made:
                levels = _nodes(self.members, ranks_per_node), _places(self.members, ranks_per_node)
                made[ranks_per_node] = [_own_group(level, parent) for level in levels]
            within, across = made[ranks_per_node]
        self._within = RealGroup(within, group.collectives)
        self._across = RealGroup(across, group.collectives)

    @property
    def within(self) -> RealGroup:
        return self._within

    @property
    def across(self) -> RealGroup:
        return self._across


class SimulatedNodes(SimulatedGroup):
    """A group whose `within` and `across` go through its nodes, and its sets of counterparts."""

    def __init__(self, group: SimulatedGroup, ranks_per_node: int) -> None:
        super().__init__(group.members)
        check_ranks_per_node(ranks_per_node, self.world_size)
        self.ranks_per_node = ranks_per_node

    def within(self, *by_rank: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
        shares = (_nodes(values, self.ranks_per_node) for values in (self.members, *by_rank))
        return ((SimulatedGroup(members), *own) for members, *own in zip(*shares, strict=True))

    def across(self, *by_rank: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
        shares = (_places(values, self.ranks_per_node) for values in (self.members, *by_rank))
        return ((SimulatedGroup(members), *own) for members, *own in zip(*shares, strict=True))


def in_groups(
    collective: Callable[..., list[Tensor]],
    groups: Callable[..., Iterator[tuple[Any, ...]]],  # a `SimulatedNodes`' `within` or `across`
    tensors: Sequence[Tensor],
) -> list[Tensor]:
    """Call a simulated collective in each group. `tensors` and the result are lists by rank."""
    results: dict[int, Tensor] = {}
    for group, ranks, own in groups(range(len(tensors)), tensors):
        results.update(zip(ranks, collective(own, process_group=group), strict=True))
    return [results[r] for r in range(len(tensors))]


def check_ranks_per_node(ranks_per_node: Any, world_size: int) -> None:
    if type(ranks_per_node) is not int or ranks_per_node < 1 or world_size % ranks_per_node:
        fitting = [n for n in range(1, world_size + 1) if world_size % n == 0]
        raise ValueError(
            f"ranks_per_node must divide the {world_size} ranks into equal nodes, so it can be "
            f"{' or '.join(map(str, fitting))}, but not {ranks_per_node!r}."
        )


def _nodes(by_rank: Sequence[Any], n: int) -> list[Sequence[Any]]:
    return [by_rank[first : first + n] for first in range(0, len(by_rank), n)]


def _places(by_rank: Sequence[Any], n: int) -> list[Sequence[Any]]:
    return [by_rank[place::n] for place in range(n)]


def _own_group(groups: Sequence[Sequence[int]], parent: dist.ProcessGroup) -> dist.ProcessGroup:
    """Make all of `groups`, with their parent's backend and timeout, and return this rank's."""
    # If the parent leaves some ranks out, those are not here to take part.
    is_local = dist.get_world_size(parent) < dist.get_world_size()
    backend = None if parent is dist.group.WORLD else dist.get_backend(parent)
    own: Any = None
    for members in groups:
        is_own = dist.get_rank() in members
        if is_own or not is_local:
            made = dist.new_group(
                list(members), timeout_of(parent), backend, use_local_synchronization=is_local
            )
            own = made if is_own else own
    return own
