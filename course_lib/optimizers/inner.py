"""A replica whose update is that of an ordinary `torch.optim` optimizer, the *inner* one."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from course_lib.optimizers.checkpoint import another_model, snapshot
from course_lib.optimizers.replica import Group, Replica, hyperparameters

__all__: list[str] = []


class InnerReplica(Replica):
    inner: Optimizer

    def wrap(
        self,
        optimizer_class: type[Optimizer],
        keywords: Mapping[str, Any],
        tensors: Sequence[tuple[int, Tensor]] | None = None,
    ) -> None:
        """Build the inner optimizer over `tensors`, each with the index of its parameter."""
        _check_class(optimizer_class)
        self.optimizer_class, self.keywords = optimizer_class, keywords
        self.tensors = list(enumerate(self.params) if tensors is None else tensors)
        self.settings["optimizer"] = optimizer_class.__name__
        self.start()
        self.defaults = self.inner.defaults
        for group, inner_group in zip(self.groups, self.inner.param_groups, strict=True):
            group.update(hyperparameters(inner_group))

    def start(self) -> None:
        self._adopt(self._new_inner())  # again, since some optimizers copy the weights when built

    def update(self) -> None:
        """One step of the inner optimizer, with the hyperparameters that the groups have now."""
        pairs = list(zip(self.groups, self.inner.param_groups, strict=True))
        for group, inner_group in pairs:
            inner_group.update(hyperparameters(group))
        self.inner.step()
        for group, inner_group in pairs:  # some optimizers keep a count there
            group.update(hyperparameters(inner_group))

    def reset_state(self) -> None:
        self.state = self.inner.state = defaultdict(dict)

    def share_of(self, place: int, state: Mapping[str, Any]) -> Mapping[str, Any]:
        """The part of its parameter's whole state that belongs to `tensors[place]`."""
        return state

    def prepare_load(self, checkpoint: Mapping[str, Any]) -> Callable[[], None]:
        for index, state in checkpoint["state"].items():
            self._check_shapes(index, state)
        mine = {
            place: self.share_of(place, checkpoint["state"][index])
            for place, (index, _) in enumerate(self.tensors)
            if index in checkpoint["state"]
        }
        groups = self._grouped(checkpoint["param_groups"], range(len(self.tensors)))
        inner, name = self._new_inner(), self.optimizer_class.__name__
        # Loading fills in the settings that older versions of the class lack, and no others.
        inner.load_state_dict({"state": {}, "param_groups": groups})
        expected = self.defaults.keys() - {"differentiable"}
        if missing := [key for g in inner.param_groups for key in sorted(expected - g.keys())]:
            raise ValueError(f"The checkpoint is not {name}'s: it has no setting {missing[0]!r}.")
        inner.load_state_dict({"state": snapshot(mine), "param_groups": groups})

        def complete() -> None:
            self._adopt(inner)
            for group, inner_group in zip(self.groups, inner.param_groups, strict=True):
                group.update(hyperparameters(inner_group))

        return complete

    def _adopt(self, inner: Optimizer) -> None:
        self.inner, self.state = inner, inner.state

    def _new_inner(self) -> Optimizer:
        groups = self._grouped(self.groups, [tensor for _, tensor in self.tensors])
        return self.optimizer_class(groups, **self.keywords)

    def _grouped(self, groups: Sequence[Group], entries: Sequence[Any]) -> list[Group]:
        """`groups`' hyperparameters, with an entry in its group for each of `tensors`."""
        grouped = [{**hyperparameters(group), "params": []} for group in groups]
        for (index, _), entry in zip(self.tensors, entries, strict=True):
            grouped[self.group_of[index]]["params"].append(entry)
        return grouped

    def _check_shapes(self, index: int, state: Mapping[str, Any]) -> None:
        """A plain optimizer's checkpoint lists no shapes, but torch's own state shows them."""
        if not self.optimizer_class.__module__.startswith("torch.optim"):
            return
        ours = self.params[index].shape
        factored = issubclass(self.optimizer_class, torch.optim.Adafactor)
        for value in state.values():
            if isinstance(value, Tensor) and value.dim() and value.shape != ours:
                pairs = zip(value.shape, ours, strict=False)
                if not (
                    factored and value.dim() == len(ours) and all(a in (1, b) for a, b in pairs)
                ):
                    raise another_model(self.names[index], value.shape, ours)


def _check_class(optimizer_class: Any) -> None:
    if not (isinstance(optimizer_class, type) and issubclass(optimizer_class, Optimizer)):
        raise TypeError(
            "The second argument must be an optimizer class, such as torch.optim.Adam, with its "
            f"settings as keywords after it. It is a {type(optimizer_class).__name__}."
        )
    if issubclass(optimizer_class, torch.optim.SparseAdam):
        raise ValueError("SparseAdam needs sparse gradients, and only dense ones are supported.")
    closure = inspect.signature(optimizer_class.step).parameters.get("closure")
    if issubclass(optimizer_class, torch.optim.LBFGS) or (
        closure and closure.default is closure.empty
    ):
        raise ValueError(
            f"{optimizer_class.__name__} needs all the parameters at once, and the loss several "
            "times a step, so it cannot be distributed in this way."
        )
