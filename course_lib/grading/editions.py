"""Know the cells of earlier editions of the lessons, so that they are not taken for a learner's.

editions.json has a short hash of each. To bring it up to date with the repository's history, run
`python -m course_lib.grading.editions` in a checkout.
"""

import hashlib
import json
import re
import subprocess
from functools import cache
from pathlib import Path

_FILE = Path(__file__).with_suffix(".json")
_SOLUTION = "<details><summary>Solution</summary>"


def was_handed_out(source: str) -> bool:
    return _digest(source) in _digests()


def _digest(source: str) -> str:
    text = " ".join(source.split()).encode(errors="surrogatepass")
    return hashlib.sha256(text).hexdigest()[:10]


@cache
def _digests() -> frozenset[str]:
    return frozenset(json.loads(_FILE.read_bytes()))


def _record_history() -> None:
    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments], encoding="utf-8")

    digests = set(_digests())
    log = git("log", "--format=", "--raw", "--no-abbrev", "--diff-filter=d", "--", ":/*.ipynb")
    for blob in {line.split()[3] for line in log.splitlines() if line}:
        for cell in json.loads(git("cat-file", "blob", blob))["cells"]:
            if cell["cell_type"] != "code" or "exercise" in cell["metadata"].get("tags", []):
                source = "".join(cell["source"])
                for_students = re.sub(f"{_SOLUTION}.*?</details>", "", source, flags=re.DOTALL)
                digests |= {_digest(source), _digest(for_students)}
    _FILE.write_text(json.dumps(sorted(digests), indent=0) + "\n")


if __name__ == "__main__":
    _record_history()
