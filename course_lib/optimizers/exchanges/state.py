"""What an exchange keeps on one rank between steps, and how that is saved and loaded."""

import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor

from course_lib.memory import tensors_in
from course_lib.optimizers.exchanges.exchange import Exchange
from course_lib.optimizers.exchanges.replica import Replica
from course_lib.optimizers.rules.masters import Masters
from course_lib.optimizers.rules.torch_rule import TorchRule
from course_lib.optimizers.saved import PLAIN, snapshot


class ExchangeState:
    """What an exchange keeps on one rank between steps. This base class keeps nothing.

    `replica.state` is a dict to begin with, which suits most methods. An exchange that wants a
    checkpoint format of its own replaces it, in `start`, with an instance of a subclass.
    """

    differs = False  # among ranks, so that a checkpoint takes a collective
    listed_by_rank = False  # a checkpoint has a list for each of `own_parts`, with every rank's
    reads_stored = False  # `prepare_load` can take tensors that are still on disk, as `Stored`

    def check_group(self, group: Mapping[str, Any]) -> None:
        """Raise if the exchange cannot take this parameter group."""

    def grow(self) -> None:
        """Parameters have been added or unfrozen."""

    # Only compression, which has a residual for each gradient, needs the next four.

    def as_grad(self, index: int, mean: Tensor, note: Any) -> Tensor:
        """The tensor that is to be `.grad`. `note` is what the exchange noted as it reduced it."""
        return mean

    def note_of(self, gradient: Tensor | None) -> Any:
        """Undo `as_grad`, for a gradient that is about to be reduced again."""

    def unscale(self, scale: float, overflowed: bool) -> None:
        """The gradients have just been divided by this loss scale."""

    def forget_gradients(self) -> None:
        """They have been used or discarded, or a new backward pass is beginning."""

    def tensors(self) -> Iterable[Tensor]:
        """What `memory()` should count."""
        return ()

    def own_parts(self) -> dict[str, Any]:
        """What this rank adds to a checkpoint, with the live tensors and not copies.

        The ranks' entries are merged, so None can stand for what only other ranks have.
        """
        if list(self.tensors()):
            raise NotImplementedError(f"{type(self).__name__} needs own_parts(), to be saved.")
        return {}

    def prepare_load(self, saved: Mapping[str, Any]) -> Callable[[], None]:
        """Do all of a load that can fail, and change nothing. The result completes it."""
        return lambda: None


class StateDict(ExchangeState, dict[Any, Any]):
    """A dict that is one rank's own. A checkpoint lists every rank's, under "exchange_state"."""

    differs = listed_by_rank = reads_stored = True

    def __init__(self, replica: Replica, exchange: Exchange) -> None:
        super().__init__()
        self._replica, self._exchange = replica, exchange
        self._on_exchange = len(list(tensors_in(vars(exchange))))

    def check_after_step(self) -> None:
        exchange = self._exchange
        if len(list(tensors_in(vars(exchange)))) > self._on_exchange:
            raise RuntimeError(
                f"{type(exchange).__name__} has stored a tensor on itself. The simulated ranks "
                "would share it, and a checkpoint would lose it. Keep it in replica.state."
            )

    def tensors(self) -> Iterable[Tensor]:
        return tensors_in(self)

    def own_parts(self) -> dict[str, Any]:
        if any(isinstance(key, Tensor) for key in self):
            raise TypeError(
                "replica.state has a tensor as a key, which a checkpoint could not match to its "
                "parameter again. Use the parameter's name, as replica.gradients() does."
            )
        return {"exchange_state": dict(self)}

    def prepare_load(self, saved: Mapping[str, Any]) -> Callable[[], None]:
        replica, by_rank = self._replica, saved.get("exchange_state", ())
        fits = len(by_rank) == replica.world_size
        own = snapshot(by_rank[replica.rank], replica.device) if fits else {}
        if not fits and (saved["algorithm"] == PLAIN or any(by_rank)):
            whose = f"was saved on {len(by_rank)} ranks" if by_rank else "is a plain optimizer's"
            warnings.warn(
                f"The checkpoint {whose}, so on {replica.world_size} the state of "
                f"{type(self._exchange).__name__} starts again.",
                stacklevel=2,
            )

        def complete() -> None:
            self.clear()
            self.update(own)
            if not fits:
                self._exchange.start(replica)

        return complete


def start_replica(replica: Replica, exchange: Exchange) -> None:
    """Begin with no state, from the weights as they are now."""
    weakly = weakref.proxy(replica)  # so that its memory is freed as soon as it is dropped
    replica.state = StateDict(weakly, exchange)
    replica.masters = None  # first, so that the old ones are freed
    replica.masters = Masters(weakly, replica.layout.sharded) if replica.master_weights else None
    if replica.masters and not (replica.layout.sharded or isinstance(replica.rule, TorchRule)):
        raise TypeError(
            f"Under the layout Replicated, {type(replica.rule).__name__} steps the parameters "
            "themselves, so its 16-bit parameters cannot have master weights. Write it as a "
            "torch.optim class, or pass master_weights=False."
        )
    replica.rule.start()
    exchange.start(weakly)
    for group in replica.groups:
        replica.state.check_group(group)
