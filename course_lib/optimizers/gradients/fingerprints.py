"""Notice that gradients have changed since they were sent, if an exchange leaves them in `.grad`.

A version counter would not do, since a write through `.grad.data` leaves that as it was.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor


class Fingerprints:
    """The sum and the norm of each gradient, as it was when it was sent."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        self._params = params
        self._sent: dict[int, Tensor] = {}

    def note(self, indices: Iterable[int]) -> None:
        self._sent |= {index: self._of(index) for index in indices}

    def clear(self) -> None:
        self._sent = {}

    def still_hold(self, indices: Sequence[int]) -> bool:
        """Whether all of these have been sent, and are as they were then."""
        if not (indices and self._sent.keys() >= set(indices)):
            return False
        then, now = [self._sent[index] for index in indices], list(map(self._of, indices))
        return torch.equal(torch.stack(then), torch.stack(now))

    def _of(self, index: int) -> Tensor:
        p = self._params[index]
        g = p.new_zeros(1) if p.grad is None or p.grad.is_sparse else p.grad.detach()
        dtype = torch.promote_types(g.dtype, torch.float32)
        return torch.stack([g.sum(dtype=dtype), torch.linalg.vector_norm(g, dtype=dtype)])
