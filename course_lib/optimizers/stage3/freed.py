"""Keep a program from reading weights that have been freed.

A freed parameter keeps its shape, but it has no values, and torch would crash on reading its empty
storage. So it is given a class that refuses to be read. It is still the same object, so the model,
its tied weights and the parameter groups still refer to it.
"""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

# What can be asked of a tensor without reading its values.
_HARMLESS = frozenset(
    """
    shape size dim ndim numel nelement __len__ stride is_contiguous dtype itemsize element_size
    nbytes is_floating_point is_complex device get_device is_cpu is_cuda is_meta is_sparse layout
    untyped_storage grad grad_dtype grad_fn is_leaf requires_grad requires_grad_ __hash__ __dir__
    register_hook register_post_accumulate_grad_hook
    new_empty new_zeros new_ones new_full empty_like zeros_like ones_like full_like randn_like
    """.split()  # noqa: SIM905
)


class FreedParameter(nn.Parameter):
    """A parameter of which this rank holds only a slice, somewhere else."""

    name_in_model: str

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            name = getattr(func.__self__, "__name__", "")
        # Those with one underscore are torch's own bookkeeping, such as a tensor's hooks.
        is_bookkeeping = name.endswith("_hooks") or name == "_version"
        if name in _HARMLESS or is_bookkeeping:
            return nn.Parameter.__torch_function__(func, types, args, kwargs or {})
        raise RuntimeError(explain(_name_of_first([*args, *(kwargs or {}).values()])))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FreedParameter({self.name_in_model}, shape={tuple(self.shape)})"


class GatheredParameter(nn.Parameter):
    """A parameter that is whole for now. It notes the aliases that `detach` and `data` hand out.

    A logging hook may keep one of those, and then its storage must not be shrunk.
    """

    aliases: list[weakref.ref[Tensor]]

    def detach(self) -> Tensor:
        alias = super().detach()
        self.aliases.append(weakref.ref(alias))
        return alias

    @property
    def data(self) -> Tensor:
        alias = Tensor.data.__get__(self)  # type: ignore[attr-defined]
        self.aliases.append(weakref.ref(alias))
        return alias

    @data.setter
    def data(self, values: Tensor) -> None:
        Tensor.data.__set__(self, values)  # type: ignore[attr-defined]


def hollow_like(p: Tensor) -> Tensor:
    """One NaN, repeated to the shape of `p`, for a freed parameter to show.

    `torch.tensor(p)` and `torch.Tensor(p)` read a tensor without asking its class. They would
    crash the process if there were no storage at all, and NaN cannot be taken for a weight.
    """
    return p.new_full((), torch.nan if p.is_floating_point() else 0).expand(p.shape)


def point_at(p: Tensor, values: Tensor, kind: type[nn.Parameter], name: str) -> None:
    """Make `p` a parameter of this kind, which shows the storage of `values`."""
    make_ordinary(p)
    p.data = values
    p.__class__ = kind
    if kind is FreedParameter:
        vars(p)["name_in_model"] = name
    else:
        vars(p)["aliases"] = []


def make_ordinary(p: Tensor) -> bool:
    """Make `p` a plain parameter again. Returns whether an alias of it is still alive."""
    p.__class__ = nn.Parameter
    vars(p).pop("name_in_model", None)
    return any(alias() is not None for alias in vars(p).pop("aliases", ()))


def explain(name: str) -> str:
    return (
        f"{name} cannot be read here, because at stage 3 a rank holds only a slice of it. It is "
        "whole while its own unit runs, and inside `with optimizer.gathered():`, which every rank "
        "must enter. If the model reads it outside that unit's forward pass, leave the unit out of "
        "`units=`. To save the model, use course_lib.optimizers.save."
    )


def _name_of_first(values: list[Any]) -> str:
    for value in values:
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, FreedParameter):
                return item.name_in_model
    return "A weight"
