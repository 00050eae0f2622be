"""The checkpoint format: `torch.optim`'s own, with three more entries that it ignores."""

import copy
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

from torch import Tensor

__all__: list[str] = []

FORMAT_VERSION = 1
PLAIN = "torch.optim"  # the "algorithm" of a checkpoint that any optimizer of its class can read


def assemble(
    algorithm: str, param_groups: Sequence[Mapping[str, Any]], entries: Mapping[str, Any]
) -> dict[str, Any]:
    indices = count()
    groups = [
        {**group, "params": [next(indices) for _ in group["params"]]} for group in param_groups
    ]
    return {
        **entries,
        "param_groups": snapshot(groups),
        "format_version": FORMAT_VERSION,
        "algorithm": algorithm,
        "shapes": [list(p.shape) for group in param_groups for p in group["params"]],
    }


def read(
    saved: Any,
    algorithms: Sequence[str],
    param_groups: Sequence[Mapping[str, Any]],
    names: Sequence[str],
) -> dict[str, Any]:
    """Check that `saved` fits these groups. Return it with its state keyed by parameter index."""
    if not isinstance(saved, Mapping) or not {"state", "param_groups"} <= saved.keys():
        raise ValueError('This is not an optimizer\'s state dict, with "state" and "param_groups".')
    version = saved.get("format_version", FORMAT_VERSION)
    if not isinstance(version, int) or not 1 <= version <= FORMAT_VERSION:
        raise ValueError(
            f"The checkpoint has format version {version!r}, and this course_lib reads up to "
            f"version {FORMAT_VERSION}. A newer course_lib may have saved it: upgrade."
        )
    algorithm = saved.get("algorithm", PLAIN)
    if algorithm not in algorithms:
        raise ValueError(
            f"The checkpoint is for {algorithm}, and this optimizer reads those for "
            f"{' or '.join(dict.fromkeys(algorithms))}."
        )
    theirs, ours = ([len(g["params"]) for g in gs] for gs in (saved["param_groups"], param_groups))
    if theirs != ours:
        raise ValueError(
            f"The checkpoint is of another model: its parameter groups have {theirs} tensors, "
            f"and this optimizer's have {ours}."
        )
    params = [p for group in param_groups for p in group["params"]]
    for name, p, shape in zip(names, params, saved.get("shapes", ()), strict=False):
        if tuple(shape) != p.shape:
            raise another_model(name, shape, p.shape)
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    if unknown := set(saved["state"]) - set(keys):
        raise ValueError(f"The checkpoint has state that belongs to no parameter: {unknown}.")
    state = {index: saved["state"][key] for index, key in enumerate(keys) if key in saved["state"]}
    return {**saved, "state": state, "algorithm": algorithm}


def another_model(name: str, theirs: Sequence[int], ours: Sequence[int]) -> ValueError:
    return ValueError(
        f"The checkpoint is of another model: {name} has shape {tuple(theirs)} there, "
        f"and {tuple(ours)} here."
    )


def snapshot(value: Any) -> Any:
    """A copy that shares nothing with `value`, with its tensors on the CPU."""
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, Mapping):
        return {key: snapshot(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(snapshot, value))
    return copy.deepcopy(value)
