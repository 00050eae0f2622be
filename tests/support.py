import base64
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def slow(*values):
    """Parameters that `make test` leaves to `make test-all`."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def exhaustive(*values):
    """Parameters that only `make test-exhaustive` runs."""
    return [pytest.param(value, marks=pytest.mark.exhaustive) for value in values]


def in_turns(first, second):
    """Every pair of parameters. CI runs only as many as it takes to have each value once."""
    first, second = list(first), list(second)
    turns = {(n % len(first), n % len(second)) for n in range(max(len(first), len(second)))}
    return [
        pytest.param(a, b, marks=() if (i, j) in turns else pytest.mark.exhaustive)
        for i, a in enumerate(first)
        for j, b in enumerate(second)
    ]


WORLD_SIZES = [3, *slow(1, 2), *exhaustive(4, 8)]


def reference(name):
    return json.loads((ROOT / "tests" / "data" / f"{name}.json").read_text())


def replay(make, params, grads, lrs=None):
    """On a real rank: its weights by step, given gradients as [step][rank][parameter]."""
    model = _holder(params)
    return _replay(make(model), {dist.get_rank(): model}, grads, lrs)[0]


def replay_simulated(make, params, grads, lrs=None):
    """`replay` for all ranks, by rank."""
    models = [_holder(params) for _ in grads[0]]
    return _replay(make(models), dict(enumerate(models)), grads, lrs)


def _tensor(values):
    return values.clone() if torch.is_tensor(values) else torch.tensor(values, dtype=torch.float64)


def _holder(params):
    return nn.ParameterList(nn.Parameter(_tensor(values)) for values in params)


def _replay(optimizer, models, grads, lrs):
    histories = {rank: [] for rank in models}
    for step, by_rank in enumerate(grads):
        if lrs:
            optimizer.param_groups[0]["lr"] = lrs[step]
        for rank, model in models.items():
            for p, gradient in zip(model, by_rank[rank], strict=True):
                p.grad = _tensor(gradient)
        optimizer.step()
        for rank, model in models.items():
            histories[rank].append([p.detach().clone() for p in model])
    return list(histories.values())


def cells(notebook):
    import nbformat  # it takes seconds, and every rank that runs a test's job imports this module

    return nbformat.read(notebook, as_version=4).cells


def solutions(notebook):
    """The code in the notebook's folded solutions."""
    folded = [
        cell.source for cell in cells(notebook) if "solution" in cell.metadata.get("tags", [])
    ]
    return [re.search(r"```python\n(.*?)```", source, re.S)[1] for source in folded]


def svg_of(picture):
    """The source of all the sketches in a picture."""
    images = re.findall(r'src="data:image/svg\+xml;base64,([^"]*)"', picture.html)
    return "".join(base64.b64decode(image).decode() for image in images)


def python(*args, cwd=ROOT, **environment):
    return subprocess.run(
        [sys.executable, *map(str, args)],
        cwd=cwd,
        env={**os.environ, "COURSE_DEVICE": "cpu", "PYTHONUTF8": "1", **environment},
        capture_output=True,
        encoding="utf-8",
        timeout=300,
    )


def broken_library(folder, file, right, wrong):
    """Copy course_lib into `folder`, with one piece of code replaced."""
    shutil.copytree(ROOT / "course_lib", folder / "course_lib")
    path = folder / "course_lib" / file
    source = path.read_text(encoding="utf-8")
    assert source.count(right) == 1
    path.write_text(source.replace(right, wrong), encoding="utf-8")


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def all_end(pids):
    assert pids
    return eventually(lambda: not any(map(is_running, pids)))
