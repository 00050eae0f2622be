"""The exchange of `LocalSGD` with fragments, compression or nodes.

The weights go fragment by fragment. Each is copied, travels while training goes on, and is then
merged. With nodes, a rank sends only the pieces that it owns, and only to its counterparts.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache

from torch import Tensor

from course_lib.collectives import RealGroup, SimulatedGroup, background, wide
from course_lib.collectives.background import Operation
from course_lib.collectives.flat import flatten, unflatten
from course_lib.compression import Compressor
from course_lib.compression.compressor import check_compressor
from course_lib.compression.feedback import Result, compressed_mean, simulated_compressed_mean
from course_lib.local_sgd.exchange import EveryHSteps, check_rounds_end_together
from course_lib.local_sgd.fragments import Fragments, check_keep_local, check_timing, count_of
from course_lib.local_sgd.journey import Journey
from course_lib.local_sgd.rank import Outer
from course_lib.local_sgd.schedule import Schedule, check_count, check_schedule
from course_lib.local_sgd.streaming_rank import StreamingRank
from course_lib.optimizers import Exchange, Piece, Replica
from course_lib.optimizers.exchanges.broadcast import copy_from_rank_0, simulated_copy_from_rank_0
from course_lib.optimizers.exchanges.exchange import Step

__all__: list[str] = []


class Streaming(EveryHSteps):
    """`LocalSGD` explains the settings. `inner` is what the ranks of a node send one another."""

    def __init__(
        self,
        schedule: Schedule,
        average_state: Iterable[str],
        outer: Outer | None,
        start_step: int,
        compress: Compressor | None,
        fragments: Fragments,
        delay: int,
        keep_local: float,
        inner: Exchange | None = None,
        ranks_per_node: int | None = None,
    ) -> None:
        super().__init__(schedule, average_state, outer, start_step)
        self.compress, self.fragments = compress, fragments
        self.delay, self.keep_local = delay, keep_local
        self.inner, self.ranks_per_node = inner, ranks_per_node
        self.alone = inner or Exchange()  # how a worker steps by itself
        if inner is not None:  # the gradients are its business, so its settings are ours too
            vars(self).update(vars(inner), sharded=inner.sharded)

    def start(self, replica: Replica) -> None:
        check_schedule(self.schedule)
        check_count("start_step", self.start_step, 0)
        check_timing(self.schedule, count_of(self.fragments), self.delay)
        check_keep_local(self.keep_local)
        if self.compress is not None:
            check_compressor(self.compress)
        self.alone.start(replica)
        replica.state = StreamingRank(replica, self)

    def update(self, replica: Replica, group: RealGroup, step: Step) -> None:
        # 1. The worker takes a step by itself.
        rank: StreamingRank = replica.state
        rank.begin_step(self.schedule)
        self.alone.update(replica, group.within, step)

        # 2. Once a round, the workers compare their counts, and average their buffers.
        fragment, steps_left = rank.next_merge()
        problem = self.meet(replica, group) if rank.clock.round_is_over else None

        # 3. The next fragment leaves `delay` steps before it is due.
        if steps_left == self.delay:
            rank.take(fragment)
        self.send(replica, group)

        # 4. When it is due, wait for whatever has not arrived, and merge it.
        if not steps_left:
            self.merge(replica, group, fragment, self.keep_local)
        elif rank.journey:
            rank.journey.keep_pace(self.delay - steps_left, self.delay)
        if problem:
            raise problem

    def simulated_update(
        self, replicas: Sequence[Replica], group: SimulatedGroup, step: Step
    ) -> None:
        # 1. The worker takes a step by itself. The ranks share a schedule, so it is asked once.
        ranks: list[StreamingRank] = [replica.state for replica in replicas]
        schedule = self.schedule
        once = cache(lambda *question: schedule(*question)) if callable(schedule) else schedule
        for rank in ranks:
            rank.begin_step(once)
        for node, of_node in group.within(replicas):
            self.alone.simulated_update(of_node, node, step)

        # 2. Once a round, the workers compare their counts, and average their buffers.
        fragment, steps_left = ranks[0].next_merge()
        is_over = check_rounds_end_together(replicas)
        problem = self.simulated_meet(replicas, group) if is_over else None

        # 3. The next fragment leaves `delay` steps before it is due.
        for rank in ranks if steps_left == self.delay else ():
            rank.take(fragment)
        self.simulated_send(replicas, group)

        # 4. When it is due, merge it.
        if not steps_left:
            self.simulated_merge(replicas, group, fragment, self.keep_local)
        if problem:
            raise problem

    def sync(self, replica: Replica, group: RealGroup) -> None:
        """Merge every fragment now, and keep nothing local. What was travelling is out of date."""
        rank: StreamingRank = replica.state
        rank.wait()
        rank.land()
        problem = self.meet(replica, group)
        for fragment in range(len(rank.fragments)):
            rank.take(fragment)
            self.send(replica, group)
            self.merge(replica, group, fragment, keep_local=0)
        if problem:
            raise problem

    def simulated_sync(self, replicas: Sequence[Replica], group: SimulatedGroup) -> None:
        ranks: list[StreamingRank] = [replica.state for replica in replicas]
        for rank in ranks:
            rank.land()
        problem = self.simulated_meet(replicas, group)
        for fragment in range(len(ranks[0].fragments)):
            for rank in ranks:
                rank.take(fragment)
            self.simulated_send(replicas, group)
            self.simulated_merge(replicas, group, fragment, keep_local=0)
        if problem:
            raise problem

    def meet(self, replica: Replica, group: RealGroup) -> RuntimeError | None:
        group.announce()
        problem = self.average(replica, group.across)
        if self.inner and replica.broadcast_buffers:
            copy_from_rank_0(replica.model.buffers(), replica.device, group.within)
        return problem

    def simulated_meet(
        self, replicas: Sequence[Replica], group: SimulatedGroup
    ) -> RuntimeError | None:
        problems = [self.simulated_average(own, across) for across, own in group.across(replicas)]
        if self.inner and replicas[0].broadcast_buffers:
            for node, own in group.within(replicas):
                simulated_copy_from_rank_0([r.model.buffers() for r in own], own[0].device, node)
        return next(filter(None, problems), None)

    def send(self, replica: Replica, group: RealGroup) -> None:
        """Start to average the fragment: its outer gradient, compressed, or else its weights."""
        rank, across, device = replica.state, group.across, replica.device
        if not rank.must_send:
            return
        if self.compress is not None:
            g, kept = rank.outer_gradients()
            operation = compressed_mean(self.compress, g, kept, across)
            rank.journey = Journey(operation, self.compress.phases(across, device))
        else:
            weights = list(rank.sent.values())
            phases = background.phases_of_all_reduce(sum(w.nbytes for w in weights), across, device)
            rank.journey = Journey(_mean(weights, across), phases)

    def simulated_send(self, replicas: Sequence[Replica], group: SimulatedGroup) -> None:
        for across, ranks in group.across([replica.state for replica in replicas]):
            if not ranks[0].must_send:
                continue
            if self.compress is not None:
                g, kept = zip(*(rank.outer_gradients() for rank in ranks), strict=True)
                results = simulated_compressed_mean(self.compress, g, kept, across)
            else:
                results = simulated_mean([list(rank.sent.values()) for rank in ranks], across)
            for rank, result in zip(ranks, results, strict=True):
                rank.result = result

    def merge(self, replica: Replica, group: RealGroup, fragment: int, keep_local: float) -> None:
        """In a node, each rank merges its own pieces, and the inner exchange gathers them."""
        replica.state.wait()
        replica.wait_for_weights()
        self.alone.update(replica, group.within, _merging(fragment, keep_local))

    def simulated_merge(
        self, replicas: Sequence[Replica], group: SimulatedGroup, fragment: int, keep_local: float
    ) -> None:
        for node, of_node in group.within(replicas):
            self.alone.simulated_update(of_node, node, _merging(fragment, keep_local))


def _mean(weights: Sequence[Tensor], group: RealGroup) -> Operation[Result]:
    mean = yield from background.all_reduce([w.view(-1) for w in weights], group, group.world_size)
    return unflatten(mean, weights), []


def simulated_mean(weights: Sequence[Sequence[Tensor]], group: SimulatedGroup) -> list[Result]:
    flat = [flatten(own) for own in weights]
    means = wide.all_reduce(flat, group, group.world_size, flat[0].dtype)
    return [(unflatten(mean, own), []) for mean, own in zip(means, weights, strict=True)]


def _merging(fragment: int, keep_local: float) -> Step:
    def merge(replica: Replica, vectors: Mapping[Piece, Tensor] | None = None) -> None:
        replica.state.merge(fragment, keep_local, vectors)

    return merge
