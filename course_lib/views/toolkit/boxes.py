"""Lay out labelled, coloured boxes in rows and columns. Every grid in the course is drawn here."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, zip_longest
from typing import NamedTuple

from course_lib.views.toolkit.picture import rank_colour
from course_lib.views.toolkit.sketch import PAGE, WIDEST, Sketch, text_width

_LINE, _PADDING, _GAP = 15, 6, 3  # pixels: a line of text, around it in a box, and between boxes
_MARGIN, _HEADING, _BETWEEN_PANELS = 4, 18, 16


class Box(NamedTuple):
    text: str  # it may have several lines
    fill: str = ""
    outlined: bool = False


Rows = Sequence[Sequence[Box | None]]  # None leaves a gap


def draw_boxes(panels: Mapping[str, Rows], labelled_ranks: int = 0) -> Sketch:
    """Panels side by side under their names. Those that do not fit on the page go underneath.

    The first `labelled_ranks` rows of every panel belong to ranks 0, 1, 2 and so on.
    """
    left = _MARGIN + (text_width(f"rank {labelled_ranks - 1}") + 20 if labelled_ranks else 0)
    heading = _HEADING if any(panels) else 0
    heights = [
        _PADDING + _LINE * max((len(_lines(box)) for row in rows for box in row or ()), default=1)
        for rows in zip_longest(*panels.values())
    ]
    *tops, height = accumulate((h + _GAP for h in heights), initial=heading)

    sketch, x, y = Sketch(0, 0), left, _MARGIN
    by_look: dict[tuple[str, bool], list[tuple[int, ...]]] = {}  # like boxes share one SVG path
    words: list[tuple[float, float, str]] = []
    for name, rows, widths in _cut_to_fit(panels, WIDEST - left - _MARGIN):
        *lefts, width = accumulate((w + _GAP for w in widths), initial=0)
        width = max(width, text_width(name, bold=True))
        if x > left and x + width > PAGE:
            x, y = left, y + height + _MARGIN
        for rank in range(labelled_ranks if x == left else 0):
            _label(sketch, rank, y + tops[rank], heights[rank])
        sketch.text(x, y + 12, name, style='font-weight="bold"')
        for row, top, tall in zip(rows, tops, heights, strict=False):
            for box, at, wide in zip(row, lefts, widths, strict=False):
                if box and box.fill:
                    by_look.setdefault(box[1:], []).append((x + at, y + top, wide, tall))
                baseline = y + top + (tall - _LINE * (len(_lines(box)) - 1)) / 2 + 4
                for number, line in enumerate(_lines(box)):
                    words.append((x + at + wide / 2, baseline + _LINE * number, line))
        sketch.width = max(sketch.width, x + width + _MARGIN)
        x += width + _BETWEEN_PANELS
    sketch.height = y + height + 1

    for (fill, outlined), places in by_look.items():
        sketch.boxes(places, fill, edge=1.5 * outlined, edge_colour="black")
    for word in words:
        sketch.text(*word, "middle")
    return sketch


def _cut_to_fit(panels: Mapping[str, Rows], room: int) -> Iterator[tuple[str, Rows, list[int]]]:
    """Each panel's name, rows and columns' widths. One that is too wide comes in several parts."""
    for name, rows in panels.items():
        widths = [
            2 * _PADDING + max(text_width(line) for box in column for line in _lines(box))
            for column in zip_longest(*rows)
        ]
        title = name
        while widths:
            count = max(1, sum(end <= room for end in accumulate(w + _GAP for w in widths)))
            yield title, [row[:count] for row in rows], widths[:count]
            rows, widths = [row[count:] for row in rows], widths[count:]
            title = name and f"{name}, continued"


def _lines(box: Box | None) -> list[str]:
    return box.text.split("\n") if box else [""]


def _label(sketch: Sketch, rank: int, top: int, height: int) -> None:
    sketch.boxes([(_MARGIN, top + 2, 6, height - 4)], rank_colour(rank))
    sketch.text(_MARGIN + 11, top + height / 2 + 4, f"rank {rank}")
