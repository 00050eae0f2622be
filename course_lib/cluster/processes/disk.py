"""Name the disk when it is the cause. Ranks meet and print through files in a temporary folder."""

import errno
import tempfile
from pathlib import Path

_TRIAL_BYTES = 1 << 16


def explain(error: OSError, folder: Path) -> str:
    """Advice if `error`, from writing in `folder`, means that there is no room. Otherwise ""."""
    if error.errno not in (errno.ENOSPC, errno.EDQUOT):
        return ""
    return (
        f"The disk that holds the temporary folder {folder} is full. Free some space there, or "
        "set TMPDIR to a folder on another disk before you start Python."
    )


def check(folder: Path) -> str:
    """The same advice if `folder` is full now. A trial write finds a quota or a lack of inodes."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(_TRIAL_BYTES))
    except OSError as error:
        return explain(error, folder)
    return ""
