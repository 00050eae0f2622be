"""docs/new-method.md is one program. It must run, print what it says, and use no private name."""

import ast
import importlib
import re

import pytest

from course_lib.collectives.cost import LINKS
from course_lib.experiments import METHODS, Method, register
from course_lib.experiments.demos.judging import demos
from course_lib.experiments.planning import GPUS, Machines, Model, plan
from course_lib.views.planning import draw_plan
from tests.support import ROOT, python

PAGE = (ROOT / "docs" / "new-method.md").read_text(encoding="utf-8")
PROGRAM = "\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.S))

# The page defines Gossip last, and does not run it.
GOSSIP = """
def gossip(twin, model, stop):
    optimizer = twin(model, torch.optim.Adam, Gossip())
    models = model if isinstance(model, list) else [model]
    for step in range(4):
        for rank, own in enumerate(models, getattr(optimizer, "rank", 0)):
            loss(own, step, rank).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 1 and stop:
            saved = optimizer.state_dict(all_ranks=True)
            optimizer = twin(model, torch.optim.Adam, Gossip())
            optimizer.load_state_dict(saved)
    return [own.state_dict() for own in models]

expected = gossip(SimulatedOptimizer, [new_model() for _ in range(N)], stop=False)
assert not compare(expected[0], expected[1])
with Cluster(N, "cpu") as cluster:
    results = cluster.run(gossip, RealOptimizer, new_model(), True)
compare(expected, [own for (own,) in results]).check(identical=True)
"""


@pytest.mark.slow
def test_the_pages_program_runs(tmp_path):
    (tmp_path / "method.py").write_text(PROGRAM + GOSSIP, encoding="utf-8")
    done = python("method.py", cwd=tmp_path, PYTHONPATH=str(ROOT))
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(re.search(r"```text\n(.*?)```", PAGE, re.S)[1])
    assert re.search(r"rounded .*identical", done.stdout) and (tmp_path / "rounded.png").exists()


def test_the_page_uses_only_public_names():
    for node in ast.walk(ast.parse(PROGRAM)):
        if isinstance(node, ast.Attribute):
            assert not node.attr.startswith("_")
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("course_lib"):
            exports = importlib.import_module(node.module).__all__
            assert [alias.name for alias in node.names if alias.name not in exports] == []


def test_a_method_without_formulas_is_refused_and_never_given_anothers(monkeypatch):
    monkeypatch.setitem(METHODS, "mine", METHODS["zero"])  # so that the name is removed afterwards
    register("mine", Method("my method", METHODS["zero"].twins, peak=0.01))
    machines = Machines(GPUS["A100, 80 GB"], LINKS["NVLink"], LINKS["Ethernet"])
    with pytest.raises(ValueError, match="'mine' has no cost formulas"):
        plan("mine", Model(64, 1), 16, 4, machines)
    picture = draw_plan("1.3 B", 4096, 64, "A100, 80 GB", "Ethernet", "Ethernet")
    assert "AdaCons" in picture.text and "my method" not in picture.text
    assert "mine" not in demos()


@pytest.mark.parametrize(
    ("name", "method", "message"),
    [
        ("zero", METHODS["adacons"], "course's own"),
        ("my method", METHODS["zero"], "one word"),
        ("mine", METHODS["zero"], "has the label 'ZeRO-2'"),
        ("mine", "zero", "a name and a Method"),
    ],
)
def test_a_bad_registration(name, method, message):
    with pytest.raises((TypeError, ValueError), match=message):
        register(name, method)
    assert list(METHODS) == ["data_parallel", "zero", "shampoo", "local_sgd", "adacons"]
