"""The behaviour of every optimizer here, real or simulated, less all that communicates."""

import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from course_lib.collectives.chunks import check_rank
from course_lib.optimizers import checkpoint, edits
from course_lib.optimizers.replica import Replica, hyperparameters

__all__: list[str] = []

R = TypeVar("R", bound=Replica)

# A weak reference to the optimizer that has each parameter.
_claims = WeakIdKeyDictionary()


class _Hook(Protocol):
    def remove(self) -> None: ...


class BaseOptimizer(torch.optim.Optimizer, Generic[R]):
    """`_replicas` are those in this process: one for a real rank, and all for a simulation."""

    _algorithm = checkpoint.PLAIN  # what its checkpoints say they are for
    _also_reads: Sequence[str] = ()

    def __init__(self, replicas: Sequence[R], broadcast_buffers: bool) -> None:
        self._replicas: list[R] = []
        super().__init__(replicas[0].groups, replicas[0].defaults)
        self._replicas = list(replicas)
        self.world_size = replicas[0].world_size
        self._broadcast_buffers = broadcast_buffers
        self._closed: str | None = None
        self._syncing = True
        self._reduced = False  # whether the gradients have been reduced since they last changed
        self._reduced_in_backward = False
        self._consolidated: dict[str, Any] | None = None
        self._stamps: list[edits.GradientStamps] = []  # of each replica, once it has reduced
        self._hooks: list[_Hook] = []
        weakref.finalize(self, _remove, self._hooks)

        self._claim_parameters()
        self._copy_from_rank_0(lambda replica: replica.everything().values())
        self._share_buffers()
        for replica in replicas:
            replica.start()
        self.state = replicas[0].state  # type: ignore[assignment]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Reduce any gradients that are not yet reduced, and update. Returns `closure()`."""
        self._check_open()
        self._refuse_grad_scaler()
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad(), self._computing():
            self._adopt_assignments()
            self._spread_hyperparameters()
            self._reduce_once()
            self._consolidated = None
            self._update()
            self._after_update()
        self._forget_reduction()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discard the gradients, including any shards of them."""
        self._forget_reduction()
        for replica in self._replicas:
            replica.zero_grad(set_to_none)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Inside the block, backward sends nothing, and whole gradients build up on each rank."""
        before, self._syncing = self._syncing, False
        try:
            yield
        finally:
            self._syncing = before

    def close(self) -> None:
        """Remove the hooks, and leave a plain model. The state can still be saved."""
        self._closed = self._closed or "close() was called"
        _remove(self._hooks)

    def consolidate_state_dict(self, recipient_rank: int = 0) -> None:
        """Collect the whole state on one rank, for its `state_dict()`. Every rank must call it."""
        check_rank("recipient_rank", recipient_rank, self.world_size)
        self._adopt_assignments()
        self._consolidated = self._collect_state(recipient_rank)

    def state_dict(self, all_ranks: bool = False) -> dict[str, Any]:
        """A copy of the whole state, on the CPU. With `all_ranks`, every rank must call it."""
        self._adopt_assignments()
        first = self._replicas[0]
        if all_ranks or self.world_size == 1 or not first.state_differs:
            entries = self._collect_state(None)
        elif (entries := self._consolidated) is None:
            raise RuntimeError(
                "This rank has only its own part of the state. Call state_dict(all_ranks=True) on "
                "every rank; or, after the last step, consolidate_state_dict(recipient_rank) on "
                "every rank, and then state_dict() on the recipient."
            )
        assert entries is not None
        return checkpoint.assemble(self._algorithm, self.param_groups, entries)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take this rank's part of a whole state. If that raises, nothing has changed."""
        self._adopt_groups()
        readable = [self._algorithm, *self._also_reads]
        saved = checkpoint.read(state_dict, readable, self.param_groups, self._replicas[0].names)
        for complete in [replica.prepare_load(saved) for replica in self._replicas]:
            complete()
        self.state, self._consolidated = self._replicas[0].state, None  # type: ignore[assignment]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self._replicas:
            raise RuntimeError(
                "add_param_group is not supported, because the parameters are dealt out among "
                "buckets and ranks once. Build a new optimizer with all the groups in params=."
            )
        super().add_param_group(param_group)

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError(f"A {type(self).__name__} cannot be copied or pickled: use state_dict().")

    # What each algorithm adds.

    def _reduce(self) -> None:
        """Turn the ranks' own gradients into those that the update uses."""
        raise NotImplementedError

    def _update(self) -> None:
        raise NotImplementedError

    def _after_update(self) -> None:
        self._share_buffers()

    # What each twin adds.

    def _computing(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _copy_from_rank_0(self, tensors_of: Callable[[R], Iterable[Tensor]]) -> None:
        raise NotImplementedError

    def _gather(self, values: list[Any], recipient_rank: int | None) -> list[Any]:
        """From a value for each replica here to one for each rank. Empty off the recipient."""
        raise NotImplementedError

    def _norms(self, norm_type: float) -> list[Tensor]:
        """The whole gradient's norm, for each replica here. Sharded algorithms communicate."""
        return [replica.norm(norm_type) for replica in self._replicas]

    # Bookkeeping.

    def _clip(self, max_norm: float, norm_type: float) -> list[Tensor]:
        self._check_open()
        if not max_norm >= 0:
            raise ValueError(f"max_norm must be at least 0, not {max_norm}.")
        if not float(norm_type) > 0:
            raise ValueError(
                f"norm_type must be above 0, such as 2 or {math.inf}, not {norm_type}."
            )
        with torch.no_grad(), self._computing():
            self._reduce_once()
            norms = self._norms(float(norm_type))
            for replica, norm in zip(self._replicas, norms, strict=True):
                replica.clip(norm, max_norm)
            self._stamp_gradients()
        return norms

    def _reduce_once(self) -> None:
        if not self._reduced:
            self._reduce()
            self._reduced = True
            self._stamp_gradients()
        else:
            for replica, stamps in zip(self._replicas, self._stamps, strict=False):
                edits.warn_of_late_edits(stamps, replica.names, replica.step_reads_grad)

    def _stamp_gradients(self) -> None:
        self._stamps = [
            edits.GradientStamps(r.params) for r in self._replicas if r.watches_backward
        ]

    def _forget_reduction(self) -> None:
        self._reduced = self._reduced_in_backward = False

    def _on_gradient(self, index: int) -> None:
        """Backward has just added to this parameter's gradient."""
        self._reduced = self._reduced_in_backward = False

    def _share_buffers(self) -> None:
        if self._broadcast_buffers and self.world_size > 1:
            self._copy_from_rank_0(lambda replica: replica.model.buffers())

    def _adopt_assignments(self) -> None:
        """Honour `optimizer.param_groups = ...` and `optimizer.state = {}`."""
        self._adopt_groups()
        if self.state is self._replicas[0].state:
            return
        assigned, self.state = self.state, self._replicas[0].state  # type: ignore[assignment]
        if any(assigned.values()):
            raise RuntimeError(
                "optimizer.state was replaced, but a rank holds its state in a form of its own, so "
                "the earlier state has been put back. Use load_state_dict() to set the state."
            )
        for replica in self._replicas:
            replica.reset_state()
        self.state = self._replicas[0].state  # type: ignore[assignment]

    def _adopt_groups(self) -> None:
        first = self._replicas[0]
        edits.check_same_parameters(self.param_groups, first.params, first.group_of)
        first.groups[:] = self.param_groups

    def _spread_hyperparameters(self) -> None:
        """`param_groups` are the first replica's own groups, so only the others need telling."""
        for replica in self._replicas[1:]:
            for group, first in zip(replica.groups, self.param_groups, strict=True):
                group.update(hyperparameters(first))

    def _collect_state(self, recipient_rank: int | None) -> dict[str, Any] | None:
        first = self._replicas[0]
        if not first.state_differs:
            return first.merge([first.local_state()])
        parts = self._gather([r.local_state() for r in self._replicas], recipient_rank)
        return first.merge(parts) if parts else None

    def _claim_parameters(self) -> None:
        # Weak references, so that a deleted optimizer stops at once, and on every rank alike.
        this = weakref.ref(self)
        for replica in self._replicas:
            for p in replica.params:
                if p in _claims and (earlier := _claims[p]()) is not None:
                    earlier._closed = earlier._closed or "a newer one was built on its parameters"
                    earlier.close()
                _claims[p] = this
            for index in replica.trainable if replica.watches_backward else ():
                hook = partial(_notify, this, index)
                self._hooks.append(replica.params[index].register_post_accumulate_grad_hook(hook))

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError(f"This {type(self).__name__} is closed: {self._closed}.")

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler skips `step()` on a rank that sees an inf, unless this is true.

        Ranks that see different gradients would then skip different steps, and hang. So we ask to
        be called anyway, in order to refuse.
        """
        return not self._reduced_in_backward or self._replicas[0].state_differs

    def _refuse_grad_scaler(self) -> None:
        if "found_inf" in vars(self):
            del vars(self)["found_inf"], vars(self)["grad_scale"]
            raise RuntimeError(
                "GradScaler looks for infs in this rank's .grad alone, so the ranks would skip "
                "different steps. It works only with DataParallelOptimizer, after a backward "
                "outside no_sync(). Use autocast with torch.bfloat16, which needs no scaler."
            )


def _notify(optimizer: Callable[[], BaseOptimizer | None], index: int, _: Tensor) -> None:
    if (alive := optimizer()) is not None:
        alive._on_gradient(index)


def _remove(hooks: list[_Hook]) -> None:
    while hooks:
        hooks.pop().remove()
