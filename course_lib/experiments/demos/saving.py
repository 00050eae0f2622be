"""What rank 0 alone does for a long run's checkpoint: the lock, and the one file of format 1."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from filelock import FileLock, Timeout

T = TypeVar("T")

FORMAT_VERSION = 1
_ENTRIES = {"format_version", "job", "step", "losses", "model", "optimizer"}
ADVICE = "It is left as it is: choose another --checkpoint folder."


def from_rank_0(work: Callable[[], T]) -> T:
    """Rank 0 does `work`. Every rank gets its result, or raises its error."""
    outcome: list[Any] = [None, None]
    if dist.get_rank() == 0:
        try:
            outcome[0] = work()
        except (OSError, ValueError) as error:
            outcome[1] = str(error)
    dist.broadcast_object_list(outcome, src=0)
    if outcome[1] is not None:
        raise ValueError(outcome[1])
    return outcome[0]


@contextmanager
def reserved(path: Path) -> Iterator[None]:
    """On every rank: make the folder of the checkpoint `path`, and keep other demos from using it.

    The operating system holds the lock for rank 0, and drops it when that process ends in any way.
    The lock's file stays, and means nothing by itself.
    """
    folder = path.parent

    def reserve() -> None:
        if folder.exists() and not folder.is_dir():
            raise ValueError(f"{folder} is a file, but checkpoints need a folder.")
        folder.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(FileLock(path.with_suffix(".lock"), timeout=0))
        except Timeout:
            raise ValueError(
                f"Another demo is using {path}, and the two would overwrite each other's "
                "checkpoints. Wait for it to end, or choose another --checkpoint folder."
            ) from None

    with ExitStack() as stack:
        from_rank_0(reserve)
        yield


def save(path: Path, entries: Mapping[str, Any]) -> None:
    """Whenever the process dies, `path` is either the old checkpoint or the new one, whole."""
    draft = path.with_suffix(".draft")
    try:
        with draft.open("wb") as file:
            torch.save({"format_version": FORMAT_VERSION, **entries}, file)
            file.flush()
            os.fsync(file.fileno())
    except (OSError, RuntimeError) as error:  # torch reports a full disk as the second
        draft.unlink(missing_ok=True)
        raise OSError(f"Could not write {draft}, so {path} is as it was: {error}") from error
    draft.replace(path)


def load(path: Path, job: Mapping[str, Any], mmap: bool = False) -> dict[str, Any] | None:
    """The checkpoint of this job, or None if there is none yet. Another job's is refused."""
    if not path.exists():
        return None
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except Exception as error:  # a damaged file can raise nearly anything
        raise ValueError(f"{path} cannot be read ({type(error).__name__}). {ADVICE}") from error
    if isinstance(saved, dict) and saved.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise ValueError(f"{path} has format {saved['format_version']}. Upgrade course_lib.")
    check_job(path, saved, _ENTRIES, job)
    return saved


def check_job(path: Path, saved: Any, entries: set[str], job: Mapping[str, Any]) -> None:
    """Refuse what was read from `path`, unless it has these entries and is of this job."""
    whole = isinstance(saved, dict) and saved.keys() >= entries
    if not whole or not isinstance(saved["job"], dict):
        raise ValueError(f"{path} is not a demo's checkpoint. {ADVICE}")
    of_saved = {"precision": "float32", **saved["job"]}  # a file may leave that one out
    for key in (key for key in job if of_saved.get(key) != job[key]):
        theirs = of_saved.get(key)
        raise ValueError(f"{path} is of a run whose {key} is {theirs}, not {job[key]}. {ADVICE}")
