"""The variables that `%%ranks` cells keep on a rank. Everything here runs on the rank."""

import ast
import linecache
from typing import Any

import torch

_variables: dict[str, Any] = {"__name__": "__main__"}
_listed = {"__name__", "__builtins__"}


def predefine(rank: int, world_size: int, device: torch.device) -> None:
    _variables.update(rank=rank, world_size=world_size, device=device)


def new_names() -> frozenset[str]:
    """The variables that have appeared since the last time that this was called."""
    names = frozenset(_variables) - _listed
    _listed.update(names)
    return names


def assign(**values: Any) -> None:
    _variables.update(values)


def look_up(name: str) -> Any:
    if name not in _variables:
        known = ", ".join(sorted(key for key in _variables if not key.startswith("_")))
        raise NameError(f"There is no variable {name!r} on this rank. It has: {known}.", name=name)
    return _variables[name]


def run_cell(source: str, filename: str) -> None:
    """Run a cell as a notebook would: a last expression is shown, unless it ends in `;`."""
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    tree = ast.parse(source, filename)
    last = tree.body[-1] if tree.body else None
    if not isinstance(last, ast.Expr) or source.rstrip().endswith(";"):
        exec(compile(tree, filename, "exec"), _variables)
        return
    tree.body.pop()
    exec(compile(tree, filename, "exec"), _variables)
    value = eval(compile(ast.Expression(last.value), filename, "eval"), _variables)
    if value is not None:
        print(repr(value))
