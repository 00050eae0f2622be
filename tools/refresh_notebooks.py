"""Run notebooks, and store their outputs without timings or widget state. Sources are untouched."""

import sys
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

_WIDGET = "application/vnd.jupyter.widget-view+json"


def refresh(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(
        notebook,
        timeout=300,
        record_timing=False,
        store_widget_state=False,
        coalesce_streams=True,
        resources={"metadata": {"path": path.parent}},
    ).execute()
    notebook.metadata = {
        "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
        "language_info": {"name": "python"},
    }
    for cell in notebook.cells:
        if cell.cell_type == "code":
            for output in cell.outputs:
                # A widget dies with its kernel. Its still picture is the next output.
                output.get("data", {}).pop(_WIDGET, None)
            # That leaves an empty display, and so does a live preview of the ranks' output.
            cell.outputs = [output for output in cell.outputs if output.get("data") != {}]
    draft = path.with_suffix(".draft")
    nbformat.write(notebook, draft)
    draft.replace(path)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        started = time.perf_counter()
        refresh(Path(name))
        print(
            f"{name}: {time.perf_counter() - started:.0f} s, {Path(name).stat().st_size // 1000} kB"
        )
