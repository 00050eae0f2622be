"""Keep a parameter to one optimizer at a time, since two would both reduce its gradient."""

import weakref
from collections.abc import Callable, Iterable

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from course_lib.optimizers.stage3.freed import FreedParameter, GatheredParameter

# For each parameter, a weak reference to the method that closes its optimizer, given the reason.
_claims = WeakIdKeyDictionary()


def claim(params: Iterable[Tensor], close: Callable[[str], None]) -> None:
    """Record that these are now the parameters of the optimizer whose method `close` is."""
    for p in params:
        _claims[p] = weakref.WeakMethod(close)


def close_earlier(
    params: Iterable[Tensor],
    why: str = "a newer one was built on its parameters",
    but: object = None,
) -> None:
    for p in params:
        if p in _claims and (close := _claims[p]()) not in (None, but):
            close(why)


def close_any_at_stage_3(model: object) -> None:
    """A new optimizer needs a whole model, so close any earlier one that has cut it up."""
    params = model.parameters() if isinstance(model, nn.Module) else ()
    cut = [p for p in params if isinstance(p, FreedParameter | GatheredParameter)]
    close_earlier(cut, "a newer one was built on its model, and at stage 3 there can be one")
