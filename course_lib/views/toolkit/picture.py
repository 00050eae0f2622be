"""The course's look: rank colours, and the HTML around every picture.

Styles here only tidy the page, because GitHub strips them. Whatever needs a colour or a length to
be understood is drawn as a `Sketch`, which is an image.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

# Okabe and Ito's colour-blind-safe palette, with grey for their black. It repeats after rank 7.
_PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442", "#999999")
GREY = "#888888"

_TABLE = (
    "border-collapse:separate;border-spacing:2px;table-layout:auto;margin:0;"
    "font-size:13px;text-align:right"
)
ROW = '<tr style="background:none">'  # JupyterLab would stripe the rows


@dataclass(frozen=True, repr=False)
class Picture:
    """HTML for a notebook, with the same content as text for a terminal or a screen reader."""

    html: str
    text: str

    def _repr_html_(self) -> str:
        return self.html

    def __repr__(self) -> str:
        return self.text


def rank_colour(rank: int) -> str:
    """The colour that a rank has in every picture."""
    return _PALETTE[rank % len(_PALETTE)]


def frame(html: str, text: str, title: str = "", caption: str = "") -> Picture:
    """Put a title above a picture and a caption below it. Too wide a picture scrolls."""
    above = f'<div style="margin-bottom:4px"><b>{escape(title)}</b></div>' if title else ""
    below = (
        f'<div style="margin-top:4px;max-width:720px;font-size:13px">{escape(caption)}</div>'
        if caption
        else ""
    )
    return Picture(
        f'<div style="margin:4px 0;line-height:1.4">{above}'
        f'<div style="overflow-x:auto">{html}</div>{below}</div>',
        "\n".join(part for part in (title, text, caption) if part),
    )


def stack(*pictures: Picture) -> Picture:
    """Pictures, one above another."""
    return Picture("".join(p.html for p in pictures), "\n\n".join(p.text for p in pictures))


def table(
    header: Sequence[str], rows: Sequence[Sequence[object]], title: str = "", caption: str = ""
) -> Picture:
    """A plain table. The first column is set left, and the others right."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    html = ""
    for number, row in enumerate(cells):
        tag, rule = ("td", "") if number else ("th", f";border-bottom:1px solid {GREY}")
        html += ROW + "".join(
            f'<{tag} style="padding:2px 10px;text-align:{"right" if column else "left"}{rule}">'
            f"{escape(cell)}</{tag}>"
            for column, cell in enumerate(row)
        )
        html += "</tr>"
    return frame(f'<table style="{_TABLE}">{html}</table>', align(cells), title, caption)


def align(rows: Sequence[Sequence[str]]) -> str:
    """Rows of cells as text in columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in rows
    )


def format_bytes(count: float) -> str:
    """Such as "16.6 GB", in the decimal units that the papers use: 1 GB is 10⁹ bytes."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{round(count, 1):.3g} {unit}"
        count /= 1000
    return f"{round(count, 1):.3g} TB" if count < 999.5 else f"{count:,.0f} TB"
