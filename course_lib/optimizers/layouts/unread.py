"""Tell the operations that read a parameter's values from those that do not.

A parameter whose values are not there is given a class of its own, whose `__torch_function__` sees
every operation on it. It is still the same object, so whatever refers to it is guarded too.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from course_lib.memory import tensors_in
from course_lib.torch_internals import BOOKKEEPING, READS_NOTHING

_HARMLESS = (BOOKKEEPING | READS_NOTHING).union(
    """
    shape size dim ndim numel nelement __len__ stride is_contiguous dtype itemsize element_size
    nbytes is_floating_point is_complex device get_device is_cpu is_cuda is_meta is_sparse layout
    untyped_storage grad grad_dtype grad_fn is_leaf requires_grad requires_grad_ __hash__ __dir__
    register_hook register_post_accumulate_grad_hook
    """.split()  # noqa: SIM905
)


def read_by(func: Any, args: Any, kwargs: Any) -> Iterator[Tensor]:
    """The tensors whose values this call of a torch function may read or write."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        name = getattr(func.__self__, "__name__", "")
    return iter(()) if name in _HARMLESS else tensors_in([args, kwargs])
