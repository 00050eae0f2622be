"""Between the ranks' stacks and a checkpoint, which does not say who owned what.

A parameter's entry is `{"step": t, "blocks": {"128x128": {"m": ..., "v": ..., ...}, ...}}`, with
all its blocks of each shape stacked row by row.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from course_lib.shampoo.layout import Stack

Entries = dict[int, dict[str, Any]]  # by parameter index


class Moments(NamedTuple):
    """Adam's two averages for one parameter, in its own shape."""

    m: Tensor
    v: Tensor


def check(
    entry: Mapping[str, Any], stack: Stack, shapes: Mapping[str, tuple[int, ...]], name: str
) -> None:
    """Every rank checks every stack, so that all of them raise or none does."""
    expected = {key: (stack.grid[0] * stack.grid[1], *shape) for key, shape in shapes.items()}
    saved = entry.get("blocks", {}).get(stack.name, {})
    if "step" not in entry or {key: value.shape for key, value in saved.items()} != expected:
        raise ValueError(f"The checkpoint lacks the state of {name}'s {stack.name} blocks.")


def assemble(entry: Mapping[str, Any], stacks: Sequence[Stack], zeros: Tensor) -> Moments:
    """From one parameter's joined entry, which is empty if it has had no gradient."""
    moments = Moments(zeros, zeros.clone())
    for stack in stacks if entry else ():
        for key, whole in moments._asdict().items():
            blocks = entry["blocks"][stack.name][key].to(whole)
            stack.put(whole.view(-1), blocks[stack.numbers])
    return moments
