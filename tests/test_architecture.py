import ast
import graphlib
import importlib
import re

import pytest

from tests.support import ROOT, python

LIBRARY = ROOT / "course_lib"
ALGORITHMS = ["data_parallel", "zero", "shampoo", "local_sgd", "adacons", "muon", "soap"]
# A package may import only from those in the rows above its own.
LAYERS = [
    ["commands", "gpus", "torch_internals"],
    ["collectives", "memory", "threads"],
    ["cluster", "optimizers"],
    ["compression"],
    ALGORITHMS[:-2],
    ALGORITHMS[-2:],  # they build on Shampoo's blocks
    ["experiments"],
    ["views"],
    ["exercises"],
    ["assignments"],
    ["grading"],
    ["cli"],
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}
MODULES = sorted(path for path in LIBRARY.rglob("*.py") if path.parent != LIBRARY)


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    for path in MODULES:
        package = path.relative_to(LIBRARY).parts[0]
        used = {name.split(".")[1] for name in imports(path) if name.startswith("course_lib.")}
        assert all(LEVEL[other] < LEVEL[package] for other in used - {package}), path


@pytest.mark.parametrize("package", ["collectives", "optimizers", *ALGORITHMS])
def test_the_twins_keep_apart(package):
    forbidden = ("torch.distributed", "threading", ".real")
    simulated, real = (list(imports(LIBRARY / package / f"{t}.py")) for t in ("simulated", "real"))
    assert not [name for name in simulated if any(word in name for word in forbidden)]
    assert not [name for name in real if "simulated" in name.lower()]


def test_no_twin_calls_the_others_collectives():
    """Exchanges and plain twins keep both in one file, so this looks at each function."""
    of_real = {"real", "background", "dist"}
    names = ("plain.py", "exchange.py", "mean.py", "owners.py", "hybrid.py", "streaming.py")
    names += ("plain_nodes.py", "plain_diloco.py")
    paths = [p for p in MODULES if p.name in names or p.parent.name == "compression"]
    functions = [
        node
        for path in paths
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.FunctionDef) and node.name != "as_twins"
    ]
    assert len(functions) > 30
    for function in functions:
        names = {node.id for node in ast.walk(function) if isinstance(node, ast.Name)}
        is_simulated = function.name.startswith("simulated_")
        assert not names & (of_real if is_simulated else {"simulated"}), function.name


def test_only_the_real_group_sends_tensors():
    sends = re.compile(r"dist\.(i?send|i?recv|batch_isend|broadcast|reduce|all_(?!gather_object))")
    packages = {"collectives", "optimizers", "compression", *ALGORITHMS}
    senders = {
        path.name
        for path in MODULES
        if path.relative_to(LIBRARY).parts[0] in packages
        and sends.search(path.read_text(encoding="utf-8"))
    }
    assert senders == {"real_group.py"}


def test_an_algorithms_modules_do_not_import_each_other_in_a_circle():
    for package in ALGORITHMS:
        graph = {
            f"course_lib.{package}.{path.stem}": {
                part for name in imports(path) for part in (name, name.rpartition(".")[0])
            }
            for path in (LIBRARY / package).glob("*.py")
        }
        assert list(graphlib.TopologicalSorter(graph).static_order())


def test_importing_an_algorithm_loads_nothing_of_the_notebook():
    modules = ", ".join(f"course_lib.{name}" for name in ALGORITHMS)
    heavy = {"matplotlib", "ipywidgets", "IPython", "sklearn"}
    done = python("-c", f"import sys, {modules}; print({heavy} & set(sys.modules))")
    assert done.stdout == "set()\n", done.stderr


def test_every_module_declares_exports_that_exist():
    for path in MODULES:
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        module = importlib.import_module(name)
        assert all(hasattr(module, export) for export in module.__all__), name
