"""Read parameter groups, as `torch.optim` takes them."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

Group = dict[str, Any]


class _Groups(torch.optim.Optimizer):
    """Borrows torch's reading and checking of `params`."""


def read_groups(params: Iterable[Any]) -> list[dict[str, Any]]:
    """From tensors or groups, as `torch.optim` takes them, new groups that list their tensors."""
    if not isinstance(params, Tensor):
        params = [dict(item) if isinstance(item, dict) else item for item in params]
    groups = _Groups(params, {}).param_groups
    tensors = [p for group in groups for p in group["params"]]
    if not tensors:
        raise ValueError("The optimizer got no parameters.")
    if len(set(tensors)) < len(tensors):
        raise ValueError("params= lists a parameter twice. List tied weights only once.")
    return groups


def locate(model: nn.Module, group: Mapping[str, Any], first: int) -> list[tuple[int, str]]:
    """The place in the model, and the name, of each parameter in a group. `first` is its index."""
    known: dict[Tensor, tuple[int, str]]
    known = {p: (place, name) for place, (name, p) in enumerate(model.named_parameters())}
    params = enumerate(group["params"], first)
    return [known.get(p, (len(known), f"params[{index}]")) for index, p in params]


def hyperparameters(group: Mapping[str, Any]) -> Group:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}
