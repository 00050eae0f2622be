"""Notice what a training loop has changed behind the optimizer's back.

A plain optimizer reads `.grad`, `param_groups` and `state` when it steps, so loops edit them
freely. A distributed one may have sent the gradient away by then, and holds only a part of the
state. Each such edit is therefore honoured, or else the user is told.
"""

import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from course_lib.torch_internals import version_of

__all__: list[str] = []


class GradientStamps:
    """Which tensor each `.grad` is now, and how often it has been changed in place."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        self._params = params
        self._stamps = [
            None if (g := p.grad) is None else (weakref.ref(g), version_of(g)) for p in params
        ]

    def replaced(self) -> list[int]:
        """The parameters, by place, that have since been given another tensor as `.grad`."""
        return [
            place
            for place, (p, stamp) in enumerate(zip(self._params, self._stamps, strict=True))
            if (g := p.grad) is not None and (stamp is None or stamp[0]() is not g)
        ]

    def changed(self, allowed_writes: int = 0) -> list[int]:
        """Those whose `.grad` has since been replaced, cleared or written to."""

        def is_same(g: Tensor | None, stamp: Any) -> bool:
            if g is None or stamp is None:
                return g is stamp
            return stamp[0]() is g and version_of(g) <= stamp[1] + allowed_writes

        pairs = enumerate(zip(self._params, self._stamps, strict=True))
        return [place for place, (p, stamp) in pairs if not is_same(p.grad, stamp)]


def warn_of_late_edits(stamps: GradientStamps, names: Sequence[str], step_reads_grad: bool) -> None:
    """`stamps` are from when the gradients were reduced.

    Where the step reads `.grad`, an edit takes effect. One in place cannot be told from clipping,
    which is right. But a new tensor is usually the sum of `.grad` and this rank's own extra term.
    """
    if step_reads_grad and (replaced := stamps.replaced()):
        problem = (
            f"{names[replaced[0]]}.grad was replaced after the gradients were reduced. The step "
            "will use it without averaging it, so unless it is the same on every rank, the ranks' "
            "weights will drift apart. To add a term of this rank's own, add it to the loss."
        )
    elif not step_reads_grad and (changed := stamps.changed()):
        problem = (
            f"{names[changed[0]]}.grad was changed after the gradients were reduced, and the step "
            "will ignore that, because it uses the shards that were sent to their owners. To add a "
            "term, add it to the loss. To clip or to discard the gradients, use this optimizer's "
            "clip_grad_norm_() or zero_grad()."
        )
    else:
        return
    warnings.warn(problem, RuntimeWarning, stacklevel=2)


def check_same_parameters(
    groups: Sequence[Mapping[str, Any]], params: Sequence[Tensor], group_of: Sequence[int]
) -> None:
    """Hyperparameters may change at any time, but the ranks have agreed on who owns what."""
    listed = [(number, id(p)) for number, group in enumerate(groups) for p in group["params"]]
    if listed != list(zip(group_of, map(id, params), strict=True)):
        raise RuntimeError(
            "param_groups no longer lists the parameters that this optimizer was built with, in "
            "their places. They were dealt out among buckets and ranks then, so only the "
            "hyperparameters can be changed. Build a new optimizer, with the new groups in params=."
        )
