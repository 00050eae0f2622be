"""Notice a DistributedDataParallel (DDP) wrapper that the optimizer was never shown.

Training frameworks wrap the model themselves, and hand the optimizer the model inside. DDP and the
optimizer would then both reduce the gradients. Nothing on a model says that it is wrapped, so we
ask torch to tell us whenever a module is put inside another, and remember the wrappers. A wrapper
does no harm until it runs, so that is when we object.
"""

import warnings
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from course_lib.optimizers.replica import Replica

__all__: list[str] = []

_CURE = (
    "Run the model without the wrapper. If a framework such as Trainer, Accelerate or Lightning "
    "has added it, use a plain torch.optim optimizer there, or write the training loop yourself."
)

_wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
_guards: weakref.WeakSet["DdpGuard"] = weakref.WeakSet()


class DdpGuard:
    """Watches every wrapper of this replica's trainable parameters, until `remove()`."""

    def __init__(self, replica: Replica, process_group: dist.ProcessGroup | None) -> None:
        self._params = {id(replica.params[index]) for index in replica.trainable}
        self._takes_gradients = replica.reduces_in_backward
        self._needs_own_gradients = replica.needs_own_gradients
        self._ranks = _ranks_of(process_group)
        self._hooks: list[RemovableHandle] = []
        _guards.add(self)
        for wrapper in list(_wrappers):
            if wrapper is not replica.model and hasattr(wrapper, "module"):  # AdaCons takes one
                self.watch(wrapper, wrapper.module)

    def watch(self, wrapper: DistributedDataParallel, model: nn.Module) -> None:
        if not self._params.isdisjoint(map(id, model.parameters())):
            self._hooks.append(wrapper.register_forward_pre_hook(self._before_forward))

    def remove(self) -> None:
        _guards.discard(self)
        while self._hooks:
            self._hooks.pop().remove()

    def _before_forward(self, wrapper: DistributedDataParallel, _: Any) -> None:
        if not (torch.is_grad_enabled() and wrapper.require_backward_grad_sync):
            return
        theirs = _ranks_of(wrapper.process_group)
        both_reduce = len(theirs & self._ranks) > 1  # and not DDP within nodes, us across them
        cause = "This model is being run through DistributedDataParallel (DDP), but its optimizer"
        if self._takes_gradients and len(theirs | self._ranks) > 1:
            raise RuntimeError(
                f"{cause} also takes the gradients during backward, so DDP would find some missing "
                f"and set them to zero. {_CURE}"
            )
        if self._needs_own_gradients and both_reduce:
            raise RuntimeError(
                f"{cause} needs each rank's own gradient, which DDP would replace by the mean. "
                f"{_CURE}"
            )
        if both_reduce or theirs == self._ranks:
            warnings.warn(
                f"{cause} communicates by itself, so DDP only adds to the traffic. {_CURE}",
                RuntimeWarning,
                stacklevel=2,
            )


def _ranks_of(group: dist.ProcessGroup | None) -> set[int]:
    return set(dist.get_process_group_ranks(group)) if dist.is_initialized() else {0}


def _on_submodule(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if isinstance(parent, DistributedDataParallel) and name == "module" and child is not None:
        _wrappers.add(parent)
        for guard in list(_guards):
            guard.watch(parent, child)


nn.modules.module.register_module_module_registration_hook(_on_submodule)
