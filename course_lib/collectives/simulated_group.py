"""A group of simulated ranks."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any


class SimulatedGroup:
    """The simulated ranks that talk to one another, given by their global ranks.

    Any simulated collective takes it as `process_group=`, with a tensor for each member. Traces
    then count the bytes under the global ranks, as those of a real subgroup do.
    """

    def __init__(self, members: Iterable[int]) -> None:
        self.members = tuple(members)
        self.world_size = len(self.members)
        are_ranks = all(isinstance(rank, int) and rank >= 0 for rank in self.members)
        if not (self.members and are_ranks and len(set(self.members)) == self.world_size):
            raise ValueError(
                f"A group needs one or more different ranks, from 0 up, not {list(self.members)}."
            )

    def within(self, *by_rank: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
        """Each node's group, with its ranks' entries from these lists.

        Unless this is a `SimulatedNodes`, there is only the whole group.
        """
        yield self, *by_rank

    def across(self, *by_rank: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
        """Likewise for each replica group, whose ranks have the same place in their nodes."""
        yield self, *by_rank
