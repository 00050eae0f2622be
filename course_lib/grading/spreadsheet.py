"""Write rows as a CSV file, in which a spreadsheet takes every text for text."""

import csv
import re
from collections.abc import Mapping
from pathlib import Path

from course_lib.grading.text import visible

CSV_START = '\ufeff"learner","passed","out of"'

# What a spreadsheet would take for a formula, a number, a date or a truth value.
_NOT_TEXT = re.compile(
    r"[\W\d]|(true|false)$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[ ./-]*\d",
    re.IGNORECASE,
)
# Where lists are separated by semicolons, Excel starts a cell at each, even within quotes.
_LATER_FORMULA = re.compile(r"(?<=[;\n])(?=[\s\"]*[=+@-])")


def write_csv(path: Path, rows: Mapping[str, Mapping[str, object]]) -> None:
    """Each learner's cells by column, after the byte-order mark by which Excel knows UTF-8."""
    lines = [["learner", *next(iter(rows.values()))]]
    cells = [[_as_text(cell) for cell in (name, *row.values())] for name, row in rows.items()]
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows([*lines, *cells])


def _as_text(cell: object) -> object:
    if not isinstance(cell, str):
        return cell
    text = _LATER_FORMULA.sub("'", visible(cell))
    return f"'{text}" if _NOT_TEXT.match(text) else text
