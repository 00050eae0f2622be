"""Keep a program from reading weights that have been freed.

A freed parameter keeps its shape, but it has no values. So it is given a class that refuses to be
read. It is still the same object, so the model, its tied weights and the parameter groups still
refer to it.
"""

import gc
import sys
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from course_lib.memory import tensors_in
from course_lib.optimizers.layouts.unread import read_by
from course_lib.torch_internals import (
    base_of,
    has_alias,
    leave_uncompiled,
    references_to,
    unreadable,
)

_CONVERSIONS = {"to", "cpu", "cuda", "float", "double", "half", "bfloat16"}


class FreedParameter(nn.Parameter):
    """A parameter of which this rank holds only a slice, somewhere else.

    Attributes:
        all_of_it: that slice, if there is no other rank. A framework can then save and load the
            model as usual. Other reads stay errors, as they will be on several ranks.
    """

    name_in_model: str
    all_of_it: Tensor | None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for p in (own for own in read_by(func, args, kwargs) if isinstance(own, FreedParameter)):
            if args and p is args[0] and _changes_nothing(func, args, kwargs):
                return p
            if func in (Tensor.detach, Tensor.copy_) and p is args[0] and p.all_of_it is not None:
                if func is Tensor.copy_:
                    torch.autograd.graph.increment_version(p)
                return func(p.all_of_it.view(p.shape), *args[1:], **kwargs)
            leave_uncompiled(explain(p.name_in_model))  # the function may not read it at all
            raise RuntimeError(explain(p.name_in_model))
        return nn.Parameter.__torch_function__(func, types, args, kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FreedParameter({self.name_in_model}, shape={tuple(self.shape)})"


def _changes_nothing(func: Any, args: Any, kwargs: Any) -> bool:
    """Frameworks call `model.to(device)` and `model.cpu()` even where it is there already."""
    p, *rest = args
    if func == Tensor.data.__set__:  # type: ignore[attr-defined]
        return rest[0] is p
    if func.__name__ not in _CONVERSIONS or "memory_format" in kwargs:
        return False
    converted = func(p.new_empty(0), *rest, **kwargs)
    return (converted.dtype, converted.device) == (p.dtype, p.device)


class OutdatedView(Tensor):
    """A view of a whole weight, which would not show what a step has since done to the slices."""

    name_in_model: str

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in read_by(func, args, kwargs):
            if isinstance(tensor, OutdatedView):
                raise RuntimeError(
                    f"This is a view of {tensor.name_in_model} from before the last step, and at "
                    "stage 3 it does not follow the weight. To keep the values that it had, take "
                    "its clone() while the weight is whole."
                )
        return nn.Parameter.__torch_function__(func, types, args, kwargs or {})


def hollow_like(p: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """One element, repeated to the shape of `p`, for a freed parameter to show.

    `torch.tensor(p)` and TorchScript read a tensor without asking its class, so we also have
    torch's dispatcher refuse every operator on it. Only a read of its raw memory gets past both.
    The element is NaN, so that such a read cannot take it for a weight.
    """
    one = p.new_full((), torch.nan if p.is_floating_point() else 0, dtype=dtype)
    return unreadable(one.expand(p.shape), _refuse)


def _refuse(_: Any, *args: Any, **keywords: Any) -> NoReturn:
    names = (p.name_in_model for p in tensors_in([args, keywords]) if isinstance(p, FreedParameter))
    raise RuntimeError(explain(next(names, "This weight")))


def mark_freed(p: Tensor, name: str, hollow: Tensor | None, all_of_it: Tensor | None) -> None:
    """With no `hollow`, it keeps its values, but only autograd can read them."""
    make_ordinary(p)
    if hollow is not None:
        p.data = hollow
    p.__class__ = FreedParameter
    vars(p).update(name_in_model=name, all_of_it=all_of_it)


def make_ordinary(p: Tensor) -> None:
    p.__class__ = nn.Parameter
    for name in ("name_in_model", "all_of_it"):
        vars(p).pop(name, None)


def is_referred_to(p: Tensor) -> bool:
    """Whether a graph has saved the parameter itself, or there is a view of it.

    Python has one reference, and so has the node that accumulates its gradient. If that node does
    not exist, a view could pass for it, so where there may be a view we make it exist.
    """
    _node = get_gradient_edge(p) if p.requires_grad and has_alias(p) else None
    return references_to(p) > 1 + p.requires_grad


def python_references(p: Tensor) -> int:
    """A saved-tensor hook of the model's own may keep the object, which torch does not count.

    torch itself holds one while anything else of its own refers to the tensor.
    """
    return sys.getrefcount(p) - (references_to(p) > 1)


def outdate_views(names: Mapping[Tensor, str]) -> None:
    """torch does not list a tensor's views, so this looks through all objects. That is slow."""
    for view in [own for own in gc.get_objects() if type(own) is Tensor] if names else ():
        if (base := base_of(view)) is not None and base in names:
            view.__class__ = OutdatedView
            vars(view)["name_in_model"] = names[base]


def explain(name: str) -> str:
    return (
        f"{name} cannot be read here, because at stage 3 a rank holds only a slice of it. It is "
        "whole while its own unit runs, and inside `with optimizer.gathered():`, which every rank "
        "must enter. If the model reads it outside that unit's forward pass, leave the unit out of "
        "`units=`. To save the model, use course_lib.optimizers.save."
    )
