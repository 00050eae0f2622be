"""Say whose each file is: by a platform's names if it has them, and otherwise by its folder."""

from collections import Counter
from collections.abc import Callable, Sequence, Set
from pathlib import PurePosixPath

from course_lib.grading.entries import Entry
from course_lib.grading.platforms import METADATA, find_owners
from course_lib.grading.results import Learner
from course_lib.grading.text import one_line

Work = Callable[[Entry], Set[str]]  # the labels of the lessons and assignments under an entry


class Roll:
    """The learners under some paths, and the files that belong to none of them.

    Args:
        depth: how far below each path the learners are. By default that is worked out.
    """

    def __init__(self, entries: Sequence[Entry], work: Work, depth: int | None = None) -> None:
        self.work = work
        self.strays: list[Entry] = []
        self.notes: list[str] = []
        self._exported: dict[tuple[str, str, str], Learner] = {}
        if depth is None:
            level = self._find_level(self._claim(entries))
        else:
            level = list(entries)
            for _ in range(depth):
                self.strays += [e for e in level if not e.children]
                level = [child for entry in level for child in entry.children or ()]
        self.strays += [e for e in level if not e.is_folder and not work(e)]
        by_folder = [Learner(_name(e), [e]) for e in level if e.is_folder or work(e)]
        self.strays = [f for e in self.strays for f in e.leaves() if f.name != METADATA]
        self.learners = [*by_folder, *sorted(self._exported.values(), key=_alphabetical)]
        _tell_apart(self.learners)

    def _claim(self, siblings: Sequence[Entry]) -> list[Entry]:
        """Give the entries that a platform named to their learners, and return the others."""
        owners, others = find_owners(siblings, self.notes), []
        for entry in siblings:
            for owner in owners.get(entry, ()):
                key = (owner.platform, owner.id, owner.name)
                learner = self._exported.setdefault(key, Learner(owner.name, [], owner.id))
                learner.entries.append(entry)
                learner.late |= owner.late
            if entry in owners:
                continue
            inside = self._claim(entry.children or [])
            if inside == (entry.children or []):
                others.append(entry)
            else:  # an export, to which the instructor may have added a learner's folder
                others += [e for e in inside if e.is_folder and self.work(e)]
                self.strays += [e for e in inside if not (e.is_folder and self.work(e))]
        return others

    def _find_level(self, level: list[Entry]) -> list[Entry]:
        """Go down for as long as every folder with work in it looks like a whole class."""
        alone = len(level) == 1 and not self._exported
        while True:
            classes = {entry: self._unwrap(entry) for entry in level if self.work(entry)}
            if not classes or not all(self._is_class(c, alone) for c in classes.values()):
                return level
            level, alone = [entry for entry in level if entry not in classes], False
            for entry, folder in classes.items():
                self.notes.append(
                    f"{folder.shown} was taken to hold a folder for each learner. If it does not, "
                    "say with --depth how far below each path the learners are."
                )
                level += [child for child in folder.children or () if child.is_folder]
                inner = {f for c in folder.children or () if c.is_folder for f in c.leaves()}
                self.strays += [file for file in entry.leaves() if file not in inner]

    def _unwrap(self, entry: Entry) -> Entry:
        """Zipping a folder, and unzipping it, each put another folder around it."""
        inside = [child for child in entry.children or () if self.work(child)]
        return self._unwrap(inside[0]) if len(inside) == 1 and inside[0].is_folder else entry

    def _is_class(self, folder: Entry, alone: bool) -> bool:
        """One learner may have a folder for each week, but hardly the same lesson in two."""
        inside = [child for child in folder.children or () if self.work(child)]
        folders = [child for child in inside if child.is_folder]
        copies = Counter(label for child in folders for label in self.work(child) - {"?"})
        mostly_folders = len(folders) > max(1, len(inside) - len(folders))
        return mostly_folders and (alone or max(copies.values(), default=0) > 1)


def _name(entry: Entry) -> str:
    is_file = entry.path is not None or not entry.is_folder or entry.suffix == ".zip"
    return PurePosixPath(entry.name).stem if is_file else entry.name


def _alphabetical(learner: Learner) -> tuple[str, str]:
    return learner.name.casefold(), learner.id


def _tell_apart(learners: Sequence[Learner]) -> None:
    """Learners of one name get their numbers on the platform, or else their whole paths."""
    for by_path in (False, True):
        counts = Counter(one_line(learner.name) for learner in learners)
        for learner in (learner for learner in learners if counts[one_line(learner.name)] > 1):
            if learner.id and not by_path:
                learner.name = f"{learner.name} ({learner.id})"
            else:
                learner.name = learner.entries[0].shown
