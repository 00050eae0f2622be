"""Keep a parameter to one optimizer at a time, since two would both reduce its gradient.

It lists the optimizers, and not the parameters, because `torch.utils.swap_tensors` refuses a tensor
to which there is a weak reference.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence

from torch import Tensor, nn

from course_lib.optimizers.exchanges.replica import Replica

Close = Callable[[str], None]  # an optimizer's method, which takes the reason

# In the order of their building, which is the same on every rank. Closing may be collective.
_claims: list[tuple[Callable[[], Close | None], list[weakref.ref[Replica]]]] = []


def claim(replicas: Sequence[Replica], close: Close) -> None:
    """Record that these replicas' parameters belong to the optimizer whose method `close` is."""
    _claims[:] = [own for own in _claims if own[0]() is not None]
    _claims.append((weakref.WeakMethod(close), [weakref.ref(replica) for replica in replicas]))


def release(close: Close) -> None:
    _claims[:] = [own for own in _claims if own[0]() not in (None, close)]


def close_earlier(params: Iterable[Tensor], but: Close | None = None) -> None:
    why = "a newer one was built on its parameters"
    _close(set(params), lambda replica: [*replica.params, *replica.slices], why, but)


def close_any_at_stage_3(model: object) -> None:
    """A new optimizer needs a whole model, so close any earlier one that has cut it up."""
    params = set[Tensor](model.parameters() if isinstance(model, nn.Module) else ())
    why = "a newer one was built on its model, and at stage 3 there can be one"
    _close(params, lambda replica: replica.slices, why, None)


def _close(
    params: set[Tensor], claimed: Callable[[Replica], Iterable[Tensor]], why: str, but: Close | None
) -> None:
    for method, references in list(_claims):
        replicas = filter(None, (reference() for reference in references))
        is_theirs = any(not params.isdisjoint(claimed(replica)) for replica in replicas)
        if is_theirs and (close := method()) not in (None, but):
            close(why)
