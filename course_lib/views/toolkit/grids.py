"""The rank grid: a row for each rank, and a box for each number that it holds."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from course_lib.collectives import chunk_size
from course_lib.views.toolkit.boxes import Box, draw_boxes
from course_lib.views.toolkit.picture import GREY, Picture, align, frame, rank_colour

_MOST_BOXES = 24  # in one row of one panel
_MOST_RANKS = 16

ByRank = Sequence[Tensor | None]


@dataclass(frozen=True)
class Panel:
    """A list by rank, with a say in how its boxes are drawn.

    `colours[r][i]` is the rank whose colour box i of row r takes, or None for grey; by default a
    box has its own row's. Boxes whose (r, i) is in `marked` are outlined. Row r starts
    `offsets[r]` boxes in.
    """

    tensors: ByRank
    colours: Sequence[Sequence[int | None]] | None = None
    marked: Collection[tuple[int, int]] = ()
    offsets: Sequence[int] | None = None


def by_owner(tensors: ByRank) -> Panel:
    """For `grid`: cut each rank's tensor into N chunks, and give chunk r rank r's colour."""
    lengths = [0 if tensor is None else tensor.numel() for tensor in tensors]
    return Panel(tensors, [owners(length, len(tensors)) for length in lengths])


def as_shards(tensors: Sequence[Tensor]) -> Panel:
    """For `grid`: draw each rank's shard at the place that it has in the whole vector."""
    *offsets, total = accumulate((tensor.numel() for tensor in tensors), initial=0)
    return Panel(tensors, offsets=offsets if total <= _MOST_BOXES else None)


def owners(numel: int, world_size: int) -> list[int]:
    """The rank that owns each element of a vector, as far as a grid would show it."""
    k = chunk_size(numel, world_size)
    return [index // k for index in range(min(numel, _MOST_BOXES))]


def grid(
    panels: ByRank | Panel | Mapping[str, ByRank | Panel], title: str = "", caption: str = ""
) -> Picture:
    """Draw a list by rank, or several side by side: `grid({"before": x, "after": y})`.

    Tensors are flattened, long ones are cut short, and None is drawn as a dash.
    """
    named = panels if isinstance(panels, Mapping) else {"": panels}
    shown = {name: p if isinstance(p, Panel) else Panel(p) for name, p in named.items()}
    world_size = _world_size(shown)
    ranks = range(min(world_size, _MOST_RANKS))
    numbers = {name: [_numbers(p.tensors[r]) for r in ranks] for name, p in shown.items()}
    boxes = {name: [_boxes(p, r, numbers[name][r]) for r in ranks] for name, p in shown.items()}

    lines = [[f"rank {r}", *(" ".join(numbers[name][r]) or "–" for name in shown)] for r in ranks]
    if any(shown):
        lines.insert(0, ["", *shown])
    text = align([[line[0], *(f"| {part}" for part in line[1:])] for line in lines])
    if world_size > _MOST_RANKS:
        caption = f"The first {_MOST_RANKS} of {world_size} ranks. {caption}".strip()
    return frame(draw_boxes(boxes, len(ranks)).image(text), text, title, caption)


def _boxes(panel: Panel, rank: int, numbers: list[str]) -> list[Box | None]:
    if not numbers:
        return [Box("–")]
    row: list[Box | None] = [None] * (panel.offsets[rank] if panel.offsets else 0)
    for index, number in enumerate(numbers):
        whose = rank if panel.colours is None else panel.colours[rank][index]
        fill = f"{GREY}22" if whose is None else f"{rank_colour(whose)}66"
        row.append(Box(number, fill, outlined=(rank, index) in panel.marked))
    return row


def _numbers(tensor: Tensor | None) -> list[str]:
    if tensor is None:
        return []
    values = torch.as_tensor(tensor).detach().reshape(-1)[: _MOST_BOXES + 1].tolist()
    texts = [_format(value) for value in values]
    return texts if len(texts) <= _MOST_BOXES else [*texts[: _MOST_BOXES - 1], "…"]


def _format(value: float) -> str:
    whole = isinstance(value, int) or (isinstance(value, float) and value.is_integer())
    text = str(int(value)) if whole and abs(value) < 1e9 else f"{value:.4g}"
    return text.replace("-", "−")


def _world_size(panels: Mapping[str, Panel]) -> int:
    for name, panel in panels.items():
        if not isinstance(panel.tensors, list | tuple):
            raise TypeError(
                f"grid() draws lists with a tensor for each rank, but {name or 'this'} is a "
                f"{type(panel.tensors).__name__}. For one rank's tensor, write [tensor]."
            )
    lengths = {name: len(panel.tensors) for name, panel in panels.items()}
    if len(set(lengths.values())) != 1 or 0 in lengths.values():
        raise ValueError(f"grid() needs lists of one length, with a rank or more, not {lengths}.")
    return max(lengths.values())
