"""The census: with every reduction, each rank reports one byte about each parameter.

A sum of gradients cannot tell "zero" from "none", yet a parameter that no rank used must get no
weight decay or momentum. The census also carries one rank's bad gradient to all the others, so that
they raise together and none is left waiting.

A rank knows its entry without asking its GPU. So the census goes between the CPUs where the process
group allows it, and nobody waits for a device.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

__all__: list[str] = []

NONE, DENSE, SPARSE, UNFROZEN = range(4)

PROBLEMS = {
    SPARSE: "has a sparse gradient, and only dense ones are supported. Use sparse=False.",
    UNFROZEN: (
        "was frozen when the optimizer was built, and now requires a gradient. Build a new "
        "optimizer, and load this one's state_dict(all_ranks=True) into it."
    ),
}


def mark(gradient: Tensor | None) -> int:
    return NONE if gradient is None else DENSE if gradient.layout == torch.strided else SPARSE


def read(entries: Tensor, names: Sequence[str]) -> tuple[set[int], bool]:
    """From all ranks' entries: the parameters that were used, and whether a gradient came late."""
    table = entries.view(-1, len(names) + 1).cpu()
    *worst, late = table.amax(dim=0).tolist()
    for index, code in enumerate(worst):
        if code in PROBLEMS:
            rank = int(table[:, index].argmax())
            raise RuntimeError(f"On rank {rank}, {names[index]} {PROBLEMS[code]}")
    return {index for index, code in enumerate(worst) if code}, bool(late)
