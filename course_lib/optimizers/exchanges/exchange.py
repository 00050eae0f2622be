"""What an exchange must do. An exchange is what the ranks send one another, and when."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from course_lib.collectives import RealGroup, SimulatedGroup
from course_lib.optimizers.exchanges.flags import ExchangeFlags
from course_lib.optimizers.exchanges.replica import Replica
from course_lib.optimizers.layouts.pieces import Bucket

Step = Callable[..., Any]  # step(replica) has the rule update that rank's weights
Gradients = Mapping[int, Tensor]  # a bucket's, each as a vector, by the parameter's index

_TWINS = ("reduce_bucket", "reduce", "update")


class Exchange(ExchangeFlags):
    """A method's communication. A subclass writes some of three methods, each as both twins.

    In a step they come in this order: `reduce_bucket` for each bucket, `reduce`, and `update`. The
    real twin gets this rank's replica. The simulated one gets lists by rank, and must let a rank
    read another's data only through a simulated collective.

    The twins are methods of one class, so that they share their settings and can be read together.
    An exchange's attributes are its settings, which all ranks must share. Whatever changes during
    training belongs in `replica.state`, where `memory()` and checkpoints find it. `flags.py` lists
    what else a subclass can say about itself.
    """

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
