"""Let a step return while its new weights are still arriving, and make each reader wait for them.

The first layer's weights are sent first, so the next forward pass can begin while the later ones
travel. Until a module's weights are here, two things stand guard. A hook waits before its forward.
And its table of parameters is replaced by one that waits before it hands any out, since a parent
may read `child.weight` without calling the child, as `nn.MultiheadAttention` does. That also covers
`parameters()` and `state_dict()`. Both guards go as soon as the weights have arrived.
"""

import atexit
import weakref
from collections import deque
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from course_lib.collectives.background import Operation, wait
from course_lib.torch_internals import PARAMETER_TABLE

_unfinished: weakref.WeakSet["ArrivingWeights"] = weakref.WeakSet()


class ArrivingWeights:
    """Starts all the `gathers`. Each comes with the parameters that it will fill."""

    def __init__(
        self, model: nn.Module, gathers: Sequence[tuple[Operation[None], Sequence[Tensor]]]
    ) -> None:
        self._gathers = deque(operation for operation, _ in gathers)
        self._done = 0
        for operation in self._gathers:
            next(operation, None)

        # For each gather, the guards to take down once it has ended.
        self._guards: list[list[Callable[[], None]]] = [[] for _ in gathers]
        number_of = {p: number for number, (_, params) in enumerate(gathers) for p in params}
        unguarded = set(number_of)
        for module in model.modules():
            own = [p for p in module.parameters(recurse=False) if p in number_of]
            if own and not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                self._guard(module, max(number_of[p] for p in own))
                unguarded.difference_update(own)
        _unfinished.add(self)
        if unguarded:
            self.wait_for(max(number_of[p] for p in unguarded))

    def wait_for(self, number: int, *_: Any) -> None:
        """Finish the gathers in their order, up to and including this one."""
        while self._done <= number and self._gathers:
            for take_down in self._guards[self._done]:
                take_down()
            self._done += 1
            with torch.no_grad():
                wait(self._gathers.popleft())

    def wait_for_all(self) -> None:
        self.wait_for(len(self._guards))

    def _guard(self, module: nn.Module, number: int) -> None:
        attributes, wait_for_own = vars(module), partial(self.wait_for, number)
        table = attributes[PARAMETER_TABLE]
        if isinstance(table, _WaitingTable):  # another optimizer has this module's other parameters
            table = table.arrived()
        hook = module.register_forward_pre_hook(wait_for_own, prepend=True)
        attributes[PARAMETER_TABLE] = _WaitingTable(table, wait_for_own)
        self._guards[number] += [hook.remove, partial(attributes.update, {PARAMETER_TABLE: table})]


class _WaitingTable(MutableMapping[str, Any]):
    """A module's parameters, by name. Reading or replacing one first waits for their values."""

    def __init__(self, table: dict[str, Any], wait_for_values: Callable[[], None]) -> None:
        self._table, self._wait = table, wait_for_values

    def arrived(self) -> dict[str, Any]:
        self._wait()
        return self._table

    def __getitem__(self, name: str) -> Any:
        return self.arrived()[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self.arrived()[name] = value

    def __delitem__(self, name: str) -> None:
        del self.arrived()[name]

    def __contains__(self, name: object) -> bool:
        return name in self._table

    def __iter__(self) -> Iterator[str]:
        return iter(self._table)

    def __len__(self) -> int:
        return len(self._table)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module, or a pickle, gets an ordinary table."""
        return dict, (self.arrived(),)


@atexit.register
def _finish_sending() -> None:
    """A rank that ends without reading its weights must still deliver its own to the others."""
    for arriving in list(_unfinished):
        with suppress(RuntimeError):  # the others may have failed, and gone
            arriving.wait_for_all()
