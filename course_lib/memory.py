"""Count the memory that tensors really keep alive."""

import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from course_lib.torch_internals import DispatchMode

__all__ = ["Allocations", "held_bytes"]


def held_bytes(*tensors: Tensor) -> int:
    """The bytes of storage behind `tensors`, counting shared storage once.

    A slice keeps its whole parent alive, so `numel()` would flatter a shard that is only a view.
    """
    storages = [tensor.untyped_storage() for tensor in _with_storage(tensors)]
    return sum({(s.device, s.data_ptr()): s.nbytes() for s in storages}.values())


class Allocations(DispatchMode):
    """Follows the storage of every tensor made inside `with Allocations() as made:`.

    It sees each torch operation, including those in backward and its hooks, and each storage being
    freed. It does not see a kernel's scratch space, or a backend's own buffers. To resize a storage
    is not an operation, so `history` may show that late, but `peak` and `current` allow for it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.history = [0]  # the bytes alive after each allocation, and after each release
        self._sizes: dict[int, int] = {}  # of the storages that it follows
        self._followed: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._peak = 0

    @property
    def current(self) -> int:
        self._notice_shrinking()
        return self.history[-1]

    @property
    def peak(self) -> int:
        return self._peak

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # A view or an in-place result is nothing new. torch.tensor() comes here already made.
        known = {} if func is torch.ops.aten.lift_fresh.default else _storages((args, kwargs))
        for key, storage in (known | _storages(result)).items():
            if key not in known and key not in self._sizes and storage.nbytes():
                self._sizes[key], self._followed[key] = 0, storage
                weakref.finalize(storage, self._release, key)
            if self._sizes.get(key, storage.nbytes()) != storage.nbytes():  # new, or resized
                if self.history[-1] + storage.nbytes() - self._sizes[key] > self._peak:
                    self._notice_shrinking()  # which is slow, so it is done only before a new peak
                self._record(key, storage.nbytes())
        return result

    def _notice_shrinking(self) -> None:
        for key, storage in list(self._followed.items()):
            if storage.nbytes() < self._sizes[key]:
                self._record(key, storage.nbytes())

    def _record(self, key: int, size: int) -> None:
        self.history.append(self.history[-1] + size - self._sizes[key])
        self._sizes[key], self._peak = size, max(self._peak, self.history[-1])

    def _release(self, key: int) -> None:
        if size := self._sizes.pop(key):
            self.history.append(self.history[-1] - size)


def _storages(values: Any) -> dict[int, Any]:
    dense = [t for t in _with_storage(tensors_in(values)) if not (t.is_sparse or t.is_meta)]
    return {id(storage): storage for storage in (tensor.untyped_storage() for tensor in dense)}


def _with_storage(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """A sharded `.grad` has no storage of its own, so the pieces that it holds stand for it."""
    for tensor in tensors:
        yield from tensor.held.tensors() if hasattr(tensor, "held") else (tensor,)


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Every tensor in `value`, however deep it lies in lists, tuples and dicts."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
