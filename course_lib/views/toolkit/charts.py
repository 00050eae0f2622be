"""Bar charts and tables of bytes."""

from collections.abc import Mapping
from itertools import cycle

from course_lib.collectives import Trace
from course_lib.views.toolkit.picture import GREY, Picture, align, format_bytes, frame, table
from course_lib.views.toolkit.sketch import Sketch, text_width

_WIDTH, _ROW = 360, 24  # pixels: the longest bar, and from one bar to the next
# Purples and a neutral tone, since the other colours mean ranks. A kind always keeps its shade.
_SHADES = {
    "parameters": "#6a48d0",
    "gradients": "#8f8a99",
    "state": "#bba9f2",
    "scratch": "#4d4858",
    "activations": "#d3d0da",
}


def bars(
    rows: Mapping[str, float | Mapping[str, float]],
    title: str = "",
    caption: str = "",
    notes: Mapping[str, str] | None = None,
) -> Picture:
    """A bar of bytes for each row. A row that is a dict of parts is drawn stacked, with a key."""
    parts = {name: row if isinstance(row, Mapping) else {"": row} for name, row in rows.items()}
    kinds = list(dict.fromkeys(kind for row in parts.values() for kind in row))
    shades = {
        kind: _SHADES.get(kind, spare)
        for kind, spare in zip(kinds, cycle(_SHADES.values()), strict=False)
    }
    totals = {name: sum(row.values()) for name, row in parts.items()}
    scale = _WIDTH / (max(totals.values(), default=0) or 1)
    lines = [[name, format_bytes(totals[name]), (notes or {}).get(name, "")] for name in parts]

    left = 14 + max(map(text_width, parts), default=0)
    right = left + _WIDTH + 70  # where the totals end
    widest_note = max((text_width(note) for _, _, note in lines), default=0)
    sketch = Sketch(right + widest_note + 20, _ROW * (len(parts) + any(kinds)) + 8)
    for place, (name, total, note) in enumerate(lines):
        x, y = float(left), 8 + _ROW * place
        for kind, count in parts[name].items():
            sketch.boxes([(x, y, count * scale, 16)], shades[kind])
            x += count * scale
        sketch.text(6, y + 12, name)
        sketch.text(right, y + 12, total, "end", 'font-weight="bold"')
        sketch.text(right + 12, y + 12, note)
    sketch.line([(left, 4), (left, 4 + _ROW * len(parts))], GREY, 1)

    x, y = left, 10 + _ROW * len(parts)
    for kind in filter(None, kinds):
        sketch.boxes([(x, y, 14, 14)], shades[kind])
        sketch.text(x + 19, y + 11, kind)
        x += text_width(kind) + 30
    sketch.width = max(sketch.width, round(x))
    return frame(sketch.image(align(lines)), align(lines), title, caption)


def traffic(trace: Trace, title: str = "Bytes sent") -> Picture:
    """A trace as a table: a row for each collective, and a column for each rank."""
    ranks = sorted({rank for event in trace.events for rank in event.sent})
    rows = [
        [event.operation, *(f"{event.sent.get(rank, 0):,}" for rank in ranks)]
        for event in trace.events
    ]
    if len(rows) > 1:
        rows.append(["total", *(f"{count:,}" for count in trace.bytes_by_rank)])
    return table(["collective", *(f"rank {rank}" for rank in ranks)], rows, title)
