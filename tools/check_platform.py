"""Say why the pinned torch cannot be installed here, before pip fails with a list of versions.

make runs this before it creates .venv, so it must work on an old Python and import no package.
"""

from __future__ import annotations

import platform
import sys

TORCH = "2.13.0"  # as in constraints.txt. The limits below are those of its wheels on PyPI.
OLDEST_PYTHON, NEWEST_PYTHON = (3, 11), (3, 14)
OLDEST_MACOS, OLDEST_GLIBC = (14,), (2, 28)

_NAME_A_PYTHON = "Name a Python from 3.11 to 3.14, as in: make PYTHON=python3.13 ..."
_ADVICE = 'See "Where torch has no wheel" in docs/install.md.'


def missing_wheel() -> str | None:
    """Why PyPI has no wheel of the pinned torch for this Python and machine, if it has none."""
    no_wheel = f"torch {TORCH} has no wheel on PyPI for"
    if platform.system() == "Darwin":
        if platform.machine() == "x86_64":
            return (
                f"{no_wheel} Intel Macs. If this Mac has Apple silicon, then this Python is an "
                f"Intel build, and you need an arm64 one. {_ADVICE}"
            )
        if _numbers(macos := platform.mac_ver()[0]) < OLDEST_MACOS:
            return (
                f"{no_wheel} macOS {macos}: it needs macOS 14, but torch 2.11 does not. {_ADVICE}"
            )
    library, version = platform.libc_ver()
    if library == "glibc" and _numbers(version) < OLDEST_GLIBC:
        return f"{no_wheel} Linux with glibc {version}: it needs 2.28. {_ADVICE}"
    if _numbers(platform.python_version())[:2] > NEWEST_PYTHON:
        return f"{no_wheel} Python {platform.python_version()}. {_NAME_A_PYTHON}"
    return None


def main(arguments: list[str]) -> int:
    if _numbers(platform.python_version()) < OLDEST_PYTHON:
        print(f"This needs Python 3.11 or later. {_NAME_A_PYTHON}", file=sys.stderr)
        return 1
    problem = missing_wheel()
    if problem:
        print(problem, file=sys.stderr)
    # Another index may have wheels that PyPI lacks, so pip is allowed to try it.
    return 1 if problem and "--other-index" not in arguments else 0


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".") if part.isdecimal())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
