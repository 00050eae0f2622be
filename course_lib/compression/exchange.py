"""The exchange of data parallelism with `compress=`: every rank gets the same approximate mean.

Its checkpoint adds "residuals": for each rank, by parameter index, what the compressor keeps.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from course_lib.collectives import RealGroup, SimulatedGroup, background
from course_lib.compression.compressor import Compressor, Kept, check_compressor
from course_lib.compression.feedback import (
    Result,
    compressed_mean,
    mean_of_kept,
    simulated_compressed_mean,
)
from course_lib.memory import tensors_in
from course_lib.optimizers import Exchange, ExchangeState, Replica
from course_lib.optimizers.exchanges.exchange import Step
from course_lib.optimizers.guards.model import refuse_complex
from course_lib.optimizers.saved import PLAIN, RESIDUALS, snapshot


class CompressedMean(Exchange):
    """It waits for the step or for clipping, and does not send during backward.

    That way several backward passes are compressed once, a loss scale is divided out before it can
    enter a residual, and a step that is skipped leaves the residuals as they were.
    """

    algorithm = PLAIN

    def __init__(self, compress: Compressor) -> None:
        self.compress = compress

    def start(self, replica: Replica) -> None:
        check_compressor(self.compress)
        replica.state = Residuals(replica)

    def reduce(self, replica: Replica, group: RealGroup) -> None:
        for g, kept, take in replica.state.buckets():
            take(background.wait(compressed_mean(self.compress, g, kept, group)))

    def simulated_reduce(self, replicas: Sequence[Replica], group: SimulatedGroup) -> None:
        for bucket in zip(*(replica.state.buckets() for replica in replicas), strict=True):
            g, kept, take = zip(*bucket, strict=True)
            for r, result in enumerate(simulated_compressed_mean(self.compress, g, kept, group)):
                take[r](result)

    def update(self, replica: Replica, group: RealGroup, step: Step) -> None:
        replica.state.commit()
        step(replica)

    def simulated_update(
        self, replicas: Sequence[Replica], group: SimulatedGroup, step: Step
    ) -> None:
        for replica in replicas:
            replica.state.commit()
            step(replica)


class Residuals(ExchangeState):
    """What the compressor keeps on one rank, by parameter index."""

    differs = listed_by_rank = reads_stored = True

    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        self.kept: dict[int, Kept] = {}
        self.next: dict[int, Kept] = {}  # what to keep, if the step is taken

    def check_group(self, group: Mapping[str, Any]) -> None:
        refuse_complex("Compression", self.replica.model, group)

    def buckets(self) -> Iterator[tuple[list[Tensor], list[Kept], Callable[[Result], None]]]:
        """Each bucket's gradients, what is kept for them, and a function that takes the result."""
        self.next, params = {}, self.replica.params
        for bucket in self.replica.buckets:
            g = {i: g for i in bucket.indices if (g := params[i].grad) is not None and g.numel()}

            def take(result: Result, g: dict[int, Tensor] = g) -> None:
                for index, mean, kept in zip(g, *result, strict=True):
                    g[index].copy_(mean)
                    self.next[index] = kept

            if g:
                yield list(g.values()), [self.kept.get(index, {}) for index in g], take

    def commit(self) -> None:
        """A gradient that has been discarded since it was reduced leaves no residual."""
        params = self.replica.params
        self.kept |= {i: kept for i, kept in self.next.items() if params[i].grad is not None}
        self.next = {}

    def tensors(self) -> Iterable[Tensor]:
        return tensors_in([self.kept, self.next])

    def own_parts(self) -> dict[str, Any]:
        return {RESIDUALS: dict(sorted(self.kept.items()))}

    def prepare_load(self, saved: Mapping[str, Any]) -> Callable[[], None]:
        replica, by_rank = self.replica, saved.get(RESIDUALS, [{}])
        if len(by_rank) == replica.world_size:
            by_rank = [by_rank[replica.rank]]
        kept = {
            index: mean_of_kept([snapshot(own[index], replica.device) for own in by_rank])
            for index in by_rank[0]
        }

        def complete() -> None:
            self.kept, self.next = kept, {}

        return complete
