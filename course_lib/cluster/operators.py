"""Catch a rank's collectives in torch's dispatcher, which sees them even if C++ makes them.

An operator can have only one kernel of ours, so the watch and the emulated link share it here.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from course_lib import torch_internals

Kernel = Callable[..., Any]  # kernel(start, *args), where start(*args) passes the call on

_kernels: dict[str, Mapping[str, Kernel]] = {}  # by owner, with the outermost first
_libraries: list[torch.library.Library] = []  # a kernel lasts as long as its library


def intercept(owner: str, kernels: Mapping[str, Kernel]) -> None:
    """Replace `owner`'s kernels, which are given by the operator's name."""
    _kernels[owner] = kernels
    _libraries.clear()
    _libraries.append(library := torch.library.Library("c10d", "IMPL"))
    for name in {name for own in _kernels.values() for name in own}:
        operator = torch_internals.OPERATORS[name]
        chain = [own[name] for own in _kernels.values() if name in own]
        # BackendSelect is a stop that every operator passes.
        library.impl(operator, _chained(operator, chain), "BackendSelect", with_keyset=True)


def _chained(operator: Any, chain: list[Kernel]) -> Callable[..., Any]:
    onward = torch_internals.dispatch_keys_after(torch_internals.BACKEND_SELECT)

    def call(keys: Any, *args: Any) -> Any:
        start = functools.partial(operator.redispatch, keys & onward)
        for kernel in reversed(chain):
            start = functools.partial(kernel, start)
        return start(*args)

    return call
