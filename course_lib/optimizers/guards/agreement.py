"""Check that ranks agree, and name the first thing that they do not agree on."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from course_lib.collectives.chunks import copy
from course_lib.collectives.real_group import Algorithm, as_bytes, choose_algorithm
from course_lib.optimizers.exchanges.ranks import Ranks
from course_lib.optimizers.exchanges.replica import Replica
from course_lib.optimizers.exchanges.uneven import gather_objects
from course_lib.optimizers.guards.probe import check_can_be_sharded
from course_lib.optimizers.layouts.groups import Group, hyperparameters, locate, read_groups

T = TypeVar("T")
Facts = Mapping[str, str]


def check_same_model(
    model: nn.Module | Sequence[nn.Module], *, buffers: bool = True, process_group: Any = None
) -> None:
    """Raise ValueError on every rank unless all hold the same weights, and buffers, to the bit.

    Every real rank calls it with its own model; only checksums travel. A simulation passes its
    list of replicas.
    """
    if isinstance(model, nn.Module):
        by_rank = gather_objects(_checksums(model, buffers), process_group)
    else:
        by_rank = [_checksums(replica, buffers) for replica in model]
    check_agree(by_rank, "The models differ among ranks")


def agree(
    attempt: Callable[[], tuple[T, Sequence[Facts]]],
    gather: Callable[[Sequence[Any]], list[Any]],
    failure: str,
    disagreement: str,
) -> T:
    """The result of `attempt`, once all ranks have made it and have the same facts about it."""
    try:
        result, facts = attempt()
    except Exception as error:
        # A rank that has failed still answers the others, or they would wait for it for ever.
        gather([f"{type(error).__name__}: {error}"])
        raise
    answers = gather(facts)
    for rank, answer in enumerate(answers):
        if isinstance(answer, str):
            raise ValueError(f"Rank {rank} {failure}. {answer}")
    check_agree(answers, disagreement)
    return result


def agree_on_group(ranks: Ranks, given: Sequence[Any]) -> list[Group]:
    """For each replica here, the group that it is to add, read and checked. Nothing is changed."""

    def read() -> tuple[list[Group], list[Facts]]:
        groups: list[Group] = []
        facts: list[Facts] = []
        for replica, own in zip(ranks.replicas, given, strict=True):
            if not isinstance(own, dict):
                raise TypeError(f"A parameter group must be a dict, not a {type(own).__name__}.")
            groups.append(group := read_groups([*replica.groups, own])[-1])
            replica.rule.check_group(group)
            replica.state.check_group(group)
            found = locate(replica.model, group, len(replica.params))
            tensors = {
                f"its tensor {place}": f"{name}, {_kind(p)}"
                for place, (p, (_, name)) in enumerate(zip(group["params"], found, strict=True))
            }
            facts.append(tensors | _plain(hyperparameters(group)))
        check_can_be_sharded(ranks.replicas[0], groups[:1])
        return groups, facts

    failure = "could not add the parameter group"
    return agree(read, ranks.gather_objects, failure, "The new group differs among ranks")


def describe(replica: Replica, collectives: Algorithm | None) -> Facts:
    """All that must be the same on every rank for their collectives to pair up."""
    facts = {name: _kind(p) for name, p in replica.everything().items()}
    if replica.broadcast_buffers:
        facts |= {name: _form(buffer) for name, buffer in replica.model.named_buffers()}
    facts |= {f"the model's tensor {place}": name for place, name in enumerate(list(facts))}
    for index, name in enumerate(replica.names):
        facts[f"the optimizer's tensor {index}"] = f"{name} in group {replica.group_of[index]}"
    settings: dict[str, Any] = {"the exchange's class": type(replica.exchange).__name__}
    settings |= replica.exchange.shared_settings() | vars(replica.layout) | replica.rule.settings
    for number, group in enumerate(replica.groups):
        settings |= {f"group {number}'s {key}": v for key, v in hyperparameters(group).items()}
    settings |= {"master_weights": replica.master_weights, "param_dtype": replica.param_dtype}
    settings.pop("device", None)  # each rank may have a GPU of its own
    if replica.shards is not None:
        settings |= replica.shards.settings | {"units": None}
    settings["collectives"] = choose_algorithm(collectives, replica.device)
    return facts | _plain(settings | {"broadcast_buffers": replica.broadcast_buffers})


def check_agree(by_rank: Sequence[Facts], headline: str) -> None:
    for key in dict.fromkeys(key for facts in by_rank for key in facts):
        for rank, facts in enumerate(by_rank):
            first, other = by_rank[0].get(key, "missing"), facts.get(key, "missing")
            if first != other:
                raise ValueError(
                    f"{headline}: {key} is {first} on rank 0, but {other} on rank {rank}."
                )


def checksum(tensor: Tensor) -> str:
    return hashlib.sha256(as_bytes(copy(tensor).cpu()).numpy().data).hexdigest()[:12]


def _checksums(model: nn.Module, buffers: bool) -> Facts:
    named = [*model.named_parameters(), *(model.named_buffers() if buffers else ())]
    return {name: f"{_form(tensor)} with checksum {checksum(tensor)}" for name, tensor in named}


def _form(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {tuple(tensor.shape)}"


def _kind(p: Tensor) -> str:
    return _form(p) + ("" if p.requires_grad else ", frozen")


def _plain(settings: Mapping[str, Any]) -> dict[str, str]:
    """The settings that can be compared as text. A function's would show only its address."""

    def is_plain(value: Any) -> bool:
        if is_dataclass(value) and not isinstance(value, type):
            value = tuple(getattr(value, field.name) for field in fields(value))
        if isinstance(value, tuple):
            return all(map(is_plain, value))
        return isinstance(value, int | float | str | torch.dtype | None)

    return {key: repr(value) for key, value in settings.items() if is_plain(value)}
