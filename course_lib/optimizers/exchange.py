"""What an exchange must do. An exchange is what the ranks send one another, and when."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from course_lib.memory import tensors_in
from course_lib.optimizers.saved import PLAIN, snapshot

if TYPE_CHECKING:
    from course_lib.collectives import RealGroup, SimulatedGroup
    from course_lib.optimizers.layouts import Bucket
    from course_lib.optimizers.replica import Replica

__all__ = ["Exchange", "ExchangeState"]

Step = Callable[..., Any]  # step(replica) has the rule update that rank's weights
Gradients = Mapping[int, Tensor]  # a bucket's, each as a vector, by the parameter's index

_TWINS = ("reduce_bucket", "reduce", "update")


class Exchange:
    """A method's communication. A subclass writes some of three methods, each as both twins.

    In a step they come in this order: `reduce_bucket` for each bucket, `reduce`, and `update`. The
    real twin gets this rank's replica. The simulated one gets lists by rank, and must let a rank
    read another's data only through a simulated collective.

    An exchange's attributes are its settings, which all ranks must share. Whatever changes during
    training belongs in `replica.state`, where `memory()` and checkpoints find it.

    Attributes:
        algorithm: what its checkpoints say that they are for. By default, the class's name.
        sharded: it needs a layout in which each element has one owner.
        in_backward: buckets leave during backward. Otherwise nothing is sent until the gradients
            are clipped or the step begins.
        takes_gradients: a bucket takes its gradients out of `.grad`, so that they can be freed.
        overlap: `update` may return while its messages are still travelling.
        buckets_in_flight: how many buckets may travel at once. A bucket whose messages have
            several phases makes room for the next as each phase ends.
        needs_own_gradients: it would be wrong if DDP averaged the gradients first.
        accepts_ddp: it can be given a `DistributedDataParallel` model.
        every_step: the ranks talk in every step, so the engine may take its census and share the
            buffers then. If not, the engine sends nothing in a step.
        weights_differ: the ranks' weights drift apart, so a checkpoint must hold each rank's.
        is_linear: scaling all the gradients scales its result alike, and changes nothing else. A
            loss scale is then divided out afterwards, so that small float16 gradients survive.
        ranks_per_node: the layout shares out the weights among each so many consecutive ranks, and
            the group has `within` and `across`. None means among all the ranks.
        inner: an exchange that each node runs by itself, so that it has gradients of its own.
    """

    algorithm: str | None = None
    sharded = False
    in_backward = False
    takes_gradients = False
    overlap = False
    buckets_in_flight = 1
    needs_own_gradients = True
    accepts_ddp = False
    every_step = True
    weights_differ = False
    is_linear = False
    ranks_per_node: int | None = None
    inner: Exchange | None = None

    def start(self, replica: Replica) -> None:
        """Check the settings, and set up `replica.state`, which is an empty dict. Send nothing."""

    def reduce_bucket(
        self, replica: Replica, group: RealGroup, bucket: Bucket, gradients: Gradients
    ) -> Any:
        """Reduce one bucket, and give the result to `replica.keep`. It may be a generator."""

    def simulated_reduce_bucket(
        self,
        replicas: Sequence[Replica],
        group: SimulatedGroup,
        bucket: Sequence[Bucket],
        gradients: Sequence[Gradients],
    ) -> None:
        """`reduce_bucket` for all ranks."""

    def reduce(self, replica: Replica, group: RealGroup) -> None:
        """Turn `replica.gradients()`, in place, into those that the update should use."""

    def simulated_reduce(self, replicas: Sequence[Replica], group: SimulatedGroup) -> None:
        """`reduce` for all ranks."""

    def update(self, replica: Replica, group: RealGroup, step: Step) -> None:
        """Call `step(replica)`, and send whatever must be sent before or after it."""
        step(replica)

    def simulated_update(
        self, replicas: Sequence[Replica], group: SimulatedGroup, step: Step
    ) -> None:
        """`update` for all ranks."""
        for replica in replicas:
            step(replica)


def written_methods(exchange: Exchange, prefix: str) -> set[str]:
    """Which of the three methods `exchange` has for one twin, whose names begin with `prefix`."""
    if not isinstance(exchange, Exchange):
        raise TypeError(
            f"exchange must be an instance of an Exchange, such as Mean(), not {exchange!r}."
        )

    def has(name: str) -> bool:
        return getattr(type(exchange), name) is not getattr(Exchange, name)

    for name in _TWINS:
        if (has(name) or has(f"simulated_{name}")) and not has(prefix + name):
            raise TypeError(
                f"{type(exchange).__name__} has only one twin of {name}(), and this optimizer "
                f"needs the other: write {prefix}{name}()."
            )
    written = {name for name in _TWINS if has(prefix + name)}
    if not written:
        raise TypeError(
            f"{type(exchange).__name__} has none of the methods {', '.join(_TWINS)}, so its ranks "
            "would never talk. Is a name misspelt?"
        )
    if not exchange.every_step and written != {"update"}:
        raise TypeError(
            f"{type(exchange).__name__} says every_step = False, so only its update() would be "
            "called. Move the rest of its communication there."
        )
    return written


class ExchangeState:
    """What an exchange keeps on one rank between steps. This base class keeps nothing.

    `replica.state` is a dict to begin with, which suits most methods. An exchange that wants a
    checkpoint format of its own replaces it, in `start`, with an instance of a subclass.
    """

    differs = False  # among ranks, so that a checkpoint takes a collective
    reads_stored = False  # `prepare_load` can take tensors that are still on disk, as `Stored`

    def check_group(self, group: Mapping[str, Any]) -> None:
        """Raise if the exchange cannot take this parameter group."""

    def grow(self) -> None:
        """Parameters have been added or unfrozen."""

    def tensors(self) -> Iterable[Tensor]:
        """What `memory()` should count."""
        return ()

    def local_state(self) -> dict[str, Any]:
        """A copy of what this rank adds to a checkpoint, on the CPU."""
        return {}

    def join(self, by_rank: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """The checkpoint's entries, from every rank's `local_state()`."""
        return by_rank[0]

    def own_parts(self) -> dict[str, Any] | None:
        """For `save`: the checkpoint's entries, with None for what only other ranks have.

        If it returns None, rank 0 must collect every rank's `local_state()`, and write it all.
        """
        return None if self.differs else self.local_state()

    def prepare_load(self, saved: Mapping[str, Any]) -> Callable[[], None]:
        """Do all of a load that can fail, and change nothing. The result completes it."""
        return lambda: None


class StateDict(ExchangeState, dict[Any, Any]):
    """A dict that is one rank's own. A checkpoint lists every rank's, under "exchange_state"."""

    differs = reads_stored = True

    def __init__(self, replica: Replica) -> None:
        super().__init__()
        self._replica = replica
        self._on_exchange = len(list(tensors_in(vars(replica.exchange))))

    def check_after_step(self) -> None:
        exchange = self._replica.exchange
        if len(list(tensors_in(vars(exchange)))) > self._on_exchange:
            raise RuntimeError(
                f"{type(exchange).__name__} has stored a tensor on itself. The simulated ranks "
                "would share it, and a checkpoint would lose it. Keep it in replica.state."
            )

    def tensors(self) -> Iterable[Tensor]:
        return tensors_in(self)

    def own_parts(self) -> dict[str, Any]:
        own, replica = self.local_state()["exchange_state"], self._replica
        return {
            "exchange_state": [
                own if r == replica.rank else None for r in range(replica.world_size)
            ]
        }

    def local_state(self) -> dict[str, Any]:
        if any(isinstance(key, Tensor) for key in self):
            raise TypeError(
                "replica.state has a tensor as a key, which a checkpoint could not match to its "
                "parameter again. Use the parameter's name, as replica.gradients() does."
            )
        return {"exchange_state": snapshot(self)}

    def join(self, by_rank: Sequence[dict[str, Any]]) -> dict[str, Any]:
        return {"exchange_state": [own["exchange_state"] for own in by_rank]}

    def prepare_load(self, saved: Mapping[str, Any]) -> Callable[[], None]:
        replica, by_rank = self._replica, saved.get("exchange_state", ())
        fits = len(by_rank) == replica.world_size
        own = snapshot(by_rank[replica.rank], replica.device) if fits else {}
        if not fits and (saved["algorithm"] == PLAIN or any(by_rank)):
            whose = f"was saved on {len(by_rank)} ranks" if by_rank else "is a plain optimizer's"
            warnings.warn(
                f"The checkpoint {whose}, so on {replica.world_size} the state of "
                f"{type(replica.exchange).__name__} starts again.",
                stacklevel=2,
            )

        def complete() -> None:
            self.clear()
            self.update(own)
            if not fits:
                replica.exchange.start(replica)

        return complete
