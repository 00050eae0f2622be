"""The one file that says which save in a folder is whole, and what its files should contain.

Each save goes into a new subfolder. Only when every rank has finished is the manifest replaced, by
one rename. So whenever a save is killed, the manifest names either the old save or the new one.
"""

import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

NAME, LOCK, CONTENTS = "manifest.json", "manifest.lock", "contents.pt"
FORMAT, FORMAT_VERSION = "course_lib checkpoint folder", 1
_SAVE = re.compile(r"save-[0-9a-f]{12}")


class Manifest(NamedTuple):
    path: Path  # of the save's subfolder
    checksums: dict[str, str]  # by file name


def new_save(folder: Path) -> Path:
    """Make an empty subfolder, after removing any that killed saves have left."""
    latest = read(folder).path if (folder / NAME).exists() else None
    _remove_saves(folder, but=latest)
    path = folder / f"save-{uuid.uuid4().hex[:12]}"
    path.mkdir()
    return path


def commit(path: Path, checksums: Mapping[str, str]) -> None:
    """Make the save at `path` its folder's checkpoint, and remove the one before."""
    for name in (name for name in checksums if not (path / name).exists()):
        raise FileNotFoundError(
            f"A rank has written {path / name}, but rank 0 cannot see it. All ranks must save to "
            "one folder, on a file system that they share."
        )
    entries = {"format": FORMAT, "format_version": FORMAT_VERSION, "save": path.name}
    write_file(path / NAME, json.dumps(entries | {"sha256": checksums}, indent=1).encode())
    (path / NAME).replace(path.parent / NAME)
    _remove_saves(path.parent, but=path)


def read(folder: Path) -> Manifest:
    if not (folder / NAME).exists():
        raise FileNotFoundError(f"{folder} has no checkpoint that save() wrote: it has no {NAME}.")
    try:
        entries = json.loads((folder / NAME).read_bytes())
        is_ours, version = entries["format"] == FORMAT, entries["format_version"]
        if is_ours and version == FORMAT_VERSION:
            checksums = dict(entries["sha256"])
            is_ours = _SAVE.fullmatch(entries["save"]) and {CONTENTS, ".metadata"} <= set(checksums)
    except (ValueError, TypeError, KeyError):
        is_ours = False
    if not is_ours:
        raise ValueError(
            f"{folder / NAME} is damaged, or is another program's. Use another folder."
        )
    if version != FORMAT_VERSION:
        raise ValueError(
            f"The checkpoint in {folder} has format version {version!r}, and this course_lib reads "
            f"up to version {FORMAT_VERSION}. A newer course_lib may have saved it: upgrade."
        )
    return Manifest(folder / entries["save"], checksums)


def verify(manifest: Manifest, names: Iterable[str]) -> None:
    for name in names:
        path = manifest.path / name
        if not path.is_file() or checksum(path) != manifest.checksums[name]:
            problem = "has changed since it was saved" if path.exists() else "is missing"
            raise ValueError(f"The checkpoint is damaged: {path} {problem}.")


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_file(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _remove_saves(folder: Path, but: Path | None) -> None:
    for path in folder.iterdir():
        if _SAVE.fullmatch(path.name) and path != but:
            shutil.rmtree(path, ignore_errors=True)
