"""What an exchange tells the engine about itself."""

from typing import Any


class ExchangeFlags:
    """The base of `Exchange`. A subclass sets those in which it differs.

    Attributes:
        algorithm: what its checkpoints say that they are for. By default, the class's name.
        sharded: it needs a layout in which each element has one owner.
        in_backward: buckets leave during backward. Otherwise nothing is sent until the gradients
            are clipped or the step begins.
        takes_gradients: what `reduce_bucket` keeps replaces `.grad`, as it always does under a
            sharded layout. If not, `.grad` stays the rank's own, and is sent again if it changes.
        keeps_whole_gradient: a rank does not free the gradient that it has sent, as at ZeRO-1.
        overlap: `update` may return while its messages are still travelling.
        buckets_in_flight: how many buckets may travel at once. A bucket whose messages have
            several phases makes room for the next as each phase ends.
        needs_own_gradients: it would be wrong if DDP averaged the gradients first.
        accepts_ddp: it can be given a `DistributedDataParallel` model.
        every_step: the ranks talk in every step, so the engine may gather the
            used-parameter mask and share the buffers then. If not, it sends nothing in a step.
        weights_differ: the ranks' weights drift apart, so a checkpoint must hold each rank's.
        is_linear: scaling all the gradients scales its result alike, so a loss scale can be divided
            out afterwards.
        ranks_per_node: the layout shares out the weights among each so many consecutive ranks, and
            the group has `within` and `across`. None means among all the ranks.
        inner: an exchange that each node runs by itself, so that it has gradients of its own.
    """

    algorithm: str | None = None
    sharded = False
    in_backward = False
    takes_gradients = False
    keeps_whole_gradient = False
    overlap = False
    buckets_in_flight = 1
    needs_own_gradients = True
    accepts_ddp = False
    every_step = True
    weights_differ = False
    is_linear = False
    ranks_per_node: int | None = None
    inner: "ExchangeFlags | None" = None

    def shared_settings(self) -> dict[str, Any]:
        """What all ranks must agree on."""
        return vars(self)
