"""Read whose work an entry is, from the names that Canvas, Moodle and Gradescope give it."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from course_lib.grading.entries import Entry

METADATA = "submission_metadata.yml"

# The name, LATE, the user's number, and then the attachment's number and the file's own name.
# An anonymous export has no name, and a few letters and digits in place of the user's number.
_CANVAS = re.compile(
    r"(?:(?P<late_anon>LATE_)?anon_(?P<anon>[a-zA-Z0-9]{5})"
    r"|(?P<name>[^\s.]+?)(?P<late>_(?:LATE|late))?_(?P<id>[1-9]\d*))"
    r"_(?:(?P<attachment>[1-9]\d*)_(?P<file>.+)|(?:text|link)\.html)"
)
# A folder, or the start of each file's name in an export without folders.
_MOODLE = re.compile(r"(?P<name>.+?)(?:_(?P<id>\d+))?_assignsubmission_[a-z]+_?(?P<file>.*)")
_GRADESCOPE = re.compile(r"submission_\d+")


@dataclass(frozen=True)
class Owner:
    platform: str
    name: str
    id: str
    late: bool = False


def find_owners(siblings: Sequence[Entry], notes: list[str]) -> dict[Entry, list[Owner]]:
    """The owners of those entries of one folder that a platform named.

    A file gets back the name that its learner gave it, so that their imports work.
    """
    owners = _gradescope(siblings, notes) | _moodle(siblings)
    return owners | _canvas([entry for entry in siblings if entry not in owners])


def _canvas(siblings: Sequence[Entry]) -> dict[Entry, list[Owner]]:
    files = [entry for entry in siblings if not entry.is_folder or entry.suffix == ".zip"]
    matches = {entry: found for entry in files if (found := _CANVAS.fullmatch(entry.name))}
    # A learner's own week_2026_12_1.ipynb has the same form, so it takes several users, or numbers
    # as long as Canvas's, to make an export.
    several = all(len({found[key] for found in matches.values()}) > 1 for key in ("name", "id"))
    owners = {}
    for entry, found in matches.items():
        number = found["id"] or found["anon"]
        if several or all(len(digits) >= 3 for digits in (number, found["attachment"]) if digits):
            late = bool(found["late"] or found["late_anon"])
            owners[entry] = [Owner("Canvas", found["name"] or f"anon_{number}", number, late)]
            entry.name = found["file"] or entry.name
    return owners


def _moodle(siblings: Sequence[Entry]) -> dict[Entry, list[Owner]]:
    owners = {}
    for entry in siblings:
        if found := _MOODLE.fullmatch(entry.name):
            owners[entry] = [Owner("Moodle", found["name"], found["id"] or "")]
            entry.name = found["file"] or entry.name
    return owners


def _gradescope(siblings: Sequence[Entry], notes: list[str]) -> dict[Entry, list[Owner]]:
    folders = [entry for entry in siblings if _GRADESCOPE.fullmatch(entry.name.partition(".")[0])]
    lists = {entry.path: entry.shown for entry in siblings if entry.name == METADATA and entry.path}
    for folder in folders:  # the shell may have named the folders, and not the file beside them
        if not lists and os.path.isfile(beside := Path(folder.shown).with_name(METADATA)):
            lists[beside] = str(beside)
    submitters: dict[str, list[Owner]] = {}
    for path, shown in lists.items():
        try:
            submitters |= _read_submitters(path)
        except (yaml.YAMLError, AttributeError, KeyError, OSError, RecursionError, TypeError):
            notes.append(f"{shown} cannot be read as Gradescope's list of who handed in what.")
    owners = {}
    for folder in folders if lists else ():
        if not (named := submitters.get(folder.name)):
            notes.append(f"{folder.shown} has no name in {METADATA}, so it keeps its number.")
        owners[folder] = named or [Owner("Gradescope", folder.name, "")]
    return owners


def _read_submitters(path: Path) -> dict[str, list[Owner]]:
    """BaseLoader builds only strings, lists and dicts, so it passes over Ruby's own tags."""
    submitters: dict[str, list[Owner]] = {}
    for folder, record in yaml.load(path.read_bytes(), yaml.BaseLoader).items():
        for person in record.get(":submitters") or ():
            number = str(person.get(":email") or person.get(":sid") or folder)
            owner = Owner("Gradescope", str(person[":name"]) or folder, number)
            submitters.setdefault(folder, []).append(owner)
    return submitters
