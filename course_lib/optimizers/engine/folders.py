"""`save` and `load`: an optimizer and its model in a folder, to which each rank adds its part."""

import os
from collections.abc import Sequence
from typing import Any

from torch import nn

from course_lib.optimizers.checkpoints.loading import read_folder
from course_lib.optimizers.checkpoints.saving import write_folder
from course_lib.optimizers.engine.engine import Engine
from course_lib.optimizers.exchanges.ranks import RealRank
from course_lib.optimizers.stage3.lockstep import Kind


def save(
    folder: str | os.PathLike[str],
    model: nn.Module | Sequence[nn.Module],
    optimizer: Engine,
    /,
    **extra: Any,
) -> None:
    """Save the model, the optimizer and `extra`. Every rank must call it, with the same folder.

    Each rank writes only its own part, and no rank collects the whole. The folder's earlier
    checkpoint is replaced only once the new one is complete. A simulation passes its replicas.
    """
    models = _models_of(model, optimizer)
    optimizer._meet(Kind.OTHER)
    with optimizer._after_edits():
        write_folder(folder, models, optimizer._ranks, extra)


def load(
    folder: str | os.PathLike[str], model: nn.Module | Sequence[nn.Module], optimizer: Engine, /
) -> dict[str, Any]:
    """Load what `save` wrote into the model and the optimizer, and return its `extra`.

    Every rank must call it, after building the optimizer. The number of ranks, the stage and the
    partition may differ from the save's. If any rank refuses the checkpoint, all of them raise, and
    nothing has changed. A folder with no checkpoint raises FileNotFoundError.
    """
    models = _models_of(model, optimizer)
    optimizer._meet(Kind.OTHER, changes_slices="load()")
    with optimizer._after_edits():
        extra = read_folder(folder, models, optimizer._ranks)
    optimizer._adopt_loaded_state()
    optimizer.zero_grad()
    return extra


def _models_of(model: nn.Module | Sequence[nn.Module], optimizer: Engine) -> Sequence[nn.Module]:
    """A model for each rank in this process."""
    if not isinstance(optimizer, Engine):
        raise TypeError(
            f"save and load take an optimizer of course_lib, not a {type(optimizer).__name__}."
        )
    is_real = isinstance(optimizer._ranks, RealRank)
    is_list = isinstance(model, list | tuple | nn.ModuleList)
    models: list[Any] = list(model) if is_list and not is_real else [model]  # type: ignore[arg-type]
    if [isinstance(own, nn.Module) for own in models] != [True] * len(optimizer._replicas):
        wanted = "the model" if is_real else "a list with a model for each rank"
        raise TypeError(f"The second argument must be {wanted}, not a {type(model).__name__}.")
    return models
