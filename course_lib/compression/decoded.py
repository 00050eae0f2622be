"""The `.grad` under `compress=`: an ordinary tensor, which notices when it is clipped or zeroed.

A residual is the rest of a gradient, so what a loop does to the one must be done to the other. If a
spike were clipped only in `.grad`, it would leak out of the residuals in the steps that follow. But
a division by a count of tokens must leave them alone, since the next gradient comes undivided too.
So clipping is a clamp, or a multiplication by a number that follows a look at the norm.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from course_lib.compression.compressor import Kept
from course_lib.memory import tensors_in


@dataclass
class Pending:
    """What compression has left of one gradient. It is kept only if the step is taken.

    Attributes:
        kept: None once the gradient has been zeroed.
        carried: how many times the earlier residual is in it: the loss scale that was expected.
        unclipped: the decoded gradient's norm, when the loop first seemed about to clip it.
    """

    kept: Kept | None
    carried: float
    unclipped: Tensor | None = None


class DecodedGradient(Tensor):
    pending: Pending

    @staticmethod
    def of(mean: Tensor, pending: Pending) -> "DecodedGradient":
        gradient = mean.as_subclass(DecodedGradient)
        gradient.pending = pending
        return gradient

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        words = set((func.__self__.__name__ if name == "__get__" else name).split("_"))
        ours = [t for t in tensors_in(args[:1]) if isinstance(t, DecodedGradient)]
        for own in ours:
            if "zero" in words:
                own.pending.kept = None
            elif words & {"norm", "clamp", "clip"} and own.pending.unclipped is None:
                own.pending.unclipped = norm_of(own)
        is_edit = name.startswith("__i") or (name.endswith("_") and not name.startswith("__"))
        by_a_number = not any(t.dim() for t in tensors_in([args[1:], kwargs]))
        may_clip = words & {"clamp", "clip"} or (words & {"mul", "imul"} and by_a_number)
        before = [
            norm_of(own) if is_edit and not may_clip and own.pending.unclipped is not None else None
            for own in ours
        ]
        result = nn.Parameter.__torch_function__(func, types, args, kwargs or {})  # plain tensors
        for own, norm in zip(ours, before, strict=True):
            if norm is not None and own.pending.unclipped is not None:  # a mask must not count
                own.pending.unclipped = own.pending.unclipped * norm_of(own) / norm
        is_alias = words in ({"data"}, {"detach"})
        return DecodedGradient.of(result, args[0].pending) if is_alias else result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.as_subclass(Tensor))


def norm_of(gradient: Tensor) -> Tensor:
    dtype = torch.promote_types(gradient.dtype, torch.float32)
    return torch.linalg.vector_norm(gradient.as_subclass(Tensor), dtype=dtype)
