"""Build the lessons, with their outputs, the handouts and the docs as pages in build/site."""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
SITE = ROOT / "build" / "site"
FOR_CONTRIBUTORS = ["docs/architecture", "docs/lessons", "docs/testing"]

SPHINX = """
project = html_title = "Rank by Rank"
extensions = ["myst_nb"]
html_theme = "furo"
html_show_copyright = False
html_theme_options = {"light_css_variables": {"code-font-size": "73%"}}  # fits 100 columns
nb_execution_mode = "off"
myst_enable_extensions = ["dollarmath"]
myst_dmath_double_inline = True
myst_heading_anchors = 3
"""


def contents(caption: str, *patterns: str) -> str:
    entries = "\n".join(patterns)
    return f"\n```{{toctree}}\n:hidden:\n:glob:\n:caption: {caption}\n\n{entries}\n```\n"


def manual(readme: str) -> list[str]:
    """The users' pages, in the order of the README's table."""
    pages = re.findall(r"^\| \[.*?\]\(([\w/-]+)\.md\)", readme, re.MULTILINE)
    return [page for page in pages if page.startswith("docs/") and page not in FOR_CONTRIBUTORS]


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder)
        for name in ("assignments", "docs", "notebooks"):
            shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns(".*"))
        shutil.copy(ROOT / "CHANGELOG.md", source)
        readme = (ROOT / "README.md").read_text(encoding="utf-8")
        index = readme + contents("Lessons", "notebooks/*")
        index += contents("Assignments", "assignments/*")
        index += contents("Manual", *manual(readme), "CHANGELOG")
        index += contents("Contributing", *FOR_CONTRIBUTORS)
        (source / "README.md").write_text(index, encoding="utf-8")
        (source / "conf.py").write_text(f'{SPHINX}root_doc = "README"\n', encoding="utf-8")
        build = ["-m", "sphinx", "-q", "-W", "-d", source / ".cache", source, source / ".site"]
        if status := subprocess.call([sys.executable, *map(str, build)]):
            return status
        shutil.rmtree(SITE, ignore_errors=True)
        shutil.copytree(source / ".site", SITE)
    shutil.copyfile(SITE / "README.html", SITE / "index.html")
    print(f"Open {SITE / 'index.html'}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
