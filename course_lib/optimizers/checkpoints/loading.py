"""`load`: check a checkpoint folder, and have each rank read only its own part of it."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from course_lib.optimizers.checkpoints import contents, manifest
from course_lib.optimizers.checkpoints.restoring import prepare_load, read_state_dict
from course_lib.optimizers.checkpoints.saving import on_every_rank
from course_lib.optimizers.checkpoints.state_dicts import MASTERS, with_state_on_top
from course_lib.optimizers.exchanges.ranks import Ranks
from course_lib.optimizers.exchanges.replica import Replica
from course_lib.optimizers.layouts.parameters import overwrite
from course_lib.optimizers.saved import Stored, another_model, snapshot
from course_lib.optimizers.stage3.freed import FreedParameter


def read_folder(
    folder: str | os.PathLike[str], models: Sequence[nn.Module], ranks: Ranks
) -> dict[str, Any]:
    """Returns the extras of the first rank in this process."""

    # 1. The ranks share out the work of checking the files.
    def verify(_: int, replica: Replica) -> manifest.Manifest:
        found = manifest.read(Path(folder))
        manifest.verify(
            found, sorted(found.checksums)[replica.overall_rank :: replica.overall_size]
        )
        return found

    found = on_every_rank(ranks, "load", verify)
    if len({own.path.name for own in found}) > 1:
        raise ValueError(f"The ranks found different checkpoints: {[str(m.path) for m in found]}.")

    # 2. Each reads its part of the optimizer's state, beside the state that it has.
    completions: list[Callable[[], None]] = []
    extras: list[Any] = []

    def prepare(place: int, replica: Replica) -> None:
        path = found[replica.overall_rank].path
        saved = _open(path)
        completions.append(_prepare_model(models[place], replica, saved["model"]))
        _check_names(replica, saved["names"])
        entries = read_state_dict(_as_far_as_needed(saved["optimizer"], replica), replica)
        completions.append(prepare_load(replica, entries))
        extras.append(_extra(path, saved["extra"], replica))

    on_every_rank(ranks, "load", prepare)

    # 3. Nothing can be refused any more, so the weights are read straight into place. No rank
    # returns before all have read, since it might go on to replace the checkpoint.
    def complete(place: int, _: Replica) -> None:
        for completion in completions[2 * place : 2 * place + 2]:
            completion()

    on_every_rank(ranks, "load", complete)
    return extras[0]


def load_whole(folder: str | os.PathLike[str]) -> dict[str, Any]:
    """What `save` wrote, in one process: plain state dicts under "model" and "optimizer", and rank
    0's "extra". It needs no ranks, and enough memory for all of it."""
    found = manifest.read(Path(folder))
    manifest.verify(found, found.checksums)
    saved = _open(found.path)
    return {
        "model": snapshot(saved["model"]),
        "optimizer": snapshot(saved["optimizer"]),
        "extra": contents.from_bytes((found.path / saved["extra"][0]).read_bytes()),
    }


def _open(path: Path) -> dict[str, Any]:
    """A save's contents, with its large tensors still on disk."""
    from course_lib.optimizers.checkpoints import tensors  # it takes half a second to import

    outline = contents.from_bytes((path / manifest.CONTENTS).read_bytes())
    reader = tensors.Reader(path)
    saved = contents.fill(outline, lambda key, _: reader.stored(key))
    return saved | {"optimizer": with_state_on_top(saved["optimizer"])}


def _as_far_as_needed(entries: Mapping[str, Any], replica: Replica) -> dict[str, Any]:
    """Read whatever would go to a rule or an exchange that expects ordinary tensors."""

    def may_stay_on_disk(key: str) -> bool:
        if key in ("state", "ranks"):
            return replica.rule.reads_stored
        return key == MASTERS or (key != "param_groups" and replica.state.reads_stored)

    return {key: own if may_stay_on_disk(key) else snapshot(own) for key, own in entries.items()}


def _prepare_model(
    model: nn.Module, replica: Replica, saved: Mapping[str, Any]
) -> Callable[[], None]:
    ours = model.state_dict(keep_vars=True)
    for name in [*ours, *saved]:
        if name not in ours or name not in saved:
            has, lacks = ("this one", "it") if name in ours else ("it", "this one")
            raise ValueError(
                f"The checkpoint is of another model: {has} has {name}, and {lacks} does not."
            )
        is_tensor = isinstance(ours[name], Tensor) and isinstance(saved[name], Tensor | Stored)
        if is_tensor and ours[name].shape != saved[name].shape:
            raise another_model(name, saved[name].shape, ours[name].shape)
    held = {*model.parameters(), *model.buffers()}
    in_place = {t: name for name, t in ours.items() if isinstance(t, Tensor) and t in held}
    others = {k: saved[k] for k, t in ours.items() if not (isinstance(t, Tensor) and t in held)}

    def complete() -> None:
        for tensor, name in in_place.items():
            if isinstance(tensor, FreedParameter) and replica.shards is not None:
                own, start = replica.slices[tensor], replica.shards.starts[tensor]
                _read_into(own, saved[name], start)
                torch.autograd.graph.increment_version(tensor)
            elif tensor.is_contiguous() and isinstance(saved[name], Stored):
                _read_into(tensor.detach().view(-1), saved[name], 0)
            else:
                overwrite(tensor, snapshot(saved[name]))
        if others:  # such as a module's get_extra_state()
            model.load_state_dict(snapshot(others), strict=False)

    return complete


def _read_into(vector: Tensor, saved: Stored, start: int) -> None:
    """A few million elements at a time, so that a large tensor is never held twice."""
    for number, part in enumerate(vector.split(2**23) if len(vector) else ()):
        first = start + number * 2**23
        part.copy_(saved.read(first, first + len(part)))


def _check_names(replica: Replica, names: Sequence[str]) -> None:
    for index, (ours, theirs) in enumerate(zip(replica.names, names, strict=False)):
        if ours != theirs:
            raise ValueError(
                f"The checkpoint's optimizer had other parameter groups: its tensor {index} is "
                f"{theirs}, and this one's is {ours}. Give params= as it was given then."
            )


def _extra(path: Path, names: Sequence[str], replica: Replica) -> Any:
    if len(names) != replica.overall_size and len(set(names)) > 1:
        warnings.warn(
            f"The {len(names)} ranks that saved this checkpoint had different extras. On "
            f"{replica.overall_size} ranks, rank r gets those of rank r mod {len(names)}.",
            stacklevel=2,
        )
    return contents.from_bytes((path / names[replica.overall_rank % len(names)]).read_bytes())
