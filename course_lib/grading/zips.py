"""Unpack a zip that nobody has vouched for.

A member's name is never used as a path. Each is written to a new file in the scratch folder,
so no name can lead outside it, and no link is ever made. All sizes are added up before anything
but the inner zips is unpacked, and `zipfile` reads no more of a member than its stated size.
"""

import shutil
import stat
import tempfile
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from course_lib.grading.entries import Entry, is_litter

# Unpacked bytes and members, with those of the zips inside it. An inner zip may have less, so that
# one learner's cannot use up what a whole export is allowed.
OUTER_LIMITS, INNER_LIMITS = (2_000_000_000, 50_000), (200_000_000, 5_000)
MOST_ZIPS_DEEP, MOST_FOLDERS_DEEP = 4, 50

_NEEDED = (".ipynb", ".py", ".txt", ".yml")
_DAMAGE = (BadZipFile, EOFError, NotImplementedError, OSError, ValueError, zlib.error)
_ENCRYPTED, _UTF8 = 0x1, 0x800  # among a member's flags

Members = list[tuple[ZipInfo, Entry]]


@dataclass(eq=False)
class _Allowance:
    limits: tuple[int, int]
    size: int = 0
    members: int = 0

    def spend(self, size: int, members: int) -> None:
        self.size, self.members = self.size + size, self.members + members
        if self.size > self.limits[0] or self.members > self.limits[1]:
            raise _TooLarge(self)


class _TooLarge(Exception):
    """Its argument is the allowance that ran out."""


def unpack(archive: Entry, scratch: Path) -> None:
    """Give a zip's entry its children, or else the problem for which it is refused."""
    for path, members in _survey(archive, scratch, []):
        with ZipFile(path) as file:
            for info, entry in members:
                _extract(file, info, entry, scratch)


def _survey(archive: Entry, scratch: Path, outer: list[_Allowance]) -> list[tuple[Path, Members]]:
    """List a zip and those inside it. Returns the members that are still to be unpacked."""
    own = _Allowance(INNER_LIMITS if outer else OUTER_LIMITS)
    archive.children = []
    if archive.path is None:
        return []
    if len(outer) == MOST_ZIPS_DEEP:
        archive.problem = f"was refused: it is inside {MOST_ZIPS_DEEP} other zips"
        return []
    try:
        with ZipFile(archive.path) as file:
            infos = file.infolist()
            for allowance in (own, *reversed(outer)):
                allowance.spend(sum(info.file_size for info in infos), len(infos))
            members = _list(archive, infos)
            pending = [(archive.path, [pair for pair in members if pair[1].suffix in _NEEDED])]
            for info, entry in members:
                if entry.suffix == ".zip":
                    _extract(file, info, entry, scratch)
                    pending += _survey(entry, scratch, [*outer, own])
            return pending
    except _TooLarge as error:
        if error.args[0] is not own:
            raise
        archive.problem = (
            f"was refused: it unpacks to at least {own.size:,} bytes in {own.members:,} members, "
            f"and the most for {'a zip inside another' if outer else 'a zip'} is "
            f"{own.limits[0]:,} bytes and {own.limits[1]:,} members. If you trust it, unzip it"
        )
    except _DAMAGE as error:
        archive.problem = f"cannot be read as a zip ({error})"
    archive.children = []
    return []


def _list(archive: Entry, infos: list[ZipInfo]) -> Members:
    folders: dict[tuple[str, ...], list[Entry]] = {(): []}
    archive.children, members = folders[()], []
    for info in infos:
        name = info.filename
        if not info.flag_bits & _UTF8:
            with suppress(UnicodeError):  # macOS writes UTF-8 without saying so
                name = name.encode("cp437").decode()
        path = PureWindowsPath(name)  # which splits at both kinds of slash
        parts, is_folder = path.parts, name.endswith(("/", "\\"))
        if path.anchor or ".." in parts or len(parts) > MOST_FOLDERS_DEEP:
            problem = "was left out: its path leads outside the zip, or too deep into it"
            folders[()].append(Entry(name, f"{archive.shown}/{name}", problem=problem))
            continue
        if any(map(is_litter, parts)):
            continue
        for depth in range(1, len(parts) + 1):
            above, here = parts[: depth - 1], parts[:depth]
            entry = Entry(here[-1], "/".join([archive.shown, *here]))
            if depth == len(parts) and not is_folder:
                folders[above].append(entry)
                if stat.S_ISLNK(info.external_attr >> 16):
                    entry.problem = "was left out: it is a link"
                else:
                    members.append((info, entry))
            elif here not in folders:
                folders[above].append(entry)
                entry.children = folders[here] = []
    for children in folders.values():
        children.sort(key=lambda entry: entry.name)
    return members


def _extract(file: ZipFile, info: ZipInfo, entry: Entry, scratch: Path) -> None:
    if info.flag_bits & _ENCRYPTED:
        entry.problem = "has a password"
    elif info.compress_type not in (ZIP_STORED, ZIP_DEFLATED):  # others unpack without a bound
        entry.problem = "is compressed by another method than deflate. If you trust it, unzip it"
    else:
        handle, name = tempfile.mkstemp(entry.suffix, dir=scratch)
        try:
            with open(handle, "wb") as target, file.open(info) as source:
                shutil.copyfileobj(source, target)
            entry.path = Path(name)
        except _DAMAGE as error:
            entry.problem = f"cannot be unpacked ({error})"
