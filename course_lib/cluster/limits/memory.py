"""One rank's limit on the bytes of tensors that it holds, as a GPU's memory would set one."""

import gc
import time
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from course_lib.memory import tensors_in
from course_lib.torch_internals import DispatchMode


class MemoryLimit(DispatchMode):
    """Inside `with limit:`, an operation raises if its result takes the rank past `limit.bytes`.

    It sees every torch operation, including those of backward. It counts storage, so a view costs
    nothing. It does not see a kernel's scratch space, or a backend's own buffers.
    """

    def __init__(self, rank: int, limit: int) -> None:
        super().__init__()
        self.rank, self.bytes = rank, limit
        self._held = 0
        self._storages: dict[int, tuple[weakref.ref[UntypedStorage], int]] = {}  # with their sizes
        for tensor in _alive(Tensor):  # such as the variables of earlier cells
            self._note(_storages_of([tensor, tensor.grad if tensor.is_leaf else None]))

    @property
    def held(self) -> int:
        """The bytes that the rank holds, once it has let go of all garbage."""
        time.sleep(0.02)  # gloo's thread drops a call's tensors a moment after wait() has returned
        gc.collect()
        self._recount()
        return self._held

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(not issubclass(kind, nn.Parameter) and kind is not Tensor for kind in types):
            return NotImplemented  # a wrapper such as DTensor: we will see the operations inside it
        result = func(*args, **(kwargs or {}))
        # An input may be new to us too, if it came from numpy or its storage has been resized.
        storages = list(_storages_of((result, args, kwargs)))
        if (asked := self._note(storages)) > 0 and self._held > self.bytes:
            self._recount()
            if self._held > self.bytes and self.held > self.bytes:  # the second is slow
                del result, storages
                raise torch.OutOfMemoryError(self._explain(asked))
        return result

    def _note(self, storages: Iterable[UntypedStorage]) -> int:
        """Count these storages at their present sizes. Returns the bytes that this adds."""
        added = 0
        for storage in storages:
            key, size = id(storage), storage.nbytes()
            known = self._storages.get(key)
            reference = known[0] if known else weakref.ref(storage, lambda _, k=key: self._free(k))  # type: ignore[misc]
            added += size - (known[1] if known else 0)
            self._storages[key] = reference, size
        self._held += added
        return added

    def _free(self, key: int) -> None:
        _, size = self._storages.pop(key)
        self._held -= size

    def _recount(self) -> None:
        """Notice any storage that has been shrunk, which is not an operation."""
        alive = (reference() for reference, _ in list(self._storages.values()))
        self._note(storage for storage in alive if storage is not None)
        self._held = sum(size for _, size in list(self._storages.values()))

    def _explain(self, asked: int) -> str:
        params = list(_alive(nn.Parameter))
        states = [vars(own).get("state") for own in _alive(torch.optim.Optimizer)]
        kinds = {
            "parameters": params,
            "gradients": [p.grad for p in params],
            "optimizer state": states,
        }
        rest, parts = {key: size for key, (_, size) in list(self._storages.items())}, []
        held = sum(rest.values())
        for kind, tensors in kinds.items():
            count = sum(rest.pop(id(storage), 0) for storage in _storages_of(tensors))
            parts.append(f"{_size(count)} of {kind}")
        return (
            f"Out of memory on rank {self.rank}, whose limit is {_size(self.bytes)} "
            f"(cluster.memory). It tried to allocate {_size(asked)}, and holds {_size(held)}: "
            f"{', '.join(parts)}, and {_size(sum(rest.values()))} of other tensors, such as "
            "activations, messages and any variables that it keeps."
        )


def _alive(kind: type) -> Iterator[Any]:
    return (value for value in gc.get_objects() if issubclass(type(value), kind))


def _storages_of(values: Any) -> Iterator[UntypedStorage]:
    for tensor in tensors_in(values):
        is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        if tensor.layout == torch.strided and not (tensor.is_meta or is_wrapper):
            yield tensor.untyped_storage()


def _size(count: int) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} bytes"
