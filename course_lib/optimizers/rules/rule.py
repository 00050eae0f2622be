"""What a rule must do. A rule is how an owner updates its pieces, and it never communicates."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from course_lib.optimizers.layouts.pieces import Piece
from course_lib.optimizers.rules.owner import Owner
from course_lib.optimizers.saved import as_held

Entries = dict[int, Any]  # each parameter's state, by its index, as in a checkpoint


class Rule:
    """One rank's rule. The engine builds it as `YourRule(replica, **keywords)`.

    Any `torch.optim` class can serve as a rule, so subclass this only for one that needs pieces of
    its own kind, as Shampoo needs blocks.

    Attributes:
        algorithm: what its checkpoints say that they are for. None leaves that to the exchange.
        defaults: the hyperparameters of a group that gives none of its own.
        settings: any other settings, which all ranks must share.
        state: its tensors, nested in any way. `memory()` counts them.
        reads_stored: `prepare_load` can take tensors that are still on disk, as `Stored`.
    """

    algorithm: str | None = None
    reads_stored = False

    def __init__(self, replica: Owner) -> None:
        self.replica = replica
        self.defaults: dict[str, Any] = {}
        self.settings: dict[str, Any] = {}
        self.state: dict[Any, Any] = {}

    def check_group(self, group: dict[str, Any]) -> None:
        """Fill in a parameter group's defaults, and raise if the rule cannot take it."""
        for key, value in self.defaults.items():
            group.setdefault(key, value)

    def start(self) -> None:
        """Begin with no state, from the weights as they are now."""
        self.reset()

    def reset(self) -> None:
        """Forget the state. The old one is left whole, since the caller may have kept it."""
        self.state = {}

    def add_group(self, group: dict[str, Any]) -> None:
        """`group` has just joined the replica's groups."""

    def add_pieces(self, pieces: Sequence[Piece], saved: Entries) -> None:
        """This rank now owns `pieces` too. `saved` has any state that was loaded for them."""
        raise NotImplementedError

    def step(self, weights: Mapping[Piece, Tensor], /) -> None:
        """Update `weights`, a vector for each owned piece, in place.

        `replica.gradient_of(piece)` is the mean gradient, or None if no rank had one.
        """
        raise NotImplementedError

    def key_in_state(self, index: int) -> Any:
        """What `optimizer.state[p]` stands for in `state`."""
        return self.replica.params[index]

    def local_state(self) -> Entries:
        """A copy of this rank's state, on the CPU, for inspection."""
        return as_held(self.own_parts())

    def own_parts(self) -> Entries:
        """What this rank has of a checkpoint's state, with a `Part` for each tensor that is cut up.

        `Piece.add_to` makes those. The tensors are the live ones, and not copies. The entries must
        not say who owns what, so that any number of ranks can load them.
        """
        raise NotImplementedError(f"{type(self).__name__} needs own_parts(), to save its state.")

    def prepare_load(self, saved: Mapping[str, Any]) -> Callable[[], None]:
        """Do all of a load that can fail, and change nothing. The result completes it."""
        raise NotImplementedError
